//! The room that the database holds, so that outcomes, cancels and prunes can be stored on a full disk.
//!
//! Whatever is given back to a disk, another program may take. So the room is inside the database's own files: spare
//! pages in the one, and allocated blocks in the write-ahead log. A commit allocates each page that it adds, so a
//! checkpoint never needs room, and after one the log can be written from its start again.

pub mod floor;
mod log;
pub mod reserve;
pub mod takers;
mod transactions;

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};
use rusqlite::{Connection, ErrorCode, ffi};
use rustix::fs::{FallocateFlags, IFlags};
use rustix::io::Errno;

use self::floor::Need;
use super::Database;
use super::home::Home;

/// Every refusal for want of room says this.
pub const DISK_IS_FULL: &str = "the state directory's disk or quota is full";

const PAGE_BYTES: u64 = 4096;
/// A page in the log, with its header.
const FRAME_BYTES: u64 = PAGE_BYTES + 24;
const SPARE_PAGES: u64 = 64;
const LOG_FRAMES: u64 = 256;
/// No row has more.
const LARGEST_ROW_PAGES: u64 = 1024;
/// The database is rebuilt in memory, so one that holds more keeps its free pages for later jobs.
const MOST_PAGES_TO_REBUILD: u64 = 16 * 1024;
/// Only a write shows that a quota is used up.
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Room {
    /// A database in memory has none.
    files: Option<RoomFiles>,
    /// As of the last commit.
    pages: Pages,
    /// The most pages that one commit has added. To change a row takes as much room again as it has.
    largest: u64,
    log_held: u64,
    probed_at: Option<Instant>,
}

struct RoomFiles {
    database: File,
    log: File,
}

#[derive(Clone, Copy, Default)]
struct Pages {
    all: u64,
    free: u64,
}

impl Pages {
    fn of(connection: &Connection) -> rusqlite::Result<Self> {
        let count = |sql| connection.prepare_cached(sql)?.query_row([], |row| row.get(0));
        Ok(Self { all: count("PRAGMA page_count")?, free: count("PRAGMA freelist_count")? })
    }

    fn used(self) -> u64 {
        self.all - self.free
    }
}

impl Room {
    /// To close any descriptor of the database drops SQLite's locks, so this must outlast the connection.
    pub(super) fn of(connection: &Connection, database: File, log: File) -> rusqlite::Result<Self> {
        let mut room = Self { files: Some(RoomFiles { database, log }), ..Self::default() };
        room.measure(connection)?;
        Ok(room)
    }

    fn measure(&mut self, connection: &Connection) -> rusqlite::Result<()> {
        let sql = "SELECT ifnull(max(bytes), 0) FROM (
                   SELECT length(row) AS bytes FROM jobs WHERE standing != 1 AND standing = 0
                   UNION ALL SELECT length(record) FROM services)";
        self.largest = connection.query_row(sql, [], |row| row.get::<_, u64>(0))? / PAGE_BYTES;
        self.pages = Pages::of(connection)?;
        Ok(())
    }

    fn spare_pages(&self) -> u64 {
        SPARE_PAGES + self.largest
    }

    fn log_bytes(&self) -> u64 {
        (LOG_FRAMES + 2 * self.largest) * FRAME_BYTES
    }

    /// Has the file system give the database that many pages in all.
    fn allocate_pages(&self, all: u64) -> rusqlite::Result<()> {
        match &self.files {
            Some(files) if all > self.pages.all => allocate(&files.database, all * PAGE_BYTES),
            _ => Ok(()),
        }
    }

    fn hold_log(&mut self) -> rusqlite::Result<()> {
        if let Some(files) = self.files.as_ref().filter(|_| self.log_held < self.log_bytes()) {
            // A full XFS refuses to allocate even what a file has already.
            if !files.log.metadata().is_ok_and(|log| log.blocks() * 512 >= self.log_bytes()) {
                allocate(&files.log, self.log_bytes())?;
            }
            self.log_held = self.log_bytes();
        }
        Ok(())
    }
}

/// Opens or makes one of the database's files.
pub(super) fn open(home: &Home, path: &Path) -> std::io::Result<File> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    let file = reserve::drawn_on(home, open)?;
    // Otherwise btrfs puts each write in new blocks. It takes the flag only while a file is empty.
    if file.metadata()?.len() == 0 && fstatfs(&file).is_ok_and(|disk| disk.filesystem_type() == BTRFS_SUPER_MAGIC) {
        let _ = rustix::fs::ioctl_setflags(&file, IFlags::NOCOW);
    }
    Ok(file)
}

/// Gives a file blocks for that many bytes in all, while it keeps its length. A file system that cannot do this is used without it.
fn allocate(file: &File, bytes: u64) -> rusqlite::Result<()> {
    let length = file.metadata().map_or(0, |file| file.len());
    if length >= bytes {
        return Ok(());
    }
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, length, bytes - length) {
        Err(Errno::NOSPC | Errno::DQUOT) => Err(failure(ffi::SQLITE_FULL)),
        _ => Ok(()),
    }
}

/// SQLite makes the log's index anew as it opens, and maps it into memory. Where blocks are smaller than a page, a
/// full disk then gives no error, but kills the process.
pub(super) fn has_room_for_index(home: &Home) -> bool {
    is_above_floor(home, Need::GrowSmallLog) && reserve::refill(home).is_ok()
}

fn is_above_floor(home: &Home, need: Need) -> bool {
    rustix::fs::statvfs(home.path()).ok().is_none_or(|disk| floor::has_room_to(need, &disk))
}

pub(super) fn failure(code: i32) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), None)
}

/// To SQLite, a quota that is used up is an I/O error.
pub(super) fn may_lack_room(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.close_log();
    }
}

impl Database {
    /// Takes back any room that has been used, and says whether the disk has enough beyond that.
    pub fn has_room_to(&mut self, need: Need) -> bool {
        self.hold_room(need) || (self.shrink_log() && self.hold_room(need))
    }

    fn hold_room(&mut self, need: Need) -> bool {
        if self.room.files.is_none() {
            return true;
        }
        let is_held = self.room.hold_log().and_then(|()| self.hold_spare_pages()).is_ok();
        if !is_held || !is_above_floor(&self.home, need) {
            return false;
        }
        if self.room.probed_at.is_none_or(|at| at.elapsed() > PROBE_EVERY) {
            self.room.probed_at = reserve::refill(&self.home).is_ok().then(Instant::now);
        }
        self.room.probed_at.is_some()
    }

    /// SQLite keeps the pages of what is deleted. It gets twice as many as it must have, so that this is rare.
    fn hold_spare_pages(&mut self) -> rusqlite::Result<()> {
        let spare = self.room.spare_pages();
        if self.room.pages.free >= spare {
            return Ok(());
        }
        self.room.allocate_pages(self.room.pages.used() + 2 * spare)?;
        self.transact(|connection| {
            connection.execute("INSERT INTO settings VALUES ('spare', zeroblob(?))", [2 * spare * PAGE_BYTES])?;
            connection.execute("DELETE FROM settings WHERE name = 'spare'", []).map(drop)
        })
    }

    /// After a prune: if most of the database is free pages, gives them back to the disk, all but the spare ones.
    pub fn shrink(&mut self) {
        if let Err(error) = self.rebuild() {
            tracing::debug!(%error, "the database keeps its size");
        }
    }

    fn rebuild(&mut self) -> rusqlite::Result<()> {
        self.room.measure(&self.connection)?;
        let (pages, spare) = (self.room.pages, self.room.spare_pages());
        if pages.free < pages.used() + 4 * spare || pages.used() > MOST_PAGES_TO_REBUILD {
            return Ok(());
        }
        // It is a checkpoint that shortens the file, so none may come before the spare pages are back.
        let usual: u64 = self.connection.pragma_query_value(None, "wal_autocheckpoint", |row| row.get(0))?;
        self.checkpoint()?;
        self.connection.pragma_update(None, "wal_autocheckpoint", 0)?;
        let rebuilt = self.connection.execute_batch("VACUUM");
        let rebuilt = rebuilt.and_then(|()| self.room.measure(&self.connection)).and_then(|()| self.hold_spare_pages());
        self.connection.pragma_update(None, "wal_autocheckpoint", usual)?;
        rebuilt.and(self.wipe_log())
    }
}
