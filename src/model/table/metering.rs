//! Counting what an attempt really uses towards its user's share, where that is more than it reserves.
//!
//! None of this is stored, so an adopted attempt counts from the first reading on.

use std::collections::HashMap;
use std::time::Duration;

use super::{Effect, Table};
use crate::model::ids::{AttemptId, JobRef};
use crate::model::ledger::Grant;
use crate::model::time::{Now, Timestamp};
use crate::model::units::Amount;

/// For each attempt that has been read: when that last was, and its CPU time then. `None` for one that was adopted.
pub type Meters = HashMap<JobRef, Option<(Timestamp, Duration)>>;

impl Table {
    /// Takes in the CPU time that each of these running attempts has used so far.
    pub fn read_meters(&mut self, readings: &[(AttemptId, Duration)], now: Now) {
        let mut has_charged = false;
        for &(attempt, cpu_time) in readings {
            has_charged |= self.meter(attempt, cpu_time, now.wall) == Some(true);
        }
        if has_charged {
            self.effects.push(Effect::StoreUse(self.shares.recent_use(now.wall)));
        }
    }

    /// Says whether it has used more than it reserves since the last reading. `None` if it counts towards no share.
    pub(super) fn meter(&mut self, attempt: AttemptId, cpu_time: Duration, at: Timestamp) -> Option<bool> {
        let AttemptId { job, .. } = attempt;
        let owner = self.jobs.get(&job.id).filter(|live| !live.plan.is_preemptible)?.plan.owner?;
        let member = self.member(job.id, job.member.unwrap_or(0)).filter(|member| member.attempt_id() == attempt)?;
        // A tenant may use what its host reserves.
        let reserved = self.grants.get(&member.run.as_ref()?.host.map_or(job, JobRef::from))?;
        let memory = member.job.usage.peak_memory;
        let start = (member.job.attempts.last()?.started_at, Duration::ZERO);
        let last = self.meters.entry(job).or_insert(Some(start));
        let (since, before) = last.unwrap_or((at, cpu_time));
        // A reading can miss a process that ends meanwhile.
        *last = Some((at, cpu_time.max(before)));
        let span = at.since(since);
        let cpu_millis = (cpu_time.saturating_sub(before).as_micros() * 1000).checked_div(span.as_micros())?;
        let used = Grant { cpus: Amount::from_millis(cpu_millis.try_into().ok()?), memory, ..Grant::default() };
        Some(self.shares.charge_excess(owner, &used, reserved, self.ledger.capacity(), (at, span)))
    }
}
