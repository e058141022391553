//! What a worker is told to do, and how it went. These cross between versions of the binary, so
//! fields are only ever added, with defaults.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::caller::{ProcessSettings, TiedTo};
use super::enforcement::Overrun;
use super::environment::Environment;
use super::ids::TaskId;
use super::job::{Rank, Usage};
use super::task_spec::{KillMode, Leftovers, WorkerOptions};
use super::text::OsText;
use super::time::Timestamp;
use super::user::Account;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub work: Work,
    /// Where output is appended. Without one, the worker's own stdio is passed on.
    pub log: Option<OsText>,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    pub kill_mode: KillMode,
    pub leftovers: Leftovers,
    /// The file that `log` is to be a link to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_target: Option<OsText>,
    /// See [`ControllerOptions::guest_mark`](super::controller::ControllerOptions::guest_mark).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_mark: Option<String>,
    /// See [`ControllerOptions::spares_leftovers`](super::controller::ControllerOptions::spares_leftovers).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spares_leftovers: bool,
    #[serde(default)]
    pub options: WorkerOptions,
}

impl Task {
    /// A task with no log and no time limit, whose whole tree ends with its main process.
    pub fn new(id: TaskId, work: Work, grace: Duration) -> Self {
        let (kill_mode, leftovers) = Default::default();
        Self {
            id,
            work,
            log: None,
            timeout: None,
            grace,
            kill_mode,
            leftovers,
            log_target: None,
            guest_mark: None,
            spares_leftovers: false,
            options: WorkerOptions::default(),
        }
    }

    /// A job is recorded on disk and outlives the agent; a request does neither.
    pub fn is_durable(&self) -> bool {
        matches!(self.id, TaskId::Job(_))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Programs(Programs),
    Call(Call),
}

impl Work {
    /// Whom it runs as, if not the worker's own user.
    pub fn account(&self) -> Option<&Account> {
        match self {
            Self::Programs(Programs { account, .. }) | Self::Call(Call { account, .. }) => account.as_ref(),
        }
    }
}

/// Programs to run one after another, for as long as they succeed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Programs {
    pub cwd: OsText,
    pub umask: Option<u32>,
    pub steps: Vec<Step>,
    /// Each runs once the tree is empty, whatever happened before.
    pub cleanups: Vec<Step>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub closing: Option<Box<Closing>>,
    /// Where a step may leave a [`StepReport`]. It is read when a step ends, or sends the worker USR1.
    pub report: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<ProcessSettings>,
    /// While there is no agent, the worker cancels the task when this ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tied_to: Option<Box<TiedTo>>,
    /// Variables that get a port which is the task's own while it runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub port_variables: Vec<String>,
    /// Variables that name a temporary folder of the caller's, which may be gone by now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folder_variables: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<Account>,
}

impl Programs {
    pub fn of_one(step: Step, cwd: OsText) -> Self {
        Self {
            cwd,
            umask: None,
            steps: vec![step],
            cleanups: Vec::new(),
            closing: None,
            report: None,
            caller: None,
            tied_to: None,
            port_variables: Vec::new(),
            folder_variables: Vec::new(),
            account: None,
        }
    }
}

/// The very last step, which takes as long as it needs. The task's attendants are spared until it is over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Closing {
    pub step: Step,
    /// What the job's status says meanwhile.
    pub activity: Option<String>,
    /// Why the job has failed, should this step not succeed.
    pub failure: Option<String>,
}

impl Closing {
    /// If the step is killed, it runs once more with this set, and must then wait for nothing.
    pub const CUT_SHORT: &str = "HEADLET_CUT_SHORT";
}

/// The steps that end a task on another machine, as JSON in [`Self::VARIABLE`] for the worker there.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LastSteps {
    pub cleanups: Vec<Step>,
    pub closing: Option<Box<Closing>>,
}

impl LastSteps {
    pub const VARIABLE: &str = "HEADLET_LAST_STEPS";
    /// Names a file for the [`Closing::failure`], should it come to that.
    pub const FAILURE_FILE: &str = "HEADLET_UNCLOSED";
}

/// What a step that works through others knows better than its exit code can say. It is JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepReport {
    pub phase: Option<Phase>,
    /// The GPUs that later steps are to see.
    pub gpus: Option<Vec<String>>,
    pub ranks: Vec<Rank>,
    /// Replaces the reason for a failure.
    pub failure: Option<String>,
    /// Is added to any reason.
    pub warning: Option<String>,
    /// What is going on, if not the work itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity: Option<String>,
    /// The failure of a closing step elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unclosed: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    pub argv: Vec<OsText>,
    pub env: Environment,
}

impl Step {
    /// Tells a clean-up that the task's processes have no grace period left.
    pub const FORCED: &str = "HEADLET_FORCED";
    /// Tells a step that starts after a forced cancel how long it has.
    pub const SECONDS_LEFT: &str = "HEADLET_SECONDS_LEFT";
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Waiting for resources that are not the agent's to give. The time limit has not begun.
    Place,
    Setup,
    #[default]
    Run,
    /// A clean-up that ends the task's processes elsewhere. It has their grace period, and if that has
    /// been used up or is cut short, it runs with `HEADLET_FORCED` set.
    Release,
}

impl Phase {
    pub fn counts_towards_time_limit(self) -> bool {
        self != Self::Place
    }

    /// Whether a clean-up that had to be killed runs once more, without a grace period.
    pub fn must_complete(self) -> bool {
        self == Self::Release
    }
}

/// A call of a named handler, with JSON for its input.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub handler: String,
    pub input: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<Account>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum HandlerReply {
    /// JSON.
    Value(String),
    Failed(String),
    Panicked(String),
}

/// A step has its first process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub phase: Phase,
    pub pid: i32,
    pub log_offset: u64,
    /// The most that the tree has held so far. A worker says all this again when that has grown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_memory: Option<u64>,
}

/// A process that KILL has not ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survivor {
    pub pid: i32,
    pub name: String,
}

impl std::fmt::Display for Survivor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "pid {} ({})", self.pid, self.name)
    }
}

/// How a task went. It exists only once the task's tree is empty.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub end: End,
    pub ended_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    pub phase: Phase,
    /// Set if the task was cut short.
    pub stop: Option<Stop>,
    pub usage: Usage,
    pub log_offset: Option<u64>,
    pub needed_kill: bool,
    /// The worker stays for guests that the task left, and takes no other task.
    #[serde(default)]
    pub has_guests: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Box<StepReport>>,
    /// Bytes that it wrote and the disk had no room for.
    #[serde(default)]
    pub dropped_output: u64,
    /// Bytes that reached its log.
    #[serde(default, skip_serializing_if = "super::job::is_zero")]
    pub logged_output: u64,
    /// Bytes that could not be written to the copy of its log.
    #[serde(default, skip_serializing_if = "super::job::is_zero")]
    pub uncopied_output: u64,
    #[serde(default)]
    pub was_warned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrun: Option<Overrun>,
    /// See [`Closing::failure`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unclosed: Option<String>,
}

impl Outcome {
    pub fn new(end: End, ended_at: Timestamp) -> Self {
        let (phase, usage) = Default::default();
        Self {
            end,
            ended_at,
            started_at: None,
            phase,
            stop: None,
            usage,
            log_offset: None,
            needed_kill: false,
            has_guests: false,
            report: None,
            dropped_output: 0,
            logged_output: 0,
            uncopied_output: 0,
            was_warned: false,
            overrun: None,
            unclosed: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Exited(i32),
    Signaled {
        signal: i32,
        out_of_memory: bool,
    },
    /// The code is the one a shell would give.
    CannotStart {
        code: i32,
        problem: String,
    },
    Replied(HandlerReply),
    /// Provably nothing ran, so the task may be started again. A problem calls for a pause first.
    NeverStarted {
        problem: Option<String>,
    },
    WorkerDied {
        pid: i32,
        signal: Option<i32>,
    },
    Rebooted,
    Unknown {
        problem: String,
    },
}

impl End {
    /// Whether the machine was too short of something to start the task.
    pub fn is_shortage(&self) -> bool {
        matches!(self, Self::NeverStarted { problem: Some(_) })
    }

    /// Whether the worker did not live to tell.
    pub fn is_workers_death(&self) -> bool {
        matches!(self, Self::WorkerDied { .. } | Self::Rebooted | Self::Unknown { .. })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    Cancelled,
    TimedOut(Duration),
    /// The worker itself got TERM, as when the machine shuts down.
    WorkerStopped,
}
