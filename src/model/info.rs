//! How the parts of the core stand.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::JobRef;
use super::lanes::{Lane, LaneSize, LaneUse};
use super::text::{printable, some_of};
use super::time::Timestamp;
use super::units::{Amount, format_size};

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
    /// When it will be. Until then, only jobs that will be over by that time start.
    pub pause_at: Option<Timestamp>,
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

/// Who has a GPU, and what it is doing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GpuUse {
    /// Its id.
    pub id: String,
    /// This agent's jobs that hold it.
    pub holders: Vec<GpuHolder>,
    /// What else uses it.
    pub strangers: Vec<Stranger>,
    /// How much of the last moment it spent computing, in percent, if the driver tells.
    pub load: Option<u32>,
    /// Bytes of its memory that are in use, if the driver tells.
    pub memory_used: Option<u64>,
    /// Why it cannot be used, while it or its driver does not answer.
    pub fault: Option<String>,
}

/// A job that holds a GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuHolder {
    /// The job.
    pub job: JobRef,
    /// Its user.
    pub user: Option<String>,
    /// Whether it has had the GPU for a while, and no recent look found that busy.
    pub is_idle: bool,
}

/// A process that uses a GPU, and belongs to no job of this agent's that holds it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stranger {
    /// Its id, as the driver gives it.
    pub pid: i32,
    /// Its user, unless it cannot be seen from here.
    pub user: Option<String>,
    /// Its name, likewise.
    pub command: Option<String>,
    /// Its job, if it is one of this agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobRef>,
}

impl fmt::Display for Stranger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(job) = self.job {
            write!(f, "job {job}, which does not hold it: ")?;
        }
        write!(f, "pid {}", self.pid)?;
        match (&self.command, &self.user) {
            (Some(command), Some(user)) => write!(f, " ({} of {user})", printable(command)),
            _ => Ok(()),
        }
    }
}

impl GpuUse {
    /// One line, without its id.
    pub(crate) fn described(&self) -> String {
        let holders = self.holders.iter().map(|GpuHolder { job, user, is_idle }| {
            let user = user.as_ref().map_or(String::new(), |user| format!(" of {user}"));
            format!("job {job}{user}{}", if *is_idle { " (idle)" } else { "" })
        });
        let users: Vec<String> = holders.chain(self.strangers.iter().map(Stranger::to_string)).collect();
        let users = (!users.is_empty()).then(|| some_of(users.iter()));
        let free = (users.is_none() && self.fault.is_none()).then(|| "free".into());
        let load = self.load.map(|load| format!("{load}% load"));
        let memory = self.memory_used.map(|used| format!("{} in use", format_size(used)));
        [self.fault.clone(), free, users, load, memory].into_iter().flatten().collect::<Vec<_>>().join("; ")
    }
}
