//! Finding whole jobs by state, name, user and age, in steps that never hold up a commit for long.

use rusqlite::{OptionalExtension, params};
use serde::de::DeserializeOwned;

use super::read::{condition, key};
use super::{Database, decode};
use crate::model::calls::Listing;
use crate::model::error::{Doing, Result};
use crate::model::ids::JobId;
use crate::model::plan::Row;
use crate::model::summary::Summary;
use crate::model::time::Timestamp;

/// No index has the user, so one step looks for theirs among this many ids.
const IDS_IN_A_STEP: i64 = 20_000;

/// What a search gives for each job.
pub trait Found: DeserializeOwned {
    const COLUMN: &str;
}

impl Found for Row {
    const COLUMN: &str = "row";
}

impl Found for Summary {
    const COLUMN: &str = "summary";
}

/// Where a search starts. That id itself is left out.
#[derive(Debug, Clone, Copy)]
pub enum Cursor {
    After(JobId),
    Before(JobId),
}

impl Database {
    /// Up to `limit` jobs that the listing may accept, and the id to go on from, if there may be more.
    pub fn search<T: Found>(&self, listing: &Listing, from: Cursor, limit: usize) -> Result<(Vec<T>, Option<JobId>)> {
        let step = if listing.user.is_some() && listing.name.is_none() { IDS_IN_A_STEP } else { i64::MAX };
        let highest = key(self.highest_id()?);
        let (low, high, order, edge) = match from {
            Cursor::After(id) => {
                let high = key(id).saturating_add(step).min(highest);
                (key(id), high, "ASC", Some(high).filter(|&high| high < highest))
            }
            Cursor::Before(id) => {
                let high = (key(id) - 1).min(highest);
                let low = high.saturating_sub(step).max(0);
                (low, high, "DESC", Some(low + 1).filter(|_| low > 0))
            }
        };
        // A name is the narrower choice. A summary that lacks the user's name anywhere need not be decoded.
        let narrowed = if listing.name.is_some() { "name = ?1 AND" } else { condition(listing.narrowest_filter()) };
        let sql = format!(
            "SELECT id, {} FROM jobs WHERE {narrowed} id > ?3 AND id <= ?4 AND (?2 IS NULL OR instr(summary, ?2))
             ORDER BY id {order} LIMIT ?5",
            T::COLUMN
        );
        let read = || {
            let values = params![listing.name, listing.user.as_ref().map(String::as_bytes), low, high, limit];
            let mut query = self.connection.prepare_cached(&sql)?;
            query
                .query_map(values, |row| Ok((row.get::<_, i64>(0)?, decode::<T>(row, 1)?)))?
                .collect::<rusqlite::Result<(Vec<_>, Vec<_>)>>()
        };
        let (ids, found) = read().doing(self.action("read"))?;
        let next = if ids.len() == limit { ids.last().copied() } else { edge };
        Ok((found, next.map(|id| JobId(id as u64))))
    }

    /// The highest id that was given out before this time. Ids rise with time, so it is found by halving.
    pub fn last_id_before(&self, time: Timestamp) -> Result<JobId> {
        let (mut low, mut high) = (0, self.highest_id()?.0);
        while low < high {
            let middle = (low + high).div_ceil(2);
            let next =
                self.select::<Summary>("SELECT summary FROM jobs WHERE id >= ? ORDER BY id LIMIT 1", [middle])?;
            match next.first().is_some_and(|job| job.submitted_at < time) {
                true => low = middle,
                false => high = middle - 1,
            }
        }
        Ok(JobId(low))
    }

    pub(super) fn highest_id(&self) -> Result<JobId> {
        let read =
            || self.connection.prepare_cached("SELECT max(id) FROM jobs")?.query_row([], |row| row.get(0)).optional();
        Ok(JobId(read().doing(self.action("read"))?.flatten().unwrap_or(0)))
    }
}
