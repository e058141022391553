//! A copy of the database as of one commit. It outlasts the jobs, so no secret is ever written to it.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use aho_corasick::AhoCorasick;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::erasable::LEFT_OUT;
use super::write::{save_record, save_setting};
use super::{Database, RecordKey, Setting, encode, schema};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};

pub(super) const LABEL: Setting = Setting("backup");
/// Where a copy is while it is made.
pub(super) const UNFINISHED_COPY: &str = "backup.part";
/// A shorter value turns up in other variables by chance, so it is looked for with its name.
const SHORTEST_SOUGHT_ALONE: usize = 6;

/// What tells a backup from any other database.
#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    pub is_shared: bool,
}

impl Database {
    /// Returns a file that has no name. `is_secret` says which named records to leave out.
    pub fn back_up(&self, is_secret: impl Fn(&[u8]) -> bool) -> Result<File> {
        let path = self.home.path().join(UNFINISHED_COPY);
        let copy = self.copy_lasting_part(&path).and_then(|copy| self.add_private_part(&copy, is_secret));
        let file = copy.and_then(|()| File::open(&path).doing("read the backup"));
        let _ = std::fs::remove_file(&path);
        file
    }

    /// All but the tables of values that are erased, which are those with padding.
    pub(super) fn copy_lasting_part(&self, path: &Path) -> Result<Connection> {
        let action = format!("copy the database to {}", path.display());
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path).doing(&action)?;
        let fill = || {
            let mut copy = Connection::open(path)?;
            copy.execute_batch("PRAGMA journal_mode = off; PRAGMA synchronous = off")?;
            schema::migrate(&mut copy, 0)?;
            attach(&self.connection, path)?;
            let copied = lasting_tables(&self.connection).and_then(|tables| {
                let sql = |table| format!("REPLACE INTO copy.{table} SELECT * FROM main.{table}");
                tables.iter().try_for_each(|table| self.connection.execute_batch(&sql(table)))?;
                self.connection
                    .execute("INSERT INTO copy.secrets (id, environment) SELECT id, ? FROM main.secrets", [LEFT_OUT])
            });
            copied.and(detach(&self.connection))?;
            save_setting(&copy, LABEL, &encode(&Label { is_shared: self.home.is_shared() })?).map(|()| copy)
        };
        fill().doing(action)
    }

    /// A queued job cannot run without its caller's environment, so that is kept unless a secret is in it.
    fn add_private_part(&self, copy: &Connection, is_secret: impl Fn(&[u8]) -> bool) -> Result<()> {
        let secrets = self.secrets_finder()?;
        let add = || {
            let copy = copy.unchecked_transaction()?;
            let mut environments = self.connection.prepare("SELECT id, checksum, block FROM whole_environments")?;
            for row in environments.query_map([], |row| <(i64, i64, Vec<u8>)>::try_from(row))? {
                let row = row?;
                if !secrets.is_match(&row.2) {
                    copy.execute("INSERT INTO whole_environments (id, checksum, block) VALUES (?, ?, ?)", row)?;
                }
            }
            let mut jobs = self.connection.prepare("SELECT id, environment FROM secrets WHERE secrets IS NULL")?;
            for row in jobs.query_map([], |row| <(i64, Option<i64>)>::try_from(row))? {
                let sql = "UPDATE secrets SET environment = ?2
                           WHERE id = ?1 AND EXISTS (SELECT 1 FROM whole_environments WHERE id = ?2)";
                copy.prepare_cached(sql)?.execute(row?)?;
            }
            let mut records = self.connection.prepare("SELECT name, record FROM services")?;
            for row in records.query_map([], |row| <(String, Vec<u8>)>::try_from(row))? {
                let (name, record) = row?;
                if !is_secret(&record) && !secrets.is_match(&record) {
                    save_record(&copy, &RecordKey::Named(name), Some(&record))?;
                }
            }
            copy.commit()
        };
        add().doing("write the backup")
    }

    fn secrets_finder(&self) -> Result<AhoCorasick> {
        let all: Vec<Vec<Environment>> =
            self.select("SELECT DISTINCT secrets FROM secrets WHERE secrets IS NOT NULL", [])?;
        let sought = all.iter().flatten().flat_map(Environment::iter).map(|(name, value)| match value.as_bytes() {
            long if long.len() >= SHORTEST_SOUGHT_ALONE => long.to_vec(),
            short => [name.as_bytes(), b"=", short].concat(),
        });
        AhoCorasick::new(sought).doing("look for secrets")
    }
}

/// Its tables are then `copy.NAME`. It is a scratch file, which a crash may spoil.
pub(super) fn attach(connection: &Connection, path: &Path) -> rusqlite::Result<()> {
    connection.execute("ATTACH CAST(? AS TEXT) AS copy", [path.as_os_str().as_bytes()])?;
    connection.execute_batch("PRAGMA copy.journal_mode = memory; PRAGMA copy.synchronous = off")
}

pub(super) fn detach(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch("DETACH copy")
}

pub(super) fn lasting_tables(connection: &Connection) -> rusqlite::Result<Vec<String>> {
    let sql = "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND sql NOT LIKE '%padding%'";
    connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect()
}
