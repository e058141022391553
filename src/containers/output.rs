//! Carrying a container's output to the job's log. The engine keeps none, so what comes while no client reads is lost.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::engine::Engine;
use crate::model::error::{Doing, Result};
use crate::process::attendant;

/// Names the attendant that lasts as long as the container, and runs [`relay`].
pub const ATTACHED: &str = "attached";
/// In the control folder, until all output is in the log or the log says that it is not.
const UNACCOUNTED: &str = "output-unaccounted";
/// The code of a container whose first process was killed.
const KILLED: i32 = 137;

/// Starts the container, and stays attached to it until it ends.
pub fn relay() -> Result<i32> {
    let engine = Engine::of_this_attempt()?;
    let Engine { control, kind, name, .. } = &engine;
    std::fs::write(control.file(UNACCOUNTED), "").doing("note the job's container")?;
    let status = engine.command(["start", "--attach", name]).status().doing(format_args!("run {kind}"))?;
    let mut pause = Duration::from_millis(10);
    if control.is_alive() || (control.has_started() && !matches!(status.code(), Some(0 | KILLED))) {
        eprintln!(
            "headlet: some of the job's output may be missing here, since {kind} stopped passing it on ({status})"
        );
    }
    while control.is_alive() {
        let began = Instant::now();
        let _ = engine.command(["attach", "--no-stdin", "--sig-proxy=false", name]).stderr(Stdio::null()).status();
        if control.is_alive() && began.elapsed() > Duration::from_secs(1) {
            eprintln!("headlet: more of the job's output may be missing here");
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(500));
    }
    let _ = std::fs::remove_file(control.file(UNACCOUNTED));
    Ok(0)
}

/// Gives the last output of a container that has ended this long to arrive.
pub(super) fn finish(engine: &Engine, patience: Duration) {
    if let Some(attached) = attendant::find(&engine.mounts.in_work(ATTACHED)) {
        attached.wait(Some(Instant::now() + patience));
    }
    if engine.control.has_started() && std::fs::remove_file(engine.control.file(UNACCOUNTED)).is_ok() {
        eprintln!("headlet: the end of the job's output may be missing, since {} did not pass it on", engine.kind);
    }
}
