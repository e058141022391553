//! What the supervisor receives and sends, besides reapers' reports and the store's answers.

use actix::Message;

use crate::actors::Reply;
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobState};
use crate::model::plan::Cancel;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;

/// Answered once the job is on disk.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct SubmitJob {
    pub spec: JobSpec,
    pub snapshot: Option<OsText>,
    pub reply: Reply<JobId>,
}

/// Answered once the order is on disk, with the jobs that it is about.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct CancelJob {
    /// `None` for every unfinished job but replicas.
    pub jobs: Option<Vec<JobRef>>,
    pub cancel: Cancel,
    pub reply: Reply<Vec<JobRef>>,
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum Adjust {
    Priority {
        job: JobId,
        priority: i32,
        reply: Reply<()>,
    },
    Pause {
        paused: bool,
        reply: Reply<()>,
    },
    /// Lets a held job start. A job that is not held stays as it is.
    Release {
        job: JobId,
        reply: Reply<()>,
    },
    /// Lets a pool's jobs run on what this job holds.
    OpenHost {
        host: JobId,
        pool: String,
    },
    /// Ends that job once none is running on it.
    CloseHost {
        host: JobId,
    },
    JobsOfPool {
        pool: String,
        reply: Reply<Vec<JobId>>,
    },
    /// Has every reaper check on its worker.
    Reconcile,
    /// Answers once everything so far is on disk.
    Flush {
        reply: Reply<()>,
    },
    /// Starts nothing more, and answers once everything so far is on disk.
    Drain {
        reply: Reply<()>,
    },
}

/// Answered when the job gets there. `None` means that it is over, or unknown: the store knows.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct WatchJob {
    pub job: JobRef,
    pub until: Until,
    pub reply: Reply<Option<Job>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Its log exists, or never will.
    Started,
    Final,
    /// It is final, or KILL has left survivors.
    Settled,
    /// Its state is another than this.
    Leaves(Option<JobState>),
}

impl Until {
    pub fn is_met(self, job: &Job) -> bool {
        job.state.is_final()
            || match self {
                Self::Started => job.attempts.iter().any(|attempt| attempt.log_offset.is_some()),
                Self::Final => false,
                Self::Leaves(state) => state != Some(job.state),
                Self::Settled => !job.survivors.is_empty(),
            }
    }
}

/// Answered when no job but replicas is unfinished.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct WatchQueue(pub Reply<()>);

/// Autostop's hold on the queue. Closing and submitting are ordered by the one mailbox, so a
/// submit is either counted as work or refused.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum Gate {
    /// Answers whether it closed.
    Close {
        only_if_idle: bool,
        reply: Reply<bool>,
    },
    Open,
}

/// The number of unfinished jobs has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Message)]
#[rtype(result = "()")]
pub struct QueueChanged {
    pub unfinished: usize,
}
