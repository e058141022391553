//! Forgetting finished jobs, in small steps so that commits go on in between.

use std::time::Duration;

use rusqlite::{Connection, params};

use super::room::may_lack_room;
use super::write::save_setting;
use super::{Database, Setting};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::Job;
use crate::model::plan::Row;
use crate::model::summary::Summary;
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::model::user::Owner;

const STEP: usize = 200;
const ROWS_IN_A_STEP: usize = 1000;
/// A prune may come between a submit and its wait, so the last few jobs that had only just ended stay in memory.
const OUTCOMES_KEPT: usize = 200;
const JUST_ENDED: Duration = Duration::from_secs(600);

/// A table in which one job may have too many rows for a step. They go after the job, so it is never seen in part.
#[derive(Clone, Copy)]
pub struct Leftovers {
    table: &'static str,
    key: &'static str,
    /// The rows are needed for as long as the table `users` has one with the same value in this column.
    owner: &'static str,
    users: &'static str,
}

impl Leftovers {
    pub const ALL: [Self; 2] = [
        Self { table: "members", key: "id, member", owner: "id", users: "jobs" },
        Self { table: "sweep_pieces", key: "sweep, axis, number", owner: "sweep", users: "swept_jobs" },
    ];
}

impl Database {
    /// The next few jobs after `after`, each with whether it had ended by `ended_by`, and is `owner`'s if there is one.
    pub fn prunable(&self, after: JobId, ended_by: Timestamp, owner: Owner) -> Result<Vec<(JobId, bool)>> {
        let read = || {
            let sql = "SELECT id, (ended_at <= ? AND standing != 0) IS TRUE, summary FROM jobs WHERE id > ? ORDER BY id LIMIT ?";
            let mut query = self.connection.prepare_cached(sql)?;
            let is_owners = |row: &rusqlite::Row<'_>| {
                owner.is_none() || super::decode::<Summary>(row, 2).is_ok_and(|job| job.owner() == owner)
            };
            query
                .query_map(params![ended_by.as_micros(), after.0, STEP], |row| {
                    Ok((JobId(row.get(0)?), row.get(1)? && is_owners(row)))
                })?
                .collect::<rusqlite::Result<_>>()
        };
        read().doing(self.action("read"))
    }

    /// Returns what each of those that were still there took of its owner's cap.
    pub fn forget(&mut self, jobs: &[JobId], now: Timestamp) -> Result<Vec<(Owner, u64)>> {
        let mut freed = Vec::new();
        for id in jobs.iter().filter(|_| self.home.is_shared()) {
            let found = self.select::<Summary>("SELECT summary FROM jobs WHERE id = ?", [id.0]).unwrap_or_default();
            freed.extend(found.into_iter().map(|job| (job.owner(), job.disk_bytes)));
        }
        for id in jobs {
            let sql = "SELECT row FROM jobs WHERE id = ? AND ended_at > ?";
            // A row that cannot be read must still be pruned.
            let rows = self.select::<Row>(sql, [id.0, now.minus(JUST_ENDED).as_micros()]).unwrap_or_default();
            self.just_pruned.extend(rows.into_iter().map(|row| row.job));
        }
        self.just_pruned.drain(..self.just_pruned.len().saturating_sub(OUTCOMES_KEPT));
        let highest = jobs.iter().map(|id| id.0).max().max(self.get(Setting::HIGHEST_PRUNED_ID)?);
        let forget = |connection: &Connection, jobs: &[JobId]| {
            for sql in [
                "DELETE FROM jobs WHERE id = ?",
                "DELETE FROM specs WHERE id = ?",
                super::sequels::FORGET_SUCCESSOR,
                super::sweeps::FORGET_JOB,
            ] {
                let mut delete = connection.prepare_cached(sql)?;
                jobs.iter().try_for_each(|id| delete.execute([id.0]).map(drop))?;
            }
            save_setting(connection, Setting::HIGHEST_PRUNED_ID, &super::encode(&highest.unwrap_or(0))?)
        };
        self.delete(|database| database.transact_in_parts(jobs, forget)).map(|()| freed)
    }

    /// Deletes some of the rows that forgotten jobs have left, from those of this owner on. Returns where to go on.
    pub fn forget_some(&mut self, Leftovers { table, key, owner, users }: Leftovers, from: u64) -> Result<Option<u64>> {
        // It steps from one owner to the next, and reads no row of those that stay.
        let sql = format!(
            "DELETE FROM {table} WHERE ({key}) IN (
                 WITH RECURSIVE owners(found) AS (
                     SELECT min({owner}) FROM {table} WHERE {owner} >= ?
                     UNION ALL
                     SELECT (SELECT min({owner}) FROM {table} WHERE {owner} > found) FROM owners WHERE found IS NOT NULL)
                 SELECT {key} FROM owners CROSS JOIN {table} ON {owner} = found
                 WHERE NOT EXISTS (SELECT 1 FROM {users} WHERE {users}.{owner} = found) LIMIT ?)
             RETURNING {owner}"
        );
        let forget = |connection: &Connection, most: usize| -> rusqlite::Result<Vec<u64>> {
            connection.prepare_cached(&sql)?.query_map(params![from, most], |row| row.get(0))?.collect()
        };
        let (most, owners) = self.delete(|database| database.transact_some(ROWS_IN_A_STEP, forget))?;
        Ok(owners.iter().copied().max().filter(|_| owners.len() == most))
    }

    /// Zeroing a large row takes as much of the log as the row has. If there is no room for that, it goes unzeroed:
    /// a job that can be pruned has no secrets left.
    fn delete<T>(&mut self, delete: impl Fn(&mut Self) -> rusqlite::Result<T>) -> Result<T> {
        let mut deleted = delete(self);
        if deleted.as_ref().is_err_and(may_lack_room) {
            deleted = self.connection.pragma_update(None, "secure_delete", "fast").and_then(|()| delete(self));
            deleted = self.connection.pragma_update(None, "secure_delete", "on").and(deleted);
        }
        deleted.map_err(|error| self.unwritten(&error))
    }

    /// The job, if it was pruned just after its end.
    pub fn just_pruned(&self, job: JobRef) -> Result<Job> {
        self.just_pruned.iter().find(|kept| kept.reference() == job).cloned().ok_or(Error::UnknownJob { job })
    }

    pub fn forget_unused_environments(&mut self) -> Result<()> {
        let read = || -> rusqlite::Result<Vec<i64>> {
            let sql = "SELECT id FROM environments WHERE id NOT IN (SELECT environment FROM specs)";
            self.connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect()
        };
        let unused = read().doing(self.action("read"))?;
        let forget = |connection: &Connection, unused: &[i64]| {
            let mut delete = connection.prepare_cached("DELETE FROM environments WHERE id = ?")?;
            unused.iter().try_for_each(|id| delete.execute([id]).map(drop))
        };
        self.delete(|database| database.transact_in_parts(&unused, forget))
    }

    /// Each job that has a snapshot, with it.
    pub fn snapshots_in_use(&self) -> Result<Vec<(JobId, OsText)>> {
        let read = || {
            let mut query = self.connection.prepare("SELECT id, snapshot FROM specs WHERE snapshot IS NOT NULL")?;
            let both = |row: &rusqlite::Row<'_>| Ok((JobId(row.get(0)?), OsText::from_bytes(row.get(1)?)));
            query.query_map([], both)?.collect::<rusqlite::Result<_>>()
        };
        read().doing(self.action("read"))
    }
}
