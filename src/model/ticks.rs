//! When periodic events are due.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::time::{Timestamp, seconds};

/// How a periodic event last went.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EventStatus {
    /// Its name.
    pub name: String,
    /// The time between its runs.
    #[serde(with = "seconds", rename = "interval_seconds")]
    pub interval: Duration,
    /// Whether it is running now.
    pub running: bool,
    /// How many runs have ended.
    pub runs: u64,
    /// When the last one ended.
    pub last_run_at: Option<Timestamp>,
    /// Why the last one failed, if it did.
    pub last_error: Option<String>,
}

/// When an event that was due at `due` and ended at `now` is next due. It keeps to its beat, and
/// the beats that it missed are dropped.
pub fn next_due(due: Duration, interval: Duration, now: Duration) -> Duration {
    let into_beat = now.saturating_sub(due).as_nanos() % interval.as_nanos().max(1);
    now.max(due) + interval - Duration::from_nanos(into_beat as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missed_ticks_are_not_made_up() {
        let next = |now| next_due(Duration::from_secs(60), Duration::from_secs(60), Duration::from_secs(now)).as_secs();
        assert_eq!([next(60), next(61), next(6061)], [120, 120, 6120]);
    }
}
