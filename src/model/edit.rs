//! Changing a job after its submit.

use std::time::Duration;

use super::error::{Result, require};
use super::ids::JobRef;
use super::plan::Dependency;
use super::resources::GpuRequest;
use super::spec::{JobSpec, Layout};
use super::units::Amount;

/// What to change of a job. What is `None` stays.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edit {
    /// The CPUs to reserve.
    pub cpus: Option<Amount>,
    /// The memory to reserve, in bytes.
    pub memory: Option<u64>,
    /// The GPUs to reserve.
    pub gpus: Option<GpuRequest>,
    /// The time limit, from each attempt's start. Zero takes it away.
    pub timeout: Option<Duration>,
    /// How many of an array's elements may run at once. 0 takes the cap away.
    pub max_running: Option<u32>,
    /// Replaces all that the job waits for.
    pub dependencies: Option<Dependencies>,
}

/// What a job waits for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dependencies {
    /// Jobs that must succeed first.
    pub after: Vec<JobRef>,
    /// Jobs that must end first, in any way.
    pub after_any: Vec<JobRef>,
}

impl Dependencies {
    pub(crate) fn of(all: impl IntoIterator<Item = Dependency>) -> Self {
        let mut sorted = Self::default();
        for Dependency { on, needs_success } in all {
            if needs_success { sorted.after.push(on) } else { sorted.after_any.push(on) }
        }
        sorted
    }
}

impl Edit {
    pub(crate) fn changes_resources(&self) -> bool {
        self.cpus.is_some() || self.memory.is_some() || self.gpus.is_some()
    }

    pub(crate) fn apply(&self, mut spec: JobSpec) -> Result<JobSpec> {
        spec = self.cpus.into_iter().fold(spec, JobSpec::cpus);
        spec = self.memory.into_iter().fold(spec, JobSpec::memory);
        spec = self.gpus.clone().into_iter().fold(spec, JobSpec::gpus);
        if let Some(timeout) = self.timeout {
            spec = spec.each_task(|task| task.timeout = Some(timeout).filter(|timeout| !timeout.is_zero()));
        }
        if let Some(most) = self.max_running {
            require(matches!(spec.layout, Layout::Array(_)), || "--max-running is for an array or a sweep".into())?;
            spec = spec.max_running(most);
        }
        if let Some(Dependencies { after, after_any }) = self.dependencies.clone() {
            spec = JobSpec { after, after_any, ..spec };
        }
        Ok(spec)
    }
}
