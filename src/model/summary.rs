//! The little of a job that a table shows. Long lists are made of these, which cost a fraction of
//! whole records to read, send and decode.

use std::collections::BTreeMap;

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
pub struct Summary {
    /// The job's id.
    pub id: JobId,
    /// Its index, if it is an element or a task.
    pub member: Option<u32>,
    /// Its name, and after that the label `headlet.alias` if it has one.
    pub name: Option<String>,
    /// Where it stands.
    pub state: JobState,
    /// Why it waits or ended.
    pub reason: Option<String>,
    /// The first line of its command.
    pub command: String,
    /// The ids of the GPUs that it got.
    pub gpus: Vec<String>,
    /// When it first started.
    pub started_at: Option<Timestamp>,
    /// When it turned final.
    pub ended_at: Option<Timestamp>,
    /// How its members stand, if it has any.
    pub members: Option<Counts>,
    /// When it was accepted.
    pub submitted_at: Timestamp,
    /// Whom it runs as.
    pub user: Option<String>,
    /// That user's id.
    pub uid: Option<u32>,
    /// As in its usage.
    pub disk_bytes: u64,
    /// An element's values.
    pub values: BTreeMap<String, String>,
}

/// The label that says what another system calls a job.
pub const ALIAS: &str = "headlet.alias";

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
            name: match (&job.name, job.labels.get(ALIAS)) {
                (Some(name), Some(alias)) => Some(format!("{name} ({alias})")),
                (name, alias) => name.as_ref().or(alias).cloned(),
            },
            state: job.state,
            reason: job.reason.clone(),
            command: first.into_owned() + if lines.next().is_some() { " …" } else { "" },
            gpus: job.gpus.clone(),
            started_at: job.started_at,
            ended_at: job.ended_at,
            submitted_at: job.submitted_at,
            members: job.members,
            user: job.user.clone(),
            uid: job.uid,
            disk_bytes: job.usage.disk_bytes,
            values: job.values.clone(),
        }
    }
}
