//! `headlet agent`.

use std::sync::Arc;

use super::daemon::{self, Flags};
use super::output::CommandResult;
use super::reloading::Reloader;
use super::systemd::{self, Unit};
use crate::Settings;
use crate::model::error::{Doing, Error, Result};
use crate::model::units::format_size;
use crate::process::machine;
use crate::process::sys::SingleThreaded;
use crate::store::home::{Home, env_path};
use crate::{Agent, AgentBuilder};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet agent --cpus 16 --gpus 0,1,2,3\n  sudo headlet agent --shared")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// As root: be the one agent for every user of this machine, and run each job as its user
    #[arg(long, conflicts_with = "background")]
    shared: bool,
    /// Detach, with the flags of the last agent that ran in the foreground
    #[arg(long, hide = true)]
    background: bool,
}

pub fn run(Args { mut flags, shared, background }: Args) -> CommandResult {
    let alone = SingleThreaded::check().doing("start the agent")?;
    if shared {
        let read = move || Ok((flags.settings_for(true)?, flags.overruled(true)?));
        return daemon::in_foreground(alone, || serve(|| Agent::builder().shared(true), read, &announce_sharing));
    }
    flags.unit = Unit::of_this_process();
    let home = Home::from_env()?;
    if Home::for_clients()?.is_shared() && !home.is_shared() {
        super::output::note(format_args!(
            "this machine has a shared agent; commands reach this one only with HEADLET_HOME={}",
            home.path().display()
        ));
    }
    let builder = || Agent::builder().home(home.path());
    match background {
        true => daemon::in_background(alone, |ready| {
            machine::keep_environment_from_jobs(home.path());
            let home = home.clone();
            serve(builder, move || Ok((background_settings(&home)?, Flags::remembered(&home).overruled(false)?)), ready)
        }),
        false => daemon::in_foreground(alone, || {
            let remarks = flags.take_over(Flags::remembered(&home))?;
            let given = flags.clone();
            serve(builder, move || Ok((given.settings()?, given.overruled(false)?)), &|| {
                for remark in &remarks {
                    tracing::warn!("{remark}");
                }
                flags.remember(&home);
                systemd::notify_ready();
            })
        }),
    }
}

/// An agent that is started by hand in a folder of its own is a trial, and nothing brings it back after a reboot.
fn announce_sharing() {
    if (env_path("HEADLET_HOME").is_none() || Unit::of_this_process().is_some())
        && let Err(error) = Home::for_sharing().and_then(|home| home.mark_as_the_machines())
    {
        tracing::warn!(%error, "after a reboot, commands may start personal agents until this one is up");
    }
    systemd::notify_ready();
}

fn background_settings(home: &Home) -> Result<Settings> {
    let settings = Flags::remembered(home).settings().map_err(|error| match error.to_string() {
        // The user has typed no such flag this time.
        flag if flag.starts_with("--") => Error::invalid(format_args!(
            "{flag}; an earlier `headlet agent` left that flag in {}/agent.flags, so delete that file",
            home.path().display()
        )),
        _ => error,
    })?;
    match settings.relative_path() {
        Some((key, path)) => Err(Error::invalid(format_args!(
            "{key}: {path:?} is relative, and an agent in the background has no current directory; give its full path"
        ))),
        None => Ok(settings),
    }
}

/// A lone number is an id, though it may have been meant as a count.
fn remark_on_gpus(settings: &Settings) -> Option<String> {
    let [gpu] = settings.gpus.as_deref()? else { return None };
    let index: u32 = gpu.id.parse().ok().filter(|_| gpu.model.is_none())?;
    let otherwise = match index {
        0 => "for no GPU, write none".into(),
        1 => "the first GPU is 0".into(),
        count => format!("for {count} GPUs, write 0-{}", count - 1),
    };
    Some(format!("gpus {index} means the one GPU whose id is {index}, and is not a count; {otherwise}"))
}

/// A bare size is GB, though it may have been meant as MB or bytes.
fn remark_on_memory(settings: &Settings) -> Option<String> {
    let memory = settings.memory.filter(|memory| memory / 100 > machine::memory().0)?;
    Some(format!(
        "memory is {}, far more than the machine has; a bare number is GB, so add its unit",
        format_size(memory)
    ))
}

fn serve(
    builder: impl Fn() -> AgentBuilder,
    read: impl Fn() -> Result<(Settings, Vec<String>)> + Send + Sync + 'static,
    on_ready: &dyn Fn(),
) -> Result<()> {
    let with_remarks = move || {
        let (settings, mut remarks) = read()?;
        remarks.extend([remark_on_gpus(&settings), remark_on_memory(&settings)].into_iter().flatten());
        Ok((settings, remarks))
    };
    super::block_on(async {
        let reloader = Reloader::start(builder, Arc::new(with_remarks))?;
        on_ready();
        reloader.serve().await
    })?
}
