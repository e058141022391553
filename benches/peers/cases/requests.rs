//! The executor's request rates, with one call in flight for each slot.

use std::process::Command;

use headlet::{Settings, block_on};

use crate::commands::{Run, is_installed};
use crate::options::Options;
use crate::queues::{embedded, many};
use crate::sandbox::Sandbox;
use crate::table::{Table, milliseconds};
use crate::{Result, SLOTS, ensure_count};

const FIND_PYTHON: &str = "import sys; assert sys.version_info >= (3, 11); print(sys.executable)";

const PYTHON_RATE: &str = "
import signal, sys, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
signal.alarm(60)
slots, calls, limit = map(int, sys.argv[1:])
with ProcessPoolExecutor(slots, max_tasks_per_child=limit or None) as pool, ThreadPoolExecutor(slots) as callers:
    pool.submit(abs, 0).result()
    call_all = lambda count: list(callers.map(lambda number: pool.submit(abs, number).result(), range(count)))
    call_all(slots)
    start = time.perf_counter()
    assert call_all(calls) == list(range(calls))
    print(calls / (time.perf_counter() - start))
";

pub fn measure(options: &Options) -> Result {
    // `python3` may be a version manager's script that needs the user's environment.
    let python = is_installed("python3").then(|| Command::new("python3").args(["-c", FIND_PYTHON]).text().ok());
    let python = python.flatten();
    if python.is_none() {
        println!("\nSkipped: ProcessPoolExecutor, which needs `python3`, 3.11 or later.");
    }
    let warm = ("Warm", SLOTS, options.size(5000), options.size(2000));
    let burst = ("Burst", 0, options.size(500), options.size(20));
    for (kind, warm_workers, calls, python_calls) in [warm, burst] {
        let mut table = Table::new(format!("{kind} requests a second"));
        for _ in 0..options.runs {
            if let Some(python) = &python {
                let sandbox = Sandbox::new()?;
                let numbers = [SLOTS, python_calls, usize::from(warm_workers == 0)].map(|number| number.to_string());
                let rate = sandbox.command(python.trim()).args(["-c", PYTHON_RATE]).args(numbers).text()?;
                table.record("ProcessPoolExecutor", rate.trim().parse()?);
            }
            table.record("headlet", headlet_rate(warm_workers, calls)?);
        }
        table.print();
    }
    Ok(())
}

fn headlet_rate(warm_workers: usize, calls: usize) -> Result<f64> {
    let mut settings = Settings::default();
    (settings.short_workers, settings.short_burst) = (Some(warm_workers), Some(SLOTS - warm_workers));
    embedded(&Sandbox::new()?, settings, |agent| {
        let echoes = |number| async move { Ok(agent.request::<usize>("short", &number).await?.await? == number) };
        let call_all = |count| {
            let answers = block_on(many(count, SLOTS, echoes))?;
            ensure_count("right answers", answers.into_iter().filter(|&is_right| is_right).count(), count)
        };
        call_all(SLOTS)?;
        Ok(calls as f64 * 1000.0 / milliseconds(|| call_all(calls))?)
    })
}
