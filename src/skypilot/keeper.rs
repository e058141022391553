//! The keeper: the process of the headlet job that stands for a SkyPilot job.
//!
//! It runs the job natively, launches its driver, or watches one that Python launched, and lasts until the row is
//! true and nothing is left. It runs under a worker, so it does all of that with or without an agent.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::files::{JobLock, JobsDb};
use super::model::job::{SkyJob, Status};
use super::native::{self, Ending};
use super::node::{Node, times};
use super::processes::{self, Driver};
use super::{hook, restart, takeover};
use crate::model::error::{Doing, Result};
use crate::process::identity::{self, POLL_WITHOUT_PIDFD};
use crate::process::sys::{self, Signals};

/// After a cancel that came through `jobs.db`, how long the bridge has to cancel the keeper's job
/// too, so that it ends as cancelled and not as failed.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(2);

/// How a job ended.
pub struct Kept {
    pub job: SkyJob,
    /// The script's own, where the row may not hold it.
    pub code: i32,
    /// Whether the agent has heard of its cancel, if there was one.
    pub is_cancel_known: bool,
}

pub fn is_keeper(pid: i32, id: i64) -> bool {
    identity::is_marked(pid, &format!("\0skypilot-job\0{id}\0"))
}

/// Returns the code that the keeper's job ends with.
pub fn keep(node: &Node, id: i64, is_native: bool, ending: Ending) -> Result<u8> {
    let jobs = JobsDb::open(node)?;
    let Kept { job, code, is_cancel_known } = loop {
        let row = jobs.existing_lock(id)?;
        // What was queued before a reboot is never run.
        let is_due = row.job.awaits_launch() && !row.job.is_abandoned(false, times()?);
        if is_due && is_native && hook::is_in_place(node) {
            break native::run(node, &jobs, row, ending)?;
        }
        let driver = if is_due { launch(&row)? } else { Driver::of(&row.job) };
        drop(row);
        if let Some(kept) = follow(node, &jobs, id, driver.as_ref(), ending.grace)? {
            break kept;
        }
    };
    if !restart::ensure_stand_in(node) {
        // A driver would start the next job as it ends.
        takeover::hand_queue_to_python(node).err().inspect(|error| eprintln!("headlet: {error}"));
    } else if job.status == Status::Cancelled && !is_cancel_known {
        let signals = Signals::take(&[Signal::SIGTERM]).doing("handle signals")?;
        sys::readable([Some(signals.fd())], Some(BRIDGE_PATIENCE));
    }
    Ok(job.shell_code(code))
}

/// Sees a driver to its end. `None` if it put the job back in the queue.
fn follow(node: &Node, jobs: &JobsDb, id: i64, driver: Option<&Driver>, grace: Duration) -> Result<Option<Kept>> {
    // Not sooner, or the driver would inherit a blocked TERM. Until here, the clean-up stands in.
    let signals = Signals::take(&[Signal::SIGTERM]).doing("handle signals")?;
    let was_told = driver.is_some_and(|driver| await_end(driver, &signals));

    // The row comes first, so that the queue moves on while processes take their time to end.
    let mut row = jobs.existing_lock(id)?;
    if driver.is_some() && row.job.awaits_launch() && !was_told {
        return sys::unblock_signals().doing("handle signals").map(|()| None);
    }
    if !row.job.status.is_final() {
        row.end(if was_told { Status::Cancelled } else { Status::FailedDriver })?;
    }
    let job = row.job.clone();
    drop(row);
    if job.pid > 0 && !job.status.ran_its_course() {
        processes::end(node, &job, driver, grace);
        // A dying driver's last write does not check for a cancel.
        let mut row = jobs.existing_lock(id)?;
        if job.status == Status::Cancelled || !row.job.status.is_final() {
            row.end(job.status)?;
        }
    }
    Ok(Some(Kept { job, code: 0, is_cancel_known: was_told }))
}

/// Runs after a Ray job's keeper however it ended, for the times that it was killed before it was done.
pub fn clean_up(node: &Node, id: i64) -> Result<()> {
    let job = JobsDb::open(node)?.job(id)?.filter(|job| job.pid > 0 && !job.status.ran_its_course());
    if let Some(job) = job {
        processes::end_here(node, &job, Driver::of(&job).as_ref(), Duration::ZERO);
    }
    Ok(())
}

fn launch(row: &JobLock<'_>) -> Result<Option<Driver>> {
    let Some(queued) = &row.job.queued else { return Ok(None) };
    row.mark_launched()?;
    // Python cancels a driver by its process group, which the keeper must not be in.
    let mut bash = Command::new("bash");
    bash.args(["-c", &queued.command]).env_remove("HEADLET_JOB_ID").stdout(Stdio::null()).process_group(0);
    let pid = bash.spawn().doing("start the driver")?.id();
    // A TERM must wait for `follow`, which gives the driver its grace period, however long this write takes.
    Signals::take(&[Signal::SIGTERM]).doing("handle signals")?;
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
