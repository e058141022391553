//! Telling the kernel's out-of-memory killer from any other sender of KILL, by its count of kills.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct OomCounter(Option<(Instant, u64)>);

impl OomCounter {
    /// Reading the count would be a tenth of a short job's cost, so a recent reading serves.
    pub fn note(&mut self) {
        if self.0.is_none_or(|(read_at, _)| read_at.elapsed() > Duration::from_secs(1)) {
            self.has_risen();
        }
    }

    pub(super) fn has_risen(&mut self) -> bool {
        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let kills = vmstat.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0);
        self.0.replace((Instant::now(), kills)).is_some_and(|(_, before)| kills > before)
    }
}
