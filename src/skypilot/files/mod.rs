//! The files that are shared with SkyPilot's Python. All of this blocks.

mod config;
mod jobs;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rusqlite::{Connection, Transaction, TransactionBehavior};

pub use self::config::{AutostopConfig, ConfigDb};
pub use self::jobs::{JobLock, JobsDb, NewJob};
use crate::model::error::{Doing, Result};
use crate::process::patience::Patience;

/// As long as Python waits for us.
pub const LOCK: Patience = Patience::seconds(60, "the SkyPilot process that holds the lock");

/// One of SkyPilot's databases. Reads have a connection of their own, so that none of them queues
/// behind a write that is waiting for Python.
struct SharedDb {
    path: PathBuf,
    reader: Mutex<Connection>,
    writer: Mutex<Connection>,
}

impl SharedDb {
    fn open(path: PathBuf) -> Result<Self> {
        let action = format!("open {}", path.display());
        path.parent().map(std::fs::create_dir_all).transpose().doing(&action)?;
        let connect = || -> rusqlite::Result<_> {
            let connection = Connection::open(&path)?;
            connection.busy_timeout(LOCK.limit)?;
            // It is refused while someone else is making the same change.
            let _ = connection.pragma_update(None, "journal_mode", "wal");
            connection.pragma_update(None, "cache_size", -256)?;
            Ok(Mutex::new(connection))
        };
        Ok(Self { writer: connect().doing(&action)?, reader: connect().doing(&action)?, path })
    }

    fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let reader = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        query(&reader).doing(format_args!("read {}", self.path.display()))
    }

    fn write<T>(&self, work: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>) -> Result<T> {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate);
        let written = transaction.and_then(|open| work(&open).and_then(|value| open.commit().map(|()| value)));
        written.doing(format_args!("write {}", self.path.display()))
    }

    /// inotify announces a commit before readers can see it. This waits for the writer's lock, and
    /// so for the commit, and writes nothing.
    fn await_writers(&self) -> Result<()> {
        self.write(|_| Ok(()))
    }
}

/// Opens a file to lock or to append to, and makes its folder if need be.
pub fn open_shared(path: &Path) -> Result<File> {
    let folder = path.parent().map(std::fs::create_dir_all).transpose();
    let open = |_| File::options().read(true).append(true).create(true).open(path);
    folder.and_then(open).doing(format_args!("open {}", path.display()))
}
