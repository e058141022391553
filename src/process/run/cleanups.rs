//! What runs once a task's own processes are gone: its clean-ups, then its closing step.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::forced::{Forced, SHARE};
use super::{RunningTask, WorkerContext};
use crate::model::limits::CLEANUP_LIMIT;
use crate::model::task::{Closing, Step, Stop};
use crate::model::task_spec::KillMode;
use crate::process::ending::Ending;
use crate::process::identity;
use crate::process::patience::Patience;
use crate::process::protocol::FromWorker;

/// A closing step keeps its own deadlines. This is for one that is stuck itself, and so has used no CPU at all.
const STANDSTILL: Patience = Patience::seconds(600, "the closing step");
const LOOK_AT_CLOSING: Duration = Duration::from_secs(60);
/// Among several users, a closing step has this long after a cancel, and otherwise at least this long.
const SHARED_CLOSING_LIMIT: Duration = Duration::from_secs(600);

impl RunningTask {
    /// Starts whatever is next, now that the tree is empty. Says whether there was anything.
    pub(super) fn start_next_cleanup(&mut self, last_was_killed: bool, context: &WorkerContext) -> bool {
        let (mut step, mut limit) = if let Some(cleanup) = self.next_cleanup(last_was_killed) {
            let limit = if cleanup.phase.must_complete() { 2 * CLEANUP_LIMIT + self.task.grace } else { CLEANUP_LIMIT };
            (cleanup, Some(limit))
        } else if let Some(step) = self.begin_closing() {
            (step, self.closing_limit())
        } else if let Some(mut step) = self.cleaning.take_if(|_| std::mem::take(&mut self.closing_was_cut)) {
            step.env.set(Closing::CUT_SHORT, "1");
            self.give_up_on_attendants();
            (step, Some(CLEANUP_LIMIT))
        } else {
            return self.kill_attendants();
        };
        self.stage_began = Instant::now();
        let is_patient = self.is_closing && step.env.get(Closing::CUT_SHORT).is_none();
        self.closing_progress = is_patient.then(|| STANDSTILL.progress());
        if let Some(forced) = self.forced {
            // A closing step may have to run twice.
            let later_steps = self.cleanups.len() + 2 * usize::from(self.closing.is_some()) + usize::from(is_patient);
            let left = forced.time_for_step(later_steps, self.stage_began);
            step.env.set(Step::SECONDS_LEFT, left.as_secs().to_string());
            step.env.set(Step::FORCED, "1");
            limit = Some(left);
        }
        self.cleaning = Some(step.clone());
        self.deadline = limit.map(|limit| self.stage_began + limit);
        self.wake_attendants();
        self.pass_output_on();
        let _ = self.spawn(&step, context);
        true
    }

    fn next_cleanup(&mut self, last_was_killed: bool) -> Option<Step> {
        let hurry = if self.forced.is_some() { Step::SECONDS_LEFT } else { Step::FORCED };
        let must_repeat =
            |last: &mut Step| last_was_killed && last.phase.must_complete() && last.env.get(hurry).is_none();
        let mut next = self.cleaning.take_if(must_repeat).or_else(|| self.cleanups.pop_front())?;
        if next.phase.must_complete() && self.outcome.needed_kill {
            next.env.set(Step::FORCED, "1");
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
            step.env.set(Step::FORCED, "1");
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

    /// From here on nothing has a grace period, and every step a deadline.
    pub(super) fn force(&mut self) {
        self.forced = Some(Forced { at: Instant::now() });
        self.task.grace = Duration::ZERO;
        if self.cleaning.is_some() {
            // One that has only just begun is most likely about to succeed.
            self.deadline = self.deadline.into_iter().chain([self.stage_began + SHARE]).min();
        }
    }

    pub(super) fn closing_due(&self) -> Option<Instant> {
        self.closing_progress.as_ref().filter(|_| self.main.is_some()).map(|_| Instant::now() + LOOK_AT_CLOSING)
    }

    pub(super) fn closing_stands_still(&mut self) -> bool {
        if self.closing_due().is_none() {
            return false;
        }
        let stats = self.tree().own_descendants().into_iter().filter_map(|process| identity::stat(process.pid));
        let ticks = stats.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs()).sum();
        self.closing_progress.as_mut().is_some_and(|progress| progress.note(ticks).is_err())
    }

    /// The clean-up that is running, if one is, has had its time.
    pub(super) fn note_lateness(&mut self) {
        let Some(step) = &self.cleaning else { return };
        let (must_complete, was_hurried) = (step.phase.must_complete(), step.env.get(Step::SECONDS_LEFT).is_some());
        // A closing step sees again to what a step that must complete has left.
        let is_made_up_for = self.is_closing_patiently() || (must_complete && (!was_hurried || self.closing.is_some()));
        self.cleanup_was_cut |= self.forced.is_some() && !is_made_up_for;
        if must_complete && (was_hurried || self.forced.is_none()) {
            self.give_up_on_attendants();
        }
    }

    /// Whether the clean-up that is running, if one is, goes on in spite of this order to stop.
    pub(super) fn outlasts(&mut self, why: Stop) -> bool {
        let Some(step) = &self.cleaning else { return false };
        match why {
            Stop::TimedOut(_) => false,
            Stop::WorkerStopped => self.is_closing || step.phase.must_complete(),
            // The clean-up is what a cancel is for. A forced one only brings its deadline forward.
            Stop::Cancelled => {
                let latest = self.task.work.account().map(|_| Instant::now() + SHARED_CLOSING_LIMIT);
                self.deadline = self.deadline.into_iter().chain(latest.filter(|_| self.is_closing)).min();
                self.signal(Signal::SIGCONT);
                true
            }
        }
    }
}
