//! How fast attempts may start, whatever room the ledger has.

use std::collections::HashSet;

use crate::model::ids::JobRef;

/// Jobs that reserve nothing all fit at once, and must not all ask for a worker at once.
const WAITING_FOR_WORKERS: usize = 64;

#[derive(Debug, Default)]
pub struct Pace {
    without_worker: HashSet<JobRef>,
    /// Set while the machine is short of processes, descriptors or memory.
    most_running: Option<usize>,
}

impl Pace {
    pub fn allows_another(&self, running: usize) -> bool {
        self.without_worker.len() < WAITING_FOR_WORKERS && self.most_running.is_none_or(|most| running < most)
    }

    pub fn wait_for_worker(&mut self, job: JobRef) {
        self.without_worker.insert(job);
    }

    pub fn stop_waiting(&mut self, job: JobRef) {
        self.without_worker.remove(&job);
    }

    /// The machine could not start one more beside these. Trying at once would take what they need to go on.
    pub fn begin_shortage(&mut self, running: usize) {
        self.most_running = Some(running.max(1));
    }

    pub fn end_shortage(&mut self) {
        self.most_running = None;
    }
}
