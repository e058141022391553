//! What a user submits.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::array::ArraySpec;
use super::autostop::{AutostopChange, Hook};
use super::caller::ProcessSettings;
use super::environment::Environment;
use super::ids::JobRef;
use super::resources::{GpuRequest, Resources};
use super::steering::Steering;
use super::text::{OsText, shell_word};
use super::time::{optional_seconds, seconds};
use super::units::Amount;
use super::warning::Warning;
use super::{limits, named_enum};

/// How long processes have between TERM and KILL, unless told otherwise.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// A job: one task, an array of one task, or a pipeline of several.
///
/// The methods that set a task's options apply to every task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobSpec {
    /// A name to show beside the id.
    pub name: Option<String>,
    /// What to run.
    pub tasks: Vec<TaskSpec>,
    /// How the tasks are arranged.
    pub layout: Layout,
    /// Where to run; by default, the caller's directory.
    pub cwd: Option<OsText>,
    /// The environment to start from; by default, the caller's.
    pub base_env: Option<Environment>,
    /// The file creation mask; by default, the caller's.
    pub umask: Option<u32>,
    /// The caller's limits, niceness and cores, if the caller is another process than the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) caller: Option<ProcessSettings>,
    /// Higher starts sooner.
    pub priority: i32,
    /// Jobs that must succeed first.
    pub after: Vec<JobRef>,
    /// Jobs that must end first, in any way.
    pub after_any: Vec<JobRef>,
    /// A second submit with the same key returns the first job and makes no other.
    pub idempotency_key: Option<String>,
    /// Tags for the user's own purposes.
    pub labels: BTreeMap<String, String>,
    /// A change to the machine's autostop, made once the job is accepted.
    pub autostop: Option<AutostopChange>,
    /// Hooks that replace the machine's, once the job is accepted.
    pub hooks: Vec<Hook>,
    /// The pool whose workers it runs on, with what they hold.
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Steering::is_unused")]
    pub(crate) steering: Steering,
}

/// How a job's tasks are arranged.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// One task, run once.
    #[default]
    Single,
    /// One task, run once for each index.
    Array(ArraySpec),
    /// Each task starts when the one before it has succeeded.
    Serial,
    /// All tasks run side by side.
    Parallel,
}

/// One thing to run, and how.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TaskSpec {
    /// The task's name within a pipeline.
    pub name: Option<String>,
    /// Bash to run first. What it starts lives until the task ends.
    pub setup: Option<OsText>,
    /// The work itself.
    pub run: Option<Command>,
    /// Bash to run last, however the task ended: for work handed to another daemon.
    pub cleanup: Option<OsText>,
    /// Bash to run on each change of state.
    pub event_callback: Option<OsText>,
    /// Gives scripts what SkyPilot's do: `~/.bashrc` and the `SKYPILOT_*` variables.
    pub skypilot: bool,
    /// Runs scripts under `set -euo pipefail`.
    pub strict: bool,
    /// Variables to add to the job's base environment.
    pub env: Environment,
    /// Variables whose values are erased from the store once the job is final.
    pub secrets: Environment,
    /// A directory to copy at submit, and run in.
    pub workdir: Option<Workdir>,
    /// Files to copy at submit, and put in place before the task starts.
    pub mounts: Vec<Mount>,
    /// Where this task runs, if not in the job's directory.
    pub cwd: Option<OsText>,
    /// What to reserve.
    pub resources: Resources,
    /// What to reserve instead, in order, if this machine can never give `resources`.
    pub fallbacks: Vec<Resources>,
    /// Above 1, the task runs on that many nodes of the Ray cluster at once, each with those resources.
    pub nodes: u32,
    /// The time limit of each attempt.
    #[serde(with = "optional_seconds", rename = "timeout_seconds")]
    pub timeout: Option<Duration>,
    /// The time between TERM and KILL.
    #[serde(with = "seconds", rename = "grace_seconds")]
    pub grace: Duration,
    /// Who gets TERM. The agent's setting replaces `Tree`, unless [`JobSpec::kill_mode`] chose it.
    pub kill_mode: KillMode,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_chosen_kill_mode: bool,
    /// A signal to send before the time limit.
    pub warn: Option<Warning>,
    /// The most bytes of its log to keep. Older ones are dropped.
    pub log_limit: Option<u64>,
    /// What happens to processes that outlive the main one.
    pub leftovers: Leftovers,
    /// When to run it again.
    pub retry: RetryPolicy,
    /// In a parallel pipeline: the task only serves the others, and is ended this long after them.
    #[serde(with = "optional_seconds", rename = "auxiliary_seconds")]
    pub auxiliary: Option<Duration>,
}

impl Default for TaskSpec {
    fn default() -> Self {
        Self {
            name: None,
            setup: None,
            run: None,
            cleanup: None,
            event_callback: None,
            skypilot: false,
            strict: false,
            env: Environment::default(),
            secrets: Environment::default(),
            workdir: None,
            mounts: Vec::new(),
            cwd: None,
            resources: Resources::default(),
            fallbacks: Vec::new(),
            nodes: 1,
            timeout: None,
            grace: DEFAULT_GRACE,
            kill_mode: KillMode::default(),
            has_chosen_kill_mode: false,
            warn: None,
            log_limit: None,
            leftovers: Leftovers::default(),
            retry: RetryPolicy::default(),
            auxiliary: None,
        }
    }
}

impl TaskSpec {
    /// The kill mode, unless it is left to the agent's setting.
    pub(crate) fn chosen_kill_mode(&self) -> Option<KillMode> {
        Some(self.kill_mode).filter(|&mode| self.has_chosen_kill_mode || mode != KillMode::default())
    }
}

/// A program with exact arguments, or a script for bash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Command {
    /// A program and its arguments. No shell sees them.
    Argv(Vec<OsText>),
    /// A script for bash.
    Shell(OsText),
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Argv(argv) => f.write_str(&argv.iter().map(shell_word).collect::<Vec<_>>().join(" ")),
            Self::Shell(script) => f.write_str(script.to_string().trim()),
        }
    }
}

/// Where a task's files come from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Workdir {
    /// A local directory.
    Path(OsText),
    /// A git repository.
    #[non_exhaustive]
    Git {
        /// What `git clone` takes.
        url: String,
        /// A branch, tag or commit.
        reference: Option<String>,
    },
}

impl Workdir {
    /// A git repository, at this branch, tag or commit; by default, at its head.
    pub fn git(url: impl Into<String>, reference: Option<&str>) -> Self {
        Self::Git { url: url.into(), reference: reference.map(Into::into) }
    }
}

/// A local file or directory that a task expects at another path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mount {
    /// Where it is.
    pub source: OsText,
    /// Where the task expects it: an absolute path, or one within the task's directory.
    pub destination: OsText,
}

impl Mount {
    /// Puts a copy of `source` at `destination`.
    pub fn new(source: impl Into<OsText>, destination: impl Into<OsText>) -> Self {
        Self { source: source.into(), destination: destination.into() }
    }
}

named_enum! {
    /// Which processes get TERM. The final KILL covers the whole tree either way.
    #[derive(Default)]
    KillMode, "a kill mode" {
        /// Every descendant.
        #[default]
        Tree = "tree",
        /// The job's process group only, for launchers that pass signals on themselves.
        Group = "group",
        /// The user's program alone: neither its children, nor the shells and filters around it.
        Main = "main",
    }
}

named_enum! {
    /// What happens to processes that outlive the main one.
    #[derive(Default)]
    Leftovers, "a policy for leftovers" {
        /// They get TERM, the grace period, then KILL.
        #[default]
        Kill = "kill",
        /// The job lasts until they end.
        Wait = "wait",
    }
}

/// When a task that did not succeed runs again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RetryPolicy {
    /// How many more attempts it may have.
    pub retries: u32,
    /// The wait before the first of them. It doubles each time, up to five minutes.
    #[serde(with = "seconds", rename = "delay_seconds")]
    pub delay: Duration,
    /// If not empty, only these exit codes are retried. A lost attempt always is.
    pub only_on: Vec<i32>,
    /// Like a code in `only_on`, for an attempt that reached its time limit.
    pub only_on_timeout: bool,
    /// Exit codes that are retried without using up `retries`.
    pub always_on: Vec<i32>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            retries: 0,
            delay: Duration::from_secs(1),
            only_on: Vec::new(),
            only_on_timeout: false,
            always_on: Vec::new(),
        }
    }
}

impl JobSpec {
    /// A job that runs a bash script.
    pub fn shell(script: impl Into<OsText>) -> Self {
        Self::running(Command::Shell(script.into()))
    }

    /// A job that runs a program with exactly these arguments.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<OsText>>) -> Self {
        Self::running(Command::Argv(argv.into_iter().map(Into::into).collect()))
    }

    fn running(command: Command) -> Self {
        Self { tasks: vec![TaskSpec { run: Some(command), ..TaskSpec::default() }], ..Self::default() }
    }

    /// Names the job.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Runs in this directory.
    pub fn cwd(self, directory: impl Into<OsText>) -> Self {
        Self { cwd: Some(directory.into()), ..self }
    }

    /// Sets the priority.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Runs on a worker of this pool.
    pub fn pool(self, name: impl Into<String>) -> Self {
        Self { pool: Some(name.into()), ..self }
    }

    /// Makes the job an array.
    pub fn array(self, array: ArraySpec) -> Self {
        Self { layout: Layout::Array(array), ..self }
    }

    /// Makes it safe to submit this job again.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    /// Waits for another job to succeed.
    pub fn after(mut self, job: impl Into<JobRef>) -> Self {
        self.after.push(job.into());
        self
    }

    /// Waits for another job to end.
    pub fn after_any(mut self, job: impl Into<JobRef>) -> Self {
        self.after_any.push(job.into());
        self
    }

    /// Changes any option of every task.
    pub fn each_task(mut self, change: impl FnMut(&mut TaskSpec)) -> Self {
        self.tasks.iter_mut().for_each(change);
        self
    }

    /// Sets a variable.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.each_task(|task| task.env.set(&name, &value))
    }

    /// Sets a variable whose value is erased from the store once the job is final.
    pub fn secret(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.each_task(|task| task.secrets.set(&name, &value))
    }

    /// Reserves CPUs.
    pub fn cpus(self, cpus: impl Into<Amount>) -> Self {
        let cpus = cpus.into();
        self.each_choice(|resources| resources.cpus = cpus)
    }

    /// Reserves memory, in bytes.
    pub fn memory(self, bytes: u64) -> Self {
        self.each_choice(|resources| resources.memory = bytes)
    }

    /// Reserves GPUs.
    pub fn gpus(self, gpus: impl Into<GpuRequest>) -> Self {
        let gpus = gpus.into();
        self.each_choice(|resources| resources.gpus = Some(gpus.clone()))
    }

    fn each_choice(self, change: impl Fn(&mut Resources)) -> Self {
        self.each_task(|task| std::iter::once(&mut task.resources).chain(&mut task.fallbacks).for_each(&change))
    }

    /// Runs on this many nodes at once.
    pub fn nodes(self, nodes: u32) -> Self {
        self.each_task(|task| task.nodes = nodes)
    }

    /// Limits the time of each attempt.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.each_task(|task| task.timeout = Some(timeout))
    }

    /// Sets the time between TERM and KILL.
    pub fn grace(self, grace: Duration) -> Self {
        self.each_task(|task| task.grace = grace)
    }

    /// Says who gets TERM, whatever the agent's setting is.
    pub fn kill_mode(self, mode: KillMode) -> Self {
        self.each_task(|task| {
            task.kill_mode = mode;
            task.has_chosen_kill_mode = true;
        })
    }

    /// Allows this many more attempts.
    pub fn retries(self, retries: u32) -> Self {
        self.each_task(|task| task.retry.retries = retries)
    }

    /// The task that the member with this index runs.
    pub(crate) fn task_of(&self, member: Option<u32>) -> Option<&TaskSpec> {
        self.tasks.get(self.layout.task_position(member.unwrap_or(0)))
    }
}

impl Layout {
    pub(crate) fn task_position(&self, index: u32) -> usize {
        if self.is_pipeline() { index as usize } else { 0 }
    }

    pub(crate) fn is_pipeline(&self) -> bool {
        matches!(self, Self::Serial | Self::Parallel)
    }
}

impl RetryPolicy {
    /// The wait after this many attempts.
    pub(crate) fn backoff(&self, attempts: usize) -> Duration {
        const LONGEST: Duration = Duration::from_secs(300);
        let doubled = self.delay.saturating_mul(1 << attempts.saturating_sub(1).min(20));
        doubled.min(LONGEST.max(self.delay)).min(limits::LONGEST_DURATION)
    }
}
