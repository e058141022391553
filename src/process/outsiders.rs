//! Ending processes that are not our children, so that neither `wait` nor adoption tells of them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::identity::Process;
use crate::model::ids::ProcessId;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Outsiders {
    pub grace: Duration,
    /// Whether processes that appear during the grace period get TERM too. Off, it spares a TERM handler's children.
    pub asks_latecomers: bool,
    /// How long KILL may take.
    pub patience: Duration,
}

impl Outsiders {
    /// Sends TERM, and KILL after the grace period, until `find` finds nothing. Returns what is left. This blocks.
    ///
    /// `find` is told whether the grace period is over, so that it can kill a whole group in one step.
    pub fn end(self, mut find: impl FnMut(bool) -> Vec<ProcessId>) -> Vec<ProcessId> {
        let kill_at = Instant::now() + self.grace;
        // A second TERM makes many programs skip their clean-up.
        let mut asked = HashSet::new();
        loop {
            let grace_left = kill_at.saturating_duration_since(Instant::now());
            let found = find(grace_left.is_zero());
            if found.is_empty() || Instant::now() >= kill_at + self.patience {
                return found;
            }
            let may_ask = self.asks_latecomers || asked.is_empty();
            // One is held at a time, since there may be more of them than descriptors.
            for process in found.iter().copied().filter_map(Process::open) {
                if grace_left.is_zero() {
                    process.signal(Signal::SIGKILL);
                } else if may_ask && asked.insert(process.id) {
                    process.signal(Signal::SIGTERM);
                    process.signal(Signal::SIGCONT);
                }
            }
            let look_at = Instant::now() + if grace_left.is_zero() { LOOK_EVERY } else { grace_left.min(LOOK_EVERY) };
            for process in found.into_iter().filter_map(Process::open) {
                process.wait(Some(look_at));
            }
        }
    }

    /// KILL at once.
    pub fn without_grace(patience: Duration) -> Self {
        Self { grace: Duration::ZERO, asks_latecomers: false, patience }
    }
}
