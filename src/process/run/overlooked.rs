//! The part of a worker's tree that is the task's own: all but its guests, attendants and helpers.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::RunningTask;
use crate::process::attendant;
use crate::process::identity::session_of;
use crate::process::tree::{Descendant, Tree};

/// A process that waits for an answer from a mount ignores KILL, until the mount's own process is gone.
const TIME_TO_DIE: Duration = Duration::from_secs(8);
const TIME_TO_DIE_IF_FORCED: Duration = Duration::from_secs(2);

impl RunningTask {
    pub(super) fn tree(&mut self) -> Tree {
        // On a shared machine, no job's word lets a process outlive it.
        let is_shared = self.task.work.account().is_some();
        let tree = if is_shared { Tree::now() } else { self.guests.tree_without_them(&self.sessions) };
        let attendants = if self.spares_attendants { attendant::sessions(&tree) } else { HashSet::new() };
        self.has_attendants = !attendants.is_empty();
        tree.without_sessions(attendants.into_iter().chain(self.helpers.pids().iter().copied()).collect())
    }

    /// A stopped attendant would hold up the task's end.
    pub(super) fn wake_attendants(&self) {
        if self.spares_attendants {
            attendant::signal_what_they_run(Signal::SIGCONT);
        }
    }

    /// The steps that follow go by what they find, as after a killed worker.
    pub(super) fn give_up_on_attendants(&mut self) {
        if self.spares_attendants {
            attendant::signal_what_they_run(Signal::SIGKILL);
            self.gave_up_on_attendants = true;
        }
    }

    /// Says whether what has outlived KILL for this long may only be waiting for an attendant.
    pub(super) fn suspect_attendants(&mut self, killing_for: Duration) -> bool {
        let may_be = self.has_attendants && !self.gave_up_on_attendants;
        if may_be && killing_for >= if self.forced.is_some() { TIME_TO_DIE_IF_FORCED } else { TIME_TO_DIE } {
            self.give_up_on_attendants();
        }
        may_be
    }

    /// Whether the last look at the tree left out a guest or an attendant.
    pub(super) fn overlooks_any(&self) -> bool {
        self.guests.any() || self.has_attendants
    }

    pub(super) fn has_only_overlooked(&mut self) -> bool {
        let me = std::process::id() as i32;
        // No guest or attendant is in the last step's session, and this spares a walk of the whole tree.
        let is_own = |child: &Descendant| session_of(child.pid).is_some_and(|id| self.sessions.last() == Some(&id));
        if Tree::now().children(me).iter().any(is_own) {
            return false;
        }
        let tree = self.tree();
        (self.overlooks_any() || !self.helpers.pids().is_empty()) && tree.children(me).is_empty()
    }
}
