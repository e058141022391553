//! The library's one error type.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::ParseError;
use super::ids::{JobRef, RequestId};
use super::lanes::Lane;
use super::operation::OperationName;
use super::request::RequestFailure;

/// A result with headlet's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A [`Client`](crate::Client) gets the same value as the agent made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields are")]
pub enum Error {
    /// The input makes no sense.
    #[error("{problem}")]
    Invalid { problem: String },
    /// No such job, or it was pruned.
    #[error("there is no job {job}; `headlet queue --all` lists them")]
    UnknownJob { job: JobRef },
    /// No such service or pool.
    #[error("there is no service or pool {name:?}; `headlet serve status` and `headlet pool status` list them")]
    UnknownService { name: String },
    /// No such request.
    #[error("there is no request {request}; `headlet requests --all` lists them")]
    UnknownRequest { request: RequestId },
    /// No such handler.
    #[error("there is no handler named {name:?}; the agent has: {known}")]
    UnknownHandler { name: String, known: String },
    /// The job asks for more than the machine has.
    #[error("the job needs {wanted}, and this machine has {capacity}; ask for less, or give the agent more")]
    NeverFits { wanted: String, capacity: String },
    /// The job is in no state for that.
    #[error("job {job} {problem}")]
    WrongState { job: JobRef, problem: String },
    /// The lane's workers are busy and its queue is full.
    #[error("the {lane} lane of the pool is full; try again later, or raise its limits")]
    PoolFull { lane: Lane },
    /// One of the agent's limits was reached.
    #[error("{problem}")]
    Overloaded { problem: String },
    /// The admin policy said no, or gave no answer.
    #[error("the admin policy refused {operation}: {message}")]
    Rejected { operation: OperationName, message: String },
    /// A remote client showed no token, or a wrong one.
    #[error("the token is missing or wrong; put the agent's in HEADLET_TOKEN, or name its file in HEADLET_TOKEN_FILE")]
    Unauthenticated,
    /// A request gave no value.
    #[error("{name} failed: {failure}")]
    Request { name: String, failure: RequestFailure },
    /// Autostop has begun to stop the machine.
    #[error("the machine is being stopped for idleness; submit after it restarts, or run `headlet autostop --off`")]
    MachineStopping,
    /// The agent is not there, or is shutting down.
    #[error("{problem}")]
    Unavailable { problem: String },
    /// Another agent holds the state directory.
    #[error("an agent is already running in {home}; stop it with `headlet shutdown`, or set HEADLET_HOME")]
    AlreadyRunning { home: String },
    /// The state was written by a later version.
    #[error(
        "{path} has format {found}, and this headlet reads up to {supported}; upgrade headlet (the file is untouched)"
    )]
    NewerState { path: String, found: u32, supported: u32 },
    /// The host program cannot serve as a worker.
    #[error("call `headlet::init()` first thing in `main`, or name a `worker_program`, so that workers can be started")]
    NotInitialized,
    /// The operating system or the database refused.
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
    /// It is not this user's to do.
    #[error("{problem}")]
    Forbidden { problem: String },
}

impl Error {
    pub(crate) fn invalid(problem: impl Display) -> Self {
        Self::Invalid { problem: problem.to_string() }
    }

    pub(crate) fn stopped() -> Self {
        Self::Unavailable { problem: "the agent has stopped".into() }
    }
}

impl From<ParseError> for Error {
    fn from(error: ParseError) -> Self {
        Self::invalid(error)
    }
}

/// Says what was being done when a system call failed.
pub(crate) trait Doing<T> {
    /// `action` completes the words "cannot ...".
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::System { action: action.to_string(), cause: cause.to_string() })
    }
}

pub fn at_most(what: &str, found: usize, limit: usize) -> Result<()> {
    require(found <= limit, || format!("{what} is {found}, and the limit is {limit}"))
}

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid { problem: problem() }) }
}
