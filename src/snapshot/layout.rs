//! Where each copy goes, and what the job looks like once it runs from them.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use super::Snapshot;
use crate::model::spec::JobSpec;
use crate::model::storage::Storage;
use crate::model::task_spec::{Mount, TaskSpec, Workdir};

/// Gives a path without its links.
type RealPath<'a> = &'a mut dyn FnMut(&Path) -> Option<PathBuf>;

/// The job as it runs from copies under `root`, and those copies. `None` if it needs none. It touches no file itself.
///
/// Tasks that name the same workdir share one copy, so that they see each other's outputs.
pub fn plan(spec: &JobSpec, root: &Path, real: RealPath<'_>) -> Option<(JobSpec, Snapshot)> {
    if !super::has_files(spec) {
        return None;
    }
    let mut spec = spec.clone();
    let mut workdirs: Vec<Workdir> = Vec::new();
    for task in &mut spec.tasks {
        resolve(task, spec.cwd.as_ref().map_or(Path::new(""), |cwd| cwd.as_path()), real);
        workdirs.extend(task.workdir.clone().filter(|workdir| !workdirs.contains(workdir)));
    }
    let place = |position: usize| match workdirs.len() {
        1 => root.join("workdir"),
        _ => root.join(format!("workdir-{position}")),
    };
    let copy_of = |task: &TaskSpec| workdirs.iter().position(|known| task.workdir.as_ref() == Some(known)).map(place);

    // Tasks that want different files at one place must each get theirs as they start.
    let mut claims: HashMap<PathBuf, HashSet<_>> = HashMap::new();
    for task in &spec.tasks {
        for mount in &task.mounts {
            if let Some(target) = within(copy_of(task).as_deref(), mount, &task.storage) {
                claims.entry(target).or_default().insert(mount.source.clone());
            }
        }
    }
    let mut mounts = Vec::new();
    let mut listed = HashSet::new();
    let mut staged = HashMap::new();
    for task in &mut spec.tasks {
        let copy = copy_of(task);
        task.mounts.retain_mut(|mount| {
            let direct = within(copy.as_deref(), mount, &task.storage).filter(|target| claims[target].len() == 1);
            let stays = direct.is_none();
            let next = root.join("mounts").join(staged.len().to_string());
            let target = direct.unwrap_or_else(|| staged.entry(mount.source.clone()).or_insert(next).clone());
            let pair = (std::mem::replace(&mut mount.source, (&target).into()), target.into());
            if listed.insert(pair.clone()) {
                mounts.push(pair);
            }
            stays
        });
        task.workdir = None;
        task.cwd = copy.map(Into::into).or(task.cwd.take());
    }
    let workdirs: Vec<_> =
        workdirs.iter().enumerate().map(|(at, workdir)| (workdir.clone(), place(at).into())).collect();
    let clones = workdirs.iter().any(|(workdir, _)| matches!(workdir, Workdir::Git { .. }));
    let git_env = spec.base_env.clone().filter(|_| clones).unwrap_or_default();
    let secrets = spec.tasks.iter().flat_map(|task| task.secrets.iter()).collect();
    Some((spec, Snapshot { root: root.into(), workdirs, mounts, git_env, secrets, ..Snapshot::default() }))
}

/// Makes the task's sources absolute, and drops mounts that are in place already.
fn resolve(task: &mut TaskSpec, job_directory: &Path, real: RealPath<'_>) {
    let base = task.cwd.as_ref().map_or(job_directory, |cwd| cwd.as_path());
    let full = |path: &Path| base.join(path).components().collect::<PathBuf>();
    if let Some(Workdir::Path(path)) = &mut task.workdir {
        *path = full(path.as_path()).into();
    }
    task.mounts.retain_mut(|Mount { source, destination }| {
        *source = full(source.as_path()).into();
        let lands_in_copy = task.workdir.is_some() && destination.as_path().is_relative();
        // In a container or in storage, the same path is another place.
        let lands_elsewhere = task.image.is_some() || is_covered(destination.as_path(), &task.storage);
        lands_in_copy || lands_elsewhere || !is_same_place(&full(destination.as_path()), source.as_path(), real)
    });
}

/// Placing such a mount would undo every edit that was made to its source since the submit.
fn is_same_place(one: &Path, other: &Path, real: RealPath<'_>) -> bool {
    one == other || real(one).zip(real(other)).is_some_and(|(one, other)| one == other)
}

/// The mount's place, if that is inside the copy of a workdir.
fn within(copy: Option<&Path>, mount: &Mount, storage: &[Storage]) -> Option<PathBuf> {
    let destination = mount.destination.as_path();
    let inside = destination.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    // Each element of a sweep may fill in another place.
    let is_settled = !mount.destination.as_bytes().contains(&b'{');
    copy.filter(|_| inside && is_settled && !is_covered(destination, storage))
        .map(|copy| copy.join(destination).components().collect())
}

fn is_covered(destination: &Path, storage: &[Storage]) -> bool {
    storage.iter().any(|storage| storage.covers(destination))
}
