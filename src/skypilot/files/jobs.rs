//! `jobs.db`, kept as Python expects it: no column is added, and states change under the job's lock.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use rusqlite::{Connection, Params, params};

use super::{LOCK, SharedDb, open_shared};
use crate::model::error::{Doing, Error, Result};
use crate::skypilot::model::job::{PARKED, Queued, SkyJob, Status, log_dir};
use crate::skypilot::node::{Node, now};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS jobs (
        job_id INTEGER PRIMARY KEY AUTOINCREMENT, job_name TEXT, username TEXT, submitted_at FLOAT, status TEXT,
        run_timestamp TEXT, start_at FLOAT DEFAULT -1, end_at FLOAT DEFAULT NULL, resources TEXT DEFAULT NULL,
        pid INTEGER DEFAULT -1, log_dir TEXT DEFAULT NULL, metadata TEXT DEFAULT '{}');
    CREATE TABLE IF NOT EXISTS pending_jobs (job_id INTEGER, run_cmd TEXT, submit INTEGER, created_time INTEGER)";
const UNFINISHED: &str = "status IN ('INIT', 'PENDING', 'SETTING_UP', 'RUNNING')";

pub struct JobsDb {
    db: SharedDb,
    locks: PathBuf,
}

pub struct NewJob {
    pub name: String,
    pub user: String,
    pub run_timestamp: String,
    pub resources: String,
    pub metadata: String,
}

/// The right to change one job, with its row as it was once the lock was held.
pub struct JobLock<'a> {
    db: &'a SharedDb,
    _held: File,
    pub job: SkyJob,
}

impl JobsDb {
    pub fn open(node: &Node) -> Result<Self> {
        Ok(Self { db: SharedDb::open(node.state.join("jobs.db"))?, locks: node.fixed("locks") })
    }

    pub fn create(node: &Node) -> Result<Self> {
        let jobs = Self::open(node)?;
        jobs.db.write(|db| {
            db.execute_batch(TABLES)?;
            let lacks_column = node.runtime.has_exit_codes() && !has_exit_codes(db);
            db.execute_batch(if lacks_column { "ALTER TABLE jobs ADD COLUMN exit_codes TEXT DEFAULT NULL" } else { "" })
        })?;
        Ok(jobs)
    }

    /// A number that differs after any commit, counting those that are under way.
    pub fn version(&self) -> Result<i64> {
        self.db.await_writers()?;
        self.db.read(|db| db.pragma_query_value(None, "data_version", |row| row.get(0)))
    }

    pub fn job(&self, id: i64) -> Result<Option<SkyJob>> {
        Ok(self.db.read(|db| select(db, "job_id = ?", [id]))?.pop())
    }

    /// That job, or else the one with the highest id.
    pub fn job_or_latest(&self, id: Option<i64>) -> Result<Option<SkyJob>> {
        Ok(self.db.read(|db| select(db, "job_id = coalesce(?, (SELECT max(job_id) FROM jobs))", [id]))?.pop())
    }

    pub fn unfinished(&self) -> Result<Vec<SkyJob>> {
        self.db.read(|db| select(db, UNFINISHED, []))
    }

    /// The active jobs or all, of one user or of everyone.
    pub fn of_user(&self, user: Option<&str>, all: bool) -> Result<Vec<SkyJob>> {
        let condition = format!("(?1 IS NULL OR username = ?1) AND (?2 OR ({UNFINISHED} AND status != 'INIT'))");
        self.db.read(|db| select(db, &condition, params![user, all]))
    }

    /// Returns its id and its log folder.
    pub fn add(&self, new: &NewJob) -> Result<(i64, String)> {
        self.db.write(|db| {
            db.execute(
                "INSERT INTO jobs (job_name, username, submitted_at, status, run_timestamp, start_at, resources, pid, metadata)
                 VALUES (?, ?, ?, 'INIT', ?, NULL, ?, 0, ?)",
                params![new.name, new.user, now(), new.run_timestamp, new.resources, new.metadata],
            )?;
            let id = db.last_insert_rowid();
            let folder = log_dir(id, &new.name);
            db.execute("UPDATE jobs SET log_dir = ? WHERE job_id = ?", params![folder, id]).map(|_| (id, folder))
        })
    }

    pub fn fail_unfinished(&self) -> Result<()> {
        let fail = format!("UPDATE jobs SET status = 'FAILED_DRIVER' WHERE {UNFINISHED}");
        self.db.write(|db| db.execute(&fail, []).map(drop))
    }

    /// Removes from the queue the jobs that have left it. Python queues a job while it is INIT.
    pub fn tidy_queue(&self) -> Result<()> {
        let tidy = "DELETE FROM pending_jobs WHERE NOT EXISTS
                    (SELECT 1 FROM jobs WHERE jobs.job_id = pending_jobs.job_id AND status IN ('INIT', 'PENDING'))";
        self.db.write(|db| db.execute(tidy, []).map(drop))
    }

    /// Lets Python launch the jobs that were being kept for headlet.
    pub fn unpark(&self) -> Result<()> {
        self.db.write(|db| db.execute("UPDATE pending_jobs SET submit = 0 WHERE submit = ?", [PARKED]).map(drop))
    }

    /// `None` if there is no such job.
    pub fn lock(&self, id: i64) -> Result<Option<JobLock<'_>>> {
        if self.job(id)?.is_none() {
            return Ok(None);
        }
        let file = self.lock_file(id)?;
        LOCK.lock(&file).doing(format_args!("lock job {id}"))?;
        self.locked(id, file)
    }

    pub fn existing_lock(&self, id: i64) -> Result<JobLock<'_>> {
        self.lock(id)?.ok_or_else(|| Error::invalid(format_args!("SkyPilot's jobs.db has no job {id}")))
    }

    /// `None` as well if someone else holds it.
    pub fn try_lock(&self, id: i64) -> Result<Option<JobLock<'_>>> {
        let file = self.lock_file(id)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            taken => taken.doing(format_args!("lock job {id}")).and_then(|()| self.locked(id, file)),
        }
    }

    fn lock_file(&self, id: i64) -> Result<File> {
        open_shared(&self.locks.join(format!(".job_{id}.lock")))
    }

    fn locked(&self, id: i64, _held: File) -> Result<Option<JobLock<'_>>> {
        Ok(self.job(id)?.map(|job| JobLock { db: &self.db, _held, job }))
    }
}

impl JobLock<'_> {
    /// Queues the job parked, so that only its keeper launches it.
    pub fn queue(&self, command: &str) -> Result<()> {
        let id = self.job.id;
        self.db.write(|db| {
            db.execute("DELETE FROM pending_jobs WHERE job_id = ?", [id])?;
            db.execute("INSERT INTO pending_jobs VALUES (?, ?, ?, ?)", params![id, command, PARKED, now() as i64])?;
            db.execute("UPDATE jobs SET status = 'PENDING', end_at = NULL WHERE job_id = ?", [id]).map(drop)
        })
    }

    /// Comes before the launch, so that no crash can lead to a second one.
    pub fn mark_launched(&self) -> Result<()> {
        let values = params![now() as i64, self.job.id];
        self.db.write(|db| db.execute("UPDATE pending_jobs SET submit = ? WHERE job_id = ?", values).map(drop))
    }

    pub fn set_pid(&self, pid: u32) -> Result<()> {
        self.db.write(|db| db.execute("UPDATE jobs SET pid = ? WHERE job_id = ?", params![pid, self.job.id]).map(drop))
    }

    /// Undoes Python's launch, of which nothing has come.
    pub fn park(&self) -> Result<()> {
        self.db.write(|db| {
            db.execute("UPDATE pending_jobs SET submit = ? WHERE job_id = ?", [PARKED, self.job.id])?;
            db.execute("UPDATE jobs SET pid = 0 WHERE job_id = ?", [self.job.id]).map(drop)
        })
    }

    /// A native job has left the queue, and this process runs it.
    pub fn begin(&self, pid: u32, status: Status) -> Result<()> {
        let values = params![pid, status.as_str(), (status == Status::Running).then(now), self.job.id];
        self.db.write(|db| {
            db.execute("DELETE FROM pending_jobs WHERE job_id = ?", [self.job.id])?;
            db.execute("UPDATE jobs SET pid = ?, status = ?, start_at = coalesce(?, start_at) WHERE job_id = ?", values)
                .map(drop)
        })
    }

    pub fn end(&mut self, status: Status) -> Result<()> {
        self.end_with(status, None)
    }

    /// The code is stored only where the runtime has a column for it.
    pub fn end_with(&mut self, status: Status, code: Option<i32>) -> Result<()> {
        if std::mem::replace(&mut self.job.status, status) == status {
            return Ok(());
        }
        let id = self.job.id;
        self.db.write(|db| {
            if let Some(code) = code.filter(|_| has_exit_codes(db)) {
                db.execute("UPDATE jobs SET exit_codes = ? WHERE job_id = ?", params![code.to_string(), id])?;
            }
            db.execute("UPDATE jobs SET status = ?, end_at = ? WHERE job_id = ?", params![status.as_str(), now(), id])
                .map(drop)
        })
    }
}

fn has_exit_codes(db: &Connection) -> bool {
    db.prepare("SELECT exit_codes FROM jobs").is_ok()
}

/// In order of id. A row whose status is unknown here is left out.
fn select(db: &Connection, condition: &str, values: impl Params) -> rusqlite::Result<Vec<SkyJob>> {
    let sql = format!(
        "SELECT run_cmd, submit, created_time, jobs.* FROM jobs LEFT JOIN pending_jobs USING (job_id)
         WHERE {condition} GROUP BY job_id ORDER BY job_id"
    );
    db.prepare_cached(&sql)?.query_map(values, decode)?.filter_map(Result::transpose).collect()
}

fn decode(row: &rusqlite::Row<'_>) -> rusqlite::Result<Option<SkyJob>> {
    // Older runtimes lack some columns, and leave others NULL.
    let text = |column: &str| row.get::<_, String>(column).unwrap_or_default();
    let Ok(status) = text("status").parse() else { return Ok(None) };
    let (submit, created) = (row.get::<_, f64>("submit").ok(), row.get::<_, f64>("created_time").unwrap_or(0.0));
    let log_dir = Some(text("log_dir")).filter(|folder| !folder.is_empty());
    Ok(Some(SkyJob {
        id: row.get("job_id")?,
        name: text("job_name"),
        user: text("username"),
        submitted_at: row.get("submitted_at").unwrap_or(0.0),
        status,
        run_timestamp: text("run_timestamp"),
        start_at: row.get("start_at").ok(),
        end_at: row.get("end_at").ok(),
        resources: text("resources"),
        pid: row.get("pid").unwrap_or(0),
        log_dir: log_dir.unwrap_or_else(|| format!("~/sky_logs/{}", text("run_timestamp"))),
        metadata: Some(text("metadata")).filter(|json| !json.is_empty()).unwrap_or_else(|| "{}".into()),
        exit_codes: text("exit_codes").split(',').filter_map(|code| code.trim().parse().ok()).collect(),
        queued: submit.map(|submit| Queued {
            command: text("run_cmd"),
            submit: submit as i64,
            created: created as u64,
        }),
    }))
}
