//! The agent's own state.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::autostop::AutostopStatus;
use super::ids::{JobId, JobRef};
use super::lanes::{Lane, LaneSize, LaneUse};
use super::named_enum;
use super::resources::Capacity;
use super::text::OsText;
use super::ticks::EventStatus;
use super::time::Timestamp;
use super::units::Amount;

named_enum! {
    /// How the processes of a killed worker are found.
    #[derive(Default)]
    Containment, "a kind of containment" {
        /// Each worker has a cgroup.
        Cgroup = "cgroup",
        /// By ancestry, session and a marker in their environment.
        #[default]
        Subreaper = "subreaper",
    }
}

/// How the agent stands.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Info {
    /// The agent's process.
    pub pid: u32,
    /// Its version.
    pub version: String,
    /// Its state directory.
    pub home: OsText,
    /// When it started.
    pub started_at: Timestamp,
    /// How the processes of a killed worker are found.
    pub containment: Containment,
    /// What it may hand out.
    pub capacity: Capacity,
    /// How much of that is in use.
    pub load: Load,
    /// The executor pool.
    pub pool: PoolStatus,
    /// The ticker's events.
    pub events: Vec<EventStatus>,
    /// Autostop.
    pub autostop: AutostopStatus,
    /// Where the dashboard is, with its token, if one is served.
    pub dashboard_url: Option<String>,
    /// Where remote clients reach the API, if they can.
    pub api_url: Option<String>,
    /// What was wrong when the agent started.
    pub notices: Vec<String>,
    /// The cluster that runs gang jobs, if there is one.
    pub ray: Option<RayCluster>,
}

/// One of a job's processes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its id.
    pub pid: i32,
    /// How many of the job's processes are above it.
    pub depth: u32,
    /// Its user and system time.
    #[serde(with = "super::time::seconds", rename = "cpu_seconds")]
    pub cpu_time: Duration,
    /// Its resident size, in bytes.
    pub memory: u64,
    /// Its command line; a long one is cut.
    pub command: String,
}

/// How the agent reaches Ray.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RayCluster {
    /// `HOST:PORT`, or `auto`.
    pub address: String,
    /// The Python that has Ray.
    pub python: OsText,
}

/// How busy the queue is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// Jobs that are not final. An array or a pipeline counts once.
    pub unfinished: u64,
    /// Attempts in flight.
    pub running: u64,
    /// Jobs, array elements and pipeline tasks that have yet to start.
    pub waiting: u64,
    /// Whether the queue is paused.
    pub paused: bool,
    /// CPUs not reserved.
    pub free_cpus: Amount,
    /// Memory not reserved, in bytes.
    pub free_memory: u64,
    /// GPUs not reserved.
    pub free_gpus: Amount,
    /// Why the store cannot be written, while it cannot.
    pub storage_problem: Option<String>,
}

/// How the executor pool is being used.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Workers that are warm for jobs.
    pub idle_job_workers: usize,
    /// Each lane.
    pub lanes: Vec<LaneStatus>,
}

/// One lane's limits and use.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneStatus {
    /// Which.
    pub lane: Lane,
    /// Its limits.
    pub size: LaneSize,
    /// Its use.
    pub using: LaneUse,
}

/// The answer to a submit.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Submitted {
    /// The job's id.
    pub id: JobId,
    /// What the submitter should know, such as where the outputs will be.
    pub notes: Vec<String>,
}

/// Which jobs to list. They come in order of id.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// Which jobs.
    pub filter: Filter,
    /// Lists the members of this job instead of whole jobs.
    pub members_of: Option<JobId>,
    /// Continues after this one.
    pub after: Option<JobRef>,
    /// The size of the page; 0 for the largest allowed.
    pub limit: usize,
}

impl Listing {
    /// The first page of these jobs.
    pub fn of(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// The first page of an array's elements or a pipeline's tasks.
    pub fn members(job: JobId) -> Self {
        Self { members_of: Some(job), ..Self::default() }
    }
}

named_enum! {
    /// A choice among jobs by state.
    #[derive(Default)]
    Filter, "a filter" {
        /// All of them.
        #[default]
        All = "all",
        /// Those that are not final.
        Unfinished = "unfinished",
        /// Those that ended in any way but success.
        Unsuccessful = "unsuccessful",
    }
}

impl Filter {
    pub(crate) fn accepts(self, state: super::job::JobState) -> bool {
        match self {
            Self::All => true,
            Self::Unfinished => !state.is_final(),
            Self::Unsuccessful => state.is_final() && state != super::job::JobState::Succeeded,
        }
    }
}

/// One page of jobs.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Page {
    /// The jobs.
    pub jobs: Vec<super::job::Job>,
    /// What to pass as [`Listing::after`] for the next page, if there may be one.
    pub next: Option<JobRef>,
}

/// Which finished jobs to remove.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prune {
    /// Only those that ended at least this long ago.
    pub older_than: Duration,
    /// Also deletes snapshots that no remaining job uses, with the outputs in them.
    pub snapshots: bool,
}

/// What a prune removed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// Jobs, with their logs.
    pub jobs: u64,
    /// Snapshots.
    pub snapshots: u64,
    /// Snapshots that no job uses any more, and that were kept.
    pub snapshots_kept: u64,
}
