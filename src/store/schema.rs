//! The database's format, and the steps from each version to the next.

use std::path::Path;

use rusqlite::{Connection, ErrorCode};

use crate::model::error::{Doing, Error, Result};

/// Step `n` takes format `n` to `n + 1`. A released step is never edited.
///
/// `standing` is 0 while unfinished, 1 after success or when a controller retired it, and 2 after any other
/// end. Every `row`, `spec`, `record` and `value` is MessagePack with named fields; a `summary` has them by position, and repeats part of
/// its row. Jobs from one shell share one environment.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE jobs (id INTEGER PRIMARY KEY, standing INTEGER NOT NULL, ended_at INTEGER, name TEXT, summary BLOB NOT NULL, row BLOB NOT NULL);
    CREATE INDEX jobs_not_succeeded ON jobs (standing) WHERE standing != 1;
    CREATE INDEX jobs_by_name ON jobs (name) WHERE name IS NOT NULL;
    CREATE TABLE members (id INTEGER, member INTEGER, row BLOB NOT NULL, PRIMARY KEY (id, member)) WITHOUT ROWID;
    CREATE TABLE specs (id INTEGER PRIMARY KEY, environment INTEGER NOT NULL, snapshot BLOB, key TEXT, spec BLOB NOT NULL);
    CREATE UNIQUE INDEX specs_by_key ON specs (key) WHERE key IS NOT NULL;
    CREATE TABLE environments (id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, block BLOB NOT NULL);
    CREATE INDEX environments_by_checksum ON environments (checksum);
    CREATE TABLE secrets (id INTEGER PRIMARY KEY, secrets BLOB NOT NULL);
    CREATE TABLE services (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
"];

pub const VERSION: u32 = MIGRATIONS.len() as u32;

pub fn version(connection: &Connection, path: &Path) -> Result<u32> {
    let found = connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let advice = match found.as_ref().err().and_then(rusqlite::Error::sqlite_error_code) {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => " (move it aside to start afresh)",
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => " (if its disk is full, free some space)",
        _ => "",
    };
    match found.doing(format_args!("read {}{advice}", path.display()))? {
        found if found > VERSION => {
            Err(Error::NewerState { path: path.display().to_string(), found, supported: VERSION })
        }
        found => Ok(found),
    }
}

pub fn migrate(connection: &mut Connection, from: u32) -> rusqlite::Result<()> {
    for (step, version) in MIGRATIONS.iter().zip(1..).skip(from as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
