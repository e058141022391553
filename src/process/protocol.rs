//! What the agent, the spawner and the workers say to each other: MessagePack, each message
//! after its length. Workers outlive agents, so messages are only ever added to.

use std::io::{self, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::ids::{ProcessId, TaskId, WorkerId, WorkerName};
use crate::model::lanes::Lane;
use crate::model::lease::{Followers, MovedOn};
use crate::model::task::{Outcome, Progress, StepReport, Survivor, Task};
use crate::model::text::OsText;

pub const VERSION: u32 = 1;
pub const LARGEST_FRAME: usize = 16 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    Run(Box<Task>),
    /// A group or tree kill, as the task says. `grace` replaces the task's own.
    Kill {
        task: TaskId,
        grace: Option<Duration>,
    },
    /// Passes a signal to the task's process group.
    Signal(i32),
    /// The last outcome is stored: remove your files and go.
    Exit,
    /// Counted from when the task's old one was.
    SetTimeLimit {
        task: TaskId,
        limit: Option<Duration>,
    },
    /// Runs this task, and then each of its followers, until it is told otherwise, loses its agent, or takes too long.
    RunLease(Box<Task>, Followers),
    /// Start no further follower. A `Kill` says that too.
    Recall,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    /// The first message on every connection.
    Hello {
        version: u32,
        worker: WorkerId,
        /// Why it has no record, if the disk had no room for one. It can then serve requests, but no job.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unrecorded: Option<String>,
    },
    /// Comes instead of `Hello` when the worker could not be set up.
    #[serde(rename = "Stillborn")]
    SetupFailed {
        problem: String,
    },
    Began(Progress),
    Reported(Box<StepReport>),
    Stalled(Vec<Survivor>),
    /// No follower will start after this.
    TreeEmpty(Outcome),
    /// What follows is about another task of the lease.
    MovedOn(MovedOn),
    /// The current task's followers will never start.
    GaveBack,
}

/// The spawner's one argument, as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SpawnerSetup {
    pub home: OsText,
    pub boot: String,
    pub cgroups: bool,
    /// Whether to try for the controllers that limits need.
    #[serde(default)]
    pub enforces: bool,
    /// The soft limit on open files that jobs get, if not the agent's.
    pub open_files: Option<u64>,
    pub recycling: Recycling,
}

/// When the process that runs handlers is replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recycling {
    pub tasks: u64,
    pub memory: u64,
}

/// The agent's only word to the spawner is a worker's name, with that worker's socket attached.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromSpawner {
    Ready {
        version: u32,
        cgroups: bool,
        handlers: Vec<(String, Lane)>,
        #[serde(default)]
        process: Option<ProcessId>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_controllers: bool,
    },
    Failed {
        problem: String,
    },
    /// A worker died, and whatever it left that can be killed is gone.
    WorkerDied {
        worker: WorkerName,
        signal: Option<i32>,
    },
}

pub fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    rmp_serde::encode::write_named(&mut frame, message).map_err(io::Error::other)?;
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    out.write_all(&frame(message)?)
}

pub fn receive<T: DeserializeOwned>(mut input: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > LARGEST_FRAME {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too large"));
    }
    let mut body = vec![0; length];
    input.read_exact(&mut body)?;
    decode(&body)
}
