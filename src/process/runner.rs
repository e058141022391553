//! The process in which handlers run. It is a worker's child and stays between calls, so the
//! worker can kill a handler, and name the signal that killed one, just as it does for a job.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use super::ending::{Ending, JobGroup};
use super::handlers::{self, Handlers};
use super::protocol::{self, Recycling};
use super::sys::{self, Reaped, Signals, SingleThreaded};
use super::tree::Tree;
use crate::model::task::{Call, HandlerReply};
use crate::model::task_spec::KillMode;
use crate::model::text::OsText;

#[derive(Serialize, Deserialize)]
pub struct RunnerAnswer {
    pub reply: HandlerReply,
    /// The runner exits after this answer.
    pub is_last: bool,
}

/// A runner that has become a user can be stopped by them in the middle of one.
const TIME_TO_FINISH_AN_ANSWER: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Runner {
    pub pid: i32,
    socket: UnixStream,
}

impl Runner {
    pub fn start(alone: SingleThreaded, handlers: &Handlers, recycling: Recycling, umask: Mode) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIME_TO_FINISH_AN_ANSWER))?;
        let pid = alone.fork(|| {
            alone.close_all_but(Some(theirs.as_fd()));
            nix::sys::stat::umask(umask);
            i32::from(serve(alone, &theirs, handlers, recycling).is_err())
        })?;
        Ok(Self { pid, socket })
    }

    pub fn call(&self, call: &Call, log: Option<&OsText>) -> io::Result<()> {
        protocol::send(&self.socket, &(call, log))
    }

    pub fn answer(&self) -> io::Result<RunnerAnswer> {
        protocol::receive(&self.socket)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn serve(alone: SingleThreaded, socket: &UnixStream, handlers: &Handlers, recycling: Recycling) -> io::Result<()> {
    nix::unistd::setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    nix::sys::prctl::set_name(c"headlet-runner")?;
    sys::ignore_closed_pipes();
    for calls in 1.. {
        sys::unblock_signals()?;
        let (call, log): (Call, Option<OsText>) = protocol::receive(socket)?;
        // A request must still run when the disk is full, if only without a log.
        if let Some(Ok(log)) = log.map(|path| super::output::open_log(path.as_path(), true)) {
            nix::unistd::dup2_stdout(&log)?;
            nix::unistd::dup2_stderr(&log)?;
        }
        if let Some(account) = &call.account {
            sys::set_environment(alone, &account.environment());
            super::users::switch_to(account, alone)?;
        }
        let reply = handlers.call(&call, calls == 1);
        let _ = io::stdout().flush();
        sys::drop_stdio()?;
        let is_clean = kill_leftovers()?;
        // After a panic, the state that the initializers made cannot be trusted.
        let worn =
            matches!(reply, HandlerReply::Panicked(_)) || calls >= recycling.tasks || peak_memory() > recycling.memory;
        let is_last = worn || handlers::is_process_retired() || !is_clean || call.account.is_some();
        protocol::send(socket, &RunnerAnswer { reply, is_last })?;
        if is_last {
            break;
        }
    }
    Ok(())
}

/// Says whether they all went at once. If not, they are left to the worker.
fn kill_leftovers() -> io::Result<bool> {
    let is_empty = || loop {
        match sys::reap() {
            Reaped::Child { .. } => {}
            last => return matches!(last, Reaped::Empty),
        }
    };
    if is_empty() {
        return Ok(true);
    }
    let signals = Signals::take(&[Signal::SIGCHLD])?;
    let job = JobGroup { group: None, leader_alive: false };
    let mut ending = Ending::begin(&Tree::now(), job, KillMode::Tree, Duration::ZERO);
    ending.escalate(&Tree::now(), job, None);
    let give_up = ending.due();
    while !is_empty() {
        let Some(left) = give_up.checked_duration_since(Instant::now()) else { return Ok(false) };
        ending.escalate(&Tree::now(), job, None);
        sys::readable([Some(signals.fd())], Some(left));
        signals.next();
    }
    Ok(true)
}

fn peak_memory() -> u64 {
    let usage = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_SELF);
    usage.map_or(0, |usage| usage.max_rss() as u64 * 1024)
}
