//! Snapshots in the agent: taking one as a job comes in, and deleting those that nothing uses.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use actix::{Message, Recipient};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::layout::plan_with;
use super::{FileWork, Snapshot, users_folder};
use crate::actors::facade::{Admission, Core, Extension, NewJob, Pruning};
use crate::actors::requests::{NewRequest, RequestOrder};
use crate::actors::supervisor::Commit;
use crate::actors::{Reply, ask};
use crate::model::calls::{Pruned, Submitted};
use crate::model::error::Result;
use crate::model::ids::JobId;
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::request::Request;
use crate::model::spec::{JobSpec, OriginalFiles};
use crate::model::task_spec::TaskSpec;
use crate::model::text::OsText;
use crate::model::user::Account;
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
            let asked = spec.clone();
            if let Some(id) = rest.core.store.read(move |database| database.original_of(&asked)).await? {
                return Ok(Submitted { id, notes });
            }
            let original = |task: &TaskSpec| OriginalFiles {
                workdir: task.workdir.clone(),
                mounts: task.mounts.clone(),
                cwd: task.cwd.clone(),
            };
            spec.originals = spec.tasks.iter().map(original).collect();
            copied = copy_files(&mut spec, &mut notes, rest.core).await?;
        }
        let snapshot = copied.clone().or(inherited);
        let mut directories: Vec<_> = spec.tasks.iter().filter_map(|task| task.cwd.as_ref()).collect();
        directories.dedup();
        directories.retain(|cwd| snapshot.as_ref().is_some_and(|root| cwd.as_path().starts_with(root.as_path())));
        notes.extend(directories.iter().map(|cwd| format!("it runs in a copy, and its outputs stay there: {cwd}")));

        let (owner, core) = (spec.owner.clone(), rest.core);
        let origin = serde_json::json!({"name": spec.name, "directory": spec.cwd, "submitted_at": (core.clock)().wall});
        let submitted = rest.admit(NewJob { spec, snapshot, notes }).await;
        match (&submitted, copied) {
            (Err(_), Some(root)) => discard(root, owner.as_ref(), core).await,
            (Ok(Submitted { id, .. }), Some(root)) => label(root, *id, origin, owner.as_ref(), core).await,
            (_, None) => {}
        }
        submitted
    }

    async fn prune(
        &self,
        Pruning { which, account, only, spared }: &Pruning,
        pruned: &mut Pruned,
        core: &Core,
    ) -> Result<()> {
        let owner = account.as_ref();
        let folder = owner.map_or_else(|| core.home.snapshots(), |owner| users_folder(owner.home.as_path()));
        let mut unused: HashSet<OsText> =
            FileWork::List(folder.into()).run_as(owner, core).await?.into_iter().flatten().collect();
        unused.retain(|snapshot| only.as_ref().is_none_or(|only| only.contains(snapshot)));
        if unused.is_empty() {
            return Ok(());
        }
        // A snapshot that is still being made has no job yet.
        let is_copy = |request: &Request| {
            request.name == OperationName::JobsSnapshot.as_str()
                && !request.state.is_final()
                && request.uid == owner.map(|owner| owner.uid)
        };
        let is_copying = ask(&core.requests, |reply| RequestOrder::List { reply }).await?.iter().any(is_copy);
        let kept = ask(&self.keeper, ListSnapshots).await?;
        ask(&core.supervisor, Commit::all).await?;
        let used = core.store.read(Database::snapshots_in_use).await?;
        let used: HashSet<OsText> =
            used.into_iter().filter(|(job, _)| !spared.contains(job)).map(|(_, root)| root).collect();
        unused.retain(|snapshot| !used.contains(snapshot) && !kept.contains(snapshot));
        if !which.snapshots || is_copying {
            pruned.snapshots_kept = unused.len() as u64;
            return Ok(());
        }
        for snapshot in unused {
            let removal = FileWork::Remove { root: snapshot, unchanged_for: which.older_than, dry_run: which.dry_run };
            match removal.run_as(owner, core).await?.is_empty() {
                true => pruned.snapshots_kept += 1,
                false => pruned.snapshots += 1,
            }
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
    let owner = spec.owner.as_ref();
    let folder = owner.map_or_else(|| core.home.snapshots(), |owner| users_folder(owner.home.as_path()));
    let root = folder.join(uuid::Uuid::now_v7().to_string());
    let Some((copied, snapshot)) = plan(spec, &root, core).await? else { return Ok(None) };
    let mut request = NewRequest::calling(OperationName::JobsSnapshot, Lane::Long, &snapshot)?.on_behalf_of(owner);
    // The key lets a client find this request, and show its progress.
    request.subject = spec.idempotency_key.clone();
    match request.run(&core.requests).await {
        // A worker of an older version has no notes to give.
        Ok(reply) => notes.extend(serde_json::from_str::<Vec<String>>(&reply).unwrap_or_default()),
        Err(error) => {
            discard(root.into(), owner, core).await;
            return Err(error);
        }
    }
    *spec = copied;
    Ok(Some(root.into()))
}

async fn plan(spec: &JobSpec, root: &Path, core: &Core) -> Result<Option<(JobSpec, Snapshot)>> {
    let (wanted, root) = (spec.clone(), root.to_owned());
    let Some(owner) = &spec.owner else { return Ok(spawn_blocking(move || super::plan(&wanted, &root)).await?) };
    // Root follows none of the user's paths. A first pass finds those that matter, and the user resolves them.
    let (asked, wanted, root) = spawn_blocking(move || {
        let mut asked: Vec<OsText> = Vec::new();
        plan_with(&wanted, &root, &mut |path| {
            asked.push(path.into());
            None
        });
        (asked, wanted, root)
    })
    .await?;
    let resolved =
        if asked.is_empty() { Vec::new() } else { FileWork::Resolve(asked.clone()).run_as(Some(owner), core).await? };
    let real: HashMap<OsText, Option<OsText>> = asked.into_iter().zip(resolved).collect();
    Ok(spawn_blocking(move || {
        plan_with(&wanted, &root, &mut |path| Some(real.get(&path.into())?.as_ref()?.as_path().into()))
    })
    .await?)
}

/// A snapshot outlives its job's record, so it says whose it is.
async fn label(root: OsText, id: JobId, mut origin: serde_json::Value, owner: Option<&Account>, core: &Core) {
    origin["id"] = id.0.into();
    if let Err(error) = (FileWork::Label { root, json: format!("{origin:#}\n") }).run_as(owner, core).await {
        tracing::warn!(job = %id, %error, "its snapshot has no label");
    }
}

pub async fn discard(root: OsText, owner: Option<&Account>, core: &Core) {
    let _ = FileWork::Remove { root, unchanged_for: Duration::ZERO, dry_run: false }.run_as(owner, core).await;
}
