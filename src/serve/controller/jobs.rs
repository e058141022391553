//! What the controller has been told of the job table.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use actix::{Context, Handler};

use super::ServiceController;
use crate::actors::supervisor::TableChanged;
use crate::model::explain::{QueueState, with_reason};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobState};
use crate::model::ledger::Ledger;
use crate::model::operation::Operation;
use crate::model::plan::Row;
use crate::model::shares::Holding;
use crate::serve::model::{ReplicaEvent, Room, ServiceSpec, World};

#[derive(Default)]
pub struct KnownJobs {
    /// Those of replicas, while they are unfinished.
    pub rows: HashMap<JobId, Arc<Row>>,
    queue_state: Arc<QueueState>,
    pub has_been_told: bool,
}

impl KnownJobs {
    pub fn waiting_for(&self, pool: &str) -> u64 {
        self.queue_state.pool_queues.get(pool).copied().unwrap_or(0)
    }

    /// An unfinished job, and the one that is running on it.
    pub fn with_tenant(&self, id: JobId) -> Option<(Job, Option<JobRef>)> {
        let row = self.rows.get(&id)?;
        Some((
            with_reason(row.job.clone(), row, &self.queue_state, |_| None),
            self.queue_state.tenants.get(&id).copied(),
        ))
    }
}

impl Handler<TableChanged> for ServiceController {
    type Result = ();

    fn handle(&mut self, TableChanged { rows, queue_state, .. }: TableChanged, ctx: &mut Context<Self>) {
        let is_first = !std::mem::replace(&mut self.jobs.has_been_told, true);
        let before = std::mem::replace(&mut self.jobs.queue_state, Arc::clone(&queue_state));
        let mut affected = BTreeSet::new();
        for row in rows.iter() {
            let Some(name) = row.job.service() else { continue };
            let earlier = match row.job.state.is_final() {
                true => self.jobs.rows.remove(&row.job.id),
                false => self.jobs.rows.insert(row.job.id, Arc::clone(row)),
            };
            if earlier.is_none_or(|earlier| earlier.job.state != row.job.state)
                && let Some(service) = self.services.get_mut(name).map(|managed| &mut managed.service)
                && let Some(replica) = service.replica_with_job(row.job.id)
            {
                service.learn(replica, ReplicaEvent::Job(Box::new(row.job.clone())), (self.peers.clock)());
                affected.insert(name.to_owned());
            }
        }
        for (name, managed) in &self.services {
            let has_new_demand = managed.service.is_pool()
                && (before.pool_queues.get(name) != queue_state.pool_queues.get(name)
                    || before.tenants != queue_state.tenants);
            if is_first || managed.service.waits_for_room || (has_new_demand && managed.service.follows_demand()) {
                affected.insert(name.clone());
            }
        }
        let in_the_way = queue_state.hosts_in_the_way.iter().filter_map(|host| self.jobs.rows.get(host));
        affected.extend(in_the_way.filter_map(|row| row.job.service()).map(String::from));
        for (&job, name) in queue_state.vacated.iter().filter(|(job, _)| !before.vacated.contains_key(job)) {
            match self.services.contains_key(name) {
                true => _ = affected.insert(name.clone()),
                false => drop(self.peers.facade.perform(Operation::HandOver { job, successors: Vec::new() })),
            }
        }
        let handed_over = before.vacated.iter().filter(|(job, _)| !queue_state.vacated.contains_key(job));
        affected.extend(handed_over.map(|(_, name)| name.clone()));
        // A submit can cross its pool's end, and the agent be killed before the submit notices.
        for pool in queue_state.pool_queues.keys().filter(|pool| !self.services.contains_key(*pool)) {
            drop(self.peers.facade.perform(Operation::Variables { pool: pool.clone(), variables: None }));
        }
        for name in affected {
            self.advance(&name, ctx);
        }
    }
}

pub struct KnownWorld<'a> {
    pub jobs: &'a KnownJobs,
    pub name: &'a str,
    pub demand: u64,
    pub has_waiting: bool,
}

impl World for KnownWorld<'_> {
    fn room(&self, version: &ServiceSpec, instead_of: &[JobId]) -> Room {
        let queue_state = &self.jobs.queue_state;
        let mut ledger = queue_state.firm_ledger();
        let mut holding = queue_state.holding(version.replica.owners_key());
        let wanted = version.replica.tasks.first().map(|task| task.resources.clone()).unwrap_or_default();
        let fits = |ledger: &Ledger, holding: Option<Holding>| {
            let capped = holding.and_then(|has| queue_state.caps.against_starting(&has, &wanted, false));
            capped.is_none() && ledger.offer(&wanted, |_| true).is_some()
        };
        if fits(&ledger, holding) {
            return Room::Now;
        }
        for run in instead_of.iter().filter_map(|job| self.jobs.rows.get(job)?.run.as_ref()) {
            ledger.release(&run.grant);
            if let Some(has) = &mut holding {
                has.gpus = has.gpus.saturating_sub(run.grant.gpu_millis());
                has.jobs = has.jobs.saturating_sub(1);
            }
        }
        if fits(&ledger, holding) && !queue_state.paused { Room::InPlace } else { Room::Later }
    }

    fn demand(&self) -> u64 {
        self.demand
    }

    fn has_waiting_requests(&self) -> bool {
        self.has_waiting
    }

    fn vacated(&self) -> Vec<JobId> {
        self.jobs.queue_state.vacated.iter().filter(|(_, name)| *name == self.name).map(|(&job, _)| job).collect()
    }

    fn is_waiting(&self, job: JobId) -> bool {
        self.jobs.rows.get(&job).is_some_and(|row| row.job.state == JobState::Pending)
    }

    fn is_in_the_way(&self, worker: JobId) -> bool {
        self.jobs.queue_state.hosts_in_the_way.contains(&worker)
    }

    fn is_busy(&self, worker: JobId) -> bool {
        self.jobs.queue_state.tenants.contains_key(&worker)
    }
}
