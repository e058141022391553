//! Running a SkyPilot job in its keeper's own tree, with no Python driver and no Ray task.

pub mod coverage;
mod shell;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use self::shell::{Ended, Script, Shells};
use super::files::{ConfigDb, JobLock, JobsDb, open_shared};
use super::keeper::Kept;
use super::model::job::{SkyJob, Status};
use super::model::program::{self, Program, bash_script, without_history};
use super::node::Node;
use crate::model::error::{Doing, Error, Result, require};
use crate::process::patience::Patience;

/// From the bridge to the keeper: the lines before each script, and the node's address.
pub const PRELUDE_VARIABLE: &str = "HEADLET_SKYPILOT_PRELUDE";
pub const ADDRESS_VARIABLE: &str = "HEADLET_SKYPILOT_ADDRESS";

pub const WAITING: &str = "\x1b[2m├── \x1b[0m\x1b[2mWaiting for task resources on 1 node.\x1b[0m\n";
const STARTED: &str = "\x1b[2m└── \x1b[0mJob started. Streaming logs... \
                       \x1b[2m(Ctrl-C to exit log streaming; job will not be killed)\x1b[0m\n";
/// SkyPilot gives this code to a setup that it cut short itself, and so never counts it as a failure.
const CUT_SHORT: i32 = 137;
const SEGMENTATION_FAULT: i32 = 139;
const GPU_LOCK: &str = "gpus.lock";
/// Somebody can make room on a disk. Any other fault that lasts is there to stay.
const FULL_DISK: Patience = Patience::seconds(24 * 3600, "the full disk");
const DATABASE: Patience = Patience::seconds(60, "the job table");

/// How the processes of a native job end.
#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub grace: Duration,
    /// Daemons end with the job too.
    pub ends_detached: bool,
}

/// The text of the job's program. Secrets are in it, so it is read where it lies and copied nowhere.
pub fn source(node: &Node, id: i64) -> std::io::Result<String> {
    std::fs::read_to_string(node.program(id))
}

/// The lock that a native job shares while it has GPUs, so that this can be known with no agent.
pub fn gpu_lock(node: &Node) -> Result<File> {
    open_shared(&node.own_folder().join(GPU_LOCK))
}

/// Fails while the hook must stay, to keep Ray from the GPUs of native jobs.
pub fn check_hook_may_go(node: &Node) -> Result<()> {
    require(!holds_gpus(node), || {
        "a native job has GPUs, which Ray would hand out again; `headlet queue` shows it: wait for it or cancel it"
            .into()
    })
}

fn holds_gpus(node: &Node) -> bool {
    let lock = File::open(node.own_folder().join(GPU_LOCK));
    lock.is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Does what the job's driver would. Only after a normal end is anything left running.
pub fn run(node: &Node, jobs: &JobsDb, row: JobLock<'_>, ending: Ending) -> Result<Kept> {
    let id = row.job.id;
    let source = source(node, id).doing("read the job's program")?;
    let program = program::recognise(&source, id).map_err(Error::invalid)?;
    drop(source);
    let gpus = (program.whole_gpus() > 0).then(|| gpu_lock(node)).transpose()?;
    gpus.as_ref().map(File::lock_shared).transpose().doing("lock the GPUs")?;
    // The bridge began the log, but a driver that Python launched may have emptied it since.
    let is_begun = std::fs::read(node.run_log(&row.job)).is_ok_and(|log| log.starts_with(WAITING.as_bytes()));
    let mut shells = Shells::new(node, &row.job, program.cpus, ending)?;
    shells.say(if is_begun { "" } else { WAITING });
    row.begin(std::process::id(), if program.setup.is_some() { Status::SettingUp } else { Status::Running })?;
    drop(row);

    let outcome = run_steps(node, jobs, id, &program, &mut shells);
    let (status, code) = *outcome.as_ref().unwrap_or(&(Status::FailedDriver, 0));
    // The row comes first, so that `sky queue` is true while processes take their time to end.
    let concluded = conclude(node, jobs, id, status, code);
    if !concluded.as_ref().is_ok_and(|(job, _)| job.status.ran_its_course()) {
        shells.end_everything();
    }
    let (job, was_first) = concluded?;
    // Python's skylet reckons the idle time from this, if the node is given back.
    let _ = ConfigDb::create(node).and_then(|config| config.mark_active());
    // Python's cancel ends the row and sends a TERM of its own, so then the agent's is the second.
    let is_cancel_known = was_first || shells.times_told() > 1;
    outcome?;
    Ok(Kept { job, code, is_cancel_known })
}

fn run_steps(node: &Node, jobs: &JobsDb, id: i64, program: &Program, shells: &mut Shells) -> Result<(Status, i32)> {
    let given = |name| std::env::var(name).doing(format_args!("read {name}"));
    let prelude = given(PRELUDE_VARIABLE)?;
    shells.say(STARTED);
    if let Some(setup) = &program.setup {
        let text = bash_script(&prelude, &setup.variables, &without_history(&setup.command));
        match shells.run(Script { text, label: "setup", log: node.expand(&setup.log), is_setup: true })? {
            Ended::Cancelled => return Ok((Status::Cancelled, 0)),
            Ended::With(0 | CUT_SHORT) => {}
            Ended::With(code) => {
                let pid = std::process::id();
                shells.say(&format!(
                    "ERROR: \x1b[31mJob {id}'s setup failed. Failed workers: (pid={pid}, returncode={code}). \
                     See error logs above for more details.\x1b[0m\n"
                ));
                return Ok((Status::FailedSetup, code));
            }
        }
        let go_on = || match jobs.existing_lock(id)? {
            row if row.job.status.is_final() => Ok(row.job.status),
            row => row.begin(std::process::id(), Status::Running).map(|()| Status::Running),
        };
        let status = until_stored(&node.state, DATABASE, go_on)?;
        if status.is_final() {
            return Ok((status, 0));
        }
    }
    let Some(script) = &program.script else { return Ok((Status::Succeeded, 0)) };
    let text = bash_script(&prelude, &program.script_variables(id, &given(ADDRESS_VARIABLE)?), script);
    let label = &format!("{},", program.name.as_deref().unwrap_or("task"));
    let log = node.expand(&program.log_dir).join("run.log");
    Ok(match shells.run(Script { text, label, log, is_setup: false })? {
        Ended::Cancelled => (Status::Cancelled, 0),
        Ended::With(0) => (Status::Succeeded, 0),
        Ended::With(code) => {
            let hint = if code == SEGMENTATION_FAULT { "(likely due to Segmentation Fault)" } else { "" };
            shells.say(&format!("ERROR: \x1b[31mJob {id} failed with return code list:\x1b[0m [{code}] {hint}\n"));
            (Status::Failed, code)
        }
    })
}

/// Ends the row, and says whether no one else had.
fn conclude(node: &Node, jobs: &JobsDb, id: i64, status: Status, code: i32) -> Result<(SkyJob, bool)> {
    let attempt = || {
        let mut row = jobs.existing_lock(id)?;
        let is_first = !row.job.status.is_final();
        if is_first {
            row.end_with(status, Some(code).filter(|&code| code != 0))?;
        }
        Ok((row.job, is_first))
    };
    // A cancel must not wait to end the processes, and the bridge stores it too.
    if status.ran_its_course() { until_stored(&node.state, DATABASE, attempt) } else { attempt() }
}

/// A full disk delays a job, and does not fail it.
fn until_stored<T>(state: &Path, patience: Patience, store: impl Fn() -> Result<T>) -> Result<T> {
    let is_full = || {
        let disk = rustix::fs::statvfs(state);
        disk.is_ok_and(|disk| {
            disk.f_bavail.saturating_mul(disk.f_frsize) < 1 << 20 || (disk.f_files > 0 && disk.f_favail == 0)
        })
    };
    let (mut full, mut other) = (FULL_DISK.progress(), patience.progress());
    let mut times_full = 0;
    loop {
        let stored = store();
        let Err(Error::System { cause, .. }) = &stored else { return stored };
        // A quota shows only in the error.
        times_full += u32::from(is_full() || cause.contains("quota") || cause.contains("is full"));
        if !state.exists() || full.note(()).and(other.note(times_full)).is_err() {
            return stored;
        }
        std::thread::sleep(super::RETRY_AFTER);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_a_full_disk_is_waited_for_beyond_the_deadline() {
        let brief = Patience { limit: Duration::from_millis(100), ..DATABASE };
        for (cause, is_stored) in [("database or disk is full", true), ("database disk image is malformed", false)] {
            let tries = Cell::new(0);
            let store = || if tries.replace(tries.get() + 1) < 2 { Err(cause).doing("store") } else { Ok(()) };
            assert_eq!(until_stored(&std::env::temp_dir(), brief, store).is_ok(), is_stored, "{cause}");
        }
    }
}
