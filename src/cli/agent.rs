//! `headlet agent`.

use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::output::{self, Outcome, note};
use crate::error::{Doing, Error, Result};
use crate::home::Home;
use crate::process::init;
use crate::process::sys::{self, SingleThreaded};
use crate::{Agent, Settings, machine};

/// Where a foreground agent leaves its flags for any that a command starts after it.
const FLAGS_FILE: &str = "agent.flags";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet agent --cpus 16 --gpus 0,1,2,3")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Detach, with the flags of the last agent that ran in the foreground
    #[arg(long, hide = true)]
    background: bool,
}

#[derive(clap::Args, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Flags {
    /// CPUs to hand out [default: detected]
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory to hand out, such as 64GB [default: detected]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// GPUs to hand out: 0,1,2,3 or 0=A100,1=T4 or none [default: detected]
    #[arg(long, value_name = "ID,ID")]
    gpus: Option<String>,
    /// Do not use cgroups, even where they are writable
    #[arg(long)]
    no_cgroups: bool,
    /// The settings file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Flags {
    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::load(self.config.as_deref())?;
        let cgroups = self.no_cgroups.then(|| "off".to_owned());
        for (key, text) in [("cpus", &self.cpus), ("memory", &self.memory), ("gpus", &self.gpus), ("cgroups", &cgroups)]
        {
            if let Some(text) = text {
                settings.set(key, text).map_err(|error| Error::invalid(format_args!("--{key}: {error}")))?;
            }
        }
        Ok(settings)
    }
}

pub fn run(Args { mut flags, background }: Args) -> Outcome {
    let (home, alone) = (Home::from_env()?, SingleThreaded::check().doing("start the agent")?);
    if background {
        alone.close_all_but(None);
        alone.fork_detached(|| in_background(&home)).doing("start the agent")?;
        return Ok(0);
    }
    flags.config = flags.config.map(std::path::absolute).transpose().doing("find the settings file")?;
    let foreground = || {
        let remember = || std::fs::write(home.path().join(FLAGS_FILE), serde_json::to_vec(&flags).unwrap_or_default());
        serve(&home, flags.settings()?, || drop(remember()))
    };
    if std::process::id() == 1 {
        let agent = || foreground().map_err(note).map_or(1, |()| 0);
        return Ok(init::stand_in(alone, &[Signal::SIGTERM, Signal::SIGINT], agent).doing("act as init")?);
    }
    Ok(foreground().map(|()| 0)?)
}

fn in_background(home: &Home) -> i32 {
    let report = |result: Result<()>| {
        let _ = output::line(serde_json::to_string(&result).unwrap_or_default());
        // The command that started us reads to the end of this pipe.
        let _ = nix::unistd::dup2_stdout(std::io::stderr());
    };
    let flags = std::fs::read(home.path().join(FLAGS_FILE)).ok().and_then(|saved| serde_json::from_slice(&saved).ok());
    let served = Flags::settings(&flags.unwrap_or_default()).and_then(|settings| {
        sys::unblock_signals().and_then(|()| std::env::set_current_dir("/")).doing("detach")?;
        serve(home, settings, || report(Ok(())))
    });
    served.map_err(|error| report(Err(error))).map_or(1, |()| 0)
}

fn serve(home: &Home, settings: Settings, on_ready: impl FnOnce()) -> Result<()> {
    start_logging()?;
    super::block_on(async {
        let [term, interrupt] =
            [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).doing("handle signals"));
        let (mut term, mut interrupt) = (term?, interrupt?);
        let mut builder = Agent::builder().home(home.path()).settings(settings);
        if let Some(original) = machine::raise_open_files() {
            builder = builder.job_open_files(original);
        }
        let agent = builder.start()?;
        on_ready();
        tokio::select! {
            stopped = agent.stopped() => stopped,
            _ = term.recv() => agent.shutdown().await,
            _ = interrupt.recv() => agent.shutdown().await,
        }
    })?
}

fn start_logging() -> Result<()> {
    let filter = match std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty()) {
        Some(filter) => filter.parse().map_err(|error| Error::invalid(format_args!("RUST_LOG: {error}")))?,
        None => Targets::new().with_default(LevelFilter::WARN).with_target("headlet", LevelFilter::INFO),
    };
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(format).with(filter).try_init().doing("start logging")
}
