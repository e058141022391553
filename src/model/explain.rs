//! Why a job waits. It is worked out when someone asks, so that no change touches every job.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::ids::{JobId, JobRef};
use super::job::{Job, JobState};
use super::ledger::Ledger;
use super::plan::Row;
use super::resources::Resources;
use super::site::Site;
use super::spec::Layout;
use super::text::{counted, some_of};
use super::units::{Amount, format_size};

/// What all waiting jobs are up against.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct QueueState {
    pub ledger: Ledger,
    pub paused: bool,
    /// Why a task for the cluster waits.
    pub cluster_wait: &'static str,
    pub protected: Option<JobId>,
    /// By pool, at least how many jobs wait for a worker.
    pub pool_queues: BTreeMap<String, u64>,
    /// What is running on each pool's worker.
    pub tenants: BTreeMap<JobId, JobRef>,
    /// The arrays and pipelines that have begun and have nothing running, each with the member that is next.
    pub stalled: Arc<BTreeMap<JobId, u32>>,
}

#[derive(Debug, PartialEq)]
pub enum Wait {
    Dependencies(Vec<JobRef>),
    Held(String),
    Paused,
    EarlierTask,
    ArrayCap(u32),
    Worker { pool: String, wanted: Resources },
    Cluster(&'static str),
    TooLarge(String),
    Gpus(String),
    Cpus { wanted: Amount, free: Amount },
    Memory { wanted: u64, free: u64 },
    Behind(JobId),
    Turn,
}

/// Why `job`, which is `whole` or one of its members, has not started.
pub fn explain(job: &Job, whole: &Row, queue_state: &QueueState) -> Wait {
    let ledger = &queue_state.ledger;
    let wanted = &job.resources;
    let counts = whole.job.members.unwrap_or_default();
    if !whole.blocked_by.is_empty() {
        return Wait::Dependencies(whole.blocked_by.iter().map(|dependency| dependency.on).collect());
    }
    if let Some(reason) = &whole.hold {
        return Wait::Held(reason.to_string());
    }
    if queue_state.paused {
        return Wait::Paused;
    }
    match whole.plan.as_ref().map(|plan| &plan.layout) {
        Some(Layout::Serial) if job.member.is_some_and(|index| u64::from(index) > counts.succeeded) => {
            return Wait::EarlierTask;
        }
        Some(Layout::Array(array)) if array.cap().is_some_and(|cap| counts.running >= u64::from(cap)) => {
            return Wait::ArrayCap(array.cap().unwrap_or_default());
        }
        _ => {}
    }
    let index = job.member.unwrap_or(0);
    let site = whole.plan.as_ref().map_or(Site::Here, |plan| plan.site(index));
    if let Site::Pool(pool) = site {
        // After an attempt, the job itself shows what its host had.
        let wanted = whole.plan.as_ref().map_or(wanted, |plan| &plan.task(index).resources);
        Wait::Worker { pool: pool.into(), wanted: wanted.clone() }
    } else if site == Site::Cluster {
        Wait::Cluster(queue_state.cluster_wait)
    } else if !ledger.capacity().could_hold(wanted) {
        Wait::TooLarge(ledger.capacity().described_for(wanted))
    } else if let Some(request) = wanted.wanted_gpus().filter(|request| ledger.pick_gpus(request, |_| true).is_none()) {
        Wait::Gpus(request.described())
    } else if wanted.cpus > ledger.free_cpus() {
        Wait::Cpus { wanted: wanted.cpus, free: ledger.free_cpus() }
    } else if wanted.memory > ledger.free_memory() {
        Wait::Memory { wanted: wanted.memory, free: ledger.free_memory() }
    } else {
        queue_state.protected.filter(|&first| first != job.id).map_or(Wait::Turn, Wait::Behind)
    }
}

/// Fills in the reason of a job that waits, unless it has one already, as during a backoff. `find` gives a member
/// that has a row.
pub fn with_reason(mut job: Job, whole: &Row, queue_state: &QueueState, find: impl Fn(JobRef) -> Option<Job>) -> Job {
    if job.reason.is_none() && job.is_waiting() {
        job.reason = match job.members {
            Some(_) => explain_members(whole, queue_state, find),
            None => Some(explain(&job, whole, queue_state).to_string()),
        };
    }
    job
}

/// An array or a pipeline waits for what its next member does.
fn explain_members(whole: &Row, queue_state: &QueueState, find: impl Fn(JobRef) -> Option<Job>) -> Option<String> {
    let plan = whole.plan.as_ref()?;
    let has_begun = whole.job.state != JobState::Pending;
    let index = queue_state.stalled.get(&whole.job.id).copied().or(plan.first_from(0).filter(|_| !has_begun))?;
    let reference = whole.job.id.member(index);
    let next = find(reference).or_else(|| whole.untouched_member(index))?;
    let why = next.reason.clone().unwrap_or_else(|| explain(&next, whole, queue_state).to_string());
    Some(match plan.layout.is_pipeline() {
        true if has_begun => format!("task {reference}: {why}"),
        false if next.reason.is_some() => format!("element {reference}: {why}"),
        _ => why,
    })
}

impl Job {
    /// Whether it is pending, or all that is left of it is.
    pub(crate) fn is_waiting(&self) -> bool {
        let all_wait = self.members.is_some_and(|counts| counts.running == 0 && counts.pending > 0);
        self.state == JobState::Pending || (self.state == JobState::Running && all_wait)
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dependencies(jobs) => write!(f, "waiting for job {}", some_of(jobs.iter())),
            Self::Held(reason) => f.write_str(reason),
            Self::Paused => f.write_str("the queue is paused; `headlet resume` starts it again"),
            Self::EarlierTask => f.write_str("waiting for an earlier task"),
            Self::ArrayCap(cap) => write!(f, "the array runs at most {cap} at once"),
            Self::Worker { pool, wanted } if *wanted == Resources::default() => {
                write!(f, "waiting for a worker of the pool {pool}")
            }
            Self::Worker { pool, wanted } => write!(f, "waiting for a worker of the pool {pool} that has {wanted}"),
            Self::Cluster(reason) => f.write_str(reason),
            Self::TooLarge(has) => write!(f, "needs more than this agent has ({has}); restart the agent with more"),
            Self::Gpus(wanted) => write!(f, "waiting for {wanted}"),
            Self::Cpus { wanted, free } => write!(f, "waiting for {} ({free} free)", counted(wanted, "CPU")),
            Self::Memory { wanted, free } => {
                write!(f, "waiting for {} of memory ({} free)", format_size(*wanted), format_size(*free))
            }
            Self::Behind(job) => write!(f, "room is being kept for job {job}, which is ahead of it"),
            Self::Turn => f.write_str("waiting for its turn"),
        }
    }
}
