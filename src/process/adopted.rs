//! Ending the tree of a child that this process had before it became headlet.
//!
//! A program with costly imports can fork itself in a millisecond, and a worker cannot start it that fast. So it makes
//! a subreaper, which forks the program's copy and then turns into headlet. Children and that role survive an exec.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::ending::{Ending, JobGroup};
use super::identity::Group;
use super::sys::{self, Reaped, Signals, Status};
use super::tree::Tree;
use crate::model::task_spec::KillMode;

/// Ends the tree once `child` has ended or `order` can be read. Returns how the child ended, when nothing is left.
pub fn keep(child: i32, grace: Duration, order: BorrowedFd<'_>) -> io::Result<Status> {
    // The TERM that ends a job reaches the child too, and the keeper must stay to tell of it.
    let signals = Signals::take(&[Signal::SIGCHLD, Signal::SIGTERM])?;
    let mut ended = None;
    let mut ending: Option<Ending> = None;
    let mut is_ordered = false;
    loop {
        match sys::reap() {
            Reaped::Empty => return ended.ok_or_else(|| io::Error::other(format!("{child} is not a child"))),
            Reaped::Child { pid, status, .. } => {
                ended = ended.or((pid == child).then_some(status));
                if let Some(ending) = &mut ending {
                    ending.forget(pid);
                }
                continue;
            }
            Reaped::Running => {}
        }
        let group = JobGroup { group: Group::led_by(child), leader_alive: ended.is_none() };
        if let Some(ending) = &mut ending {
            ending.escalate(&Tree::now(), group, None);
        } else if is_ordered || ended.is_some() {
            ending = Some(Ending::begin(&Tree::now(), group, KillMode::Tree, grace));
        }
        let patience = ending.as_ref().map(|ending| ending.due().saturating_duration_since(Instant::now()));
        [_, is_ordered] = sys::readable([Some(signals.fd()), ending.is_none().then_some(order)], patience);
        signals.next();
    }
}
