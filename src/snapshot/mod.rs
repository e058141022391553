//! Copies a job's files at submit, so that later edits do not change it.
//!
//! [`plan`] decides what goes where, and [`take`] does the copying. Both block.

mod code_paths;
mod copy;
mod earlier;
mod extension;
mod files;
mod git;
mod ignore;
mod layout;
mod links;
mod notes;
mod pattern;
mod progress;
#[cfg(test)]
mod tests;
mod written;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::copy::Copier;
use self::earlier::{EarlierSnapshot, Manifest};
pub use self::extension::{ListSnapshots, Snapshots, copy_files, discard, has_files};
pub use self::files::{FileWork, users_folder};
#[cfg(feature = "cli")]
pub use self::git::credentials;
#[cfg(feature = "skypilot")]
pub use self::pattern::Pattern;
use self::progress::CopyProgress;
use self::written::Written;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::secrets::masked;
use crate::model::sequel::PastRuns;
use crate::model::task_spec::Workdir;
use crate::model::text::OsText;
use crate::process::patience::Patience;
use crate::store::home::create_private;

const STANDING_STILL: Patience = Patience::seconds(300, "their file system or git server");

/// The copies that one job needs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    root: OsText,
    /// Each with the place of its copy.
    workdirs: Vec<(Workdir, OsText)>,
    /// Each source, with the place of its copy. They come second, as they may land in a workdir.
    mounts: Vec<(OsText, OsText)>,
    /// The caller's variables, which git may need to reach a repository.
    #[serde(default, skip_serializing_if = "Environment::is_empty")]
    git_env: Environment,
    /// They may have been filled into its paths, and must not be into its notes or errors.
    #[serde(default, skip_serializing_if = "Environment::is_empty")]
    secrets: Environment,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    earlier: Option<EarlierSnapshot>,
    /// No job runs in this one: it only keeps what these runs wrote, and is not made if that is nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    outputs_of: Option<PastRuns>,
}

impl Snapshot {
    /// Each local workdir, without links, with its copy's name in the snapshot. This blocks.
    fn sources(&self) -> Vec<(OsText, OsText)> {
        let local = |(workdir, copy): &(Workdir, OsText)| match workdir {
            Workdir::Path(source) => {
                Some((source.as_path().canonicalize().ok()?.into(), copy.as_path().file_name()?.into()))
            }
            Workdir::Git { .. } => None,
        };
        self.workdirs.iter().filter_map(local).collect()
    }
}

/// Makes the copies and syncs them, printing progress if that is slow. A failure leaves nothing.
///
/// Returns notes on what the copies lack.
pub fn take(snapshot: Snapshot) -> Result<Vec<String>> {
    let root = snapshot.root.as_path();
    // What is there may be another job's outputs, which must be neither mixed in nor removed.
    if fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::invalid(format_args!("{root:?} already holds files; move them away and submit again")));
    }
    let written = snapshot.outputs_of.as_ref().map(|runs| Written::find(runs, root)).transpose()?;
    if let Some(nothing) = written.as_ref().filter(|written| written.is_empty()) {
        return Ok(Vec::from_iter(nothing.note(root)));
    }
    create_private(root.parent().unwrap_or(root))
        .and_then(|()| fs::create_dir_all(root))
        .doing(format_args!("create {root:?}"))?;
    let (secrets, root) = (snapshot.secrets.clone(), root.to_owned());
    let hidden = |text: &String| masked(text, &secrets);
    let copy = move |progress: &CopyProgress| fill(&snapshot, written.as_ref(), progress);
    let filled = progress::reporting(std::io::stdout(), STANDING_STILL, copy);
    let filled = filled.doing("copy the job's files").flatten().map(|notes| notes.iter().map(hidden).collect());
    filled.map_err(|error| Error::invalid(hidden(&error.to_string()))).inspect_err(|_| {
        if let Err(error) = remove(&root) {
            tracing::warn!("cannot remove {root:?}: {error}");
        }
    })
}

fn fill(snapshot: &Snapshot, written: Option<&Written>, progress: &CopyProgress) -> Result<Vec<String>> {
    let root = snapshot.root.as_path();
    // Opened first, since `syncfs` reports only the write errors that came after.
    let handle = File::open(root).doing(format_args!("open {root:?}"))?;
    let mut copier = Copier::new(root, progress);
    for (workdir, copy) in &snapshot.workdirs {
        match workdir {
            Workdir::Path(source) => copier.workdir(source.as_path(), copy.as_path())?,
            Workdir::Git { url, reference } => {
                git::clone(url, reference.as_deref(), copy.as_path(), &snapshot.git_env, &snapshot.secrets)?
            }
        }
    }
    for (source, copy) in &snapshot.mounts {
        copier.mount(source.as_path(), copy.as_path())?;
    }
    if let Some(written) = written {
        written.copy(root, &mut copier)?;
    } else if snapshot.earlier.as_ref().is_none_or(|earlier| !earlier.with_submitted) {
        let sources = snapshot.sources();
        let manifest = Manifest::of(root, sources.clone())?;
        manifest.write(root)?;
        if manifest.has_python() && !sources.is_empty() {
            code_paths::write_python_hook(root, &sources).doing(format_args!("write in {root:?}"))?;
        }
    }
    let note = snapshot.earlier.as_ref().map(|earlier| earlier.bring(root, &mut copier)).transpose()?;
    let mut notes = copier.finish()?;
    notes.extend(note.flatten());
    notes.extend(written.and_then(|written| written.note(root)));
    progress.begin_sync();
    rustix::fs::syncfs(handle).doing(format_args!("sync {root:?}"))?;
    Ok(notes)
}

/// Deletes a snapshot. It keeps its source's modes, so it may hold directories that cannot be written.
pub fn remove(root: &Path) -> std::io::Result<()> {
    let mut directories = Vec::from_iter(fs::symlink_metadata(root)?.is_dir().then(|| root.to_owned()));
    while let Some(directory) = directories.pop() {
        // This fails for another user's directory, which may be removable all the same.
        let _ = fs::set_permissions(&directory, fs::Permissions::from_mode(0o700));
        for entry in fs::read_dir(&directory)?.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                directories.push(entry.path());
            }
        }
    }
    fs::remove_dir_all(root)
}
