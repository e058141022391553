//! Links in place of mounts, where a task cannot have a view of its own, and taking turns at their paths.
//!
//! Each destination has a lock file. Jobs share the lock while they use the path, and one has it alone to change what
//! is there. The file holds the target of the link that a job made, so that no other link is ever touched.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::folders::name_after;
use super::locks;
use super::plan::{Bind, MountPlan, work_folders};
use super::points::{read_paths, write_paths};

/// The destinations that an attempt has claimed.
const CLAIMED: &str = "claimed";
/// The folders at which it has a turn.
const TURNS: &str = "turns";
/// A lock that is taken for fewer looks than this was only being looked at, or given up.
const PATIENT_LOOKS: u32 = 20;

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
    write_paths(&plan.in_work(CLAIMED), binds.iter().map(|bind| bind.destination.as_os_str()))?;
    let take = |bind: &Bind| {
        take(plan, bind, wanted).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", bind.destination)))
    };
    // They are sorted, so two jobs cannot each wait for the other.
    binds.iter().map(take).collect::<io::Result<_>>().inspect_err(|_| give_up_links(plan))
}

/// Jobs that merge into one folder would see each other's mount points in it, so only those whose
/// [outlines](super::copies::JobsCopy::outline) are the same do so together. The folders are sorted.
pub fn take_turns(plan: &MountPlan, folders: &[(PathBuf, u32)]) -> io::Result<Vec<File>> {
    write_paths(&plan.in_work(TURNS), folders.iter().map(|(folder, _)| folder))?;
    let take = |(folder, outline): &(PathBuf, u32)| {
        let note = lock_file(plan, folder).with_extension(TURNS);
        let is_right = || fs::read(&note).is_ok_and(|noted| noted == outline.to_le_bytes());
        share_when(&note, folder, true, is_right, || fs::write(&note, outline.to_le_bytes()))
    };
    folders.iter().map(take).collect()
}

/// A path below another job's link would lead into that job's files.
pub fn wait_for_links_above(plan: &MountPlan, destination: &Path) -> io::Result<()> {
    for above in destination.ancestors().skip(1).filter(|above| is_link(plan, above)) {
        share_when(&lock_file(plan, above), above, true, || !is_link(plan, above), || fs::remove_file(above))?;
    }
    Ok(())
}

/// Removes the links that no other job uses. This attempt's own locks must be closed.
pub fn give_up_all(plan: &MountPlan) {
    give_up_links(plan);
    for folder in read_paths(&plan.in_work(TURNS)) {
        let note = lock_file(plan, &folder).with_extension(TURNS);
        if let Some(_alone) = locks::try_alone(&note) {
            let _ = fs::remove_file(note);
        }
    }
}

fn give_up_links(plan: &MountPlan) {
    // One may be reached through another.
    for destination in read_paths(&plan.in_work(CLAIMED)).iter().rev() {
        let note = lock_file(plan, destination);
        if let Some(_alone) = locks::try_alone(&note)
            && (!is_link(plan, destination) || fs::remove_file(destination).is_ok())
        {
            let _ = fs::remove_file(note);
        }
    }
}

fn lock_file(plan: &MountPlan, destination: &Path) -> PathBuf {
    work_folders(plan.root.as_path()).join(".locks").join(name_after(destination))
}

/// Whether a job has put a link there.
pub fn is_link(plan: &MountPlan, destination: &Path) -> bool {
    fs::read_link(destination).is_ok_and(|target| {
        fs::read(lock_file(plan, destination)).is_ok_and(|noted| target.as_os_str().as_encoded_bytes() == noted)
    })
}

/// Shares the lock of a path once that is right, and has the lock alone to make it so.
fn share_when(
    note: &Path,
    path: &Path,
    may_wait: bool,
    is_right: impl Fn() -> bool,
    make_right: impl Fn() -> io::Result<()>,
) -> io::Result<File> {
    let mut refusals = 0;
    loop {
        let lock = locks::share(note)?;
        if is_right() {
            return Ok(lock);
        }
        lock.unlock()?;
        if lock.try_lock().is_ok() {
            if locks::is_at(&lock, note) && !is_right() {
                make_right()?;
            }
            continue;
        }
        // It looks again, and does not queue for the lock: a job that wants the same may get there first, and keep it.
        refusals += 1;
        match refusals {
            PATIENT_LOOKS if may_wait => {
                eprintln!("headlet: waiting for another job to be done with {}", path.display())
            }
            PATIENT_LOOKS => return Err(io::Error::other("another job has something else there")),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(if refusals < PATIENT_LOOKS { fastrand::u64(1..20) } else { 200 }));
    }
}

fn take(plan: &MountPlan, bind: &Bind, wanted: Wanted) -> io::Result<File> {
    let (source, destination) = (bind.source.as_path(), bind.destination.as_path());
    let note = lock_file(plan, destination);
    let is_right = || is_in_place(bind) || (wanted == Wanted::MountPoint && !is_link(plan, destination));
    share_when(&note, destination, wanted != Wanted::LinkAtOnce, is_right, || {
        if is_link(plan, destination) {
            fs::remove_file(destination)?;
        }
        if !is_right() {
            clear(destination)?;
            fs::write(&note, source.as_os_str().as_encoded_bytes())?;
            symlink(source, destination)?;
        }
        if is_right() { Ok(()) } else { Err(io::Error::other("what is to be there has gone")) }
    })
}

/// Makes room for a link, if only an empty mount point is in the way.
fn clear(destination: &Path) -> io::Result<()> {
    let is_taken = || io::Error::new(ErrorKind::AlreadyExists, "it would replace what is there");
    match fs::symlink_metadata(destination) {
        Err(error) if error.kind() == ErrorKind::NotFound => destination.parent().map_or(Ok(()), fs::create_dir_all),
        Ok(about) if about.is_dir() => fs::remove_dir(destination).map_err(|_| is_taken()),
        other => Err(other.err().unwrap_or_else(is_taken)),
    }
}

/// Whether the destination leads to the source as it is.
pub fn is_in_place(bind: &Bind) -> bool {
    let [source, destination] = [&bind.source, &bind.destination].map(|path| path.as_path().canonicalize().ok());
    source.is_some() && source == destination
}
