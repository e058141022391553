//! The executor pool: owns the workers that no reaper holds, and decides who gets one.
//!
//! It receives `Lease` and `ReturnWorker` from reapers, and answers with a `WorkerEvent`. Requests
//! are limited by their lane; jobs have been admitted by the scheduler, and always get a worker.

mod link;
mod nursery;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, Recipient, WrapFuture};

pub use self::link::{LinkCommand, Worker, WorkerEvent};
pub use self::nursery::{Launched, Nursery, Recipe};
use super::{Inspect, Reply};
use crate::model::ids::{TaskId, WorkerName};
use crate::model::info::{ExecutorStatus, LaneStatus};
use crate::model::lanes::{Lane, LaneSize, LaneUse, Placement, PoolSize, SPARE_WORKER_LINGER};
use crate::process::protocol::ToWorker;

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
    WriteOff(WorkerName),
    /// Answers, with the signal if one killed it, once the spawner has ended what the worker left.
    Autopsy { worker: WorkerName, reply: Reply<Option<i32>> },
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct WorkerDied {
    pub worker: WorkerName,
    pub signal: Option<i32>,
}

#[derive(Default)]
struct Bench {
    /// The most recently used last, since it is the warmest.
    idle: Vec<(Worker, Instant)>,
    busy: usize,
    bursting: usize,
    waiting: VecDeque<(TaskId, Recipient<WorkerEvent>)>,
}

/// A worker that is being forked, or that a reaper holds.
struct Loan {
    lane: Option<Lane>,
    is_burst: bool,
    died_of: Option<Option<i32>>,
    autopsy: Option<Reply<Option<i32>>>,
}

pub struct ExecutorPool {
    size: PoolSize,
    nursery: Nursery,
    benches: HashMap<Option<Lane>, Bench>,
    loans: HashMap<WorkerName, Loan>,
    is_trimming: bool,
}

impl Actor for ExecutorPool {
    type Context = Context<Self>;
}

impl Bench {
    fn using(&mut self) -> LaneUse {
        self.idle.retain(|(worker, _)| worker.is_connected());
        LaneUse { idle: self.idle.len(), busy: self.busy, bursting: self.bursting, waiting: self.waiting.len() }
    }

    fn count(&mut self, is_burst: bool) -> &mut usize {
        if is_burst { &mut self.bursting } else { &mut self.busy }
    }
}

impl ExecutorPool {
    pub fn new(size: PoolSize, nursery: Nursery) -> Self {
        Self { size, nursery, benches: HashMap::new(), loans: HashMap::new(), is_trimming: false }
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
            let bench = self.benches.entry(lane).or_default();
            let placement = bench.using().place(&size);
            let Some((_, holder)) = (placement != Placement::Wait).then(|| bench.waiting.pop_front()).flatten() else {
                return;
            };
            let is_burst = placement == Placement::NewBurst;
            *bench.count(is_burst) += 1;
            let warm = bench.idle.pop().map(|(worker, _)| worker);
            let name = warm.as_ref().map_or_else(|| WorkerName(fastrand::u64(..)), |worker| worker.id.name);
            self.loans.insert(name, Loan { lane, is_burst, died_of: None, autopsy: None });
            match warm {
                Some(worker) => holder.do_send(WorkerEvent::Leased(worker)),
                None => self.fork(name, holder, ctx),
            }
        }
    }

    fn fork(&mut self, name: WorkerName, holder: Recipient<WorkerEvent>, ctx: &mut Context<Self>) {
        ctx.spawn(self.nursery.clone().fork(name).into_actor(self).map(move |forked, pool, ctx| match forked {
            Ok(worker) => holder.do_send(WorkerEvent::Leased(worker)),
            Err(error) => {
                holder.do_send(WorkerEvent::LeaseFailed(format!("cannot start a worker: {error}")));
                pool.end_loan(name, None, ctx);
            }
        }));
    }

    fn end_loan(&mut self, name: WorkerName, worker: Option<Worker>, ctx: &mut Context<Self>) {
        // A worker adopted from an earlier agent may be of an earlier version, so it is not kept.
        let Some(Loan { lane, is_burst, .. }) = self.loans.remove(&name) else {
            return worker.into_iter().for_each(retire);
        };
        let bench = self.benches.entry(lane).or_default();
        *bench.count(is_burst) -= 1;
        match worker {
            Some(worker) if !is_burst => bench.idle.push((worker, Instant::now())),
            worker => worker.into_iter().for_each(retire),
        }
        self.serve(lane, ctx);
        self.trim(ctx);
    }

    /// Retires the job workers beyond the warm ones, once they have been idle for a moment.
    fn trim(&mut self, ctx: &mut Context<Self>) {
        let (warm, idle) = (self.size.warm_for_jobs, &mut self.benches.entry(None).or_default().idle);
        let spare = idle.len().saturating_sub(warm);
        let stale = idle.iter().take(spare).take_while(|(_, since)| since.elapsed() >= SPARE_WORKER_LINGER).count();
        idle.drain(..stale).for_each(|(worker, _)| retire(worker));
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
                self.benches.entry(lane).or_default().waiting.push_back((task, holder));
                self.serve(lane, ctx);
            }
            PoolOrder::Withdraw { task } => {
                for waiting in self.benches.values_mut().map(|bench| &mut bench.waiting) {
                    let withdrawn =
                        waiting.iter().position(|(of, _)| *of == task).and_then(|place| waiting.remove(place));
                    withdrawn
                        .into_iter()
                        .for_each(|(_, holder)| holder.do_send(WorkerEvent::LeaseFailed("withdrawn".into())));
                }
            }
            PoolOrder::Return(worker) => {
                self.end_loan(worker.id.name, Some(worker), ctx);
                crate::store::crash::point("after-release");
            }
            PoolOrder::WriteOff(name) => self.end_loan(name, None, ctx),
            PoolOrder::Autopsy { worker, reply } => match self.loans.get_mut(&worker) {
                Some(Loan { died_of: None, autopsy, .. }) => *autopsy = Some(reply),
                loan => _ = reply.send(Ok(loan.and_then(|loan| loan.died_of.flatten()))),
            },
        }
    }
}

impl Handler<WorkerDied> for ExecutorPool {
    type Result = ();

    fn handle(&mut self, WorkerDied { worker, signal }: WorkerDied, _: &mut Context<Self>) {
        tracing::warn!(%worker, signal, "a worker died");
        if let Some(loan) = self.loans.get_mut(&worker) {
            loan.died_of = Some(signal);
            loan.autopsy.take().into_iter().for_each(|reply| _ = reply.send(Ok(signal)));
        }
    }
}

impl Handler<Inspect<ExecutorStatus>> for ExecutorPool {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<ExecutorStatus>, _: &mut Context<Self>) {
        let idle_job_workers = self.benches.entry(None).or_default().using().idle;
        let status = |&lane| LaneStatus {
            lane,
            size: self.size_of(Some(lane)),
            using: self.benches.entry(Some(lane)).or_default().using(),
        };
        let _ = reply.send(Ok(ExecutorStatus { idle_job_workers, lanes: Lane::ALL.iter().map(status).collect() }));
    }
}
