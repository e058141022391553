//! Listing and copying the files of a mount.

use std::fs::{self, File, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use serde::{Deserialize, Serialize};

/// Begins the name of a file that is still being copied.
pub const PARTIAL: &str = ".headlet-partial-";

/// Tells a file from a later version of it. A copy has its source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileStamp(u64, i64, i64);

impl FileStamp {
    pub fn of(found: &Metadata) -> Self {
        Self(found.len(), found.mtime(), found.mtime_nsec())
    }
}

/// `top` itself for an empty path, where `join` would add a slash.
pub fn below(top: &Path, within: &Path) -> PathBuf {
    top.iter().chain(within).collect()
}

/// Visits `top` and all below it by their paths within it, each folder before it is read. It follows no link.
pub fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let mut waiting = vec![PathBuf::new()];
    while let Some(within) = waiting.pop() {
        let path = below(top, &within);
        let found = fs::symlink_metadata(&path)?;
        visit(&within, &found)?;
        if found.is_dir() {
            for entry in fs::read_dir(&path)? {
                waiting.push(within.join(entry?.file_name()));
            }
        }
    }
    Ok(())
}

/// The same for two copies of the same files.
pub fn fingerprint(top: &Path) -> io::Result<u64> {
    let mut sum = 0u64;
    walk(top, |within, found| {
        let mut hasher = DefaultHasher::new();
        (within, (!found.is_dir()).then(|| FileStamp::of(found))).hash(&mut hasher);
        sum = sum.wrapping_add(hasher.finish());
        Ok(())
    })?;
    Ok(sum)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placing {
    /// Copies what is not there yet.
    Adding,
    /// Moves what is not there yet.
    Moving,
    /// Copies over what is there.
    Replacing,
}

/// Merges a file or a folder into `to`. Each file is made in the folder `stage` and then renamed, so that none is ever
/// seen in part. Folders are left writable.
pub fn place(source: &Path, to: &Path, stage: &Path, how: Placing) -> io::Result<()> {
    let source = source.canonicalize()?;
    let partial = stage.join(format!("{PARTIAL}{:x}", fastrand::u64(..)));
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let placed = walk(&source, |within, found| {
        let (from, to) = (below(&source, within), below(to, within));
        if found.is_dir() {
            return make_folder(&to, found);
        }
        let is_special = !found.is_file() && !found.is_symlink();
        if is_special || (how != Placing::Replacing && fs::symlink_metadata(&to).is_ok()) {
            return Ok(());
        }
        if how == Placing::Moving && fs::rename(&from, &to).is_ok() {
            return Ok(());
        }
        copy_file(&from, &partial, found).and_then(|()| fs::rename(&partial, &to))
    });
    placed.inspect_err(|_| _ = fs::remove_file(&partial))
}

fn make_folder(path: &Path, like: &Metadata) -> io::Result<()> {
    match fs::create_dir(path) {
        Ok(()) => _ = fs::set_permissions(path, Permissions::from_mode(like.mode() & 0o777 | 0o700)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => make_writable(path),
        Err(error) => return Err(error),
    }
    Ok(())
}

pub fn make_writable(folder: &Path) {
    if let Ok(found) = fs::symlink_metadata(folder)
        && found.is_dir()
        && found.mode() & 0o700 != 0o700
    {
        let _ = fs::set_permissions(folder, Permissions::from_mode(found.mode() | 0o700));
    }
}

fn copy_file(from: &Path, to: &Path, like: &Metadata) -> io::Result<()> {
    if like.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else {
        let mut copy = File::create_new(to)?;
        // Not every file system keeps modes, or times.
        let _ = copy.set_permissions(Permissions::from_mode(like.mode() & 0o777));
        io::copy(&mut File::open(from)?, &mut copy)?;
    }
    let time = Timespec { tv_sec: like.mtime(), tv_nsec: like.mtime_nsec() as _ };
    let _ = utimensat(CWD, to, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW);
    Ok(())
}

/// Whether both are files that hold the same. Large ones are judged as rsync does, by their size and time.
pub fn are_alike(one: &Path, other: &Path) -> bool {
    let (Ok(first), Ok(second)) = (fs::metadata(one), fs::metadata(other)) else { return false };
    match first.len() {
        size if !first.is_file() || !second.is_file() || size != second.len() => false,
        ..=0x100_0000 => fs::read(one).is_ok_and(|bytes| fs::read(other).is_ok_and(|others| bytes == others)),
        _ => FileStamp::of(&first) == FileStamp::of(&second),
    }
}
