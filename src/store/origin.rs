//! Noticing that the state directory is a copy, whose queue may have run in the original.
//!
//! A backup has the count of commits that goes with its database, so the count shows nothing. But no program can copy
//! the times at which the kernel made a file and last changed it. The database keeps those of two files.

use std::fs::{File, Metadata};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::model::ids::JobId;

/// A file that is written only once. Whatever copies over it changes its time.
const SEAL: &str = "commits.seal";
/// A write sets both of a file's times, though a network file system may set them a little apart.
const SAME_WRITE: Duration = Duration::from_millis(10);

/// It lasts through a reboot, and a move within one file system.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Birthmark {
    seal_changed: Duration,
    /// rsync skips the seal, but replaces the tally. Not every file system has this time.
    tally_made: Option<Duration>,
}

impl Birthmark {
    /// Makes the seal if there is none. The agent can do without it, as on a full disk.
    pub fn of(home: &Home, tally: &Metadata) -> Option<Self> {
        let path = home.path().join(SEAL);
        if let Ok(mut new) = File::options().write(true).create_new(true).mode(0o600).open(&path) {
            // A copy over an empty file might write nothing.
            let _ = new.write_all(b"If this file changes, headlet takes its directory for a restored backup.\n");
        }
        let seal = path.metadata().ok()?;
        let tally_made = tally.created().ok().and_then(|made| made.duration_since(SystemTime::UNIX_EPOCH).ok());
        Some(Self { seal_changed: changed_at(&seal), tally_made })
    }

    /// This comes before it is stored, or a power cut would look like a restore.
    pub fn sync(home: &Home) -> std::io::Result<()> {
        for path in [home.path().join(SEAL), home.commits(), home.path().into()] {
            File::open(path)?.sync_all()?;
        }
        Ok(())
    }

    pub fn is_of_other_files_than(self, stored: Self) -> bool {
        self.seal_changed != stored.seal_changed
            || self.tally_made.zip(stored.tally_made).is_some_and(|(made, stored)| made != stored)
    }
}

/// Whether it was given an earlier time after its last write, as by `rsync --archive --inplace`.
pub fn is_backdated(file: &Metadata) -> bool {
    changed_at(file) > since_epoch(file.mtime(), file.mtime_nsec()) + SAME_WRITE
}

fn changed_at(file: &Metadata) -> Duration {
    since_epoch(file.ctime(), file.ctime_nsec())
}

fn since_epoch(seconds: i64, nanos: i64) -> Duration {
    Duration::new(seconds.try_into().unwrap_or(0), nanos.try_into().unwrap_or(0))
}

/// A restore over the old directory leaves the logs of later jobs, which new jobs must not inherit.
pub fn highest_id_with_a_log(home: &Home) -> JobId {
    let highest_in = |folder: &std::path::Path| {
        let entries = std::fs::read_dir(folder).ok()?.flatten();
        entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse::<u64>().ok()).max()
    };
    let last_folder = highest_in(&home.logs()).map(|number| home.logs().join(number.to_string()));
    JobId(last_folder.and_then(|folder| highest_in(&folder)).unwrap_or(0))
}
