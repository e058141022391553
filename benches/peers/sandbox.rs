//! A fresh directory and environment for one contestant, and the processes started in it.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use headlet::JobSpec;
use procfs::process::Process;

use crate::commands::until;
use crate::{Result, processes};

/// Dropping it ends whatever was started in it.
pub struct Sandbox(PathBuf);

/// Holds every sandbox. `/tmp` is often in memory, where syncing is free.
fn root() -> PathBuf {
    format!("/var/tmp/headlet-peers-{}", std::process::id()).into()
}

/// Sandboxes are deleted only at the end: for a minute after many files are deleted, ext4 without a
/// journal is slow to create others, and one contestant would pay for the last one's clean-up.
pub fn remove_all() {
    let _ = std::fs::remove_dir_all(root());
}

impl Sandbox {
    pub fn new() -> Result<Self> {
        std::fs::create_dir_all(root())?;
        Ok(Self(tempfile::tempdir_in(root())?.keep()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Small and fixed: cargo's `LD_LIBRARY_PATH` alone would slow every spawn.
    fn environment(&self) -> [(OsString, OsString); 3] {
        let here = self.path();
        [("PATH", Path::new("/usr/bin:/bin")), ("HOME", here), ("TMPDIR", here)]
            .map(|(name, value)| (name.into(), value.into()))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment()).current_dir(self.path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn job(&self, argv: &[&str]) -> JobSpec {
        let mut spec = JobSpec::argv(argv.iter().copied()).cwd(self.path().to_owned());
        spec.base_env = Some(self.environment().into_iter().collect());
        spec
    }

    /// The live processes that have this sandbox's `HOME`, or a path in it as an argument.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let is_inside = |process: &Process| {
            process.environ().is_ok_and(|all| all.get(OsStr::new("HOME")).is_some_and(|home| home == self.path()))
                || process.cmdline().is_ok_and(|argv| argv.iter().any(|word| Path::new(word).starts_with(self.path())))
        };
        Ok(procfs::process::all_processes()?.flatten().filter(is_inside).collect())
    }

    /// Waits until exactly `count` `sleep` processes are running, and returns them.
    pub fn sleepers(&self, count: usize) -> Result<Vec<Process>> {
        let mut found = Vec::new();
        until(&format!("{count} `sleep` processes run"), || {
            found.clear();
            found.extend(self.processes()?.into_iter().filter(processes::is_sleeper));
            Ok(found.len() == count)
        })?;
        Ok(found)
    }

    /// The memory of everything but the jobs themselves, in KiB of PSS.
    pub fn overhead_kib(&self) -> Result<f64> {
        self.processes()?.iter().filter(|process| !processes::is_sleeper(process)).map(processes::pss_kib).sum()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let ended = until("the sandbox is empty", || {
            let left = self.processes()?;
            // headlet's spawner goes by itself once its workers have, and removes their cgroups first.
            let is_spawner = |process: &&Process| process.stat().is_ok_and(|stat| stat.comm == "headlet-spawner");
            left.iter().filter(|process| !is_spawner(process)).for_each(processes::kill);
            Ok(left.is_empty())
        });
        if let Err(error) = ended {
            eprintln!("{}: {error}", self.path().display());
        }
    }
}
