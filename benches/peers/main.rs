//! Runs headlet and its peers in turn on the same work, and prints medians and ratios.
//!
//! `cargo bench --bench peers [-- NAME... ] [--runs N] [--quick]`
//!
//! A name is a case, or `growth` for all cases about how cost grows; those are left out by default.
//! `HEADLET_BENCH_BIN` names another `headlet` binary to measure. `library` and `requests` always
//! measure the library that this program was built with.

mod cases;
mod commands;
mod options;
mod processes;
mod queues;
mod sandbox;
mod table;

use std::convert::Infallible;
use std::process::ExitCode;

use headlet::{Handlers, Lane};

use crate::options::Options;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// How many jobs run at once.
const SLOTS: usize = 2;

fn main() -> ExitCode {
    let echo = |number: usize| Ok::<_, Infallible>(number);
    headlet::init_with(Handlers::new().handler("short", Lane::Short, echo).handler("long", Lane::Long, echo));
    let result = run();
    sandbox::remove_all();
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result {
    let options = Options::from_arguments()?;
    let selected = cases::select(&options.names)?;
    processes::raise_open_files()?;
    println!("{SLOTS} slots, {} cores, runs: {}.", std::thread::available_parallelism()?, options.runs);
    for peer in
        ["tsp", "pueue", "pueued", "gflow", "tmux", "hq"].into_iter().filter(|peer| !commands::is_installed(peer))
    {
        println!("Skipped: `{peer}` is not on the PATH.");
    }
    let mut failed = Vec::new();
    for (name, case) in selected {
        println!("\n## {name}");
        if let Err(error) = case(&options) {
            println!("\nFailed: {error}");
            failed.push(name);
        }
    }
    ensure(failed.is_empty(), format_args!("these cases failed: {}", failed.join(", ")))
}

fn ensure(holds: bool, otherwise: impl std::fmt::Display) -> Result {
    if holds { Ok(()) } else { Err(otherwise.to_string().into()) }
}

fn ensure_count(what: &str, found: usize, expected: usize) -> Result {
    ensure(found == expected, format_args!("expected {expected} {what}, but found {found}"))
}
