//! Keeping a launcher from ending the ranks that are still saving.
//!
//! When one rank fails, as one that has saved and exits with 75 does, torchrun sends TERM to the others and to their data
//! loaders. It cannot be stopped beforehand, because the ranks meet through a store that it serves.

use std::os::fd::BorrowedFd;

use nix::sys::signal::Signal;

use super::family::{Family, Place};
use crate::process::identity::{self, Process};

#[derive(Debug, Default)]
pub struct Ranks {
    launchers: Vec<(Process, Vec<Process>)>,
}

impl Ranks {
    pub fn among(family: &Family<'_>, programs: &[Place]) -> Self {
        let open = |at: Place| Process::open(family.all[at].id);
        let with_ranks =
            |(at, ranks): (Place, Vec<Place>)| Some((open(at)?, ranks.into_iter().filter_map(open).collect()));
        Self { launchers: family.overseers(programs).into_iter().filter_map(with_ranks).collect() }
    }

    /// Readable when [`check`](Self::check) must be called, and at once: torchrun looks every 100 ms.
    pub fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.launchers.iter().flat_map(|(_, ranks)| ranks).filter_map(Process::pidfd)
    }

    /// Stops a launcher from the first failure among its ranks until the last of them has ended.
    pub fn check(&mut self) {
        self.launchers.retain_mut(|(launcher, ranks)| {
            let ended: Vec<Process> = ranks.extract_if(.., |rank| !rank.is_alive()).collect();
            if ranks.is_empty() {
                launcher.signal(Signal::SIGCONT);
            } else if ended.iter().any(has_failed) {
                launcher.signal(Signal::SIGSTOP);
            }
            !ranks.is_empty()
        });
    }
}

/// It is known only until the process's parent has reaped it.
fn has_failed(ended: &Process) -> bool {
    identity::stat(ended.id.pid).is_none_or(|stat| stat.exit_code != Some(0))
}
