//! Snapshots in the agent: taking one as a job comes in, and deleting those that nothing uses.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use actix::{Message, Recipient};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::code_paths::CodePaths;
use super::earlier::EarlierSnapshot;
use super::layout;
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
use crate::model::task_spec::{TaskSpec, Workdir};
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
        let sequel = spec.sequel.as_ref().filter(|sequel| !sequel.is_in_place);
        let earlier = sequel.zip(inherited.clone()).map(|(sequel, root)| EarlierSnapshot {
            root,
            with_submitted: !sequel.has_fresh_files,
            with_outputs: sequel.has_outputs,
        });
        let inherited = inherited.filter(|_| earlier.is_none());
        if let Some(earlier) = earlier.clone().filter(|earlier| earlier.with_submitted) {
            copied = Some(copy_again(&mut spec, earlier, &mut notes, rest.core).await?);
        } else if inherited.is_none() && has_files(&spec) {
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
            copied = copy_afresh(&mut spec, earlier, &mut notes, rest.core).await?;
        }
        let snapshot = copied.clone().or(inherited);
        let mut directories: Vec<_> = spec.tasks.iter().filter_map(|task| task.cwd.as_ref()).collect();
        directories.dedup();
        directories.retain(|cwd| snapshot.as_ref().is_some_and(|root| cwd.as_path().starts_with(root.as_path())));
        notes.extend(directories.iter().map(|cwd| format!("it runs in a copy, and its outputs stay there: {cwd}")));

        let (owner, core) = (spec.owner.clone(), rest.core);
        let origin = serde_json::json!({"name": spec.name, "directory": spec.cwd, "submitted_at": (core.clock)().wall});
        let (kept, submitted) = match keep_outputs(&spec, &mut notes, core).await {
            Ok(kept) => (kept, rest.admit(NewJob { spec, snapshot, notes }).await),
            Err(error) => (None, Err(error)),
        };
        for root in copied.into_iter().chain(kept) {
            match &submitted {
                Ok(Submitted { id, .. }) => label(root, *id, origin.clone(), owner.as_ref(), core).await,
                Err(_) => discard(root, owner.as_ref(), core).await,
            }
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
    copy_afresh(spec, None, notes, core).await
}

async fn copy_afresh(
    spec: &mut JobSpec,
    earlier: Option<EarlierSnapshot>,
    notes: &mut Vec<String>,
    core: &Core,
) -> Result<Option<OsText>> {
    if !has_files(spec) {
        return Ok(None);
    }
    let root = new_root(spec, core);
    let Some((mut copied, snapshot)) = plan(spec, &root, core).await? else { return Ok(None) };
    let snapshot = Snapshot { earlier, ..snapshot };
    notes.extend(take(&snapshot, spec, core).await?);
    if let Err(error) = redirect(&mut copied, &snapshot, core).await {
        discard(root.into(), spec.owner.as_ref(), core).await;
        return Err(error);
    }
    *spec = copied;
    Ok(Some(root.into()))
}

/// Moves a rerun from the earlier job's snapshot to a copy of it.
async fn copy_again(
    spec: &mut JobSpec,
    earlier: EarlierSnapshot,
    notes: &mut Vec<String>,
    core: &Core,
) -> Result<OsText> {
    let (old, root) = (earlier.root.clone(), OsText::from(new_root(spec, core)));
    notes.extend(
        take(&Snapshot { root: root.clone(), earlier: Some(earlier), ..Snapshot::default() }, spec, core).await?,
    );
    for task in &mut spec.tasks {
        let sources = task.mounts.iter_mut().map(|mount| &mut mount.source);
        for text in sources.chain(&mut task.cwd).chain(task.redirects.copies_mut()) {
            *text = replaced(text.as_bytes(), old.as_bytes(), root.as_bytes());
        }
    }
    Ok(root)
}

/// Copies what a rerun could overwrite in the user's own directories. Returns where the copy is, if there is one.
async fn keep_outputs(spec: &JobSpec, notes: &mut Vec<String>, core: &Core) -> Result<Option<OsText>> {
    let Some(runs) = spec.sequel.as_ref().and_then(|sequel| sequel.spares.clone()) else { return Ok(None) };
    let root = OsText::from(new_root(spec, core));
    notes.extend(
        take(&Snapshot { root: root.clone(), outputs_of: Some(runs), ..Snapshot::default() }, spec, core).await?,
    );
    Ok(FileWork::Resolve(vec![root.clone()]).run_as(spec.owner.as_ref(), core).await?.pop().flatten().map(|_| root))
}

fn replaced(mut text: &[u8], old: &[u8], new: &[u8]) -> OsText {
    let mut pieces = Vec::new();
    while let Some(at) = text.windows(old.len()).position(|window| window == old) {
        pieces.extend([&text[..at], new]);
        text = &text[at + old.len()..];
    }
    pieces.push(text);
    OsText::from_bytes(pieces.concat())
}

fn new_root(spec: &JobSpec, core: &Core) -> PathBuf {
    let folder = spec.owner.as_ref().map_or_else(|| core.home.snapshots(), |owner| users_folder(owner.home.as_path()));
    folder.join(uuid::Uuid::now_v7().to_string())
}

/// Has a worker make the copies. Returns its notes.
async fn take(snapshot: &Snapshot, spec: &JobSpec, core: &Core) -> Result<Vec<String>> {
    let owner = spec.owner.as_ref();
    let mut request = NewRequest::calling(OperationName::JobsSnapshot, Lane::Long, snapshot)?.on_behalf_of(owner);
    // The key lets a client find this request, and show its progress.
    request.subject = spec.idempotency_key.clone();
    let reply = request.run(&core.requests).await;
    if reply.is_err() {
        discard(snapshot.root.clone(), owner, core).await;
    }
    // A worker of an older version has no notes to give.
    Ok(serde_json::from_str(&reply?).unwrap_or_default())
}

/// Has each task that runs in the copy of a directory take its code from there, however it names it.
async fn redirect(spec: &mut JobSpec, snapshot: &Snapshot, core: &Core) -> Result<()> {
    let inherited = spec.base_env.clone().unwrap_or_default();
    let paths_of = |task: &TaskSpec| match snapshot.workdirs.iter().find(|(_, copy)| task.cwd.as_ref() == Some(copy))? {
        (Workdir::Path(source), copy) => Some(CodePaths::of(task, &inherited, source.clone(), copy.clone())),
        (Workdir::Git { .. }, _) => None,
    };
    let named: Vec<Option<CodePaths>> = spec.tasks.iter().map(paths_of).collect();
    let look_up = FileWork::LookUp(named.iter().flatten().cloned().collect());
    let mut answers = look_up.run_as(spec.owner.as_ref(), core).await?.into_iter();
    for (task, named) in spec.tasks.iter_mut().zip(named) {
        task.redirects = named.map(|named| named.redirects(&mut answers)).unwrap_or_default();
    }
    Ok(())
}

async fn plan(spec: &JobSpec, root: &Path, core: &Core) -> Result<Option<(JobSpec, Snapshot)>> {
    let (wanted, root) = (spec.clone(), root.to_owned());
    // The user's paths may hang, and root must not follow them. So a first pass only finds those that matter.
    let (asked, wanted, root) = spawn_blocking(move || {
        let mut asked: Vec<OsText> = Vec::new();
        layout::plan(&wanted, &root, &mut |path| {
            asked.push(path.into());
            None
        });
        (asked, wanted, root)
    })
    .await?;
    let owner = spec.owner.as_ref();
    let resolved =
        if asked.is_empty() { Vec::new() } else { FileWork::Resolve(asked.clone()).run_as(owner, core).await? };
    let real: HashMap<OsText, Option<OsText>> = asked.into_iter().zip(resolved).collect();
    Ok(spawn_blocking(move || {
        layout::plan(&wanted, &root, &mut |path| Some(real.get(&path.into())?.as_ref()?.as_path().into()))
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
