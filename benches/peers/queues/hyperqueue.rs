//! HyperQueue, with a journal and one worker.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::commands::{Background, Run, TRUE, find, until};
use crate::processes::{await_readable, pidfd};
use crate::sandbox::Sandbox;
use crate::{Result, SLOTS, ensure};

pub struct HyperQueue {
    program: PathBuf,
    daemons: Vec<Background>,
    sandbox: Sandbox,
}

impl HyperQueue {
    /// A job that comes sooner after the last takes up to 60 ms more. The scheduler runs at most every
    /// 20 ms, and the worker's socket lacks `TCP_NODELAY`, so its report waits 40 ms for a delayed ACK.
    pub const REST: Duration = Duration::from_millis(200);

    pub fn start() -> Result<Self> {
        let mut queue = Self { program: find("hq")?, daemons: Vec::new(), sandbox: Sandbox::new()? };
        queue.daemons.push(queue.command(&["server", "start", "--journal", "journal"]).background()?);
        until("hq listens", || Ok(queue.command(&["server", "info"]).status()?.success()))?;
        queue.daemons.push(queue.command(&["worker", "start", "--cpus", &SLOTS.to_string()]).background()?);
        queue.run(&[])?;
        Ok(queue)
    }

    /// Submits `true` with these options, and waits. `--wait` can miss the end of a short job, so
    /// it is given a time limit.
    pub fn run(&self, options: &[&str]) -> Result {
        let mut client = self.command(&["submit", "--wait"]).args(options).args(TRUE).background()?;
        await_readable(pidfd(client.0.id().try_into()?)?)?;
        let status = client.0.wait()?;
        ensure(status.success(), format_args!("hq submit: {status}"))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments).env("HQ_SERVER_DIR", self.sandbox.file("server"));
        command
    }
}
