//! Ending every running job without an agent, as before the machine goes down.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::identity::Process;
use super::record::Record;
use crate::model::ids::WorkerId;
use crate::store::home::Home;

/// How often to read the record of a worker that stays, since nothing announces a change in it.
const RECHECK: Duration = Duration::from_secs(1);

/// Sends TERM to this boot's workers, and blocks until each has ended its job and recorded how.
///
/// The caller holds the agent's lock, so that no worker is given another job.
pub fn stop_workers(home: &Home, boot: &str) -> io::Result<()> {
    let mut workers = Vec::new();
    for entry in std::fs::read_dir(home.workers())? {
        // Sockets are in this folder too, and an idle worker may be removing its files.
        let Ok(Record { worker, .. }) = Record::read(&entry?.path()) else { continue };
        if worker.boot == boot {
            workers.push(worker);
        }
    }
    // All are told before any is awaited, so that the grace periods run side by side.
    // One is held at a time, since there may be more of them than descriptors.
    for process in workers.iter().filter_map(|worker| Process::open(worker.process)) {
        process.signal(Signal::SIGTERM);
    }
    for worker in &workers {
        let Some(process) = Process::open(worker.process) else { continue };
        while process.is_alive() && !stays_for_guests(home, worker) {
            process.wait(Some(Instant::now() + RECHECK));
        }
    }
    Ok(())
}

/// Such a worker's job is over, and what is left is not headlet's to end.
fn stays_for_guests(home: &Home, worker: &WorkerId) -> bool {
    let record = Record::read(&home.worker_record(worker.name));
    record.is_ok_and(|record| record.outcome.is_some_and(|outcome| outcome.has_guests))
}
