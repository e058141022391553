//! What is known about a job.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{JobId, JobRef};
use super::info::GpuUse;
use super::input::Stdin;
use super::named_enum;
use super::oversight::JobChange;
use super::resources::Resources;
use super::text::OsText;
use super::time::{Timestamp, optional_seconds, seconds};
use super::units::format_size;

pub const POOL_LABEL: &str = "headlet.pool";
pub const SERVICE_LABEL: &str = "headlet.service";

named_enum! {
    /// Where a job stands. A job in a final state has no process left.
    #[derive(Default)]
    JobState, "a job state" {
        /// Waiting for its turn, for another job, or for a retry.
        #[default]
        Pending = "pending",
        /// Running its setup.
        SettingUp = "setting_up",
        /// Running.
        Running = "running",
        /// Told to end, with processes still alive.
        Cancelling = "cancelling",
        /// Exited with code 0.
        Succeeded = "succeeded",
        /// Exited with another code, was killed, or could not start.
        Failed = "failed",
        /// Its setup failed.
        FailedSetup = "failed_setup",
        /// Ended by its time limit.
        TimedOut = "timed_out",
        /// Ended by a cancel.
        Cancelled = "cancelled",
        /// Never ran, because what it waited for did not succeed.
        Skipped = "skipped",
        /// Its outcome cannot be known, as after a reboot.
        Lost = "lost",
    }
}

impl JobState {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::SettingUp | Self::Running | Self::Cancelling)
    }

    /// Whether it ended badly by itself, as opposed to by a cancel or a dependency.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::FailedSetup | Self::TimedOut | Self::Lost)
    }
}

named_enum! {
    /// What a record describes.
    #[derive(Default)]
    JobKind, "a kind of job" {
        /// A plain job, an array's element, or a pipeline's task.
        #[default]
        Single = "single",
        /// A whole array.
        Array = "array",
        /// A whole pipeline, run in order.
        Serial = "serial",
        /// A whole pipeline, run side by side.
        Parallel = "parallel",
    }
}

/// A job, or one member of an array or pipeline. It never holds environment values.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Job {
    /// The job's number.
    pub id: JobId,
    /// The array index or the task's position, for a member.
    pub member: Option<u32>,
    /// The name it was given.
    pub name: Option<String>,
    /// Whom it runs as.
    pub user: Option<String>,
    /// That user's id.
    pub uid: Option<u32>,
    /// Whether it has members.
    pub kind: JobKind,
    /// Where it stands.
    pub state: JobState,
    /// The main process's exit code, or 128 plus the signal that ended it.
    pub exit_code: Option<i32>,
    /// The signal that ended the main process.
    pub signal: Option<i32>,
    /// Why it waits, or why it ended as it did.
    pub reason: Option<String>,
    /// What it runs, for display; long commands are cut.
    pub command: String,
    /// Where it runs.
    pub cwd: OsText,
    /// The copy of its directory that was made at submit. Its outputs are there.
    pub snapshot: Option<OsText>,
    /// Higher starts sooner.
    pub priority: i32,
    /// Whether it gives way to other jobs.
    pub preemptible: bool,
    /// What it reserves.
    pub resources: Resources,
    /// How many machines it runs on, each with those resources.
    pub nodes: u32,
    /// A gang's ranks, as of its latest attempt.
    pub ranks: Vec<Rank>,
    /// The GPUs of its latest attempt.
    pub gpus: Vec<String>,
    /// Its main process, while it runs.
    pub pid: Option<i32>,
    /// The worker that holds its processes, while it runs.
    pub worker_pid: Option<i32>,
    /// Processes that KILL has not ended.
    pub survivors: Vec<i32>,
    /// When it was accepted.
    pub submitted_at: Timestamp,
    /// When it first started.
    pub started_at: Option<Timestamp>,
    /// When its last process ended.
    pub ended_at: Option<Timestamp>,
    /// When its next attempt is due.
    pub retry_at: Option<Timestamp>,
    /// What all of its attempts or members have used.
    pub usage: Usage,
    /// Where the output went, of the attempts that have ended.
    #[serde(skip_serializing_if = "OutputBytes::is_empty")]
    pub output_bytes: OutputBytes,
    /// Each attempt so far, the current one last.
    pub attempts: Vec<Attempt>,
    /// How its members stand, for an array or a pipeline.
    pub members: Option<Counts>,
    /// The user's tags.
    pub labels: BTreeMap<String, String>,
    /// An element's values, if it is of a sweep.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
    /// Its time limit.
    #[serde(with = "optional_seconds", rename = "timeout_seconds", skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// The job that it repeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobRef>,
    /// What it reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Stdin>,
    /// Whether it ends with its caller.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tied: bool,
    /// Who has cancelled, held, released or edited it, the latest last. Only a shared agent notes that.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<JobChange>,
    /// How its GPUs are being used. Only a call for this one job fills it in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_use: Vec<GpuUse>,
    /// What looks wrong with it. The same goes for this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Job {
    /// How to name this record in other calls.
    pub fn reference(&self) -> JobRef {
        JobRef { id: self.id, member: self.member }
    }

    /// The pool that it was submitted to.
    pub fn pool(&self) -> Option<&str> {
        self.labels.get(POOL_LABEL).map(String::as_str)
    }

    /// The service or pool of which it is a replica.
    pub fn service(&self) -> Option<&str> {
        self.labels.get(SERVICE_LABEL).map(String::as_str)
    }

    /// The name of what keeps it running, and replaces it when it ends.
    pub(crate) fn controller(&self) -> Option<&str> {
        self.service()
    }

    /// Says so if it has used more memory than it reserves.
    pub(crate) fn outgrown_reservation(&self) -> Option<String> {
        let (used, reserved) = (self.usage.peak_memory, self.resources.memory);
        // A whole pipeline shows what its first task reserves.
        let is_comparable = matches!(self.kind, JobKind::Single | JobKind::Array) && reserved > 0;
        (is_comparable && used > reserved).then(|| {
            format!(
                "it outgrew its reservation: it used {} of memory, and reserves {}",
                format_size(used),
                format_size(reserved)
            )
        })
    }

    /// Says so if it holds GPUs and does nothing with them.
    pub(crate) fn idle_gpus(&self) -> Option<String> {
        let is_idle = |gpu: &&GpuUse| gpu.holders.iter().any(|holder| holder.job == self.reference() && holder.is_idle);
        let ids: Vec<&str> = self.gpu_use.iter().filter(is_idle).map(|gpu| gpu.id.as_str()).collect();
        (!ids.is_empty()).then(|| format!("it holds GPU {} idle", ids.join(", ")))
    }

    /// Says so if it computes on any of these GPUs without holding it.
    pub(crate) fn gpus_taken(&self, all: &[GpuUse]) -> Option<String> {
        let is_taken = |gpu: &&GpuUse| gpu.strangers.iter().any(|stranger| stranger.job == Some(self.reference()));
        let ids = Vec::from_iter(all.iter().filter(is_taken).map(|gpu| gpu.id.as_str())).join(", ");
        (!ids.is_empty()).then(|| {
            format!("it computes on GPU {ids}, which it does not hold; leave CUDA_VISIBLE_DEVICES as it is given")
        })
    }

    /// Whether a controller started it to run until further notice.
    pub(crate) fn is_kept_running(&self) -> bool {
        self.service().is_some()
    }

    /// What a shell should exit with: 0 only for success, and the job's own code if it has one.
    pub(crate) fn shell_code(&self) -> u8 {
        match (self.state, self.exit_code.and_then(|code| u8::try_from(code).ok())) {
            (JobState::Succeeded, _) => 0,
            (_, None | Some(0)) => 1,
            (_, Some(code)) => code,
        }
    }
}

/// One run of a job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Attempt {
    /// How it stands or ended.
    pub state: JobState,
    /// As in [`Job::exit_code`].
    pub exit_code: Option<i32>,
    /// Why it ended as it did.
    pub reason: Option<String>,
    /// When it started.
    pub started_at: Timestamp,
    /// When its last process ended.
    pub ended_at: Option<Timestamp>,
    /// Where its output begins in the job's log, once it has begun.
    pub log_offset: Option<u64>,
    /// The GPUs that it had.
    pub gpus: Vec<String>,
    /// A gang's ranks.
    pub ranks: Vec<Rank>,
}

/// One node's part in a gang job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Rank {
    /// Its number, from 0.
    pub rank: u32,
    /// Its node's address.
    pub address: String,
    /// Its GPUs on that node.
    pub gpus: Vec<String>,
    /// How it ended, if that is known.
    pub exit_code: Option<i32>,
}

/// What processes have used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// User and system time, summed over all processes.
    #[serde(with = "seconds", rename = "cpu_seconds")]
    pub cpu_time: Duration,
    /// The most memory that its processes were seen to hold together, in bytes, and at least the peak of the largest.
    pub peak_memory: u64,
    /// What its logs and records take of its user's cap. Only a shared agent counts it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub disk_bytes: u64,
}

pub(super) fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Usage {
    pub(crate) fn add(&mut self, other: Self) {
        self.cpu_time += other.cpu_time;
        self.disk_bytes += other.disk_bytes;
        self.peak_memory = self.peak_memory.max(other.peak_memory);
    }
}

/// How much of a job's output was kept, and how much was lost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OutputBytes {
    /// Written to its log.
    pub logged: u64,
    /// Left out of its log, since the disk had no room.
    pub dropped: u64,
    /// Missing from its [copy](crate::JobSpec::output), since a write to that failed.
    pub uncopied: u64,
}

impl OutputBytes {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.logged += other.logged;
        self.dropped += other.dropped;
        self.uncopied += other.uncopied;
    }
}

/// How many members of an array or a pipeline stand where.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Not started, or waiting for a retry.
    pub pending: u64,
    /// Setting up, running or cancelling.
    pub running: u64,
    /// Succeeded.
    pub succeeded: u64,
    /// Failed, timed out or lost.
    pub failed: u64,
    /// Cancelled.
    pub cancelled: u64,
    /// Skipped.
    pub skipped: u64,
}

impl Counts {
    /// All members.
    pub fn total(&self) -> u64 {
        self.pending + self.running + self.finished()
    }

    /// Members in a final state.
    pub fn finished(&self) -> u64 {
        self.succeeded + self.failed + self.cancelled + self.skipped
    }

    pub(crate) fn shift(&mut self, count: u64, from: JobState, to: JobState) {
        *self.of(from) -= count;
        *self.of(to) += count;
    }

    pub(crate) fn remove(&mut self, state: JobState) {
        *self.of(state) = self.of(state).saturating_sub(1);
    }

    fn of(&mut self, state: JobState) -> &mut u64 {
        match state {
            JobState::Pending => &mut self.pending,
            JobState::SettingUp | JobState::Running | JobState::Cancelling => &mut self.running,
            JobState::Succeeded => &mut self.succeeded,
            JobState::Failed | JobState::FailedSetup | JobState::TimedOut | JobState::Lost => &mut self.failed,
            JobState::Cancelled => &mut self.cancelled,
            JobState::Skipped => &mut self.skipped,
        }
    }
}
