//! Removing finished jobs, their logs and, only when asked, their snapshots.

use std::collections::HashSet;
use std::fs;

use tokio::task::spawn_blocking;

use super::Agent;
use crate::actors::ask;
use crate::actors::store::{FindPrunable, FindSnapshots, Forget, ForgetEnvironments};
use crate::model::calls::{Prune, Pruned};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::JobId;
use crate::model::operation::OperationName;
use crate::model::text::OsText;
use crate::process::clock;
use crate::store::home::Home;

impl Agent {
    /// Removes finished jobs and their logs. Their ids are never used again.
    pub async fn prune(&self, which: Prune) -> Result<Pruned> {
        let agent = self.clone();
        self.0.life.edge.spawn(async move { agent.prune_now(which).await }).await.map_err(|_| Error::stopped())?
    }

    async fn prune_now(&self, which: Prune) -> Result<Pruned> {
        let (store, ended_by) = (&self.0.store, clock::wall().minus(which.older_than));
        let (mut pruned, mut after) = (Pruned::default(), JobId(0));
        loop {
            let jobs = ask(store, |reply| FindPrunable { after, ended_by, reply }).await?;
            let Some(&last) = jobs.last() else { break };
            (after, pruned.jobs) = (last, pruned.jobs + jobs.len() as u64);
            // Logs go first: on a full disk, that makes the room that the commit needs.
            let (home, ids) = (self.0.home.clone(), jobs.clone());
            spawn_blocking(move || remove_logs(&home, &ids)).await?;
            ask(store, |reply| Forget { jobs, reply }).await?;
        }
        if pruned.jobs > 0 {
            ask(store, |reply| ForgetEnvironments { reply }).await?;
            tracing::info!(operation = %OperationName::JobsPrune, jobs = pruned.jobs, "pruned");
        }
        self.prune_snapshots(which.snapshots, pruned).await
    }

    async fn prune_snapshots(&self, delete: bool, mut pruned: Pruned) -> Result<Pruned> {
        let folder = self.0.home.snapshots();
        let list =
            move || fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().into()).collect();
        let mut unused: HashSet<OsText> = spawn_blocking(list).await?;
        if unused.is_empty() {
            return Ok(pruned);
        }
        // A snapshot that is still being made has no job yet.
        let is_copying = |request: &crate::Request| {
            request.name == OperationName::JobsSnapshot.as_str() && !request.state.is_final()
        };
        let copying = self.requests().await?.iter().any(is_copying);
        ask(&self.0.supervisor, |reply| crate::actors::supervisor::Adjust::Flush { reply }).await?;
        let used = ask(&self.0.store, |reply| FindSnapshots { reply }).await?;
        unused.retain(|snapshot| !used.contains(snapshot));
        if !delete || copying {
            return Ok(Pruned { snapshots_kept: unused.len() as u64, ..pruned });
        }
        for snapshot in unused {
            let action = format!("delete {snapshot}");
            spawn_blocking(move || crate::snapshot::remove(snapshot.as_path())).await?.doing(action)?;
            pruned.snapshots += 1;
        }
        Ok(pruned)
    }
}

fn remove_logs(home: &Home, jobs: &[JobId]) {
    for &id in jobs {
        let _ = fs::remove_file(home.job_log(id.into())).or_else(|_| fs::remove_dir_all(home.member_logs(id)));
    }
}
