//! Reading logs. The job only sleeps, and the benchmark writes to the job's output itself.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use crate::commands::{Run, SLEEP, find};
use crate::options::Options;
use crate::processes::{await_readable, stdout_of};
use crate::queues::{Headlet, Peer, Queue};
use crate::sandbox::Sandbox;
use crate::table::{Table, median, milliseconds};
use crate::{Result, SLOTS, ensure};

const LINE: &[u8] = b"epoch 12, step 3456, loss 0.789, 1234 samples/sec\n";
const MEGABYTE: usize = 1_000_000;

pub fn follow(options: &Options) -> Result {
    let megabytes = options.size(200);
    compare_followers(options, format!("Write and follow {megabytes} MB, ms"), |log, shown| {
        milliseconds(|| {
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| write_megabytes(log, megabytes));
                read_bytes(shown, megabytes * MEGABYTE)?;
                writer.join().map_err(|_| "the writer panicked")?
            })
        })
    })
}

pub fn latency(options: &Options) -> Result {
    compare_followers(options, "A write until it is shown, ms".into(), |log, shown| {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < options.size(50) && start.elapsed() < Duration::from_millis(500) {
            // Longer than any follower would gather writes for. One that polls shows nearly its whole period.
            std::thread::sleep(Duration::from_millis(10));
            samples.push(milliseconds(|| pass_line(log, shown))?);
        }
        Ok(median(&samples))
    })
}

pub fn tail(options: &Options) -> Result {
    let headlet = Headlet::start(SLOTS)?;
    let (id, _) = start_silent_job(&headlet)?;
    // The job's own output is a pipe, which cannot be made sparse.
    let mut log = File::options().append(true).open(headlet.state().join(format!("logs/0/{id}.log")))?;
    let mut table = Table::new("`logs --tail 10`, ms");
    for megabytes in [0, options.size(1000), options.size(10_000)] {
        log.set_len((megabytes * MEGABYTE) as u64)?;
        log.write_all(&LINE.repeat(20))?;
        for _ in 0..options.calls() {
            table.time(&format!("20 lines after {megabytes} sparse MB"), || {
                let shown = headlet.command(&["logs", &id, "--tail", "10"]).text()?;
                ensure(shown.as_bytes() == LINE.repeat(10), "the tail is not the last ten lines")
            })?;
        }
    }
    table.print();
    Ok(())
}

/// Starts the queue's only job, and returns its id and its output.
pub fn start_silent_job(queue: &dyn Queue) -> Result<(String, File)> {
    let id = queue.submit_for_id(SLEEP)?;
    Ok((id, stdout_of(&queue.sandbox().sleepers(1)?[0])?))
}

pub fn write_megabytes(log: &mut File, megabytes: usize) -> Result {
    let lines = LINE.repeat(MEGABYTE / LINE.len());
    Ok((0..megabytes).try_for_each(|_| log.write_all(&lines))?)
}

fn compare_followers(
    options: &Options,
    title: String,
    measure: impl Fn(&mut File, &mut ChildStdout) -> Result<f64>,
) -> Result {
    let sample = |mut log: File, mut follow: Command| {
        let mut follower = follow.stdout(Stdio::piped()).background()?;
        let mut shown = follower.0.stdout.take().ok_or("the follower has no output")?;
        pass_line(&mut log, &mut shown)?;
        measure(&mut log, &mut shown)
    };
    let mut table = Table::new(title);
    for run in 0..options.runs {
        let sandbox = Sandbox::new()?;
        let mut tail = sandbox.command(find("tail")?);
        tail.args(["-f", "log"]);
        table.record("tail -f", sample(File::create(sandbox.file("log"))?, tail)?);
        drop(sandbox);
        // gflow cannot follow a log.
        for peer in Peer::in_run(run).filter(|peer| *peer != Peer::Gflow) {
            let queue = peer.start(SLOTS)?;
            let (id, log) = start_silent_job(&*queue)?;
            table.record(peer.name(), sample(log, queue.follow(&id))?);
        }
    }
    table.print();
    Ok(())
}

fn pass_line(log: &mut File, shown: &mut ChildStdout) -> Result {
    log.write_all(LINE)?;
    await_readable(&*shown)?;
    let mut line = [0; LINE.len()];
    shown.read_exact(&mut line)?;
    ensure(line == LINE, "the follower showed something else than was written")
}

fn read_bytes(shown: &mut ChildStdout, mut left: usize) -> Result {
    let mut buffer = vec![0; 1 << 20];
    while left > 0 {
        await_readable(&*shown)?;
        let read = shown.read(&mut buffer)?;
        ensure(read > 0, "the follower ended early")?;
        left = left.checked_sub(read).ok_or("the follower showed more than was written")?;
    }
    Ok(())
}
