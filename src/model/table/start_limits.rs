//! Giving up on a job that has waited too long for its first start.

use std::time::Duration;

use super::{Table, Timer};
use crate::model::ids::JobId;
use crate::model::job::JobState;
use crate::model::plan::Cancel;
use crate::model::time::{Now, brief};

impl Table {
    /// The limit of a job that has never started. It counts from the submit, whichever agent took that.
    fn start_limit(&self, id: JobId) -> Option<Duration> {
        let live = self.jobs.get(&id)?;
        let job = &live.whole.job;
        let has_started = job.started_at.is_some() || live.members.values().any(|member| member.run.is_some());
        live.plan.start_within.filter(|_| job.state == JobState::Pending && !has_started)
    }

    pub(super) fn set_start_timer(&mut self, id: JobId, now: Now) {
        let Some((limit, live)) = self.start_limit(id).zip(self.jobs.get(&id)) else { return };
        let left = limit.saturating_sub(now.wall.since(live.whole.job.submitted_at));
        self.timers.insert((now.uptime + left, Timer::StartLimit(id)));
    }

    pub(super) fn give_up_unless_started(&mut self, id: JobId, now: Now) {
        let Some(limit) = self.start_limit(id) else { return };
        if self.jobs.get(&id).is_some_and(|live| live.is_single()) {
            let when = format!("since it did not start within {}", brief(limit));
            self.cancel_member(id, 0, Cancel::default(), Some(&when), now);
            self.refresh(id, now);
        } else {
            self.cancel(id.into(), Cancel::default(), now);
        }
    }
}
