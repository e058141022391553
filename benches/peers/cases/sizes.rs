//! What one large request costs the agent, at a usual size and at ten times it, and how long other calls wait meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};

use headlet::{Client, JobId, JobRef, LogQuery};
use procfs::process::Process;

use crate::commands::{Run, TRUE};
use crate::options::Options;
use crate::processes::cpu_seconds;
use crate::queues::{Headlet, Queue};
use crate::table::{Table, milliseconds};
use crate::{Result, SLOTS, ensure_count};

/// How many of a sweep's elements are touched one at a time, whatever its size.
const TOUCHED: usize = 50;

/// Prepares what is not to be measured, and returns what is.
type Prepare = fn(&Headlet, usize) -> Result<Work<'_>>;
type Work<'a> = Box<dyn FnOnce() -> Result + 'a>;

const WORKS: [(&str, usize, Prepare); 6] = [
    ("dependencies", 1_000, dependencies),
    ("variables", 2_000, variables),
    ("mounts", 50, mounts),
    ("elements", 100_000, elements),
    ("stalled readers", 100, stalled_readers),
    ("jobs pruned", 10_000, history),
];
const SWEEP_WORKS: [(&str, usize, Prepare); 4] = [
    ("sweep rows waiting, one at a time", 10_000, one_of_a_waiting_sweep),
    ("sweep rows finished, one at a time", 10_000, one_of_a_finished_sweep),
    ("sweep rows cancelled", 10_000, cancelled_sweep),
    ("sweep rows run", 2_000, running_sweep),
];

pub fn measure(options: &Options) -> Result {
    measure_each(options, &WORKS)
}

pub fn sweeps(options: &Options) -> Result {
    measure_each(options, &SWEEP_WORKS)
}

fn measure_each(options: &Options, works: &[(&str, usize, Prepare)]) -> Result {
    for &(name, usual, prepare) in works {
        let [mut cpu, mut memory, mut written, mut held] =
            ["The agent's CPU, ms", "Its peak memory, KiB", "It wrote, KiB", "The slowest `info`, ms"].map(Table::new);
        for size in [usual, 10 * usual].map(|size| options.size(size)).repeat(options.runs) {
            let (headlet, row) = (Headlet::start(SLOTS)?, format!("{size} {name}"));
            let work = prepare(&headlet, size)?;
            let agent = Process::new(headlet.pid() as i32)?;
            let (cpu_before, written_before) = (cpu_seconds(&agent)?, agent.io()?.wchar);
            held.record(&row, slowest_info_during(&headlet, work)?);
            cpu.record(&row, (cpu_seconds(&agent)? - cpu_before) * 1000.0);
            written.record(&row, (agent.io()?.wchar - written_before) as f64 / 1024.0);
            memory.record(&row, agent.status()?.vmhwm.unwrap_or(0) as f64);
        }
        [cpu, memory, written, held].iter().for_each(Table::print);
    }
    Ok(())
}

/// `info` passes through the actors, so it waits whenever they are held.
fn slowest_info_during(headlet: &Headlet, work: Work<'_>) -> Result<f64> {
    let (state, is_done) = (headlet.state(), AtomicBool::new(false));
    let ask_until_done = || -> Result<f64> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(Client::connect_to(&state))?;
        let mut slowest: f64 = 0.0;
        while !is_done.load(Ordering::Relaxed) {
            slowest = slowest.max(milliseconds(|| Ok(runtime.block_on(client.info()).map(drop)?))?);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Ok(slowest)
    };
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| ask_until_done().map_err(|error| error.to_string()));
        let worked = work();
        is_done.store(true, Ordering::Relaxed);
        worked?;
        Ok(asking.join().map_err(|_| "the asking thread panicked")??)
    })
}

/// One job waits for all the others, which then run.
fn dependencies(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    headlet.command(&["pause"]).succeed()?;
    let mut spec = headlet.sandbox().job(TRUE);
    spec.after = headlet.submit_many(&spec, size)?.iter().map(|job| JobRef::from(job.id)).collect();
    Ok(Box::new(move || {
        let last = headlet.submit_many(&spec, 1)?[0].id;
        headlet.command(&["resume"]).succeed()?;
        headlet.command(&["wait", &last.to_string()]).succeed()
    }))
}

fn variables(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    run_task(headlet, "envs", (0..size).map(|index| format!("V{index}: x")))
}

fn mounts(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    std::fs::write(headlet.sandbox().file("source"), "text")?;
    run_task(headlet, "file_mounts", (0..size).map(|index| format!("~/mounted/{index}: source")))
}

fn run_task<'a>(headlet: &'a Headlet, key: &str, entries: impl Iterator<Item = String>) -> Result<Work<'a>> {
    let entries: String = entries.map(|entry| format!("  {entry}\n")).collect();
    std::fs::write(headlet.sandbox().file("task.yaml"), format!("run: 'true'\n{key}:\n{entries}"))?;
    Ok(Box::new(|| headlet.command(&["run", "task.yaml"]).succeed()))
}

/// An array is submitted, waited for by another job, and cancelled.
fn elements(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    Ok(Box::new(move || {
        headlet.command(&["submit", "--array", &format!("1-{size}"), "--", "sleep", "600"]).succeed()?;
        headlet.command(&["submit", "--after-any", "1", "--", "true"]).succeed()?;
        headlet.command(&["cancel", "1"]).succeed()?;
        headlet.command(&["wait", "2"]).succeed()
    }))
}

/// Job 1, in a queue that is paused.
fn submit_sweep(headlet: &Headlet, size: usize) -> Result {
    std::fs::write(headlet.sandbox().file("lines"), (0..size).map(|row| format!("input-{row}\n")).collect::<String>())?;
    headlet.command(&["pause"]).succeed()?;
    headlet.command(&["submit", "--each-line", "lines", "--", "/bin/echo", "{HEADLET_ITEM}"]).succeed()
}

fn touched(size: usize) -> impl Iterator<Item = String> {
    (0..TOUCHED).map(move |step| format!("1.{}", step * size / TOUCHED))
}

fn one_of_a_waiting_sweep(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    submit_sweep(headlet, size)?;
    Ok(Box::new(move || {
        for element in touched(size) {
            let commands: [&[&str]; 7] = [
                &["status", &element],
                &["submit", "--after", &element, "--", "true"],
                &["cancel", &element],
                &["logs", "--follow", &element],
                &["hold", "1"],
                &["edit", "1", "--timeout", "1h"],
                &["release", "1"],
            ];
            commands.iter().try_for_each(|command| headlet.command(command).succeed())?;
        }
        Ok(())
    }))
}

fn one_of_a_finished_sweep(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    submit_sweep(headlet, size)?;
    headlet.command(&["cancel", "1"]).succeed()?;
    headlet.command(&["resume"]).succeed()?;
    Ok(Box::new(move || {
        for element in touched(size) {
            headlet.command(&["status", &element]).succeed()?;
            let rerun = headlet.command(&["rerun", &element]).text()?;
            let again = element.replacen('1', rerun.trim(), 1);
            headlet.command(&["wait", &again]).succeed()?;
            headlet.command(&["logs", &again]).succeed()?;
        }
        Ok(())
    }))
}

/// It is submitted, cancelled as a range, and listed.
fn cancelled_sweep(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    Ok(Box::new(move || {
        submit_sweep(headlet, size)?;
        headlet.command(&["cancel", &format!("1.0-{size}")]).succeed()?;
        let listed = headlet.command(&["queue", "1", "--state", "cancelled"]).text()?;
        ensure_count("cancelled elements", listed.lines().count() - 1, size)
    }))
}

/// It is submitted, followed to its end, and waited for as a range.
fn running_sweep(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    Ok(Box::new(move || {
        submit_sweep(headlet, size)?;
        headlet.command(&["resume"]).succeed()?;
        ensure_count("lines", headlet.command(&["logs", "--follow", "1"]).text()?.lines().count(), size)?;
        headlet.command(&["wait", &format!("1.0-{size}")]).succeed()
    }))
}

/// Each asks for a log of 50 MB, and reads only its first piece.
fn stalled_readers(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    headlet.run(&["head", "-c", "50M", "/dev/zero"])?;
    Ok(Box::new(move || {
        let mut stalled = Vec::new();
        for _ in 0..size {
            let client = headlet.connect()?;
            let mut reader = client.log(JobId(1), LogQuery::following());
            headlet.runtime.block_on(reader.next()).ok_or("the log ended early")??;
            stalled.push((client, reader));
        }
        Ok(())
    }))
}

fn history(headlet: &Headlet, size: usize) -> Result<Work<'_>> {
    headlet.command(&["pause"]).succeed()?;
    for _ in 0..10 {
        headlet.submit_many(&headlet.sandbox().job(TRUE), size / 10)?;
        headlet.command(&["cancel", "--all"]).succeed()?;
    }
    Ok(Box::new(|| headlet.command(&["prune", "--yes"]).succeed()))
}
