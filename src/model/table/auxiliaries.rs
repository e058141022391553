//! Keeping pipelines with auxiliary tasks from blocking one another.
//!
//! An auxiliary task gives nothing back until its primary ones are over. So such a pipeline begins only
//! if each primary task, its own and those of the ones that have begun, fits beside all their auxiliary tasks.

use std::collections::BTreeSet;

use super::Table;
use super::sites::Sites;
use crate::model::ids::{JobId, JobRef};
use crate::model::queue::QueuePosition;
use crate::model::site::Site;
use crate::model::time::Now;

#[derive(Debug, Default)]
pub struct Turns {
    begun: BTreeSet<JobId>,
    /// These stay out of the queue until one that has begun ends.
    waiting: BTreeSet<QueuePosition>,
}

impl Turns {
    pub fn begin(&mut self, id: JobId) {
        self.begun.insert(id);
    }
}

impl Table {
    /// Takes the job out of the queue if it may not begin yet, and says whether it did.
    pub(super) fn waits_for_turn(&mut self, id: JobId) -> bool {
        let Some(live) = self.jobs.get(&id).filter(|live| live.has_auxiliaries && !live.must_finish()) else {
            return false;
        };
        let position = live.position();
        let is_behind_another = self.turns.waiting.first().is_some_and(|&first| first < position);
        let waits = !self.turns.begun.is_empty() && (is_behind_another || !self.all_could_finish_with(id));
        if waits {
            self.turns.waiting.insert(position);
            self.requeue(id, None);
        }
        waits
    }

    pub(super) fn end_turn(&mut self, ended: JobRef, now: Now) {
        if ended.member.is_none() && self.turns.begun.remove(&ended.id) {
            for position in std::mem::take(&mut self.turns.waiting) {
                self.refresh(position.job, now);
            }
        }
    }

    fn all_could_finish_with(&self, newcomer: JobId) -> bool {
        let mut ledger = self.endless_ledger.clone();
        let mut unstarted = Vec::new();
        let mut primaries = Vec::new();
        for live in self.turns.begun.iter().chain([&newcomer]).filter_map(|id| self.jobs.get(id)) {
            let is_left = |&index: &u32| live.is_unfinished(index) && live.plan.site(index) == Site::Here;
            // One that a smaller agent can never run must not hold up other pipelines.
            let could_start = |&index: &u32| Sites::could_ever_start(&live.plan, index, self.ledger.capacity());
            for index in live.plan.indexes_from(0).filter(is_left).filter(could_start) {
                let task = live.plan.task(index);
                match (task.auxiliary, self.grants.get(&live.reference(index))) {
                    (Some(_), Some(grant)) => ledger.hold(grant),
                    (Some(_), None) => unstarted.push(&task.resources),
                    (None, _) => primaries.push(&task.resources),
                }
            }
        }
        for wanted in unstarted {
            let Some(grant) = ledger.offer(wanted, |_| true) else { return false };
            ledger.hold(&grant);
        }
        primaries.into_iter().all(|wanted| ledger.offer(wanted, |_| true).is_some())
    }
}
