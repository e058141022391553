//! One task of a job, with its options.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::enforcement::Reserved;
use super::environment::Environment;
use super::error::{Error, Result, at_most, require};
use super::input::Stdin;
use super::redirects::Redirects;
use super::resources::Resources;
use super::storage::Storage;
use super::text::{OsText, shell_word, shorten};
use super::time::{brief, optional_seconds, seconds};
use super::units::format_size;
use super::warning::Warning;
use super::{limits, named_enum};

/// How long processes have between TERM and KILL, unless told otherwise.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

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
    /// Files to copy at submit, which the task alone sees at their destinations.
    pub mounts: Vec<Mount>,
    /// Buckets and lasting folders to put in place before the task starts. A mount within one goes into it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub storage: Vec<Storage>,
    /// The image of a container to run `setup` and `run` in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// It expects something at a path that only it can see, though it has no mounts, storage or image.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) needs_own_view: bool,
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
    /// The job is cancelled if none of it has started this long after its submit.
    #[serde(with = "optional_seconds", rename = "start_within_seconds", skip_serializing_if = "Option::is_none")]
    pub start_within: Option<Duration>,
    /// The time between TERM and KILL.
    #[serde(with = "seconds", rename = "grace_seconds")]
    pub grace: Duration,
    /// Who gets TERM. The agent's setting replaces `Auto`, unless the job's `kill_mode` chose it.
    pub kill_mode: KillMode,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_chosen_kill_mode: bool,
    #[serde(skip_serializing_if = "Redirects::is_empty")]
    pub(crate) redirects: Redirects,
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
            storage: Vec::new(),
            image: None,
            needs_own_view: false,
            cwd: None,
            resources: Resources::default(),
            fallbacks: Vec::new(),
            nodes: 1,
            timeout: None,
            grace: DEFAULT_GRACE,
            kill_mode: KillMode::default(),
            has_chosen_kill_mode: false,
            redirects: Redirects::default(),
            start_within: None,
            warn: None,
            log_limit: None,
            leftovers: Leftovers::default(),
            retry: RetryPolicy::default(),
            auxiliary: None,
        }
    }
}

/// The options that only a task's worker acts on, and that came after its protocol's first fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerOptions {
    pub warn: Option<Warning>,
    pub log_limit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Reserved>,
    /// The UUIDs of the GPUs that other agents must not hand out meanwhile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_claims: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Stdin>,
    /// What its values add to its record, for its user's cap.
    #[serde(skip_serializing_if = "super::job::is_zero")]
    pub values_bytes: u64,
    /// Where a copy of the log goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
}

impl TaskSpec {
    pub(crate) fn worker_options(&self, enforces: bool) -> WorkerOptions {
        // On several nodes, what runs here is only their driver.
        let reserved = Reserved::of(&self.resources, enforces).filter(|_| self.nodes == 1);
        WorkerOptions { warn: self.warn, log_limit: self.log_limit, reserved, ..WorkerOptions::default() }
    }

    pub(crate) fn reads_bashrc(&self) -> bool {
        self.skypilot
    }

    /// Whether it sees other files than the machine's, which must be set up before it and taken down after it.
    pub(crate) fn has_own_files(&self) -> bool {
        !self.mounts.is_empty() || !self.storage.is_empty() || self.image.is_some() || self.needs_own_view
    }

    pub(crate) fn has_storage_around(&self, mount: &Mount) -> bool {
        self.storage.iter().any(|storage| storage.covers(mount.destination.as_path()))
    }

    /// Checks the options that have a range, or that depend on each other.
    pub(crate) fn check_options(&self) -> Result<()> {
        at_most("the number of nodes", self.nodes as usize, limits::NODES)?;
        require(self.nodes > 0, || "a job needs at least one node".into())?;
        at_most("the number of a task's storage mounts", self.storage.len(), limits::STORAGE_MOUNTS)?;
        for (position, storage) in self.storage.iter().enumerate() {
            storage.check()?;
            let within =
                self.mounts.iter().find(|mount| storage.is_remote() && storage.covers(mount.destination.as_path()));
            if let Some(Mount { destination, .. }) = within {
                return Err(Error::invalid(format_args!(
                    "the file at {destination} would be uploaded to the bucket around it; mount it elsewhere"
                )));
            }
            let is_same = |other: &Storage| other.destination.as_path() == storage.destination.as_path();
            require(!self.storage[..position].iter().any(is_same), || {
                format!("two mounts are at {}; give each a path of its own", storage.destination)
            })?;
        }
        if let Some(image) = &self.image {
            let is_name = image.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '{') && image.len() <= 1024;
            require(is_name && image.bytes().all(|byte| byte.is_ascii_graphic()), || {
                format!("{:?} cannot name an image; write one such as ubuntu:24.04", shorten(image, 100))
            })?;
        }
        let is_usual = matches!(self.kill_mode, KillMode::Auto | KillMode::Tree)
            && self.leftovers != Leftovers::Wait
            && (self.warn, self.auxiliary) == (None, None);
        require(self.nodes == 1 || is_usual, || {
            "a gang's whole tree ends with it, so it takes no kill mode, warning or leftovers, and cannot be auxiliary"
                .into()
        })?;
        at_most("the number of retries", self.retry.retries as usize, limits::RETRIES as usize)?;
        let codes = self.retry.only_on.len() + self.retry.always_on.len();
        at_most("the number of exit codes to retry on", codes, limits::EXIT_CODES)?;
        for resources in self.fallbacks.iter().chain([&self.resources]) {
            let model = resources.gpus.as_ref().and_then(|gpus| gpus.model()).unwrap_or_default();
            at_most("the length of a GPU's model", model.len(), limits::NAME_BYTES)?;
        }
        require(self.timeout.is_none_or(|timeout| !timeout.is_zero()), || {
            "a time limit of 0 would end the job at once; leave it out for no limit".into()
        })?;
        if let Some(warning) = self.warn {
            require(self.timeout.is_some_and(|timeout| timeout > warning.before()), || {
                format!(
                    "the warning {warning} needs a time limit of more than {}; give one with --timeout",
                    brief(warning.before())
                )
            })?;
        }
        require(self.log_limit.is_none_or(|limit| limit >= limits::LEAST_LOG_LIMIT), || {
            format!("a log limit must be at least {}; leave it out for none", format_size(limits::LEAST_LOG_LIMIT))
        })?;
        let mut durations = [self.timeout, self.start_within, self.auxiliary, Some(self.grace), Some(self.retry.delay)]
            .into_iter()
            .flatten();
        require(durations.all(|duration| duration <= limits::LONGEST_DURATION), || {
            "a duration is over ten years".into()
        })
    }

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
        /// Each in turn: first the programs that handle it, then their helpers and what started them.
        #[default]
        Auto = "auto",
        /// Every descendant at once.
        Tree = "tree",
        /// The job's process group only, for launchers that pass signals on themselves.
        Group = "group",
        /// The programs that handle it, while the script around them goes on.
        Main = "main",
    }
}

named_enum! {
    /// What happens to processes that outlive the main one.
    #[derive(Default)]
    Leftovers, "a policy for leftovers" {
        /// They are waited for if the script ends by starting them with `&`, and are ended otherwise.
        #[default]
        Auto = "auto",
        /// They get TERM, the grace period, then KILL.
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

impl RetryPolicy {
    /// The wait after this many attempts.
    pub(crate) fn backoff(&self, attempts: usize) -> Duration {
        const LONGEST: Duration = Duration::from_secs(300);
        let doubled = self.delay.saturating_mul(1 << attempts.saturating_sub(1).min(20));
        doubled.min(LONGEST.max(self.delay)).min(limits::LONGEST_DURATION)
    }
}
