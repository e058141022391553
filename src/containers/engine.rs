//! Running podman or docker for one attempt's container.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{ContainerEngine, ContainerPlan, PLAN, arguments};
use crate::model::error::{Doing, Error, Result, require};
use crate::mounts::plan::{MountPlan, from_variable};

/// Names the engine, for as long as there may be a container.
pub const IN_USE: &str = "engine";

pub struct Engine {
    pub plan: ContainerPlan,
    pub mounts: MountPlan,
    pub kind: ContainerEngine,
    /// The container's.
    pub name: String,
}

impl Engine {
    /// In a step. Every step of an attempt finds the same one, even if another has been installed meanwhile.
    pub fn of_this_attempt() -> Result<Self> {
        let (plan, mounts): (ContainerPlan, _) = (from_variable(PLAN)?, MountPlan::read()?);
        let used = std::fs::read_to_string(mounts.in_work(IN_USE)).ok().and_then(|name| name.parse().ok());
        let kind = used.or_else(|| plan.engines.iter().copied().find(|engine| mounts.has_tool(engine.as_str())));
        let kind = kind.ok_or_else(|| Error::invalid("neither podman nor docker is on the job's PATH; install one"))?;
        let name = format!("headlet-{}", mounts.work.as_path().file_name().unwrap_or_default().display());
        Ok(Self { plan, mounts, kind, name })
    }

    /// From here on there may be a container to remove.
    pub fn note_use(&self) -> Result<()> {
        std::fs::write(self.mounts.in_work(IN_USE), self.kind.as_str()).doing("note the job's container")
    }

    /// It is mounted in the container.
    pub fn control(&self) -> PathBuf {
        self.mounts.in_work("control")
    }

    pub fn keeps_cgroup(&self) -> bool {
        self.kind == ContainerEngine::Podman && self.mounts.has_tool("crun")
    }

    pub fn command<const N: usize>(&self, arguments: [&str; N]) -> Command {
        let mut command = self.mounts.tool(self.kind.as_str());
        if self.keeps_cgroup() {
            // With a bus, podman has systemd move it to a cgroup of its own.
            command.env("DBUS_SESSION_BUS_ADDRESS", "unix:path=/dev/null").arg("--cgroup-manager=cgroupfs");
        }
        command.args(arguments);
        command
    }

    /// Runs it without a word in the job's log, and returns what it said if it failed.
    pub fn quietly<const N: usize>(&self, arguments: [&str; N]) -> Result<(), String> {
        let output = self.command(arguments).output().map_err(|error| error.to_string())?;
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).trim().into()) }
    }

    /// Pulls the image unless it is here, and returns the name that it has here.
    pub fn fetch_image(&self) -> Result<String> {
        let image = &self.plan.image;
        if self.quietly(["image", "inspect", image]).is_ok() {
            return Ok(image.clone());
        }
        let image = arguments::with_registry(image);
        let login = self.log_in(&image)?;
        let pulled = self.command(["pull", &image]).envs(login).status().doing(format_args!("run {}", self.kind))?;
        // The work folder may be kept, and the login is of no more use.
        let _ = std::fs::remove_file(self.mounts.in_work("login.json"));
        let _ = std::fs::remove_dir_all(self.mounts.in_work("login"));
        require(pulled.success(), || {
            format!(
                "cannot pull {image}; {} says why above. --image none runs the job on this machine itself",
                self.kind
            )
        })?;
        Ok(image)
    }

    /// With SkyPilot's variables for a private registry. Returns the variables that lead to this job's own login.
    fn log_in(&self, image: &str) -> Result<Vec<(&'static str, OsString)>> {
        let given = |name| self.mounts.tool_variable(&format!("SKYPILOT_DOCKER_{name}"));
        let Some((user, password)) = given("USERNAME").zip(given("PASSWORD")) else { return Ok(Vec::new()) };
        let server = given("SERVER").unwrap_or_else(|| image.split('/').next().unwrap_or_default().into());
        let login = match self.kind {
            ContainerEngine::Podman => vec![("REGISTRY_AUTH_FILE", self.mounts.in_work("login.json").into())],
            ContainerEngine::Docker => {
                // Another folder of settings would forget which daemon is the user's.
                let context = self.command(["context", "inspect", "--format={{.Endpoints.docker.Host}}"]).output();
                let host = String::from_utf8_lossy(&context.doing("run docker")?.stdout).trim().into();
                vec![("DOCKER_CONFIG", self.mounts.in_work("login").into()), ("DOCKER_HOST", host)]
            }
        };
        let action = format!("log in to {server}");
        let mut command = self.command(["login", "--password-stdin", "--username"]);
        command.arg(user.as_os_str()).arg("--").arg(server.as_os_str()).envs(login.clone());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().doing(&action)?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(password.as_bytes()));
        require(child.wait().doing(&action)?.success(), || {
            format!("cannot {action}; check SKYPILOT_DOCKER_USERNAME and SKYPILOT_DOCKER_PASSWORD")
        })?;
        Ok(login)
    }
}
