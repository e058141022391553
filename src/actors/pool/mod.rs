//! The executor pool: owns the workers that no reaper holds, and decides who gets one.
//!
//! It receives `Lease` and `Return` from reapers, and answers with a `WorkerEvent`. Requests
//! are limited by their lane; jobs have been admitted by the scheduler, and always get a worker.

mod link;
mod spawned;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, Recipient, WrapFuture};
use async_trait::async_trait;
use tokio::time::Instant;

pub use self::link::{LinkCommand, Worker, WorkerEvent, frames, next};
pub use self::spawned::{LaunchedSpawner, SpawnedWorkers, SpawnerCommand};
use super::{Inspect, Reply};
use crate::model::error::Result;
use crate::model::ids::{TaskId, WorkerId, WorkerName};
use crate::model::info::{ExecutorStatus, LaneStatus};
use crate::model::lanes::{Lane, LaneSize, LaneUse, PoolSize, SPARE_WORKER_LINGER, WorkerChoice};
use crate::model::task::Survivor;
use crate::process::protocol::ToWorker;
use crate::process::record::Record;

/// The machine's workers, as the pool and the reapers need them. A simulation puts fakes here.
#[async_trait(?Send)]
pub trait Workers {
    async fn start(&self, name: WorkerName) -> std::io::Result<Worker>;
    async fn look_for(&self, worker: &WorkerId) -> Sighting;
    fn is_gone(&self, worker: &WorkerId) -> bool;
    /// Kills what a dead worker left, for a few seconds at most. Returns what still lives.
    async fn end_processes(&self, worker: &WorkerId, session: Option<i32>) -> Result<Vec<Survivor>>;
    /// Lets it go on, should something have stopped it.
    fn wake(&self, worker: &WorkerId);
    fn kill(&self, worker: &WorkerId);
    fn remove_files(&self, dead: WorkerId);
}

pub enum Sighting {
    Connected(Worker),
    /// It may be alive.
    Unreachable(Option<Record>),
    /// With its record, or why that is of no use.
    Gone {
        record: Result<Record, String>,
        has_rebooted: bool,
    },
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum PoolOrder {
    /// Asks for a worker in a lane, or for a job's if there is no lane.
    Lease { task: TaskId, lane: Option<Lane>, holder: Recipient<WorkerEvent> },
    /// Takes back a lease that is still waiting for its turn.
    Withdraw { task: TaskId },
    /// The worker's tree is empty, and its outcome is stored.
    Return(Worker),
    /// The worker is dead, and its outcome is stored.
    Forget(WorkerName),
    /// Answers, with the signal if one killed it, once the spawner has ended what the worker left.
    CauseOfDeath { worker: WorkerName, reply: Reply<Option<i32>> },
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct WorkerDied {
    pub worker: WorkerName,
    pub signal: Option<i32>,
}

#[derive(Default)]
struct LaneWorkers {
    /// The most recently used last, since it is the warmest.
    idle: Vec<(Worker, Instant)>,
    busy: usize,
    bursting: usize,
    waiting: VecDeque<(TaskId, Recipient<WorkerEvent>)>,
}

/// A worker that is being forked, or that a reaper holds.
struct Lease {
    lane: Option<Lane>,
    is_burst: bool,
    died_of: Option<Option<i32>>,
    death_watcher: Option<Reply<Option<i32>>>,
}

pub struct ExecutorPool {
    size: PoolSize,
    workers: Rc<dyn Workers>,
    lanes: HashMap<Option<Lane>, LaneWorkers>,
    leases: HashMap<WorkerName, Lease>,
    is_trimming: bool,
}

impl Actor for ExecutorPool {
    type Context = Context<Self>;
}

impl LaneWorkers {
    fn using(&mut self) -> LaneUse {
        self.idle.retain(|(worker, _)| worker.is_connected());
        LaneUse { idle: self.idle.len(), busy: self.busy, bursting: self.bursting, waiting: self.waiting.len() }
    }

    fn count(&mut self, is_burst: bool) -> &mut usize {
        if is_burst { &mut self.bursting } else { &mut self.busy }
    }
}

impl ExecutorPool {
    pub fn new(size: PoolSize, workers: Rc<dyn Workers>) -> Self {
        Self { size, workers, lanes: HashMap::new(), leases: HashMap::new(), is_trimming: false }
    }

    fn size_of(&self, lane: Option<Lane>) -> LaneSize {
        match lane {
            Some(Lane::Long) => self.size.long,
            Some(Lane::Short) => self.size.short,
            None => LaneSize { guaranteed: usize::MAX, burst: 0, queue: 0 },
        }
    }

    fn serve(&mut self, lane: Option<Lane>, ctx: &mut Context<Self>) {
        let size = self.size_of(lane);
        loop {
            let in_lane = self.lanes.entry(lane).or_default();
            let choice = in_lane.using().place(&size);
            let Some((task, holder)) = (choice != WorkerChoice::Wait).then(|| in_lane.waiting.pop_front()).flatten()
            else {
                return;
            };
            let is_burst = choice == WorkerChoice::NewBurst;
            *in_lane.count(is_burst) += 1;
            let warm = in_lane.idle.pop().map(|(worker, _)| worker);
            let name = warm.as_ref().map_or_else(|| WorkerName(fastrand::u64(..)), |worker| worker.id.name);
            self.leases.insert(name, Lease { lane, is_burst, died_of: None, death_watcher: None });
            match warm {
                Some(worker) => holder.do_send(WorkerEvent::Leased(worker)),
                None => self.fork(name, task, holder, ctx),
            }
        }
    }

    fn fork(&mut self, name: WorkerName, task: TaskId, holder: Recipient<WorkerEvent>, ctx: &mut Context<Self>) {
        let workers = Rc::clone(&self.workers);
        let forked = async move {
            match workers.start(name).await? {
                Worker { unrecorded: Some(why), .. } if matches!(task, TaskId::Job(_)) => {
                    Err(std::io::Error::other(why))
                }
                worker => Ok(worker),
            }
        };
        ctx.spawn(forked.into_actor(self).map(move |forked, pool, ctx| match forked {
            Ok(worker) => holder.do_send(WorkerEvent::Leased(worker)),
            Err(error) => {
                holder.do_send(WorkerEvent::LeaseFailed(format!("cannot start a worker: {error}")));
                pool.end_lease(name, None, ctx);
            }
        }));
    }

    fn end_lease(&mut self, name: WorkerName, worker: Option<Worker>, ctx: &mut Context<Self>) {
        // A worker adopted from an earlier agent may be of an earlier version, so it is not kept.
        let Some(Lease { lane, is_burst, .. }) = self.leases.remove(&name) else {
            if let Some(worker) = worker {
                retire(worker);
            }
            return;
        };
        let in_lane = self.lanes.entry(lane).or_default();
        *in_lane.count(is_burst) -= 1;
        match worker {
            // A job may be the next to ask.
            Some(worker) if !is_burst && worker.unrecorded.is_none() => in_lane.idle.push((worker, Instant::now())),
            Some(worker) => retire(worker),
            None => {}
        }
        self.serve(lane, ctx);
        self.trim(ctx);
    }

    /// Retires the job workers beyond the warm ones, once they have been idle for a moment.
    fn trim(&mut self, ctx: &mut Context<Self>) {
        let warm = self.size.warm_for_jobs;
        let idle = &mut self.lanes.entry(None).or_default().idle;
        let spare = idle.len().saturating_sub(warm);
        let stale = idle.iter().take(spare).take_while(|(_, since)| since.elapsed() >= SPARE_WORKER_LINGER).count();
        for (worker, _) in idle.drain(..stale) {
            retire(worker);
        }
        if stale < spare && !std::mem::replace(&mut self.is_trimming, true) {
            ctx.run_later(SPARE_WORKER_LINGER, |pool, ctx| {
                pool.is_trimming = false;
                pool.trim(ctx);
            });
        }
    }
}

fn retire(worker: Worker) {
    worker.send(ToWorker::Exit);
}

impl Handler<PoolOrder> for ExecutorPool {
    type Result = ();

    fn handle(&mut self, order: PoolOrder, ctx: &mut Context<Self>) {
        match order {
            PoolOrder::Lease { task, lane, holder } => {
                self.lanes.entry(lane).or_default().waiting.push_back((task, holder));
                self.serve(lane, ctx);
            }
            PoolOrder::Withdraw { task } => {
                for waiting in self.lanes.values_mut().map(|in_lane| &mut in_lane.waiting) {
                    let withdrawn =
                        waiting.iter().position(|(of, _)| *of == task).and_then(|place| waiting.remove(place));
                    if let Some((_, holder)) = withdrawn {
                        holder.do_send(WorkerEvent::LeaseFailed("withdrawn".into()));
                    }
                }
            }
            PoolOrder::Return(worker) => {
                self.end_lease(worker.id.name, Some(worker), ctx);
                crate::store::crash::point("after-release");
            }
            PoolOrder::Forget(name) => self.end_lease(name, None, ctx),
            PoolOrder::CauseOfDeath { worker, reply } => match self.leases.get_mut(&worker) {
                Some(Lease { died_of: None, death_watcher, .. }) => *death_watcher = Some(reply),
                lease => _ = reply.send(Ok(lease.and_then(|lease| lease.died_of.flatten()))),
            },
        }
    }
}

impl Handler<WorkerDied> for ExecutorPool {
    type Result = ();

    fn handle(&mut self, WorkerDied { worker, signal }: WorkerDied, _: &mut Context<Self>) {
        tracing::warn!(%worker, signal, "a worker died");
        if let Some(lease) = self.leases.get_mut(&worker) {
            lease.died_of = Some(signal);
            if let Some(reply) = lease.death_watcher.take() {
                let _ = reply.send(Ok(signal));
            }
        }
    }
}

impl Handler<Inspect<ExecutorStatus>> for ExecutorPool {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<ExecutorStatus>, _: &mut Context<Self>) {
        let idle_job_workers = self.lanes.entry(None).or_default().using().idle;
        let status = |&lane| LaneStatus {
            lane,
            size: self.size_of(Some(lane)),
            using: self.lanes.entry(Some(lane)).or_default().using(),
        };
        let _ = reply.send(Ok(ExecutorStatus { idle_job_workers, lanes: Lane::ALL.iter().map(status).collect() }));
    }
}
