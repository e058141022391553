//! What a queue costs while it only waits.

use std::time::Duration;

use crate::commands::{Run, SLEEP, TRUE, settle};
use crate::options::Options;
use crate::processes::context_switches;
use crate::queues::{Peer, Queue};
use crate::table::Table;
use crate::{Result, SLOTS, ensure_count};

/// The queues idle side by side, once.
pub fn idle(options: &Options) -> Result {
    let mut queues = Vec::new();
    for peer in Peer::in_run(0) {
        let (queue, jobs) = (peer.start(SLOTS)?, options.size(if peer.is_slow() { 4 } else { 100 }));
        queue.work_through(TRUE, jobs)?;
        ensure_count("successes", queue.count_succeeded()?, jobs)?;
        queues.push((peer, queue));
    }
    std::thread::sleep(Duration::from_secs(1));
    let period = Duration::from_millis(options.size(10_000) as u64);
    let mut memory = Table::new("Idle memory after some jobs, KiB of PSS");
    let mut wake_ups = Table::new(format!("Context switches in {period:?}"));
    let mut before = Vec::new();
    for (peer, queue) in &queues {
        memory.record(peer.name(), queue.sandbox().overhead_kib()?);
        before.push(switches(&**queue)?);
    }
    std::thread::sleep(period);
    for ((peer, queue), before) in queues.iter().zip(before) {
        match switches(&**queue)?.checked_sub(before) {
            Some(added) => wake_ups.record(peer.name(), added as f64),
            None => println!("\nNot counted: a thread of {} ended, taking its switches with it.", peer.name()),
        }
    }
    memory.print();
    wake_ups.print();
    Ok(())
}

fn switches(queue: &dyn Queue) -> Result<u64> {
    queue.sandbox().processes()?.iter().map(context_switches).sum()
}

pub fn per_job(options: &Options) -> Result {
    let jobs = options.size(100);
    let mut table = Table::new(format!("Memory for each of {jobs} more running jobs, KiB of PSS"));
    for run in 0..options.runs {
        for peer in Peer::in_run(run) {
            // gflow starts one job a second.
            let (jobs, row) = match (peer, options.size(20)) {
                (Peer::Gflow, few) => (few, format!("gflow, from {few} jobs")),
                _ => (jobs, peer.name().into()),
            };
            let queue = peer.start(SLOTS + jobs)?;
            let memory_after_adding = |added: usize, total: usize| {
                (0..added).try_for_each(|_| queue.submit(SLEEP).succeed())?;
                queue.sandbox().sleepers(total)?;
                settle();
                queue.sandbox().overhead_kib()
            };
            // The first jobs use up warm workers, and page in the code that all later ones share.
            let before = memory_after_adding(SLOTS, SLOTS)?;
            table.record(&row, (memory_after_adding(jobs, SLOTS + jobs)? - before) / jobs as f64);
        }
    }
    table.print();
    Ok(())
}
