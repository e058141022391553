//! The stored form of a job: its public record, and what the scheduler needs to carry it on.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{JobId, JobRef, WorkerId};
use super::job::{Counts, Job, JobKind, JobState, POOL_LABEL};
use super::ledger::Grant;
use super::oversight::Imposed;
use super::range::CancelledRanges;
use super::resources::Resources;
use super::sequel::{Part, Rest};
use super::shares::Counted;
use super::site::Site;
use super::spec::{JobSpec, Layout};
use super::sweep::{self, KeptSweep};
use super::task_spec::{RetryPolicy, TaskSpec};
use super::text::{OsText, shorten};
use super::time::Timestamp;
use super::user::Owner;

const COMMAND_SHOWN: usize = 1000;

/// One row of the job table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub job: Job,
    /// On a whole job's row, unless it is a finished plain job that was never edited.
    pub plan: Option<Arc<Plan>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Arc<KeptSweep>>,
    #[serde(skip_serializing_if = "CancelledRanges::is_empty")]
    pub cancelled: CancelledRanges,
    /// Dependencies that are not met yet. A job that was skipped keeps them, for its rerun.
    pub blocked_by: Vec<Dependency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    #[serde(skip_serializing_if = "Imposed::is_empty")]
    pub imposed: Imposed,
    /// While an attempt is in flight.
    pub run: Option<InFlight>,
    /// Of an array or a pipeline that has begun and has nothing running: the member that is next.
    #[serde(skip)]
    pub stalled_at: Option<u32>,
    /// Whether its next member waits because it could run into a planned pause.
    #[serde(skip)]
    pub would_overrun: bool,
}

/// Why a job may not start, though nothing else stands in its way. It is stored as its sentence.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    /// Until the queue is resumed.
    #[serde(rename = "the database lost its last changes, so this job may have run; cancel it, or `headlet resume`")]
    MayHaveRun,
    /// Until its user releases it.
    #[serde(rename = "held until `headlet release`")]
    ByUser,
    /// Until the controller that submitted it releases it.
    #[serde(untagged)]
    ByController(Box<str>),
}

impl std::fmt::Display for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The part of a spec that scheduling needs. Environments stay in the store until launch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub layout: Layout,
    pub tasks: Vec<TaskPlan>,
    #[serde(default)]
    pub pool: Option<Box<str>>,
    #[serde(default)]
    pub is_endless: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_within: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Owner,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_preemptible: bool,
    /// What storing the job takes of its owner's cap, before anything has run.
    #[serde(default, skip_serializing_if = "super::job::is_zero")]
    pub stored_bytes: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_on_end: bool,
    /// Its layout, and its tasks' resources and time limits, then replace those of the stored spec.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_edited: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Box<Part>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskPlan {
    pub name: Option<String>,
    pub command: String,
    pub cwd: OsText,
    pub resources: Resources,
    pub retry: RetryPolicy,
    pub auxiliary: Option<Duration>,
    pub has_setup: bool,
    pub has_callback: bool,
    pub has_cleanup: bool,
    pub nodes: u32,
    /// Its time limit, its grace period and its clean-up together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub longest: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub on: JobRef,
    pub needs_success: bool,
}

/// The intent to run an attempt. Nothing is spawned until it is stored with its worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InFlight {
    pub grant: Grant,
    pub worker: Option<WorkerId>,
    pub cancel: Option<Cancel>,
    /// The pool's worker whose resources it uses.
    #[serde(default)]
    pub host: Option<JobId>,
    /// Its callback has heard that it runs. A worker says so again to each agent that adopts it.
    #[serde(default)]
    pub is_announced: bool,
    /// A worker of the first release cannot be told a new time limit.
    #[serde(default)]
    pub takes_time_limit: bool,
    /// It is not known to have started, since others of its lease come first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_following: bool,
}

/// An order to end a task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cancel {
    /// Replaces the task's own grace period.
    pub grace: Option<Duration>,
}

impl Cancel {
    /// Cancellation only escalates: of two orders, the shorter grace stands.
    pub fn and(self, other: Self) -> Self {
        Self { grace: self.grace.into_iter().chain(other.grace).min() }
    }
}

impl Row {
    /// The row of a job that was just accepted.
    pub fn accepted(id: JobId, spec: &JobSpec, snapshot: Option<OsText>, at: Timestamp) -> Self {
        let tasks: Vec<_> = spec.tasks.iter().map(|task| TaskPlan::of(task, spec)).collect();
        let stored_bytes = if spec.owner.is_some() { stored_size(spec, &tasks) } else { 0 };
        let plan = Plan {
            layout: spec.layout.clone(),
            tasks,
            pool: spec.pool.as_deref().map(Into::into),
            is_endless: spec.controller.is_endless,
            start_within: spec.tasks.iter().filter_map(|task| task.start_within).min(),
            owner: spec.owners_key(),
            is_preemptible: spec.preemptible,
            stored_bytes,
            has_on_end: spec.on_end.is_some(),
            is_edited: false,
            part: spec.part().cloned().map(Box::new),
        };
        let mut job = Job {
            id,
            name: spec.name.clone(),
            user: spec.owner.as_ref().map(|owner| owner.name.clone()),
            uid: spec.owner.as_ref().map(|owner| owner.uid),
            priority: spec.priority,
            preemptible: spec.preemptible,
            labels: spec.labels.clone(),
            rerun_of: spec.rerun_of,
            stdin: spec.stdin,
            tied: spec.tied,
            submitted_at: at,
            snapshot,
            ..Job::default()
        };
        job.usage.disk_bytes = plan.stored_bytes;
        job.labels.extend(spec.pool.clone().map(|pool| (POOL_LABEL.into(), pool)));
        if let Some(first) = plan.tasks.first() {
            job.command = first.command.clone();
            job.cwd = first.cwd.clone();
            job.resources = first.resources.clone();
            job.timeout = first.timeout;
            job.nodes = plan.tasks.iter().map(|task| task.nodes).max().unwrap_or(1);
        }
        job.kind = match plan.layout {
            Layout::Single => JobKind::Single,
            Layout::Array(_) => JobKind::Array,
            Layout::Serial => JobKind::Serial,
            Layout::Parallel => JobKind::Parallel,
        };
        if plan.layout.is_pipeline() {
            let names: Vec<&str> = plan.tasks.iter().map(|task| task.name.as_deref().unwrap_or("task")).collect();
            let joint = if job.kind == JobKind::Serial { " -> " } else { " & " };
            job.command = shorten(&names.join(joint), COMMAND_SHOWN).into();
        }
        job.members = (job.kind != JobKind::Single).then(|| plan.first_counts());
        let hold = spec.controller.hold.as_deref().map(|reason| Hold::ByController(reason.into()));
        let blocked_by = Dependency::all_of(spec).collect();
        Self { job, plan: Some(Arc::new(plan)), sweep: spec.kept_sweep.clone(), blocked_by, hold, ..Self::default() }
    }

    pub fn rest(&self) -> Option<Rest> {
        self.plan.as_ref()?.rest()
    }

    /// A member that has no row of its own: members get one only when something happens to them.
    pub fn untouched_member(&self, index: u32) -> Option<Job> {
        let plan = self.plan.as_ref().filter(|plan| plan.layout != Layout::Single && plan.has(index))?;
        let whole = &self.job;
        let task = plan.task(index);
        let cancelled_at = self.cancelled.around(index).map(|range| range.at);
        let (state, reason) = match cancelled_at.map_or(whole.state, |_| JobState::Cancelled) {
            JobState::Cancelling | JobState::Cancelled => (JobState::Cancelled, Some("cancelled before it started")),
            JobState::Skipped => (JobState::Skipped, whole.reason.as_deref()),
            JobState::Succeeded => (JobState::Skipped, Some("the primary tasks ended before it started")),
            state if state.is_final() => (JobState::Skipped, Some("an earlier task did not succeed")),
            _ => (JobState::Pending, None),
        };
        let values = self.sweep.as_ref().map(|sweep| sweep.values_of(index)).unwrap_or_default();
        Some(Job {
            id: whole.id,
            member: Some(index),
            name: task.name.clone().filter(|_| plan.layout.is_pipeline()).or_else(|| whole.name.clone()),
            state,
            reason: reason.map(Into::into),
            command: task.command.clone(),
            cwd: sweep::filled_directory(&task.cwd, &values),
            snapshot: whole.snapshot.clone(),
            user: whole.user.clone(),
            uid: whole.uid,
            priority: whole.priority,
            preemptible: whole.preemptible,
            resources: task.resources.clone(),
            nodes: task.nodes,
            timeout: task.timeout,
            values,
            submitted_at: whole.submitted_at,
            ended_at: cancelled_at.or(whole.ended_at),
            changes: whole.cancels(cancelled_at.is_some()),
            ..Job::default()
        })
    }
}

/// Its spec, its sweep's values, and its row, which is mostly its plan.
fn stored_size(spec: &JobSpec, tasks: &[TaskPlan]) -> u64 {
    let values = spec.kept_sweep.as_ref().map_or(0, |sweep| sweep.bytes());
    values + rmp_serde::to_vec_named(&(spec, tasks)).map_or(0, |bytes| bytes.len() as u64)
}

impl Dependency {
    pub fn all_of(spec: &JobSpec) -> impl Iterator<Item = Self> {
        let after = spec.after.iter().map(|&on| Self { on, needs_success: true });
        after.chain(spec.after_any.iter().map(|&on| Self { on, needs_success: false }))
    }
}

impl TaskPlan {
    fn of(task: &TaskSpec, spec: &JobSpec) -> Self {
        let command = match (&task.run, &task.setup) {
            (Some(run), _) => run.to_string(),
            (None, Some(setup)) => setup.to_string().trim().into(),
            (None, None) => String::new(),
        };
        let command = super::secrets::masked(&command, &task.secrets);
        let has_cleanup = task.cleanup.is_some() || task.has_own_files();
        let cleanup = if has_cleanup { super::limits::CLEANUP_LIMIT } else { Duration::ZERO };
        Self {
            name: task.name.clone(),
            command: shorten(spec.controller.shown_command.as_ref().unwrap_or(&command), COMMAND_SHOWN).into(),
            cwd: task.cwd.clone().or_else(|| spec.cwd.clone()).unwrap_or_default(),
            resources: task.resources.clone(),
            retry: task.retry.clone(),
            auxiliary: task.auxiliary,
            has_setup: task.setup.is_some() || !task.mounts.is_empty() || task.has_own_files(),
            has_cleanup,
            nodes: task.nodes,
            timeout: task.timeout,
            has_callback: task.event_callback.is_some(),
            longest: task.timeout.map(|timeout| timeout.saturating_add(task.grace).saturating_add(cleanup)),
        }
    }
}

/// A plain job counts as having one member, with index 0.
impl Plan {
    pub fn task(&self, index: u32) -> &TaskPlan {
        &self.tasks[self.layout.task_position(index)]
    }

    /// Whether its members need nothing between one and the next but a worker.
    pub fn may_be_leased(&self) -> bool {
        let is_plain =
            |task: &TaskPlan| !task.has_cleanup && !task.has_callback && task.resources.wanted_gpus().is_none();
        let is_here = matches!(self.layout, Layout::Array(_)) && self.site(0) == Site::Here;
        is_here && !self.is_preemptible && self.tasks.iter().all(is_plain)
    }

    /// The plan once its job is as this spec says.
    pub fn edited(&self, spec: &JobSpec) -> Self {
        let tasks = spec.tasks.iter().zip(&self.tasks).map(|(task, before)| {
            let TaskPlan { resources, timeout, longest, .. } = TaskPlan::of(task, spec);
            TaskPlan { resources, timeout, longest, ..before.clone() }
        });
        Self { layout: spec.layout.clone(), tasks: tasks.collect(), is_edited: true, ..self.clone() }
    }

    /// Brings the stored spec up to date with any edits.
    pub fn amend(&self, spec: &mut JobSpec) {
        if self.is_edited {
            spec.layout = self.layout.clone();
            for (task, planned) in spec.tasks.iter_mut().zip(&self.tasks) {
                task.resources = planned.resources.clone();
                task.timeout = planned.timeout;
            }
        }
    }

    pub fn site(&self, index: u32) -> Site<'_> {
        match &self.pool {
            Some(pool) => Site::Pool(pool),
            None if self.task(index).nodes > 1 => Site::Cluster,
            None => Site::Here,
        }
    }

    pub fn counted(&self) -> Counted {
        match self.pool {
            Some(_) => Counted::AsTenant,
            None if self.is_preemptible => Counted::AsPreemptible,
            None => Counted::AsJob,
        }
    }

    pub fn rest(&self) -> Option<Rest> {
        self.part.as_ref()?.rest
    }

    /// How its members stand before any has started.
    pub fn first_counts(&self) -> Counts {
        Counts { pending: self.count(), ..self.rest().map(|rest| rest.counts).unwrap_or_default() }
    }

    /// How many members it runs. What follows is also about those alone, and not about the [`Rest`].
    pub fn count(&self) -> u64 {
        match (&self.part, &self.layout) {
            (Some(part), _) => part.own.count(),
            (None, Layout::Array(array)) => array.count(),
            (None, _) => self.tasks.len() as u64,
        }
    }

    pub fn has(&self, index: u32) -> bool {
        self.first_from(index) == Some(index)
    }

    pub fn first_from(&self, from: u32) -> Option<u32> {
        self.part.as_ref().map_or_else(|| self.first_in_layout(from), |part| part.own.first_from(from))
    }

    /// The members that it lists, which include the [`Rest`].
    pub fn listed_from(&self, from: u32) -> impl Iterator<Item = u32> {
        let first = |from| if self.rest().is_some() { self.first_in_layout(from) } else { self.first_from(from) };
        std::iter::successors(first(from), move |last| first(last.checked_add(1)?))
    }

    fn first_in_layout(&self, from: u32) -> Option<u32> {
        match &self.layout {
            Layout::Array(array) => array.first_from(from),
            _ => ((from as usize) < self.tasks.len()).then_some(from),
        }
    }

    pub fn next_after(&self, index: u32) -> Option<u32> {
        self.first_from(index.checked_add(1)?)
    }

    pub fn indexes_from(&self, from: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(self.first_from(from), |&last| self.next_after(last))
    }
}
