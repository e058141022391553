//! HyperQueue, with a journal and one worker.

use std::path::PathBuf;
use std::process::Command;

use crate::commands::{Background, Run, TRUE, find, until};
use crate::sandbox::Sandbox;
use crate::{Result, SLOTS};

pub struct HyperQueue {
    program: PathBuf,
    daemons: Vec<Background>,
    sandbox: Sandbox,
}

impl HyperQueue {
    pub fn start() -> Result<Self> {
        let mut queue = Self { program: find("hq")?, daemons: Vec::new(), sandbox: Sandbox::new()? };
        queue.daemons.push(queue.command(&["server", "start", "--journal", "journal"]).background()?);
        until("hq listens", || Ok(queue.command(&["server", "info"]).status()?.success()))?;
        queue.daemons.push(queue.command(&["worker", "start", "--cpus", &SLOTS.to_string()]).background()?);
        queue.run(&[])?;
        Ok(queue)
    }

    /// Submits `true` with these options, and waits. `--wait` can miss the end of a short job, so
    /// it is given a time limit, whose `timeout` process is counted in.
    pub fn run(&self, options: &[&str]) -> Result {
        let mut command = self.sandbox.command("timeout");
        command.arg("60").arg(&self.program).env("HQ_SERVER_DIR", self.sandbox.file("server"));
        command.args(["submit", "--wait"]).args(options).args(TRUE).succeed()
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments).env("HQ_SERVER_DIR", self.sandbox.file("server"));
        command
    }
}
