//! Getting what a dead replica held to its replacement, before any other job can take it.

use super::{ReplicaState, Service, ServiceStep, World};
use crate::model::ids::JobId;

impl Service {
    /// Keeps as many vacated places as there are replicas still to be submitted, and gives up the rest.
    pub(super) fn hand_over(&mut self, world: &impl World) -> Vec<ServiceStep> {
        let mut vacated = world.vacated();
        self.handed_over.retain(|job| vacated.contains(job));
        if self.is_unstored && !self.is_closing {
            return Vec::new();
        }
        // It may hear of a vacancy before it hears of the end that made it.
        vacated.retain(|&job| !self.handed_over.contains(&job) && self.replica_with_job(job).is_none());
        let submitted = self.active(true).filter(|replica| replica.job.is_some()).count();
        let wanted = if self.is_closing || self.given_up { 0 } else { self.allowed() };
        vacated.truncate(vacated.len().saturating_sub(wanted.saturating_sub(submitted)));
        self.handed_over.extend(&vacated);
        vacated.into_iter().map(ServiceStep::HandOver).collect()
    }

    /// The jobs of the replicas that wait for their resources.
    pub fn successors(&self) -> Vec<JobId> {
        let waiting = self.active(true).filter(|replica| replica.state == ReplicaState::Pending);
        waiting.filter_map(|replica| replica.job).collect()
    }
}
