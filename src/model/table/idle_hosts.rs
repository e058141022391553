//! Hosts that have long had no tenant, and hold what another user's job waits for. Their controller ends them.
//!
//! None of this is stored, so each agent starts the clocks afresh.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Table, Timer};
use crate::model::ids::JobId;
use crate::model::ledger::{Grant, Ledger};
use crate::model::resources::Resources;
use crate::model::time::Now;

/// Long enough to look at a result and submit again without another setup. A shorter cap on time limits replaces it.
const KEPT_IDLE_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct IdleHosts {
    /// When each host's timer is due.
    due: BTreeMap<JobId, Duration>,
    /// Those whose timer has run out since their last tenant.
    overdue: BTreeSet<JobId>,
}

impl Table {
    /// The host has become ready, or has lost its tenant.
    pub(super) fn start_idle_clock(&mut self, host: JobId, now: Now) {
        self.stop_idle_clock(host);
        if self.jobs.get(&host).is_some_and(|live| live.plan.owner.is_some()) {
            let due = now.uptime + self.shares.caps.timeout.map_or(KEPT_IDLE_FOR, |most| most.min(KEPT_IDLE_FOR));
            self.idle_hosts.due.insert(host, due);
            self.timers.insert((due, Timer::IdleHost(host)));
        }
    }

    pub(super) fn stop_idle_clock(&mut self, host: JobId) {
        self.idle_hosts.overdue.remove(&host);
        if let Some(due) = self.idle_hosts.due.remove(&host) {
            self.timers.remove(&(due, Timer::IdleHost(host)));
        }
    }

    pub(super) fn note_long_idle(&mut self, host: JobId) {
        self.idle_hosts.overdue.insert(host);
        // Controllers hear of the queue only when something has changed.
        self.change(host, 0, false, |_| {});
    }

    /// As few as each waiting job needs. The same ones are named until they have gone.
    pub(super) fn hosts_in_the_way(&self) -> BTreeSet<JobId> {
        let mut in_the_way = BTreeSet::new();
        if self.idle_hosts.overdue.is_empty() || self.paused {
            return in_the_way;
        }
        let hosts = &self.sites.hosts;
        let vacant = self.idle_hosts.overdue.iter().rev().filter(|host| !hosts.tenants.contains_key(host));
        let mut idle = Vec::from_iter(
            vacant.filter_map(|&host| Some((host, self.jobs.get(&host)?.plan.owner, self.grants.get(&host.into())?))),
        );
        idle.sort_by_key(|(host, ..)| hosts.is_open(*host));
        let mut firm = self.ledger.without(&self.preemptible_ledger);
        for (grant, _) in self.vacancies.kept() {
            firm.release(grant);
        }
        for (owner, wants) in self.sites.waiting_here(&self.shares) {
            let others = || idle.iter().filter(|(_, hosts_owner, _)| *hosts_owner != owner);
            let mut at_best = self.endless_ledger.clone();
            for (.., grant) in others() {
                at_best.release(grant);
            }
            if at_best.offer(wants, |_| true).is_none() {
                continue;
            }
            let mut then = firm.clone();
            for &(host, _, grant) in others() {
                if has_what_lacks(grant, wants, &then) {
                    then.release(grant);
                    in_the_way.insert(host);
                }
            }
        }
        in_the_way
    }
}

fn has_what_lacks(grant: &Grant, wants: &Resources, ledger: &Ledger) -> bool {
    let lacking_gpus = wants.wanted_gpus().filter(|request| ledger.pick_gpus(request, |_| true).is_none());
    let mut held = ledger.capacity().gpus.iter().filter(|gpu| grant.gpus.contains(&gpu.id));
    lacking_gpus.is_some_and(|request| held.any(|gpu| request.accepts(gpu) && !ledger.withheld.contains(&gpu.id)))
        || (wants.cpus > ledger.free_cpus() && grant.cpus.millis() > 0)
        || (wants.memory > ledger.free_memory() && grant.memory > 0)
}
