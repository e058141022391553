//! Snapshots in the agent: taking one as a job comes in, and deleting those that nothing uses.

use std::collections::HashSet;
use std::fs;

use actix::{Message, Recipient};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

use crate::actors::facade::{Admission, Core, Extension, NewJob};
use crate::actors::requests::{NewRequest, RequestOrder};
use crate::actors::supervisor::Commit;
use crate::actors::{Reply, ask};
use crate::model::calls::{Prune, Pruned, Submitted};
use crate::model::error::{Doing, Result};
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::request::Request;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::store::Database;

pub struct Snapshots {
    /// A controller that keeps snapshots for jobs that it has yet to submit.
    pub keeper: Recipient<ListSnapshots>,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct ListSnapshots(pub Reply<Vec<OsText>>);

#[async_trait(?Send)]
impl Extension for Snapshots {
    async fn admit(&self, job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        let NewJob { mut spec, snapshot: inherited, mut notes } = job;
        let mut copied = None;
        if inherited.is_none() && has_files(&spec) {
            // A retry must not copy everything again only to find that it is one.
            if let Some(key) = spec.idempotency_key.clone()
                && let Some(id) = rest.core.store.read(move |database| database.job_with_key(&key)).await?
            {
                return Ok(Submitted { id, notes });
            }
            copied = copy_files(&mut spec, &mut notes, rest.core).await?;
        }
        let snapshot = copied.clone().or(inherited);
        let mut directories: Vec<_> = spec.tasks.iter().filter_map(|task| task.cwd.as_ref()).collect();
        directories.dedup();
        directories.retain(|cwd| snapshot.as_ref().is_some_and(|root| cwd.as_path().starts_with(root.as_path())));
        notes.extend(directories.iter().map(|cwd| format!("it runs in a copy, and its outputs stay there: {cwd}")));

        let submitted = rest.admit(NewJob { spec, snapshot, notes }).await;
        if let (Err(_), Some(root)) = (&submitted, copied) {
            discard(root).await;
        }
        submitted
    }

    async fn prune(&self, which: Prune, pruned: &mut Pruned, core: &Core) -> Result<()> {
        let folder = core.home.snapshots();
        let list =
            move || fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().into()).collect();
        let mut unused: HashSet<OsText> = spawn_blocking(list).await?;
        if unused.is_empty() {
            return Ok(());
        }
        // A snapshot that is still being made has no job yet.
        let is_copy =
            |request: &Request| request.name == OperationName::JobsSnapshot.as_str() && !request.state.is_final();
        let is_copying = ask(&core.requests, |reply| RequestOrder::List { reply }).await?.iter().any(is_copy);
        let kept = ask(&self.keeper, ListSnapshots).await?;
        ask(&core.supervisor, Commit::all).await?;
        let used = core.store.read(Database::snapshots_in_use).await?;
        unused.retain(|snapshot| !used.contains(snapshot) && !kept.contains(snapshot));
        if !which.snapshots || is_copying {
            pruned.snapshots_kept = unused.len() as u64;
            return Ok(());
        }
        for snapshot in unused {
            let action = format!("delete {snapshot}");
            spawn_blocking(move || super::remove(snapshot.as_path())).await?.doing(action)?;
            pruned.snapshots += 1;
        }
        Ok(())
    }
}

pub fn has_files(spec: &JobSpec) -> bool {
    spec.tasks.iter().any(|task| task.workdir.is_some() || !task.mounts.is_empty())
}

/// Makes the job run from copies of its files, if it has any. Returns where they are.
pub async fn copy_files(spec: &mut JobSpec, notes: &mut Vec<String>, core: &Core) -> Result<Option<OsText>> {
    if !has_files(spec) {
        return Ok(None);
    }
    let root = core.home.snapshots().join(uuid::Uuid::now_v7().to_string());
    let wanted = spec.clone();
    let place = root.clone();
    let Some((copied, snapshot)) = spawn_blocking(move || super::plan(&wanted, &place)).await? else { return Ok(None) };
    let mut request = NewRequest::calling(OperationName::JobsSnapshot, Lane::Long, &snapshot)?;
    // The key lets a client find this request, and show its progress.
    request.subject = spec.idempotency_key.clone();
    match request.run(&core.requests).await {
        // A worker of an older version has no notes to give.
        Ok(reply) => notes.extend(serde_json::from_str::<Vec<String>>(&reply).unwrap_or_default()),
        Err(error) => {
            discard(root.into()).await;
            return Err(error);
        }
    }
    *spec = copied;
    Ok(Some(root.into()))
}

pub async fn discard(root: OsText) {
    let _ = spawn_blocking(move || super::remove(root.as_path())).await;
}
