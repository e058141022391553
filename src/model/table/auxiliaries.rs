//! Keeping pipelines with auxiliary tasks from blocking one another.
//!
//! An auxiliary task gives nothing back until its primary ones are over. So such a pipeline begins only
//! if each primary task, its own and those of the ones that have begun, fits beside all their auxiliary tasks.

use std::collections::BTreeSet;

use super::Table;
use super::live::LiveJob;
use crate::model::ids::{JobId, JobRef};
use crate::model::ledger::Ledger;
use crate::model::queue::QueuePosition;
use crate::model::site::Site;
use crate::model::time::Now;

#[derive(Debug, Default)]
pub struct Turns {
    begun: BTreeSet<JobId>,
    /// These stay out of the queue until something changes that they may wait for.
    waiting: BTreeSet<JobId>,
    /// The first of them that could run alone. No later one may begin, or it might never get its turn.
    pub next: Option<QueuePosition>,
    /// What the endless jobs held when the last one began to wait.
    endless: Ledger,
}

impl Turns {
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn begin(&mut self, id: JobId) {
        self.begun.insert(id);
    }
}

impl Table {
    /// Takes the job out of the queue if it may not begin yet, and says whether it did.
    pub(super) fn waits_for_turn(&mut self, id: JobId) -> bool {
        let Some(live) = self.jobs.get(&id).filter(|live| live.position().needs_turn) else {
            return false;
        };
        let position = live.position();
        let is_behind_another = self.turns.next.is_some_and(|next| next < position);
        if self.turns.begun.is_empty() || (!is_behind_another && self.could_finish(id, &self.turns.begun)) {
            return false;
        }
        if !is_behind_another && self.could_finish(id, &BTreeSet::new()) {
            self.turns.next = Some(position);
        }
        self.turns.waiting.insert(id);
        self.turns.endless.clone_from(&self.endless_ledger);
        self.requeue(id, None);
        true
    }

    /// A job or a member has ended.
    pub(super) fn end_turn(&mut self, ended: JobRef, now: Now) {
        self.reconsider_turns(ended.id, now);
        if ended.member.is_none() {
            self.turns.begun.remove(&ended.id);
        }
    }

    /// Puts those that wait back in the queue, if a change to this job may concern them.
    pub(super) fn reconsider_turns(&mut self, changed: JobId, now: Now) {
        let Turns { begun, waiting, endless, .. } = &self.turns;
        if begun.contains(&changed) || waiting.contains(&changed) || *endless != self.endless_ledger {
            self.turns.next = None;
            for id in std::mem::take(&mut self.turns.waiting) {
                self.refresh(id, now);
            }
        }
    }

    /// What is held for as long as the endless jobs run: by them, and by the auxiliary tasks of pipelines that
    /// cannot finish beside them. No room is kept for a job that needs any of it.
    pub(super) fn held_for_good(&self) -> Ledger {
        if self.endless_jobs == 0 || self.turns.begun.is_empty() {
            return self.endless_ledger.clone();
        }
        let mut stuck: Vec<&LiveJob> =
            self.turns.begun.iter().filter_map(|id| self.jobs.get(id)).map(|live| &**live).collect();
        loop {
            let mut held = self.endless_ledger.clone();
            for live in &stuck {
                let helpers = live.members.keys().filter(|&&index| live.plan.task(index).auxiliary.is_some());
                for grant in helpers.filter_map(|&index| self.grants.get(&live.reference(index))) {
                    held.hold(grant);
                }
            }
            let before = stuck.len();
            stuck.retain(|live| self.has_primary_that_cannot_start(live, &held));
            if stuck.len() == before {
                return held;
            }
        }
    }

    fn has_primary_that_cannot_start(&self, live: &LiveJob, held: &Ledger) -> bool {
        live.plan.indexes_from(0).any(|index| {
            let task = live.plan.task(index);
            let waits = live.is_unfinished(index) && !self.grants.contains_key(&live.reference(index));
            let is_primary_here = task.auxiliary.is_none() && live.plan.site(index) == Site::Here;
            waits && is_primary_here && held.offer(&task.resources, |_| true).is_none()
        })
    }

    fn could_finish(&self, newcomer: JobId, beside: &BTreeSet<JobId>) -> bool {
        let mut ledger = self.endless_ledger.clone();
        let mut unstarted = Vec::new();
        let mut primaries = Vec::new();
        for live in beside.iter().chain([&newcomer]).filter_map(|id| self.jobs.get(id)) {
            let is_left = |&index: &u32| live.is_unfinished(index) && live.plan.site(index) == Site::Here;
            // A task that waits for an endless job, or for a larger agent, must not hold up other pipelines.
            let could_start = |&index: &u32| {
                live.whole.job.id == newcomer
                    || self.endless_ledger.offer(&live.plan.task(index).resources, |_| true).is_some()
            };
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
