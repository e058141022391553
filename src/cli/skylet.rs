//! `headlet skylet`, and the keeper that it runs for each of SkyPilot's jobs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::daemon::{self, Daemon, Flags};
use super::output::{CommandResult, note};
use super::session::Session;
use super::{block_on, control};
use crate::model::error::{Doing, Error, Result};
use crate::model::text::counted;
use crate::model::time::parse_duration;
use crate::process::sys::SingleThreaded;
use crate::skypilot::node::Node;
use crate::skypilot::takeover::{self, MODULE};
use crate::skypilot::{self, JOB_VARIABLE, KeeperRecipe, LABEL, Skylet, keeper};
use crate::store::home::env_path;
use crate::{AutostopChange, Client, Filter, JobState, Listing};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet skylet --detach\n  headlet skylet --give-back")]
pub struct Args {
    /// Go into the background once the node is taken over
    #[arg(long)]
    detach: bool,
    /// Hand the node back to Python's skylet, with its jobs
    #[arg(long, exclusive = true)]
    give_back: bool,
    /// The loopback port; SkyPilot's clients use only the default
    #[arg(long, default_value_t = takeover::PORT)]
    port: u16,
    /// The time between TERM and KILL for a cancelled job's processes
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "30s")]
    grace: Duration,
    #[command(flatten)]
    flags: Flags,
    /// SkyPilot knows a skylet by this among its arguments
    #[arg(short = 'm', hide = true)]
    module: Option<String>,
}

pub fn run(args: Args) -> CommandResult {
    let node = Node::find()?;
    let session = Session::new()?;
    if args.give_back {
        return block_on(give_back(&node, &session))?;
    }
    if args.module.is_none() {
        return prepare(&args, &node, &session);
    }
    let alone = SingleThreaded::check().doing("start the agent")?;
    match args.detach {
        true => daemon::in_background(alone, |ready| serve(args, node, &session, ready)),
        false => daemon::in_foreground(alone, || serve(args, node, &session, &super::systemd::notify_ready)),
    }
}

fn myself() -> Result<PathBuf> {
    std::env::current_exe().doing("find this program")
}

/// Checks the node, then runs this command again with the arguments that a skylet is known by.
fn prepare(args: &Args, node: &Node, session: &Session) -> CommandResult {
    takeover::check(node)?;
    args.flags.settings()?;
    if takeover::is_standing_in(node) {
        let already = Error::invalid("headlet stands in for skylet here already; `headlet shutdown` stops it");
        return if args.detach { Ok(0).inspect(|_| note(already)) } else { Err(already.into()) };
    }
    if node.runtime.version.is_none() {
        let file = node.state.join("python_path");
        note(format_args!(
            "SkyPilot was not found, so its jobs and its stop will fail; name its Python in {}",
            file.display()
        ));
    }
    // A plain agent makes way. Its jobs go on, and are adopted.
    block_on(async {
        match session.running().await {
            Ok(client) => control::stop_agent(session, client).await,
            Err(_) => Ok(()),
        }
    })??;
    let mut again = Command::new(myself()?);
    again.args(std::env::args_os().skip(1).chain(["-m", MODULE].map(OsString::from)));
    // If a SkyPilot job is what runs this, the agent must not pass for one of that job's processes.
    again.env_remove(JOB_VARIABLE);
    if !args.detach {
        return Ok(Err(again.exec()).doing("start the agent")?);
    }
    let log = node.state.join("skylet.log");
    again.stderr(skypilot::open_shared(&log)?);
    daemon::await_background(again, &log)?;
    note("standing in for skylet; `headlet skylet --give-back` undoes it");
    Ok(0)
}

fn serve(Args { port, grace, flags, .. }: Args, node: Node, session: &Session, on_ready: &dyn Fn()) -> Result<()> {
    let home = &session.home;
    let program = myself()?;
    let flags = if flags == Flags::default() { Flags::remembered(home) } else { flags };
    let mut settings = flags.settings()?;
    settings.stop_command.get_or_insert_with(|| skypilot::stop_command(&node));
    let became_controller = block_on(async {
        let mut daemon = Daemon::start(home, settings)?;
        flags.remember(home);
        let recipe = KeeperRecipe { program: program.clone(), grace };
        let (skylet, mut hand_back) = Skylet::start(&daemon.agent, node.clone(), recipe, takeover::take(&node, port)?)?;
        on_ready();
        let sign = tokio::select! {
            Some(sign) = hand_back.recv() => Some(sign),
            signal = daemon.signalled() => {
                if signal == Some(Signal::SIGTERM) && env_path("KUBERNETES_SERVICE_HOST").is_some() {
                    skypilot::preempted(&skylet).await;
                }
                None
            }
        };
        let stopped = daemon.agent.shutdown().await;
        takeover::let_go(&node).and(stopped).map(|()| sign)
    })??;
    let Some(sign) = became_controller else { return Ok(()) };
    tracing::warn!(sign, "this node has become a SkyPilot controller, and goes back to Python's skylet");
    Err(Command::new(program).args(["skylet", "--give-back"]).exec()).doing("give the node back")
}

async fn give_back(node: &Node, session: &Session) -> CommandResult {
    if takeover::is_standing_in(node) {
        let elsewhere =
            |_| Error::invalid("the stand-in has another state directory; set HEADLET_HOME as it was started");
        control::stop_agent(session, session.running().await.map_err(elsewhere)?).await?;
    }
    takeover::let_go(node)?;
    // The node must have a skylet again even if there is no agent to be had.
    let started = takeover::start_python_skylet(node);
    let native = withdraw(node, &session.client().await?).await?;
    started?;
    note("Python's skylet has the node again");
    if native > 0 {
        note(format_args!("headlet goes on with {}, which SkyPilot's autostop does not count", counted(native, "job")));
    }
    Ok(0)
}

/// Leaves to Python the jobs that have no driver yet, and the stop. Returns how many native jobs remain.
async fn withdraw(node: &Node, client: &Client) -> Result<usize> {
    let rule = client.info().await?.autostop.rule;
    if rule.is_some_and(|rule| rule.stop_command == Some(skypilot::stop_command(node))) {
        client.set_autostop(AutostopChange::Off, None).await?;
    }
    let mut listing = Some(Listing::of(Filter::Unfinished));
    let mut waiting = Vec::new();
    let mut native = 0;
    while let Some(asked) = listing {
        let page = client.list(asked.clone()).await?;
        let (keepers, others): (Vec<_>, Vec<_>) = page.jobs.iter().partition(|job| job.labels.contains_key(LABEL));
        waiting.extend(keepers.iter().filter(|job| job.state == JobState::Pending).map(|job| job.reference()));
        native += others.len();
        listing = page.next.map(|after| Listing { after: Some(after), ..asked });
    }
    if !waiting.is_empty() {
        client.cancel_many(waiting, None).await?;
    }
    Ok(native)
}

#[derive(clap::Args)]
pub struct KeeperArgs {
    id: i64,
    #[arg(long)]
    state: PathBuf,
    #[arg(long, value_parser = parse_duration, default_value = "0")]
    grace: Duration,
    #[arg(long)]
    clean_up: bool,
}

pub fn keep(KeeperArgs { id, state, grace, clean_up }: KeeperArgs) -> CommandResult {
    let node = Node::unexamined(Some(state))?;
    Ok(if clean_up { keeper::clean_up(&node, id).map(|()| 0) } else { keeper::keep(&node, id, grace) }?)
}
