//! What a job may ask of the machine's autostop.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::named_enum;
use super::time::seconds;

named_enum! {
    /// What keeps the machine awake.
    #[derive(Default)]
    WaitFor, "something to wait for" {
        /// Unfinished jobs, and SSH sessions with a terminal.
        #[default]
        JobsAndSsh = "jobs-and-ssh",
        /// Unfinished jobs.
        Jobs = "jobs",
        /// Nothing: the time counts from when autostop was set.
        Nothing = "none",
    }
}

named_enum! {
    /// A way for the machine to go away.
    HookEvent, "a hook event" {
        /// It is stopped, and keeps its disk.
        Stop = "stop",
        /// Its provider takes it back.
        Preemption = "preemption",
        /// It is deleted.
        Down = "down",
    }
}

/// When and how to stop the machine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AutostopRule {
    /// How long it must be idle.
    #[serde(with = "seconds", rename = "idle_seconds")]
    pub idle: Duration,
    /// What counts as busy.
    pub wait_for: WaitFor,
    /// Whether to delete the machine rather than stop it.
    pub down: bool,
    /// Bash that does it. By default, the last one given, or the one in the settings.
    pub stop_command: Option<String>,
}

impl AutostopRule {
    /// Stops the machine once it has been idle this long.
    pub fn after(idle: Duration) -> Self {
        Self { idle, ..Self::default() }
    }
}

/// A change to the machine's autostop.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AutostopChange {
    /// Turns it off.
    Off,
    /// Sets it, and starts the countdown afresh.
    Set(AutostopRule),
}

/// Bash to run before the machine goes away.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hook {
    /// The script. It finds the event in `SKYPILOT_HOOK_EVENT`.
    pub run: String,
    /// When to run it.
    pub events: Vec<HookEvent>,
    /// Its time limit.
    #[serde(with = "seconds", rename = "timeout_seconds")]
    pub timeout: Duration,
}

impl Hook {
    /// A hook for every event, with an hour to run.
    pub fn new(run: impl Into<String>) -> Self {
        Self { run: run.into(), events: HookEvent::ALL.to_vec(), timeout: Duration::from_secs(3600) }
    }
}
