//! What the supervisor receives and sends, besides reapers' news.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Message;

use crate::actors::Reply;
use crate::model::error::Result;
use crate::model::explain::QueueState;
use crate::model::ids::{AttemptId, JobId, JobRef};
use crate::model::job::Job;
use crate::model::operation::Operation;
use crate::model::plan::Row;
use crate::model::range::MemberRange;
use crate::model::resources::Capacity;
use crate::model::spec::JobSpec;
use crate::model::table::PlanEdit;
use crate::model::text::OsText;
use crate::model::user::{Owner, User, UserKey};
use crate::store::RecordKey;

/// Answered once the job is on disk.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct SubmitJob {
    pub spec: JobSpec,
    pub snapshot: Option<OsText>,
    pub reply: Reply<JobId>,
}

/// Answered once the change is on disk.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct EditJob {
    pub edit: PlanEdit,
    pub reply: Reply<()>,
}

/// Answered once the change is on disk, with the jobs that it cancelled.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct Apply {
    pub operation: Operation,
    pub by: Option<User>,
    pub reply: Reply<Vec<JobRef>>,
}

/// As [`Apply`], for a cancel and ranges that end with it. The answer has those of their members that have yet to end.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct CancelWithRanges {
    pub ranges: Vec<MemberRange>,
    pub others: Operation,
    pub by: Option<User>,
    pub reply: Reply<Vec<JobRef>>,
}

/// Answered once everything so far is on disk, a controller's record included.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Commit {
    /// `None` as its value erases the record. If the commit fails, the record goes with the next.
    pub record: Option<(RecordKey, Option<Vec<u8>>)>,
    pub acknowledgement: Acknowledgement,
}

impl Commit {
    pub fn all(reply: Reply<()>) -> Self {
        Self { record: None, acknowledgement: Acknowledgement::new(reply, ()) }
    }
}

/// An answer that waits for a commit, and that an error replaces if the commit fails.
pub struct Acknowledgement(Box<dyn FnOnce(Result<()>) + Send>);

impl Acknowledgement {
    pub fn new<T: Send + 'static>(reply: Reply<T>, answer: T) -> Self {
        Self(Box::new(|committed| _ = reply.send(committed.map(|()| answer))))
    }

    /// For a record that nothing waits for.
    pub fn unwanted() -> Self {
        Self(Box::new(drop))
    }

    pub(super) fn send(self, committed: Result<()>) {
        self.0(committed);
    }
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum FindJobs {
    /// Those among these that are over, or that never were.
    NotUnfinished {
        among: Vec<JobRef>,
        reply: Reply<Vec<JobRef>>,
    },
    /// One user's that will end by themselves.
    Finite {
        user: UserKey,
        reply: Reply<Vec<JobRef>>,
    },
    UnfinishedOfPool {
        pool: String,
        reply: Reply<Vec<JobRef>>,
    },
}

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum Upkeep {
    /// Has every reaper check on its worker.
    CheckWorkers,
    /// The CPU time that each running attempt has used so far.
    Metered(Vec<(AttemptId, Duration)>),
    /// Starts nothing more, for as long as this agent lasts.
    StopStarting,
    /// Jobs were pruned that took this much of their owners' caps.
    FreeDisk(Vec<(Owner, u64)>),
}

/// Which GPUs there are, and which are not to be handed out, as seen after the check with this number was asked for.
#[derive(Debug, Clone, PartialEq, Message)]
#[rtype(result = "()")]
pub struct GpusChecked {
    pub check: u64,
    pub capacity: Capacity,
    /// By id, with words that follow "GPU 0 is".
    pub withheld: BTreeMap<String, String>,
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
}

impl Until {
    pub fn is_met(self, job: &Job) -> bool {
        job.state.is_final()
            || match self {
                Self::Started => job.attempts.iter().any(|attempt| attempt.log_offset.is_some()),
                Self::Final => false,
                Self::Settled => !job.survivors.is_empty(),
            }
    }
}

/// Answered when no job but endless ones is unfinished.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub struct WatchQueue(pub Reply<()>);

/// Keeps new jobs out while the machine stops. Closing and submitting are ordered by the one mailbox, so a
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

/// What controllers hear after each commit, or after one has failed. The first has every recovered job.
#[derive(Debug, Clone, Message)]
#[rtype(result = "()")]
pub struct TableChanged {
    pub rows: Arc<[Arc<Row>]>,
    pub queue_state: Arc<QueueState>,
    pub unfinished: usize,
}
