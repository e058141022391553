//! The agent's own operations, and what an admin policy sees of them.

use serde::{Deserialize, Serialize};

use super::autostop::AutostopChange;
use super::ids::{JobId, JobRef};
use super::named_enum;
use super::spec::JobSpec;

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
    Launch {
        /// The job.
        job: JobSpec,
    },
    /// Jobs are cancelled.
    #[serde(rename = "jobs.cancel")]
    Cancel {
        /// Which; `None` for all.
        jobs: Option<Vec<JobRef>>,
    },
    /// A job's priority is changed.
    #[serde(rename = "jobs.priority")]
    SetPriority {
        /// The job.
        job: JobId,
        /// Its new priority.
        priority: i32,
    },
    /// The queue is paused or resumed.
    #[serde(rename = "queue.pause")]
    Pause {
        /// Whether it is to be paused.
        paused: bool,
    },
    /// A service or a pool is taken down.
    #[serde(rename = "serve.down")]
    TakeDown {
        /// Its name.
        name: String,
        /// The replica, if it is only one.
        replica: Option<u32>,
    },
    /// A named handler is called.
    #[serde(rename = "requests.submit")]
    Request {
        /// The handler.
        name: String,
        /// Its input.
        input: serde_json::Value,
    },
    /// Autostop is set or turned off.
    #[serde(rename = "autostop.set")]
    Autostop {
        /// The change.
        change: AutostopChange,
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
