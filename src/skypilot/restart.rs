//! Starting the stand-in again: when the node starts, if it is installed, and after it was killed.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::node::{Node, Runtime};
use super::takeover;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};
use crate::model::text::OsText;
use crate::process::machine;
use crate::store::home::write_private;

/// How the stand-in is started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Invocation {
    pub program: PathBuf,
    /// Those of `headlet skylet`, but for how it starts.
    pub arguments: Vec<OsText>,
    pub cwd: PathBuf,
    pub environment: Environment,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    Foreground,
    Detached,
    Installed,
    /// It makes way for one in the foreground, which may be systemd's answer to the same kill.
    AfterAKill,
}

/// A stand-in that has not stopped in good order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Running {
    invocation: Invocation,
    pub start: Start,
    boot: String,
    runtime: Runtime,
}

impl Running {
    pub fn read(node: &Node) -> Option<Self> {
        read::<Self>(node, "running.json").filter(|running| machine::boot_id().is_ok_and(|boot| boot == running.boot))
    }

    pub fn note(node: &Node, invocation: Invocation, start: Start) -> Result<()> {
        write(
            node,
            "running.json",
            &Self { invocation, start, boot: machine::boot_id()?, runtime: node.runtime.clone() },
        )
    }

    /// Whether `wanted` would be no different. One in the foreground is someone else's to restart.
    pub fn may_stay_for(&self, wanted: &Invocation, node: &Node) -> bool {
        let is_the_same = self.invocation.arguments == wanted.arguments && takeover::runs_this_program(node);
        self.runtime == node.runtime && (is_the_same || self.start == Start::Foreground)
    }

    pub fn forget(node: &Node) {
        let _ = std::fs::remove_file(node.own_folder().join("running.json"));
    }
}

impl Invocation {
    pub fn own_variables(&self) -> Environment {
        self.environment.without(|name| !name.as_encoded_bytes().starts_with(b"HEADLET_"))
    }

    /// Other variables than headlet's own come afresh from SkyPilot, at each start.
    pub fn install(&self, node: &Node) -> Result<()> {
        write(node, "installed.json", &Self { environment: self.own_variables(), ..self.clone() })
    }

    pub fn installed(node: &Node) -> Option<Self> {
        let installed: Self = read(node, "installed.json")?;
        Some(Self { environment: installed.environment.overlaid(&machine::environment()), ..installed })
    }

    /// Returns once it stands in.
    pub fn start(&self, node: &Node, how: Start) -> Result<()> {
        let flag = if how == Start::Installed { "--install" } else { "--after-a-kill" };
        let mut command = Command::new(&self.program);
        command.args(["skylet", flag]).args(self.arguments.iter().map(OsText::as_os_str));
        command.env_clear().envs(self.environment.iter());
        command.current_dir(if self.cwd.is_dir() { &self.cwd } else { &node.home });
        command.stdin(Stdio::null());
        node.run_logged(command).doing("start headlet")
    }
}

/// Starts a stand-in that was killed again, and says whether there is one now. No process watches
/// it, so this falls to whoever needs it next.
pub fn ensure_stand_in(node: &Node) -> bool {
    if takeover::is_standing_in(node) {
        return true;
    }
    let killed = Running::read(node).filter(|_| !takeover::has_python_skylet(node));
    killed.is_some_and(|killed| {
        killed.invocation.start(node, Start::AfterAKill).is_ok() && takeover::is_standing_in(node)
    })
}

fn read<T: serde::de::DeserializeOwned>(node: &Node, name: &str) -> Option<T> {
    serde_json::from_slice(&std::fs::read(node.own_folder().join(name)).ok()?).ok()
}

/// An environment may hold credentials, so only the user can read it.
fn write(node: &Node, name: &str, value: &impl Serialize) -> Result<()> {
    let path = node.own_folder().join(name);
    write_private(&path, &serde_json::to_vec(value).doing(format_args!("write {}", path.display()))?)
}
