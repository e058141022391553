//! Names for jobs, attempts, requests and workers.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{ParseError, serde_as_text};

/// A job's number. Numbers count from 1 and are never reused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub u64);

impl JobId {
    /// One element of this array, or one task of this pipeline.
    pub fn member(self, index: u32) -> JobRef {
        JobRef { id: self, member: Some(index) }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for JobId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self).map_err(|_| ParseError::new(text, "the id of a whole job, such as 7"))
    }
}

/// A whole job (`7`), or one member of an array or a pipeline (`7.3`).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobRef {
    /// The job.
    pub id: JobId,
    /// The array index or the task's position; `None` for the whole job.
    pub member: Option<u32>,
}

impl From<JobId> for JobRef {
    fn from(id: JobId) -> Self {
        Self { id, member: None }
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.member {
            Some(member) => write!(f, "{}.{member}", self.id),
            None => write!(f, "{}", self.id),
        }
    }
}

impl FromStr for JobRef {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = |_| ParseError::new(text, "a job id such as 7, or 7.3 for one member");
        let (id, member) = match text.split_once('.') {
            Some((id, member)) => (id, Some(member.parse().map_err(invalid)?)),
            None => (text, None),
        };
        Ok(Self { id: JobId(id.parse().map_err(invalid)?), member })
    }
}
serde_as_text!(JobRef);

/// A named request's id. It is random, so that one from an earlier agent names nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

impl RequestId {
    pub(crate) fn from_random(bits: u64) -> Self {
        Self(bits >> 16)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl FromStr for RequestId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u64::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| ParseError::new(text, "a request id; `headlet requests` lists them"))
    }
}
serde_as_text!(RequestId);

/// One run of one job. Messages about any attempt but the current one are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobRef,
    /// Counts from 1.
    pub number: u32,
}

/// What a worker is running.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TaskId {
    Job(AttemptId),
    Request(RequestId),
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(attempt) => write!(f, "{}#{}", attempt.job, attempt.number),
            Self::Request(id) => id.fmt(f),
        }
    }
}

/// A process within one boot. The start time tells it from a later owner of its pid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub start_ticks: u64,
}

/// Names a worker's files. It is random, so that no later worker inherits them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerName(pub u64);

impl fmt::Display for WorkerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// All that a later agent needs to find a worker, or to clean up after it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerId {
    pub name: WorkerName,
    pub boot: String,
    pub process: ProcessId,
    pub cgroup: Option<PathBuf>,
}
