//! `~/sky_workdir`, which is where SkyPilot runs every task. Here each job has a directory of its own.

use std::path::{Path, PathBuf};

use super::node::YamlNode;
use super::reader::TaskReader;
use crate::model::task_spec::{TaskSpec, Workdir};

impl TaskReader<'_> {
    /// Moves mounts from `~/sky_workdir` to the task's directory, and notes any script that looks there.
    pub fn sky_workdir(&mut self, document: &YamlNode, task: &mut TaskSpec) {
        let scripts = ["setup", "run", "event_callback"].into_iter().filter_map(|key| document.get(key));
        let variables = document.get("envs").and_then(|envs| envs.entries().ok()).unwrap_or_default();
        // In a container, the task's directory is at that path too.
        let is_misled = |node: &&YamlNode| task.image.is_none() && node.text().is_ok_and(names_it);
        let naming: Vec<_> = scripts.chain(variables).filter(is_misled).collect();
        for node in &naming {
            self.notes.push(format!(
                "{} (line {}) names ~/sky_workdir, but the job runs elsewhere; it starts in its own directory, so \
                 write a relative path, or $PWD in a script",
                node.name(),
                node.line
            ));
        }
        // Without a workdir there is no copy to miss, and such a script finds its mounts where the file put them.
        if task.workdir.is_none() && !naming.is_empty() {
            return;
        }
        let home = self.options.home_dir.as_deref();
        let is_whole = |destination: &Path| within(destination, home).is_some_and(|rest| rest == Path::new("."));
        if task.workdir.is_none()
            && let Some(at) = task.mounts.iter().position(|mount| is_whole(mount.destination.as_path()))
        {
            task.workdir = Some(Workdir::Path(task.mounts.remove(at).source));
        }
        let storage = task.storage.iter_mut().map(|storage| &mut storage.destination);
        for destination in task.mounts.iter_mut().map(|mount| &mut mount.destination).chain(storage) {
            let Some(rest) = within(destination.as_path(), home) else { continue };
            if task.workdir.is_none() {
                self.notes.push(format!(
                    "the mount at ~/sky_workdir/{} goes into the directory that the job runs in; add a `workdir` to \
                     make that a copy",
                    rest.display()
                ));
            }
            *destination = rest.into();
        }
    }
}

/// What follows `~/sky_workdir` in a mount's destination.
fn within(destination: &Path, home: Option<&Path>) -> Option<PathBuf> {
    let mut homes = ["~", "$HOME", "${HOME}"].map(Path::new).into_iter().chain(home);
    let rest = homes.find_map(|home| destination.strip_prefix(home.join("sky_workdir")).ok())?;
    Some(if rest.as_os_str().is_empty() { ".".into() } else { rest.into() })
}

/// Home has many spellings, so any path through a `sky_workdir` counts.
fn names_it(text: &str) -> bool {
    let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut endings = code.flat_map(|line| line.split("/sky_workdir").skip(1));
    endings.any(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || "_-.".contains(c)))
}
