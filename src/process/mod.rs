//! Starting, watching and ending processes. All of the crate's `unsafe` is in [`sys`].
//!
//! ```text
//! agent ··· spawner ── worker ── the job's processes
//!                   └─ worker ── runner ── what a handler starts
//! ```
//!
//! The dotted line is a socket, not parenthood: the spawner is outside the agent's tree.

pub mod adopted;
pub mod attendant;
pub mod cgroup;
pub mod clock;
pub mod contain;
mod controllers;
mod ending;
mod exec;
pub mod gpu_claims;
pub mod guests;
pub mod handlers;
mod helpers;
pub mod identity;
pub mod inheritance;
pub mod init;
mod input;
pub mod interrupt;
pub mod lease;
mod log_copy;
pub mod machine;
mod memory;
pub mod output;
pub mod outsiders;
pub mod patience;
mod port;
pub mod program;
pub mod protocol;
pub mod record;
mod run;
mod runner;
pub mod sockets;
pub mod spawner;
pub mod stopping;
pub mod sweep;
#[allow(unsafe_code)]
pub mod sys;
pub mod terminal;
pub mod tree;
pub mod users;
pub mod watch;
mod worker;

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use program::is_shortage;
pub use run::only_starts_its_work;
pub use worker::REBIND;

/// Every process of a task carries its worker's name in this variable, unless it drops it.
pub const MARKER: &str = "HEADLET_WORKER";

/// A process that has had nothing to do for this long calls [`sys::release_memory`].
pub const REST_AFTER: Duration = Duration::from_millis(250);

/// Raises this process's limit on open files as far as it may, and returns what it was.
pub fn raise_open_files() -> Option<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok().map(|()| soft)
}
