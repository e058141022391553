//! Setting up an agent.

use std::path::PathBuf;
use std::sync::Arc;

use super::settings::Settings;
use super::{Event, threads};
use crate::actors::facade::policy::Policy;
use crate::agent::{Agent, Reloads};
use crate::model::error::Result;
use crate::model::resources::Gpu;
use crate::model::units::Amount;

/// Sets up an [`Agent`]. It reads no settings file unless given [`Settings::load`].
#[derive(Default)]
#[must_use]
pub struct AgentBuilder {
    pub(super) home: Option<PathBuf>,
    pub(super) settings: Settings,
    pub(super) worker_program: Option<PathBuf>,
    pub(super) policy: Option<Arc<dyn Policy>>,
    pub(super) events: Vec<Event>,
    pub(super) job_open_files: Option<u64>,
    pub(super) is_shared: bool,
    pub(super) reloads: Arc<Reloads>,
}

impl Agent {
    /// Begins to set one up.
    pub fn builder() -> AgentBuilder {
        AgentBuilder::default()
    }
}

impl AgentBuilder {
    /// The state directory; by default, the one that the `headlet` command uses.
    pub fn home(self, home: impl Into<PathBuf>) -> Self {
        Self { home: Some(home.into()), ..self }
    }

    /// Replaces all settings.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// The CPUs to hand out, instead of those detected.
    pub fn cpus(mut self, cpus: impl Into<Amount>) -> Self {
        self.settings.cpus = Some(cpus.into());
        self
    }

    /// The GPUs to hand out, by id, instead of those detected.
    pub fn gpus(mut self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.gpus = Some(ids.into_iter().map(Gpu::new).collect());
        self
    }

    /// The program that workers are started from, if not this one: `headlet`, or any whose `main`
    /// begins with [`init`](crate::init). Tests need this, having no `main` of their own.
    pub fn worker_program(self, program: impl Into<PathBuf>) -> Self {
        Self { worker_program: Some(program.into()), ..self }
    }

    /// The admin policy. It replaces one named in the settings.
    pub fn policy(self, policy: impl Policy) -> Self {
        Self { policy: Some(Arc::new(policy)), ..self }
    }

    /// Adds a periodic event.
    pub fn event(mut self, event: Event) -> Self {
        self.events.push(event);
        self
    }

    /// The soft limit on open files for jobs, for a host that has raised its own. The agent needs
    /// one descriptor for each running job.
    pub fn job_open_files(self, limit: u64) -> Self {
        Self { job_open_files: Some(limit), ..self }
    }

    /// One agent for every user. It is not for embedders, whose handlers were not written to run beside root.
    pub(crate) fn shared(self, is_shared: bool) -> Self {
        Self { is_shared, ..self }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn reloads(self, reloads: &Arc<Reloads>) -> Self {
        Self { reloads: Arc::clone(reloads), ..self }
    }

    /// Starts the agent on threads of its own, and adopts the jobs that the last one left.
    ///
    /// It blocks for the few milliseconds that this takes, and may be called inside a runtime.
    pub fn start(self) -> Result<Agent> {
        threads::start(self)
    }
}

impl std::fmt::Debug for AgentBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AgentBuilder").field("home", &self.home).field("events", &self.events).finish_non_exhaustive()
    }
}
