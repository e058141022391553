//! The steps that end a container: they kill it, remove it, and give its files to the user.

use std::fs;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::engine::{self, Engine};
use super::output::{self, ATTACHED};
use super::steps::STEP;
use super::{ContainerEngine, images, ownership};
use crate::model::error::Result;
use crate::model::task::Step;
use crate::mounts::close;
use crate::mounts::plan::MountPlan;
use crate::process::attendant;
use crate::process::tree::Tree;

/// The step before the clean-up leaves to the closing step what takes longer, or fails for longer.
const FIRST_TRY: Duration = Duration::from_secs(60);
const RETRIES: Duration = Duration::from_secs(2);
const CUT_SHORT: Duration = Duration::from_secs(6);
/// For one `rm`, which has all the container's own files to delete.
const REMOVAL: Duration = Duration::from_secs(300);
const LAST_OUTPUT: Duration = Duration::from_secs(5);

/// After a forced cancel, how long the worker gives this step.
fn time_left() -> Option<Duration> {
    std::env::var(Step::SECONDS_LEFT).ok()?.parse().ok().map(Duration::from_secs)
}

/// Comes before the user's clean-up. If the engine is in trouble, [`close`] goes on trying.
pub fn remove() -> Result<i32> {
    take_down(Some(time_left().unwrap_or(FIRST_TRY)), false).map(|is_gone| i32::from(!is_gone))
}

/// The closing step. It returns only once there is no such container, unless it has been cut short.
pub fn close() -> Result<i32> {
    // The rest of the time is the mounts'.
    let limit = time_left().map(|left| left / 2).or(close::is_cut_short().then_some(CUT_SHORT));
    let is_gone = take_down(limit, true);
    let code = close::run()?;
    Ok(if is_gone? { code } else { 1 })
}

/// Says whether the container is gone. It may run after a killed worker, or twice.
fn take_down(limit: Option<Duration>, is_last: bool) -> Result<bool> {
    let deadline = limit.map(|limit| Instant::now() + limit);
    // Each part has a share of what is left, so that one which hangs leaves time for the next.
    let share = |parts: u32| deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()) / parts);
    let mounts = MountPlan::read()?;
    images::tidy_up(&mounts);
    let note = mounts.in_work(engine::IN_USE);
    if !note.exists() {
        return Ok(true);
    }
    let engine = Engine::of_this_attempt()?;
    // A monitor that is stopped would neither reap the container nor pass on its last output.
    signal_below(&engine, STEP, Signal::SIGCONT);
    signal_below(&engine, ATTACHED, Signal::SIGCONT);
    // The engine's client would complain in the log that its container has gone.
    attendant::stop(&engine.mounts.in_work(STEP), Duration::from_millis(200));
    engine.control.kill();
    let is_gone = remove_container(&engine, share(2));
    if !is_gone && !is_last {
        return Ok(false);
    }
    output::finish(&engine, share(4).map_or(LAST_OUTPUT, |share| share.min(LAST_OUTPUT)));
    match ownership::give_back(&engine, share(1)) {
        Err(_) if !is_last => return Ok(is_gone),
        Err(error) => {
            let folders = Vec::from_iter(engine.noted.writable.iter().map(ToString::to_string)).join(", ");
            eprintln!("headlet: the job's files in {folders} may not be yours until root runs chown on them: {error}");
        }
        Ok(()) => {}
    }
    if is_gone {
        // A step that never began has left its variables there.
        let _ = fs::remove_dir_all(&engine.control.0);
        let _ = fs::remove_file(note);
    }
    Ok(is_gone)
}

/// Without a limit, it tries until it succeeds.
fn remove_container(engine: &Engine, limit: Option<Duration>) -> bool {
    let began = Instant::now();
    let (mut pause, mut has_said) = (Duration::from_millis(20), false);
    loop {
        let Err(problem) = try_once(engine, limit.unwrap_or(REMOVAL).as_secs().max(1)) else { return true };
        let is_lasting = began.elapsed() > limit.map_or(RETRIES, |limit| limit.min(RETRIES));
        if is_lasting && !std::mem::replace(&mut has_said, true) {
            eprintln!("headlet: cannot remove the container {} yet: {problem}", engine.name);
        }
        if problem.kind() == ErrorKind::TimedOut && engine.kind == ContainerEngine::Podman {
            // podman waits for a monitor that lives, and does without one that is dead.
            signal_below(engine, ATTACHED, Signal::SIGKILL);
        }
        if is_lasting && limit.is_some() {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(5));
    }
}

fn try_once(engine: &Engine, seconds: u64) -> io::Result<()> {
    match engine.ask(seconds, &mut engine.command(["rm", "--force", "--volumes", &engine.name])) {
        Err(problem) if !problem.to_string().to_lowercase().contains("no such container") => Err(problem),
        _ => Ok(()),
    }
}

fn signal_below(engine: &Engine, attendant: &str, signal: Signal) {
    let Some(attendant) = attendant::find(&engine.mounts.in_work(attendant)) else { return };
    attendant.signal(Signal::SIGCONT);
    for descendant in Tree::now().descendants(attendant.id.pid) {
        descendant.signal(std::process::id() as i32, &[signal]);
    }
}
