//! Attempts that wait for Ray before they begin: gangs, and local jobs that need GPUs.
//!
//! Such an attempt is in flight, with a worker and a driver, while its job still reads as pending.

use super::Table;
use crate::model::ids::{AttemptId, JobId, JobRef};
use crate::model::plan::{GANGS, Plan};
use crate::model::task::Report;
use crate::model::text::counted;

impl Table {
    pub(super) fn next_gang(&self) -> Option<JobId> {
        self.pools.first_waiting(GANGS).filter(|_| self.has_ray && self.placing.is_none())
    }

    /// What the member must first get from Ray, as the reason that it waits.
    pub(super) fn asks_ray_for(&self, plan: &Plan, index: u32) -> Option<String> {
        let task = plan.task(index);
        let gpus = task.resources.wanted_gpus().filter(|_| self.has_ray && plan.pool.is_none());
        match (task.nodes, gpus) {
            (2.., _) => {
                Some(format!("waiting for Ray to free {} with {}", counted(task.nodes, "node"), task.resources))
            }
            (_, gpus) => gpus.map(|gpus| format!("waiting for Ray to free {} of this machine", gpus.described())),
        }
    }

    /// Whether anything must run after the attempt, however it ends.
    pub fn has_cleanup(&self, job: JobRef) -> bool {
        let index = job.member.unwrap_or(0);
        let plan = self.jobs.get(&job.id).map(|live| &live.plan);
        plan.is_some_and(|plan| plan.task(index).has_cleanup || self.asks_ray_for(plan, index).is_some())
    }

    pub fn report(&mut self, attempt: AttemptId, report: &Report) {
        self.change_attempt(attempt, false, |member| member.take_in(report));
    }
}
