//! gflow. It keeps its files under the sandbox's `HOME`, and has no command that waits or follows.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use super::Queue;
use crate::Result;
use crate::commands::{Background, Run, find, until};
use crate::sandbox::Sandbox;

pub struct Gflow {
    program: PathBuf,
    _daemon: Background,
    sandbox: Sandbox,
}

impl Gflow {
    /// As it comes: each job is typed into a tmux session of its own, after a pause of a second.
    pub fn start(slots: usize) -> Result<Self> {
        Self::with_executor("tmux", slots)
    }

    /// Its other executor signals a job's whole group, but looks for jobs that have ended only every 10 s.
    pub fn start_without_tmux(slots: usize) -> Result<Self> {
        Self::with_executor("process", slots)
    }

    fn with_executor(executor: &str, slots: usize) -> Result<Self> {
        let (program, sandbox) = (find("gflow")?, Sandbox::new()?);
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        // It has no slots for CPUs, so a quota stands in for them.
        let config = format!(
            "daemon = {{ host = '127.0.0.1', port = {port} }}\n\
             executor.type = '{executor}'\n\
             quota.default_user.max_running_jobs = {slots}\n"
        );
        std::fs::create_dir_all(sandbox.file(".config/gflow"))?;
        std::fs::write(sandbox.file(".config/gflow/gflow.toml"), config)?;
        // A job reports its end with `gcancel`, from a login shell, which sets its own PATH.
        std::os::unix::fs::symlink(find("gcancel")?, sandbox.file("gcancel"))?;
        std::os::unix::fs::symlink(find("tmux")?, sandbox.file("tmux"))?;
        std::fs::write(sandbox.file(".bash_profile"), "PATH=$HOME:$PATH\n")?;
        let mut daemon = sandbox.command(&program);
        daemon.arg("gflowd").env("PATH", format!("{}:/usr/bin:/bin", sandbox.path().display()));
        daemon.env("TMUX_TMPDIR", sandbox.path()).env("SHELL", "/bin/bash");
        let gflow = Self { program, _daemon: daemon.background()?, sandbox };
        until("gflowd listens", || Ok(gflow.command(&["gqueue"]).status()?.success()))?;
        Ok(gflow)
    }

    /// `gbatch` and the rest only start this program again, which is spared here.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments);
        command
    }

    fn count(&self, states: &str) -> Result<usize> {
        // The first line is a heading, or says that there are none.
        Ok(self.list().args(["--states", states, "--output", "csv"]).text()?.lines().skip(1).count())
    }
}

impl Queue for Gflow {
    fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// A lone path would be read as a script. With `exec`, the job could not report its end.
    fn submit(&self, argv: &[&str]) -> Command {
        self.command(&[&["gbatch", "command"], argv].concat())
    }

    fn submit_for_id(&self, argv: &[&str]) -> Result<String> {
        let said = self.submit(argv).text()?;
        let id = said.strip_prefix("Submitted batch job ").and_then(|rest| rest.split_whitespace().next());
        Ok(id.ok_or_else(|| format!("gbatch printed no id: {said}"))?.into())
    }

    fn run(&self, argv: &[&str]) -> Result {
        self.work_through(argv, 1)
    }

    fn wait_all(&self) -> Result {
        until("gflow runs nothing", || Ok(self.count("Queued,Running")? == 0))
    }

    fn cancel(&self, id: &str) -> Command {
        self.command(&["gcancel", id])
    }

    fn follow(&self, _: &str) -> Command {
        unreachable!("gflow cannot follow a log")
    }

    fn list(&self) -> Command {
        self.command(&["gqueue", "--all"])
    }

    fn count_succeeded(&self) -> Result<usize> {
        self.count("Finished")
    }
}
