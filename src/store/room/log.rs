//! Emptying the write-ahead log while it keeps its blocks. It is written over, and never truncated or deleted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rusqlite::ffi;

use super::{FRAME_BYTES, failure};
use crate::store::{Database, LOCK_PATIENCE, schema};

/// Without a valid header, SQLite takes a log for empty.
const HEADER_BYTES: u64 = 32;
const PIECE: usize = 32 * 1024;

impl Database {
    /// Copies the log into the database, so that the next commit writes it from its start.
    ///
    /// It never waits for an outside reader, such as a backup, since every commit would wait behind it.
    pub(super) fn checkpoint(&self) -> rusqlite::Result<()> {
        self.connection.busy_timeout(Duration::ZERO)?;
        let was_blocked = self.connection.query_row("PRAGMA wal_checkpoint(restart)", [], |row| row.get(0));
        self.connection.busy_timeout(LOCK_PATIENCE)?;
        // SQLite reports that as a row, and not as an error.
        if was_blocked? { Err(failure(ffi::SQLITE_BUSY)) } else { Ok(()) }
    }

    /// Leaves no earlier copy of any row in the log, and gives back what it has beyond its room.
    pub(crate) fn wipe_log(&mut self) -> rusqlite::Result<()> {
        let Some(log) = self.room.files.as_ref().map(|files| &files.log) else { return Ok(()) };
        let version = self.outside_commits()?;
        self.checkpoint()?;
        // A commit of one page starts the log anew. After that no crash can bring back the rest, whole or in part.
        self.connection.pragma_update(None, "user_version", schema::VERSION)?;
        let frames: u64 = self.connection.query_row("PRAGMA wal_checkpoint(noop)", [], |row| row.get(1))?;
        if frames != 1 {
            return Err(failure(ffi::SQLITE_BUSY));
        }
        let held = self.room.log_bytes();
        self.room.log_held = self.room.log_held.min(held);
        self.change_log(version, || zero(log, HEADER_BYTES + FRAME_BYTES, held))
    }

    /// Says whether there was anything to give back.
    pub(super) fn shrink_log(&mut self) -> bool {
        let length = self.room.files.as_ref().and_then(|files| files.log.metadata().ok()).map_or(0, |log| log.len());
        length > self.room.log_bytes() && self.wipe_log().is_ok()
    }

    /// Leaves the database whole by itself, and a log that would change nothing if another were put beside it.
    pub(super) fn close_log(&self) -> rusqlite::Result<()> {
        let Some(files) = &self.room.files else { return Ok(()) };
        let version = self.outside_commits()?;
        self.checkpoint()?;
        self.change_log(version, || files.log.write_all_at(&[0; HEADER_BYTES as usize], 0))
    }

    /// A number that changes when another connection commits.
    fn outside_commits(&self) -> rusqlite::Result<i64> {
        self.connection.pragma_query_value(None, "data_version", |row| row.get(0))
    }

    /// Holds off other connections meanwhile. It fails if one has committed since `version`.
    fn change_log(&self, version: i64, change: impl FnOnce() -> io::Result<()>) -> rusqlite::Result<()> {
        let _lock = rusqlite::Transaction::new_unchecked(&self.connection, rusqlite::TransactionBehavior::Immediate)?;
        if self.outside_commits()? != version {
            return Err(failure(ffi::SQLITE_BUSY));
        }
        change().map_err(|_| failure(ffi::SQLITE_IOERR))
    }
}

/// Cuts off what is beyond `most`, and zeroes the rest from `from` on. It writes only where there is something.
fn zero(log: &File, from: u64, most: u64) -> io::Result<()> {
    let length = log.metadata()?.len();
    if length > most {
        log.set_len(most)?;
    }
    let (mut found, zeros) = (vec![0; PIECE], vec![0; PIECE]);
    for at in (from..length.min(most)).step_by(PIECE) {
        let count = log.read_at(&mut found, at)?;
        if found[..count] != zeros[..count] {
            log.write_all_at(&zeros[..count], at)?;
        }
    }
    Ok(())
}
