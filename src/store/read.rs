//! Queries. Each costs what its answer does, however long the history.

use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};
use serde::de::DeserializeOwned;

use super::{Database, Setting, decode, erasable, sweeps};
use crate::model::array::ArraySpec;
use crate::model::calls::Filter;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobKind};
use crate::model::plan::{Plan, Row};
use crate::model::shares::PastUse;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::table::StoredJob;
use crate::model::time::Timestamp;
use crate::model::user::UserKey;

/// What a new agent starts from.
#[derive(Debug, Default)]
pub struct Recovered {
    pub jobs: Vec<StoredJob>,
    pub last_id: JobId,
    pub paused: bool,
    pub pause_at: Option<Timestamp>,
    pub has_lost_commits: bool,
    pub lacks_room: bool,
    pub past_use: PastUse,
    /// Final jobs whose `on_end` has yet to run.
    pub ends_to_tell: Vec<JobId>,
}

/// SQLite's integers are signed; no job has an id beyond them.
pub(super) fn key(id: JobId) -> i64 {
    id.0.try_into().unwrap_or(i64::MAX)
}

/// SQLite uses a partial index only if the query repeats its condition.
pub(super) fn condition(filter: Filter) -> &'static str {
    match filter {
        Filter::All => "",
        Filter::Unfinished => "standing != 1 AND standing = 0 AND",
        Filter::Unsuccessful => "standing != 1 AND standing = 2 AND",
    }
}

pub(super) fn setting<T: DeserializeOwned>(connection: &Connection, setting: Setting) -> rusqlite::Result<Option<T>> {
    connection
        .prepare_cached("SELECT value FROM settings WHERE name = ?")?
        .query_row([setting.0], |row| decode(row, 0))
        .optional()
}

impl Database {
    pub fn recover(&self) -> Result<Recovered> {
        let mut jobs = self.unfinished_jobs().doing(self.action("read"))?;
        StoredJob::drop_met_dependencies(&mut jobs);
        let last_id = self.highest_id()?.max(JobId(self.get(Setting::HIGHEST_PRUNED_ID)?.unwrap_or(0)));
        Ok(Recovered {
            jobs,
            last_id,
            paused: self.get(Setting::PAUSED)?.unwrap_or(false),
            pause_at: self.get(Setting::PAUSE_AT)?.flatten(),
            ends_to_tell: self.select("SELECT value FROM settings WHERE name GLOB 'on_end:*'", [])?,
            has_lost_commits: self.loss.is_some(),
            lacks_room: self.opened_without_room,
            past_use: PastUse {
                recent: self.get(Setting::RECENT_USE)?.unwrap_or_default(),
                disk: self.disk_of_finished().doing(self.action("read"))?,
            },
        })
    }

    fn unfinished_jobs(&self) -> rusqlite::Result<Vec<StoredJob>> {
        let (mut jobs, mut last_plan) = (Vec::new(), None::<Arc<Plan>>);
        let sql = format!("SELECT row FROM jobs WHERE {} id > 0 ORDER BY id", condition(Filter::Unfinished));
        for whole in self.connection.prepare(&sql)?.query_map([], |row| decode::<Row>(row, 0))? {
            let mut whole = whole?;
            // Jobs that were submitted in a loop can share one.
            if whole.plan != last_plan {
                last_plan = whole.plan;
            }
            whole.plan = last_plan.clone();
            let part = last_plan.as_ref().and_then(|plan| plan.part.as_ref());
            sweeps::load(&self.connection, &mut whole.sweep, part.map(|part| &part.own))?;
            let (id, has_members) = (whole.job.id, whole.job.kind != JobKind::Single);
            let Some(mut job) = StoredJob::new(whole) else { continue };
            if has_members {
                self.add_members(id, &mut job)?;
            }
            jobs.push(job);
        }
        Ok(jobs)
    }

    /// By user. Only a shared agent reads its whole history for this.
    fn disk_of_finished(&self) -> rusqlite::Result<BTreeMap<UserKey, u64>> {
        let mut by_user = BTreeMap::new();
        if self.home.is_shared() {
            let mut query = self.connection.prepare("SELECT summary FROM jobs WHERE standing != 0")?;
            for job in query.query_map([], |row| decode::<Summary>(row, 0))?.flatten() {
                *by_user.entry(job.owner().unwrap_or_default()).or_default() += job.disk_bytes;
            }
        }
        Ok(by_user)
    }

    /// One at a time, since an array may have a million.
    fn add_members(&self, id: JobId, job: &mut StoredJob) -> rusqlite::Result<()> {
        let mut query = self.connection.prepare_cached("SELECT row FROM members WHERE id = ? ORDER BY member")?;
        for row in query.query_map([key(id)], |row| decode(row, 0))? {
            job.add_member(row?);
        }
        Ok(())
    }

    pub fn get<T: DeserializeOwned>(&self, setting: Setting) -> Result<Option<T>> {
        self::setting(&self.connection, setting).doing(self.action("read"))
    }

    pub fn named_records<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.select("SELECT record FROM services", [])
    }

    pub fn job_with_key(&self, key: &str) -> Result<Option<JobId>> {
        super::write::job_with_key(&self.connection, key).doing(self.action("read"))
    }

    /// The job of which this submit is a repeat. It is an error if another job has its key.
    pub fn original_of(&self, spec: &JobSpec) -> Result<Option<JobId>> {
        super::write::original_of(&self.connection, spec).doing(self.action("read"))?.transpose()
    }

    pub fn row(&self, id: JobId) -> Result<Row> {
        self.select("SELECT row FROM jobs WHERE id = ?", [key(id)])?.pop().ok_or(Error::UnknownJob { job: id.into() })
    }

    pub fn job(&self, job: JobRef) -> Result<Job> {
        let Some(index) = job.member else { return self.row(job.id).map(|row| row.job) };
        // The job's own row may be long, if it lists the scattered members of a rerun.
        let found = match self.member_rows(job.id, index, index)?.pop() {
            Some(row) => Some(row.job),
            None => self.members(job.id, index, 1)?.pop(),
        };
        found.filter(|found| found.member == job.member).ok_or(Error::UnknownJob { job })
    }

    /// Whole jobs after this id, in order.
    pub fn jobs(&self, filter: Filter, after: JobId, limit: usize) -> Result<Vec<Job>> {
        Ok(self.column::<Row>("row", filter, after, limit)?.into_iter().map(|row| row.job).collect())
    }

    pub(super) fn column<T: DeserializeOwned>(
        &self,
        name: &'static str,
        filter: Filter,
        after: JobId,
        limit: usize,
    ) -> Result<Vec<T>> {
        let condition = condition(filter);
        self.select(
            &format!("SELECT {name} FROM jobs WHERE {condition} id > ? ORDER BY id LIMIT ?"),
            params![key(after), limit],
        )
    }

    /// A job's members from this index on, whether or not they have rows. One that a rerun left as it was is the
    /// record of the job that ran it.
    pub fn members(&self, id: JobId, from: u32, limit: usize) -> Result<Vec<Job>> {
        let whole = self.row(id)?;
        let Some(plan) = whole.plan.as_ref().filter(|_| whole.job.kind != JobKind::Single) else {
            return Ok(Vec::new());
        };
        let mut wanted: Vec<u32> = plan.listed_from(from).take(limit).collect();
        let mut found = Vec::new();
        let mut next = Some(whole);
        while let Some(mut whole) = next.take() {
            let is_own = |index: &mut u32| whole.plan.as_ref().is_some_and(|plan| plan.has(*index));
            let own = Vec::from_iter(wanted.extract_if(.., is_own));
            found.extend(self.own_members(&mut whole, &own)?);
            if let Some(rest) = whole.rest().filter(|_| !wanted.is_empty()) {
                next = self.row_unless_pruned(rest.job)?;
            }
        }
        found.sort_by_key(|job| job.member);
        Ok(found)
    }

    fn own_members(&self, whole: &mut Row, indexes: &[u32]) -> Result<Vec<Job>> {
        let Some((&first, &last)) = indexes.first().zip(indexes.last()) else { return Ok(Vec::new()) };
        let rows = self.member_rows(whole.job.id, first, last)?;
        let mut rows: BTreeMap<_, _> = rows.into_iter().map(|row| (row.job.member, row.job)).collect();
        if let Some(untouched) =
            ArraySpec::of(indexes.iter().copied().filter(|&index| !rows.contains_key(&Some(index))), None)
        {
            sweeps::load(&self.connection, &mut whole.sweep, Some(&untouched)).doing(self.action("read"))?;
        }
        Ok(indexes
            .iter()
            .filter_map(|&index| rows.remove(&Some(index)).or_else(|| whole.untouched_member(index)))
            .collect())
    }

    fn member_rows(&self, id: JobId, first: u32, last: u32) -> Result<Vec<Row>> {
        self.select(
            "SELECT row FROM members WHERE id = ? AND member BETWEEN ? AND ? ORDER BY member",
            params![key(id), first, last],
        )
    }

    /// The job's spec, without its sweep's values. Once the job is final, its secrets and most of its caller's
    /// variables have names but no values.
    pub fn spec(&self, id: JobId) -> Result<JobSpec> {
        let mut spec = self.lasting_spec(id)?;
        let query = self.connection.prepare_cached("SELECT 1 FROM jobs WHERE id = ? AND standing = 0");
        if query.and_then(|mut query| query.exists([key(id)])).doing(self.action("read"))? {
            erasable::restore(&self.connection, id, &mut spec).doing(self.action("read"))?;
        }
        Ok(spec)
    }

    /// The whole spec of a job whose `on_end` has yet to run. `None` if the first format had erased its secrets by then.
    pub fn spec_for_on_end(&self, id: JobId) -> Result<Option<JobSpec>> {
        let mut spec = self.lasting_spec(id)?;
        Ok(erasable::restore(&self.connection, id, &mut spec).doing(self.action("read"))?.then_some(spec))
    }

    fn lasting_spec(&self, id: JobId) -> Result<JobSpec> {
        let sql = "SELECT spec, block FROM specs JOIN environments ON environments.id = environment WHERE specs.id = ?";
        let read = |row: &rusqlite::Row<'_>| {
            Ok(JobSpec { base_env: Some(Environment::from_block(&row.get::<_, Vec<u8>>(1)?)), ..decode(row, 0)? })
        };
        let found =
            self.connection.prepare_cached(sql).and_then(|mut query| query.query_row([key(id)], read).optional());
        found.doing(self.action("read"))?.ok_or(Error::UnknownJob { job: id.into() })
    }

    pub(super) fn select<T: DeserializeOwned>(&self, sql: &str, values: impl rusqlite::Params) -> Result<Vec<T>> {
        let rows = self
            .connection
            .prepare_cached(sql)
            .and_then(|mut query| query.query_map(values, |row| decode(row, 0))?.collect());
        rows.or_else(|error| Err(error).doing(self.action("read")))
    }
}
