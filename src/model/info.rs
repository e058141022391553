//! The agent's own state.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::autostop::AutostopStatus;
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
    pub pid: i32,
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
    pub executor: ExecutorStatus,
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
pub struct ExecutorStatus {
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
