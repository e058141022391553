//! The one place where the table tells the [`Site`]s apart.
//!
//! Each has its own waiting line. An attempt that needs something from the cluster's scheduler is in flight, with
//! a worker, while its job still reads as pending.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Table;
use super::hosts::Hosts;
use crate::model::ids::{JobId, JobRef};
use crate::model::ledger::Grant;
use crate::model::plan::Plan;
use crate::model::queue::{Queue, QueuePosition, Shape};
use crate::model::resources::{Capacity, Resources};
use crate::model::shares::Shares;
use crate::model::site::{ClusterScheduler, Site};
use crate::model::time::Now;
use crate::model::user::Owner;

#[derive(Debug)]
pub struct Sites {
    pub queue: Queue,
    preemptible_queue: Queue,
    pub hosts: Hosts,
    pub cluster: Arc<dyn ClusterScheduler>,
    cluster_line: BTreeSet<QueuePosition>,
    /// The attempt that the cluster is finding nodes for. The others wait in line, and cost nothing.
    pub placing: Option<JobRef>,
}

/// A job that can start now.
pub struct Start {
    pub job: JobId,
    pub grant: Grant,
    pub host: Option<JobId>,
}

impl Sites {
    pub fn new(cluster: Arc<dyn ClusterScheduler>) -> Self {
        Self {
            queue: Queue::default(),
            preemptible_queue: Queue::of_preemptible_jobs(),
            hosts: Hosts::default(),
            cluster,
            cluster_line: BTreeSet::new(),
            placing: None,
        }
    }

    fn queue_of(&mut self, plan: &Plan) -> &mut Queue {
        if plan.is_preemptible { &mut self.preemptible_queue } else { &mut self.queue }
    }

    pub fn join_line(&mut self, plan: &Plan, index: u32, position: QueuePosition) {
        match plan.site(index) {
            Site::Here => self.queue_of(plan).insert(position, &shape(plan, index, position)),
            Site::Pool(pool) => self.hosts.join_line(pool, &plan.task(index).resources, position),
            Site::Cluster => _ = self.cluster_line.insert(position),
        }
    }

    pub fn leave_line(&mut self, plan: &Plan, index: u32, position: QueuePosition) {
        match plan.site(index) {
            Site::Here => self.queue_of(plan).remove(position, &shape(plan, index, position)),
            Site::Pool(pool) => self.hosts.leave_line(pool, &plan.task(index).resources, position),
            Site::Cluster => _ = self.cluster_line.remove(&position),
        }
    }

    /// What users' jobs wait for on this machine, where no cap holds them back.
    pub fn waiting_here<'a>(&'a self, shares: &'a Shares) -> impl Iterator<Item = (Owner, &'a Resources)> {
        self.queue.wanted(shares).chain(self.preemptible_queue.wanted(shares))
    }

    /// A task that is too large for this agent stays out of the line, where it would hold up the rest.
    pub fn could_ever_start(plan: &Plan, index: u32, capacity: &Capacity) -> bool {
        plan.site(index) != Site::Here || capacity.could_hold(&plan.task(index).resources)
    }

    /// What an attempt must get from the cluster's scheduler before it begins, as the reason that it waits.
    pub fn must_first_get(&self, plan: &Plan, index: u32) -> Option<String> {
        let task = plan.task(index);
        let asks = match plan.site(index) {
            Site::Here => self.cluster.is_connected() && task.resources.wanted_gpus().is_some(),
            Site::Pool(_) => false,
            Site::Cluster => true,
        };
        asks.then(|| self.cluster.why_unplaced(task))
    }

    /// Records that an attempt in flight occupies its host, or is the one that the cluster is placing.
    pub fn occupy(&mut self, job: JobRef, plan: &Plan, host: Option<JobId>, has_begun: bool) {
        if plan.site(job.member.unwrap_or(0)) == Site::Cluster && !has_begun {
            self.placing.get_or_insert(job);
        }
        if let Some(host) = host {
            self.hosts.tenants.insert(host, job);
        }
    }

    /// An attempt has begun, or has ended without beginning.
    pub fn stop_placing(&mut self, job: JobRef) {
        self.placing.take_if(|placing| *placing == job);
    }
}

fn shape(plan: &Plan, index: u32, position: QueuePosition) -> Shape {
    let task = plan.task(index);
    Shape { wants: task.resources.clone(), longest: task.longest, needs_turn: position.needs_turn }
}

impl Table {
    pub(super) fn next_start(&mut self, now: Now) -> Option<Start> {
        if let Some(start) = self.next_successor() {
            return Some(start);
        }
        if let Some((job, host)) = self.next_tenant() {
            return Some(Start { job, grant: Grant::default(), host: Some(host) });
        }
        let cluster_is_free = self.sites.placing.is_none() && self.sites.cluster.is_connected();
        if cluster_is_free && let Some(first) = self.sites.cluster_line.first() {
            return Some(Start { job: first.job, grant: Grant::default(), host: None });
        }
        let holders = |with_preemptible: bool| {
            let holders = self.grants.iter().filter_map(|(job, grant)| {
                let live = self.jobs.get(&job.id).filter(|live| with_preemptible || !live.plan.is_preemptible)?;
                Some(live.holder(job.member.unwrap_or(0), grant, now.wall))
            });
            holders.collect()
        };
        let endless = self.held_for_good();
        let shares = (&self.shares, now.wall);
        // Other jobs are scheduled as if there were no preemptible ones.
        let firm = self.ledger.without(&self.preemptible_ledger);
        let mut decided = self.sites.queue.decide(&firm, &endless, shares, self.turns.next, || holders(false));
        if decided.is_none() && !self.sites.preemptible_queue.is_empty() {
            decided =
                self.sites.preemptible_queue.decide(&self.ledger, &endless, shares, self.turns.next, || holders(true));
        }
        decided.map(|(job, grant)| Start { job, grant, host: None })
    }

    pub(super) fn wants_gpus(&self) -> bool {
        self.sites.queue.wants_gpus() || self.sites.preemptible_queue.wants_gpus() || self.turns.has_waiting()
    }

    /// Whether anything must run after the attempt, however it ends.
    pub fn has_cleanup(&self, job: JobRef) -> bool {
        let index = job.member.unwrap_or(0);
        let plan = self.jobs.get(&job.id).filter(|live| !live.may_have_ended()).map(|live| &live.plan);
        plan.is_some_and(|plan| plan.task(index).has_cleanup || self.sites.must_first_get(plan, index).is_some())
    }
}
