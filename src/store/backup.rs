//! A copy of the database as of one commit. It outlasts the jobs, so no secret is ever written to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use aho_corasick::AhoCorasick;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::erasable::LEFT_OUT;
use super::write::{save_record, save_setting};
use super::{Database, RecordKey, Setting, decode, encode, schema};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};
use crate::model::summary::Summary;
use crate::model::user::Owner;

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
    /// Returns a file that has no name. `owner_if_kept` says whose a named record is, or `None` to leave it out.
    pub fn back_up(&self, owner_if_kept: impl Fn(&[u8]) -> Option<Owner>) -> Result<File> {
        let path = self.home.path().join(UNFINISHED_COPY);
        let copy = self.copy_lasting_part(&path).and_then(|copy| self.add_private_part(&copy, owner_if_kept));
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

    /// A queued job cannot run without its caller's environment, so that is kept unless a secret of theirs is in it.
    fn add_private_part(&self, copy: &Connection, owner_if_kept: impl Fn(&[u8]) -> Option<Owner>) -> Result<()> {
        let finders = self.secrets_finders()?;
        let has_secret = |owner: Owner, bytes: &[u8]| finders.get(&owner).is_some_and(|finder| finder.is_match(bytes));
        let add = || {
            let copy = copy.unchecked_transaction()?;
            let mut jobs_by_environment = BTreeMap::<(i64, Owner), Vec<i64>>::new();
            let mut jobs = self.connection.prepare(
                "SELECT summary, environment, id FROM secrets JOIN jobs USING (id)
                 WHERE secrets IS NULL AND environment IN (SELECT id FROM whole_environments)",
            )?;
            let mut rows = jobs.query([])?;
            while let Some(row) = rows.next()? {
                jobs_by_environment.entry((row.get(1)?, self.owner_in(row)?)).or_default().push(row.get(2)?);
            }
            let mut find =
                self.connection.prepare("SELECT id, checksum, block FROM whole_environments WHERE id = ?")?;
            for ((environment, owner), jobs) in jobs_by_environment {
                let row = find.query_row([environment], |row| <(i64, i64, Vec<u8>)>::try_from(row))?;
                if has_secret(owner, &row.2) {
                    continue;
                }
                copy.execute("INSERT OR IGNORE INTO whole_environments (id, checksum, block) VALUES (?, ?, ?)", row)?;
                for id in jobs {
                    copy.prepare_cached("UPDATE secrets SET environment = ? WHERE id = ?")?
                        .execute([environment, id])?;
                }
            }
            let mut records = self.connection.prepare("SELECT name, record FROM services")?;
            for row in records.query_map([], |row| <(String, Vec<u8>)>::try_from(row))? {
                let (name, record) = row?;
                if owner_if_kept(&record).is_some_and(|owner| !has_secret(owner, &record)) {
                    save_record(&copy, &RecordKey::Named(name), Some(&record))?;
                }
            }
            copy.commit()
        };
        add().doing("write the backup")
    }

    /// One for each user. A plain word that one of them calls a secret must not cost the others their jobs.
    fn secrets_finders(&self) -> Result<BTreeMap<Owner, AhoCorasick>> {
        let read = || -> rusqlite::Result<_> {
            let mut sought = BTreeMap::<Owner, BTreeSet<Vec<u8>>>::new();
            let sql = "SELECT summary, secrets FROM secrets JOIN jobs USING (id) WHERE secrets IS NOT NULL";
            let mut query = self.connection.prepare(sql)?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                let all: Vec<Environment> = decode(row, 1)?;
                let values = all.iter().flat_map(Environment::iter).map(|(name, value)| match value.as_bytes() {
                    long if long.len() >= SHORTEST_SOUGHT_ALONE => long.to_vec(),
                    short => [name.as_bytes(), b"=", short].concat(),
                });
                sought.entry(self.owner_in(row)?).or_default().extend(values);
            }
            Ok(sought)
        };
        let finder = |(owner, sought)| Ok((owner, AhoCorasick::new(sought).doing("look for secrets")?));
        read().doing(self.action("read"))?.into_iter().map(finder).collect()
    }

    /// For a row that begins with a job's summary.
    fn owner_in(&self, row: &rusqlite::Row<'_>) -> rusqlite::Result<Owner> {
        if self.home.is_shared() { decode::<Summary>(row, 0).map(|job| job.owner()) } else { Ok(None) }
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
