//! Jobs that wait for other jobs.

use super::{Effect, Table};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::JobState;
use crate::model::plan::Row;
use crate::model::time::Now;

impl Table {
    pub(super) fn watch_dependencies(&mut self, whole: &Row) {
        for dependency in &whole.blocked_by {
            self.dependents.entry(dependency.on).or_default().push(whole.job.id);
        }
    }

    pub(super) fn tell_dependents(&mut self, ended: JobRef, state: JobState, now: Now) {
        for id in self.dependents.remove(&ended).unwrap_or_default() {
            self.settle(id, ended, state, now);
        }
        if ended.member.is_some() {
            return;
        }
        // Whoever still waits for a member of an ended job waits for one that never ran.
        let members = ended.id.member(0)..=ended.id.member(u32::MAX);
        let never_ran = if state == JobState::Cancelled { state } else { JobState::Skipped };
        let told_later = |member: &JobRef| self.ended.iter().any(|(other, _)| other == member);
        let waited_for: Vec<JobRef> =
            self.dependents.range(members).map(|(on, _)| *on).filter(|on| !told_later(on)).collect();
        self.ended.extend(waited_for.into_iter().map(|member| (member, never_ran)));
    }

    fn settle(&mut self, id: JobId, ended: JobRef, state: JobState, now: Now) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        let settled: Vec<_> = live.whole.blocked_by.extract_if(.., |dependency| dependency.on == ended).collect();
        if state != JobState::Succeeded && settled.iter().any(|dependency| dependency.needs_success) {
            return self.skip(id, ended, state, now);
        }
        self.effects.push(Effect::Changed { row: Box::new(live.whole.clone()), store: true });
        self.refresh(id, now);
    }

    pub(super) fn skip(&mut self, id: JobId, dependency: JobRef, state: JobState, now: Now) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        live.whole.job.state = JobState::Skipped;
        live.whole.job.reason = Some(format!("it needed job {dependency} to succeed, which ended as {state}"));
        self.refresh(id, now);
    }
}
