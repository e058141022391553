//! Group commits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};

use super::tally::Tally;
use super::{Database, Setting, crash, encode, unencodable};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::JobId;
use crate::model::job::JobState;
use crate::model::plan::Row;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::text::OsText;

/// Everything that one sync makes durable.
#[derive(Debug, Default)]
pub struct Batch {
    /// New jobs, each with the root of its snapshot. Their rows are among `rows`.
    pub specs: Vec<(JobId, Arc<JobSpec>, Option<OsText>)>,
    pub rows: Vec<Arc<Row>>,
    /// Each is encoded. `None` erases it.
    pub records: BTreeMap<RecordKey, Option<Vec<u8>>>,
}

/// Names a value that the store keeps for a controller, without knowing what it is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordKey {
    Setting(Setting),
    /// One of any number of records, by name. It may hold secrets.
    Named(String),
    /// That this job's `on_end` has yet to run.
    EndToTell(JobId),
}

/// New jobs that were not stored, each with the job that already had its idempotency key.
pub type Duplicates = HashMap<JobId, JobId>;

impl Database {
    pub fn commit(&mut self, batch: &Batch) -> Result<Duplicates> {
        if !batch.specs.is_empty() && !self.reserve.take() {
            return Err("the disk is full; free some space, for instance with `headlet prune`")
                .doing(self.action("write"));
        }
        let last_id = batch.rows.iter().map(|row| row.job.id).fold(self.tally.last_id, JobId::max);
        let tally = Tally { commits: self.tally.commits + 1, last_id };
        crash::point("before-commit");
        let committed = self.transact(|connection| {
            save_setting(connection, Setting::COMMITS, &encode(&tally.commits)?)?;
            let mut duplicates = Duplicates::new();
            for (id, spec, snapshot) in &batch.specs {
                duplicates
                    .extend(insert_spec(connection, *id, spec, snapshot.as_ref())?.map(|original| (*id, original)));
            }
            let mut erased = false;
            for row in batch.rows.iter().filter(|row| !duplicates.contains_key(&row.job.id)) {
                erased |= save_row(connection, row)?;
            }
            for (key, value) in &batch.records {
                save_record(connection, key, value.as_deref())?;
                erased |= value.is_none() && !matches!(key, RecordKey::EndToTell(_));
            }
            Ok((duplicates, erased))
        });
        let (duplicates, erased) = committed.map_err(|error| explain_full_disk(&error)).doing(self.action("write"))?;
        crash::point("after-commit");
        if self.files.are_gone() {
            self.when_gone.cancel();
            return Err(Error::Unavailable { problem: "the database was deleted, so this agent is stopping".into() });
        }
        self.tally = tally;
        self.tally_file.write(tally);
        if erased || self.log_holds_secrets {
            self.forget_erased_pages();
        }
        Ok(duplicates)
    }

    /// Earlier copies of what was erased are still in the write-ahead log.
    fn forget_erased_pages(&mut self) {
        let was_known = std::mem::replace(&mut self.log_holds_secrets, true);
        match self.checkpoint("truncate") {
            Ok(()) => self.log_holds_secrets = false,
            Err(_) if was_known => {}
            Err(error) => tracing::warn!(%error, "erased secrets stay in the write-ahead log until a later commit"),
        }
    }
}

fn save_record(connection: &Connection, key: &RecordKey, value: Option<&[u8]>) -> rusqlite::Result<()> {
    match (key, value) {
        (RecordKey::Setting(setting), value) => save_setting(connection, *setting, value.unwrap_or_default()),
        (RecordKey::EndToTell(id), Some(value)) => {
            connection.execute("REPLACE INTO settings VALUES ('on_end:' || ?, ?)", params![id.0, value]).map(drop)
        }
        (RecordKey::EndToTell(id), None) => {
            connection.execute("DELETE FROM settings WHERE name = 'on_end:' || ?", [id.0]).map(drop)
        }
        (RecordKey::Named(name), Some(value)) => {
            connection.execute("REPLACE INTO services VALUES (?, ?)", params![name, value]).map(drop)
        }
        (RecordKey::Named(name), None) => connection.execute("DELETE FROM services WHERE name = ?", [name]).map(drop),
    }
}

fn explain_full_disk(error: &rusqlite::Error) -> String {
    match error.sqlite_error_code() {
        Some(rusqlite::ErrorCode::DiskFull) => {
            "the disk is full; free some space, for instance with `headlet prune`".into()
        }
        _ => error.to_string(),
    }
}

pub(super) fn save_setting(connection: &Connection, setting: Setting, value: &[u8]) -> rusqlite::Result<()> {
    connection.prepare_cached("REPLACE INTO settings VALUES (?, ?)")?.execute(params![setting.0, value]).map(drop)
}

/// Returns the job that has the spec's key already, if one has.
fn insert_spec(
    connection: &Connection,
    id: JobId,
    spec: &JobSpec,
    snapshot: Option<&OsText>,
) -> rusqlite::Result<Option<JobId>> {
    let key = spec.stored_key();
    if let Some(original) = key.as_deref().map_or(Ok(None), |key| job_with_key(connection, key))? {
        return Ok(Some(original));
    }
    let mut kept = spec.clone();
    let environment = intern(connection, &kept.base_env.take().unwrap_or_default())?;
    let secrets: Vec<&Environment> = spec.tasks.iter().map(|task| &task.secrets).collect();
    if secrets.iter().any(|secrets| !secrets.is_empty()) {
        for task in &mut kept.tasks {
            task.secrets = task.secrets.blanked();
        }
        connection.prepare_cached("INSERT INTO secrets VALUES (?, ?)")?.execute(params![id.0, encode(&secrets)?])?;
    }
    let values = params![id.0, environment, snapshot.map(OsText::as_bytes), key, encode(&kept)?];
    connection.prepare_cached("INSERT INTO specs VALUES (?, ?, ?, ?, ?)")?.execute(values).map(|_| None)
}

pub(super) fn job_with_key(connection: &Connection, key: &str) -> rusqlite::Result<Option<JobId>> {
    connection
        .prepare_cached("SELECT id FROM specs WHERE key = ?")?
        .query_row([key], |row| row.get(0).map(JobId))
        .optional()
}

fn intern(connection: &Connection, environment: &Environment) -> rusqlite::Result<i64> {
    let values = params![crc32fast::hash(environment.block()), environment.block()];
    let mut find = connection.prepare_cached("SELECT id FROM environments WHERE checksum = ? AND block = ?")?;
    match find.query_row(values, |row| row.get(0)).optional()? {
        Some(id) => Ok(id),
        None => connection.prepare_cached("INSERT INTO environments VALUES (NULL, ?, ?)")?.insert(values),
    }
}

/// Says whether secrets were erased.
fn save_row(connection: &Connection, row: &Row) -> rusqlite::Result<bool> {
    let job = &row.job;
    let blob = encode(row)?;
    if let Some(member) = job.member {
        return connection
            .prepare_cached("INSERT INTO members VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET row = ?3")?
            .execute(params![job.id.0, member, blob])
            .map(|_| false);
    }
    let standing = match job.state {
        state if !state.is_final() => 0,
        JobState::Succeeded => 1,
        JobState::Cancelled if job.is_kept_running() => 1,
        _ => 2,
    };
    let summary = rmp_serde::to_vec(&Summary::from(job)).map_err(unencodable)?;
    let values = params![job.id.0, standing, job.ended_at.map(|at| at.as_micros()), summary, blob, job.name];
    let sql = "INSERT INTO jobs VALUES (?1, ?2, ?3, ?6, ?4, ?5)
               ON CONFLICT DO UPDATE SET standing = ?2, ended_at = ?3, summary = ?4, row = ?5";
    connection.prepare_cached(sql)?.execute(values)?;
    if !job.state.is_final() || !connection.prepare_cached("SELECT 1 FROM secrets WHERE id = ?")?.exists([job.id.0])? {
        return Ok(false);
    }
    connection.execute("DELETE FROM secrets WHERE id = ?", [job.id.0]).map(|_| true)
}
