//! Whether commits are shared when the disk is slow. strace counts the syncs, and delays them.

use std::rc::Rc;

use super::throughput::headlet_array;
use crate::commands::{TRUE, find};
use crate::options::Options;
use crate::queues::{Headlet, Queue};
use crate::sandbox::Sandbox;
use crate::table::{Table, milliseconds};
use crate::{Result, SLOTS, ensure_count};

type Work = fn(&Headlet, usize) -> Result<f64>;

pub fn measure(options: &Options) -> Result {
    let Ok(strace) = find("strace") else {
        println!("\nSkipped: `strace` is not on the PATH.");
        return Ok(());
    };
    let strace = strace.to_string_lossy();
    let traced = [&strace, "-f", "--seccomp-bpf", "-o", "syncs", "-e", "signal=none", "-e", "trace=fsync,fdatasync"];
    let slowed = [&traced[..], &["-e", "inject=fsync,fdatasync:delay_exit=5000"]].concat();
    let jobs = options.size(500);
    for (title, work) in [("from 64 submitters", submit_concurrently as Work), ("as an array", headlet_array)] {
        let mut time = Table::new(format!("{jobs} jobs {title}, under strace, ms"));
        let mut sharing = Table::new(format!("Jobs for each sync, {title}"));
        for _ in 0..options.runs {
            for (row, wrapper) in [("plain sync", &traced[..]), ("sync + 5 ms", &slowed)] {
                let headlet = Headlet::start_in(Rc::new(Sandbox::new()?), SLOTS, wrapper)?;
                let before = count_syncs(&headlet)?;
                time.record(row, work(&headlet, jobs)?);
                sharing.record(row, jobs as f64 / (count_syncs(&headlet)? - before) as f64);
            }
        }
        time.print();
        sharing.print();
    }
    Ok(())
}

fn submit_concurrently(headlet: &Headlet, jobs: usize) -> Result<f64> {
    let taken = milliseconds(|| {
        headlet.submit_many(&headlet.sandbox().job(TRUE), jobs)?;
        headlet.wait_all()
    })?;
    ensure_count("successes", headlet.count_succeeded()?, jobs)?;
    Ok(taken)
}

fn count_syncs(headlet: &Headlet) -> Result<usize> {
    Ok(std::fs::read_to_string(headlet.sandbox().file("syncs"))?.matches("sync(").count())
}
