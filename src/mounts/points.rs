//! The empty files and folders that jobs make on the machine in order to mount on them.
//!
//! Removing one takes the mount from every job that uses it. So each attempt lists the paths that it needs, and what was
//! made goes once no list leads to it.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::plan::{MountPlan, work_folders};
use crate::process::patience::Patience;

/// In an attempt's folder.
const NEEDED: &str = "points";
/// Beside the attempts' folders.
const MADE: &str = ".made";
const LOCK: &str = ".made-lock";
const OTHER_JOB: Patience = Patience::seconds(120, "a job that is making its mount points");

/// What has been made. No other attempt makes or removes any while this lives.
pub struct MountPoints<'a> {
    plan: &'a MountPlan,
    made: BTreeSet<PathBuf>,
    _lock: File,
}

impl<'a> MountPoints<'a> {
    pub fn lock(plan: &'a MountPlan) -> io::Result<Self> {
        let folder = work_folders(plan.root.as_path());
        let lock = File::options().append(true).create(true).open(folder.join(LOCK))?;
        OTHER_JOB.lock(&lock)?;
        Ok(Self { plan, made: read_paths(&folder.join(MADE)).into_iter().collect(), _lock: lock })
    }

    /// Whether the path is there only as a job's mount point.
    pub fn is_one(&self, path: &Path) -> bool {
        self.made.contains(&resolved(path)) && is_empty(path)
    }

    /// Makes those that are missing, each as a folder or a file. The job's view provides any that this user may not make.
    pub fn make(mut self, wanted: &[(&Path, bool)]) -> io::Result<()> {
        let wanted: Vec<(PathBuf, bool)> =
            wanted.iter().map(|&(path, is_folder)| (resolved(path), is_folder)).collect();
        write_paths(&self.plan.in_work(NEEDED), wanted.iter().map(|(path, _)| path))?;
        for (path, _) in &wanted {
            self.made.extend(path.ancestors().take_while(|above| is_missing(above)).map(Into::into));
        }
        // They are noted first, so that none is forgotten if this step is killed.
        self.save()?;
        for (path, is_folder) in wanted.iter().filter(|(path, _)| is_missing(path)) {
            match make_one(path, *is_folder) {
                Err(error) if !is_closed(&error) => {
                    return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn save(&self) -> io::Result<()> {
        write_paths(&work_folders(self.plan.root.as_path()).join(MADE), self.made.iter())
    }
}

/// Removes those that no other attempt needs. One that has been written to is the user's by now, and stays.
pub fn release(plan: &MountPlan) -> io::Result<()> {
    let mut points = MountPoints::lock(plan)?;
    let _ = fs::remove_file(plan.in_work(NEEDED));
    if points.made.is_empty() {
        return Ok(());
    }
    let attempts = fs::read_dir(work_folders(plan.root.as_path()))?.flatten();
    let lists: Vec<PathBuf> = attempts.flat_map(|attempt| read_paths(&attempt.path().join(NEEDED))).collect();
    let needed: HashSet<&Path> = lists.iter().flat_map(|path| path.ancestors()).collect();
    let unused: Vec<PathBuf> = points.made.extract_if(.., |path| !needed.contains(path.as_path())).collect();
    for path in unused.iter().rev().filter(|path| is_empty(path)) {
        let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
    }
    points.save()
}

pub fn make_one(path: &Path, is_folder: bool) -> io::Result<()> {
    if is_folder {
        return fs::create_dir_all(path);
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().append(true).create(true).open(path).map(drop)
}

pub fn is_closed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

pub fn is_missing(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err()
}

fn is_empty(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| match found.is_dir() {
        true => fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none()),
        false => found.is_file() && found.len() == 0,
    })
}

/// Without the links and `..` above it, so that two jobs have one name for one place.
fn resolved(path: &Path) -> PathBuf {
    let real = |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    path.ancestors().skip(1).find_map(real).unwrap_or_else(|| path.into())
}

pub fn read_paths(file: &Path) -> Vec<PathBuf> {
    let bytes = fs::read(file).unwrap_or_default();
    bytes.split(|&byte| byte == 0).filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into()).collect()
}

/// In one step, since a path that was cut short would name something else.
pub fn write_paths(file: &Path, paths: impl Iterator<Item = impl AsRef<OsStr>>) -> io::Result<()> {
    let bytes: Vec<u8> = paths.flat_map(|path| [path.as_ref().as_bytes(), b"\0"].concat()).collect();
    let next = file.with_extension("next");
    fs::write(&next, bytes).and_then(|()| fs::rename(next, file))
}
