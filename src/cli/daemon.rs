//! What the commands that are an agent share: its flags, its start, and its way into the background.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{self, SignalKind};
use tracing_subscriber::filter::{LevelFilter, Targets, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use super::output::{self, CommandResult, note};
use super::systemd::Unit;
use crate::AgentBuilder;
use crate::model::error::{Doing, Error, Result};
use crate::process::patience::Patience;
use crate::process::sys::{self, SingleThreaded};
use crate::process::{inheritance, init};
use crate::runtime::rest;
use crate::store::home::{self, Home};
use crate::store::room::reserve;
use crate::{Agent, Settings};

/// Where a foreground agent leaves its flags for any that a command starts after it.
const FLAGS_FILE: &str = "agent.flags";
/// It goes on starting after that, since it may only be migrating a long history.
const START: Patience = Patience::seconds(120, "it");

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flags {
    /// CPUs to hand out [default: detected]
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory to hand out, such as 64GB [default: detected]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// GPUs to hand out, by id and not by count: 0,1 or 0-3 or 0=A100,1=T4 or all or none [default: all]
    #[arg(long, value_name = "ID,ID")]
    gpus: Option<String>,
    /// Let remote clients in here. They need the token in the state directory's `token`
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Serve the dashboard and the metrics here; `headlet info` prints the URL
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// The certificate for both, which they need beyond loopback
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    tls_cert: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    tls_key: Option<String>,
    /// Another file for the clients' token
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    token_file: Option<String>,
    /// Log JSON lines instead of text
    #[arg(long)]
    log_json: bool,
    /// Run gang jobs on this Ray cluster: HOST:PORT, or auto
    #[arg(long, value_name = "ADDR")]
    ray: Option<String>,
    /// Make reservations limits: end a job that passes its memory, and weigh its CPU time
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    enforce: bool,
    /// Do not use cgroups, even where they are writable
    #[arg(long)]
    no_cgroups: bool,
    /// The settings file
    #[arg(long, value_name = "FILE", value_parser = |path: &str| std::path::absolute(path))]
    config: Option<PathBuf>,
    /// The systemd unit that ran the agent with these flags. Commands have it start the next one too.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<Unit>,
}

/// Flags are remembered for agents that start elsewhere.
fn absolute(path: &str) -> std::io::Result<String> {
    std::path::absolute(path).map(|path| path.display().to_string())
}

impl Flags {
    pub fn settings(&self) -> Result<Settings> {
        self.settings_for(false)
    }

    pub fn settings_for(&self, is_shared: bool) -> Result<Settings> {
        let mut settings = Settings::load_for(is_shared, self.config.as_deref())?;
        let cgroups = self.no_cgroups.then(|| "off".to_owned());
        let log_json = self.log_json.then(|| "on".to_owned());
        let Self { cpus, memory, gpus, listen, http, tls_cert, tls_key, token_file, ray, .. } = self;
        let keys = "cpus memory gpus listen http tls_cert tls_key token_file ray cgroups log_json".split(' ');
        for (key, text) in
            keys.zip([cpus, memory, gpus, listen, http, tls_cert, tls_key, token_file, ray, &cgroups, &log_json])
        {
            if let Some(text) = text {
                settings.set(key, text).map_err(|error| Error::invalid(format_args!("--{key}: {error}")))?;
            }
        }
        settings.enforce = self.enforce.then_some(true).or(settings.enforce);
        Ok(settings)
    }

    /// A remark for each line of the settings file that has no effect.
    pub fn overruled(&self, is_shared: bool) -> Result<Vec<String>> {
        let keys = Settings::in_file(is_shared, self.config.as_deref())?.overruled_in(&self.settings_for(is_shared)?);
        let remark = |key| {
            format!("{key} in the settings file is overruled by the agent's flag or variable; restart it without that")
        };
        Ok(keys.into_iter().map(remark).collect())
    }

    /// Keeps what the last agent was given to hand out, since the rest of the machine may be someone else's, unless
    /// a flag or a setting now says otherwise. A unit's flags are complete. Returns what the user should know.
    pub fn take_over(&mut self, earlier: Self) -> Result<Vec<String>> {
        let settings = self.settings()?;
        let names = |flags: &Self| -> Vec<String> {
            let given = serde_json::to_value(flags).unwrap_or_default();
            let is_given = |name: &str, value: &serde_json::Value| name != "unit" && !value.is_null() && value != false;
            let given = given.as_object().into_iter().flatten().filter(|(name, value)| is_given(name, value));
            given.map(|(name, _)| format!("--{}", name.replace('_', "-"))).collect()
        };
        let (before, typed) = (names(&earlier), names(self));
        if self.unit.is_none() {
            self.cpus = self.cpus.take().or(earlier.cpus.filter(|_| settings.cpus.is_none()));
            self.memory = self.memory.take().or(earlier.memory.filter(|_| settings.memory.is_none()));
            self.gpus = self.gpus.take().or(earlier.gpus.filter(|_| settings.gpus.is_none()));
        }
        let now = names(self);
        let remark = |name: &String| match now.contains(name) {
            true => format!("the last agent's {name} is kept; give it anew, or delete {FLAGS_FILE} to drop it"),
            false => format!("the last agent's {name} is dropped, since this one was started without it"),
        };
        Ok(before.iter().filter(|name| !typed.contains(name)).map(remark).collect())
    }

    pub fn remember(&self, home: &Home) {
        // On a full disk, to write over the earlier ones would leave an empty file.
        let flags = serde_json::to_vec(self).unwrap_or_default();
        let write = |fresh: &Path| reserve::drawn_on(home, || std::fs::write(fresh, &flags));
        if *self != Self::remembered(home) {
            let _ = home::replace(&home.path().join(FLAGS_FILE), write);
        }
    }

    pub fn remembered(home: &Home) -> Self {
        let saved = std::fs::read(home.path().join(FLAGS_FILE)).unwrap_or_default();
        serde_json::from_slice(&saved).unwrap_or_default()
    }
}

/// A running agent, and the signals that stop it.
pub struct Daemon {
    pub agent: Agent,
    term: unix::Signal,
    interrupt: unix::Signal,
    hang_up: unix::Signal,
    job_open_files: Option<u64>,
    resting: tokio::task::JoinHandle<()>,
}

pub enum Event {
    /// With no signal if the agent has stopped by itself.
    Stop(Option<Signal>),
    HangUp,
}

impl Daemon {
    pub fn start(builder: AgentBuilder, settings: Settings) -> Result<Self> {
        sys::tune_allocator();
        start_logging()?;
        let handle = |kind| unix::signal(kind).doing("handle signals");
        let (term, interrupt) = (handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?);
        let hang_up = handle(SignalKind::hangup())?;
        let job_open_files = crate::process::raise_open_files();
        let agent = start_agent(builder, settings, job_open_files)?;
        let resting = tokio::spawn(rest::whenever_idle(agent.clone()));
        Ok(Self { agent, term, interrupt, hang_up, job_open_files, resting })
    }

    /// Once the last agent has stopped.
    pub fn start_again(&mut self, builder: AgentBuilder, settings: Settings) -> Result<()> {
        self.agent = start_agent(builder, settings, self.job_open_files)?;
        std::mem::replace(&mut self.resting, tokio::spawn(rest::whenever_idle(self.agent.clone()))).abort();
        Ok(())
    }

    pub async fn next_event(&mut self) -> Event {
        tokio::select! {
            biased;
            _ = self.agent.stopped() => Event::Stop(None),
            _ = self.term.recv() => Event::Stop(Some(Signal::SIGTERM)),
            _ = self.interrupt.recv() => Event::Stop(Some(Signal::SIGINT)),
            _ = self.hang_up.recv() => Event::HangUp,
        }
    }

    /// Waits for a signal to stop, or for the agent to stop without one. A HUP meanwhile is kept for later.
    pub async fn stop_asked(&mut self) {
        tokio::select! {
            _ = self.agent.stopped() => {}
            _ = self.term.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// The same, for an agent that does not reload.
    pub async fn signalled(&mut self) -> Option<Signal> {
        loop {
            match self.next_event().await {
                Event::Stop(signal) => return signal,
                Event::HangUp => tracing::warn!("HUP changes nothing; this agent takes new settings at a restart"),
            }
        }
    }
}

fn start_agent(mut builder: AgentBuilder, settings: Settings, job_open_files: Option<u64>) -> Result<Agent> {
    LOGS_JSON.store(settings.log_json == Some(true), Ordering::Relaxed);
    if let Some(original) = job_open_files {
        builder = builder.job_open_files(original);
    }
    builder.settings(settings).start()
}

/// Returns this process's umask, and leaves one under which headlet can use its own files.
pub fn take_umask() -> u32 {
    // The only way to read the mask is to set it.
    let mask = umask(Mode::empty());
    umask(mask & !Mode::S_IRWXU);
    mask.bits()
}

/// As a container's first process, it runs in a child, so that orphans are reaped.
pub fn in_foreground(alone: SingleThreaded, serve: impl FnOnce() -> Result<()>) -> CommandResult {
    take_umask();
    if std::process::id() == 1 {
        let agent = || serve().map_err(note).map_or(1, |()| 0);
        return Ok(
            init::stand_in(alone, &[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP], agent).doing("act as init")?
        );
    }
    Ok(serve().map(|()| 0)?)
}

/// Detaches, and says on stdout that it is ready, when `serve` calls its argument, or why it is not.
pub fn in_background(alone: SingleThreaded, serve: impl FnOnce(&dyn Fn()) -> Result<()>) -> CommandResult {
    let report = |result: Result<()>| {
        let _ = output::line(serde_json::to_string(&result).unwrap_or_default());
        // The command that started us reads to the end of this pipe.
        let _ = nix::unistd::dup2_stdout(std::io::stderr());
    };
    alone.close_all_but(None);
    let detached = alone.fork_detached(|| {
        inheritance::shed();
        alone.reset_signals();
        sys::ignore_closed_pipes();
        let detached = sys::unblock_signals().and_then(|()| std::env::set_current_dir("/")).doing("detach");
        detached.and_then(|()| serve(&|| report(Ok(())))).map_err(|error| report(Err(error))).map_or(1, |()| 0)
    });
    Ok(detached.map(|()| 0).doing("start the agent")?)
}

/// Runs a command that calls [`in_background`], and returns once it is ready. `log` is its stderr.
pub fn await_background(mut command: std::process::Command, log: &Path) -> Result<()> {
    use std::process::Stdio;
    let action = "start an agent";
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let child = command.spawn().doing(action)?;
    let listen = move || child.wait_with_output();
    let said = START.call(listen).flatten().map_err(|error| error.to_string());
    let verdict = said.and_then(|said| serde_json::from_slice(&said.stdout).map_err(|_| "it exited".into()));
    verdict.map_err(|problem| format!("{problem}; see {}", log.display())).doing(action)?
}

fn start_logging() -> Result<()> {
    let filter = match std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty()) {
        Some(filter) => filter.parse().map_err(|error| Error::invalid(format_args!("RUST_LOG: {error}")))?,
        None => Targets::new().with_default(LevelFilter::WARN).with_target("headlet", LevelFilter::INFO),
    };
    let format = || tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    // A reload may change which of the two is in use.
    let when = |is_json: bool| dynamic_filter_fn(move |_, _| LOGS_JSON.load(Ordering::Relaxed) == is_json);
    let formats = vec![
        format().with_filter(when(false)).boxed(),
        format().json().flatten_event(true).with_filter(when(true)).boxed(),
    ];
    tracing_subscriber::registry().with(formats).with(filter).try_init().doing("start logging")
}
