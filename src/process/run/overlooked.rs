//! The part of a worker's tree that is the task's own: all but its guests and attendants.

use std::collections::HashSet;

use super::RunningTask;
use crate::process::attendant;
use crate::process::identity::session_of;
use crate::process::tree::{Descendant, Tree};

impl RunningTask {
    pub(super) fn tree(&mut self) -> Tree {
        // On a shared machine, no job's word lets a process outlive it.
        let is_shared = self.task.work.account().is_some();
        let tree = if is_shared { Tree::now() } else { self.guests.tree_without_them(&self.sessions) };
        let attendants = if self.spares_attendants { attendant::sessions(&tree) } else { HashSet::new() };
        self.has_attendants = !attendants.is_empty();
        tree.without_sessions(attendants)
    }

    /// Whether the last look at the tree left anything out.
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
        self.overlooks_any() && tree.children(me).is_empty()
    }
}
