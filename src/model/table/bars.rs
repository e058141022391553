//! Keeping the jobs of a barred account out of the queue. What runs goes on, and none of this is stored.

use std::sync::Arc;

use super::Table;
use crate::model::bar::Bar;
use crate::model::ids::JobId;
use crate::model::time::Now;
use crate::model::user::UserKey;

impl Table {
    pub(super) fn is_barred(&self, id: JobId) -> bool {
        self.jobs.get(&id).and_then(|live| live.plan.owner).is_some_and(|user| self.bars.contains_key(&user))
    }

    pub fn has_jobs_of(&self, user: UserKey) -> bool {
        self.shares.holding(Some(user)).is_some_and(|has| has.unfinished > 0)
    }

    /// Says whether that is news.
    pub fn set_bar(&mut self, user: UserKey, bar: Option<Bar>, now: Now) -> bool {
        if self.bars.get(&user) == bar.as_ref() {
            return false;
        }
        match bar {
            Some(bar) => Arc::make_mut(&mut self.bars).insert(user, bar),
            None => Arc::make_mut(&mut self.bars).remove(&user),
        };
        if !self.has_jobs_of(user) {
            return true;
        }
        self.recall_leases(Self::is_barred);
        for attempt in Vec::from_iter(self.clearance.waiting.keys().copied()) {
            if self.is_barred(attempt.job.id) {
                self.give_up_waiting(attempt, now);
            }
        }
        let theirs = self.jobs.iter().filter(|(_, live)| live.plan.owner == Some(user));
        for id in Vec::from_iter(theirs.map(|(id, _)| *id)) {
            self.refresh(id, now);
            if bar.is_none() {
                self.recall_leases_behind(id);
            }
        }
        self.reconsider_turns(JobId::default(), now);
        true
    }
}
