//! Links in place of mounts, where a task cannot have a view of its own, and taking turns at their paths.
//!
//! Each destination has a lock file. Jobs share the lock while they use the path, and one has it alone to change what
//! is there. The file holds the target of the link that a job made, so that no other link is ever touched.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::folders::name_after;
use super::plan::{Bind, MountPlan, work_folders};

/// The destinations that an attempt has claimed, one after each NUL.
const CLAIMED: &str = "claimed";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    /// Anything but another job's link.
    MountPoint,
    Link,
    /// A link, unless that means waiting.
    LinkAtOnce,
}

/// Returns the locks, to be held while the task runs.
pub fn take_all(plan: &MountPlan, binds: &[Bind], wanted: Wanted) -> io::Result<Vec<File>> {
    let destinations: Vec<&[u8]> = binds.iter().map(|bind| bind.destination.as_bytes()).collect();
    fs::write(plan.in_work(CLAIMED), destinations.join(&0))?;
    let take = |bind: &Bind| {
        take(plan, bind, wanted).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", bind.destination)))
    };
    // They are sorted, so two jobs cannot each wait for the other.
    binds.iter().map(take).collect::<io::Result<_>>().inspect_err(|_| give_up_all(plan))
}

/// Removes the links that no other job uses. This attempt's own locks must be closed.
pub fn give_up_all(plan: &MountPlan) {
    let claimed = fs::read(plan.in_work(CLAIMED)).unwrap_or_default();
    for destination in claimed.split(|&byte| byte == 0).filter(|path| !path.is_empty()) {
        let destination = Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(destination));
        let note = lock_file(plan, destination);
        if let Ok(lock) = File::options().append(true).open(&note)
            && lock.try_lock().is_ok()
            && is_a_jobs_link(destination, &note)
        {
            let _ = fs::remove_file(destination);
        }
    }
}

fn lock_file(plan: &MountPlan, destination: &Path) -> PathBuf {
    work_folders(plan.root.as_path()).join(".locks").join(name_after(destination))
}

fn is_a_jobs_link(destination: &Path, note: &Path) -> bool {
    let noted = fs::read(note).unwrap_or_default();
    fs::read_link(destination).is_ok_and(|target| target.as_os_str().as_encoded_bytes() == noted)
}

fn take(plan: &MountPlan, bind: &Bind, wanted: Wanted) -> io::Result<File> {
    let (source, destination) = (bind.source.as_path(), bind.destination.as_path());
    let note = lock_file(plan, destination);
    note.parent().map_or(Ok(()), fs::create_dir_all)?;
    let lock = File::options().read(true).append(true).create(true).open(&note)?;
    let is_right = || is_in_place(bind) || (wanted == Wanted::MountPoint && !is_a_jobs_link(destination, &note));
    loop {
        lock.lock_shared()?;
        if is_right() {
            return Ok(lock);
        }
        lock.unlock()?;
        if lock.try_lock().is_err() {
            if wanted == Wanted::LinkAtOnce {
                return Err(io::Error::other("another job has something else there"));
            }
            eprintln!("headlet: waiting for another job to be done with {}", destination.display());
            lock.lock()?;
        }
        if is_a_jobs_link(destination, &note) {
            fs::remove_file(destination)?;
        }
        if !is_right() {
            clear(destination)?;
            fs::write(&note, source.as_os_str().as_encoded_bytes())?;
            symlink(source, destination)?;
            if !is_right() {
                return Err(io::Error::other("what is to be there has gone"));
            }
        }
    }
}

/// Makes room for a link, if only an empty mount point is in the way.
fn clear(destination: &Path) -> io::Result<()> {
    match fs::symlink_metadata(destination) {
        Err(error) if error.kind() == ErrorKind::NotFound => destination.parent().map_or(Ok(()), fs::create_dir_all),
        Ok(about) if about.is_dir() => fs::remove_dir(destination),
        other => Err(other.err().unwrap_or_else(|| ErrorKind::AlreadyExists.into())),
    }
}

/// Whether the destination leads to the source as it is.
pub fn is_in_place(bind: &Bind) -> bool {
    let [source, destination] = [&bind.source, &bind.destination].map(|path| path.as_path().canonicalize().ok());
    source.is_some() && source == destination
}
