//! A reaper: owns one attempt or request, and its worker, from the lease until the tree is empty.
//!
//! It receives `Order`s from its owner and `WorkerEvent`s from the pool and the worker, and sends
//! its owner `Report`s, of which `Finished` is the last and comes exactly once. If the worker dies,
//! it ends what the worker left before it reports.

mod inquest;

use std::time::Duration;

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, Recipient, WrapFuture};
use tokio::task::spawn_blocking;
use tracing::{Instrument, Span, debug};

use self::inquest::Finding;
use super::pool::{PoolOrder, Worker, WorkerEvent};
use super::{ask, watched};
use crate::model::ids::{TaskId, WorkerId};
use crate::model::lanes::Lane;
use crate::model::plan::Cancel;
use crate::model::task::{self, End, Outcome, Progress, Survivor, Task};
use crate::process::protocol::{FromWorker, ToWorker};
use crate::process::{clock, identity, sweep};
use crate::store::crash;
use crate::store::home::Home;

/// How long to wait for the spawner's word on a dead worker; the spawner may be dead too.
const AUTOPSY_PATIENCE: Duration = Duration::from_secs(2);
const SWEEP_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, Message)]
#[rtype(result = "()")]
pub enum Order {
    /// The intent is stored: start.
    Launch(Box<Task>),
    Terminate(Cancel),
    /// Checks that the worker is alive, should its socket have outlived it.
    Verify,
    /// The outcome is stored: give back the worker, and go.
    Release,
}

#[derive(Debug, PartialEq, Message)]
#[rtype(result = "()")]
pub struct Report {
    pub task: TaskId,
    pub fact: Fact,
}

#[derive(Debug, PartialEq)]
pub enum Fact {
    WorkerLeased(WorkerId),
    Began(Progress),
    Reported(Box<task::Report>),
    Stalled(Vec<Survivor>),
    Finished(Outcome),
}

/// Where a reaper's worker comes from.
#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// From the pool: in a lane for a request, in none for a job.
    Lease(Option<Lane>),
    Adopt(WorkerId),
}

/// Starts reapers. Tests put a stand-in here.
pub trait Reapers {
    fn start(&self, task: TaskId, origin: Origin, owner: Recipient<Report>, span: Span) -> Recipient<Order>;
}

/// What every reaper needs.
#[derive(Clone)]
pub struct ReaperKit {
    pub pool: Recipient<PoolOrder>,
    pub home: Home,
    pub boot: String,
}

impl Reapers for ReaperKit {
    fn start(&self, task: TaskId, origin: Origin, owner: Recipient<Report>, span: Span) -> Recipient<Order> {
        let context = Context::<Reaper>::new();
        let (stage, worker_id) = match origin {
            Origin::Lease(lane) => {
                self.pool.do_send(PoolOrder::Lease { task, lane, holder: context.address().recipient() });
                (Stage::Leasing, None)
            }
            Origin::Adopt(worker) => (Stage::Searching, Some(worker)),
        };
        let reaper = Reaper {
            task,
            owner,
            span,
            kit: self.clone(),
            awaits_lease: stage == Stage::Leasing,
            stage,
            worker: None,
            worker_id,
            cancel: None,
            session: None,
            has_guests: false,
        };
        watched::start_in(context, reaper).recipient()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Leasing,
    /// It has a worker, which has been told nothing.
    Ready,
    Running,
    /// It is out of touch with a worker that may have the task.
    Searching,
    Finished,
    Released,
}

pub struct Reaper {
    task: TaskId,
    owner: Recipient<Report>,
    span: Span,
    kit: ReaperKit,
    stage: Stage,
    /// A lease that was withdrawn may be granted all the same, and the worker must go back.
    awaits_lease: bool,
    worker: Option<Worker>,
    worker_id: Option<WorkerId>,
    cancel: Option<Cancel>,
    /// The current step's session. An earlier step's may be a stranger's by now.
    session: Option<i32>,
    /// The worker is of no more use to the pool.
    has_guests: bool,
}

impl Actor for Reaper {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if self.stage == Stage::Searching {
            self.search(ctx);
        }
    }
}

impl Reaper {
    fn report(&self, fact: Fact) {
        self.owner.do_send(Report { task: self.task, fact });
    }

    fn finish(&mut self, outcome: Outcome) {
        (self.stage, self.has_guests) = (Stage::Finished, outcome.has_guests);
        self.report(Fact::Finished(outcome));
    }

    fn never_started(&mut self, problem: Option<String>) {
        self.finish(Outcome::new(End::NeverStarted { problem }, clock::wall()));
    }

    fn kill(&self) {
        if let (Some(worker), Some(Cancel { grace })) = (&self.worker, self.cancel) {
            debug!(worker = worker.id.process.pid, "Kill");
            worker.send(ToWorker::Kill { task: self.task, grace });
        }
    }

    fn search(&mut self, ctx: &mut Context<Self>) {
        (self.stage, self.worker) = (Stage::Searching, None);
        let Some(worker_id) = self.worker_id.clone() else { return };
        let inquest = inquest::hold(self.kit.home.clone(), self.kit.boot.clone(), worker_id, self.task);
        ctx.spawn(inquest.instrument(self.span.clone()).into_actor(self).map(|finding, reaper, ctx| match finding {
            Finding::Alive(worker) => {
                reaper.span.in_scope(|| debug!(worker = worker.id.process.pid, "adopted"));
                worker.attach(ctx.address().recipient());
                (reaper.stage, reaper.worker) = (Stage::Running, Some(worker));
                reaper.kill();
            }
            Finding::Over(outcome) => reaper.finish(outcome),
            Finding::Abandoned(end) => reaper.end_remains(end, ctx),
        }));
    }

    fn end_remains(&mut self, mut end: End, ctx: &mut Context<Self>) {
        let Some(worker) = self.worker_id.clone() else { return };
        let name = worker.name;
        let autopsy = ask(&self.kit.pool, move |reply| PoolOrder::Autopsy { worker: name, reply });
        let (task, owner, mut session) = (self.task, self.owner.clone(), self.session);
        let sweeping = async move {
            if let (Ok(Ok(found)), End::WorkerDied { signal, .. }) =
                (tokio::time::timeout(AUTOPSY_PATIENCE, autopsy).await, &mut end)
            {
                *signal = found;
                // Then the spawner has ended them all.
                session.take_if(|_| found.is_some());
            }
            loop {
                // Only on the first round is it recent news that the session was the task's.
                let (worker, session) = (worker.clone(), session.take());
                match spawn_blocking(move || sweep::kill_remains(&worker, session, SWEEP_PATIENCE)).await {
                    Ok(survivors) if survivors.is_empty() => return end,
                    survivors => owner.do_send(Report { task, fact: Fact::Stalled(survivors.unwrap_or_default()) }),
                }
            }
        };
        ctx.spawn(sweeping.into_actor(self).map(|end, reaper, _| reaper.finish(Outcome::new(end, clock::wall()))));
    }

    fn release(&mut self, ctx: &mut Context<Self>) {
        crash::point("before-release");
        self.stage = Stage::Released;
        match (self.worker.take(), self.worker_id.take()) {
            (Some(worker), _) if self.has_guests => {
                worker.send(ToWorker::Exit);
                self.kit.pool.do_send(PoolOrder::WriteOff(worker.id.name));
            }
            (Some(worker), _) => self.kit.pool.do_send(PoolOrder::Return(worker)),
            (None, Some(dead)) => {
                self.kit.pool.do_send(PoolOrder::WriteOff(dead.name));
                let home = self.kit.home.clone();
                drop(spawn_blocking(move || sweep::bury(&home, &dead)));
            }
            (None, None) => {}
        }
        if !self.awaits_lease {
            ctx.stop();
        }
    }
}

impl Handler<Order> for Reaper {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        let _span = self.span.clone().entered();
        match (order, self.stage) {
            (Order::Launch(task), Stage::Ready) => {
                self.stage = Stage::Running;
                if let Some(worker) = &self.worker {
                    crash::point("before-launch");
                    worker.send(ToWorker::Run(task));
                }
            }
            (Order::Terminate(_), Stage::Leasing | Stage::Ready) => {
                debug!("Terminate, before the start");
                self.kit.pool.do_send(PoolOrder::Withdraw { task: self.task });
                self.never_started(None);
            }
            (Order::Terminate(cancel), Stage::Running | Stage::Searching) => {
                debug!(grace = ?cancel.grace, "Terminate");
                self.cancel = Some(self.cancel.map_or(cancel, |first| first.and(cancel)));
                self.kill();
            }
            (Order::Verify, Stage::Running)
                if self.worker_id.as_ref().is_some_and(|id| identity::is_gone(id.process)) =>
            {
                self.search(ctx);
            }
            (Order::Release, Stage::Leasing | Stage::Ready | Stage::Finished) => self.release(ctx),
            _ => {}
        }
    }
}

impl Handler<WorkerEvent> for Reaper {
    type Result = ();

    fn handle(&mut self, event: WorkerEvent, ctx: &mut Context<Self>) {
        let _span = self.span.clone().entered();
        self.awaits_lease &= !matches!(event, WorkerEvent::Leased(_) | WorkerEvent::LeaseFailed(_));
        match (event, self.stage) {
            (WorkerEvent::Leased(worker), stage) => {
                worker.attach(ctx.address().recipient());
                self.worker_id = Some(worker.id.clone());
                if stage == Stage::Leasing {
                    self.stage = Stage::Ready;
                    self.report(Fact::WorkerLeased(worker.id.clone()));
                }
                self.worker = Some(worker);
            }
            (WorkerEvent::LeaseFailed(problem), Stage::Leasing) => self.never_started(Some(problem)),
            (WorkerEvent::Said(FromWorker::Began(progress)), Stage::Running) => {
                debug!(pid = progress.pid, phase = ?progress.phase, "began");
                self.session = Some(progress.pid);
                self.report(Fact::Began(progress));
            }
            (WorkerEvent::Said(FromWorker::Reported(report)), Stage::Running) => self.report(Fact::Reported(report)),
            (WorkerEvent::Said(FromWorker::Stalled(survivors)), Stage::Running) => {
                self.report(Fact::Stalled(survivors))
            }
            (WorkerEvent::Said(FromWorker::TreeEmpty(outcome)), Stage::Running) => {
                debug!(needed_kill = outcome.needed_kill, "TreeEmpty");
                self.finish(outcome);
            }
            (WorkerEvent::Lost, Stage::Running) => self.search(ctx),
            (WorkerEvent::Lost, Stage::Ready) => {
                self.worker = None;
                self.never_started(None);
            }
            (WorkerEvent::Lost, _) => self.worker = None,
            _ => {}
        }
        if self.stage == Stage::Released {
            self.release(ctx);
        }
    }
}
