//! Copies a job's files at submit, so that later edits do not change it.
//!
//! [`plan`] decides what goes where, without I/O. [`take`] does the copying, and blocks.

mod copy;
mod git;
mod ignore;
mod layout;
mod pattern;
mod progress;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::copy::Copier;
#[cfg(feature = "cli")]
pub use self::git::credentials;
pub use self::layout::plan;
#[cfg(feature = "skypilot")]
pub use self::pattern::Pattern;
use self::progress::Progress;
use crate::error::{Doing, Error, Result};
use crate::model::spec::Workdir;
use crate::model::text::OsText;

/// The copies that one job needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    root: OsText,
    /// Each with the place of its copy.
    workdirs: Vec<(Workdir, OsText)>,
    /// Each source, with the place of its copy. They come second, as they may land in a workdir.
    mounts: Vec<(OsText, OsText)>,
}

/// Makes the copies and syncs them, printing progress if that is slow. A failure leaves nothing.
pub fn take(snapshot: Snapshot) -> Result<()> {
    let root = snapshot.root.as_path();
    // What is there may be another job's outputs, which must be neither mixed in nor removed.
    if fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::invalid(format_args!("{root:?} already holds files; move them away and submit again")));
    }
    fs::create_dir_all(root).doing(format_args!("create {root:?}"))?;
    progress::reporting(std::io::stdout(), |progress| fill(&snapshot, root, progress)).inspect_err(|_| {
        if let Err(error) = fs::remove_dir_all(root) {
            tracing::warn!("cannot remove {root:?}: {error}");
        }
    })
}

fn fill(snapshot: &Snapshot, root: &Path, progress: &Progress) -> Result<()> {
    // Opened first, since `syncfs` reports only the write errors that came after.
    let handle = File::open(root).doing(format_args!("open {root:?}"))?;
    let mut copier = Copier::new(root, progress);
    for (workdir, copy) in &snapshot.workdirs {
        match workdir {
            Workdir::Path(source) => copier.workdir(source.as_path(), copy.as_path())?,
            Workdir::Git { url, reference } => git::clone(url, reference.as_deref(), copy.as_path())?,
        }
    }
    for (source, copy) in &snapshot.mounts {
        copier.mount(source.as_path(), copy.as_path())?;
    }
    copier.finish()?;
    rustix::fs::syncfs(handle).doing(format_args!("sync {root:?}"))
}
