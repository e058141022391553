//! task-spooler. Each waiting job holds a connection, so `tsp` blocks while about 1,000 wait.

use std::path::PathBuf;
use std::process::Command;

use super::Queue;
use crate::Result;
use crate::commands::{Run, find, until};
use crate::sandbox::Sandbox;

pub struct Spooler {
    program: PathBuf,
    sandbox: Sandbox,
}

impl Spooler {
    pub fn start(slots: usize) -> Result<Self> {
        let spooler = Self { program: find("tsp")?, sandbox: Sandbox::new()? };
        spooler.command(&["-S", &slots.to_string()]).env("TS_MAXFINISHED", "1000000").succeed()?;
        Ok(spooler)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments).env("TS_SOCKET", self.sandbox.file("socket"));
        command
    }
}

impl Queue for Spooler {
    fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    fn submit(&self, argv: &[&str]) -> Command {
        self.command(argv)
    }

    fn run(&self, argv: &[&str]) -> Result {
        self.command(&["-f"]).args(argv).succeed()
    }

    /// It can only wait for the last job, which leaves out any in another slot.
    fn wait_all(&self) -> Result {
        self.command(&["-w"]).succeed()
    }

    fn cancel(&self, id: &str) -> Command {
        self.command(&["-k", id])
    }

    fn follow(&self, id: &str) -> Command {
        self.command(&["-c", id])
    }

    fn list(&self) -> Command {
        self.command(&["-l"])
    }

    fn count_succeeded(&self) -> Result<usize> {
        until("tsp runs nothing", || Ok(self.list().text()?.contains("[run=0/")))?;
        let has_succeeded =
            |line: &&str| matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, "finished", _, "0", ..]);
        Ok(self.list().text()?.lines().filter(has_succeeded).count())
    }
}
