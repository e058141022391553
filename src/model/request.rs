//! Named requests: calls of a handler in a worker process.

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::ids::RequestId;
use super::lanes::Lane;
use super::named_enum;
use super::task::{End, HandlerReply, Outcome, Stop};
use super::time::{Timestamp, brief};
use super::verdict::{describe, signal_name};

named_enum! {
    /// Where a request stands.
    RequestState, "a request state" {
        /// Waiting for a worker.
        Pending = "pending",
        /// Running.
        Running = "running",
        /// Its handler returned a value.
        Succeeded = "succeeded",
        /// Its handler failed, panicked or was killed.
        Failed = "failed",
        /// Ended by a cancel.
        Cancelled = "cancelled",
    }
}

impl RequestState {
    /// Whether the request is over.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

/// What is known about a request. Requests last only as long as the agent that took them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// Its id.
    pub id: RequestId,
    /// The handler's name.
    pub name: String,
    /// What it is about, for the agent's own requests.
    pub subject: Option<String>,
    /// Whom it runs as, on a shared agent, unless it is the agent's own.
    #[serde(default)]
    pub user: Option<String>,
    /// That user's id.
    #[serde(default)]
    pub uid: Option<u32>,
    /// Its lane.
    pub lane: Lane,
    /// Where it stands.
    pub state: RequestState,
    /// Why it gave no value.
    pub failure: Option<RequestFailure>,
    /// The process that runs it, while one does.
    pub pid: Option<i32>,
    /// When it was accepted.
    pub submitted_at: Timestamp,
    /// When it got a worker.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub ended_at: Option<Timestamp>,
}

impl Request {
    pub(crate) fn pending(id: RequestId, name: &str, lane: Lane) -> Self {
        Self {
            id,
            name: name.into(),
            subject: None,
            user: None,
            uid: None,
            lane,
            state: RequestState::Pending,
            failure: None,
            pid: None,
            submitted_at: Timestamp::default(),
            started_at: None,
            ended_at: None,
        }
    }
}

/// A request, with its value as JSON once it has one.
#[derive(Debug, Clone)]
pub struct RequestResult {
    pub request: Request,
    pub value: Option<String>,
}

impl RequestResult {
    pub fn into_value(self) -> Result<String> {
        let Request { name, failure, .. } = self.request;
        self.value.ok_or(Error::Request { name, failure: failure.unwrap_or(RequestFailure::Cancelled) })
    }
}

/// Why a request gave no value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", content = "detail", rename_all = "snake_case")]
#[non_exhaustive]
pub enum RequestFailure {
    /// The handler returned this error.
    #[error("{0}")]
    Failed(String),
    /// The handler panicked with this message.
    #[error("it panicked: {0}")]
    Panicked(String),
    /// Its process was killed by this signal.
    #[error("it was killed by {}", signal_name(*.0))]
    Killed(i32),
    /// It was cancelled.
    #[error("it was cancelled")]
    Cancelled,
}

/// The JSON value that an outcome carries, or why there is none.
pub fn result_of(outcome: Outcome) -> Result<String, RequestFailure> {
    if let Some(failure) = outcome.unclosed {
        return Err(RequestFailure::Failed(failure));
    }
    match (outcome.stop, outcome.end) {
        (_, End::Replied(HandlerReply::Value(json))) => Ok(json),
        (Some(Stop::Cancelled | Stop::WorkerStopped), _) => Err(RequestFailure::Cancelled),
        (Some(Stop::TimedOut(limit)), _) => Err(RequestFailure::Failed(format!("it took over {}", brief(limit)))),
        (None, End::Replied(HandlerReply::Failed(message))) => Err(RequestFailure::Failed(message)),
        (None, End::Replied(HandlerReply::Panicked(message))) => Err(RequestFailure::Panicked(message)),
        (None, End::Signaled { signal, .. } | End::WorkerDied { signal: Some(signal), .. }) => {
            Err(RequestFailure::Killed(signal))
        }
        (None, End::Exited(0)) => Ok("null".into()),
        (None, end) => Err(RequestFailure::Failed(describe(&end))),
    }
}
