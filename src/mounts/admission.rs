//! What can be said at submit: whether the programs that a task needs are there, and whether it needs a view.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::bucket::{LIST_REMOTES, lists_remote};
use super::plan::mapping;
use super::remote::{Credentials, Remote, is_azure, is_built_in, is_web_file, shown};
use super::{Mounts, hosts, stores};
use crate::actors::facade::{Core, Extension};
use crate::model::environment::Environment;
use crate::model::error::{Result, at_most, require};
use crate::model::limits;
use crate::model::spec::JobSpec;
use crate::model::storage::{Storage, StorageMode};
use crate::snapshot::FileWork;

/// The first that lets uploads be held back and keeps links. Debian's and Ubuntu's is 1.60.
const OLDEST_RCLONE: (u32, u32) = (1, 69);
const GET_RCLONE: &str = "`conda install -c conda-forge rclone`, or from https://rclone.org/install";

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
                "{url} needs rclone, which is not on the job's PATH; install it with {GET_RCLONE}, or map the bucket to a folder with the setting `buckets`"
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
        require_fit_rclone(&remote, spec, core).await?;
        require_regions(settings, spec, core).await?;
    }
    Ok(())
}

/// What a task will find of one store's settings.
struct Profile<'a> {
    env: &'a Environment,
    config: (&'a str, String),
    remotes: String,
}

impl Credentials for Profile<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
    }

    fn file(&self, path: &str) -> Option<String> {
        (path == self.config.0).then(|| self.config.1.clone())
    }

    fn has_remote(&self, name: &str) -> Result<bool> {
        Ok(lists_remote(&self.remotes, name))
    }
}

/// Only a profile that is here already is checked, since a step before the task may yet write one.
async fn require_regions(settings: &Mounts, spec: &JobSpec, core: &Core) -> Result<()> {
    for task in &spec.tasks {
        // A sweep's variable is filled in later.
        for storage in task.storage.iter().filter(|it| settings.needs_rclone(it) && !it.source.contains('$')) {
            let Some(config) = stores::config_to_match(&storage.source) else { continue };
            let base = spec.base_env.clone().unwrap_or_else(|| std::env::vars_os().collect());
            let env = &base.overlaid(&task.env).overlaid(&task.secrets);
            let Some(home) = env.get("HOME") else { continue };
            let path = format!("{}/{config}", home.display());
            let text = FileWork::ask("cat", &["--", &path], env, spec, core).await.unwrap_or_default();
            let remotes = FileWork::ask("rclone", &LIST_REMOTES, env, spec, core).await?;
            if stores::has_endpoint(&storage.source, &text) {
                Remote::of(&storage.source, &Profile { env, config: (&path, text), remotes })?;
            }
        }
    }
    Ok(())
}

async fn require_fit_rclone(remote: &[&Storage], spec: &JobSpec, core: &Core) -> Result<()> {
    // A task's own variables may name its remotes.
    let variables = spec.tasks.iter().flat_map(|task| task.env.iter().chain(task.secrets.iter()));
    let own: Environment =
        variables.filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RCLONE_CONFIG")).collect();
    let ask = async |arguments: &[&str]| FileWork::ask("rclone", arguments, &own, spec, core).await;
    let is_cached = |storage: &Storage| match storage.mode {
        _ if is_web_file(&storage.source) => false,
        StorageMode::Copy => false,
        StorageMode::Mount => !storage.read_only && !storage.source.starts_with("http"),
        StorageMode::MountCached => true,
    };
    if let Some(storage) = remote.iter().find(|storage| is_cached(storage) || is_azure(&storage.source)) {
        let without = if is_azure(&storage.source) { "" } else { "; `mode: COPY` and a read-only MOUNT work with it" };
        require_new_rclone(&ask(&["version"]).await?, &format!("use {}", shown(&storage.source)), without)?;
    }
    // A sweep's variable is filled in later.
    let schemes = remote.iter().filter_map(|storage| Some(storage.source.split_once("://")?.0));
    let others: BTreeSet<&str> = schemes.filter(|scheme| !is_built_in(scheme) && !scheme.contains('$')).collect();
    if others.is_empty() {
        return Ok(());
    }
    let (remotes, backends) = (ask(&LIST_REMOTES).await?, ask(&["help", "backends"]).await?);
    // What is written to that one is gone with the mount.
    let is_backend =
        |name| name != "memory" && backends.lines().any(|line| line.split_whitespace().next() == Some(name));
    for scheme in others {
        require(lists_remote(&remotes, scheme) || is_backend(scheme), || {
            let next = match scheme {
                "hf" => "fetch it in `setup` with `hf download`".into(),
                _ => format!("check its spelling, make a remote named {scheme} with `rclone config`"),
            };
            format!("rclone knows no {scheme}://; {next}, or map it to a folder with the setting `buckets`")
        })?;
    }
    Ok(())
}

/// `said` is what `rclone version` printed. A build that names no version passes.
pub(super) fn require_new_rclone(said: &str, action: &str, more: &str) -> Result<()> {
    let mut numbers = said.strip_prefix("rclone v").unwrap_or_default().split(['.', '-', '\n']).map(str::parse);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else { return Ok(()) };
    require((major, minor) >= OLDEST_RCLONE, || {
        format!(
            "cannot {action} with rclone {major}.{minor}{more}; install {}.{} or later with {GET_RCLONE}",
            OLDEST_RCLONE.0, OLDEST_RCLONE.1
        )
    })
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
