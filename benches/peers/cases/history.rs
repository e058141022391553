//! How everyday calls grow with the jobs on record. The queue is paused throughout.

use std::rc::Rc;

use headlet::{JobId, Settings, block_on};

use crate::commands::{Run, TRUE};
use crate::options::Options;
use crate::queues::{Headlet, Queue, embedded, many};
use crate::sandbox::Sandbox;
use crate::table::Table;
use crate::{Result, SLOTS, ensure_count};

const CANCELLED_AT_ONCE: usize = 20_000;
const SEARCHES: [&str; 5] =
    ["queue --state failed", "queue --name train", "queue --last 20", "queue --user nobody --all", "usage"];

pub fn measure(options: &Options) -> Result {
    let mut histories = Vec::new();
    for (queued, finished) in [(0, 1), (10_000, 100_000), (100_000, 1_000_000)] {
        let (queued, finished, sandbox) = (options.size(queued), options.size(finished), Rc::new(Sandbox::new()?));
        let finished_job = fill(&sandbox, queued, finished)?.to_string();
        let row = if queued == 0 { "empty".into() } else { format!("{queued} queued, {finished} finished") };
        histories.push((row, sandbox, queued, finished_job));
    }
    let [mut start_up, mut memory, mut queue, mut status, mut submit] =
        ["Start-up, ms", "Memory, KiB of PSS", "`queue`, ms", "`status`, ms", "`submit`, ms"].map(Table::new);
    let mut searches = Table::new("Searches, ms");
    for _ in 0..options.runs {
        for (row, sandbox, queued, finished_job) in &histories {
            let start = std::time::Instant::now();
            let headlet = Headlet::start_in(sandbox.clone(), SLOTS, &[])?;
            start_up.record(row, start.elapsed().as_secs_f64() * 1000.0);
            let load = headlet.runtime.block_on(headlet.connect()?.info())?.load;
            ensure_count("queued jobs", load.unfinished as usize, *queued)?;
            for _ in 0..options.size(10) {
                queue.time(row, || headlet.command(&["queue"]).succeed())?;
                status.time(row, || headlet.command(&["status", finished_job]).succeed())?;
                let mut id = String::new();
                submit.time(row, || headlet.submit_for_id(TRUE).map(|submitted| id = submitted))?;
                headlet.cancel(&id).succeed()?;
            }
            memory.record(row, sandbox.overhead_kib()?);
            for search in SEARCHES {
                let words: Vec<_> = search.split(' ').collect();
                searches.time(&format!("`{search}`, {row}"), || headlet.command(&words).succeed())?;
            }
            headlet.stop()?;
        }
    }
    [submit, status, queue, start_up, memory, searches].iter().for_each(Table::print);
    Ok(())
}

/// Returns one of the finished jobs.
fn fill(sandbox: &Sandbox, queued: usize, finished: usize) -> Result<JobId> {
    embedded(sandbox, Settings::default(), |agent| {
        let spec = sandbox.job(TRUE);
        let submit = |jobs| block_on(many(jobs, 512, |_| agent.submit(spec.clone())));
        block_on(agent.set_paused(true))?;
        let mut finished_job = JobId::default();
        for done in (0..finished).step_by(CANCELLED_AT_ONCE) {
            finished_job = submit(CANCELLED_AT_ONCE.min(finished - done))?[0].id;
            block_on(agent.cancel_all(None))?;
        }
        submit(queued)?;
        Ok(finished_job)
    })
}
