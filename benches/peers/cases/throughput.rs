//! How fast `true` jobs get through.

use std::fs::File;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use headlet::{JobState, Settings, block_on};

use crate::commands::{Run, TRUE, find, is_installed};
use crate::options::Options;
use crate::queues::{Headlet, HyperQueue, Peer, embedded, many};
use crate::sandbox::Sandbox;
use crate::table::{Table, milliseconds};
use crate::{Result, SLOTS, ensure_count};

pub fn library(options: &Options) -> Result {
    let jobs = options.size(2000);
    let mut table = Table::new(format!("{jobs} jobs through the library, ms"));
    for _ in 0..options.runs {
        table.record("xargs", xargs(jobs)?);
        let sandbox = Sandbox::new()?;
        embedded(&sandbox, Settings::default(), |agent| {
            let (spec, mut submitted) = (sandbox.job(TRUE), Vec::new());
            table.time("headlet", || {
                submitted = block_on(many(jobs, 64, |_| agent.submit(spec.clone())))?;
                Ok(block_on(agent.wait_idle())?)
            })?;
            let ended = block_on(many(jobs, 64, |index| agent.job(submitted[index].id)))?;
            ensure_count("successes", ended.iter().filter(|job| job.state == JobState::Succeeded).count(), jobs)
        })?;
    }
    table.print();
    Ok(())
}

pub fn array(options: &Options) -> Result {
    let jobs = options.size(5000);
    let mut table = Table::new(format!("An array of {jobs}, ms"));
    for _ in 0..options.runs {
        table.record("xargs", xargs(jobs)?);
        table.record("headlet", headlet_array(&Headlet::start(SLOTS)?, jobs)?);
        table.record("headlet, with 5 ms syncs", headlet_array(&on_a_slow_disk()?, jobs)?);
        if is_installed("hq") {
            let queue = HyperQueue::start()?;
            table.time("HyperQueue", || queue.run(&["--array", &format!("1-{jobs}")]))?;
        }
    }
    table.print();
    Ok(())
}

/// Unlike strace, which `slow_sync` counts with, this adds nothing to the cost of starting a job.
fn on_a_slow_disk() -> Result<Headlet> {
    let sandbox = Sandbox::new()?;
    let library = sandbox.file("slow_disk.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/cases/slow_disk.c");
    Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).succeed()?;
    Headlet::start_in(Rc::new(sandbox), SLOTS, &["env", &format!("LD_PRELOAD={}", library.display())])
}

/// How full many slots are kept by jobs that take no CPU.
pub fn slots(options: &Options) -> Result {
    const MANY: usize = 64;
    const SLEEP: &[&str] = &["sleep", "0.1"];
    let jobs = MANY * options.size(30);
    let mut table = Table::new(format!("{jobs} sleeps of 100 ms at {MANY} slots, % of the slots' time asleep"));
    let fullness = |milliseconds: f64| 100.0 * (100 * jobs / MANY) as f64 / milliseconds;
    for _ in 0..options.runs {
        table.record("xargs", fullness(xargs_of(SLEEP, jobs, MANY)?));
        table.record("headlet", fullness(array_of(SLEEP, &Headlet::start(MANY)?, jobs)?));
    }
    table.print();
    Ok(())
}

pub fn headlet_array(headlet: &Headlet, jobs: usize) -> Result<f64> {
    array_of(TRUE, headlet, jobs)
}

fn array_of(argv: &[&str], headlet: &Headlet, jobs: usize) -> Result<f64> {
    let mut id = String::new();
    let taken = milliseconds(|| {
        id = headlet.command(&["submit", "--array", &format!("1-{jobs}"), "--"]).args(argv).text()?;
        headlet.command(&["wait", id.trim()]).succeed()
    })?;
    let elements = headlet.command(&["queue", "--all", "--json", id.trim()]).text()?;
    let elements: Vec<serde_json::Value> = serde_json::from_str(&elements)?;
    ensure_count("successes", elements.iter().filter(|element| element["state"] == "succeeded").count(), jobs)?;
    Ok(taken)
}

pub fn submit(options: &Options) -> Result {
    let jobs = options.size(1000);
    let mut table = Table::new(format!("{jobs} submit calls, then wait, ms"));
    for run in 0..options.runs {
        for peer in Peer::in_run(run) {
            let (count, row) = match (peer.is_slow(), options.size(30)) {
                (true, few) => (few, format!("{}, scaled up from {few} jobs", peer.name())),
                _ => (jobs, peer.name().into()),
            };
            let queue = peer.start(SLOTS)?;
            let taken = milliseconds(|| queue.work_through(TRUE, count))?;
            ensure_count("successes", queue.count_succeeded()?, count)?;
            table.record(&row, taken * jobs as f64 / count as f64);
        }
        table.record("xargs", xargs(jobs)?);
    }
    table.print();
    Ok(())
}

pub fn round_trip(options: &Options) -> Result {
    let mut table = Table::new("Submit one job and wait for it, ms");
    for run in 0..options.runs {
        for peer in Peer::in_run(run) {
            let calls = if peer.is_slow() { 1 } else { options.size(100) };
            let queue = peer.start(SLOTS)?;
            (0..calls).try_for_each(|_| table.time(peer.name(), || queue.run(TRUE)))?;
            ensure_count("successes", queue.count_succeeded()?, calls)?;
        }
        if is_installed("hq") {
            let queue = HyperQueue::start()?;
            for (row, pause) in [("HyperQueue, rested", HyperQueue::REST), ("HyperQueue, back to back", Duration::ZERO)]
            {
                for _ in 0..options.size(10) {
                    std::thread::sleep(pause);
                    table.time(row, || queue.run(&[]))?;
                }
            }
        }
        table.record("xargs", xargs(1)?);
    }
    table.print();
    Ok(())
}

fn xargs(jobs: usize) -> Result<f64> {
    xargs_of(TRUE, jobs, SLOTS)
}

/// The program gets a further argument, which is 0.
fn xargs_of(argv: &[&str], jobs: usize, slots: usize) -> Result<f64> {
    let sandbox = Sandbox::new()?;
    std::fs::write(sandbox.file("input"), "0\n".repeat(jobs))?;
    let mut command = sandbox.command(find("xargs")?);
    command.args(["-n1", &format!("-P{slots}")]).args(argv).stdin(File::open(sandbox.file("input"))?);
    milliseconds(|| command.succeed())
}
