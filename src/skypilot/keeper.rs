//! The keeper: the process of the native job that stands for a SkyPilot job.
//!
//! It launches the driver, or watches one that Python launched, and lasts until the row is true and
//! nothing is left. It runs under a worker, so it does all of that with or without an agent.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::files::JobsDb;
use super::model::job::{SkyJob, Status};
use super::node::Node;
use super::processes::{self, Driver};
use super::takeover;
use crate::model::error::{Doing, Error, Result};
use crate::process::identity::POLL_WITHOUT_PIDFD;
use crate::process::sys::{self, Signals};

/// After a cancel that came through `jobs.db`, how long the bridge has to cancel the native job
/// too, so that it ends as cancelled and not as failed.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(2);

/// Returns the code that the native job ends with.
pub fn keep(node: &Node, id: i64, grace: Duration) -> Result<u8> {
    let jobs = JobsDb::open(node)?;
    let driver = launch(&jobs, id)?;
    // Not sooner, or the driver would inherit a blocked TERM. Until here, the clean-up stands in.
    let signals = Signals::take(&[Signal::SIGTERM]).doing("handle signals")?;
    let was_told = driver.as_ref().is_some_and(|driver| await_end(driver, &signals));
    let lock = || jobs.lock(id)?.ok_or_else(|| missing(id));

    // The row comes first, so that the queue moves on while processes take their time to end.
    let mut row = lock()?;
    if !row.job.status.is_final() {
        row.end(if was_told { Status::Cancelled } else { Status::FailedDriver })?;
    }
    let job = row.job.clone();
    drop(row);
    if job.pid > 0 && !job.status.ran_its_course() {
        processes::end(&job, driver.as_ref(), grace);
        // A dying driver's last write does not check for a cancel.
        let mut row = lock()?;
        if job.status == Status::Cancelled || !row.job.status.is_final() {
            row.end(job.status)?;
        }
    }
    if job.status == Status::Cancelled && !was_told {
        sys::readable([Some(signals.fd())], Some(BRIDGE_PATIENCE));
    }
    if !takeover::is_standing_in(node) {
        jobs.unpark()?;
    }
    Ok(job.shell_code())
}

/// Runs after the keeper however it ended, for the times that it was killed before it was done.
pub fn clean_up(node: &Node, id: i64) -> Result<()> {
    let job = JobsDb::open(node)?.job(id)?.ok_or_else(|| missing(id))?;
    if job.pid > 0 && !job.status.ran_its_course() {
        processes::end(&job, Driver::of(&job).as_ref(), Duration::ZERO);
    }
    Ok(())
}

fn missing(id: i64) -> Error {
    Error::invalid(format_args!("SkyPilot's jobs.db has no job {id}"))
}

/// The job's driver, which is launched unless someone has done so.
fn launch(jobs: &JobsDb, id: i64) -> Result<Option<Driver>> {
    let row = jobs.lock(id)?.ok_or_else(|| missing(id))?;
    let SkyJob { queued: Some(queued), .. } = &row.job else { return Ok(Driver::of(&row.job)) };
    if !row.job.awaits_launch() {
        return Ok(Driver::of(&row.job));
    }
    row.mark_launched()?;
    // Python cancels a driver by its process group, which the keeper must not be in.
    let mut bash = Command::new("bash");
    bash.args(["-c", &queued.command]).env_remove("HEADLET_JOB_ID").stdout(Stdio::null()).process_group(0);
    let pid = bash.spawn().doing("start the driver")?.id();
    row.set_pid(pid)?;
    // It is our child and is never reaped, so its pid stays its own.
    Ok(Driver::open_if(pid as i32, || true))
}

/// Says whether the keeper was told to end before the driver did.
fn await_end(driver: &Driver, signals: &Signals) -> bool {
    let pidfd = driver.shell.pidfd();
    while driver.shell.is_alive() {
        sys::readable([Some(signals.fd()), pidfd], pidfd.is_none().then_some(POLL_WITHOUT_PIDFD));
        if signals.next().is_some() {
            return true;
        }
    }
    false
}
