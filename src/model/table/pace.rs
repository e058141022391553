//! How fast attempts may start, whatever room the ledger has.

use std::collections::HashSet;
use std::time::Duration;

use super::Table;
use crate::model::ids::JobRef;

/// Jobs that reserve nothing all fit at once, and must not all ask for a worker at once.
const WAITING_FOR_WORKERS: usize = 64;
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Pace {
    without_worker: HashSet<JobRef>,
    /// Set while the machine is short of processes, descriptors or memory.
    shortage: Option<Shortage>,
    lacks_disk: bool,
}

#[derive(Debug, Clone, Copy)]
struct Shortage {
    most_running: usize,
    ends_at: Duration,
}

impl Table {
    /// Whether nothing starts because the disk has no room for its log.
    pub fn lacks_disk(&self) -> bool {
        self.pace.lacks_disk
    }

    pub fn set_lacks_disk(&mut self, lacks_disk: bool) {
        self.pace.lacks_disk = lacks_disk;
        self.recall_leases(|_, _| lacks_disk);
    }
}

impl Pace {
    pub fn allows_another(&self, running: usize) -> bool {
        !self.lacks_disk
            && self.without_worker.len() < WAITING_FOR_WORKERS
            && self.shortage.is_none_or(|shortage| running < shortage.most_running)
    }

    pub fn wait_for_worker(&mut self, job: JobRef) {
        self.without_worker.insert(job);
    }

    pub fn stop_waiting(&mut self, job: JobRef) {
        self.without_worker.remove(&job);
    }

    /// How long an attempt waits that could not start. All come back together, so that they keep their order.
    pub fn shortage_left(&self, now: Duration) -> Duration {
        self.shortage.map_or(SHORTAGE_PAUSE, |shortage| shortage.ends_at.saturating_sub(now))
    }

    /// The machine could not start one more beside these. Trying at once would take what they need to go on.
    /// The place of the first to end stays free, or later jobs could take every one. Returns when to try again.
    pub fn begin_shortage(&mut self, running: usize, now: Duration) -> Duration {
        let ends_at = self.shortage.map_or(now + SHORTAGE_PAUSE, |shortage| shortage.ends_at);
        self.shortage = Some(Shortage { most_running: running.saturating_sub(1).max(1), ends_at });
        ends_at
    }

    pub fn end_shortage(&mut self) {
        self.shortage = None;
    }
}
