//! The SQLite database. One connection, used by one thread.

mod backup;
pub mod crash;
mod erasable;
pub mod home;
pub mod logs;
mod open_files;
mod origin;
mod owners;
mod parts;
mod prune;
mod read;
mod recent;
mod reported;
pub mod restore;
pub mod room;
mod schema;
mod search;
mod sequels;
mod sweeps;
mod tally;
mod usage;
mod write;

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use self::home::Home;
pub use self::open_files::OpenFiles;
use self::origin::Birthmark;
pub use self::prune::Leftovers;
pub use self::read::Recovered;
use self::room::floor::Need;
use self::room::{Room, reserve};
pub use self::search::Cursor;
use self::tally::{Tally, TallyFile};
pub use self::write::{Batch, Duplicates, RecordKey};
use crate::model::error::{Doing, Result};
use crate::model::job::Job;

/// How long a commit waits for an outside writer.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// The name of one value that the agent keeps besides jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setting(pub &'static str);

impl Setting {
    pub const PAUSED: Self = Self("paused");
    pub const PAUSE_AT: Self = Self("pause_at");
    pub const RECENT_USE: Self = Self("recent_use");
    /// Outlives the job that had it, so that no id is reused after a prune.
    const HIGHEST_PRUNED_ID: Self = Self("highest_pruned_id");
    /// How many batches have been committed.
    const COMMITS: Self = Self("commits");
    const BIRTHMARK: Self = Self("birthmark");
}

pub struct Database {
    connection: Connection,
    home: Home,
    /// After the connection, so that it is dropped after it.
    room: Room,
    opened_without_room: bool,
    remains: erasable::Remains,
    tally: Tally,
    tally_file: TallyFile,
    /// One that is not stored yet. It goes with the first commit, which has the holds that it calls for.
    new_birthmark: Option<Birthmark>,
    just_pruned: VecDeque<Job>,
    /// What the user must be told, if commits were lost or this is a backup.
    pub loss: Option<String>,
    pub files: OpenFiles,
    /// Cancelled by a commit that finds those files gone.
    pub when_gone: CancellationToken,
}

impl Database {
    pub fn open(home: &Home) -> Result<Self> {
        // An agent that was killed during a backup has left it.
        let _ = std::fs::remove_file(home.path().join(backup::UNFINISHED_COPY));
        let path = home.database();
        let action = format!("open {}", path.display());
        let open = |path: &Path| room::open(home, path);
        let file = open(&path).doing(&action)?;
        open(&home.database_log()).doing(&action)?;
        let is_on_nfs = home::is_on_nfs(home.path());
        if is_on_nfs {
            tracing::warn!(
                "the state directory is on NFS, so only the agent may open the database; a local disk is safer"
            );
        }
        let mut connection = connect(&path, is_on_nfs || !room::has_room_for_index(home)).doing(&action)?;
        let version = schema::version(&connection, &path)?;
        let tally_file = TallyFile::open(&home.commits());
        let tally = tally_file.read().unwrap_or_default();
        let stored =
            if version == 0 { 0 } else { read::setting(&connection, Setting::COMMITS).doing(&action)?.unwrap_or(0) };
        let loss = (stored < tally.commits).then(|| keep_evidence(home, tally.commits - stored));
        // A migration may need all the room there is.
        if (1..schema::VERSION).contains(&version) {
            reserve::give_up(home);
        }
        let settings = "PRAGMA journal_mode = wal; PRAGMA synchronous = full; PRAGMA secure_delete = on;
                        PRAGMA cache_size = -512; PRAGMA temp_store = memory";
        connection.execute_batch(settings).and_then(|()| schema::migrate(&mut connection, version)).doing(&action)?;
        // Only now, since SQLite replaces the log of an empty database.
        let log = open(&home.database_log()).doing(&action)?;
        let room = Room::of(&connection, file, log).doing(&action)?;
        let mut database = Self::over(connection, home, tally_file, room);
        database.tally = Tally { commits: stored.max(tally.commits), ..tally };
        database.loss = loss;
        database.files = OpenFiles::of(home);
        database.notice_a_restore()?;
        if database.loss.is_some() {
            let last_id = tally.last_id.max(origin::highest_id_with_a_log(home));
            let highest = encode(&last_id.0.max(database.get(Setting::HIGHEST_PRUNED_ID)?.unwrap_or(0)));
            let highest = highest.doing(&action)?;
            let save = |connection: &Connection| write::save_setting(connection, Setting::HIGHEST_PRUNED_ID, &highest);
            database.transact(save).doing(database.action("write"))?;
        }
        database.erase_earlier_remains().doing(&action)?;
        database.opened_without_room = !database.has_room_to(Need::Start);
        Ok(database)
    }

    fn notice_a_restore(&mut self) -> Result<()> {
        let Some(tally) = self.tally_file.metadata() else { return Ok(()) };
        let Some(found) = Birthmark::of(&self.home, &tally) else { return Ok(()) };
        let stored: Option<Birthmark> = self.get(Setting::BIRTHMARK)?;
        if stored.is_some_and(|stored| found.is_of_other_files_than(stored) || origin::is_backdated(&tally)) {
            self.loss.get_or_insert_with(|| restored(&self.home));
        }
        if stored == Some(found) || Birthmark::sync(&self.home).is_err() {
            return Ok(());
        }
        self.new_birthmark = Some(found);
        // An older version's queue may be backed up before there is any commit.
        if self.loss.is_none() && self.tally.commits > 0 {
            // It may have been copied here, and would then look backdated to the next agent.
            self.tally_file.write(self.tally);
            let save = |connection: &Connection| write::save_setting(connection, Setting::BIRTHMARK, &encode(&found)?);
            self.new_birthmark = self.transact(save).err().map(|_| found);
        }
        Ok(())
    }

    /// One that has no files, for simulations.
    pub fn in_memory(home: &Home) -> Result<Self> {
        let mut connection = Connection::open_in_memory().doing("open a database")?;
        schema::migrate(&mut connection, 0).doing("open a database")?;
        Ok(Self::over(connection, home, TallyFile::default(), Room::default()))
    }

    fn over(connection: Connection, home: &Home, tally_file: TallyFile, room: Room) -> Self {
        connection.set_prepared_statement_cache_capacity(40);
        let tally = Tally::default();
        Self {
            connection,
            home: home.clone(),
            room,
            opened_without_room: false,
            remains: erasable::Remains::default(),
            tally,
            tally_file,
            new_birthmark: None,
            just_pruned: VecDeque::new(),
            loss: None,
            files: OpenFiles::default(),
            when_gone: CancellationToken::new(),
        }
    }

    fn action(&self, verb: &str) -> String {
        format!("{verb} {}", self.home.database().display())
    }
}

/// `is_alone` keeps other programs out. The write-ahead log then needs no file for shared memory, which NFS and
/// a full disk cannot give.
fn connect(path: &Path, is_alone: bool) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    // Closing would fold the log into a file that we may have to refuse, and delete it with the room that it holds.
    connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    if is_alone {
        return connection.pragma_update(None, "locking_mode", "exclusive").map(|()| connection);
    }
    match connection.pragma_query_value(None, "user_version", |_| Ok(())) {
        // The disk has filled just now.
        Err(error) if room::may_lack_room(&error) || error.sqlite_error_code() == Some(ErrorCode::CannotOpen) => {
            drop(connection);
            connect(path, true)
        }
        _ => Ok(connection),
    }
}

fn restored(home: &Home) -> String {
    format!(
        "{} was restored or copied, so its unfinished jobs may have run since, and are held. Cancel those that have; \
         `headlet release` starts one of the others, and `headlet resume` all.",
        home.path().display()
    )
}

/// Copies the write-ahead log aside before it is written over, and says what has happened.
fn keep_evidence(home: &Home, lost: u64) -> String {
    let log = home.database_log();
    let copy = home.path().join(format!("damaged-{}.db-wal", uuid::Uuid::now_v7()));
    let kept = match log.metadata().is_ok_and(|log| log.len() > 0).then(|| std::fs::copy(&log, &copy)) {
        Some(Ok(_)) => format!(" Its log is kept as {}.", copy.display()),
        Some(Err(error)) => {
            let _ = std::fs::remove_file(&copy);
            format!(" Its log could not be kept: {error}.")
        }
        None => String::new(),
    };
    format!(
        "{} is damaged or was replaced, and has lost its last {}. Jobs may be missing, and queued ones are held until \
         `headlet resume`, since they may have run.{kept}",
        home.database().display(),
        crate::model::text::counted(lost, "commit"),
    )
}

pub fn encode(value: &impl Serialize) -> rusqlite::Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(unencodable)
}

fn unencodable(error: rmp_serde::encode::Error) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(error.into())
}

fn decode<T: DeserializeOwned>(row: &rusqlite::Row<'_>, column: usize) -> rusqlite::Result<T> {
    let unreadable = |error| rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Blob, error);
    let blob = row.get_ref(column)?.as_blob().map_err(|error| unreadable(error.into()))?;
    rmp_serde::from_slice(blob).map_err(|error| unreadable(error.into()))
}
