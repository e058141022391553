//! What an agent and a balancer say to each other, framed as the workers' protocol is. A balancer outlives the binary
//! that started it, so fields are only ever added, and a value that an older one cannot read needs a new field.
//!
//! Each connection begins with the balancer passing its listening socket. It answers each [`Routes`] with [`Traffic`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::text::OsText;
use crate::model::user::Account;
use crate::serve::model::Balancing;

/// A balancer's one argument, as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BalancerSetup {
    /// For whoever reads `ps`.
    pub service: String,
    /// Where agents reach it.
    pub socket: OsText,
    /// The user that it becomes, on a shared agent.
    pub owner: Option<Account>,
}

/// How a start stands. It is said once the process is detached, and again once agents can reach it.
pub type StartResult = Result<(), String>;

/// All that a balancer goes by. Each replaces the last.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routes {
    pub serving: Vec<Route>,
    /// The replicas whose last request the agent wants to hear of.
    pub draining: Vec<u32>,
    pub balancing: Balancing,
    /// How long a request waits while none is serving.
    pub wait: Duration,
    /// What it is then told.
    pub why_empty: String,
    /// Counts the changes that this agent has made.
    pub serial: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub replica: u32,
    pub port: u16,
    /// The pid of its worker, which without an agent ends when the replica does.
    pub worker: Option<i32>,
    /// The pid of its first process. What that leaves behind may keep the worker for long.
    #[serde(default)]
    pub process: Option<i32>,
}

impl Route {
    /// Anyone could take the port of a replica that has ended, and would get its requests.
    pub fn is_alive(&self) -> bool {
        // Not by `/proc`, which may hide other users' processes.
        let exists =
            |pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None) != Err(nix::errno::Errno::ESRCH);
        self.worker.into_iter().chain(self.process).all(exists)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// How many have come since the last report, served or not.
    pub requests: u64,
    /// Whether any waits for a first replica.
    pub has_waiting: bool,
    /// The draining replicas that have no request in flight.
    pub drained: Vec<u32>,
    /// That of the routes that it goes by. A balancer from an earlier release does not say.
    pub serial: Option<u64>,
}

impl Traffic {
    pub fn confirms(&self, serial: u64) -> bool {
        self.serial.is_none_or(|said| said == serial)
    }
}
