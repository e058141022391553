//! A pool's idle workers leave for other users' jobs, and come back when the pool has a job that waits.

use super::{Replica, ReplicaState, Service, World};
use crate::model::text::counted;

impl Service {
    /// Whether its size depends on how many jobs wait for it.
    pub fn follows_demand(&self) -> bool {
        self.scales() || self.given_way > 0
    }

    pub(super) fn give_way(&mut self, world: &impl World) {
        // A replacement that came any sooner would be handed what the worker has only just given up.
        let is_leaving =
            |worker: &Replica| !worker.state.is_active() && !worker.job.is_some_and(|job| world.is_busy(job));
        let have_left = !self.replicas.iter().any(is_leaving);
        if self.given_way > 0 && world.demand() > 0 && have_left && world.vacated().is_empty() {
            self.given_way = 0;
        }
        for worker in self.replicas.iter_mut().filter(|worker| worker.state == ReplicaState::Ready) {
            if worker.job.is_some_and(|job| world.is_in_the_way(job)) {
                worker.retire();
                self.given_way += 1;
            }
        }
    }

    pub(super) fn why_smaller(&self) -> Option<String> {
        let workers = counted(self.given_way, "idle worker");
        (self.given_way > 0)
            .then(|| format!("{workers} gave way to another user's job; the pool grows again when a job waits for it"))
    }
}
