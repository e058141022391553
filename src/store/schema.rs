//! The database's format, and the steps from each version to the next.

use std::path::Path;

use rusqlite::{Connection, ErrorCode};

use crate::model::error::{Doing, Error, Result};

/// Step `n` takes format `n` to `n + 1`. A released step is never edited.
///
/// `standing` is 0 while unfinished, 1 after success or when a controller retired it, and 2 after any other
/// end. Every `row`, `spec`, `record` and `value` is MessagePack with named fields; a `summary` has them by position, and repeats part of
/// its row. Jobs from one shell share one environment.
const MIGRATIONS: &[fn(&Connection) -> rusqlite::Result<()>] = &[
    |empty| empty.execute_batch(FIRST),
    keep_values_apart,
    super::sweeps::keep_apart,
    super::usage::begin_totals,
    super::owners::key_by_name,
];

const FIRST: &str = "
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
";

/// `environments` gets only what may outlast a job. The rest is the job's until its row in `secrets` goes.
///
/// When SQLite moves rows between pages it can leave copies that no delete reaches. `padding` pushes a value out to
/// overflow pages, which are never moved, and are zeroed when they are freed.
fn keep_values_apart(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch(
        "DROP INDEX environments_by_checksum;
         ALTER TABLE environments RENAME TO old_environments;
         ALTER TABLE secrets RENAME TO old_secrets;
         ALTER TABLE services RENAME TO old_records;
         CREATE TABLE environments (id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, block BLOB NOT NULL);
         CREATE INDEX environments_by_checksum ON environments (checksum);
         CREATE TABLE whole_environments (id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, padding BLOB DEFAULT (zeroblob(4096)), block BLOB NOT NULL);
         CREATE INDEX whole_environments_by_checksum ON whole_environments (checksum);
         CREATE TABLE secrets (id INTEGER PRIMARY KEY, environment INTEGER, padding BLOB, secrets BLOB);
         CREATE INDEX secrets_by_environment ON secrets (environment);
         CREATE TABLE services (name TEXT PRIMARY KEY, padding BLOB DEFAULT (zeroblob(4096)), record BLOB NOT NULL);
         INSERT INTO services (name, record) SELECT name, record FROM old_records;
         INSERT INTO secrets
             SELECT id, environment, zeroblob(4096 * (secrets IS NOT NULL)), secrets
             FROM jobs JOIN specs USING (id) LEFT JOIN old_secrets USING (id)
             WHERE standing = 0 OR 'on_end:' || id IN (SELECT name FROM settings);
         INSERT INTO whole_environments (id, checksum, block)
             SELECT id, checksum, block FROM old_environments WHERE id IN (SELECT environment FROM secrets);",
    )?;
    super::erasable::reduce_old_environments(connection)?;
    connection.execute_batch("DROP TABLE old_environments; DROP TABLE old_secrets; DROP TABLE old_records")
}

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
        step(&transaction)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
