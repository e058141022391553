//! [Who changes a job](crate::model::oversight), in the table. Only a shared agent's callers have names.

use super::Table;
use crate::model::error::Result;
use crate::model::ids::{JobId, JobRef};
use crate::model::limits::CANCELLED_ONE_BY_ONE;
use crate::model::oversight::{Aspect, ChangeKind, Shift};
use crate::model::range::MemberRange;
use crate::model::time::Now;
use crate::model::user::User;

impl Table {
    /// Makes a change to a job and notes who did, unless it would undo what an admin has imposed.
    pub(super) fn change_as(
        &mut self,
        by: Option<&User>,
        id: JobId,
        (kind, shifts): (ChangeKind, &[Shift]),
        now: Now,
        change: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some((by, live)) = by.zip(self.jobs.get(&id)) else { return change(self) };
        let imposed = live.whole.imposed.after(shifts, by, live.plan.owner)?;
        change(self)?;
        if let Some(live) = self.jobs.get_mut(&id) {
            live.whole_mut().imposed = imposed;
        }
        self.note(id, kind, by, now);
        Ok(())
    }

    pub fn set_priority(&mut self, id: JobId, priority: i32, by: Option<&User>, now: Now) -> Result<()> {
        let from = self.jobs.get(&id).map_or(priority, |live| live.whole.job.priority);
        let shift = Shift { aspect: Aspect::Priority, from: from.into(), to: priority.into() };
        self.change_as(by, id, (ChangeKind::Edited, &[shift]), now, |table| {
            table.edit(id, now, |row| row.job.priority = priority);
            Ok(())
        })
    }

    /// This comes before the cancel itself, which may be the last that happens to a row.
    pub fn note_cancel(&mut self, JobRef { id, member }: JobRef, by: &User, now: Now) {
        match member {
            None => self.note(id, ChangeKind::Cancelled, by, now),
            Some(index) => self.note_range_cancel(MemberRange { id, first: index, last: index }, by, now),
        }
    }

    pub fn note_range_cancel(&mut self, range: MemberRange, by: &User, now: Now) {
        let Some(live) = self.jobs.get_mut(&range.id).filter(|live| !live.is_single() && range.first <= range.last)
        else {
            return;
        };
        let untouched = Vec::from_iter(live.untouched_within(range).take(CANCELLED_ONE_BY_ONE + 1));
        // More than that get no rows, and show what their job's row says.
        if untouched.len() <= CANCELLED_ONE_BY_ONE {
            for &index in &untouched {
                live.touch(index);
            }
        }
        let mut has_any = !untouched.is_empty();
        for (_, member) in live.members.range_mut(range.first..=range.last) {
            member.job.note(ChangeKind::Cancelled, by, now.wall);
            has_any = true;
        }
        if has_any {
            self.note(range.id, ChangeKind::PartlyCancelled, by, now);
        }
    }

    fn note(&mut self, id: JobId, kind: ChangeKind, by: &User, now: Now) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        live.whole_mut().job.note(kind, by, now.wall);
        if live.is_single() || kind == ChangeKind::Cancelled {
            for member in live.members.values_mut() {
                member.job.note(kind, by, now.wall);
            }
        }
        self.changed_totals.insert(id, true);
    }
}
