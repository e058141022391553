//! The little of a job that a table shows. Long lists are made of these, which cost a fraction of
//! whole records to read, send and decode.

use serde::{Deserialize, Serialize};

use super::ids::{JobId, JobRef};
use super::job::{Counts, Job, JobState};
use super::text::shorten;
use super::time::Timestamp;

const COMMAND_SHOWN: usize = 300;

/// One line of a list of jobs. Its fields mean what those of a [`Job`] do.
// It is stored by position, so fields are only ever added at the end, with defaults.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Summary {
    pub id: JobId,
    pub member: Option<u32>,
    pub name: Option<String>,
    pub state: JobState,
    pub reason: Option<String>,
    /// The first line only.
    pub command: String,
    pub gpus: Vec<String>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub members: Option<Box<Counts>>,
    pub submitted_at: Timestamp,
}

impl Summary {
    /// How to name the job in other calls.
    pub fn reference(&self) -> JobRef {
        JobRef { id: self.id, member: self.member }
    }
}

impl From<&Job> for Summary {
    fn from(job: &Job) -> Self {
        let mut lines = job.command.lines();
        let first = shorten(lines.next().unwrap_or_default(), COMMAND_SHOWN);
        Self {
            id: job.id,
            member: job.member,
            name: job.name.clone(),
            state: job.state,
            reason: job.reason.clone(),
            command: first.into_owned() + if lines.next().is_some() { " …" } else { "" },
            gpus: job.gpus.clone(),
            started_at: job.started_at,
            ended_at: job.ended_at,
            submitted_at: job.submitted_at,
            members: job.members.map(Box::new),
        }
    }
}
