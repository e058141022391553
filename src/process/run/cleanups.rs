//! What runs once a task's own processes are gone: its clean-ups, then its closing step.

use std::time::{Duration, Instant};

use super::{RunningTask, WorkerContext};
use crate::model::limits::CLEANUP_LIMIT;
use crate::model::task::{Closing, Step, Stop};
use crate::model::task_spec::KillMode;
use crate::process::ending::Ending;
use crate::process::protocol::FromWorker;

const FORCED: &str = "HEADLET_FORCED";
/// Among several users, a closing step has this long after a cancel, and otherwise at least this long.
const SHARED_CLOSING_LIMIT: Duration = Duration::from_secs(600);

impl RunningTask {
    /// Starts whatever is next, now that the tree is empty. Says whether there was anything.
    pub(super) fn start_next_cleanup(&mut self, last_was_killed: bool, context: &WorkerContext) -> bool {
        let (step, limit) = if let Some(cleanup) = self.next_cleanup(last_was_killed) {
            let limit = if cleanup.phase.must_complete() { 2 * CLEANUP_LIMIT + self.task.grace } else { CLEANUP_LIMIT };
            (cleanup, Some(limit))
        } else if let Some(step) = self.begin_closing() {
            (step, self.closing_limit())
        } else if let Some(mut step) = self.cleaning.take_if(|_| std::mem::take(&mut self.closing_was_cut)) {
            step.env.set(Closing::CUT_SHORT, "1");
            (step, Some(CLEANUP_LIMIT))
        } else {
            return self.kill_attendants();
        };
        self.cleaning = Some(step.clone());
        self.deadline = limit.map(|limit| Instant::now() + limit);
        self.pass_output_on();
        let _ = self.spawn(&step, context);
        true
    }

    fn next_cleanup(&mut self, last_was_killed: bool) -> Option<Step> {
        let must_repeat =
            |last: &mut Step| last_was_killed && last.phase.must_complete() && last.env.get(FORCED).is_none();
        let mut next = self.cleaning.take_if(must_repeat).or_else(|| self.cleanups.pop_front())?;
        if next.phase.must_complete() && self.outcome.needed_kill {
            next.env.set(FORCED, "1");
        }
        Some(next)
    }

    fn begin_closing(&mut self) -> Option<Step> {
        let closing = self.closing.take()?;
        self.is_closing = true;
        // It stands until the step has succeeded.
        self.outcome.unclosed = closing.failure;
        if closing.activity.is_some() {
            let mut report = self.outcome.report.clone().unwrap_or_default();
            report.activity = closing.activity;
            self.news.push(FromWorker::Reported(report));
        }
        let mut step = closing.step;
        if self.outcome.needed_kill {
            step.env.set(FORCED, "1");
        }
        Some(step)
    }

    /// Its user can make it take any time, and among several users must not keep the job's resources so.
    fn closing_limit(&self) -> Option<Duration> {
        self.task.work.account()?;
        match self.outcome.unclosed {
            None => Some(CLEANUP_LIMIT),
            Some(_) if self.outcome.stop == Some(Stop::Cancelled) => Some(SHARED_CLOSING_LIMIT),
            Some(_) => self.task.timeout.map(|limit| limit.max(SHARED_CLOSING_LIMIT)),
        }
    }

    /// Whether the closing step that is running is the first, which may be cut short.
    pub(super) fn is_closing_patiently(&self) -> bool {
        self.is_closing && self.cleaning.as_ref().is_some_and(|step| step.env.get(Closing::CUT_SHORT).is_none())
    }

    fn kill_attendants(&mut self) -> bool {
        let had_any = std::mem::take(&mut self.spares_attendants) && self.has_attendants;
        if had_any {
            self.ending = Some(Ending::begin(&self.tree(), self.job, KillMode::Tree, Duration::ZERO));
        }
        had_any
    }

    /// Whether the clean-up that is running, if one is, goes on in spite of this order to stop.
    pub(super) fn outlasts(&mut self, why: Stop, grace: Option<Duration>) -> bool {
        match why {
            Stop::TimedOut(_) => false,
            Stop::Cancelled if self.is_closing => {
                let latest = self.task.work.account().map(|_| Instant::now() + SHARED_CLOSING_LIMIT);
                self.deadline = self.deadline.into_iter().chain(latest).min();
                grace != Some(Duration::ZERO) || !self.is_closing_patiently()
            }
            Stop::WorkerStopped => {
                self.is_closing || self.cleaning.as_ref().is_some_and(|step| step.phase.must_complete())
            }
            // The clean-up is what a cancel is for; only a forced one cuts it short.
            Stop::Cancelled => self.cleaning.is_some() && !grace.unwrap_or(self.task.grace).is_zero(),
        }
    }
}
