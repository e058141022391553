//! A command's way to its agent: starting one if there is none, and riding through a restart.

use std::cell::RefCell;
use std::process::Command;
use std::time::{Duration, Instant};

use super::daemon;
use super::output::note;
use crate::client::Client;
use crate::error::{Doing, Error, Result};
use crate::home::{Home, env_path};
use crate::process::MARKER;

/// After a crash, how long a waiting command leaves it to systemd or the user to restart the agent.
const RESTART_PATIENCE: Duration = Duration::from_secs(10);
/// How long another agent may hold the lock without listening, as it starts or stops.
const START_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Session {
    pub home: Home,
    client: RefCell<Option<Client>>,
}

impl Session {
    pub fn new() -> Result<Self> {
        Ok(Self { home: Home::from_env()?, client: RefCell::new(None) })
    }

    /// The agent that is running now.
    pub async fn running(&self) -> Result<Client> {
        let client = Client::connect_to(self.home.path()).await?;
        self.client.replace(Some(client.clone()));
        Ok(client)
    }

    /// Lets go of the connection.
    pub fn forget(&self) {
        self.client.take();
    }

    /// The agent, which is started if need be.
    pub async fn client(&self) -> Result<Client> {
        let known = self.client.borrow().clone();
        match known {
            Some(client) => Ok(client),
            None => match self.running().await {
                Err(Error::Unavailable { .. }) => self.start_agent().await,
                connected => connected,
            },
        }
    }

    /// For a call that is safe to repeat: repeats it on a new agent if this one goes away.
    pub async fn call<T>(&self, mut call: impl AsyncFnMut(Client) -> Result<T>) -> Result<T> {
        let mut pause = Duration::ZERO;
        loop {
            match call(self.client().await?).await {
                Err(Error::Unavailable { .. }) => {
                    // An agent that is shutting down still takes connections for a moment.
                    tokio::time::sleep(pause).await;
                    pause = (pause * 2).clamp(Duration::from_millis(5), LONGEST_PAUSE);
                    self.forget();
                }
                result => return result,
            }
        }
    }

    /// As [`call`](Self::call), for one that waits. Starting an agent at once would undo a
    /// shutdown, or get in the way of a restart, so this waits for one to come back.
    pub async fn wait<T>(&self, mut call: impl AsyncFnMut(Client) -> Result<T>) -> Result<T> {
        loop {
            match call(self.client().await?).await {
                Err(Error::Unavailable { .. }) => self.await_agent().await?,
                result => return result,
            }
        }
    }

    async fn await_agent(&self) -> Result<()> {
        let (lost_at, mut pause, mut has_said) = (Instant::now(), Duration::from_millis(5), false);
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            match self.running().await {
                Err(Error::Unavailable { .. }) if !self.home.path().exists() => return Err(Error::stopped()),
                // Only a crash leaves the socket behind.
                Err(Error::Unavailable { .. })
                    if self.home.socket().exists() && lost_at.elapsed() > RESTART_PATIENCE =>
                {
                    return self.start_agent().await.map(drop);
                }
                Err(Error::Unavailable { .. }) => {}
                connected => return connected.map(drop),
            }
            if lost_at.elapsed() > Duration::from_secs(1) && !std::mem::replace(&mut has_said, true) {
                note("the agent has gone, and running jobs go on; waiting for the next agent");
            }
        }
    }

    /// An agent started from here would be a leftover of this job, and be ended with all its jobs.
    fn is_inside_a_job(&self) -> bool {
        env_path(MARKER).is_some_and(|worker| self.home.workers().join(worker).exists())
    }

    async fn await_agent_from_outside(&self) -> Result<Client> {
        note("no agent is running, and a job cannot start its own; waiting for one");
        loop {
            tokio::time::sleep(LONGEST_PAUSE).await;
            match self.running().await {
                Err(Error::Unavailable { .. }) => {}
                connected => return connected,
            }
        }
    }

    async fn start_agent(&self) -> Result<Client> {
        if self.is_inside_a_job() {
            return self.await_agent_from_outside().await;
        }
        self.home.create()?;
        // Racing commands take turns, and all but the first find an agent.
        let turn = self.home.open_private("start.lock")?;
        turn.lock().doing("wait for another command to start the agent")?;
        let give_up = Instant::now() + START_PATIENCE;
        loop {
            match self.running().await {
                Err(Error::Unavailable { .. }) => {}
                connected => return connected,
            }
            match self.spawn_agent() {
                Err(Error::AlreadyRunning { .. }) if Instant::now() < give_up => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                Err(error) => return Err(error),
                Ok(()) => return self.running().await,
            }
        }
    }

    /// Returns once the agent listens.
    fn spawn_agent(&self) -> Result<()> {
        let mut command = Command::new(std::env::current_exe().doing("start an agent")?);
        command.args(["agent", "--background"]).stderr(self.home.open_private("agent.log")?);
        daemon::await_background(command, &self.home.path().join("agent.log"))
    }
}
