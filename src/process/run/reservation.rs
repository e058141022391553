//! What a task reserves: claiming its GPUs, measuring its memory, and keeping it to its limits.

use std::time::{Duration, Instant};

use super::{RunningTask, WorkerContext};
use crate::model::enforcement::{Overrun, Reserved};
use crate::model::task::End;
use crate::model::task_spec::KillMode;
use crate::model::units::MIB;
use crate::process::controllers::TaskGroup;
use crate::process::ending::Ending;
use crate::process::memory::MemoryWatch;
use crate::process::{gpu_claims, program};

/// Less is not worth waking the agent for.
const LEAST_GROWTH_TOLD: u64 = 16 * MIB;

impl RunningTask {
    pub(super) fn claim_gpus(&mut self, context: &WorkerContext) -> Result<(), End> {
        let taken = gpu_claims::take(&self.task.options.gpu_claims, &context.claimant);
        self.gpu_claims =
            taken.map_err(|error| End::NeverStarted { problem: Some(format!("cannot claim its GPU: {error}")) })?;
        Ok(())
    }

    pub(super) fn set_limits(&mut self, context: &WorkerContext) -> Result<(), End> {
        let enforced = self.task.options.reserved.filter(|reserved| reserved.is_enforced);
        if let Some((reserved, cgroup)) = enforced.zip(context.cgroup.as_ref().filter(|_| context.has_controllers)) {
            let group = TaskGroup::create(cgroup, reserved)
                .map_err(|error| program::cannot("set the job's limits", &error, 1))?;
            self.cgroup = Some(group);
        }
        let limit = enforced.and_then(Reserved::memory_limit).filter(|_| self.cgroup.is_none());
        self.memory = self.task.is_durable().then(|| MemoryWatch::begin(limit));
        Ok(())
    }

    pub(super) fn watch_memory(&mut self) {
        let Some(watch) = self.memory.as_mut().filter(|watch| watch.due <= Instant::now()) else { return };
        watch.look();
        let (used, limit) = (watch.peak, watch.limit);
        let told = self.told_memory.unwrap_or(0);
        let has_outgrown =
            self.task.options.reserved.is_some_and(|reserved| (told.max(1)..used).contains(&reserved.memory));
        if has_outgrown || used > told + LEAST_GROWTH_TOLD.max(told / 8) {
            self.told_memory = Some(used);
            self.announce();
        }
        let is_passed = |&limit: &u64| used > limit;
        let escaped = || self.cgroup.as_ref().is_some_and(TaskGroup::has_lost_a_process);
        let kernels_limit = self.task.options.reserved.and_then(Reserved::memory_limit);
        if let Some(limit) = limit.filter(is_passed).or(kernels_limit.filter(is_passed).filter(|_| escaped())) {
            // A clean-up starts afresh.
            self.outcome.usage.peak_memory = self.outcome.usage.peak_memory.max(used);
            self.memory = Some(MemoryWatch::begin(Some(limit)));
            self.end_for_memory(Overrun { limit, used });
        }
    }

    /// Asks the cgroup, if there is one, whether the kernel has ended the task.
    pub(super) fn note_overrun(&mut self) {
        let limit = self.task.options.reserved.and_then(Reserved::memory_limit);
        if let Some(limit) = limit.filter(|_| self.cgroup.as_ref().is_some_and(TaskGroup::has_overrun)) {
            self.outcome.usage.peak_memory = self.outcome.usage.peak_memory.max(limit);
            self.outcome.overrun.get_or_insert(Overrun { limit, used: limit });
        }
    }

    /// There is no grace period, in which it would take its neighbours' memory.
    fn end_for_memory(&mut self, overrun: Overrun) {
        if self.end.is_none() {
            self.outcome.overrun.get_or_insert(overrun);
        }
        match &mut self.ending {
            Some(ending) => ending.shorten_grace(Duration::ZERO),
            None => self.ending = Some(Ending::begin(&self.tree(), self.job, KillMode::Tree, Duration::ZERO)),
        }
    }
}
