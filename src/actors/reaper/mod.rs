//! A reaper: owns one attempt or request, and its worker, from the lease until the tree is empty.
//!
//! It receives `Order`s from its owner and `WorkerEvent`s from the pool and the worker, and sends
//! its owner `TaskNews`, of which `Finished` is the last and comes exactly once. If the worker dies,
//! it ends what the worker left before it reports.

mod decide;
mod search;

use std::rc::Rc;
use std::time::Duration;

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, Recipient, SpawnHandle, WrapFuture,
};
use tracing::{Instrument, Span, debug};

use self::decide::{Input, ReaperState, ReaperStep};
use self::search::SearchResult;
use super::pool::{PoolOrder, Worker, WorkerEvent, Workers};
use super::watched;
use crate::model::ids::{TaskId, WorkerId};
use crate::model::lanes::Lane;
use crate::model::lease::{Followers, MovedOn};
use crate::model::plan::Cancel;
use crate::model::task::{End, Outcome, Progress, StepReport, Survivor, Task};
use crate::process::clock::Clock;
use crate::process::patience::Patience;
use crate::process::protocol::{FromWorker, ToWorker};
use crate::store::crash;

/// While a worker owes something, since one that was sent STOP would never do it.
const WAKE_EVERY: Duration = Duration::from_millis(500);
/// A worker that works ends a task sooner than this after a forced cancel, for which 15 s are promised.
const FORCED_END: Patience = Patience::seconds(14, "the worker");

#[derive(Debug, PartialEq, Message)]
#[rtype(result = "()")]
pub enum Order {
    /// The intent is stored: start.
    Launch(Box<Task>),
    /// The same, with tasks to follow it on its worker.
    LaunchLease(Box<Task>, Followers),
    Terminate(Cancel),
    /// For one task of a lease, since the worker may have moved on.
    TerminateOne(TaskId, Cancel),
    /// Takes back the followers that have not started.
    Recall,
    /// Replaces the one that it was launched with.
    SetTimeLimit(Option<Duration>),
    /// Checks that the worker is alive, should its socket have outlived it.
    Verify,
    /// The outcome is stored: give back the worker, and go.
    Release,
}

#[derive(Debug, PartialEq, Message)]
#[rtype(result = "()")]
pub struct TaskNews {
    pub task: TaskId,
    pub event: TaskEvent,
}

#[derive(Debug, PartialEq)]
pub enum TaskEvent {
    WorkerLeased(WorkerId),
    Began(Progress),
    Reported(Box<StepReport>),
    Stalled(Vec<Survivor>),
    /// Later news names the task that is now current.
    MovedOn(MovedOn),
    /// Without this, the followers of a task that finishes never started.
    FollowersEnded(End),
    Finished(Outcome),
}

/// Where a reaper's worker comes from.
#[derive(Debug, Clone, PartialEq)]
pub enum WorkerSource {
    /// From the pool: in a lane for a request, in none for a job.
    Lease(Option<Lane>),
    /// With the followers that it may have.
    Adopt(WorkerId, Vec<TaskId>),
}

/// Starts reapers. Tests put a stand-in here.
pub trait Reapers {
    fn start(&self, task: TaskId, source: WorkerSource, owner: Recipient<TaskNews>, span: Span) -> Recipient<Order>;
}

/// What every reaper needs.
#[derive(Clone)]
pub struct ReaperFactory {
    pub pool: Recipient<PoolOrder>,
    pub workers: Rc<dyn Workers>,
    pub clock: Clock,
}

impl Reapers for ReaperFactory {
    fn start(&self, task: TaskId, source: WorkerSource, owner: Recipient<TaskNews>, span: Span) -> Recipient<Order> {
        let context = Context::<Reaper>::new();
        let (worker_id, followers) = match source {
            WorkerSource::Lease(lane) => {
                self.pool.do_send(PoolOrder::Lease { task, lane, holder: context.address().recipient() });
                (None, Vec::new())
            }
            WorkerSource::Adopt(worker, followers) => (Some(worker), followers),
        };
        let state = ReaperState::new(task, followers, worker_id.is_some());
        let reaper = Reaper { state, owner, span, peers: self.clone(), worker: None, worker_id, waking: None };
        watched::start_in(context, reaper).recipient()
    }
}

pub struct Reaper {
    state: ReaperState,
    owner: Recipient<TaskNews>,
    span: Span,
    peers: ReaperFactory,
    /// While it is connected.
    worker: Option<Worker>,
    worker_id: Option<WorkerId>,
    waking: Option<SpawnHandle>,
}

impl Actor for Reaper {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if self.worker_id.is_some() {
            self.search(ctx);
            self.keep_worker_awake(ctx);
        }
    }
}

impl Reaper {
    /// Follows every event: lets the state decide, and does what it says.
    fn step(&mut self, input: Input, ctx: &mut Context<Self>) {
        let _span = self.span.clone().entered();
        let mut task = self.state.task;
        for action in self.state.decide(input, (self.peers.clock)().wall) {
            match action {
                ReaperStep::Tell(event) => {
                    let next = if let TaskEvent::MovedOn(moved) = &event { moved.current } else { task };
                    self.owner.do_send(TaskNews { task: std::mem::replace(&mut task, next), event });
                }
                ReaperStep::Send(message) => self.send(message),
                ReaperStep::WithdrawLease => self.peers.pool.do_send(PoolOrder::Withdraw { task: self.state.task }),
                ReaperStep::CheckWorker if self.worker_id.as_ref().is_some_and(|id| self.peers.workers.is_gone(id)) => {
                    self.worker = None;
                    self.step(Input::Lost, ctx);
                }
                ReaperStep::CheckWorker => self.wake_worker(),
                ReaperStep::SetDeadline(task) => {
                    ctx.run_later(FORCED_END.limit, move |reaper, ctx| reaper.step(Input::Overdue(task), ctx));
                }
                ReaperStep::KillWorker => self.kill_worker(),
                ReaperStep::Search => self.search(ctx),
                ReaperStep::GiveBack { is_reusable } => self.give_back(is_reusable),
                ReaperStep::Stop => ctx.stop(),
            }
        }
        self.keep_worker_awake(ctx);
    }

    fn keep_worker_awake(&mut self, ctx: &mut Context<Self>) {
        if self.state.awaits_worker() {
            self.waking.get_or_insert_with(|| ctx.run_interval(WAKE_EVERY, |reaper, _| reaper.wake_worker()));
        } else if let Some(waking) = self.waking.take() {
            ctx.cancel_future(waking);
        }
    }

    /// What it leaves is then ended as after any other death.
    fn kill_worker(&self) {
        if let Some(worker) = &self.worker_id {
            tracing::warn!(worker = worker.process.pid, "{} of a forced cancel, and is killed", FORCED_END.ran_out());
            self.peers.workers.kill(worker);
        }
    }

    fn wake_worker(&self) {
        if let Some(worker) = &self.worker_id {
            self.peers.workers.wake(worker);
        }
    }

    fn send(&self, message: ToWorker) {
        let Some(worker) = &self.worker else { return };
        match message {
            ToWorker::Run(_) | ToWorker::RunLease(..) => crash::point("before-launch"),
            ToWorker::Kill { .. } => debug!(worker = worker.id.process.pid, "Kill"),
            _ => {}
        }
        worker.send(message);
    }

    fn hold(&mut self, worker: Worker, ctx: &mut Context<Self>) {
        worker.attach(ctx.address().recipient());
        self.worker_id = Some(worker.id.clone());
        self.worker = Some(worker);
    }

    fn search(&mut self, ctx: &mut Context<Self>) {
        let Some(worker) = self.worker_id.clone() else { return };
        let search =
            search::run(self.peers.clone(), worker, self.state.tasks(), self.state.session, self.owner.clone());
        ctx.spawn(search.instrument(self.span.clone()).into_actor(self).map(|found, reaper, ctx| match found {
            SearchResult::Alive(worker) => {
                reaper.span.in_scope(|| debug!(worker = worker.id.process.pid, "adopted"));
                reaper.hold(worker, ctx);
                reaper.step(Input::Adopted, ctx);
            }
            SearchResult::Over(remains) => reaper.step(Input::FoundOver(remains), ctx),
        }));
    }

    fn give_back(&mut self, is_reusable: bool) {
        crash::point("before-release");
        match (self.worker.take(), self.worker_id.take()) {
            (Some(worker), _) if is_reusable => self.peers.pool.do_send(PoolOrder::Return(worker)),
            (Some(worker), _) => {
                worker.send(ToWorker::Exit);
                self.peers.pool.do_send(PoolOrder::Forget(worker.id.name));
            }
            (None, Some(dead)) => {
                self.peers.pool.do_send(PoolOrder::Forget(dead.name));
                self.peers.workers.remove_files(dead);
            }
            (None, None) => {}
        }
    }
}

impl Handler<Order> for Reaper {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        if let Order::Terminate(Cancel { grace }) | Order::TerminateOne(_, Cancel { grace }) = order {
            self.span.in_scope(|| debug!(?grace, "Terminate"));
        }
        self.step(Input::Order(order), ctx);
    }
}

impl Handler<WorkerEvent> for Reaper {
    type Result = ();

    fn handle(&mut self, event: WorkerEvent, ctx: &mut Context<Self>) {
        let input = match event {
            WorkerEvent::Leased(worker) => {
                let id = worker.id.clone();
                self.hold(worker, ctx);
                Input::Leased(id)
            }
            WorkerEvent::LeaseFailed(problem) => Input::LeaseFailed(problem),
            WorkerEvent::Said(message) => {
                if let FromWorker::TreeEmpty(outcome) = &message {
                    self.span.in_scope(|| debug!(needed_kill = outcome.needed_kill, "TreeEmpty"));
                }
                Input::Said(message)
            }
            WorkerEvent::Lost => {
                self.worker = None;
                Input::Lost
            }
        };
        self.step(input, ctx);
    }
}
