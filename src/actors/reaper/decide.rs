//! What a reaper does next, as a pure function of what it hears.

use super::{Order, TaskEvent};
use crate::model::ids::{TaskId, WorkerId};
use crate::model::plan::Cancel;
use crate::model::task::{End, Outcome};
use crate::model::time::Timestamp;
use crate::process::protocol::{FromWorker, ToWorker};

pub enum Input {
    Order(Order),
    Leased(WorkerId),
    LeaseFailed(String),
    Said(FromWorker),
    /// The connection to the worker has closed.
    Lost,
    /// The search reconnected to the worker.
    Adopted,
    /// The search found the task over.
    FoundOver(Outcome),
}

pub enum ReaperStep {
    Tell(TaskEvent),
    /// To the worker, if it is connected.
    Send(ToWorker),
    WithdrawLease,
    CheckWorker,
    /// A worker that was sent STOP would never carry out a cancel.
    KeepWorkerAwake,
    Search,
    GiveBack {
        is_reusable: bool,
    },
    Stop,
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

pub struct ReaperState {
    pub task: TaskId,
    /// The current step's session. An earlier step's id may belong to a stranger by now.
    pub session: Option<i32>,
    stage: Stage,
    /// A lease that was withdrawn may be granted all the same, and then the worker must go back.
    awaits_lease: bool,
    cancel: Option<Cancel>,
    /// The order that gives the worker a new time limit, should it have to be sent again.
    time_limit: Option<ToWorker>,
    is_reusable: bool,
}

impl ReaperState {
    pub fn new(task: TaskId, adopts: bool) -> Self {
        let stage = if adopts { Stage::Searching } else { Stage::Leasing };
        Self { task, session: None, stage, awaits_lease: !adopts, cancel: None, time_limit: None, is_reusable: true }
    }

    pub fn decide(&mut self, input: Input, now: Timestamp) -> Vec<ReaperStep> {
        use Stage::{Finished, Leasing, Ready, Released, Running, Searching};
        let never_started = |problem| Outcome::new(End::NeverStarted { problem }, now);
        self.awaits_lease &= !matches!(input, Input::Leased(_) | Input::LeaseFailed(_));
        match (self.stage, input) {
            (Leasing, Input::Leased(worker)) => self.enter(Ready, ReaperStep::Tell(TaskEvent::WorkerLeased(worker))),
            (Leasing, Input::LeaseFailed(problem)) => self.finish(never_started(Some(problem))),
            (Leasing | Ready, Input::Order(Order::Terminate(_))) => {
                [ReaperStep::WithdrawLease].into_iter().chain(self.finish(never_started(None))).collect()
            }
            (Ready, Input::Order(Order::Launch(task))) => self.enter(Running, ReaperStep::Send(ToWorker::Run(task))),
            (Ready, Input::Lost) => self.finish(never_started(None)),
            (Running | Searching, Input::Order(Order::Terminate(cancel))) => {
                let keep_awake = self.cancel.is_none().then_some(ReaperStep::KeepWorkerAwake);
                self.cancel = Some(self.cancel.map_or(cancel, |first| first.and(cancel)));
                self.pass_cancel_on().into_iter().chain(keep_awake).collect()
            }
            (Running | Searching, Input::Order(Order::SetTimeLimit(limit))) => {
                vec![ReaperStep::Send(
                    self.time_limit.insert(ToWorker::SetTimeLimit { task: self.task, limit }).clone(),
                )]
            }
            (Running, Input::Order(Order::Verify)) => vec![ReaperStep::CheckWorker],
            (Running, Input::Said(FromWorker::Began(progress))) => {
                self.session = Some(progress.pid);
                vec![ReaperStep::Tell(TaskEvent::Began(progress))]
            }
            (Running, Input::Said(FromWorker::Reported(report))) => vec![ReaperStep::Tell(TaskEvent::Reported(report))],
            (Running, Input::Said(FromWorker::Stalled(survivors))) => {
                vec![ReaperStep::Tell(TaskEvent::Stalled(survivors))]
            }
            (Running, Input::Said(FromWorker::TreeEmpty(outcome))) | (Searching, Input::FoundOver(outcome)) => {
                self.finish(outcome)
            }
            (Running, Input::Lost) => self.enter(Searching, ReaperStep::Search),
            (Searching, Input::Adopted) => {
                self.stage = Running;
                self.time_limit.clone().map(ReaperStep::Send).into_iter().chain(self.pass_cancel_on()).collect()
            }
            (Leasing | Ready | Finished, Input::Order(Order::Release))
            | (Released, Input::Leased(_) | Input::LeaseFailed(_)) => {
                let mut actions = self.enter(Released, ReaperStep::GiveBack { is_reusable: self.is_reusable });
                actions.extend((!self.awaits_lease).then_some(ReaperStep::Stop));
                actions
            }
            _ => Vec::new(),
        }
    }

    fn enter(&mut self, stage: Stage, action: ReaperStep) -> Vec<ReaperStep> {
        self.stage = stage;
        vec![action]
    }

    fn finish(&mut self, outcome: Outcome) -> Vec<ReaperStep> {
        // In a shortage, an idle worker would hold the very process that a job lacks.
        self.is_reusable = !outcome.has_guests && !outcome.end.is_shortage();
        self.enter(Stage::Finished, ReaperStep::Tell(TaskEvent::Finished(outcome)))
    }

    fn pass_cancel_on(&self) -> Vec<ReaperStep> {
        Vec::from_iter(self.cancel.map(|Cancel { grace }| ReaperStep::Send(ToWorker::Kill { task: self.task, grace })))
    }
}
