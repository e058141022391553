//! cgroup v2, the second line of containment. Groups are made only beneath the spawner's own.

use std::path::{Path, PathBuf};
use std::{fs, io};

use procfs::process::Process;

use crate::model::ids::WorkerName;

/// The directory of this process's cgroup: in v2, or in the v1 hierarchy with this controller.
pub fn own(controller: Option<&str>) -> Option<PathBuf> {
    let me = Process::myself().ok()?;
    let mut groups = me.cgroups().ok()?.into_iter();
    let group = groups.find(|group| match controller {
        Some(name) => group.controllers.iter().any(|has| has == name),
        None => group.hierarchy == 0,
    })?;
    me.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_hierarchy = match controller {
            Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
            None => mount.fs_type == "cgroup2",
        };
        let within = Path::new(&group.pathname).strip_prefix(&mount.root).ok().filter(|_| is_hierarchy)?;
        Some(mount.mount_point.join(within))
    })
}

/// This process's cgroup, if groups can be made beneath it, joined and killed.
pub fn writable_parent() -> Option<PathBuf> {
    let parent = own(None)?;
    nix::unistd::access(&parent.join("cgroup.procs"), nix::unistd::AccessFlags::W_OK).ok()?;
    // Not fastrand's: every worker would inherit its state from the spawner, and draw the same numbers.
    let probe = of_worker(&parent, WorkerName(uuid::Uuid::now_v7().as_u64_pair().1));
    fs::create_dir(&probe).ok()?;
    let killable = probe.join("cgroup.kill").exists();
    remove(&probe);
    killable.then_some(parent)
}

pub fn of_worker(parent: &Path, name: WorkerName) -> PathBuf {
    parent.join(format!("headlet-{name}"))
}

/// Makes the group and moves this process into it.
pub fn create_and_join(cgroup: &Path) -> io::Result<()> {
    fs::create_dir(cgroup)?;
    join(cgroup)
}

fn join(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")
}

/// Kills everything in the group, even processes that we may not signal.
pub fn kill(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.kill"), "1")
}

/// Moves a process to the group above, where [`kill`] spares it.
pub fn move_out(cgroup: &Path, pid: i32) -> io::Result<()> {
    fs::write(cgroup.with_file_name("cgroup.procs"), pid.to_string())
}

/// As [`kill`], for a worker, which steps out meanwhile if it is in the group itself.
pub fn kill_all_but_me(cgroup: &Path) -> io::Result<()> {
    if !members(cgroup).contains(&(std::process::id() as i32)) {
        return kill(cgroup);
    }
    move_out(cgroup, 0)?;
    kill(cgroup).and(join(cgroup))
}

/// The processes in the group, and in any that a job made beneath it.
pub fn members(cgroup: &Path) -> Vec<i32> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    listed
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .chain(subgroups(cgroup).flat_map(|below| members(&below)))
        .collect()
}

/// Removes the group, if it is empty.
pub fn remove(cgroup: &Path) {
    if fs::remove_dir(cgroup).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
        for below in subgroups(cgroup) {
            remove(&below);
        }
        let _ = fs::remove_dir(cgroup);
    }
}

fn subgroups(cgroup: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}
