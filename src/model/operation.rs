//! The agent's own operations, and what an admin policy sees of them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::autostop::{AutostopChange, Hook};
use super::ids::{JobId, JobRef};
use super::named_enum;
use super::spec::JobSpec;
use super::time::optional_seconds;

named_enum! {
    /// The stable names of built-in operations, as they appear in logs and request lists.
    OperationName, "an operation" {
        /// Accepting a job, new or rerun.
        JobsLaunch = "jobs.launch",
        /// Cancelling jobs.
        JobsCancel = "jobs.cancel",
        /// Changing a job's priority.
        JobsPriority = "jobs.priority",
        /// Copying a job's files.
        JobsSnapshot = "jobs.snapshot",
        /// Running a task's `event_callback`.
        JobsCallback = "jobs.callback",
        /// Running the clean-up of a job whose worker died.
        JobsCleanup = "jobs.cleanup",
        /// Asking the Ray cluster what it has.
        RaySurvey = "ray.survey",
        /// Removing old jobs.
        JobsPrune = "jobs.prune",
        /// Pausing or resuming the queue.
        QueuePause = "queue.pause",
        /// Starting or updating a service or a pool. The policy sees its replica's job as `jobs.launch`.
        ServeUp = "serve.up",
        /// Taking one down, or one of its replicas.
        ServeDown = "serve.down",
        /// Calling a named handler.
        RequestsSubmit = "requests.submit",
        /// Changing autostop.
        AutostopSet = "autostop.set",
        /// Running a lifecycle hook.
        AutostopHook = "autostop.hook",
        /// Running the stop command.
        AutostopStop = "autostop.stop",
        /// Asking the admin policy's program.
        PolicyReview = "policy.review",
        /// Running the heartbeat command.
        Heartbeat = "agent.heartbeat",
    }
}

/// An operation that creates or changes work. An admin policy may amend it or reject it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "operation")]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Operation {
    /// A job is submitted or rerun. The values of its secrets are withheld.
    #[serde(rename = "jobs.launch")]
    #[non_exhaustive]
    Launch {
        /// The job.
        job: JobSpec,
    },
    /// Jobs are cancelled.
    #[serde(rename = "jobs.cancel")]
    #[non_exhaustive]
    Cancel {
        /// Which; `None` for all.
        jobs: Option<Vec<JobRef>>,
        /// The time between TERM and KILL, if not each job's own.
        #[serde(default, with = "optional_seconds", rename = "grace_seconds")]
        grace: Option<Duration>,
    },
    /// A job's priority is changed.
    #[serde(rename = "jobs.priority")]
    #[non_exhaustive]
    SetPriority {
        /// The job.
        job: JobId,
        /// Its new priority.
        priority: i32,
    },
    /// The queue is paused or resumed.
    #[serde(rename = "queue.pause")]
    #[non_exhaustive]
    Pause {
        /// Whether it is to be paused.
        paused: bool,
    },
    /// A service or a pool is taken down.
    #[serde(rename = "serve.down")]
    #[non_exhaustive]
    TakeDown {
        /// Its name.
        name: String,
        /// The replica, if it is only one.
        replica: Option<u32>,
    },
    /// A named handler is called.
    #[serde(rename = "requests.submit")]
    #[non_exhaustive]
    Request {
        /// The handler.
        name: String,
        /// Its input.
        input: serde_json::Value,
    },
    /// Autostop is set or turned off.
    #[serde(rename = "autostop.set")]
    #[non_exhaustive]
    Autostop {
        /// The change.
        change: AutostopChange,
        /// The hooks that replace the machine's, if any do.
        hooks: Option<Vec<Hook>>,
    },
}

impl Operation {
    /// Its stable name.
    pub fn name(&self) -> OperationName {
        match self {
            Self::Launch { .. } => OperationName::JobsLaunch,
            Self::Cancel { .. } => OperationName::JobsCancel,
            Self::SetPriority { .. } => OperationName::JobsPriority,
            Self::Pause { .. } => OperationName::QueuePause,
            Self::TakeDown { .. } => OperationName::ServeDown,
            Self::Request { .. } => OperationName::RequestsSubmit,
            Self::Autostop { .. } => OperationName::AutostopSet,
        }
    }
}
