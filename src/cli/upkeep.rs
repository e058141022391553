//! `headlet reload`, `backup`, `restore`, `gpus` and `unshare`.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::TryStreamExt;

use super::output::{self, CommandResult, Fields, note};
use super::reloading::NOT_RELOADED;
use super::session::Session;
use crate::Info;
use crate::model::error::{Doing, Error, Result, require};
use crate::model::text::{counted, some_of};
use crate::model::time::Timestamp;
use crate::model::user::allowed;
use crate::process::patience::Patience;
use crate::store::home::{self, Home, HomeLock};
use crate::store::restore::{Backup, Restored};

const RESTART: Patience = Patience::seconds(120, "the agent");
const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Upkeep {
    /// Have the agent read its settings again; running jobs go on
    #[command(after_help = "Example:\n  headlet reload")]
    Reload,
    /// Write the queue and the history to a private file, without secrets or logs
    #[command(after_help = "Example:\n  headlet backup monday.headlet")]
    Backup {
        /// The file to write
        file: PathBuf,
    },
    /// Bring back a backup's jobs, its queue held; running jobs go on
    #[command(after_help = "Example:\n  headlet restore monday.headlet")]
    Restore {
        /// A file that `headlet backup` wrote
        file: PathBuf,
    },
    /// List the GPUs, or take one out of use and put it back
    #[command(after_help = "Examples:\n  headlet gpus drain 1 --reason 'ECC errors'\n  headlet gpus resume 1")]
    Gpus {
        #[command(subcommand)]
        change: Option<GpuChange>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Once the shared agent is stopped: let each user's commands start an agent of their own again
    #[command(after_help = "Example:\n  headlet unshare    # as root")]
    Unshare,
}

#[derive(clap::Subcommand)]
pub enum GpuChange {
    /// Give no more jobs this GPU; those that have it go on
    #[command(after_help = "Example:\n  headlet gpus drain 1 --reason 'ECC errors'")]
    Drain {
        /// Its id or UUID
        gpu: String,
        /// Why, for `info` and for the jobs that wait
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Hand it out again
    #[command(after_help = "Example:\n  headlet gpus resume 1")]
    Resume {
        /// Its id or UUID
        gpu: String,
    },
}

pub async fn run(session: &Session, command: Upkeep) -> CommandResult {
    match command {
        Upkeep::Reload => reload(session).await?,
        Upkeep::Backup { file } => back_up(session, &file).await?,
        Upkeep::Restore { file } => restore(session, &file).await?,
        Upkeep::Unshare => unshare(session)?,
        Upkeep::Gpus { change: None, json } => return list_gpus(session, json).await,
        Upkeep::Gpus { change: Some(GpuChange::Drain { gpu, reason }), .. } => {
            let reason = reason.unwrap_or_default();
            session.call(async |client| client.drain_gpu(&gpu, &reason).await).await?;
        }
        Upkeep::Gpus { change: Some(GpuChange::Resume { gpu }), .. } => {
            session.call(async |client| client.resume_gpu(&gpu).await).await?;
        }
    }
    Ok(0)
}

async fn list_gpus(session: &Session, json: bool) -> CommandResult {
    let gpus = session.call(async |client| client.info().await).await?.gpu_use;
    if json {
        return output::json(&gpus);
    }
    let mut fields = Fields::default();
    for gpu in &gpus {
        fields.add(&format!("gpu {}", gpu.id), gpu.described());
    }
    fields.print()
}

async fn reload(session: &Session) -> Result<()> {
    let started = session.call(async |client| client.info_without_gpu_use().await).await?.started_at;
    for remark in session.call(async |client| client.begin_reload(false).await).await? {
        note(remark);
    }
    let notices = agent_after(session, started).await?.notices;
    notices.into_iter().find(|notice| notice.starts_with(NOT_RELOADED)).map_or(Ok(()), |why| Err(Error::invalid(why)))
}

/// Waits for the agent that follows the one which started then.
async fn agent_after(session: &Session, started: Timestamp) -> Result<Info> {
    let next = async {
        loop {
            // An agent that stops waits for its connections.
            session.forget();
            tokio::time::sleep(POLL).await;
            match async { session.running().await?.info_without_gpu_use().await }.await {
                Ok(info) if info.started_at == started => {}
                Err(Error::Unavailable { .. }) => {}
                answer => return answer,
            }
        }
    };
    RESTART.on(next).await.doing("see the agent start again; its log says why")?
}

/// An earlier file of that name stays until the new one is whole.
async fn back_up(session: &Session, file: &Path) -> Result<()> {
    let action = format!("write {}", file.display());
    require(file.metadata().ok().is_none_or(|found| found.is_file()), || {
        format!("{} is not a plain file; name the file that the backup is to be", file.display())
    })?;
    let folder = std::path::absolute(file).doing(&action)?.parent().and_then(|folder| folder.canonicalize().ok());
    require(folder.is_none() || folder != session.home.path().canonicalize().ok(), || {
        "a backup in the state directory would be lost with it, or replace one of its files; put it elsewhere".into()
    })?;
    let fresh = file.with_extension(format!("part{}", std::process::id()));
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(&fresh).doing(&action)?;
    let written = async {
        let mut pieces = Box::pin(session.call(async |client| client.backup().await).await?);
        while let Some(piece) = pieces.try_next().await? {
            copy.write_all(&piece).doing(&action)?;
        }
        copy.sync_all().and_then(|()| std::fs::rename(&fresh, file)).doing(&action)
    };
    written.await.inspect_err(|_| _ = std::fs::remove_file(&fresh))
}

/// This process reads the file and changes the database, while the agent stands aside.
async fn restore(session: &Session, file: &Path) -> Result<()> {
    let home = local_home(session, "restore a backup")?;
    home.create()?;
    let turn = session.take_turn().await?;
    let backup = Backup::stage(file, home)?;
    let started = session.info_if_running().await?.map(|info| info.started_at);
    if started.is_some() {
        session.running().await?.begin_reload(true).await?;
        session.forget();
    }
    let lock = RESTART.on(lock_when_free(home)).await.doing("stop the agent")??;
    let restored = backup.restore(home);
    lock.release();
    drop(turn);
    let restored = restored.map(|restored| describe(&restored));
    if let Some(started) = started {
        agent_after(session, started).await?;
    }
    restored
}

async fn lock_when_free(home: &Home) -> Result<HomeLock> {
    loop {
        match home.lock() {
            Err(Error::AlreadyRunning { .. }) => tokio::time::sleep(POLL).await,
            locked => return locked,
        }
    }
}

fn describe(Restored { jobs, held, lack_secrets, aside }: &Restored) {
    note(format_args!("brought back {}; what was there before is in {}", counted(jobs, "job"), aside.display()));
    if *held > 0 {
        note(format_args!(
            "holding {} of the backup's queue. Cancel any that has run since; `headlet release` starts one, and \
             `headlet resume` all",
            counted(held, "job")
        ));
    }
    if !lack_secrets.is_empty() {
        note(format_args!(
            "a backup has no secrets, so these jobs cannot start, and their owners must cancel and rerun them: {}",
            some_of(lack_secrets.iter())
        ));
    }
}

fn unshare(session: &Session) -> Result<()> {
    let home = local_home(session, "stop sharing")?;
    require(home.is_shared(), || "this machine is not shared, unless HEADLET_HOME hides that; unset it".into())?;
    home.create()?;
    let _lock = home.lock().map_err(|error| match error {
        Error::AlreadyRunning { .. } => Error::invalid(
            "the shared agent is running; first `systemctl disable --now headlet-shared`, or `headlet shutdown`",
        ),
        other => other,
    })?;
    home::stop_sharing().doing("stop sharing")?;
    note(format_args!(
        "commands start personal agents again; the shared one's jobs are kept in {}",
        home.path().display()
    ));
    Ok(())
}

/// For a command that itself changes the agent's files.
fn local_home<'a>(session: &'a Session, action: &str) -> Result<&'a Home> {
    require(session.remote.is_none(), || format!("to {action}, run this on the agent's machine, without HEADLET_URL"))?;
    allowed(!session.home.is_shared() || nix::unistd::geteuid().is_root(), || {
        format!("on a shared agent only root may {action}; use sudo")
    })?;
    Ok(&session.home)
}
