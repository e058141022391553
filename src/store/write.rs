//! Group commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};

use super::room::floor::Need;
use super::room::{DISK_IS_FULL, may_lack_room};
use super::tally::Tally;
use super::usage::{self, Payers};
use super::{Database, Setting, crash, encode, erasable, sweeps, unencodable};
use crate::model::error::{Doing, Error, Result};
use crate::model::fingerprint::check_repeat;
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

/// New jobs that were not stored, each with the job that already had its idempotency key, unless that is another job.
pub type Duplicates = BTreeMap<JobId, Result<JobId>>;

impl Database {
    pub fn commit(&mut self, batch: &Batch) -> Result<Duplicates> {
        let has_new_jobs = !batch.specs.is_empty();
        let has_room = has_new_jobs && self.has_room_to(Need::Submit);
        if has_new_jobs && !has_room && !self.are_all_repeats(batch) {
            return Err(DISK_IS_FULL).doing("store the job");
        }
        let last_id = batch.rows.iter().map(|row| row.job.id).fold(self.tally.last_id, JobId::max);
        let tally = Tally { commits: self.tally.commits + 1, last_id };
        let birthmark = self.new_birthmark;
        crash::point("before-commit");
        let save = |connection: &Connection, rows: &[Arc<Row>]| {
            save_setting(connection, Setting::COMMITS, &encode(&tally.commits)?)?;
            if let Some(birthmark) = &birthmark {
                save_setting(connection, Setting::BIRTHMARK, &encode(birthmark)?)?;
            }
            let mut duplicates = Duplicates::new();
            for (id, spec, snapshot) in &batch.specs {
                duplicates
                    .extend(insert_spec(connection, *id, spec, snapshot.as_ref())?.map(|original| (*id, original)));
            }
            // First, since a job keeps its secrets for as long as a record says that its `on_end` has yet to run.
            let mut over = Vec::new();
            let mut erased = false;
            for (key, value) in &batch.records {
                save_record(connection, key, value.as_deref())?;
                match (key, value) {
                    (RecordKey::EndToTell(id), None) => over.push(*id),
                    (_, value) => erased |= value.is_none(),
                }
            }
            let mut payers = Payers::default();
            for row in rows.iter().filter(|row| !duplicates.contains_key(&row.job.id)) {
                save_row(connection, row, &mut payers)?;
                over.extend((row.job.member.is_none() && row.job.state.is_final()).then_some(row.job.id));
            }
            let released = over.into_iter().filter_map(|id| erasable::release(connection, id).transpose());
            Ok((duplicates, released.collect::<rusqlite::Result<Vec<_>>>()?, erased))
        };
        let mut committed = self.transact_leaving_spare(has_room, |connection| save(connection, &batch.rows));
        if !has_new_jobs && committed.as_ref().is_err_and(may_lack_room) {
            committed = self.save_rows_in_parts(batch).and_then(|()| self.transact(|connection| save(connection, &[])));
        }
        let (duplicates, released, erased) = committed.map_err(|error| self.unwritten(&error))?;
        crash::point("after-commit");
        if self.files.are_gone() {
            self.when_gone.cancel();
            return Err(Error::Unavailable { problem: "the database was deleted, so this agent is stopping".into() });
        }
        self.new_birthmark = None;
        self.tally = tally;
        self.tally_file.write(tally);
        self.note_released(&released, erased);
        Ok(duplicates)
    }

    /// A job that is stored already must not be refused, or its user would submit it again.
    fn are_all_repeats(&self, batch: &Batch) -> bool {
        batch.specs.iter().all(|(_, spec, _)| matches!(original_of(&self.connection, spec), Ok(Some(_))))
    }

    pub(super) fn unwritten(&mut self, error: &rusqlite::Error) -> Error {
        let is_full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull)
            || (may_lack_room(error) && !self.has_room_to(Need::Submit));
        Error::System {
            action: self.action("write"),
            cause: if is_full { DISK_IS_FULL.into() } else { error.to_string() },
        }
    }
}

pub(super) fn save_record(connection: &Connection, key: &RecordKey, value: Option<&[u8]>) -> rusqlite::Result<()> {
    match (key, value) {
        (RecordKey::Setting(setting), value) => save_setting(connection, *setting, value.unwrap_or_default()),
        (RecordKey::EndToTell(id), Some(value)) => {
            connection.execute("REPLACE INTO settings VALUES ('on_end:' || ?, ?)", params![id.0, value]).map(drop)
        }
        (RecordKey::EndToTell(id), None) => {
            connection.execute("DELETE FROM settings WHERE name = 'on_end:' || ?", [id.0]).map(drop)
        }
        (RecordKey::Named(name), Some(value)) => {
            connection.execute("REPLACE INTO services (name, record) VALUES (?, ?)", params![name, value]).map(drop)
        }
        (RecordKey::Named(name), None) => connection.execute("DELETE FROM services WHERE name = ?", [name]).map(drop),
    }
}

pub(super) fn save_setting(connection: &Connection, setting: Setting, value: &[u8]) -> rusqlite::Result<()> {
    connection.prepare_cached("REPLACE INTO settings VALUES (?, ?)")?.execute(params![setting.0, value]).map(drop)
}

/// Stores nothing if a job has the spec's key already, and returns the answer to that.
fn insert_spec(
    connection: &Connection,
    id: JobId,
    spec: &JobSpec,
    snapshot: Option<&OsText>,
) -> rusqlite::Result<Option<Result<JobId>>> {
    if let Some(original) = original_of(connection, spec)? {
        return Ok(Some(original));
    }
    let key = spec.stored_key();
    if let Some(earlier) = spec.sequel.as_ref().and_then(|sequel| sequel.continues) {
        super::sequels::save_successor(connection, earlier, id)?;
    }
    sweeps::save(connection, id, spec)?;
    let (mut kept, environment) = erasable::set_aside(connection, id, spec, snapshot)?;
    if let Some(sequel) = &mut kept.sequel {
        // The plan has it. It may list most of a sweep, and the spec is read for each member's start.
        sequel.part.take_if(|part| part.rest.is_some());
    }
    let values = params![id.0, environment, snapshot.map(OsText::as_bytes), key, encode(&kept)?];
    connection.prepare_cached("INSERT INTO specs VALUES (?, ?, ?, ?, ?)")?.execute(values).map(|_| None)
}

pub(super) fn original_of(connection: &Connection, spec: &JobSpec) -> rusqlite::Result<Option<Result<JobId>>> {
    let Some(key) = spec.stored_key() else { return Ok(None) };
    let read = |row: &rusqlite::Row<'_>| Ok((JobId(row.get(0)?), super::decode::<JobSpec>(row, 1)?));
    let found = connection.prepare_cached("SELECT id, spec FROM specs WHERE key = ?")?.query_row([key], read);
    let Some((id, first)) = found.optional()? else { return Ok(None) };
    if first.fingerprint.is_some() {
        return Ok(Some(check_repeat(spec, id, &first)));
    }
    Ok(Some(check_repeat(&sweeps::spelt_out(connection, spec.clone())?, id, &sweeps::spelt_out(connection, first)?)))
}

pub(super) fn job_with_key(connection: &Connection, key: &str) -> rusqlite::Result<Option<JobId>> {
    connection
        .prepare_cached("SELECT id FROM specs WHERE key = ?")?
        .query_row([key], |row| row.get(0).map(JobId))
        .optional()
}

pub(super) fn save_row(connection: &Connection, row: &Row, payers: &mut Payers) -> rusqlite::Result<()> {
    let job = &row.job;
    usage::count(connection, job, payers)?;
    let blob = encode(row)?;
    if let Some(member) = job.member {
        return connection
            .prepare_cached("INSERT INTO members VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET row = ?3")?
            .execute(params![job.id.0, member, blob])
            .map(drop);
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
    connection.prepare_cached(sql)?.execute(values).map(drop)
}
