//! headlet, as a daemon and embedded.

use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt};
use headlet::{Agent, Client, Settings, block_on};
use tokio::runtime::Runtime;

use super::Queue;
use crate::commands::{Background, Run, until};
use crate::sandbox::Sandbox;
use crate::{Result, SLOTS};

const STATE: &str = "state";

pub struct Headlet {
    pub runtime: Runtime,
    agent: Background,
    program: PathBuf,
    sandbox: Rc<Sandbox>,
}

impl Headlet {
    pub fn start(slots: usize) -> Result<Self> {
        Self::start_in(Rc::new(Sandbox::new()?), slots, &[])
    }

    /// Returns once the agent answers. `wrapper` is put before its command line.
    pub fn start_in(sandbox: Rc<Sandbox>, slots: usize, wrapper: &[&str]) -> Result<Self> {
        let program = std::env::var_os("HEADLET_BENCH_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_headlet").into());
        let program = std::path::absolute(program)?;
        let mut command = sandbox.command(wrapper.first().map_or_else(|| program.clone(), PathBuf::from));
        if let [_, arguments @ ..] = wrapper {
            command.args(arguments).arg(&program);
        }
        command.args(["agent", "--cpus", &slots.to_string()]).env("HEADLET_HOME", sandbox.file(STATE));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let headlet = Self { runtime, agent: command.background()?, program, sandbox };
        until("the agent listens", || Ok(headlet.connect().is_ok()))?;
        headlet.runtime.block_on(headlet.connect()?.info())?;
        Ok(headlet)
    }

    pub fn pid(&self) -> u32 {
        self.agent.0.id()
    }

    pub fn state(&self) -> PathBuf {
        self.sandbox.file(STATE)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(self.runtime.block_on(Client::connect_to(self.state()))?)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.program);
        command.args(arguments).env("HEADLET_HOME", self.sandbox.file(STATE));
        command
    }

    /// Much faster than a command for each.
    pub fn submit_many(&self, spec: &headlet::JobSpec, jobs: usize) -> Result<Vec<headlet::Submitted>> {
        let client = self.connect()?;
        self.runtime.block_on(many(jobs, 64, |_| client.submit(spec.clone())))
    }

    /// Stops the agent, leaving its queue for the next one.
    pub fn stop(mut self) -> Result {
        self.command(&["shutdown"]).succeed()?;
        Ok(self.agent.0.wait().map(drop)?)
    }
}

impl Drop for Headlet {
    fn drop(&mut self) {
        // An orderly end also removes the agent's cgroups.
        if matches!(self.agent.0.try_wait(), Ok(None)) {
            let _ = self.command(&["shutdown", "--cancel"]).status();
        }
    }
}

impl Queue for Headlet {
    fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    fn submit(&self, argv: &[&str]) -> Command {
        self.command(&[&["submit", "--"], argv].concat())
    }

    fn run(&self, argv: &[&str]) -> Result {
        self.command(&["run", "--"]).args(argv).succeed()
    }

    fn wait_all(&self) -> Result {
        self.command(&["wait", "--all"]).succeed()
    }

    fn cancel(&self, id: &str) -> Command {
        self.command(&["cancel", id])
    }

    fn follow(&self, id: &str) -> Command {
        self.command(&["logs", "--follow", id])
    }

    fn list(&self) -> Command {
        self.command(&["queue", "--all"])
    }

    fn count_succeeded(&self) -> Result<usize> {
        let jobs: Vec<serde_json::Value> = serde_json::from_str(&self.list().arg("--json").text()?)?;
        Ok(jobs.iter().filter(|job| job["state"] == "succeeded").count())
    }
}

/// Does `work` with an agent inside this process.
pub fn embedded<T>(sandbox: &Sandbox, settings: Settings, work: impl FnOnce(&Agent) -> Result<T>) -> Result<T> {
    let agent = Agent::builder().home(sandbox.file(STATE)).settings(settings).cpus(SLOTS as u32).start()?;
    let outcome = work(&agent);
    block_on(agent.shutdown())?;
    outcome
}

/// Makes `count` calls, `at_once` of them at a time.
pub async fn many<T, Call>(count: usize, at_once: usize, call: impl FnMut(usize) -> Call) -> Result<Vec<T>>
where
    Call: Future<Output = headlet::Result<T>>,
{
    Ok(futures::stream::iter(0..count).map(call).buffer_unordered(at_once).try_collect().await?)
}
