//! What a job needs only until it and its hooks are over: its secrets, and its caller's whole environment.

use std::collections::HashSet;
use std::ffi::OsString;
use std::sync::LazyLock;

use rusqlite::{Connection, OptionalExtension, params};

use super::{Database, decode, encode};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result, require};
use crate::model::ids::JobId;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::model::{lasting_env, secrets};

static TOP_FOLDERS: LazyLock<HashSet<OsString>> =
    LazyLock::new(|| std::fs::read_dir("/").into_iter().flatten().flatten().map(|entry| entry.file_name()).collect());

/// In place of its environment's id, for a job that came from a backup without its secrets.
pub(super) const LEFT_OUT: i64 = -1;

/// What no job needs any more, and is still on the disk.
#[derive(Debug, Default)]
pub(super) struct Remains {
    /// Whole environments that may have no job left.
    environments: HashSet<i64>,
    /// Earlier copies of what was deleted are in the write-ahead log.
    is_in_log: bool,
    has_warned: bool,
}

/// What one job has let go of.
pub(super) struct Released {
    environment: Option<i64>,
    pub had_secrets: bool,
}

/// Stores that part of a new job. Returns the rest of its spec, and the id of the rest of its environment.
pub(super) fn set_aside(
    connection: &Connection,
    id: JobId,
    spec: &JobSpec,
    snapshot: Option<&OsText>,
) -> rusqlite::Result<(JobSpec, i64)> {
    let mut rest = spec.clone();
    let all: Vec<&Environment> = spec.tasks.iter().map(|task| &task.secrets).chain([&spec.pool_secrets]).collect();
    let values = all.iter().any(|secrets| !secrets.is_empty()).then(|| encode(&all)).transpose()?;
    if values.is_some() {
        secrets::take_out(&mut rest, snapshot);
        rest = rest.each_task(|task| task.secrets = task.secrets.blanked());
    }
    let whole = rest.base_env.take().unwrap_or_default();
    let kept = lasting_env::kept(&whole, &all.iter().flat_map(|secrets| secrets.iter()).collect(), &TOP_FOLDERS);
    let whole = (whole != kept).then(|| intern(connection, "whole_environments", &whole)).transpose()?;
    if whole.is_some() || values.is_some() {
        let sql = "INSERT INTO secrets VALUES (?1, ?2, zeroblob(4096 * (?3 IS NOT NULL)), ?3)";
        connection.prepare_cached(sql)?.execute(params![id.0, whole, values])?;
    }
    Ok((rest, intern(connection, "environments", &kept)?))
}

pub(super) fn intern(connection: &Connection, table: &str, environment: &Environment) -> rusqlite::Result<i64> {
    let values = params![crc32fast::hash(environment.block()), environment.block()];
    let mut find = connection.prepare_cached(&format!("SELECT id FROM {table} WHERE checksum = ? AND block = ?"))?;
    match find.query_row(values, |row| row.get(0)).optional()? {
        Some(id) => Ok(id),
        None => {
            connection.prepare_cached(&format!("INSERT INTO {table} (checksum, block) VALUES (?, ?)"))?.insert(values)
        }
    }
}

/// Undoes [`set_aside`], as far as that part is still there. Says whether each secret has its value.
pub(super) fn restore(connection: &Connection, id: JobId, spec: &mut JobSpec) -> rusqlite::Result<bool> {
    let sql = "SELECT block, secrets, secrets IS NOT NULL FROM secrets
               LEFT JOIN whole_environments ON whole_environments.id = environment WHERE secrets.id = ?";
    let read = |row: &rusqlite::Row<'_>| {
        let values: Option<Vec<Environment>> = if row.get(2)? { Some(decode(row, 1)?) } else { None };
        Ok((row.get::<_, Option<Vec<u8>>>(0)?, values))
    };
    let (whole, values) = connection.prepare_cached(sql)?.query_row([id.0], read).optional()?.unwrap_or_default();
    if let Some(whole) = whole {
        spec.base_env = Some(Environment::from_block(&whole));
    }
    let Some(values) = values else { return Ok(spec.tasks.iter().all(|task| task.secrets.is_empty())) };
    let places = spec.tasks.iter_mut().map(|task| &mut task.secrets).chain([&mut spec.pool_secrets]);
    for (place, secrets) in places.zip(values) {
        *place = secrets;
    }
    secrets::put_back(spec);
    Ok(true)
}

/// Deletes the job's part, unless the job is unfinished or its `on_end` has yet to run.
pub(super) fn release(connection: &Connection, id: JobId) -> rusqlite::Result<Option<Released>> {
    let sql = "DELETE FROM secrets WHERE id = ?1
               AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = ?1 AND standing = 0)
               AND NOT EXISTS (SELECT 1 FROM settings WHERE name = 'on_end:' || ?1)
               RETURNING environment, secrets IS NOT NULL";
    let read = |row: &rusqlite::Row<'_>| Ok(Released { environment: row.get(0)?, had_secrets: row.get(1)? });
    connection.prepare_cached(sql)?.query_row([id.0], read).optional()
}

/// For the migration: fills `environments` with what may stay of those that the first format kept whole.
pub(super) fn reduce_old_environments(connection: &Connection) -> rusqlite::Result<()> {
    let mut insert = connection.prepare("INSERT INTO environments VALUES (?, ?, ?)")?;
    let mut old = connection.prepare("SELECT id, block FROM old_environments")?;
    for row in old.query_map([], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, Vec<u8>>(1)?)))? {
        let (id, whole) = row?;
        let kept = lasting_env::kept(&Environment::from_block(&whole), &Environment::default(), &TOP_FOLDERS);
        insert.execute(params![id, crc32fast::hash(kept.block()), kept.block()])?;
    }
    Ok(())
}

impl Database {
    /// The spec of a job that is to start, which must not do so with blanks for its secrets.
    pub fn spec_to_start(&self, id: JobId) -> Result<JobSpec> {
        let query = self.connection.prepare_cached("SELECT 1 FROM secrets WHERE id = ? AND environment = ?");
        let is_left_out = query.and_then(|mut query| query.exists(params![id.0, LEFT_OUT]));
        require(!is_left_out.doing(self.action("read"))?, || {
            format!("job {id} came from a backup, which has no secrets; rerun it, with --secret for each")
        })?;
        self.spec(id)
    }

    /// Secrets go at once. Environments wait for [`erase_remains`](Self::erase_remains), since every job has one.
    pub(super) fn note_released(&mut self, released: &[Released], has_erased_record: bool) {
        self.remains.environments.extend(released.iter().filter_map(|job| job.environment));
        self.remains.is_in_log |= has_erased_record || released.iter().any(|job| job.had_secrets);
        if self.remains.is_in_log {
            self.erase_remains();
        }
    }

    /// The last agent may have been killed before it erased its own.
    pub(super) fn erase_earlier_remains(&mut self) -> rusqlite::Result<()> {
        let mut all = self.connection.prepare("SELECT id FROM whole_environments")?;
        self.remains.environments = all.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
        drop(all);
        self.remains.is_in_log = true;
        self.erase_remains();
        Ok(())
    }

    pub fn has_remains(&self) -> bool {
        self.remains.is_in_log || !self.remains.environments.is_empty()
    }

    /// An outside reader can put it off. There are still remains then.
    pub fn erase_remains(&mut self) {
        match self.try_to_erase() {
            Ok(()) => self.remains = Remains::default(),
            Err(_) if std::mem::replace(&mut self.remains.has_warned, true) => {}
            Err(error) => tracing::warn!(%error, "erased secrets stay in the write-ahead log for now"),
        }
    }

    fn try_to_erase(&mut self) -> rusqlite::Result<()> {
        let mut unused = Vec::new();
        for &id in &self.remains.environments {
            if !self.connection.prepare_cached("SELECT 1 FROM secrets WHERE environment = ?")?.exists([id])? {
                unused.push(id);
            }
        }
        if !unused.is_empty() {
            self.transact_in_parts(&unused, |connection, unused| {
                let mut delete = connection.prepare_cached("DELETE FROM whole_environments WHERE id = ?")?;
                unused.iter().try_for_each(|id| delete.execute([id]).map(drop))
            })?;
            self.remains.is_in_log = true;
        }
        self.remains.environments.clear();
        if self.remains.is_in_log { self.wipe_log() } else { Ok(()) }
    }
}
