//! A pause that begins at a set time. Until then, only what will be over by that time starts.

use std::collections::BTreeSet;
use std::time::Duration;

use super::edits::PlanEdit;
use super::live::LiveJob;
use super::{Effect, Table, Timer};
use crate::model::ids::JobId;
use crate::model::spec::Layout;
use crate::model::time::{Now, Timestamp};

#[derive(Debug, Default)]
pub struct PlannedPause {
    pub at: Option<Timestamp>,
    /// When each job in the queue must leave it, so that no room is kept for one that may not start.
    last_starts: BTreeSet<(Timestamp, JobId)>,
}

impl PlannedPause {
    /// From this time on, that member could run into the pause.
    fn last_start(&self, live: &LiveJob, index: u32) -> Option<Timestamp> {
        // An endless job is meant to be started again, and keeping it out would only lengthen the outage.
        let at = self.at.filter(|_| !live.plan.is_endless)?;
        let longest = |index| live.plan.task(index).longest.unwrap_or(Duration::MAX);
        // Tasks that run side by side may need one another.
        let is_all_or_none = live.plan.layout == Layout::Parallel && live.whole.job.started_at.is_none();
        let of_all = is_all_or_none.then(|| live.plan.indexes_from(0).map(longest).max()).flatten();
        Some(at.minus(of_all.unwrap_or_else(|| longest(index))))
    }

    pub fn forbids(&self, live: &LiveJob, index: u32, start: Timestamp) -> bool {
        self.last_start(live, index).is_some_and(|last| last <= start)
    }

    /// Whether the edit would give a running attempt more time, and let it run into the pause.
    pub fn forbids_edit(&self, live: &LiveJob, PlanEdit { before, plan, .. }: &PlanEdit) -> bool {
        let Some(at) = self.at else { return false };
        live.members.iter().filter(|(_, member)| member.run.is_some()).any(|(&index, member)| {
            let [old, new] = [before, plan].map(|plan| plan.task(index).longest.unwrap_or(Duration::MAX));
            new > old && member.job.attempts.last().is_some_and(|current| current.started_at.plus(new) > at)
        })
    }
}

impl Table {
    /// `store` says whether the next agent has yet to hear of it.
    pub fn plan_pause(&mut self, at: Option<Timestamp>, store: bool, now: Now) {
        if self.planned_pause.at == at {
            return;
        }
        self.planned_pause = PlannedPause { at, last_starts: BTreeSet::new() };
        self.effects.extend(store.then_some(Effect::StorePlannedPause(at)));
        self.timers.retain(|(_, timer)| *timer != Timer::PlannedPause);
        if let Some(at) = at {
            self.wake_at(at, now);
            self.recall_leases(|_, _| true);
        }
        for id in Vec::from_iter(self.unfinished()) {
            self.refresh(id, now);
        }
    }

    /// Takes in the time. It goes by the wall clock, which may have jumped or gone on during a suspend.
    pub(super) fn approach_pause(&mut self, now: Now) {
        let Some(at) = self.planned_pause.at else { return };
        while let Some(&(_, id)) = self.planned_pause.last_starts.first().filter(|(last, _)| *last <= now.wall) {
            self.planned_pause.last_starts.pop_first();
            self.refresh(id, now);
        }
        for attempt in Vec::from_iter(self.clearance.waiting.keys().copied()) {
            let index = attempt.job.member.unwrap_or(0);
            if self.jobs.get(&attempt.job.id).is_some_and(|live| self.planned_pause.forbids(live, index, now.wall)) {
                self.give_up_waiting(attempt, now);
            }
        }
        if at <= now.wall {
            self.set_paused(true, true);
            self.plan_pause(None, true, now);
        }
    }

    /// Sets the timer again, since the wall clock may be behind the one that timers go by.
    pub(super) fn keep_watching_pause(&mut self, now: Now) {
        let next = self.planned_pause.last_starts.first().map(|&(last, _)| last).or(self.planned_pause.at);
        if let Some(next) = next {
            self.wake_at(next, now);
        }
    }

    /// Notes whether the pause keeps this job's next member from starting, and says so.
    pub(super) fn waits_for_pause(&mut self, id: JobId, now: Now) -> bool {
        let Some(live) = self.jobs.get_mut(&id) else { return false };
        let last = self.planned_pause.at.and_then(|_| self.planned_pause.last_start(live, live.candidate()?));
        let waits = last.is_some_and(|last| last <= now.wall);
        if live.whole.would_overrun != waits {
            live.whole_mut().would_overrun = waits;
            self.changed_totals.entry(id).or_default();
        }
        if let Some(last) = last.filter(|_| !waits) {
            let is_sooner = self.planned_pause.last_starts.first().is_none_or(|&(first, _)| last < first);
            self.planned_pause.last_starts.insert((last, id));
            if is_sooner {
                self.wake_at(last, now);
            }
        }
        waits
    }

    fn wake_at(&mut self, time: Timestamp, now: Now) {
        self.timers.insert((now.uptime + time.since(now.wall).max(Duration::from_millis(1)), Timer::PlannedPause));
    }
}
