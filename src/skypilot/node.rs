//! This head node: which SkyPilot is installed, and where it keeps its files.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::model::error::{Doing, Error, Result};
use crate::model::text::shell_word;
use crate::store::home::env_path;

/// The skylet version of SkyPilot 0.14.1, whose protocol is the one served.
pub const PROTOCOL_VERSION: u32 = 42;
/// Prints the package's folder without the seconds that importing it takes.
const FIND_PACKAGE: &str = "import importlib.util as u; print(u.find_spec('sky').submodule_search_locations[0])";

#[derive(Debug, Clone)]
pub struct Node {
    pub home: PathBuf,
    /// `~/.sky`, unless `SKY_RUNTIME_DIR` has moved it.
    pub state: PathBuf,
    pub runtime: Runtime,
}

/// How the installed SkyPilot differs from other versions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Runtime {
    /// `None` if SkyPilot was not found.
    pub version: Option<u32>,
    /// Drivers run in `~/sky_workdir`, and not in the home directory.
    pub enters_workdir: bool,
    /// Its clients expect QueueJob to register managed jobs.
    pub registers_managed_jobs: bool,
    /// Its clients expect a list of jobs for a pool's worker, and not one.
    pub lists_a_workers_jobs: bool,
    moves_its_state: bool,
}

impl Runtime {
    fn read(package: Option<&Path>) -> Self {
        let source = |name| package.and_then(|package| std::fs::read_to_string(package.join(name)).ok());
        let constants = source("skylet/constants.py");
        let services = source("skylet/services.py").unwrap_or_default();
        let version = |line: &str| line.strip_prefix("SKYLET_VERSION = ")?.split(['\'', '"']).nth(1)?.parse().ok();
        Self {
            version: constants.iter().flat_map(|constants| constants.lines()).find_map(version),
            enters_workdir: services.contains("SKY_REMOTE_WORKDIR"),
            registers_managed_jobs: services.contains("HasField('managed_job')"),
            lists_a_workers_jobs: source("serve/serve_utils.py")
                .is_none_or(|code| !code.contains("job_ids[0] if job_ids")),
            moves_its_state: constants.is_none_or(|constants| constants.contains("SKY_RUNTIME_DIR")),
        }
    }

    pub fn version(&self) -> u32 {
        self.version.unwrap_or(PROTOCOL_VERSION)
    }

    /// Python inserts by position, so a column that it does not know would break it.
    pub fn has_exit_codes(&self) -> bool {
        self.version() >= 28
    }
}

impl Node {
    /// Asks the node's Python where SkyPilot is.
    pub fn find() -> Result<Self> {
        let unmoved = Self::unexamined(None)?;
        let moved = env_path("SKY_RUNTIME_DIR").map(|root| unmoved.expand(&root.to_string_lossy()).join(".sky"));
        let node = Self::unexamined(moved)?;
        let has_python = |node: &&Self| node.state.join("python_path").exists();
        let asked = [&node, &unmoved].into_iter().find(has_python).unwrap_or(&node);
        let found = asked.python(&["-c", FIND_PACKAGE]).stderr(Stdio::null()).output().doing("run bash")?;
        let package = String::from_utf8_lossy(&found.stdout);
        let runtime = Runtime::read(package.lines().last().filter(|_| found.status.success()).map(Path::new));
        Ok(Self { state: if runtime.moves_its_state { node.state } else { unmoved.state }, runtime, home: node.home })
    }

    /// For those who need only its files.
    pub fn unexamined(state: Option<PathBuf>) -> Result<Self> {
        let home = std::env::home_dir().ok_or_else(|| Error::invalid("there is no home directory; set HOME"))?;
        Ok(Self { state: state.unwrap_or_else(|| home.join(".sky")), home, runtime: Runtime::read(None) })
    }

    /// Expands a leading `~`. A relative path starts at the home directory too, as skylet's do.
    pub fn expand(&self, path: &str) -> PathBuf {
        self.home.join(if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) })
    }

    /// For the few files that `SKY_RUNTIME_DIR` does not move.
    pub fn fixed(&self, name: &str) -> PathBuf {
        self.home.join(".sky").join(name)
    }

    /// Shell that runs the runtime's Python, whichever that is by then.
    pub fn python_words(&self) -> String {
        let file = shell_word(self.state.join("python_path").display());
        format!(
            "env -u PYTHONPATH -u HEADLET_JOB_ID $([ -s {file} ] && cat {file} || command -v python3 || echo python3)"
        )
    }

    pub fn python(&self, arguments: &[&str]) -> Command {
        let mut bash = Command::new("bash");
        bash.args(["-c", &format!(r#"exec {} "$@""#, self.python_words()), "bash"]).args(arguments);
        bash.current_dir(&self.home).stdin(Stdio::null());
        bash
    }

    pub fn teardown_claim(&self) -> PathBuf {
        self.fixed("hooks/.teardown_claim")
    }

    /// A claim is about one life of the machine, and a skylet's start begins another.
    pub fn clear_teardown_claim(&self) {
        let _ = std::fs::remove_file(self.teardown_claim());
    }
}

/// When the machine started, in seconds since the epoch.
pub fn boot_time() -> Result<u64> {
    let stat = std::fs::read_to_string("/proc/stat").doing("read /proc/stat")?;
    let found = stat.lines().find_map(|line| line.strip_prefix("btime ")?.trim().parse().ok());
    found.ok_or("it has no btime").doing("read /proc/stat")
}

/// The time as Python's `time.time()` gives it.
pub fn now() -> f64 {
    seconds(crate::process::clock::wall())
}

pub fn seconds(time: crate::model::time::Timestamp) -> f64 {
    time.as_micros() as f64 / 1e6
}
