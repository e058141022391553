//! Jobs that run on a pool's workers.
//!
//! A *host* is a job that holds resources and does nothing with them. A *tenant* is an attempt that
//! runs on what one host holds, and reserves nothing itself. Hosts take one tenant at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Table;
use crate::model::environment::Environment;
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobState};
use crate::model::launch::PoolVariables;
use crate::model::ledger::Grant;
use crate::model::plan::Cancel;
use crate::model::queue::QueuePosition;
use crate::model::resources::Resources;
use crate::model::time::Now;

/// How many waiting jobs have their members counted. The rest count as one each.
const COUNTED_IN_FULL: usize = 16;

#[derive(Debug, Default)]
pub struct Hosts {
    /// By pool, the jobs that could start if it had a vacant host.
    waiting: BTreeMap<String, PoolLine>,
    /// By pool, what its newest version gives to its jobs.
    pool_variables: BTreeMap<String, PoolVariables>,
    /// The hosts that take tenants, each with its pool.
    open: BTreeMap<JobId, String>,
    /// The hosts that are to end once they are vacant.
    closing: BTreeSet<JobId>,
    /// What each host adds to the environment of its tenants.
    pub variables: BTreeMap<JobId, Environment>,
    /// By host.
    pub tenants: BTreeMap<JobId, JobRef>,
}

#[derive(Debug, Default)]
struct PoolLine {
    all: BTreeSet<QueuePosition>,
    by_size: HashMap<Resources, BTreeSet<QueuePosition>>,
    /// The first of each size, so that many jobs that are too large for a host are passed as one.
    fronts: BTreeMap<QueuePosition, Resources>,
}

impl PoolLine {
    fn change(&mut self, wanted: &Resources, change: impl Fn(&mut BTreeSet<QueuePosition>) -> bool) {
        change(&mut self.all);
        let line = self.by_size.entry(wanted.clone()).or_default();
        if let Some(front) = line.first() {
            self.fronts.remove(front);
        }
        change(line);
        match line.first() {
            Some(&front) => _ = self.fronts.insert(front, wanted.clone()),
            None => _ = self.by_size.remove(wanted),
        }
    }
}

impl Hosts {
    pub fn join_line(&mut self, pool: &str, wanted: &Resources, position: QueuePosition) {
        self.waiting.entry(pool.into()).or_default().change(wanted, |line| line.insert(position));
    }

    pub fn is_open(&self, host: JobId) -> bool {
        self.open.contains_key(&host)
    }

    /// The job is over. Until then it stays a host, even if an attempt of it fails to start.
    pub fn forget(&mut self, host: JobId) {
        self.open.remove(&host);
        self.closing.remove(&host);
        self.variables.remove(&host);
    }

    pub fn leave_line(&mut self, pool: &str, wanted: &Resources, position: QueuePosition) {
        let Some(waiting) = self.waiting.get_mut(pool) else { return };
        waiting.change(wanted, |line| line.remove(&position));
        if waiting.all.is_empty() {
            self.waiting.remove(pool);
        }
    }
}

impl Table {
    /// Lets a job, once it runs, take the pool's jobs, or ends it as soon as it has none. It is not stored: the
    /// pool's controller repeats it for each agent.
    pub fn set_host(&mut self, host: JobId, pool: String, variables: Environment, is_open: bool, now: Now) {
        let hosts = &mut self.sites.hosts;
        if self.jobs.contains_key(&host) {
            hosts.variables.insert(host, variables);
            if is_open && !hosts.closing.contains(&host) {
                hosts.open.insert(host, pool);
            }
        }
        if is_open {
            return self.start_idle_clock(host, now);
        }
        hosts.open.remove(&host);
        match hosts.tenants.contains_key(&host) {
            true => _ = hosts.closing.insert(host),
            false => self.cancel(host.into(), Cancel::default(), now),
        }
    }

    /// Sets what the pool gives its jobs. Its controller repeats it for each agent. `None` says that there is no
    /// such pool, so its jobs are cancelled: they would wait forever.
    pub fn set_pool_variables(&mut self, pool: String, variables: Option<PoolVariables>, now: Now) {
        if let Some(variables) = variables {
            self.sites.hosts.pool_variables.insert(pool, variables);
            return;
        }
        self.sites.hosts.pool_variables.remove(&pool);
        for job in self.jobs_of_pool(&pool) {
            self.cancel(job, Cancel::default(), now);
        }
    }

    pub fn pool_variables(&self, pool: &str) -> Option<&PoolVariables> {
        self.sites.hosts.pool_variables.get(pool)
    }

    /// The pool's unfinished jobs.
    pub fn jobs_of_pool(&self, pool: &str) -> Vec<JobRef> {
        self.jobs.iter().filter(|(_, live)| live.whole.job.pool() == Some(pool)).map(|(&id, _)| id.into()).collect()
    }

    /// By pool, at least how many jobs and members wait for a host.
    pub(super) fn pool_queues(&self) -> BTreeMap<String, u64> {
        let members = |position: &QueuePosition| {
            self.jobs.get(&position.job)?.whole.job.members.map(|counts| counts.pending.max(1) - 1)
        };
        let length = |line: &BTreeSet<QueuePosition>| {
            line.len() as u64 + line.iter().take(COUNTED_IN_FULL).filter_map(members).sum::<u64>()
        };
        self.sites.hosts.waiting.iter().map(|(pool, waiting)| (pool.clone(), length(&waiting.all))).collect()
    }

    /// A job that waits for a pool, and a vacant host that is large enough for it.
    pub(super) fn next_tenant(&self) -> Option<(JobId, JobId)> {
        let hosts = &self.sites.hosts;
        hosts.open.iter().find_map(|(id, pool)| {
            let waiting = hosts.waiting.get(pool).filter(|_| !hosts.tenants.contains_key(id))?;
            let host = Some(&self.jobs.get(id)?.whole.job).filter(|host| host.state == JobState::Running)?;
            let holding = self.shares.holding(self.jobs.get(id)?.plan.owner);
            if holding.is_some_and(|has| self.shares.caps.against_any_start(&has).is_some()) {
                return None;
            }
            let (first, _) = waiting.fronts.iter().find(|(_, wanted)| self.has_room(host, wanted))?;
            Some((first.job, *id))
        })
    }

    fn has_room(&self, host: &Job, wanted: &Resources) -> bool {
        let mut held = self.ledger.capacity().gpus.iter().filter(|gpu| host.gpus.contains(&gpu.id));
        wanted.fit_on_host(&host.resources)
            && !self.ledger.capacity().has_fault_in(&host.gpus)
            && wanted.wanted_gpus().is_none_or(|kind| held.all(|gpu| kind.accepts(gpu)))
    }

    /// An attempt has ended. If it was a host with a tenant, what it held is still in use, and
    /// passes to the tenant. Otherwise it is given back.
    pub(super) fn pass_on(&mut self, ended: JobRef, grant: Grant) -> Option<Grant> {
        let Some(tenant) = self.sites.hosts.tenants.remove(&ended.id) else { return Some(grant) };
        self.grants.insert(tenant, grant.clone());
        self.change(tenant.id, tenant.member.unwrap_or(0), true, |member| {
            if let Some(run) = &mut member.run {
                run.grant = grant;
                run.host = None;
            }
        });
        None
    }

    pub(super) fn vacate(&mut self, host: JobId, now: Now) {
        if self.sites.hosts.tenants.remove(&host).is_some() {
            self.start_idle_clock(host, now);
        }
        if self.sites.hosts.closing.contains(&host) {
            self.cancel(host.into(), Cancel::default(), now);
        }
    }
}
