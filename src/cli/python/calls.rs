//! The files of queued calls. Each call has a folder, with a file `job-ID` for every job that uses it.
//!
//! They are the user's, so commands tidy them. The agent never opens one.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::JobRef;
use crate::cli::session::Session;
use crate::model::error::{Doing, Error, Result, require};

/// The agent also prunes by itself, and no command hears of that.
const TIDY_EVERY: Duration = Duration::from_secs(86_400);

fn root(session: &Session) -> PathBuf {
    match session.home.is_shared() {
        true => crate::snapshot::users_folder(&std::env::home_dir().unwrap_or_default()).with_added_extension("calls"),
        false => session.home.path().join("calls"),
    }
}

/// Returns the folder that holds them all.
pub async fn prepare(session: &Session) -> Result<PathBuf> {
    require(session.remote.is_none(), || {
        "an Executor needs the agent on this machine; unset HEADLET_URL, or use headlet.submit".into()
    })?;
    session.client().await?;
    let root = root(session);
    DirBuilder::new().recursive(true).mode(0o700).create(&root).doing(format_args!("make {}", root.display()))?;
    let stamp = root.join("tidied");
    let age = stamp.metadata().ok().and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
    if age.is_none_or(|age| age > TIDY_EVERY) {
        let _ = fs::write(stamp, "");
        remove_those_of_pruned_jobs(session).await?;
    }
    Ok(root)
}

pub async fn remove_those_of_pruned_jobs(session: &Session) -> Result<()> {
    if session.remote.is_some() {
        return Ok(());
    }
    for folder in entries(&root(session)) {
        if is_unused(session, &folder).await? {
            let _ = fs::remove_dir_all(folder);
        }
    }
    Ok(())
}

async fn is_unused(session: &Session, folder: &Path) -> Result<bool> {
    let job_of = |file: PathBuf| file.file_name()?.to_str()?.strip_prefix("job-")?.parse().ok();
    let jobs: Vec<JobRef> = entries(folder).filter_map(job_of).collect();
    for &id in &jobs {
        match session.call(async |client| client.job(id).await).await {
            Err(Error::UnknownJob { .. }) => {}
            found => return found.map(|_| false),
        }
    }
    // One with no job yet is being submitted.
    Ok(!jobs.is_empty())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
