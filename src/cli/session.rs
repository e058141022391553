//! A command's way to its agent: starting one if there is none, and riding through a restart.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::daemon::{self, Flags};
use super::output::note;
use super::systemd::Unit;
use super::{control, starter};
use crate::User;
use crate::agent::info::Info;
use crate::client::{Client, Remote};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result, require};
use crate::process::patience::Patience;
use crate::process::{guests, identity, machine, sweep};
use crate::store::home::Home;

/// After a crash, how long a waiting command leaves it to systemd or the user to restart the agent.
const RESTART_PATIENCE: Duration = Duration::from_secs(10);
/// How long another agent may hold the lock without listening, as it starts or stops.
const START_PATIENCE: Duration = Duration::from_secs(60);
pub const TURN: Patience = Patience::seconds(240, "the command that holds start.lock (is it stopped?)");
const NOTICE_A_STOP_AFTER: Duration = Duration::from_secs(2);
const SHARED_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A larger one is set aside when the next agent starts.
const LARGEST_LOG: u64 = 8 << 20;

pub struct Session {
    pub home: Home,
    /// The agent, if it is not this machine's.
    pub remote: Option<Remote>,
    /// The mask that the command was started with, for its jobs.
    pub umask: u32,
    /// Whether the command follows a job that it submitted, which a refusal would cut short.
    pub has_a_job: Cell<bool>,
    client: RefCell<Option<Client>>,
    /// The one that the agent had when the command began to wait. It is never read.
    database: OnceCell<Option<File>>,
    /// A command may make several calls at once, and a second lock on `start.lock` would wait for its own first.
    starting: tokio::sync::Mutex<()>,
    /// Looked up at once: after an upgrade, the kernel names only the deleted file.
    program: Result<PathBuf>,
}

impl Session {
    pub fn new() -> Result<Self> {
        Self::with(Home::for_clients()?)
    }

    pub fn with(home: Home) -> Result<Self> {
        Ok(Self {
            home,
            remote: Remote::from_env()?,
            umask: daemon::take_umask(),
            has_a_job: Cell::new(false),
            client: RefCell::new(None),
            database: OnceCell::new(),
            starting: tokio::sync::Mutex::default(),
            program: std::env::current_exe().doing("start an agent"),
        })
    }

    /// The agent that is running now.
    pub async fn running(&self) -> Result<Client> {
        let client = match &self.remote {
            Some(remote) => Client::connect_remote(remote).await?,
            None => Client::connect_at(&self.home).await?,
        };
        self.client.replace(Some(client.clone()));
        if let Some(agent) = client.agents_pid() {
            tokio::spawn(say_if_stopped(agent));
        }
        Ok(client)
    }

    pub async fn info_if_running(&self) -> Result<Option<Info>> {
        match self.running().await {
            Err(Error::Unavailable { .. }) if self.remote.is_none() => Ok(None),
            connected => connected?.info_without_gpu_use().await.map(Some),
        }
    }

    /// One for another thread, with a connection of its own.
    pub fn twin(&self) -> Self {
        Self {
            home: self.home.clone(),
            remote: self.remote.clone(),
            umask: self.umask,
            has_a_job: self.has_a_job.clone(),
            client: RefCell::default(),
            database: OnceCell::new(),
            starting: tokio::sync::Mutex::default(),
            program: self.program.clone(),
        }
    }

    /// Who the agent takes this command's user for, if it is shared.
    pub async fn user(&self) -> Result<Option<User>> {
        Ok(self.info_unless_personal().await?.and_then(|info| info.caller))
    }

    /// This machine's personal agent is not asked, so that its user does not pay for what sharing needs.
    pub async fn info_unless_personal(&self) -> Result<Option<Info>> {
        if !self.home.is_shared() && self.remote.is_none() {
            return Ok(None);
        }
        self.call(async |client| client.info_without_gpu_use().await).await.map(Some)
    }

    /// The connection, if there has been one.
    pub fn connected(&self) -> Option<Client> {
        self.client.borrow().clone()
    }

    /// Lets go of the connection.
    pub fn forget(&self) {
        self.client.take();
    }

    /// The agent, which is started if need be.
    pub async fn client(&self) -> Result<Client> {
        match self.connected() {
            Some(client) => Ok(client),
            None => match self.running().await {
                Err(Error::Unavailable { .. }) if self.remote.is_none() => self.start_agent().await,
                Ok(client) if self.is_cramped(&client) => Box::pin(self.replace_agent(client)).await,
                connected => connected,
            },
        }
    }

    fn is_cramped(&self, agent: &Client) -> bool {
        !self.home.is_shared()
            && agent.agents_pid().is_some_and(starter::could_do_better_than)
            && !sweep::is_beneath_an_old_worker(&self.home)
    }

    /// Only a new process can have the limits that the last one's starter had given up. Running jobs go on.
    async fn replace_agent(&self, seen: Client) -> Result<Client> {
        // An agent that stops waits for its connections, and another command may be stopping this one.
        drop(seen);
        self.forget();
        let _only_this_call = self.starting.lock().await;
        let _turn = self.take_turn().await?;
        let mut environment = machine::environment();
        match self.running().await {
            Ok(client) if self.is_cramped(&client) => {
                environment = client.agents_pid().map_or(environment, starter::environment_of);
                control::stop_agent(self, client).await?;
            }
            Err(Error::Unavailable { .. }) => {}
            connected => return connected,
        }
        self.reach_or_spawn(&environment).await
    }

    /// For a call that is safe to repeat: repeats it on a new agent if this one goes away.
    pub async fn call<T>(&self, mut call: impl AsyncFnMut(Client) -> Result<T>) -> Result<T> {
        let mut pause = Duration::ZERO;
        loop {
            match call(self.client().await?).await {
                // A port that takes connections and is no agent's would keep this going forever.
                Err(Error::Unavailable { .. }) if self.remote.is_none() || pause < LONGEST_PAUSE => {
                    self.check_owner()?;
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
            let client = self.client().await?;
            self.check_database()?;
            match call(client).await {
                Err(Error::Unavailable { .. }) => self.await_agent().await?,
                Err(Error::Overloaded { problem }) if self.has_a_job.get() => {
                    static SAID: Once = Once::new();
                    SAID.call_once(|| note(format_args!("waiting for room: {problem}")));
                    // A connection that was refused stays so.
                    self.forget();
                    tokio::time::sleep(LONGEST_PAUSE).await;
                }
                result => return result,
            }
        }
    }

    /// Another user's agent hangs up without a word, which looks like a restart that never ends.
    fn check_owner(&self) -> Result<()> {
        let me = nix::unistd::geteuid();
        let is_personal = self.remote.is_none() && !self.home.is_shared() && !me.is_root();
        require(
            !is_personal || self.home.socket().metadata().ok().is_none_or(|socket| socket.uid() == me.as_raw()),
            || {
                format!(
                    "the agent in {} is another user's; set HEADLET_HOME to a folder of yours",
                    self.home.path().display()
                )
            },
        )
    }

    /// In a new database, the ids that this command waits for are those of other jobs.
    fn check_database(&self) -> Result<()> {
        let database =
            self.database.get_or_init(|| File::open(self.home.database()).ok().filter(|_| self.remote.is_none()));
        let is_deleted = database.as_ref().and_then(|file| file.metadata().ok()).is_some_and(|file| file.nlink() == 0);
        require(!is_deleted, || {
            format!("{} was deleted meanwhile, so how its jobs ended is not known", self.home.database().display())
        })
    }

    async fn await_agent(&self) -> Result<()> {
        self.check_owner()?;
        let lost_at = Instant::now();
        let mut pause = Duration::from_millis(5);
        // Several calls of one command may be waiting.
        static HAS_SAID: AtomicBool = AtomicBool::new(false);
        HAS_SAID.store(false, Ordering::Relaxed);
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            match self.running().await {
                Err(Error::Unavailable { .. }) if self.remote.is_some() || self.home.is_shared() => {}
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
            if lost_at.elapsed() > Duration::from_secs(1) && !HAS_SAID.swap(true, Ordering::Relaxed) {
                note("the agent has gone, and running jobs go on; waiting for the next agent");
            }
        }
    }

    async fn await_agent_from_outside(&self) -> Result<Client> {
        note("no agent is running, and a job from before the upgrade cannot start one; waiting for one");
        loop {
            tokio::time::sleep(LONGEST_PAUSE).await;
            match self.running().await {
                Err(Error::Unavailable { .. }) => {}
                connected => return connected,
            }
        }
    }

    /// No command starts one, but it may only be restarting.
    async fn await_shared_agent(&self) -> Result<Client> {
        let give_up = Instant::now() + SHARED_PATIENCE;
        loop {
            tokio::time::sleep(LONGEST_PAUSE).await;
            match self.running().await {
                Err(Error::Unavailable { .. }) if Instant::now() < give_up => {}
                connected => return connected,
            }
        }
    }

    async fn start_agent(&self) -> Result<Client> {
        if self.home.is_shared() {
            return self.await_shared_agent().await;
        }
        if sweep::is_beneath_an_old_worker(&self.home) {
            return self.await_agent_from_outside().await;
        }
        let _only_this_call = self.starting.lock().await;
        self.home.create()?;
        // Racing commands take turns, and all but the first find an agent.
        let mut turn = self.take_turn().await?;
        if let Some(unit) = Flags::remembered(&self.home).unit {
            // At a reboot the unit needs this lock to end its jobs, and starting it waits for that.
            turn.unlock().doing("let the unit stop")?;
            if let Some(client) = self.start_unit(&unit).await? {
                return Ok(client);
            }
            turn = self.take_turn().await?;
        }
        let client = self.reach_or_spawn(&machine::environment()).await;
        drop(turn);
        client
    }

    /// Locks `start.lock`, until the file is dropped. Connections go on closing meanwhile, which its holder may be waiting for.
    pub async fn take_turn(&self) -> Result<File> {
        let turn = self.home.open_private("start.lock")?;
        let locked = tokio::task::spawn_blocking(move || TURN.lock(&turn).map(|()| turn));
        locked.await?.doing("start the agent")
    }

    /// For the holder of `start.lock`.
    async fn reach_or_spawn(&self, environment: &Environment) -> Result<Client> {
        let give_up = Instant::now() + START_PATIENCE;
        loop {
            match self.running().await {
                Err(Error::Unavailable { .. }) => {}
                connected => return connected,
            }
            match self.spawn_agent(environment) {
                Err(Error::AlreadyRunning { .. }) if Instant::now() < give_up => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    let client = self.running().await?;
                    if let Ok(info) = client.info_without_gpu_use().await {
                        note_how_it_started(&info);
                    }
                    return Ok(client);
                }
            }
        }
    }

    /// Has systemd start the agent that it ran before, since any other would take the lock from it.
    async fn start_unit(&self, unit: &Unit) -> Result<Option<Client>> {
        let give_up = Instant::now() + START_PATIENCE;
        let mut started = Ok(());
        loop {
            // A start that succeeded may have met an agent on its way out. One that failed is systemd's to repeat.
            started = started.and_then(|()| unit.start());
            match self.running().await {
                Err(Error::Unavailable { .. }) => {}
                connected => return connected.map(Some),
            }
            if !unit.is_in_use() || Instant::now() >= give_up {
                let why = started.err().unwrap_or_else(|| "it does not serve this state directory".into());
                note(format_args!("starting an agent outside {unit}: {why}"));
                return Ok(None);
            }
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
    }

    /// Returns once the agent listens.
    fn spawn_agent(&self, environment: &Environment) -> Result<()> {
        let mut command = Command::new(self.program.clone()?);
        let log = self.home.path().join("agent.log");
        if log.metadata().is_ok_and(|log| log.len() > LARGEST_LOG) {
            let _ = std::fs::rename(&log, log.with_extension("log.old"));
        }
        command.env_clear().envs(starter::agents_part(environment).iter());
        // If this command is part of a job, the agent is not.
        command.envs(guests::variable_to_outlive_tasks());
        // A full disk must not keep the agent from starting, which is the way to free it.
        let stderr = self.home.open_private("agent.log").map_or(Stdio::null(), Stdio::from);
        command.args(["agent", "--background"]).stderr(stderr);
        daemon::await_background(command, &log)
    }
}

/// A stopped agent still takes connections. The command waits on, since what it has sent may yet be carried out.
async fn say_if_stopped(agent: i32) {
    tokio::time::sleep(NOTICE_A_STOP_AFTER).await;
    if identity::stat(agent).is_some_and(|stat| stat.state == 'T') {
        note(format_args!("the agent is stopped, as by Ctrl-Z; waiting until `kill -CONT {agent}` continues it"));
    }
}

fn note_how_it_started(info: &Info) {
    for notice in &info.notices {
        note(notice);
    }
    // It stays, since it may be all that keeps a user to the GPUs that are theirs.
    let ids: Vec<&str> = info.capacity.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
    if std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| !ids.is_empty() && visible == ids.join(",")) {
        note(format_args!(
            "the new agent hands out only the GPUs in CUDA_VISIBLE_DEVICES ({}); the `gpus` setting chooses others",
            ids.join(",")
        ));
    }
}
