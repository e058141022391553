//! A worker's record on disk: the job it last began, and how that ended.
//!
//! It names the job before anything is spawned, so a whole record that does not name a job
//! proves that the job never started. Its block is allocated up front, so a full disk loses no
//! outcome.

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
}

impl Record {
    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is damaged");
        let (checksum, frame) = bytes.split_first_chunk().ok_or_else(damaged)?;
        let (length, rest) = frame.split_first_chunk().ok_or_else(damaged)?;
        let body = rest.get(..u32::from_be_bytes(*length) as usize).ok_or_else(damaged)?;
        if crc32fast::hash(body) != u32::from_be_bytes(*checksum) || body.is_empty() {
            return Err(damaged());
        }
        protocol::decode(body)
    }
}

#[derive(Debug)]
pub struct RecordFile(File);

impl RecordFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all_at(&[0; BLOCK], 0)?;
        Ok(Self(file))
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        let frame = protocol::frame(record)?;
        self.0.write_all_at(&[&crc32fast::hash(&frame[4..]).to_be_bytes(), &frame[..]].concat(), 0)
    }

    /// For an outcome that no agent has stored: it must outlast a power cut by itself.
    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}
