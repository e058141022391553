//! When an idle machine is stopped.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::autostop::{AutostopRule, Hook, HookEvent, WaitFor};
use crate::model::text::counted;
use crate::model::time::{Now, optional_seconds};

impl AutostopRule {
    pub(crate) fn event(&self) -> HookEvent {
        if self.down { HookEvent::Down } else { HookEvent::Stop }
    }

    /// How often to look for SSH sessions, which announce neither their start nor their end.
    pub(crate) fn ssh_interval(&self) -> Option<Duration> {
        let interval = (self.idle / 10).clamp(Duration::from_millis(500), Duration::from_secs(15));
        (self.wait_for == WaitFor::JobsAndSsh).then_some(interval)
    }
}

/// How autostop stands.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AutostopStatus {
    /// The rule in force, if any.
    pub rule: Option<AutostopRule>,
    /// The time left, while the machine is idle.
    #[serde(with = "optional_seconds", rename = "stops_in_seconds")]
    pub stops_in: Option<Duration>,
    /// What keeps it awake, while something does.
    pub kept_awake_by: Option<String>,
    /// Whether the stop has begun. Submits are refused meanwhile.
    pub stopping: bool,
    /// Why the last stop failed, if it did.
    pub last_error: Option<String>,
    /// The hooks in force.
    pub hooks: Vec<Hook>,
}

/// What is going on that might keep the machine awake.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Activity {
    pub jobs: usize,
    /// Jobs that the supervisor does not know of.
    pub other_jobs: usize,
    pub services: usize,
    pub ssh_sessions: usize,
}

impl Activity {
    pub fn has_jobs(self) -> bool {
        self.jobs + self.other_jobs + self.services > 0
    }

    pub fn keeping_awake(self, wait_for: WaitFor) -> Option<String> {
        let work = [(self.services, "service"), (self.jobs + self.other_jobs, "unfinished job")];
        let work = work.into_iter().filter(|_| wait_for != WaitFor::Nothing);
        let all = work.chain((wait_for == WaitFor::JobsAndSsh).then_some((self.ssh_sessions, "SSH session")));
        let present = all.filter(|(count, _)| *count > 0).map(|(count, noun)| counted(count, noun));
        present.reduce(|first, second| format!("{first} and {second}"))
    }
}

/// The idle clock. It runs on uptime, so it means nothing in another boot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Countdown {
    idle_since: Option<Duration>,
    slept: Duration,
}

impl Countdown {
    /// A timer this late means that the machine was frozen, as a paused virtual machine is.
    const FROZEN: Duration = Duration::from_secs(30);

    /// Takes in what is going on, and returns the time left if the machine is idle.
    /// `expected` is the uptime by which this call was due.
    pub fn observe(
        &mut self,
        rule: &AutostopRule,
        activity: Activity,
        expected: Option<Duration>,
        now: Now,
    ) -> Option<Duration> {
        let suspended = now.slept > self.slept + Duration::from_secs(1);
        let frozen = expected.is_some_and(|expected| now.uptime > expected + Self::FROZEN);
        if suspended || frozen {
            *self = Self { idle_since: None, slept: now.slept };
        }
        if activity.keeping_awake(rule.wait_for).is_some() {
            self.idle_since = None;
            return None;
        }
        Some((*self.idle_since.get_or_insert(now.uptime) + rule.idle).saturating_sub(now.uptime))
    }
}

/// The wait before trying a failed stop again.
pub fn stop_retry_delay(failures: u32) -> Duration {
    Duration::from_secs((1u64 << failures.min(9)).min(300))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::Timestamp;

    const IDLE: Activity = Activity { jobs: 0, other_jobs: 0, services: 0, ssh_sessions: 0 };

    fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn at(uptime: u64) -> Now {
        Now { uptime: secs(uptime), ..Now::default() }
    }

    #[test]
    fn activity_restarts_the_countdown() {
        let rule = AutostopRule::after(secs(60));
        let mut countdown = Countdown::default();
        assert_eq!(countdown.observe(&rule, IDLE, None, at(0)), Some(secs(60)));
        assert_eq!(countdown.observe(&rule, Activity { ssh_sessions: 1, ..IDLE }, None, at(50)), None);
        assert_eq!(countdown.observe(&rule, IDLE, None, at(70)), Some(secs(60)));
        assert_eq!(countdown.observe(&rule, IDLE, None, at(130)), Some(Duration::ZERO));
    }

    #[test]
    fn each_rule_waits_for_its_own_things() {
        let awake =
            |activity: Activity| WaitFor::ALL.iter().map(|&w| activity.keeping_awake(w).is_some()).collect::<Vec<_>>();
        assert_eq!(awake(Activity { jobs: 1, ..IDLE }), [true, true, false]);
        assert_eq!(awake(Activity { ssh_sessions: 1, ..IDLE }), [true, false, false]);
    }

    #[test]
    fn the_wall_clock_moves_nothing() {
        let rule = AutostopRule::after(secs(60));
        let mut countdown = Countdown::default();
        for (uptime, wall) in [(0, 7200), (10, 3610), (20, 90_020)] {
            let now = Now { wall: Timestamp::default().plus(secs(wall)), ..at(uptime) };
            assert_eq!(countdown.observe(&rule, IDLE, None, now), Some(secs(60 - uptime)));
        }
    }

    #[test]
    fn a_resume_starts_afresh() {
        let rule = AutostopRule::after(secs(60));
        let mut countdown = Countdown::default();
        countdown.observe(&rule, IDLE, None, at(0));
        let resumed = Now { slept: secs(6000), ..at(59) };
        assert_eq!(countdown.observe(&rule, IDLE, Some(secs(60)), resumed), Some(secs(60)));
        let thawed = Now { uptime: secs(6000), ..resumed };
        assert_eq!(countdown.observe(&rule, IDLE, Some(secs(119)), thawed), Some(secs(60)));
    }
}
