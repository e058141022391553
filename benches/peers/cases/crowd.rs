//! Many jobs running at once, for an agent that starts under the usual soft limit on open files.

use std::rc::Rc;

use crate::commands::{Run, SLEEP, settle};
use crate::options::Options;
use crate::processes::is_sleeper;
use crate::queues::{Headlet, Queue};
use crate::sandbox::Sandbox;
use crate::table::Table;
use crate::{Result, SLOTS, ensure_count};

const OPEN_FILES: u64 = 1024;

pub fn measure(options: &Options) -> Result {
    let limited = format!("ulimit -Sn {OPEN_FILES} && exec \"$@\"");
    let [mut cancel_one, mut cancel_all] = ["Cancel one job, ms", "`cancel --all`, ms"].map(Table::new);
    for _ in 0..options.runs {
        for crowd in [1, options.size(200), options.size(2000)] {
            let headlet = Headlet::start_in(Rc::new(Sandbox::new()?), SLOTS, &["/bin/sh", "-c", &limited, "sh"])?;
            let (sandbox, row, extra) = (headlet.sandbox(), format!("{crowd} running"), options.size(5));
            let jobs = headlet.submit_many(&sandbox.job(SLEEP).cpus(0), crowd + extra)?;
            sandbox.sleepers(jobs.len())?;
            settle();
            for job in &jobs[..extra] {
                cancel_one.time(&row, || headlet.cancel(&job.id.to_string()).succeed())?;
            }
            cancel_all.time(&row, || headlet.command(&["cancel", "--all"]).succeed())?;
            ensure_count("survivors", sandbox.processes()?.into_iter().filter(is_sleeper).count(), 0)?;
        }
    }
    cancel_one.print();
    cancel_all.print();
    Ok(())
}
