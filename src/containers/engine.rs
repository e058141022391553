//! Running podman or docker for one attempt's container.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::control::Control;
use super::{ContainerEngine, ContainerPlan, PLAN};
use crate::model::error::{Doing, Result};
use crate::model::text::OsText;
use crate::mounts::plan::{MountPlan, from_variable, read_json, write_json};
use crate::process::patience::Patience;

/// Names the engine, for as long as there may be a container.
pub const IN_USE: &str = "engine";
/// Holds what is [`Noted`]. It is written just before the container is made.
pub const NOTED: &str = "container.json";

/// How an engine is set up on this machine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub version: String,
    /// Whether root in the container is the user outside it.
    pub is_rootless: bool,
    /// Only then can podman leave the container the user's groups, and the job's cgroup with its limits and accounting.
    pub runs_crun: bool,
    /// Where podman keeps its images.
    pub store: Option<PathBuf>,
    /// Where podman downloads them to. Version 3 does not say.
    #[serde(default)]
    pub downloads: Option<PathBuf>,
    /// The uids outside that a rootless podman's other users have.
    pub subordinate_uids: Vec<std::ops::Range<u64>>,
}

impl Traits {
    /// From the JSON of either engine's `info`. A `docker` may be podman under that name.
    pub fn of(info: &Value) -> Self {
        let text = |path| info.pointer(path).and_then(Value::as_str);
        let list = |path| info.pointer(path).and_then(Value::as_array).into_iter().flatten();
        let range = |map: &Value| {
            let first = map["host_id"].as_u64().filter(|_| map["container_id"] != 0)?;
            Some(first..first + map["size"].as_u64()?)
        };
        Self {
            version: text("/version/Version").or(text("/ServerVersion")).unwrap_or_default().into(),
            is_rootless: info["host"]["security"]["rootless"] == true
                || list("/SecurityOptions").any(|option| option == "name=rootless"),
            runs_crun: text("/host/ociRuntime/name").is_some_and(|name| name.ends_with("crun")),
            store: text("/store/graphRoot").map(Into::into),
            downloads: text("/store/imageCopyTmpDir").map(Into::into),
            subordinate_uids: list("/host/idMappings/uidmap").filter_map(range).collect(),
        }
    }
}

/// What the step that starts the container tells the later ones.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Noted {
    pub traits: Traits,
    /// As this engine knows it.
    pub image: String,
    /// The folders of this machine that the container can write in.
    pub writable: Vec<OsText>,
}

pub struct Engine {
    pub plan: ContainerPlan,
    pub mounts: MountPlan,
    pub kind: ContainerEngine,
    pub noted: Noted,
    /// The container's.
    pub name: String,
    pub control: Control,
}

impl Engine {
    pub fn new(plan: ContainerPlan, mounts: MountPlan, kind: ContainerEngine) -> Self {
        let name = format!("headlet-{}", mounts.work.as_path().file_name().unwrap_or_default().display());
        // Until it has been asked: podman prefers crun.
        let runs_crun = kind == ContainerEngine::Podman && mounts.has_tool("crun");
        let noted = Noted { traits: Traits { runs_crun, ..Traits::default() }, ..Noted::default() };
        Self { control: Control(mounts.in_work("control")), plan, mounts, kind, noted, name }
    }

    /// In a step after the one that has chosen it.
    pub fn of_this_attempt() -> Result<Self> {
        let (plan, mounts) = (from_variable(PLAN)?, MountPlan::read()?);
        let used = std::fs::read_to_string(mounts.in_work(IN_USE)).doing("find the job's container")?;
        let mut engine = Self::new(plan, mounts, used.parse().unwrap_or(ContainerEngine::Podman));
        if let Ok(noted) = read_json(&engine.mounts.in_work(NOTED)) {
            engine.noted = noted;
        }
        Ok(engine)
    }

    /// From here on there may be a container to remove.
    pub fn note_use(&self) -> Result<()> {
        write_json(&self.mounts.in_work(NOTED), &self.noted)?;
        let (draft, note) = (self.mounts.in_work("engine.new"), self.mounts.in_work(IN_USE));
        let written = std::fs::write(&draft, self.kind.as_str()).and_then(|()| std::fs::rename(draft, note));
        written.doing("note the job's container")
    }

    pub fn keeps_cgroup(&self) -> bool {
        self.kind == ContainerEngine::Podman && self.noted.traits.runs_crun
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

    pub fn patience(&self, seconds: u64) -> Patience {
        Patience::seconds(seconds, self.kind.as_str())
    }

    /// Runs it without a word in the job's log, and returns what it printed. If it fails, the error is what it said.
    pub fn ask(&self, seconds: u64, command: &mut Command) -> io::Result<String> {
        let output = self.patience(seconds).output(command)?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(io::Error::other(text(&output.stderr))) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rootless_docker_is_told_from_roots() {
        let is_rootless = |options| Traits::of(&json!({ "SecurityOptions": options })).is_rootless;
        assert!(is_rootless(["name=seccomp,profile=default", "name=rootless"]));
        assert!(!is_rootless(["name=seccomp,profile=default", "name=cgroupns"]));
    }
}
