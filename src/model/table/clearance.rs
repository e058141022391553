//! Attempts that have their grant and may not start yet: preemptible jobs have to give way first, or their GPUs be checked.
//!
//! None of this is stored. Such an attempt has no worker, so the next agent just decides again.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::{Effect, Table};
use crate::model::ids::{AttemptId, JobId, JobRef};
use crate::model::ledger::{Grant, Ledger};
use crate::model::plan::Cancel;
use crate::model::resources::Capacity;
use crate::model::task::{End, Outcome};
use crate::model::time::Now;

#[derive(Debug, Default)]
pub struct Clearance {
    pub(super) waiting: BTreeMap<AttemptId, Awaited>,
    /// The preemptible attempts that have been told to end.
    giving_way: HashSet<JobRef>,
    checks_asked: u64,
    checks_answered: u64,
    /// By id, why each GPU is not to be handed out.
    pub withheld: Arc<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    Room,
    /// A check with this number, or a later one.
    GpuCheck(u64),
}

impl Awaited {
    pub fn reason(self) -> String {
        match self {
            Self::Room => "waiting for preemptible jobs to give way".into(),
            Self::GpuCheck(_) => "checking that no other process uses its GPUs".into(),
        }
    }
}

impl Clearance {
    /// The number of the check that is wanted, if one is.
    pub fn wanted_check(&self) -> Option<u64> {
        Some(self.checks_asked).filter(|&asked| asked > self.checks_answered)
    }

    pub fn forget(&mut self, job: JobRef) {
        self.waiting.retain(|attempt, _| attempt.job != job);
        self.giving_way.remove(&job);
    }
}

impl Table {
    /// What an attempt must wait for, whose grant has just been entered in the ledger. `gpus` are that grant's, or its host's.
    pub(super) fn clearance_for(&mut self, grant: &Grant, gpus: &[String]) -> Option<Awaited> {
        if self.ledger.lacks_room_for(grant) { Some(Awaited::Room) } else { self.gpu_check_for(gpus) }
    }

    /// Only a card that the driver knows can be checked.
    fn gpu_check_for(&mut self, gpus: &[String]) -> Option<Awaited> {
        self.ledger.capacity().gpus.iter().find(|gpu| gpu.uuid.is_some() && gpus.contains(&gpu.id))?;
        self.clearance.checks_asked += 1;
        Some(Awaited::GpuCheck(self.clearance.checks_asked))
    }

    /// Tells as few preemptible attempts to end as it takes, the newest first, since they lose the least.
    pub(super) fn make_room(&mut self, now: Now) {
        let mut then = self.ledger.clone();
        let mut candidates = Vec::new();
        for (&job, grant) in self.grants.iter().filter(|(job, _)| self.is_preemptible(job.id)) {
            let Some(member) = self.member(job.id, job.member.unwrap_or(0)) else { continue };
            if self.clearance.giving_way.contains(&job) || member.run.as_ref().is_some_and(|run| run.cancel.is_some()) {
                then.release(grant);
            } else {
                candidates.push((
                    member.job.attempts.last().map(|last| last.started_at),
                    member.attempt_id(),
                    grant.clone(),
                ));
            }
        }
        candidates.sort_by_key(|(started_at, attempt, _)| std::cmp::Reverse((*started_at, *attempt)));
        // Those on a wanted GPU must go in any case, and may free enough of the rest.
        for is_in_the_way in [Ledger::lacks_gpus_for, Ledger::lacks_room_for] {
            for (_, attempt, grant) in std::mem::take(&mut candidates) {
                if is_in_the_way(&then, &grant) {
                    then.release(&grant);
                    self.preempt(attempt, now);
                } else {
                    candidates.push((None, attempt, grant));
                }
            }
        }
    }

    pub(super) fn is_preemptible(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|live| live.plan.is_preemptible)
    }

    fn preempt(&mut self, attempt: AttemptId, now: Now) {
        if !self.give_up_waiting(attempt, now) {
            self.clearance.giving_way.insert(attempt.job);
            self.change_attempt(attempt, false, |member| member.job.reason = Some("giving way to another job".into()));
            self.effects.push(Effect::Terminate(attempt, Cancel::default()));
        }
    }

    /// Ends an attempt that waits here, as one that never started. Says whether it was one.
    pub(super) fn give_up_waiting(&mut self, attempt: AttemptId, now: Now) -> bool {
        let waits = self.clearance.waiting.contains_key(&attempt);
        if waits {
            self.finish(attempt, &Outcome::new(End::NeverStarted { problem: None }, now.wall), now);
        }
        waits
    }

    /// Takes in that GPUs have come, gone or changed. Attempts keep what they hold, whether or not it is among them.
    pub fn set_capacity(&mut self, capacity: Capacity, now: Now) {
        if *self.ledger.capacity() == capacity {
            return;
        }
        let earlier = std::mem::replace(&mut self.ledger, Ledger::new(capacity));
        self.endless_ledger = self.ledger.clone();
        self.preemptible_ledger = self.ledger.clone();
        let running = self.grants.iter().filter_map(|(job, grant)| Some((grant, &*self.jobs.get(&job.id)?.plan)));
        for (grant, plan) in running.chain(self.vacancies.kept()) {
            self.ledger.hold(grant);
            if plan.is_endless {
                self.endless_ledger.hold(grant);
            }
            if plan.is_preemptible {
                self.preemptible_ledger.hold(grant);
            }
            // A user's use is counted in parts of the machine.
            self.shares.release(plan.owner, grant, plan.counted(), earlier.capacity(), now.wall);
            self.shares.hold(plan.owner, grant, plan.counted(), self.ledger.capacity(), now.wall);
        }
        for id in Vec::from_iter(self.unfinished()) {
            self.refresh(id, now);
        }
    }

    /// A tenant's GPUs are its host's, whoever else has come to use them. So only a fault keeps it from them.
    fn has_failed_check(&self, job: JobRef, grant: &Grant) -> bool {
        let member = self.member(job.id, job.member.unwrap_or(0));
        let is_offered = |id: &String| {
            self.ledger.capacity().gpus.iter().any(|gpu| gpu.id == *id) && !self.ledger.withheld.contains(id)
        };
        !grant.gpus.iter().all(is_offered)
            || member.is_some_and(|member| self.ledger.capacity().has_fault_in(&member.job.gpus))
    }

    /// Takes in which GPUs are not to be handed out, and why, as of the check with this number.
    pub fn withhold_gpus(&mut self, check: u64, withheld: BTreeMap<String, String>, now: Now) {
        self.clearance.checks_answered = self.clearance.checks_answered.max(check);
        self.ledger.withheld = withheld.keys().cloned().collect();
        // Nobody knows when they come back, so no room is kept for a job that needs them.
        self.endless_ledger.withheld.clone_from(&self.ledger.withheld);
        self.clearance.withheld = withheld.into();
        self.reconsider_turns(JobId::default(), now);
    }

    /// Lets each attempt go on that has what it waited for.
    pub(super) fn clear_attempts(&mut self, now: Now) {
        if self.clearance.waiting.is_empty() {
            return;
        }
        let grant_of = |(&attempt, &awaited): (&AttemptId, &Awaited)| {
            Some((attempt, awaited, self.grants.get(&attempt.job)?.clone()))
        };
        let waiting: Vec<_> = self.clearance.waiting.iter().filter_map(grant_of).collect();
        let mut in_use = self.ledger.clone();
        for (_, _, grant) in waiting.iter().filter(|(_, awaited, _)| *awaited == Awaited::Room) {
            in_use.release(grant);
        }
        for (attempt, awaited, grant) in waiting {
            match awaited {
                Awaited::GpuCheck(check) if check > self.clearance.checks_answered => {}
                Awaited::GpuCheck(_) if self.has_failed_check(attempt.job, &grant) => {
                    self.give_up_waiting(attempt, now);
                }
                Awaited::GpuCheck(_) => self.begin(attempt, None, now),
                Awaited::Room => {
                    in_use.hold(&grant);
                    if in_use.lacks_room_for(&grant) {
                        in_use.release(&grant);
                    } else {
                        let next = self.gpu_check_for(&grant.gpus);
                        self.begin(attempt, next, now);
                    }
                }
            }
        }
    }
}
