//! pueue. It starts every job through a shell, and keeps its files under the sandbox's `HOME`.

use std::path::PathBuf;
use std::process::Command;

use super::Queue;
use crate::Result;
use crate::commands::{Background, Run, find, until};
use crate::sandbox::Sandbox;

pub struct Pueue {
    program: PathBuf,
    _daemon: Background,
    sandbox: Sandbox,
}

impl Pueue {
    pub fn start(slots: usize) -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let (config, here) = (sandbox.file("pueue.yml"), sandbox.path().display());
        std::fs::write(&config, format!("shared:\n  pueue_directory: {here}\n  runtime_directory: {here}\n"))?;
        let daemon = sandbox.command(find("pueued")?).env("PUEUE_CONFIG_PATH", config).background()?;
        let pueue = Self { program: find("pueue")?, _daemon: daemon, sandbox };
        until("pueued listens", || Ok(pueue.command(&["parallel", &slots.to_string()]).status()?.success()))?;
        Ok(pueue)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments).env("PUEUE_CONFIG_PATH", self.sandbox.file("pueue.yml"));
        command
    }
}

impl Queue for Pueue {
    fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    fn submit(&self, argv: &[&str]) -> Command {
        self.command(&[&["add", "--print-task-id", "--", "exec"], argv].concat())
    }

    fn run(&self, argv: &[&str]) -> Result {
        self.command(&["wait", &self.submit_for_id(argv)?]).succeed()
    }

    fn wait_all(&self) -> Result {
        self.command(&["wait"]).succeed()
    }

    fn cancel(&self, id: &str) -> Command {
        self.command(&["kill", id])
    }

    fn follow(&self, id: &str) -> Command {
        self.command(&["follow", id])
    }

    fn list(&self) -> Command {
        self.command(&["status"])
    }

    fn count_succeeded(&self) -> Result<usize> {
        Ok(self.list().arg("--json").text()?.matches(r#""result":"Success""#).count())
    }
}
