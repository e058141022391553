//! cgroup v2's memory and cpu controllers, which make reservations into limits.
//!
//! A group that passes controllers down may hold no process itself, so each has a leaf:
//!
//! ```text
//! scope ── spawner
//!       └─ headlet-NAME (cpu.weight) ── worker
//!                                    └─ task (memory.max)
//! ```

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::cgroup;
use super::tree::Tree;
use crate::model::enforcement::Reserved;

/// A command that runs another in a cgroup of its own from systemd, where that has the controllers.
///
/// The agent's own unit would not do: systemd cannot restart one that passes controllers down while a job lives in it.
pub fn scope_command() -> Option<Command> {
    let offered = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").ok()?;
    if !offered.contains("memory") || !Path::new("/run/systemd/system").exists() {
        return None;
    }
    let mut command = Command::new("systemd-run");
    command.arg(if nix::unistd::geteuid().is_root() { "--system" } else { "--user" });
    command.args(["--scope", "--quiet", "--collect", "--no-ask-password", "--description=headlet's jobs"]);
    command.args(["--property=Delegate=yes", "--property=TasksMax=infinity"]);
    let own = cgroup::own(None)?;
    // Units stop in the reverse order, so at a reboot the agent's gives the jobs their grace period first.
    if let Some(unit) = own.file_name()?.to_str().filter(|name| name.ends_with(".service")) {
        command.arg(format!("--property=Before={unit}"));
    }
    Some(command)
}

/// Has this process's cgroup pass the controllers down, and returns it. That takes the root group, or one with no other process.
pub fn enable_beneath_me() -> Option<PathBuf> {
    let parent = cgroup::writable_parent()?;
    let is_alone = || cgroup::members(&parent) == [std::process::id() as i32];
    let enabled = pass_down(&parent).is_ok()
        || (is_alone() && cgroup::create_and_join(&parent.join("spawner")).and_then(|()| pass_down(&parent)).is_ok());
    enabled.then_some(parent)
}

fn pass_down(group: &Path) -> io::Result<()> {
    fs::write(group.join("cgroup.subtree_control"), "+memory +cpu")
}

/// Moves this worker to a leaf of its group, so that its tasks can have another.
pub fn divide(workers_group: &Path) -> io::Result<()> {
    cgroup::create_and_join(&workers_group.join("worker")).and_then(|()| pass_down(workers_group))
}

/// One task's cgroup. It is removed when this is dropped.
pub struct TaskGroup {
    pub path: PathBuf,
    members: File,
}

impl TaskGroup {
    pub fn create(workers_group: &Path, reserved: Reserved) -> io::Result<Self> {
        let path = workers_group.join("task");
        fs::write(workers_group.join("cpu.weight"), reserved.cpu_weight().to_string())?;
        fs::create_dir(&path)?;
        let members =
            File::options().write(true).open(path.join("cgroup.procs")).inspect_err(|_| cgroup::remove(&path))?;
        let group = Self { path, members };
        if let Some(limit) = reserved.memory_limit() {
            fs::write(group.path.join("memory.max"), limit.to_string())?;
            fs::write(group.path.join("memory.oom.group"), "1")?;
            // A kernel without swap has no such file.
            let _ = fs::write(group.path.join("memory.swap.max"), "0");
        }
        Ok(group)
    }

    /// A process joins by writing `0` here.
    pub fn entrance(&self) -> BorrowedFd<'_> {
        self.members.as_fd()
    }

    /// Whether one of this worker's descendants has been moved out, as by `systemd-run --user --scope`.
    pub fn has_lost_a_process(&self) -> bool {
        let is_outside =
            |pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|group| !group.ends_with("/task\n"));
        Tree::now().descendants(std::process::id() as i32).iter().any(|process| is_outside(process.pid))
    }

    /// Whether the kernel has killed for this group's own limit, and not for want of memory on the machine.
    pub fn has_overrun(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        ["oom ", "oom_kill "]
            .iter()
            .all(|name| events.lines().any(|line| line.strip_prefix(name).is_some_and(|count| count != "0")))
    }
}

impl Drop for TaskGroup {
    fn drop(&mut self) {
        cgroup::remove(&self.path);
    }
}
