//! Bringing a backup's jobs back. What the present database knows of a job is newer, and so it wins: a job that runs
//! goes on, one that has run keeps its outcome, and one that came later stays.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use super::backup::{LABEL, Label, attach, detach, lasting_tables};
use super::erasable::{self, LEFT_OUT};
use super::home::{self, Home};
use super::write::save_setting;
use super::{Database, Setting, connect, decode, encode, read, schema};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result, require};
use crate::model::ids::JobId;
use crate::model::job::JobState;
use crate::model::plan::{Dependency, Hold, Row};
use crate::model::text::some_of;

/// Where a backup is while it is restored.
const STAGED: &str = "restore.part";
/// How many ids are passed over when nothing tells how many were given out after the backup.
const UNKNOWN_IDS: u64 = 100_000;
/// The tables that are copied job by job, or not at all.
const BY_JOB: [&str; 6] = ["jobs", "members", "specs", "environments", "swept_jobs", "settings"];

/// A private copy of a backup, which has been checked and has today's format. It goes when this is dropped.
pub struct Backup(PathBuf);

#[derive(Debug, Default)]
pub struct Restored {
    pub jobs: usize,
    pub held: usize,
    /// Unfinished jobs that came back without their secrets.
    pub lack_secrets: Vec<JobId>,
    /// The folder with what was there before.
    pub aside: PathBuf,
}

/// What becomes of each of the backup's jobs.
#[derive(Default)]
struct Choice {
    back: BTreeSet<JobId>,
    /// Those of them whose id a finished job has had since, in a state directory that began afresh.
    displacing: Vec<JobId>,
    /// Those whose id an unfinished one has.
    in_the_way: Vec<JobId>,
    held: Vec<JobId>,
}

impl Backup {
    /// The caller holds `start.lock`. An agent may be running.
    pub fn stage(file: &Path, home: &Home) -> Result<Self> {
        let action = format!("restore {}", file.display());
        let mut source = File::open(file).doing(&action)?;
        let staged = Self(home.path().join(STAGED));
        let copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged.0);
        copy.and_then(|mut copy| std::io::copy(&mut source, &mut copy)).doing(&action)?;
        let mut connection = Connection::open(&staged.0).doing(&action)?;
        let label =
            read::setting::<Label>(&connection, LABEL).ok().flatten().filter(|_| is_whole(&connection) == Ok(true));
        let label = label.ok_or("it is damaged, or is no file that `headlet backup` wrote").doing(&action)?;
        let kind = |is_shared| if is_shared { "shared" } else { "personal" };
        require(label.is_shared == home.is_shared(), || {
            format!(
                "{} is a {} agent's backup, and {} is a {} one's; start that kind of agent first, or set HEADLET_HOME",
                file.display(),
                kind(label.is_shared),
                home.path().display(),
                kind(home.is_shared())
            )
        })?;
        let version = schema::version(&connection, file)?;
        schema::migrate(&mut connection, version).doing(&action)?;
        Ok(staged)
    }

    /// The caller holds the agent's lock. The database changes in one transaction.
    pub fn restore(self, home: &Home) -> Result<Restored> {
        let aside = home.path().join(format!("before-restore-{}", uuid::Uuid::now_v7()));
        home::create_private(&aside).doing(format_args!("make {}", aside.display()))?;
        let restored = set_aside_if_damaged(home, &aside).and_then(|()| Database::open(home)?.merge(&self.0, &aside));
        // Only if it is empty.
        restored.inspect_err(|_| _ = fs::remove_dir(&aside))
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn is_whole(connection: &Connection) -> rusqlite::Result<bool> {
    connection.query_row("PRAGMA quick_check(1)", [], |row| Ok(row.get::<_, String>(0)? == "ok"))
}

fn set_aside_if_damaged(home: &Home, aside: &Path) -> Result<()> {
    let is_damaged = match connect(&home.database(), true).and_then(|connection| is_whole(&connection)) {
        Ok(is_whole) => !is_whole,
        Err(error) => matches!(error.sqlite_error_code(), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)),
    };
    if is_damaged {
        move_into(aside, &home.database_log())?;
        move_into(aside, &home.database())?;
    }
    Ok(())
}

fn move_into(folder: &Path, path: &Path) -> Result<()> {
    match fs::rename(path, folder.join(path.file_name().unwrap_or_default())) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        moved => moved.doing(format_args!("move {} aside", path.display())),
    }
}

impl Database {
    fn merge(mut self, backup: &Path, aside: &Path) -> Result<Restored> {
        let action = "restore the backup";
        attach(&self.connection, backup).doing(action)?;
        let choice = choose(&self.connection).doing(action)?;
        if !choice.in_the_way.is_empty() {
            return Err(Error::invalid(format_args!(
                "unfinished jobs have ids that other jobs have in the backup ({}); wait for them or cancel them, and \
                 restore again",
                some_of(choice.in_the_way.iter())
            )));
        }
        detach(&self.connection).doing(action)?;
        let records = aside.join("records.db");
        self.copy_lasting_part(&records)?;
        File::open(&records).and_then(|file| file.sync_all()).doing(action)?;
        // First, or the job that comes back would show another's log.
        for &id in &choice.displacing {
            move_into(aside, &self.home.job_log(id.into()))?;
            move_into(aside, &self.home.member_logs(id))?;
        }
        attach(&self.connection, backup).doing(action)?;
        let lack_secrets = self.transact(|connection| carry_out(connection, &choice)).doing(action)?;
        Ok(Restored { jobs: choice.back.len(), held: choice.held.len(), lack_secrets, aside: aside.into() })
    }
}

fn present_row(connection: &Connection, id: JobId) -> rusqlite::Result<Option<Row>> {
    connection
        .prepare_cached("SELECT row FROM main.jobs WHERE id = ?")?
        .query_row([id.0], |row| decode(row, 0))
        .optional()
}

fn choose(connection: &Connection) -> rusqlite::Result<Choice> {
    let mut choice = Choice::default();
    for then in
        connection.prepare("SELECT row FROM copy.jobs ORDER BY id")?.query_map([], |row| decode::<Row>(row, 0))?
    {
        let then = then?;
        let id = then.job.id;
        let is_queued_work = !then.job.state.is_final() && !then.job.is_kept_running();
        match present_row(connection, id)? {
            None => {}
            Some(other) if other.job.submitted_at != then.job.submitted_at => match other.job.state.is_final() {
                true => choice.displacing.push(id),
                false => choice.in_the_way.push(id),
            },
            Some(now) if !is_queued_work || now.job.started_at.is_some() || now.run.is_some() => continue,
            Some(now) if !now.job.state.is_final() => {
                choice.held.push(id);
                continue;
            }
            Some(_) if can_wait_again(connection, &then, &choice.back)? => {}
            Some(_) => continue,
        }
        choice.back.insert(id);
        choice.held.extend(is_queued_work.then_some(id));
    }
    Ok(choice)
}

/// For a job that has ended since without starting. A rerun may have taken its place, or what it needs may have failed.
fn can_wait_again(connection: &Connection, then: &Row, back: &BTreeSet<JobId>) -> rusqlite::Result<bool> {
    for Dependency { on, needs_success } in &then.blocked_by {
        let has_failed = |row: Row| row.job.state.is_final() && row.job.state != JobState::Succeeded;
        if *needs_success && !back.contains(&on.id) && present_row(connection, on.id)?.is_some_and(has_failed) {
            return Ok(false);
        }
    }
    let mut successor = connection.prepare_cached("SELECT 1 FROM main.settings WHERE name = 'successor:' || ?")?;
    Ok(!successor.exists([then.job.id.0])?)
}

/// Returns the unfinished jobs that came back without their secrets.
fn carry_out(connection: &Connection, choice: &Choice) -> rusqlite::Result<Vec<JobId>> {
    let (then, now) = (highest_id(connection, "copy")?, highest_id(connection, "main")?);
    let began_afresh = now < then || !choice.displacing.is_empty();
    let highest = now.max(then) + if began_afresh { UNKNOWN_IDS } else { 0 };
    let mut lack_secrets = Vec::new();
    for &id in &choice.back {
        if !bring_back(connection, id)? {
            lack_secrets.push(id);
        }
    }
    for &id in &choice.held {
        if let Some(mut row) = present_row(connection, id)? {
            row.hold.get_or_insert(Hold::MayHaveRun);
            connection
                .prepare_cached("UPDATE main.jobs SET row = ? WHERE id = ?")?
                .execute(params![encode(&row)?, id.0])?;
        }
    }
    for table in lasting_tables(connection)?.iter().filter(|table| !BY_JOB.contains(&table.as_str())) {
        connection.execute_batch(&format!("INSERT OR IGNORE INTO main.{table} SELECT * FROM copy.{table}"))?;
    }
    connection.execute_batch("INSERT OR IGNORE INTO services SELECT * FROM copy.services")?;
    // An `on_end` that was due may have run since.
    connection.execute(
        "INSERT OR IGNORE INTO main.settings SELECT * FROM copy.settings
         WHERE name NOT IN (?, ?, ?) AND name NOT GLOB 'on_end:*'",
        [LABEL.0, Setting::COMMITS.0, Setting::BIRTHMARK.0],
    )?;
    save_setting(connection, Setting::HIGHEST_PRUNED_ID, &encode(&highest)?).map(|()| lack_secrets)
}

fn highest_id(connection: &Connection, database: &str) -> rusqlite::Result<u64> {
    let kept: Option<u64> =
        connection.query_row(&format!("SELECT max(id) FROM {database}.jobs"), [], |row| row.get(0))?;
    let sql = format!("SELECT value FROM {database}.settings WHERE name = ?");
    let pruned = connection.query_row(&sql, [Setting::HIGHEST_PRUNED_ID.0], |row| decode(row, 0)).optional()?;
    Ok(kept.max(pruned).unwrap_or(0))
}

/// Says whether the job has all that it needs to run.
fn bring_back(connection: &Connection, id: JobId) -> rusqlite::Result<bool> {
    let run = |sql: &str| connection.prepare_cached(sql)?.execute([id.0]);
    for table in ["jobs", "members", "specs", "swept_jobs", "secrets"] {
        run(&format!("DELETE FROM main.{table} WHERE id = ?"))?;
    }
    run("DELETE FROM main.settings WHERE name IN ('on_end:' || ?1, 'successor:' || ?1)")?;
    for table in ["jobs", "members", "swept_jobs"] {
        run(&format!("INSERT INTO main.{table} SELECT * FROM copy.{table} WHERE id = ?"))?;
    }
    // Each database numbers its environments in its own way.
    let carry_over = |table: &str, number: i64| {
        let mut query = connection.prepare_cached(&format!("SELECT block FROM copy.{table} WHERE id = ?"))?;
        let block: Vec<u8> = query.query_row([number], |row| row.get(0))?;
        erasable::intern(connection, table, &Environment::from_block(&block))
    };
    let number = |sql| connection.prepare_cached(sql)?.query_row([id.0], |row| row.get::<_, Option<i64>>(0)).optional();
    if let Some(lasting) = number("SELECT environment FROM copy.specs WHERE id = ?")?.flatten() {
        // A later job may have been given its key.
        let sql = "INSERT INTO main.specs
                   SELECT id, ?2, snapshot, iif(EXISTS (SELECT 1 FROM main.specs WHERE key = old.key), NULL, key), spec
                   FROM copy.specs AS old WHERE id = ?1";
        connection.prepare_cached(sql)?.execute(params![id.0, carry_over("environments", lasting)?])?;
    }
    let sql = "SELECT environment FROM copy.secrets JOIN copy.jobs USING (id) WHERE id = ? AND standing = 0";
    let Some(whole) = number(sql)?.flatten() else { return Ok(true) };
    let whole = if whole == LEFT_OUT { whole } else { carry_over("whole_environments", whole)? };
    connection
        .prepare_cached("INSERT INTO main.secrets (id, environment) VALUES (?, ?)")?
        .execute(params![id.0, whole])?;
    Ok(whole != LEFT_OUT)
}
