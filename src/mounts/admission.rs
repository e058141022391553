//! What can be said at submit: whether the programs that a task needs are there, and whether it needs a view.

use async_trait::async_trait;

use super::plan::mapping;
use super::remote::{is_web_file, shown};
use super::{Mounts, hosts};
use crate::actors::facade::{Core, Extension};
use crate::model::error::{Result, at_most, require};
use crate::model::limits;
use crate::model::spec::JobSpec;
use crate::model::storage::{Storage, StorageMode};
use crate::snapshot::FileWork;

#[async_trait(?Send)]
impl Extension for Mounts {
    async fn check(&self, spec: &mut JobSpec, core: &Core) -> Result<Option<String>> {
        require_programs(spec, self, core).await?;
        note_views(spec)?;
        let is_local = |storage: &Storage| !self.needs_rclone(storage);
        Ok(spec.tasks.iter().any(|task| task.nodes > 1 && task.storage.iter().any(is_local)).then(|| {
            let root = self.folders.of(spec.owner.as_ref());
            format!("each node has lasting folders of its own, unless they all share {}", root.display())
        }))
    }
}

impl Mounts {
    fn needs_rclone(&self, storage: &Storage) -> bool {
        storage.is_remote() && mapping(&storage.source, &self.mapped).is_none()
    }
}

async fn require_programs(spec: &JobSpec, settings: &Mounts, core: &Core) -> Result<()> {
    let all = spec.tasks.iter().flat_map(|task| &task.storage);
    let remote: Vec<&Storage> = all.filter(|storage| settings.needs_rclone(storage)).collect();
    if let Some(first) = remote.first() {
        let found = FileWork::find_programs(&["rclone", "fusermount3", "fusermount"], spec, core).await?;
        let url = shown(&first.source);
        require(found.contains(&"rclone"), || {
            format!(
                "{url} needs rclone, which is not on the job's PATH; install it with `sudo apt install rclone` or \
                 `conda install -c conda-forge rclone`, or map the bucket to a folder with the setting `buckets`"
            )
        })?;
        require(
            found.len() > 1
                || remote.iter().all(|storage| storage.mode == StorageMode::Copy || is_web_file(&storage.source)),
            || {
                "mounting a bucket needs fusermount3, which is not on the job's PATH; install it with \
             `sudo apt install fuse3`, or use `mode: COPY`"
                    .into()
            },
        )?;
    }
    Ok(())
}

fn note_views(spec: &mut JobSpec) -> Result<()> {
    let has_hosts = !hosts::of(spec).is_empty();
    for task in &mut spec.tasks {
        task.needs_own_view |= task.nodes == 1 && has_hosts;
        // The plan is among the variables of a step.
        let size = serde_json::to_vec(&(&task.mounts, &task.storage)).map_or(0, |json| json.len());
        at_most("the size of a task's list of mounts", size + 256 * task.mounts.len(), 8 * limits::ARGUMENT_BYTES)?;
    }
    Ok(())
}
