//! The options that describe a job, shared by `run` and `submit`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::names::{JobName, resolve_all};
use super::output::note;
use super::session::Session;
use super::sweep_args::SweepArgs;
use super::{attach, hints};
use crate::model::error::{Doing, Error, Result};
use crate::model::time::parse_duration;
use crate::model::units::parse_size;
use crate::{
    Amount, Axis, Environment, GpuRequest, JobSpec, KillMode, Leftovers, ParseError, ServiceKind, ServiceSpec, Stdin,
    TaskFile, TaskFileOptions, TaskSpec, Warning, Workdir,
};

#[derive(clap::Args, Default)]
#[cfg_attr(test, derive(Debug))]
#[command(
    group = clap::ArgGroup::new("what").args(["script", "files", "argv"]).required(true),
    after_help = "Examples:\n  headlet run -- python train.py\n  headlet run --tty --gpus 1 -- bash\n  headlet submit --gpus 1 --each lr=1e-3,1e-4 -- python train.py --lr {lr}\n  headlet submit task.yaml"
)]
pub struct JobArgs {
    /// A script for bash
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true)]
    script: Option<OsString>,
    /// A SkyPilot task file
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A program and its exact arguments
    #[arg(last = true, value_name = "PROGRAM")]
    argv: Vec<OsString>,

    /// A name to show beside the id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    variables: Variables,
    /// Run in this directory instead of the current one
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Give it a terminal; Ctrl-] d leaves it running, and `attach` returns to it
    #[arg(short, long)]
    tty: bool,
    /// Copy the directory now, and run in the copy
    #[arg(long)]
    snapshot: bool,
    /// Start from the agent's environment, not this shell's
    #[arg(long, help_heading = "Surroundings")]
    clean_env: bool,
    /// Append the log to this file too; {id} and a sweep's {NAME} are filled in
    #[arg(long, value_name = "PATH", help_heading = "Surroundings")]
    output: Option<OsString>,
    /// Bash to run once when the whole job is over, with HEADLET_STATE and HEADLET_EXIT_CODE
    #[arg(long, value_name = "SCRIPT", help_heading = "Surroundings")]
    on_end: Option<OsString>,
    /// Bash to run first; what it starts lives until the job ends
    #[arg(long, value_name = "SCRIPT", help_heading = "Surroundings")]
    setup: Option<OsString>,
    /// Bash to run last, however the job ended
    #[arg(long, value_name = "SCRIPT", help_heading = "Surroundings")]
    cleanup: Option<OsString>,
    /// Run scripts under `set -euo pipefail`
    #[arg(long, help_heading = "Surroundings")]
    strict: bool,
    /// Keep only the newest part of the log, such as 100MB
    #[arg(long, value_name = "SIZE", value_parser = log_limit, help_heading = "Surroundings")]
    log_limit: Option<u64>,
    /// Submitting again with the same key makes no second job. An empty key is none
    #[arg(long, help_heading = "Surroundings")]
    key: Option<String>,

    #[command(flatten)]
    reservation: Reservation,
    /// Run on a worker of this pool, with what that worker holds
    #[arg(long, value_name = "NAME", help_heading = "Scheduling")]
    pool: Option<String>,
    /// Higher starts sooner [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Scheduling")]
    priority: Option<i32>,
    /// Take only what no other job wants, beyond any cap; when one does, get TERM and be queued again
    #[arg(long, help_heading = "Scheduling")]
    preemptible: bool,
    /// Start after this job has succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Scheduling")]
    after: Vec<JobName>,
    /// Start after this job has ended in any way
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = "Scheduling")]
    after_any: Vec<JobName>,

    #[command(flatten)]
    sweep: SweepArgs,

    /// The time limit of each attempt, such as 90s or 1h30m
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = "Ending")]
    timeout: Option<Duration>,
    /// The time between TERM and KILL [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = "Ending")]
    grace: Option<Duration>,
    /// Who gets TERM: all in turn, all at once, the process group, or your programs alone [default: auto, or as in the settings]
    #[arg(long, value_name = "auto|tree|group|main", help_heading = "Ending")]
    kill_mode: Option<KillMode>,
    /// Signal your program this long before its time limit, such as USR1@60s
    #[arg(long, value_name = "SIGNAL@D", help_heading = "Ending")]
    warn: Option<Warning>,
    /// What to do with processes that outlive the main one [default: auto, which waits for work started with &]
    #[arg(long, value_name = "auto|kill|wait", help_heading = "Ending")]
    leftovers: Option<Leftovers>,
    /// Further attempts after a failure
    #[arg(long, value_name = "N", help_heading = "Ending")]
    retries: Option<u32>,
    /// The wait before the first retry; it doubles each time [default: 1s]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = "Ending")]
    retry_delay: Option<Duration>,
    /// Retry only after these exit codes, or after the time limit
    #[arg(long, value_name = "CODE|timeout", value_delimiter = ',', help_heading = "Ending")]
    retry_on: Vec<RetryOn>,
}

#[derive(clap::Args, Default)]
#[cfg_attr(test, derive(Debug))]
pub struct Reservation {
    /// CPUs to reserve; fractions and 0 are allowed [default: 1]
    #[arg(long, value_name = "N", help_heading = "Scheduling")]
    cpus: Option<Amount>,
    /// Memory to reserve, such as 16GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Scheduling")]
    memory: Option<u64>,
    /// GPUs to reserve: 2, 0.5 or A100:4
    #[arg(long, value_name = "N", help_heading = "Scheduling")]
    gpus: Option<GpuRequest>,
    /// Run on this many nodes of the Ray cluster at once, with that much on each [default: 1]
    #[arg(long, value_name = "N", alias = "num-nodes", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Scheduling")]
    nodes: Option<u32>,
}

impl Reservation {
    pub fn apply(&self, mut spec: JobSpec) -> JobSpec {
        spec = self.cpus.into_iter().fold(spec, JobSpec::cpus);
        spec = self.memory.into_iter().fold(spec, JobSpec::memory);
        spec = self.nodes.into_iter().fold(spec, JobSpec::nodes);
        self.gpus.clone().into_iter().fold(spec, JobSpec::gpus)
    }
}

pub fn wrong_command(file: &Path, kind: ServiceKind) -> Error {
    let file = file.display();
    let command = if kind == ServiceKind::Pool { "pool apply" } else { "serve up" };
    Error::invalid(format_args!("{file} is a {kind}; start it with `headlet {command} {file}`"))
}

/// A size that must have its unit, since nobody means a bare number as GiB here.
pub fn log_limit(text: &str) -> Result<u64, ParseError> {
    match text.trim().ends_with(|last: char| last.is_ascii_alphabetic()) {
        true => parse_size(text),
        false => Err(ParseError::new(text, "a size with its unit, such as 100MB")),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RetryOn {
    Code(u8),
    Timeout,
}

impl std::str::FromStr for RetryOn {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text {
            "timeout" | "timed_out" => Ok(Self::Timeout),
            _ => text.parse().map(Self::Code).map_err(|_| ParseError::new(text, "an exit code up to 255, or timeout")),
        }
    }
}

#[derive(clap::Args, Default)]
#[cfg_attr(test, derive(Debug))]
pub struct Variables {
    /// Set a variable; a name alone takes its value from here
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// As --env, but the value is erased once the job is over
    #[arg(long, value_name = "K=V")]
    secret: Vec<OsString>,
    /// Run in a container of this image; `none` runs on this machine itself, whatever the task file says
    #[arg(long, value_name = "IMAGE", alias = "image-id")]
    image: Option<String>,
}

impl Variables {
    pub fn task_file_options(&self) -> Result<TaskFileOptions> {
        Ok(TaskFileOptions {
            env: environment("--env", &self.env)?,
            secrets: environment("--secret", &self.secret)?,
            base_dir: std::env::current_dir().doing("find the current directory")?,
            home_dir: std::env::home_dir(),
            image: self.image.clone(),
            ..TaskFileOptions::default()
        })
    }
}

pub fn environment(flag: &str, assignments: &[OsString]) -> Result<Environment> {
    let mut variables = Environment::default();
    for assignment in assignments {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts
            .next()
            .filter(|name| !name.is_empty())
            .ok_or_else(|| Error::invalid(format_args!("{flag} needs NAME=value")))?;
        let unset =
            || Error::invalid(format_args!("{flag} {0}: it is not set here; write {flag} {0}=value", name.display()));
        variables.set(name, parts.next().map(OsString::from).or_else(|| std::env::var_os(name)).ok_or_else(unset)?);
    }
    Ok(variables)
}

/// Nothing is uploaded, and the same path there may hold older code.
async fn warn_of_files_elsewhere(session: &Session, spec: &JobSpec) -> Result<()> {
    let names_files = |task: &TaskSpec| matches!(task.workdir, Some(Workdir::Path(_))) || !task.mounts.is_empty();
    if session.remote.is_some() && spec.tasks.iter().any(names_files) {
        let agents = session.call(async |client| client.info_without_gpu_use().await).await?.boot_id;
        if crate::process::machine::boot_id().is_ok_and(|own| own != agents) {
            note(
                "the workdir and mounts are read on the agent's machine, not on this one; copy your changes there first",
            );
        }
    }
    Ok(())
}

impl JobArgs {
    pub fn of_program(argv: &[OsString]) -> Self {
        Self { argv: argv.into(), ..Self::default() }
    }

    /// As further `--secret` and `--each` flags would.
    pub fn add(&mut self, secrets: impl Iterator<Item = OsString>, axes: Vec<Axis>) {
        self.variables.secret.extend(secrets);
        self.sweep.each.extend(axes);
    }

    /// The job, with flags taking precedence over a task file.
    pub async fn into_spec(mut self, session: &Session) -> Result<JobSpec> {
        let options = TaskFileOptions { swept: self.sweep.load()?, ..self.variables.task_file_options()? };
        let mut spec = self.work(&options)?;
        let cwd = options.base_dir.join(self.cwd.clone().unwrap_or_default()).components().collect::<PathBuf>();
        spec = self.sweep.apply(spec)?;
        spec = self.reservation.apply(spec);
        if let Some(mode) = self.kill_mode {
            spec = spec.kill_mode(mode);
        }
        for task in &mut spec.tasks {
            // Without it, a pool's job runs in the pool's workdir.
            task.cwd = (self.pool.is_some() && self.cwd.is_some()).then(|| (&cwd).into());
            task.setup = self.setup.as_ref().map(Into::into).or(task.setup.take());
            task.cleanup = self.cleanup.as_ref().map(Into::into);
            task.workdir = task.workdir.take().or_else(|| self.snapshot.then(|| Workdir::Path((&cwd).into())));
            task.strict = self.strict;
            task.timeout = self.timeout;
            task.grace = self.grace.unwrap_or(task.grace);
            task.warn = self.warn;
            task.log_limit = self.log_limit;
            task.leftovers = self.leftovers.unwrap_or_default();
            task.retry.retries = self.retries.unwrap_or(task.retry.retries);
            task.retry.delay = self.retry_delay.unwrap_or(task.retry.delay);
            for &reason in &self.retry_on {
                match reason {
                    RetryOn::Code(code) => task.retry.only_on.push(code.into()),
                    RetryOn::Timeout => task.retry.only_on_timeout = true,
                }
            }
            if !self.retry_on.is_empty() && task.retry.retries == 0 {
                return Err(Error::invalid("--retry-on needs --retries to say how many times"));
            }
        }
        warn_of_files_elsewhere(session, &spec).await?;
        let spec = JobSpec {
            stdin: self.tty.then(|| Stdin::Terminal(attach::window_size().unwrap_or_default())),
            on_end: self.on_end.map(Into::into),
            output: self.output.map(Into::into),
            has_clean_env: self.clean_env,
            name: self.name.or(spec.name),
            cwd: Some(cwd.into()),
            umask: Some(session.umask),
            pool: self.pool,
            priority: self.priority.unwrap_or(spec.priority),
            preemptible: self.preemptible,
            after: resolve_all(session, &self.after).await?,
            after_any: resolve_all(session, &self.after_any).await?,
            // With a key, the submit can be repeated if the agent dies before it answers.
            idempotency_key: Some(
                self.key.filter(|key| !key.is_empty()).unwrap_or_else(|| uuid::Uuid::now_v7().to_string()),
            ),
            ..spec
        };
        self.sweep.confirm_names(&spec).map(|()| spec)
    }

    fn work(&mut self, options: &TaskFileOptions) -> Result<JobSpec> {
        let Some(file) = self.files.first() else {
            let spec = self.script.take().map_or_else(|| JobSpec::argv(&self.argv), JobSpec::shell);
            return Ok(spec.each_task(|task| {
                task.env = options.env.clone();
                task.secrets = options.secrets.clone();
                task.image = options.image_instead_of(None);
            }));
        };
        let meant = |otherwise: Error| hints::meant_a_program().map_or(otherwise, Error::invalid);
        if self.files.len() > 1 {
            return Err(meant(Error::invalid(
                "a job has one task file; to run a program with arguments, put `--` before it",
            )));
        }
        let TaskFile { spec, service, notes } = TaskFile::read(file, options).map_err(meant)?;
        match service {
            // A pool's file may also hold the job to run on it.
            Some(ServiceSpec { kind: ServiceKind::Pool, .. })
                if self.pool.is_some() && spec.tasks.iter().any(|task| task.run.is_some()) => {}
            Some(ServiceSpec { kind, .. }) => return Err(wrong_command(file, kind)),
            None => {
                for text in &notes {
                    note(text);
                }
            }
        }
        Ok(spec)
    }
}
