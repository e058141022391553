//! This head node: which SkyPilot is installed, and where it keeps its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files::open_shared;
use super::model::job::{SkyJob, Times};
use crate::model::error::{Doing, Error, Result};
use crate::model::text::shell_word;
use crate::process::patience::Patience;
use crate::store::home::env_path;

const PYTHON: Patience = Patience::seconds(600, "SkyPilot's Python");

/// The skylet version of SkyPilot 0.14.1, whose protocol is served to any runtime up to it.
const PROTOCOL_VERSION: u32 = 42;
/// It adds a query for trees of managed jobs, and ports that the server assigns.
const NEWEST_PROTOCOL_VERSION: u32 = 43;
pub const USUAL_PORT: u16 = 46590;
const EXAMINE: &str = include_str!("examine.py");

#[derive(Debug, Clone)]
pub struct Node {
    pub home: PathBuf,
    /// `~/.sky`, unless `SKY_RUNTIME_DIR` has moved it.
    pub state: PathBuf,
    pub runtime: Runtime,
}

/// How the installed SkyPilot differs from other versions.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Its Ray hides GPUs and other accelerators from a task that asks for none. Ray 2.56 no longer does.
    pub hides_accelerators: bool,
    /// Its Python's `site-packages`.
    pub site: Option<PathBuf>,
    /// Those that its scripts begin with.
    pub constants: BTreeMap<String, String>,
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
            hides_accelerators: package.and_then(rays_version).is_none_or(|version| version < (2, 56)),
            site: None,
            constants: BTreeMap::new(),
        }
    }

    pub fn version(&self) -> u32 {
        self.version.unwrap_or(PROTOCOL_VERSION)
    }

    pub fn protocol_version(&self) -> u32 {
        self.version().clamp(PROTOCOL_VERSION, NEWEST_PROTOCOL_VERSION)
    }

    /// Python inserts by position, so a column that it does not know would break it.
    pub fn has_exit_codes(&self) -> bool {
        self.version() >= 28
    }
}

/// Of the Ray that is installed beside this package.
fn rays_version(package: &Path) -> Option<(u32, u32)> {
    std::fs::read_dir(package.parent()?).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        let mut numbers = name.to_str()?.strip_prefix("ray-")?.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

impl Node {
    /// Asks the node's Python where SkyPilot is.
    pub fn find() -> Result<Self> {
        let [node, unmoved] = Self::candidates()?;
        let has_python = |node: &&Self| node.state.join("python_path").exists();
        let asked = [&node, &unmoved].into_iter().find(has_python).unwrap_or(&node);
        let runtime = match asked.ask_python::<(PathBuf, _, _)>(EXAMINE) {
            Ok((package, site, constants)) => Runtime { site: Some(site), constants, ..Runtime::read(Some(&package)) },
            Err(_) => Runtime::read(None),
        };
        Ok(Self { state: if runtime.moves_its_state { node.state } else { unmoved.state }, runtime, home: node.home })
    }

    /// Where `SKY_RUNTIME_DIR` says that its state is, and where runtimes that ignore the variable keep it.
    fn candidates() -> Result<[Self; 2]> {
        let unmoved = Self::unexamined(None)?;
        let moved = env_path("SKY_RUNTIME_DIR").map(|root| unmoved.expand(&root.to_string_lossy()).join(".sky"));
        Ok([Self::unexamined(moved)?, unmoved])
    }

    /// `None` on a machine that SkyPilot has not set up as a node.
    pub fn provisioned() -> Option<Self> {
        Self::candidates().ok()?.iter().find(|node| node.state.join("python_path").exists())?;
        Self::find().ok()
    }

    /// As [`unexamined`](Self::unexamined), for a process that SkyPilot has started.
    pub fn with_jobs() -> Result<Self> {
        let found = Self::candidates()?.into_iter().find(|node| node.state.join("jobs.db").exists());
        found.ok_or_else(|| Error::invalid("SkyPilot's jobs.db was not found"))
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

    /// headlet's own files among SkyPilot's. They are there only while the hook is.
    pub fn own_folder(&self) -> PathBuf {
        self.fixed("headlet")
    }

    pub fn skylet_log(&self) -> PathBuf {
        self.state.join("skylet.log")
    }

    /// Where SkyPilot puts a job's program.
    pub fn program(&self, id: i64) -> PathBuf {
        self.fixed(&format!("sky_app/sky_job_{id}"))
    }

    pub fn run_log(&self, job: &SkyJob) -> PathBuf {
        self.expand(&job.log_dir).join("run.log")
    }

    /// A value at the top of the cluster's description.
    pub fn described(&self, key: &str) -> Option<String> {
        let description = std::fs::read_to_string(self.fixed("sky_ray.yml")).ok()?;
        description.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().into()))
    }

    /// The port that the last skylet had.
    pub fn last_port(&self) -> Option<u16> {
        std::fs::read_to_string(self.state.join("skylet_port")).ok()?.trim().parse().ok()
    }

    /// Older clients dial the usual port, wherever skylet has drifted to.
    pub fn assigned_port(&self) -> Option<u16> {
        self.last_port().filter(|&port| port != USUAL_PORT && self.runtime.version() >= NEWEST_PROTOCOL_VERSION)
    }

    /// Runs code whose last line of output is JSON. Fails with the last line of its complaint.
    pub fn ask_python<T: DeserializeOwned>(&self, code: &str) -> Result<T, String> {
        let said = PYTHON.output(&mut self.python(&["-c", code])).map_err(|error| error.to_string())?;
        let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
        serde_json::from_str(&last_line(&said.stdout)).map_err(|_| last_line(&said.stderr))
    }

    /// Runs the command to its end, with its output in skylet's log.
    pub fn run_logged(&self, mut command: Command) -> Result<(), String> {
        let path = self.skylet_log();
        let log = || open_shared(&path).map_err(|error| error.to_string());
        let status = PYTHON.status(command.stdout(log()?).stderr(log()?)).map_err(|error| error.to_string())?;
        status.success().then_some(()).ok_or_else(|| format!("{status}; see {}", path.display()))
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

pub fn times() -> Result<Times> {
    Ok(Times { boot: boot_time()?, now: now() })
}

/// The time as Python's `time.time()` gives it.
pub fn now() -> f64 {
    seconds(crate::process::clock::wall())
}

pub fn seconds(time: crate::model::time::Timestamp) -> f64 {
    time.as_micros() as f64 / 1e6
}
