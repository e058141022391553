//! What jobs have taken, added up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::resources::GpuRequest;
use super::time::{Timestamp, seconds};

/// What one user's jobs of one name have reserved.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UsageTotal {
    /// The user.
    pub user: Option<String>,
    /// The name.
    pub name: Option<String>,
    /// How many jobs. An array counts once.
    pub jobs: u64,
    /// CPUs times how long they were held.
    #[serde(with = "seconds", rename = "cpu_seconds")]
    pub cpu_time: Duration,
    /// GPUs times how long they were held.
    #[serde(with = "seconds", rename = "gpu_seconds")]
    pub gpu_time: Duration,
}

impl UsageTotal {
    /// Adds the part of a plain job's or a member's attempts that lies between the two times.
    pub(crate) fn add(&mut self, job: &Job, since: Timestamp, now: Timestamp) {
        // A pool's job uses what its worker has reserved.
        let nodes = if job.pool().is_some() { 0.0 } else { f64::from(job.nodes.max(1)) };
        let gpus = job.resources.wanted_gpus().map(GpuRequest::count).unwrap_or_default();
        for attempt in job.attempts.iter().filter(|attempt| attempt.state != super::job::JobState::Pending) {
            let held = attempt.ended_at.unwrap_or(now).since(attempt.started_at.max(since)).as_secs_f64() * nodes;
            let times = |amount: f64| Duration::try_from_secs_f64(held * amount).unwrap_or_default();
            self.cpu_time += times(job.resources.cpus.as_f64());
            self.gpu_time += times(gpus.as_f64());
        }
    }
}

/// The bytes that jobs' files take.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DiskUse {
    /// Of logs. `None` while they are first being counted.
    pub logs: Option<u64>,
    /// Of snapshots, with the outputs in them. A shared agent's are in its users' homes, and are not counted.
    pub snapshots: Option<u64>,
}
