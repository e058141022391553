//! Removing finished jobs.

use std::collections::HashSet;
use std::fs;

use tokio::task::spawn_blocking;

use super::{Core, Mutation};
use crate::actors::supervisor::Upkeep;
use crate::model::calls::{Prune, Pruned};
use crate::model::error::{Error, Result, at_most, require};
use crate::model::ids::JobId;
use crate::model::limits;
use crate::model::operation::{Operation, OperationName};
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::model::user::{Account, Asker, Owner};
use crate::store::home::Home;
use crate::store::{Database, Leftovers};

#[derive(Default)]
pub struct PruneJobs {
    pub which: Prune,
    /// Only these, unless it is empty.
    pub jobs: Vec<JobId>,
    /// Whose jobs, if not everyone's.
    pub scope: Owner,
    /// Whose files, on a shared agent.
    pub account: Option<Account>,
}

/// What extensions are told, once the jobs are gone.
pub struct Pruning {
    pub which: Prune,
    pub account: Option<Account>,
    /// If jobs were named, their snapshots. No other may go.
    pub only: Option<HashSet<OsText>>,
    /// The jobs that a dry run would have removed.
    pub spared: HashSet<JobId>,
}

impl Mutation for PruneJobs {
    type Answer = Pruned;

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        at_most("the number of jobs in one prune", self.jobs.len(), limits::SHARED_LIST)?;
        for &id in &self.jobs {
            core.check_owner(asker, id).await?;
        }
        if self.jobs.is_empty() {
            asker.check_scope(self.scope)?;
            require(!self.which.snapshots || self.scope == Some(asker.account.key()), || {
                "snapshots are in each user's home, and only their own prune deletes them; leave out --snapshots".into()
            })?;
        }
        self.account = Some(asker.account.clone());
        Ok(())
    }

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        let Prune { older_than, snapshots, .. } = self.which;
        Ok(Operation::Prune { older_than, snapshots, jobs: self.jobs.clone() })
    }

    /// A policy may amend the ages, but one that does not know of the list must not widen the prune by dropping it.
    async fn perform(self, approved: Operation, core: &Core) -> Result<Pruned> {
        let Operation::Prune { older_than, snapshots, .. } = approved else { return Err(approved.misdirected()) };
        let which = Prune { older_than, snapshots, ..self.which };
        let mut pruning = Pruning { which, account: self.account, only: None, spared: HashSet::new() };
        let ended_by = (core.clock)().wall.minus(older_than);
        let mut pruned = Pruned::default();
        if self.jobs.is_empty() {
            let mut after = JobId(0);
            loop {
                let jobs = core.store.read(move |database| database.prunable(after, ended_by, self.scope)).await?;
                let Some(&(last, _)) = jobs.last() else { break };
                after = last;
                let old = jobs.into_iter().filter(|(_, is_old)| *is_old).map(|(id, _)| id).collect();
                let old = core.store.read(move |database| database.unneeded(old, ended_by)).await?;
                pruned.jobs += pruning.remove(old, core).await?;
            }
        } else {
            let old = pruning.choose(self.jobs, ended_by, core).await?;
            pruned.jobs += pruning.remove(old, core).await?;
        }
        if !which.dry_run {
            // Even with no job: the last prune may have been cut short.
            forget_leftovers(core).await?;
        }
        if pruned.jobs > 0 && !which.dry_run {
            core.store.write(Database::forget_unused_environments).await?;
            tracing::info!(operation = %OperationName::JobsPrune, jobs = pruned.jobs, "pruned");
        }
        for extension in &core.extensions {
            extension.prune(&pruning, &mut pruned, core).await?;
        }
        if !which.dry_run {
            core.store
                .write(|database| {
                    database.shrink();
                    Ok(())
                })
                .await?;
        }
        Ok(pruned)
    }
}

async fn forget_leftovers(core: &Core) -> Result<()> {
    for leftovers in Leftovers::ALL {
        let mut next = Some(0);
        while let Some(from) = next {
            next = core.store.write(move |database| database.forget_some(leftovers, from)).await?;
        }
    }
    Ok(())
}

impl Pruning {
    /// Those of the named jobs that are old enough. If one is unknown or unfinished, none goes.
    async fn choose(&mut self, named: Vec<JobId>, ended_by: Timestamp, core: &Core) -> Result<Vec<JobId>> {
        let (mut old, mut snapshots) = (Vec::new(), HashSet::new());
        for id in HashSet::<JobId>::from_iter(named) {
            let job = core.store.read(move |database| database.job(id.into())).await?;
            if !job.state.is_final() {
                return Err(Error::WrongState { job: id.into(), problem: "is not over; cancel it first".into() });
            }
            if job.ended_at <= Some(ended_by) {
                old.push(id);
                snapshots.extend(job.snapshot);
            }
        }
        let going = old.clone();
        core.store.read(move |database| database.check_unneeded(&going)).await?;
        self.only = Some(snapshots);
        Ok(old)
    }

    /// Returns how many they were.
    async fn remove(&mut self, jobs: Vec<JobId>, core: &Core) -> Result<u64> {
        let count = jobs.len() as u64;
        if self.which.dry_run || jobs.is_empty() {
            self.spared.extend(jobs);
            return Ok(count);
        }
        // Logs go first, so that none is left that no job leads to.
        let (home, now) = (core.home.clone(), (core.clock)().wall);
        let jobs = spawn_blocking(move || remove_logs(&home, jobs)).await?;
        let freed = core.store.write(move |database| database.forget(&jobs, now)).await?;
        core.supervisor.do_send(Upkeep::FreeDisk(freed));
        Ok(count)
    }
}

fn remove_logs(home: &Home, jobs: Vec<JobId>) -> Vec<JobId> {
    for &id in &jobs {
        let _ = fs::remove_file(home.job_log(id.into())).or_else(|_| fs::remove_dir_all(home.member_logs(id)));
    }
    jobs
}
