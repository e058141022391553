//! Cancelling a range of a job's members.

use std::sync::Arc;

use super::{Effect, Table};
use crate::model::ids::JobRef;
use crate::model::job::JobState;
use crate::model::limits::CANCELLED_ONE_BY_ONE;
use crate::model::plan::Cancel;
use crate::model::range::MemberRange;
use crate::model::time::Now;

impl Table {
    /// Returns the members that have yet to end, since they have processes.
    pub fn cancel_range(&mut self, range: MemberRange, cancel: Cancel, now: Now) -> Vec<JobRef> {
        let MemberRange { id, first, last } = range;
        let Some(live) = self.jobs.get_mut(&id).filter(|live| !live.is_single() && first <= last) else {
            return Vec::new();
        };
        let mut indexes = Vec::from_iter(live.untouched_within(range).take(CANCELLED_ONE_BY_ONE + 1));
        if indexes.len() > CANCELLED_ONE_BY_ONE {
            indexes.clear();
            let awaited = self.dependents.range(id.member(first)..=id.member(last)).map(|(&member, _)| member);
            let never_run = awaited.filter(|job| job.member.is_some_and(|index| live.is_untouched(index)));
            self.ended.extend(never_run.map(|member| (member, JobState::Cancelled)));
            live.cancel_untouched(range, now.wall);
            self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store: true });
        }
        indexes.extend(live.members.range(first..=last).map(|(&index, _)| index));
        indexes.sort_unstable();
        for &index in &indexes {
            self.cancel_member(id, index, cancel, None, now);
        }
        self.refresh(id, now);
        indexes.into_iter().map(|index| id.member(index)).filter(|&member| self.is_unfinished(member)).collect()
    }
}
