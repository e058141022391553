//! Why a job waits. It is worked out when someone asks, so that no change touches every job.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::bar::Bar;
use super::ids::{JobId, JobRef};
use super::job::{Job, JobState};
use super::ledger::Ledger;
use super::oversight::Aspect;
use super::plan::Row;
use super::resources::Resources;
use super::shares::{Capped, Caps, Holding};
use super::site::Site;
use super::spec::Layout;
use super::text::{counted, some_of};
use super::time::Timestamp;
use super::units::{Amount, format_size};
use super::user::{Owner, UserKey};

/// What all waiting jobs are up against.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct QueueState {
    pub ledger: Ledger,
    /// The part of it that preemptible jobs hold.
    pub preemptible: Ledger,
    /// The user whose job goes next.
    pub first_user: Option<(UserKey, String)>,
    pub caps: Caps,
    pub holdings: BTreeMap<UserKey, Holding>,
    pub bars: Arc<BTreeMap<UserKey, Bar>>,
    /// By id, why each GPU is not handed out.
    pub withheld: Arc<BTreeMap<String, String>>,
    /// The number of a check of who uses the GPUs, while an attempt waits for it.
    pub wanted_gpu_check: Option<u64>,
    /// Whether a job might start if a withheld GPU came back.
    pub waits_for_withheld: bool,
    pub paused: bool,
    pub pause_at: Option<Timestamp>,
    /// Why a task for the cluster waits.
    pub cluster_wait: &'static str,
    pub protected: Option<JobId>,
    /// By pool, at least how many jobs wait for a worker.
    pub pool_queues: BTreeMap<String, u64>,
    /// What is running on each pool's worker.
    pub tenants: BTreeMap<JobId, JobRef>,
    /// The pools' workers that have long been idle, and hold what another user's job waits for.
    pub hosts_in_the_way: BTreeSet<JobId>,
    /// The endless jobs that have ended and whose resources are still kept, each with its controller's name for it.
    pub vacated: Arc<BTreeMap<JobId, String>>,
    pub lacks_disk: bool,
}

impl QueueState {
    /// The ledger that a job which is not preemptible goes by.
    pub fn firm_ledger(&self) -> Ledger {
        self.ledger.without(&self.preemptible)
    }

    pub fn holding(&self, owner: Owner) -> Option<Holding> {
        owner.map(|user| self.holdings.get(&user).copied().unwrap_or_default())
    }
}

#[derive(Debug, PartialEq)]
pub enum Wait {
    Cap {
        capped: Capped,
        could_give_way: bool,
    },
    /// A cap has been lowered to less than it asks for.
    BeyondCap(Capped),
    /// Beside what it waits for, this user goes first.
    Share(Box<Wait>, String),
    /// Beside what it waits for, these are the GPUs that others use.
    Withheld(Box<Wait>, String),
    Dependencies(Vec<JobRef>),
    Held(String),
    Barred(Bar),
    HeldByAdmin(String),
    Paused,
    PlannedPause(Timestamp),
    Disk,
    EarlierTask,
    ArrayCap(u32),
    Worker {
        pool: String,
        wanted: Resources,
    },
    Cluster(&'static str),
    TooLarge(String),
    Gpus(String),
    Cpus {
        wanted: Amount,
        free: Amount,
    },
    Memory {
        wanted: u64,
        free: u64,
    },
    Behind(JobId),
    Turn,
}

/// Why `job`, which is `whole` or one of its members, has not started.
pub fn explain(job: &Job, whole: &Row, queue_state: &QueueState) -> Wait {
    let wanted = &job.resources;
    let counts = whole.job.members.unwrap_or_default();
    let owner = whole.plan.as_ref().and_then(|plan| plan.owner);
    if let Some(&bar) = owner.and_then(|user| queue_state.bars.get(&user)) {
        return Wait::Barred(bar);
    }
    if !whole.blocked_by.is_empty() && whole.hold.is_none() {
        return Wait::Dependencies(whole.blocked_by.iter().map(|dependency| dependency.on).collect());
    }
    if let Some(admin) = whole.imposed.admin_behind(Aspect::Hold) {
        return Wait::HeldByAdmin(admin.into());
    }
    if let Some(reason) = &whole.hold {
        return Wait::Held(reason.to_string());
    }
    if queue_state.paused {
        return Wait::Paused;
    }
    if let Some(at) = queue_state.pause_at.filter(|_| whole.would_overrun) {
        return Wait::PlannedPause(at);
    }
    if queue_state.lacks_disk {
        return Wait::Disk;
    }
    let next_task = whole.plan.as_ref().filter(|plan| plan.layout == Layout::Serial).and_then(|plan| {
        plan.indexes_from(0).nth(counts.succeeded.saturating_sub(plan.first_counts().succeeded) as usize)
    });
    match whole.plan.as_ref().map(|plan| &plan.layout) {
        Some(Layout::Serial) if job.member > next_task => {
            return Wait::EarlierTask;
        }
        Some(Layout::Array(array)) if array.cap().is_some_and(|cap| counts.running >= u64::from(cap)) => {
            return Wait::ArrayCap(array.cap().unwrap_or_default());
        }
        _ => {}
    }
    let index = job.member.unwrap_or(0);
    let site = whole.plan.as_ref().map_or(Site::Here, |plan| plan.site(index));
    let capped = queue_state.holding(owner).and_then(|has| match site {
        Site::Here => queue_state.caps.against_starting(&has, wanted, job.preemptible),
        _ => queue_state.caps.against_any_start(&has),
    });
    let most_gpus = queue_state.caps.gpus.filter(|_| capped.is_some() && !job.preemptible && site == Site::Here);
    if let Some(most) = most_gpus.filter(|&most| wanted.wanted_gpus().is_some_and(|gpus| gpus.count() > most)) {
        Wait::BeyondCap(Capped::Gpus(most))
    } else if let Some(capped) = capped {
        Wait::Cap { capped, could_give_way: whole.plan.as_ref().is_some_and(|plan| !plan.is_endless) }
    } else if let Site::Pool(pool) = site {
        // After an attempt, the job itself shows what its host had.
        let wanted = whole.plan.as_ref().map_or(wanted, |plan| &plan.task(index).resources);
        Wait::Worker { pool: pool.into(), wanted: wanted.clone() }
    } else if site == Site::Cluster {
        Wait::Cluster(queue_state.cluster_wait)
    } else if !queue_state.ledger.capacity().could_hold(wanted) {
        Wait::TooLarge(queue_state.ledger.capacity().described_for(wanted))
    } else if job.preemptible {
        lack_of_room(job, &queue_state.ledger, queue_state)
    } else {
        let lack = lack_of_room(job, &queue_state.firm_ledger(), queue_state);
        match &queue_state.first_user {
            Some((first, name)) if owner != Some(*first) => Wait::Share(lack.into(), name.clone()),
            _ => lack,
        }
    }
}

fn lack_of_room(job: &Job, ledger: &Ledger, queue_state: &QueueState) -> Wait {
    let wanted = &job.resources;
    if let Some(request) = wanted.wanted_gpus().filter(|request| ledger.pick_gpus(request, |_| true).is_none()) {
        let lack = Wait::Gpus(request.described());
        let useful = ledger.capacity().gpus.iter().filter(|gpu| request.accepts(gpu));
        let taken: Vec<String> = useful
            .filter_map(|gpu| Some(format!("GPU {} is {}", gpu.id, queue_state.withheld.get(&gpu.id)?)))
            .collect();
        if taken.is_empty() { lack } else { Wait::Withheld(lack.into(), some_of(taken.iter())) }
    } else if wanted.cpus > ledger.free_cpus() {
        Wait::Cpus { wanted: wanted.cpus, free: ledger.free_cpus() }
    } else if wanted.memory > ledger.free_memory() {
        Wait::Memory { wanted: wanted.memory, free: ledger.free_memory() }
    } else {
        queue_state.protected.filter(|&first| first != job.id && !job.preemptible).map_or(Wait::Turn, Wait::Behind)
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
    let index = whole.stalled_at.or(plan.first_from(0).filter(|_| !has_begun))?;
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
            Self::Cap { capped, could_give_way } => {
                write!(f, "its user is at a cap: {capped}{}", capped.way_around(*could_give_way))
            }
            Self::BeyondCap(capped) => write!(f, "it can no longer start, since {capped}; cancel it, and ask for less"),
            Self::Share(lack, first) => write!(f, "{lack}; by fair share {first} goes first, having used less lately"),
            Self::Withheld(lack, taken) => write!(f, "{lack}; {taken}"),
            Self::Dependencies(jobs) => write!(f, "waiting for job {}", some_of(jobs.iter())),
            Self::Held(reason) => f.write_str(reason),
            Self::Barred(bar) => bar.fmt(f),
            Self::Paused => f.write_str("the queue is paused; `headlet resume` starts it again"),
            Self::HeldByAdmin(admin) => write!(f, "held by the admin {admin}, until an admin releases it"),
            Self::PlannedPause(at) => {
                write!(f, "it could run past {at}, when the queue pauses; a --timeout that ends sooner lets it start")
            }
            Self::Disk => f.write_str("the state directory's disk is full; `headlet doctor` says what takes the room"),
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
