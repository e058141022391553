//! A worker's record on disk: the job it last began, and how that ended.
//!
//! It names the job before anything is spawned, so a whole record that does not name a job
//! proves that the job never started. Its block is allocated up front, so a full disk loses no
//! outcome. After the block come the outcomes of the lease's earlier tasks, each written before the next one starts.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::protocol;
use crate::model::ids::{ProcessId, TaskId, WorkerId};
use crate::model::task::Outcome;

const BLOCK: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub worker: WorkerId,
    pub task: Option<TaskId>,
    pub outcome: Option<Outcome>,
    /// The first process of the step that is running, which leads its session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader: Option<ProcessId>,
    /// Whether an agent that the task starts is this worker's guest. To the first release's workers it is a leftover.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spares_agents: bool,
    /// Whether more of a lease may start after this task.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_followers: bool,
    /// Some may be left from an earlier lease.
    #[serde(skip)]
    pub earlier: Vec<(TaskId, Outcome)>,
}

impl Record {
    pub fn of(worker: WorkerId, task: Option<TaskId>) -> Self {
        Self {
            worker,
            task,
            outcome: None,
            leader: None,
            spares_agents: true,
            has_followers: false,
            earlier: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let body =
            take_checked(&mut &bytes[..]).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is damaged"))?;
        let mut rest = bytes.get(BLOCK..).unwrap_or_default();
        let earlier = std::iter::from_fn(|| protocol::decode(take_checked(&mut rest)?).ok()).collect();
        Ok(Self { earlier, ..protocol::decode(body)? })
    }

    pub fn outcome_of(&self, task: TaskId) -> Option<&Outcome> {
        let earlier = || self.earlier.iter().find(|(ended, _)| *ended == task).map(|(_, outcome)| outcome);
        self.outcome.as_ref().filter(|_| self.task == Some(task)).or_else(earlier)
    }
}

fn checked(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let frame = protocol::frame(value)?;
    Ok([&crc32fast::hash(&frame[4..]).to_be_bytes(), &frame[..]].concat())
}

fn take_checked<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (checksum, frame) = bytes.split_first_chunk()?;
    let (length, rest) = frame.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    *bytes = rest;
    (crc32fast::hash(body) == u32::from_be_bytes(*checksum) && !body.is_empty()).then_some(body)
}

#[derive(Debug)]
pub struct RecordFile {
    file: File,
    /// Where the next of a lease's outcomes goes.
    end: u64,
}

impl RecordFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all_at(&[0; BLOCK], 0)?;
        Ok(Self { file, end: BLOCK as u64 })
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        self.file.write_all_at(&checked(record)?, 0)
    }

    /// The last lease's outcomes are stored, and may be written over.
    pub fn begin_lease(&mut self) {
        self.end = BLOCK as u64;
    }

    pub fn add_earlier(&mut self, task: TaskId, outcome: &Outcome) -> io::Result<()> {
        let bytes = checked(&(task, outcome))?;
        self.file.write_all_at(&bytes, self.end).map(|()| self.end += bytes.len() as u64)
    }

    /// For an outcome that no agent has stored: it must outlast a power cut by itself.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}
