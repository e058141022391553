//! Totals of what attempts have taken. They are added up as rows are stored, and no prune touches them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, params};
use serde::Deserialize;

use super::read::key;
use super::{Database, decode};
use crate::model::error::{Doing, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobKind};
use crate::model::time::Timestamp;
use crate::model::usage::{Payer, Spell, UsageTotals};

/// Spells that begin within one such period and end within one share a row, so an array takes few.
const PERIOD_MICROS: u64 = 60_000_000;
/// About how many rows one step of a report reads.
const ROWS_IN_A_STEP: usize = 10_000;

/// A part of a key cannot be null, so a missing uid is -1 and a missing name is empty.
const TABLE: &str = "
    CREATE TABLE usage (
        end_period INTEGER, start_period INTEGER, uid INTEGER, user TEXT, name TEXT,
        started_at INTEGER NOT NULL, ended_at INTEGER NOT NULL,
        jobs INTEGER NOT NULL, cpu_seconds REAL NOT NULL, gpu_seconds REAL NOT NULL,
        PRIMARY KEY (end_period, start_period, uid, user, name)) WITHOUT ROWID";

/// A row, with all else passed over.
#[derive(Deserialize)]
struct OnlyJob {
    job: Job,
}

/// A row that cannot be read is as none, since it must not keep others from being stored.
fn stored(connection: &Connection, job: JobRef) -> rusqlite::Result<Option<Job>> {
    let read = |row: &rusqlite::Row<'_>| Ok(decode::<OnlyJob>(row, 0).ok().map(|only| only.job));
    let found = match job.member {
        None => connection.prepare_cached("SELECT row FROM jobs WHERE id = ?")?.query_row([key(job.id)], read),
        Some(member) => connection
            .prepare_cached("SELECT row FROM members WHERE id = ? AND member = ?")?
            .query_row(params![key(job.id), member], read),
    };
    found.optional().map(Option::flatten)
}

/// Reads each whole job once, however many of its members ask.
#[derive(Default)]
pub(super) struct Payers(HashMap<JobId, Payer>);

impl Payers {
    fn of(&mut self, connection: &Connection, job: &Job) -> rusqlite::Result<Payer> {
        if job.member.is_none() {
            return Ok(Payer::of(job));
        }
        Ok(match self.0.entry(job.id) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => {
                unknown.insert(Payer::of(stored(connection, job.id.into())?.as_ref().unwrap_or(job))).clone()
            }
        })
    }
}

/// Adds what has ended since the job's row was last stored. It goes just before that row is replaced, and in the same
/// transaction, so nothing counts twice however often a row is stored.
pub(super) fn count(connection: &Connection, job: &Job, payers: &mut Payers) -> rusqlite::Result<()> {
    if !Spell::has_any_ended(job) {
        return Ok(());
    }
    let earlier = stored(connection, job.reference())?.unwrap_or_default();
    add(connection, job, &earlier, &payers.of(connection, job)?)
}

fn add(connection: &Connection, job: &Job, earlier: &Job, payer: &Payer) -> rusqlite::Result<()> {
    let mut insert = connection.prepare_cached(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT DO UPDATE SET
             started_at = min(started_at, ?6), ended_at = max(ended_at, ?7),
             jobs = jobs + ?8, cpu_seconds = cpu_seconds + ?9, gpu_seconds = gpu_seconds + ?10",
    )?;
    for spell in Spell::ended_since(job, earlier, payer) {
        let (start, end) = (spell.started_at.as_micros(), spell.ended_at.as_micros());
        insert.execute(params![
            end / PERIOD_MICROS,
            start / PERIOD_MICROS,
            payer.uid.map_or(-1, i64::from),
            payer.user.as_deref().unwrap_or_default(),
            payer.name.as_deref().unwrap_or_default(),
            start,
            end,
            spell.jobs,
            spell.cpu_seconds,
            spell.gpu_seconds,
        ])?;
    }
    Ok(())
}

/// The migration that makes the totals, from the jobs on record.
pub(super) fn begin_totals(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch(TABLE)?;
    let read = |row: &rusqlite::Row<'_>| Ok(decode::<OnlyJob>(row, 0).ok());
    let nothing = Job::default();
    let mut members = connection.prepare("SELECT row FROM members WHERE id = ?")?;
    for whole in connection.prepare("SELECT row FROM jobs")?.query_map([], read)? {
        let Some(OnlyJob { job: whole }) = whole? else { continue };
        let payer = Payer::of(&whole);
        add(connection, &whole, &nothing, &payer)?;
        if whole.kind != JobKind::Single {
            for member in members.query_map([key(whole.id)], read)? {
                member?.map_or(Ok(()), |member| add(connection, &member.job, &nothing, &payer))?;
            }
        }
    }
    Ok(())
}

impl Database {
    /// Adds some of the totals that ended at `from` or later. Returns where to go on, if there are more.
    pub fn add_ended_usage(&self, totals: &mut UsageTotals, from: Timestamp) -> Result<Option<Timestamp>> {
        let mut read = || -> rusqlite::Result<_> {
            let mut query = self.connection.prepare_cached(
                "SELECT end_period, user, name, started_at, ended_at, jobs, cpu_seconds, gpu_seconds FROM usage
                 WHERE end_period >= ? ORDER BY end_period",
            )?;
            let mut rows = query.query([from.as_micros() / PERIOD_MICROS])?;
            let (mut count, mut last_period) = (0, 0);
            while let Some(row) = rows.next()? {
                let period: u64 = row.get(0)?;
                if count >= ROWS_IN_A_STEP && period > last_period {
                    return Ok(Some(Timestamp::from_micros(period * PERIOD_MICROS)));
                }
                count += 1;
                last_period = period;
                let text = |column| row.get(column).map(|text: String| Some(text).filter(|text| !text.is_empty()));
                let spell = Spell {
                    started_at: Timestamp::from_micros(row.get(3)?),
                    ended_at: Timestamp::from_micros(row.get(4)?),
                    jobs: row.get(5)?,
                    cpu_seconds: row.get(6)?,
                    gpu_seconds: row.get(7)?,
                };
                totals.add(text(1)?, text(2)?, &spell);
            }
            Ok(None)
        };
        read().doing(self.action("read"))
    }

    /// Adds what the totals lack of these jobs and members. Each comes with the CPU time of its present attempt.
    pub fn add_ongoing_usage(
        &self,
        totals: &mut UsageTotals,
        begun: &[(JobRef, Duration)],
        now: Timestamp,
    ) -> Result<()> {
        let mut payers = Payers::default();
        let mut read = || -> rusqlite::Result<_> {
            for &(job, cpu_time) in begun {
                let Some(job) = stored(&self.connection, job)? else { continue };
                let payer = payers.of(&self.connection, &job)?;
                for spell in Spell::ongoing(&job, cpu_time, &payer, now) {
                    totals.add(payer.user.clone(), payer.name.clone(), &spell);
                }
            }
            Ok(())
        };
        read().doing(self.action("read"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::job::{Attempt, JobState};
    use crate::model::plan::Row;
    use crate::model::resources::Resources;
    use crate::store::home::Home;
    use crate::store::write::save_row;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_micros(seconds * 1_000_000)
    }

    /// On one CPU, with an attempt for each span.
    fn job(id: u64, user: &str, state: JobState, spans: &[(u64, u64)]) -> Job {
        let attempt = |&(start, end): &(u64, u64)| Attempt {
            state: JobState::Failed,
            started_at: at(start),
            ended_at: Some(at(end)),
            ..Attempt::default()
        };
        Job {
            id: JobId(id),
            uid: Some(7),
            user: Some(user.into()),
            state,
            resources: Resources { cpus: 1.into(), ..Resources::default() },
            started_at: Some(at(spans[0].0)),
            ended_at: spans.last().filter(|_| state.is_final()).map(|&(_, end)| at(end)),
            attempts: spans.iter().map(attempt).collect(),
            ..Job::default()
        }
    }

    fn having_stored(jobs: impl IntoIterator<Item = Job>) -> Database {
        let database = Database::in_memory(&Home::at("/nowhere".as_ref())).unwrap();
        for job in jobs {
            save_row(&database.connection, &Row { job, ..Row::default() }, &mut Payers::default()).unwrap();
        }
        database
    }

    fn report(database: &Database, since: u64) -> Vec<(u64, u64)> {
        let (mut totals, mut next) = (UsageTotals::since(at(since)), Some(at(since)));
        while let Some(from) = next {
            next = database.add_ended_usage(&mut totals, from).unwrap();
        }
        totals.into_list().iter().map(|total| (total.jobs, total.cpu_time.as_secs())).collect()
    }

    #[test]
    fn an_attempt_counts_once_however_often_it_is_stored_and_a_migration_finds_the_same() {
        let retrying = job(1, "ann", JobState::Pending, &[(0, 100)]);
        let over = job(1, "ann", JobState::Failed, &[(0, 100), (200, 1200)]);
        let heir_of_the_uid = job(2, "ben", JobState::Failed, &[(0, 100)]);
        let database = having_stored([retrying.clone(), retrying, over.clone(), over, heir_of_the_uid]);
        assert_eq!(report(&database, 0), [(1, 1100), (1, 100)]);
        assert_eq!(report(&database, 700), [(1, 500)]);

        database.connection.execute_batch("DROP TABLE usage").unwrap();
        begin_totals(&database.connection).unwrap();
        assert_eq!(report(&database, 0), [(1, 1100), (1, 100)]);
    }

    #[test]
    fn a_report_in_several_steps_has_each_total_once() {
        let count = ROWS_IN_A_STEP as u64 + 10;
        let database = having_stored((1..=count).map(|id| job(id, "ann", JobState::Failed, &[(id * 60, id * 60 + 1)])));
        assert_eq!(report(&database, 0), [(count, count)]);
    }
}
