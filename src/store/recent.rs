//! Queries from the newest job backwards, and by name.

use rusqlite::params;

use super::Database;
use super::read::key;
use crate::model::calls::Filter;
use crate::model::error::{Doing, Result};
use crate::model::ids::JobId;
use crate::model::job::{Job, JobKind};
use crate::model::plan::Row;
use crate::model::summary::Summary;
use crate::model::time::Timestamp;
use crate::model::user::Owner;

/// How many jobs with one name are enough to show that it is ambiguous.
const NAMESAKES: usize = 10;

impl Database {
    /// The unfinished jobs with this name, or else the newest.
    pub fn named(&self, name: &str, owner: Owner) -> Result<Vec<Summary>> {
        let read = || {
            let mut query = self
                .connection
                .prepare_cached("SELECT summary FROM jobs WHERE name = ? ORDER BY standing != 0, id DESC LIMIT ?")?;
            // The owner is not a column, so others' jobs are passed here.
            let rows = query.query_map(params![name, if owner.is_some() { -1 } else { NAMESAKES as i64 }], |row| {
                super::decode::<Summary>(row, 0)
            })?;
            let is_others = |job: &Summary| owner.is_some() && job.owner() != owner;
            rows.filter(|row| !row.as_ref().is_ok_and(is_others)).take(NAMESAKES).collect::<rusqlite::Result<Vec<_>>>()
        };
        let mut found = read().doing(self.action("read"))?;
        found.truncate(found.iter().filter(|job| !job.state.is_final()).count().max(1));
        Ok(found)
    }

    /// Up to `limit` jobs and members that ran at some time since then, from among the newest.
    pub fn ran_since(&self, since: Timestamp, limit: usize) -> Result<Vec<Job>> {
        let mut found = Vec::new();
        let has_run = |job: &Job| job.started_at.is_some() && job.ended_at.is_none_or(|end| end >= since);
        let mut wholes = self.column("row", Filter::Unfinished, JobId(0), limit)?;
        wholes
            .extend(self.select::<Row>("SELECT row FROM jobs WHERE standing != 0 ORDER BY id DESC LIMIT ?", [limit])?);
        for whole in wholes.into_iter().map(|row| row.job).filter(has_run) {
            let room = limit.saturating_sub(found.len());
            if whole.kind == JobKind::Single {
                found.extend((room > 0).then_some(whole));
                continue;
            }
            let sql = "SELECT row FROM members WHERE id = ? ORDER BY member DESC LIMIT ?";
            found.extend(
                self.select::<Row>(sql, params![key(whole.id), room])?.into_iter().map(|row| row.job).filter(has_run),
            );
        }
        Ok(found)
    }
}
