//! Jobs that wait for other jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Effect, StoredJob, Table};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::JobState;
use crate::model::plan::Row;
use crate::model::time::Now;

impl Table {
    pub(super) fn watch_dependencies(&mut self, whole: &Row, ended: &BTreeMap<JobRef, JobState>) {
        for dependency in whole.blocked_by.iter().filter(|dependency| !ended.contains_key(&dependency.on)) {
            self.dependents.entry(dependency.on).or_default().push(whole.job.id);
        }
    }

    /// Passes on all the news at once, so that a job with many dependencies is changed once.
    pub(super) fn tell_dependents(&mut self, now: Now) {
        let ended = std::mem::take(&mut self.ended);
        let mut told: Vec<(Vec<JobId>, JobRef, JobState)> = Vec::new();
        for &(job, state) in &ended {
            self.end_turn(job, now);
            told.extend(self.dependents.remove(&job).map(|waiting| (waiting, job, state)));
        }
        // Whoever still waits for a member of an ended job waits for one that never ran.
        for (job, state) in ended.into_iter().filter(|(job, _)| job.member.is_none()) {
            let never_ran = if state == JobState::Cancelled { state } else { JobState::Skipped };
            let members = self.dependents.extract_if(job.id.member(0)..=job.id.member(u32::MAX), |_, _| true);
            told.extend(members.map(|(member, waiting)| (waiting, member, never_ran)));
        }
        let mut news: BTreeMap<JobId, BTreeMap<JobRef, JobState>> = BTreeMap::new();
        for (waiting, job, state) in told {
            for id in waiting {
                news.entry(id).or_default().insert(job, state);
            }
        }
        for (id, ended) in news {
            self.settle(id, &ended, false, now);
        }
    }

    /// Takes these jobs off a job's dependencies, and skips it if it needed one that did not succeed.
    pub(super) fn settle(&mut self, id: JobId, ended: &BTreeMap<JobRef, JobState>, is_new: bool, now: Now) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        let mut needed = live.whole.blocked_by.iter().filter(|dependency| dependency.needs_success);
        let failed = needed
            .find_map(|needed| ended.get_key_value(&needed.on).filter(|(_, state)| **state != JobState::Succeeded));
        if let Some((&dependency, &state)) = failed {
            return self.skip(id, dependency, state, now);
        }
        live.whole_mut().blocked_by.retain(|dependency| !ended.contains_key(&dependency.on));
        // Storing the list each time it shrinks would write its square. The next agent works out what is left.
        let store = is_new || live.whole.blocked_by.is_empty();
        self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store });
        if live.whole.blocked_by.is_empty() {
            self.recall_leases_behind(id);
        }
        self.refresh(id, now);
    }

    fn skip(&mut self, id: JobId, dependency: JobRef, state: JobState, now: Now) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        live.whole_mut().job.state = JobState::Skipped;
        live.whole_mut().job.reason = Some(format!("it needed job {dependency} to succeed, which ended as {state}"));
        self.refresh(id, now);
    }
}

impl StoredJob {
    /// `unfinished` is every unfinished job, by id. What is not among them was no obstacle: a dependency's
    /// failure is stored together with the end of the job that needed it.
    pub fn drop_met_dependencies(unfinished: &mut [Self]) {
        for position in 0..unfinished.len() {
            let mut blocked_by = std::mem::take(&mut unfinished[position].0.whole_mut().blocked_by);
            blocked_by.retain(|dependency| {
                let found = unfinished.binary_search_by_key(&dependency.on.id, |stored| stored.0.whole.job.id);
                found.is_ok_and(|found| unfinished[found].0.has_unfinished(dependency.on.member))
            });
            unfinished[position].0.whole_mut().blocked_by = blocked_by;
        }
    }
}
