//! Whether open followers, one of them stalled, slow other calls down.

use std::io::Write;

use headlet::{JobId, LogQuery};

use super::logs::{start_silent_job, write_megabytes};
use crate::commands::{Run, SLEEP, settle};
use crate::options::Options;
use crate::queues::{Headlet, Queue};
use crate::table::Table;
use crate::{Result, SLOTS};

pub fn measure(options: &Options) -> Result {
    let [mut status, mut cancel, mut memory] = ["`status`, ms", "`cancel`, ms", "Memory, KiB of PSS"].map(Table::new);
    for _ in 0..options.runs {
        for followers in [0, options.size(100), options.size(1000)] {
            let (headlet, row) = (Headlet::start(SLOTS)?, format!("{followers} followers"));
            let (id, mut log) = start_silent_job(&headlet)?;
            write_megabytes(&mut log, options.size(200))?;
            log.write_all(b"the last line\n")?;
            let mut open = Vec::new();
            for index in 0..followers {
                // The first asks for the whole log, and stalls. The others are up to date.
                let mut query = LogQuery::following();
                query.tail = (index > 0).then_some(1);
                let (client, job) = (headlet.connect()?, id.parse::<JobId>()?);
                open.push(headlet.runtime.block_on(async {
                    let mut follower = client.log(job, query);
                    follower.next().await.ok_or("the log ended early")??;
                    Result::Ok((client, follower))
                })?);
            }
            settle();
            for _ in 0..options.size(10) {
                let other = headlet.submit_for_id(SLEEP)?;
                headlet.sandbox().sleepers(2)?;
                status.time(&row, || headlet.command(&["status", &other]).succeed())?;
                cancel.time(&row, || headlet.cancel(&other).succeed())?;
            }
            memory.record(&row, headlet.sandbox().overhead_kib()?);
        }
    }
    [status, cancel, memory].iter().for_each(Table::print);
    Ok(())
}
