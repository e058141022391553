//! How the parts of the core stand.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::lanes::{Lane, LaneSize, LaneUse};
use super::units::Amount;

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
