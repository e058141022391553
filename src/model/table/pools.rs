//! Jobs that run on a pool's workers.
//!
//! A *host* is a job that holds resources and does nothing with them. A *tenant* is an attempt that
//! runs on what one host holds, and reserves nothing itself. Hosts take one tenant at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::Table;
use crate::model::ids::{JobId, JobRef};
use crate::model::job::JobState;
use crate::model::ledger::Grant;
use crate::model::plan::Cancel;
use crate::model::queue::Rank;
use crate::model::time::Now;

/// How many waiting jobs have their members counted. The rest count as one each.
const COUNTED_IN_FULL: usize = 16;

#[derive(Debug, Default)]
pub struct Pools {
    /// By pool, the jobs that could start if it had a vacant host.
    waiting: BTreeMap<String, BTreeSet<Rank>>,
    /// The hosts that take tenants, each with its pool.
    open: BTreeMap<JobId, String>,
    /// The hosts that are to end once they are vacant.
    closing: BTreeSet<JobId>,
    /// By host.
    pub tenants: BTreeMap<JobId, JobRef>,
}

impl Pools {
    pub fn insert(&mut self, pool: &str, rank: Rank) {
        self.waiting.entry(pool.into()).or_default().insert(rank);
    }

    pub fn first_waiting(&self, pool: &str) -> Option<JobId> {
        Some(self.waiting.get(pool)?.first()?.job)
    }

    pub fn remove(&mut self, pool: &str, rank: Rank) {
        if self.waiting.get_mut(pool).is_some_and(|line| line.remove(&rank) && line.is_empty()) {
            self.waiting.remove(pool);
        }
    }
}

impl Table {
    /// Lets a running job take the pool's jobs. It is not stored: the pool's controller repeats it.
    pub fn open_host(&mut self, host: JobId, pool: String) {
        if self.grants.contains_key(&host.into()) && !self.pools.closing.contains(&host) {
            self.pools.open.insert(host, pool);
        }
    }

    /// Ends a host as soon as it has no tenant.
    pub fn close_host(&mut self, host: JobId, now: Now) {
        self.pools.open.remove(&host);
        match self.pools.tenants.contains_key(&host) {
            true => _ = self.pools.closing.insert(host),
            false => self.cancel(host.into(), Cancel::default(), now),
        }
    }

    /// The pool's unfinished jobs.
    pub fn jobs_of_pool(&self, pool: &str) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, live)| live.whole.job.pool() == Some(pool)).map(|(id, _)| *id).collect()
    }

    /// By pool, at least how many jobs and members wait for a host.
    pub(super) fn pool_queues(&self) -> BTreeMap<String, u64> {
        let members = |rank: &Rank| self.jobs.get(&rank.job)?.whole.job.members.map(|counts| counts.pending.max(1) - 1);
        let length = |line: &BTreeSet<Rank>| {
            line.len() as u64 + line.iter().take(COUNTED_IN_FULL).filter_map(members).sum::<u64>()
        };
        self.pools.waiting.iter().map(|(pool, line)| (pool.clone(), length(line))).collect()
    }

    /// A job that waits for a pool, and a vacant host for it.
    pub(super) fn next_tenancy(&self) -> Option<(JobId, JobId)> {
        let is_running =
            |host: &JobId| self.jobs.get(host).is_some_and(|live| live.whole.job.state == JobState::Running);
        self.pools.open.iter().find_map(|(host, pool)| {
            let first = self.pools.first_waiting(pool)?;
            (!self.pools.tenants.contains_key(host) && is_running(host)).then_some((first, *host))
        })
    }

    /// An attempt has ended. If it was a host with a tenant, what it held is still in use, and
    /// passes to the tenant. Otherwise it is given back.
    pub(super) fn pass_on(&mut self, ended: JobRef, grant: Grant) -> Option<Grant> {
        self.pools.open.remove(&ended.id);
        self.pools.closing.remove(&ended.id);
        let Some(heir) = self.pools.tenants.remove(&ended.id) else { return Some(grant) };
        self.grants.insert(heir, grant.clone());
        self.change(heir.id, heir.member.unwrap_or(0), true, |member| {
            member.run.iter_mut().for_each(|run| (run.grant, run.host) = (grant.clone(), None));
        });
        None
    }

    pub(super) fn vacate(&mut self, host: JobId, now: Now) {
        self.pools.tenants.remove(&host);
        if self.pools.closing.contains(&host) {
            self.cancel(host.into(), Cancel::default(), now);
        }
    }
}
