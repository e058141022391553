//! What a reaper does next, as a pure function of what it hears.

use std::time::Duration;

use super::search::Remains;
use super::{Order, TaskEvent};
use crate::model::ids::{TaskId, WorkerId};
use crate::model::lease::{Followers, MovedOn};
use crate::model::plan::Cancel;
use crate::model::task::{End, Outcome, Stop};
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
    FoundOver(Box<Remains>),
    /// The time that this task had after its forced cancel is up.
    Overdue(TaskId),
}

pub enum ReaperStep {
    Tell(TaskEvent),
    /// To the worker, if it is connected.
    Send(ToWorker),
    WithdrawLease,
    CheckWorker,
    /// Has [`Input::Overdue`] come for this task.
    SetDeadline(TaskId),
    KillWorker,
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
    followers: Vec<TaskId>,
    is_recalled: bool,
    /// The current step's session. An earlier step's id may belong to a stranger by now.
    pub session: Option<i32>,
    stage: Stage,
    /// A lease that was withdrawn may be granted all the same, and then the worker must go back.
    awaits_lease: bool,
    cancels: Vec<(TaskId, Cancel)>,
    /// A new one, should it have to be sent again.
    time_limit: Option<Option<Duration>>,
    is_reusable: bool,
    /// Whether the worker has said anything of the task.
    was_heard: bool,
    /// It is the kernel that holds the task up, and not its worker.
    has_survivors: bool,
    has_killed_worker: bool,
}

impl ReaperState {
    pub fn new(task: TaskId, followers: Vec<TaskId>, adopts: bool) -> Self {
        let stage = if adopts { Stage::Searching } else { Stage::Leasing };
        Self {
            task,
            followers,
            is_recalled: false,
            session: None,
            stage,
            awaits_lease: !adopts,
            cancels: Vec::new(),
            time_limit: None,
            is_reusable: true,
            was_heard: false,
            has_survivors: false,
            has_killed_worker: false,
        }
    }

    /// The current task, and those that may follow it.
    pub fn tasks(&self) -> Vec<TaskId> {
        [&[self.task], &self.followers[..]].concat()
    }

    /// Whether the worker owes a first word, or the end of a task that was cancelled.
    pub fn awaits_worker(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Searching) && (!self.was_heard || !self.cancels.is_empty())
    }

    pub fn decide(&mut self, input: Input, now: Timestamp) -> Vec<ReaperStep> {
        use Stage::{Finished, Leasing, Ready, Released, Running, Searching};
        let never_started = |problem| Outcome::new(End::NeverStarted { problem }, now);
        self.awaits_lease &= !matches!(input, Input::Leased(_) | Input::LeaseFailed(_));
        self.was_heard |= matches!(input, Input::Said(_) | Input::Adopted);
        match (self.stage, input) {
            (Leasing, Input::Leased(worker)) => self.enter(Ready, ReaperStep::Tell(TaskEvent::WorkerLeased(worker))),
            (Leasing, Input::LeaseFailed(problem)) => self.finish(never_started(Some(problem))),
            (Leasing | Ready, Input::Order(Order::Terminate(_) | Order::TerminateOne(..))) => {
                [ReaperStep::WithdrawLease].into_iter().chain(self.finish(never_started(None))).collect()
            }
            (Ready, Input::Order(Order::Launch(task))) => self.enter(Running, ReaperStep::Send(ToWorker::Run(task))),
            (Ready, Input::Order(Order::LaunchLease(task, _))) if self.is_recalled => {
                // Still as a lease, so that the worker tells an agent that adopts it that it has no followers.
                let mut actions = self.enter(Running, ReaperStep::Send(ToWorker::RunLease(task, Followers::default())));
                actions.push(followers_ended(End::NeverStarted { problem: None }));
                actions
            }
            (Ready, Input::Order(Order::LaunchLease(task, followers))) => {
                self.followers = followers.ids().collect();
                self.enter(Running, ReaperStep::Send(ToWorker::RunLease(task, followers)))
            }
            (Ready | Running, Input::Order(Order::Recall)) => {
                self.is_recalled = true;
                Vec::from_iter((!self.followers.is_empty()).then_some(ReaperStep::Send(ToWorker::Recall)))
            }
            (Running, Input::Said(FromWorker::MovedOn(moved))) => self.move_on(moved).into_iter().collect(),
            (Running, Input::Said(FromWorker::GaveBack)) => {
                self.followers.clear();
                vec![followers_ended(End::NeverStarted { problem: None })]
            }
            (Ready, Input::Lost) => self.finish(never_started(None)),
            (Running | Searching, Input::Order(Order::Terminate(cancel))) => self.cancel(self.task, cancel),
            (Running | Searching, Input::Order(Order::TerminateOne(task, cancel))) => self.cancel(task, cancel),
            (Running | Searching, Input::Order(Order::SetTimeLimit(limit))) => {
                self.time_limit = Some(limit);
                self.pass_time_limit_on()
            }
            (Running | Searching, Input::Overdue(task)) if task == self.task && !self.has_survivors => {
                self.has_killed_worker = true;
                vec![ReaperStep::KillWorker]
            }
            (Running, Input::Order(Order::Verify)) => vec![ReaperStep::CheckWorker],
            (Running, Input::Said(FromWorker::Began(progress))) => {
                self.session = Some(progress.pid);
                vec![ReaperStep::Tell(TaskEvent::Began(progress))]
            }
            (Running, Input::Said(FromWorker::Reported(report))) => vec![ReaperStep::Tell(TaskEvent::Reported(report))],
            (Running, Input::Said(FromWorker::Stalled(survivors))) => {
                self.has_survivors = !survivors.is_empty();
                vec![ReaperStep::Tell(TaskEvent::Stalled(survivors))]
            }
            (Running, Input::Said(FromWorker::TreeEmpty(outcome))) => self.finish(outcome),
            (Searching, Input::FoundOver(remains)) => {
                let Remains { moved, followers, outcome } = *remains;
                let before =
                    moved.and_then(|moved| self.move_on(moved)).into_iter().chain(followers.map(followers_ended));
                before.chain(self.finish(outcome)).collect()
            }
            (Running, Input::Lost) => self.enter(Searching, ReaperStep::Search),
            (Searching, Input::Adopted) => {
                self.stage = Running;
                self.pass_time_limit_on().into_iter().chain(self.cancels.iter().map(kill)).collect()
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

    fn finish(&mut self, mut outcome: Outcome) -> Vec<ReaperStep> {
        outcome.stop = outcome.stop.or(self.has_killed_worker.then_some(Stop::Cancelled));
        // In a shortage, an idle worker would hold the very process that a job lacks.
        self.is_reusable = !outcome.has_guests && !outcome.end.is_shortage() && !self.has_killed_worker;
        self.enter(Stage::Finished, ReaperStep::Tell(TaskEvent::Finished(outcome)))
    }

    fn cancel(&mut self, task: TaskId, cancel: Cancel) -> Vec<ReaperStep> {
        let deadline = (cancel.grace == Some(Duration::ZERO)).then_some(ReaperStep::SetDeadline(task));
        let first = self.cancels.extract_if(.., |(other, _)| *other == task).next();
        let order = (task, first.map_or(cancel, |(_, first)| first.and(cancel)));
        self.cancels.push(order);
        [kill(&order)].into_iter().chain(deadline).collect()
    }

    fn pass_time_limit_on(&self) -> Vec<ReaperStep> {
        let Some(limit) = self.time_limit else { return Vec::new() };
        // The recall comes first, so the worker is at one of these tasks for good.
        let recall = (!self.followers.is_empty()).then_some(ToWorker::Recall);
        let limits = self.tasks().into_iter().map(|task| ToWorker::SetTimeLimit { task, limit });
        recall.into_iter().chain(limits).map(ReaperStep::Send).collect()
    }

    /// A worker that is adopted tells of all its lease, which may be no news.
    fn move_on(&mut self, moved: MovedOn) -> Option<ReaperStep> {
        let passed = self.followers.iter().position(|&task| task == moved.current)?;
        self.followers.drain(..=passed);
        self.task = moved.current;
        self.session = None;
        Some(ReaperStep::Tell(TaskEvent::MovedOn(moved)))
    }
}

fn kill(&(task, Cancel { grace }): &(TaskId, Cancel)) -> ReaperStep {
    ReaperStep::Send(ToWorker::Kill { task, grace })
}

fn followers_ended(end: End) -> ReaperStep {
    ReaperStep::Tell(TaskEvent::FollowersEnded(end))
}
