//! The one-call commands: `hold`, `release`, `priority`, `pause`, `resume`, `token` and `shutdown`.

use std::fs::{File, TryLockError};
use std::time::Duration;

use super::cancel;
use super::names::JobName;
use super::output::{CommandResult, note, planned_pause};
use super::session::Session;
use crate::model::error::{Doing, Error, Result};
use crate::model::user::allowed;
use crate::process::identity::Process;
use crate::process::interrupt::stop_workers;
use crate::process::machine;
use crate::serve::balancer;
use crate::store::home::HomeLock;
use crate::{Client, Timestamp, Whose};

/// How often to look at an agent that holds the lock without listening, as it starts or stops.
const AGENT_POLL: Duration = Duration::from_millis(2);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Control {
    /// Keep jobs from starting
    #[command(after_help = "Example:\n  headlet hold 7")]
    Hold {
        /// The jobs, by id or name. Those of an array's elements that run go on
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobName>,
    },
    /// Let held jobs start
    #[command(after_help = "Example:\n  headlet release 7")]
    Release {
        /// The jobs, by id or name
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobName>,
    },
    /// Change an unfinished job's priority
    #[command(after_help = "Example:\n  headlet priority 7 10")]
    Priority {
        /// The job
        id: JobName,
        /// Higher starts sooner; jobs have 0 unless told otherwise
        #[arg(allow_negative_numbers = true)]
        priority: i32,
    },
    /// Start no more jobs; running ones go on
    #[command(after_help = "Examples:\n  headlet pause\n  headlet pause --at 08:00")]
    Pause {
        /// From this time on, such as 08:00, '2027-03-01 08:00' or +3h. Until then, only jobs that will end in time start
        #[arg(long, value_name = "TIME", value_parser = super::moment::parse)]
        at: Option<Timestamp>,
    },
    /// Start jobs again, and call off a planned pause
    #[command(after_help = "Example:\n  headlet resume")]
    Resume,
    /// Print your token for a shared agent's TCP port
    #[command(after_help = "Example:\n  headlet token --renew")]
    Token {
        /// First revoke the one that you have, and your dashboard URL
        #[arg(long)]
        renew: bool,
    },
}

pub async fn run(session: &Session, command: Control) -> CommandResult {
    match command {
        Control::Priority { id, priority } => {
            let id = id.resolve_whole(session).await?;
            session.call(async |client| client.set_priority(id, priority).await).await?;
        }
        Control::Pause { at: Some(at) } => {
            session.call(async |client| client.pause_at(at).await).await?;
            note(format_args!("the queue pauses at {}. Running jobs go on", planned_pause(at)));
        }
        Control::Pause { at: None } => session.call(async |client| client.set_paused(true).await).await?,
        Control::Resume => session.call(async |client| client.set_paused(false).await).await?,
        Control::Token { renew } => {
            return super::output::line(session.call(async |client| client.token(renew).await).await?);
        }
        Control::Hold { ids } => set_held(session, &ids, true).await?,
        Control::Release { ids } => set_held(session, &ids, false).await?,
    }
    Ok(0)
}

async fn set_held(session: &Session, names: &[JobName], held: bool) -> Result<()> {
    for name in names {
        let id = name.resolve_whole(session).await?;
        session.call(async |client| client.set_held(id, held).await).await?;
    }
    Ok(())
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet shutdown --cancel\n  headlet shutdown --interrupt")]
pub struct ShutdownArgs {
    /// First take every service and pool down, and cancel every unfinished job
    #[arg(long)]
    cancel: bool,
    /// Before the machine goes down: give running jobs TERM and their grace period, and keep the queue
    #[arg(long, conflicts_with = "cancel")]
    interrupt: bool,
}

pub async fn shutdown(session: &Session, ShutdownArgs { cancel, interrupt }: ShutdownArgs) -> CommandResult {
    if interrupt {
        interrupt_jobs(session).await?;
        return Ok(0);
    }
    let has_balancers = crate::serve::balancer::control::any_in(&session.home);
    let client = match session.running().await {
        // Services go on without an agent, and only one can take them down.
        Err(Error::Unavailable { .. }) if session.remote.is_none() && cancel && has_balancers => {
            session.client().await?
        }
        Err(absent @ Error::Unavailable { .. }) if session.remote.is_none() => {
            note(absent);
            return Ok(0);
        }
        connected => connected?,
    };
    if cancel {
        allowed(session.user().await?.is_none_or(|user| user.uid == 0), || {
            "on a shared agent that cancels everyone's jobs, so only root may; `headlet cancel --all` ends your own"
                .into()
        })?;
        let services = client.services().await?;
        futures::future::try_join_all(services.iter().map(|service| client.take_down(&service.name, true))).await?;
    }
    let has_jobs = cancel && client.info_without_gpu_use().await?.load.unfinished > 0;
    let code = if has_jobs { cancel::report(&client.cancel_all_of(Whose::Everyone, None).await?) } else { 0 };
    stop_agent(session, client).await?;
    Ok(code)
}

/// The agent goes first, or it would start queued jobs in the place of those that end.
async fn interrupt_jobs(session: &Session) -> Result<()> {
    if session.remote.is_some() {
        return Err(Error::invalid("--interrupt works only on the agent's machine; run it there, without HEADLET_URL"));
    }
    let home = session.home.clone();
    allowed(!home.is_shared() || nix::unistd::geteuid().is_root(), || {
        "on a shared agent only root may do that; use sudo".into()
    })?;
    if !home.path().exists() {
        return Ok(());
    }
    home.create()?;
    // Commands that would start an agent wait for this lock.
    let _turn = session.take_turn().await?;
    let _agents_lock = take_agents_place(session).await?;
    let boot = machine::boot_id()?;
    stop_workers(&home, &boot).doing("list the workers")?;
    balancer::control::end_all_but(&home, &[]).doing("end a load balancer")
}

/// Stops the agent if there is one, and returns its lock.
async fn take_agents_place(session: &Session) -> Result<HomeLock> {
    loop {
        match session.home.lock() {
            Err(Error::AlreadyRunning { .. }) => {}
            locked => return locked,
        }
        let stopped = async { stop_agent(session, session.running().await?).await };
        match stopped.await {
            Ok(()) | Err(Error::Unavailable { .. }) => tokio::time::sleep(AGENT_POLL).await,
            Err(error) => return Err(error),
        }
    }
}

/// Returns once another agent could take its place.
pub async fn stop_agent(session: &Session, client: Client) -> Result<()> {
    let agent = Process::open_if(client.info_without_gpu_use().await?.pid, |stat| stat.comm == "headlet");
    session.forget();
    match client.begin_shutdown().await {
        Ok(()) | Err(Error::Unavailable { .. }) => drop(client),
        Err(error) => return Err(error),
    }
    if session.remote.is_some() {
        return Ok(());
    }
    // Only root can open a shared agent's.
    let lock = session
        .home
        .open_lock()
        .map(Some)
        .or_else(|error| if session.home.is_shared() { Ok(None) } else { Err(error) })?;
    // An embedded agent's process goes on, and all that shows of its end is its lock.
    let is_held = |file: &File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let is_locked = || lock.as_ref().is_some_and(|lock| is_held(&lock.file) || is_held(&lock.directory));
    // Without blocking, since the agent waits for this thread to close the connection.
    while agent.as_ref().map_or_else(is_locked, Process::is_alive) {
        tokio::time::sleep(AGENT_POLL).await;
    }
    Ok(())
}
