//! `headlet skylet`.

pub mod doctor;
mod give_back;
pub mod internal;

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
use crate::model::time::parse_duration;
use crate::process::sys::SingleThreaded;
use crate::process::{MARKER, guests, machine};
use crate::skypilot::node::Node;
use crate::skypilot::raylet::Raylet;
use crate::skypilot::restart::{Invocation, Running, Start};
use crate::skypilot::takeover::{self, MODULE};
use crate::skypilot::{self, JOB_VARIABLE, KeeperRecipe, Skylet, controller, hook, native};
use crate::store::home::{Home, env_path};
use crate::{Event, Settings};

const EVENTS_EVERY: &str = "HEADLET_SKYPILOT_EVENTS_EVERY";

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet skylet --install\n  headlet skylet --give-back")]
pub struct Args {
    /// Take over in the background, now and whenever SkyPilot starts this node
    #[arg(long)]
    install: bool,
    /// With --install: leave the take-over to SkyPilot's next start of the node
    #[arg(long, requires = "install")]
    later: bool,
    /// Go into the background once the node is taken over
    #[arg(long)]
    detach: bool,
    /// Hand the node back to Python's skylet, with its jobs, and undo --install
    #[arg(long, exclusive = true)]
    give_back: bool,
    /// The loopback port [default: the one that SkyPilot dials]
    #[arg(long)]
    port: Option<u16>,
    /// The time between TERM and KILL for a cancelled job's processes
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "30s")]
    grace: Duration,
    /// When a native job ends, end the daemons that it detached too
    #[arg(long)]
    end_detached: bool,
    /// Leave SkyPilot's Python untouched. Every job then runs on Ray
    #[arg(long, conflicts_with = "install")]
    no_hook: bool,
    #[command(flatten)]
    flags: Flags,
    /// Start in the background, if the last stand-in was killed
    #[arg(long, hide = true)]
    after_a_kill: bool,
    /// SkyPilot knows a skylet by this among its arguments
    #[arg(short = 'm', hide = true)]
    module: Option<String>,
}

impl Args {
    fn start(&self) -> Start {
        match self {
            Self { install: true, .. } => Start::Installed,
            Self { after_a_kill: true, .. } => Start::AfterAKill,
            Self { detach: true, .. } => Start::Detached,
            _ => Start::Foreground,
        }
    }
}

pub fn run(args: Args) -> CommandResult {
    let node = Node::find()?;
    let session = Session::with(Home::from_env()?)?;
    if args.give_back {
        return block_on(give_back::run(&node, &session))?;
    }
    let invocation = this_invocation()?;
    if args.module.is_none() {
        return Ok(prepare(&args, &node, &session, &invocation).map(|()| 0)?);
    }
    let alone = SingleThreaded::check().doing("start the agent")?;
    match args.start() {
        Start::Foreground => {
            daemon::in_foreground(alone, || serve(args, node, &session, invocation, &super::systemd::notify_ready))
        }
        _ => daemon::in_background(alone, |ready| serve(args, node, &session, invocation, ready)),
    }
}

/// This command, without what says how it starts, and without the variables of a job that may be running it.
fn this_invocation() -> Result<Invocation> {
    let how = ["--install", "--later", "--detach", "--after-a-kill", "-m", MODULE];
    let words = std::env::args_os().skip_while(|word| word != "skylet").skip(1);
    let of_a_job = [JOB_VARIABLE, MARKER, guests::HOSTS, "HEADLET_JOB_ID", "HEADLET_ATTEMPT"];
    Ok(Invocation {
        program: std::env::current_exe().doing("find this program")?,
        arguments: words.filter(|word| !how.iter().any(|how| word == how)).map(Into::into).collect(),
        cwd: std::env::current_dir().unwrap_or_else(|_| PathBuf::from("/")),
        environment: machine::environment().without(|name| of_a_job.iter().any(|its| name == *its)),
    })
}

/// Checks the node, and takes it over unless that is done.
fn prepare(args: &Args, node: &Node, session: &Session, invocation: &Invocation) -> Result<()> {
    takeover::check(node)?;
    args.flags.settings()?;
    let _turn = takeover::await_turn(node)?;
    if args.no_hook {
        native::check_hook_may_go(node)?;
    }
    let running = Running::read(node);
    let is_needed = match args.start() {
        _ if args.later => false,
        Start::AfterAKill => running.is_some() && !takeover::is_standing_in(node),
        _ if !takeover::is_standing_in(node) => true,
        Start::Installed => running.is_none_or(|running| !running.may_stay_for(invocation, node)),
        Start::Foreground if running.is_some_and(|running| running.start == Start::AfterAKill) => true,
        start => {
            let already = Error::invalid("headlet stands in for skylet here already; `headlet shutdown` stops it");
            return if start == Start::Foreground { Err(already) } else { Ok(()).inspect(|()| note(already)) };
        }
    };
    if args.install && node.runtime.version.is_none() {
        return Err(Error::invalid(not_found(node)));
    }
    if is_needed {
        take_over(args, node, session, invocation)?;
    }
    if args.install {
        hook::place(node, &invocation.program).and_then(|()| invocation.install(node))?;
        let when = if args.later { "from the node's next start" } else { "now and after every start of the node" };
        note(format_args!("standing in for skylet, {when}; `headlet skylet --give-back` undoes it"));
    } else if is_needed {
        note("standing in for skylet; `headlet skylet --give-back` undoes it");
    }
    Ok(())
}

fn not_found(node: &Node) -> String {
    format!("SkyPilot was not found; name its Python in {}", node.state.join("python_path").display())
}

/// Runs this command again, with the arguments that a skylet is known by.
fn take_over(args: &Args, node: &Node, session: &Session, invocation: &Invocation) -> Result<()> {
    if node.runtime.version.is_none() {
        note(format_args!("{}, or its jobs and its stop will fail", not_found(node)));
    }
    // Any other agent makes way. Its jobs go on, and are adopted.
    block_on(async {
        match session.running().await {
            Ok(client) => control::stop_agent(session, client).await,
            Err(_) => Ok(()),
        }
    })??;
    let mut again = Command::new(std::env::current_exe().doing("find this program")?);
    again.args(std::env::args_os().skip(1).chain(["-m", MODULE].map(OsString::from)));
    // If a job is what runs this, the agent must not pass for one of that job's processes.
    again.env_remove(JOB_VARIABLE);
    // Nor may it keep a task's secrets, so it begins with what the task began with.
    if let Some(raylet) = env_path("SKYPILOT_TASK_ID").and_then(|_| Raylet::find()) {
        again.env_clear().envs(raylet.workers_environment().overlaid(&invocation.own_variables()).iter());
    }
    if args.start() == Start::Foreground {
        return Err(again.exec()).doing("start the agent");
    }
    let log = node.skylet_log();
    again.env_remove(MARKER).envs(guests::variable_to_outlive_tasks()).stderr(skypilot::open_shared(&log)?);
    daemon::await_background(again, &log)
}

fn serve(args: Args, node: Node, session: &Session, invocation: Invocation, on_ready: &dyn Fn()) -> Result<()> {
    let (home, start) = (&session.home, args.start());
    let flags = if args.flags == Flags::default() { Flags::remembered(home) } else { args.flags };
    let settings = settings(&flags, &node)?;
    let port = args.port.map_or_else(|| takeover::port(&node), Ok)?;
    block_on(async {
        let mut daemon =
            Daemon::start(crate::Agent::builder().home(home.path()).event(controller_events(&node)?), settings)?;
        flags.remember(home);
        let listeners = takeover::take(&node, port)?;
        let program = invocation.program.clone();
        let hooked = match args.no_hook {
            true => hook::remove(&node),
            false => hook::place(&node, &program).and_then(|()| Running::note(&node, invocation, start)),
        };
        hooked.err().inspect(|error| tracing::warn!(%error, "SkyPilot's jobs may run on Ray"));
        let recipe = KeeperRecipe { program, grace: args.grace, ends_detached: args.end_detached };
        let skylet = Skylet::start(&daemon.agent, node.clone(), recipe, listeners)?;
        on_ready();
        if daemon.signalled().await == Some(Signal::SIGTERM) && env_path("KUBERNETES_SERVICE_HOST").is_some() {
            skypilot::preempted(&skylet).await;
        }
        let stopped = daemon.agent.shutdown().await;
        takeover::let_go(&node).and(stopped)
    })?
}

/// Native jobs get what Ray would have handed out.
fn settings(flags: &Flags, node: &Node) -> Result<Settings> {
    let mut settings = flags.settings()?;
    // Under skylet, a daemon that a setup left on a GPU keeps no job from it.
    settings.avoid_busy_gpus.get_or_insert(false);
    settings.stop_command.get_or_insert_with(|| skypilot::stop_command(node));
    if let Some(raylet) = Raylet::find() {
        settings.cpus = settings.cpus.or_else(|| raylet.cpus());
        settings.gpus = settings.gpus.or_else(|| raylet.gpus());
    }
    Ok(settings)
}

/// They run as often as skylet's, unless a test has shortened that.
fn controller_events(node: &Node) -> Result<Event> {
    let interval = parse_duration(&std::env::var(EVENTS_EVERY).unwrap_or("5m".into()))
        .doing(format_args!("read {EVENTS_EVERY}"))?;
    let (at_start, each_time) = (node.clone(), node.clone());
    Ok(Event::every(interval, "skypilot-controller", async move |_| controller::run_events(&each_time))
        .on_start(async move |_| controller::save_pod_limits(&at_start)))
}
