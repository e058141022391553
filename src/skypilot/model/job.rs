//! A SkyPilot job, as `jobs.db` has it.

use crate::model::named_enum;
use crate::model::text::shell_word;

/// What every driver's command line holds, before its job's id.
pub const DRIVER_MARK: &str = "echo \"SKYPILOT_JOB_ID <";
/// In `pending_jobs.submit`: Python keeps the job waiting, and launches neither it nor any behind it.
pub const PARKED: i64 = -1;
/// How long a client has between AddJob and QueueJob.
const INIT_PATIENCE: f64 = 60.0;
/// Leaves room for the id in a file's name.
const NAME_BYTES_IN_PATH: usize = 230;

named_enum! {
    /// In the order of their numbers on the wire, which start at 1.
    Status, "a job status" {
        Init = "INIT",
        Pending = "PENDING",
        SettingUp = "SETTING_UP",
        Running = "RUNNING",
        FailedDriver = "FAILED_DRIVER",
        Succeeded = "SUCCEEDED",
        Failed = "FAILED",
        FailedSetup = "FAILED_SETUP",
        Cancelled = "CANCELLED",
    }
}

impl Status {
    pub fn is_final(self) -> bool {
        self > Self::Running
    }

    /// Whether it has been queued and is not over.
    pub fn is_active(self) -> bool {
        self != Self::Init && !self.is_final()
    }

    /// Whether the driver saw the job to its end.
    pub fn ran_its_course(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::FailedSetup)
    }

    /// What `sky logs` exits with.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Succeeded => 0,
            Self::Cancelled => 103,
            status if status.is_final() => 100,
            _ => 101,
        }
    }
}

/// What `sky logs` exits with when there is no such job.
pub const NOT_FOUND: i32 = 102;

#[derive(Debug, Clone, PartialEq)]
pub struct SkyJob {
    pub id: i64,
    pub name: String,
    pub user: String,
    pub submitted_at: f64,
    pub status: Status,
    pub run_timestamp: String,
    pub start_at: Option<f64>,
    pub end_at: Option<f64>,
    pub resources: String,
    /// The driver's shell, once it is above 0.
    pub pid: i32,
    /// With its `~` unexpanded.
    pub log_dir: String,
    pub metadata: String,
    pub exit_codes: Vec<i32>,
    pub queued: Option<Queued>,
}

/// Its row in `pending_jobs`.
#[derive(Debug, Clone, PartialEq)]
pub struct Queued {
    pub command: String,
    /// When it was launched, once it is above 0.
    pub submit: i64,
    pub created: u64,
}

/// In seconds since the epoch.
#[derive(Debug, Clone, Copy)]
pub struct Times {
    pub boot: u64,
    pub now: f64,
}

impl SkyJob {
    pub fn awaits_launch(&self) -> bool {
        self.status == Status::Pending && self.queued.as_ref().is_some_and(|queued| queued.submit <= 0)
    }

    /// A sweep may have given up on a client that was only slow. Any other job has had its turn.
    pub fn may_be_queued(&self) -> bool {
        let never_ran = self.pid <= 0 && self.start_at.is_none();
        self.status == Status::Init || (self.status == Status::FailedDriver && never_ran)
    }

    /// Whether it is unfinished, and nothing will ever finish it.
    pub fn is_abandoned(&self, driver_lives: bool, times: Times) -> bool {
        match &self.queued {
            _ if self.status.is_final() => false,
            Some(queued) if queued.created < times.boot => true,
            Some(queued) if queued.submit <= 0 => false,
            _ if self.pid > 0 => !driver_lives,
            _ if self.status == Status::Init => self.submitted_at < (times.now - INIT_PATIENCE).max(times.boot as f64),
            _ => true,
        }
    }

    /// As `sky queue` shows it, such as `1x[CPU:1+]`.
    pub fn asks_only_for_cpus(&self) -> bool {
        let asked = self.resources.split_once("x[").and_then(|(_, rest)| rest.split_once(']'));
        asked.is_some_and(|(list, _)| list.split(", ").all(|item| item.starts_with("CPU:")))
    }

    /// What its keeper exits with: the user's own code, where there is one. Older runtimes store
    /// none, so the keeper passes what it saw.
    pub fn shell_code(&self, seen: i32) -> u8 {
        let as_in_a_shell = |&code: &i32| u8::try_from(if code < 0 { 128 - code } else { code }).ok();
        let users = self.exit_codes.iter().chain([&seen]).filter_map(as_in_a_shell).find(|&code| code != 0);
        if self.status == Status::Succeeded { 0 } else { users.unwrap_or(self.status.exit_code() as u8) }
    }
}

impl Queued {
    /// Whether the command ends as SkyPilot's and [`driver_command`]'s do, by running the job's usual file.
    pub fn runs_program_of(&self, id: i64) -> bool {
        let Some((before, after)) = self.command.split_once(&format!("/.sky/sky_app/sky_job_{id}")) else {
            return false;
        };
        let redirects = after.trim_start_matches(['\'', ' ']).starts_with("> ") && after.ends_with(" 2>&1");
        before.starts_with(&driver_mark(id)) && before.contains(" -u ") && redirects
    }
}

pub fn driver_mark(id: i64) -> String {
    format!("{DRIVER_MARK}{id}>\"")
}

/// Python's own sweep and cancel know a driver by the mark, so the shell must stay: the
/// redirection keeps it from replacing itself with Python.
pub fn driver_command(id: i64, enters_workdir: bool, python: &str, script: &str, log: &str) -> String {
    let enter = if enters_workdir { "{ cd ~/sky_workdir || cd; }" } else { "cd" };
    format!("{} && {enter} && {python} -u {} > {} 2>&1", driver_mark(id), shell_word(script), shell_word(log))
}

/// The name is kept as skylet keeps it, unless it would lead out of the folder or make no path.
pub fn log_dir(id: i64, name: &str) -> String {
    let name = &name[..name.floor_char_boundary(NAME_BYTES_IN_PATH)];
    let is_safe = !name.contains('\0') && name.split('/').all(|part| part != "..");
    format!("~/sky_logs/{id}-{}", if is_safe { name.into() } else { name.replace(['/', '\0'], "_") })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const TIMES: Times = Times { boot: 1000, now: 2000.0 };

    pub fn job(id: i64, status: Status, pid: i32, submit: Option<i64>) -> SkyJob {
        let (name, user, run_timestamp, resources, log_dir, metadata, exit_codes) = Default::default();
        let queued = submit.map(|submit| Queued { command: String::new(), submit, created: 1990 });
        let submitted_at = 1990.0;
        let start_at = None;
        let end_at = None;
        SkyJob {
            id,
            name,
            user,
            submitted_at,
            status,
            run_timestamp,
            start_at,
            end_at,
            resources,
            pid,
            log_dir,
            metadata,
            exit_codes,
            queued,
        }
    }

    #[test]
    fn a_job_is_abandoned_once_nothing_could_finish_it() {
        let abandoned = |job: SkyJob, lives| job.is_abandoned(lives, TIMES);
        assert!(!abandoned(job(1, Status::Init, 0, None), false));
        assert!(abandoned(SkyJob { submitted_at: 1900.0, ..job(1, Status::Init, 0, None) }, false));
        assert!(!abandoned(job(1, Status::Pending, 0, Some(PARKED)), false));
        assert!(job(1, Status::Pending, 0, Some(0)).is_abandoned(false, Times { boot: 1995, ..TIMES }));
        assert!(abandoned(job(1, Status::Pending, 0, None), false));
        assert!(abandoned(job(1, Status::Pending, 7, Some(1991)), false));
        assert!(!abandoned(job(1, Status::Running, 7, None), true));
        assert!(!abandoned(job(1, Status::Failed, 7, None), false));
    }

    #[test]
    fn a_name_cannot_leave_the_log_folder() {
        assert_eq!(log_dir(3, "a/b c"), "~/sky_logs/3-a/b c");
        assert_eq!(log_dir(3, "x/../../etc"), "~/sky_logs/3-x_.._.._etc");
        assert_eq!(log_dir(3, &format!("{}/..z", "x".repeat(227))), format!("~/sky_logs/3-{}_..", "x".repeat(227)));
    }
}
