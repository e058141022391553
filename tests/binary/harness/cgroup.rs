//! Cgroups beneath the test's own.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::Process;

pub struct Cgroup {
    pub path: PathBuf,
}

impl Cgroup {
    /// A cgroup in the v2 hierarchy.
    pub(super) fn unified(name: &str) -> Result<Self, String> {
        Self::create(None, name).filter(|cgroup| cgroup.path.join("cgroup.kill").exists()).ok_or("a cgroup v2".into())
    }

    /// A cgroup whose processes are killed when they use more memory than this.
    pub(super) fn limiting_memory(name: &str, bytes: u64) -> Result<Self, String> {
        let versions =
            [(Some("memory"), "memory.limit_in_bytes", "memory.swappiness"), (None, "memory.max", "memory.swap.max")];
        let limited = versions.into_iter().find_map(|(controller, limit, swap)| {
            let cgroup = Self::create(controller, name)?;
            fs::write(cgroup.path.join(limit), bytes.to_string()).ok()?;
            let _ = fs::write(cgroup.path.join(swap), "0");
            Some(cgroup)
        });
        limited.ok_or("a memory cgroup".into())
    }

    fn create(v1_controller: Option<&str>, name: &str) -> Option<Self> {
        let myself = Process::myself().ok()?;
        let own = myself.cgroups().ok()?.into_iter().find(|cgroup| match v1_controller {
            Some(controller) => cgroup.controllers.iter().any(|other| other == controller),
            None => cgroup.hierarchy == 0,
        })?;
        let mount = myself.mountinfo().ok()?.into_iter().find(|mount| match v1_controller {
            Some(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        })?;
        let path = mount.mount_point.join(Path::new(&own.pathname).strip_prefix(&mount.root).ok()?).join(name);
        fs::create_dir(&path).ok()?;
        Some(Self { path })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        super::poll(|| remove(&self.path).ok());
    }
}

fn remove(cgroup: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(cgroup)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    fs::remove_dir(cgroup)
}
