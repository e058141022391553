//! What can be said at submit: whether the programs that a task needs are there, and whether it needs a view.

use std::path::Path;

use async_trait::async_trait;

use super::plan::mapping;
use super::{Mounts, hosts};
use crate::actors::facade::{Admission, Core, Extension, NewJob};
use crate::model::calls::Submitted;
use crate::model::error::{Result, at_most, require};
use crate::model::limits;
use crate::model::spec::JobSpec;
use crate::model::storage::{Storage, StorageMode};
use crate::model::text::OsText;
use crate::snapshot::FileWork;

pub struct CheckMounts(pub Mounts);

#[async_trait(?Send)]
impl Extension for CheckMounts {
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        job.notes.extend(check(&mut job.spec, &self.0, rest.core).await?);
        rest.admit(job).await
    }
}

/// Returns what the submitter should know.
pub async fn check(spec: &mut JobSpec, settings: &Mounts, core: &Core) -> Result<Option<String>> {
    let is_mapped = |storage: &Storage| mapping(&storage.source, &settings.mapped).is_some();
    let all = || spec.tasks.iter().flat_map(|task| &task.storage);
    let remote: Vec<&Storage> = all().filter(|storage| storage.is_remote() && !is_mapped(storage)).collect();
    if let Some(first) = remote.first() {
        let found = FileWork::find_programs(&["rclone", "fusermount3", "fusermount"], spec, core).await?;
        let url = super::remote::shown(&first.source);
        require(found.contains(&"rclone"), || {
            format!(
                "{url} needs rclone, which is not on the job's PATH; install it with `sudo apt install rclone` or \
                 `conda install -c conda-forge rclone`, or map the bucket to a folder with the setting `buckets`"
            )
        })?;
        require(found.len() > 1 || remote.iter().all(|storage| storage.mode == StorageMode::Copy), || {
            "mounting a bucket needs fusermount3, which is not on the job's PATH; install it with \
             `sudo apt install fuse3`, or use `mode: COPY`"
                .into()
        })?;
    }
    let is_apart = |storage: &Storage| !storage.is_remote() || is_mapped(storage);
    let note = spec.tasks.iter().any(|task| task.nodes > 1 && task.storage.iter().any(is_apart)).then(|| {
        let root = settings.folders.of(spec.owner.as_ref());
        format!("each node has lasting folders of its own, unless they all share {}", root.display())
    });

    let destinations = spec.tasks.iter().flat_map(|task| &task.mounts).map(|mount| mount.destination.clone());
    let absolute: Vec<OsText> = destinations.filter(|path| path.as_path().is_absolute()).collect();
    let closed = match absolute.is_empty() {
        true => Vec::new(),
        false => FileWork::CannotCreate(absolute).run_as(spec.owner.as_ref(), core).await?,
    };
    let closed: std::collections::HashSet<&Path> = closed.iter().flatten().map(OsText::as_path).collect();
    let has_hosts = !hosts::of(spec).is_empty();
    for task in &mut spec.tasks {
        let has_closed = task.mounts.iter().any(|mount| closed.contains(mount.destination.as_path()));
        task.needs_own_view = task.nodes == 1 && (has_hosts || has_closed);
        if task.has_own_files() {
            // The plan is one variable.
            let size = serde_json::to_vec(&(&task.mounts, &task.storage)).map_or(0, |json| json.len());
            at_most("the size of a task's list of mounts", size + 256 * task.mounts.len(), limits::ARGUMENT_BYTES / 2)?;
        }
    }
    Ok(note)
}
