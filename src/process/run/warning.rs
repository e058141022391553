//! The signal that a task gets ahead of its time limit.

use std::time::Instant;

use nix::sys::signal::Signal;

use super::RunningTask;
use crate::model::task::Phase;
use crate::process::stopping;
use crate::process::tree::Descendant;

impl RunningTask {
    pub(super) fn warning_due(&self) -> Option<Instant> {
        let deadline = self.deadline.filter(|_| self.ending.is_none() && self.cleaning.is_none())?;
        deadline.checked_sub(self.warning?.before)
    }

    /// A setup gets no warning: it has nothing to save, and would only die of the signal.
    pub(super) fn warn(&mut self) {
        let Some(warning) = self.warning.take().filter(|_| self.outcome.phase == Phase::Run) else { return };
        self.thaw_terminal();
        let tree = self.tree();
        let is_main = |child: &Descendant| self.main.is_none_or(|main| main == child.pid);
        let roots = tree.children(std::process::id() as i32).into_iter().filter(is_main).collect();
        let (warned, ranks) = stopping::warn(&tree.with_descendants(roots), warning.signal);
        self.warned_ranks = ranks;
        if warning.signal == Signal::SIGTERM {
            self.had_term = warned;
        }
        self.outcome.was_warned = true;
    }
}
