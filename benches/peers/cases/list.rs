//! Listing finished jobs.

use crate::commands::{Run, TRUE};
use crate::options::Options;
use crate::queues::{Headlet, Peer, Queue};
use crate::table::Table;
use crate::{Result, SLOTS, ensure, ensure_count};

pub fn measure(options: &Options) -> Result {
    let jobs = options.size(10_000);
    let mut filled = Vec::new();
    for peer in Peer::in_run(0) {
        match peer {
            Peer::Pueue | Peer::Gflow => {
                println!("\nSkipped: {}, which would take too long to run {jobs} jobs.", peer.name())
            }
            Peer::Spooler => {
                let spooler = peer.start(SLOTS)?;
                spooler.work_through(TRUE, jobs)?;
                filled.push((peer, spooler));
            }
            Peer::Headlet => {
                let headlet = Headlet::start(SLOTS)?;
                headlet.submit_many(&headlet.sandbox().job(TRUE), jobs)?;
                headlet.wait_all()?;
                filled.push((peer, Box::new(headlet)));
            }
        }
    }
    filled.iter().try_for_each(|(_, queue)| ensure_count("successes", queue.count_succeeded()?, jobs))?;
    let mut table = Table::new(format!("List {jobs} finished jobs, ms"));
    for _ in 0..options.runs {
        for (peer, queue) in &filled {
            table.time(peer.name(), || ensure(queue.list().text()?.lines().count() > jobs, "jobs were left out"))?;
        }
    }
    table.print();
    Ok(())
}
