//! What an endless job held stays reserved when it ends, until its controller has said who gets it. Otherwise a waiting
//! job would take it before a successor was submitted, and might keep it for days.
//!
//! None of this is stored.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Table;
use super::sites::Start;
use crate::model::ids::JobId;
use crate::model::ledger::Grant;
use crate::model::plan::Plan;
use crate::model::time::Now;

#[derive(Debug, Default)]
pub struct Vacancies {
    kept: BTreeMap<JobId, (Grant, Arc<Plan>)>,
    /// See [`QueueState::vacated`](crate::model::explain::QueueState::vacated). It is copied only when it changes.
    pub controllers: Arc<BTreeMap<JobId, String>>,
    /// What has been handed over, each with the jobs that may have it before all others.
    offers: VecDeque<(Grant, Vec<JobId>)>,
}

impl Vacancies {
    pub(super) fn kept(&self) -> impl Iterator<Item = (&Grant, &Plan)> {
        self.kept.values().map(|(grant, plan)| (grant, &**plan))
    }
}

impl Table {
    /// Reserves again what a job that has just ended gave back, if it has a controller to decide on it.
    pub(super) fn keep_vacant(&mut self, id: JobId, grant: Grant, now: Now) {
        let Some(live) = self.jobs.get(&id).filter(|live| live.plan.is_endless) else { return };
        let Some(controller) = live.whole.job.controller() else { return };
        self.ledger.hold(&grant);
        self.endless_ledger.hold(&grant);
        self.shares.hold(live.plan.owner, &grant, live.plan.counted(), self.ledger.capacity(), now.wall);
        Arc::make_mut(&mut self.vacancies.controllers).insert(id, controller.into());
        self.vacancies.kept.insert(id, (grant, Arc::clone(&live.plan)));
    }

    /// Frees what an ended job held. The first of `successors` that waits and fits in it starts there.
    pub fn hand_over(&mut self, ended: JobId, successors: Vec<JobId>, now: Now) {
        let Some((grant, plan)) = self.vacancies.kept.remove(&ended) else { return };
        Arc::make_mut(&mut self.vacancies.controllers).remove(&ended);
        self.ledger.release(&grant);
        self.endless_ledger.release(&grant);
        self.shares.release(plan.owner, &grant, plan.counted(), self.ledger.capacity(), now.wall);
        if !successors.is_empty() {
            self.vacancies.offers.push_back((grant, successors));
        }
        self.reconsider_turns(ended, now);
    }

    /// It goes ahead of users with a better standing too, so it gets no more than was vacated.
    pub(super) fn next_successor(&mut self) -> Option<Start> {
        while let Some((vacated, successors)) = self.vacancies.offers.pop_front() {
            let firm = self.ledger.without(&self.preemptible_ledger);
            let start = |job: JobId| {
                let live = self.jobs.get(&job)?;
                let wanted = &live.plan.task(live.queued?.1).resources;
                let grant = firm.offer(wanted, |gpu| vacated.gpus.contains(&gpu.id))?;
                let holding = self.shares.holding(live.plan.owner);
                let is_capped =
                    holding.is_some_and(|has| self.shares.caps.against_starting(&has, wanted, false).is_some());
                let fits = grant.cpus <= vacated.cpus
                    && grant.memory <= vacated.memory
                    && grant.gpu_share <= vacated.gpu_share;
                (fits && !is_capped).then_some(Start { job, grant, host: None })
            };
            if let Some(start) = successors.into_iter().find_map(start) {
                return Some(start);
            }
        }
        None
    }
}
