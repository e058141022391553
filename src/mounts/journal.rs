//! Which of a user's mounts last sent each file, and whose turn it is to. It lasts while any of them takes writes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::locks;
use super::plan::{MountPlan, work_folders};

/// An entry is a file's key and its sender's, in hexadecimal, on a line.
const ENTRY: usize = 34;

fn path(plan: &MountPlan) -> PathBuf {
    work_folders(plan.root.as_path()).join(".uploads")
}

/// Each key locks one byte of it. On NFS, the journal's own lock would cover them all.
fn turns(plan: &MountPlan) -> PathBuf {
    path(plan).with_extension("turns")
}

/// Keeps the journal for as long as the file is open.
pub fn hold(plan: &MountPlan) -> io::Result<File> {
    locks::share(&path(plan))
}

pub fn remove_if_unused(plan: &MountPlan) {
    if let Some(_alone) = locks::try_alone(&path(plan)) {
        let _ = fs::remove_file(turns(plan));
        let _ = fs::remove_file(path(plan));
    }
}

/// Small enough for an offset in a file.
pub fn key(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish() >> 2
}

pub struct UploadJournal {
    file: File,
    turns: File,
    own_key: u64,
    read_to: u64,
    /// The files that another mount has sent since this one began, and after it.
    others: HashSet<u64>,
}

impl UploadJournal {
    /// For the mount in `folder`, which began when the journal had this length.
    pub fn open(plan: &MountPlan, folder: &Path, length: u64) -> io::Result<Self> {
        let file = hold(plan)?;
        let turns = File::options().append(true).create(true).open(turns(plan))?;
        // It may have been made anew, after this mount's processes were killed.
        let read_to = if file.metadata()?.len() < length { 0 } else { length };
        Ok(Self { file, turns, own_key: key(folder), read_to, others: HashSet::new() })
    }

    /// Whether no other mount is sending this file. None then will, until the turn ends.
    pub fn take_turn(&self, key: u64) -> bool {
        // Not every file system has locks.
        !matches!(self.lock(key, libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES))
    }

    pub fn end_turn(&self, key: u64, was_sent: bool) {
        if was_sent {
            let _ = (&self.file).write_all(format!("{key:016x} {:016x}\n", self.own_key).as_bytes());
        }
        let _ = self.lock(key, libc::F_UNLCK);
    }

    fn lock(&self, key: u64, kind: i32) -> nix::Result<i32> {
        let byte =
            libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: key as _, l_len: 1, l_pid: 0 };
        fcntl(&self.turns, FcntlArg::F_OFD_SETLK(&byte))
    }

    pub fn catch_up(&mut self) -> io::Result<()> {
        let mut added = vec![0; self.file.metadata()?.len().saturating_sub(self.read_to) as usize];
        self.file.read_exact_at(&mut added, self.read_to)?;
        for line in added.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            self.read_to += line.len() as u64;
            // A full disk may have cut off the entry before it.
            let entry = String::from_utf8_lossy(&line[line.len().saturating_sub(ENTRY)..]);
            let mut keys = entry.split_whitespace().filter_map(|key| u64::from_str_radix(key, 16).ok());
            match (keys.next(), keys.next()) {
                (Some(file), Some(sender)) if sender == self.own_key => _ = self.others.remove(&file),
                (Some(file), Some(_)) => _ = self.others.insert(file),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn is_anothers(&self, key: u64) -> bool {
        self.others.contains(&key)
    }
}
