//! A task's `--output`: its first step waits until the file is open, and its end until the file is whole.

use std::io;
use std::time::Instant;

use super::{RunningTask, WorkerContext};
use crate::model::task::{End, Work};
use crate::process::log_copy::{self, LogCopy};
use crate::process::patience::Patience;

const FILE_SYSTEM: Patience = Patience::seconds(30, "its file system");
const ONCE_STOPPED: Patience = Patience::seconds(10, FILE_SYSTEM.what);

impl RunningTask {
    pub(super) fn open_copy(&mut self, context: &WorkerContext) -> Result<(), End> {
        let (Some(path), Work::Programs(programs), Some(relay)) =
            (&self.task.options.output, &self.task.work, self.output.relay())
        else {
            return Ok(());
        };
        let file = (path.as_path(), context.umask_of(programs));
        let copy = LogCopy::start(&mut self.helpers, context.alone, file, programs, relay.log());
        relay.copy = Some(copy.map_err(|error| log_copy::cannot_open(path, programs, &error))?);
        Ok(())
    }

    pub(super) fn is_opening_copy(&self) -> bool {
        self.output.copy().is_some_and(LogCopy::is_opening)
    }

    pub(super) fn is_closing_copy(&self) -> bool {
        self.output.copy().is_some_and(LogCopy::is_closing)
    }

    fn patience_for_copy(&self) -> Patience {
        if self.was_stopped { ONCE_STOPPED } else { FILE_SYSTEM }
    }

    fn forced_end_of_copy(&self) -> Option<Instant> {
        self.forced.filter(|_| self.is_closing_copy()).map(|forced| forced.end_of_copy(self.stage_began))
    }

    pub(super) fn copy_due(&self) -> Option<Instant> {
        self.output.copy()?.due(self.patience_for_copy()).into_iter().chain(self.forced_end_of_copy()).min()
    }

    pub(super) fn advance_copy(&mut self, context: &WorkerContext) {
        let (was_opening, patience) = (self.is_opening_copy(), self.patience_for_copy());
        let is_cut = self.forced_end_of_copy().is_some_and(|end| end <= Instant::now());
        let Some(copy) = self.output.relay().and_then(|relay| relay.copy.as_mut()) else { return };
        let mut result = copy.advance(patience);
        if result.is_ok() && ((was_opening && self.was_stopped) || (is_cut && copy.is_closing())) {
            copy.give_up();
            result = Err(io::Error::other("its file system had not answered when the job was stopped"));
        }
        match (result, &self.task.options.output, &self.task.work) {
            (Ok(()), ..) if was_opening && !copy.is_opening() => self.next_step(context),
            (Err(error), Some(path), Work::Programs(programs)) if was_opening => {
                self.fail(log_copy::cannot_open(path, programs, &error));
            }
            (Err(error), ..) => self.output.note(&format!("the copy of this log is incomplete: {error}")),
            (Ok(()), ..) => {}
        }
    }

    /// Once nothing is left that could write. Says whether the task need not wait for its copy.
    pub(super) fn close_copy(&mut self) -> bool {
        if !self.is_closing_copy() {
            self.stage_began = Instant::now();
            if let Some(relay) = self.output.relay() {
                relay.take_the_rest();
            }
        }
        !self.is_closing_copy()
    }
}
