//! The hidden commands that headlet itself and its hook run on a SkyPilot node.

use std::path::PathBuf;
use std::time::Duration;

use crate::cli::output::{self, CommandResult};
use crate::model::error::{Error, Result};
use crate::model::time::parse_duration;
use crate::skypilot::hook::{self, gate};
use crate::skypilot::native::{self, Ending, coverage};
use crate::skypilot::node::Node;
use crate::skypilot::restart::{self, Invocation, Running, Start};
use crate::skypilot::{keeper, takeover};
use crate::store::home::env_path;

#[derive(clap::Args)]
pub struct KeeperArgs {
    id: i64,
    #[arg(long)]
    state: PathBuf,
    #[arg(long, value_parser = parse_duration, default_value = "0")]
    grace: Duration,
    #[arg(long)]
    clean_up: bool,
    /// Its value is there for SkyPilot to find in the process table
    #[arg(long, value_name = "MARK")]
    native: Option<String>,
    #[arg(long)]
    end_detached: bool,
}

pub fn keep(KeeperArgs { id, state, grace, clean_up, native, end_detached }: KeeperArgs) -> CommandResult {
    let node = Node::unexamined(Some(state))?;
    if clean_up {
        return Ok(keeper::clean_up(&node, id).map(|()| 0)?);
    }
    Ok(keeper::keep(&node, id, native.is_some(), Ending { grace, ends_detached: end_detached })?)
}

#[derive(clap::Subcommand)]
pub enum HookCommand {
    /// Python has launched this job's driver
    Driver { id: i64 },
    /// A client is about to run Python over SSH
    Snippet,
    /// SkyPilot wants a skylet
    Start,
    /// Print the lines of `shapes.txt` for the installed SkyPilot
    Shapes,
}

pub fn answer_hook(command: HookCommand) -> CommandResult {
    match command {
        HookCommand::Driver { id } => gate::pass(&Node::with_jobs()?, id, say_taken)?,
        HookCommand::Snippet => ensure_scheduler(&Node::with_jobs()?)?,
        HookCommand::Start => start()?,
        HookCommand::Shapes => {
            let coverage = coverage::of(&Node::find()?)?;
            for shape in &coverage.shapes {
                output::line(format_args!("{shape} {}", coverage.release))?;
            }
        }
    }
    Ok(0)
}

fn say_taken() -> Result<()> {
    output::line(hook::TAKEN).map(drop).map_err(|_| Error::invalid("the hook has gone"))
}

fn start() -> Result<()> {
    if env_path(takeover::STARTS_PYTHONS).is_some() {
        return Ok(());
    }
    let node = Node::find()?;
    let installed = Invocation::installed(&node);
    match installed.as_ref().map(|installed| installed.start(&node, Start::Installed)) {
        Some(Ok(())) => return say_taken(),
        Some(Err(error)) => output::note(error),
        None => {}
    }
    if takeover::is_standing_in(&node) {
        return Ok(());
    }
    // Python's skylet is about to start.
    takeover::let_go(&node)?;
    if installed.is_none() && native::check_hook_may_go(&node).is_ok() {
        hook::remove(&node)?;
    }
    Ok(())
}

/// If a killed stand-in cannot be started again, Python gets the jobs that waited for it.
fn ensure_scheduler(node: &Node) -> Result<()> {
    if Running::read(node).is_some() && !restart::ensure_stand_in(node) {
        Running::forget(node);
        takeover::hand_queue_to_python(node)?;
    }
    Ok(())
}
