//! What a rerun's snapshot takes from the earlier job's: the files that were submitted, or those that the job made.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::code_paths::PYTHON_HOOK;
use super::copy::Copier;
use crate::model::error::{Doing, Error, Result};
use crate::model::text::{OsText, printable, some_of};

const MANIFEST: &str = "submitted";

/// Tells a file from a later version of it. A copy has its source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Version {
    Directory,
    Link(i64, i64),
    File(i64, i64, u64),
}

impl Version {
    fn of(found: &Metadata) -> Self {
        match found {
            _ if found.is_dir() => Self::Directory,
            _ if found.is_symlink() => Self::Link(found.mtime(), found.mtime_nsec()),
            _ => Self::File(found.mtime(), found.mtime_nsec(), found.len()),
        }
    }

    fn at(path: &Path) -> Option<Self> {
        fs::symlink_metadata(path).ok().as_ref().map(Self::of)
    }
}

/// What a snapshot held before its job ran, by paths within it. Repositories are listed without their contents.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    /// Each directory that was copied, with its copy.
    sources: Vec<(OsText, OsText)>,
    files: Vec<(OsText, Version)>,
}

impl Manifest {
    pub fn of(root: &Path, sources: Vec<(OsText, OsText)>) -> Result<Self> {
        let mut files = Vec::new();
        walk(root, |path, found| {
            files.push((path.into(), Version::of(found)));
            Ok(!is_repository(path))
        })?;
        Ok(Self { sources, files })
    }

    pub fn has_python(&self) -> bool {
        self.files.iter().any(|(path, _)| path.as_bytes().ends_with(b".py"))
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let bytes = rmp_serde::to_vec(self).doing("list the copied files")?;
        fs::write(root.join(MANIFEST), bytes).doing("list the copied files")
    }

    fn read(root: &Path) -> Option<Self> {
        rmp_serde::from_slice(&fs::read(root.join(MANIFEST)).ok()?).ok()
    }

    fn by_path(&self) -> BTreeMap<&Path, Version> {
        self.files.iter().map(|(path, version)| (path.as_path(), *version)).collect()
    }

    /// The user's file that this one was copied from.
    fn source_of(&self, path: &Path) -> Option<PathBuf> {
        self.sources
            .iter()
            .find_map(|(source, copy)| Some(source.as_path().join(path.strip_prefix(copy.as_path()).ok()?)))
    }
}

/// The snapshot of the job that is rerun.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EarlierSnapshot {
    pub root: OsText,
    /// Whether the new one has the files that were submitted then, in place of fresh ones.
    pub with_submitted: bool,
    /// Whether the new one has what the job made in it.
    pub with_outputs: bool,
}

impl EarlierSnapshot {
    /// Brings what is wanted of it to `root`. Returns a note if the copy is not as it should be.
    pub fn bring(&self, root: &Path, copier: &mut Copier<'_>) -> Result<Option<String>> {
        if self.with_submitted { self.copy(root, copier) } else { self.add_outputs(root, copier) }
    }

    fn copy(&self, root: &Path, copier: &mut Copier<'_>) -> Result<Option<String>> {
        let old = self.root.as_path();
        if !old.is_dir() {
            return Err(Error::invalid(format_args!("its snapshot {old:?} is gone; add --snapshot for a new one")));
        }
        // Without a manifest, nothing tells the outputs from the rest.
        let manifest = Manifest::read(old).filter(|_| !self.with_outputs);
        let submitted = manifest.as_ref().map(Manifest::by_path);
        walk(old, |path, found| {
            let is_submitted = |submitted: &BTreeMap<&Path, Version>| {
                submitted.contains_key(path) || is_headlets(path) || path.ancestors().any(is_repository)
            };
            let is_wanted = submitted.as_ref().is_none_or(is_submitted);
            if is_wanted {
                copier.transfer(old, path, found)?;
            }
            Ok(is_wanted)
        })?;
        manifest.map_or(Ok(None), |manifest| restore(&manifest, root, copier))
    }

    /// Adds its outputs to the fresh copy in `root`. A file that the user has edited since stays as it is.
    fn add_outputs(&self, root: &Path, copier: &mut Copier<'_>) -> Result<Option<String>> {
        let old = self.root.as_path();
        if !self.with_outputs || !old.is_dir() {
            return Ok(None);
        }
        let manifest = Manifest::read(old);
        let submitted = manifest.as_ref().map(Manifest::by_path);
        let mut clashes = BTreeSet::new();
        walk(old, |path, found| {
            let target = root.join(path);
            let (made, fresh) = (Version::of(found), Version::at(&target));
            let was = submitted.as_ref().map_or(fresh, |submitted| submitted.get(path).copied());
            if is_headlets(path) || path.ends_with("__pycache__") || (is_repository(path) && was.or(fresh).is_some()) {
                return Ok(false);
            }
            if was == Some(made) || fresh == Some(made) {
                return Ok(found.is_dir() && fresh.is_none_or(|fresh| fresh == made));
            }
            let is_edited = fresh.is_some() && was.is_some() && fresh != was;
            let is_other_kind = fresh.is_some_and(|fresh| found.is_dir() || fresh == Version::Directory);
            if is_edited || is_other_kind || submitted.is_none() && fresh.is_some() {
                clashes.extend(submitted.as_ref().map(|_| shown(path)));
                return Ok(false);
            }
            copier.make_parents(&target).map_err(io::Error::other)?;
            copier.transfer(old, path, found).map(|()| true)
        })?;
        Ok((!clashes.is_empty())
            .then(|| format!("you and the earlier job both changed {}; the copy has yours", some_of(clashes.iter()))))
    }
}

/// Puts back, from the user's own files, those that the job changed or removed.
fn restore(manifest: &Manifest, root: &Path, copier: &mut Copier<'_>) -> Result<Option<String>> {
    let mut lost = Vec::new();
    for (path, version) in &manifest.files {
        let (path, target) = (path.as_path(), root.join(path.as_path()));
        if Version::at(&target) == Some(*version)
            || is_repository(path)
            || path.iter().any(|part| part == "__pycache__")
        {
            continue;
        }
        let source = manifest.source_of(path).and_then(|source| Some((fs::symlink_metadata(&source).ok()?, source)));
        match source.filter(|(found, _)| Version::of(found) == *version && copier.make_parents(&target).is_ok()) {
            Some((found, source)) if copier.entry(&source, &target, &found).is_ok() => {}
            _ => lost.push(shown(path)),
        }
    }
    Ok((!lost.is_empty()).then(|| {
        format!(
            "the earlier job changed {}, and the originals are gone, so the rerun starts from what it left",
            some_of(lost.iter())
        )
    }))
}

fn is_headlets(path: &Path) -> bool {
    [MANIFEST, PYTHON_HOOK, "git", "job.json"].iter().any(|name| path.starts_with(name))
}

/// A repository holds together only as a whole.
fn is_repository(path: &Path) -> bool {
    path.ends_with(".git") || path == Path::new("git")
}

fn shown(path: &Path) -> String {
    printable(&PathBuf::from_iter(path.iter().skip(1)).to_string_lossy()).into()
}

/// Visits what is below `root`, by its path within it. `visit` says whether to enter a directory.
fn walk(root: &Path, mut visit: impl FnMut(&Path, &Metadata) -> io::Result<bool>) -> Result<()> {
    let mut waiting = vec![PathBuf::new()];
    while let Some(directory) = waiting.pop() {
        let entries = match fs::read_dir(root.join(&directory)) {
            Err(error) if is_out_of_reach(&error) => continue,
            entries => entries.doing(format_args!("read {:?}", root.join(&directory)))?,
        };
        for entry in entries {
            let entry = entry.doing(format_args!("read {:?}", root.join(&directory)))?;
            let path = directory.join(entry.file_name());
            match entry.metadata().and_then(|found| Ok(visit(&path, &found)? && found.is_dir())) {
                Err(error) if is_out_of_reach(&error) => {}
                enters => waiting.extend(enters.doing(format_args!("copy {:?}", entry.path()))?.then_some(path)),
            }
        }
    }
    Ok(())
}

/// A member that still runs may remove files, and a job may leave some that it could not read itself.
fn is_out_of_reach(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
}
