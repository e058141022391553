//! Storing more rows than one transaction has room for, as when a long queue is cancelled on a full disk.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::usage::Payers;
use super::write::{save_record, save_row};
use super::{Batch, Database, RecordKey, erasable};
use crate::model::ids::JobId;
use crate::model::plan::Row;

impl Database {
    /// Nothing is acknowledged or launched until all of a batch is stored. If the agent dies before, the next one takes
    /// a job that has ended for no obstacle, and for whole. So dependents go first, and a job's members before it.
    pub(super) fn save_rows_in_parts(&mut self, batch: &Batch) -> rusqlite::Result<()> {
        let jobs = BTreeSet::from_iter(batch.rows.iter().map(|row| row.job.id));
        let awaited_by = |id| {
            let stored = self.row(id).map(|row| row.blocked_by).unwrap_or_default();
            stored.into_iter().map(|dependency| dependency.on.id).filter(|on| jobs.contains(on)).collect()
        };
        let place: HashMap<JobId, usize> = awaited_first(&jobs, awaited_by).into_iter().zip(0..).collect();
        let mut rows: Vec<&Row> = batch.rows.iter().map(AsRef::as_ref).collect();
        rows.sort_by_key(|row| std::cmp::Reverse((place.get(&row.job.id), row.job.member)));
        let saved = self.transact_in_parts(&rows, |connection, rows| {
            let mut payers = Payers::default();
            for row in rows {
                save_row(connection, row, &mut payers)?;
                if row.job.member.is_none() && row.job.state.is_final() {
                    if let Some((key, value)) = batch.records.get_key_value(&RecordKey::EndToTell(row.job.id)) {
                        save_record(connection, key, value.as_deref())?;
                    }
                    erasable::release(connection, row.job.id)?;
                }
            }
            Ok(())
        });
        saved.and(self.erase_earlier_remains())
    }
}

/// Each job comes after all that it waits for. An edit can make a job wait for a later one.
fn awaited_first(jobs: &BTreeSet<JobId>, awaited_by: impl Fn(JobId) -> Vec<JobId>) -> Vec<JobId> {
    let (mut order, mut seen) = (Vec::new(), HashSet::new());
    let mut open = Vec::from_iter(jobs.iter().rev().map(|&id| (id, false)));
    while let Some((id, is_ready)) = open.pop() {
        if is_ready {
            order.push(id);
        } else if seen.insert(id) {
            open.push((id, true));
            open.extend(awaited_by(id).into_iter().map(|awaited| (awaited, false)));
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_follows_what_it_waits_for_whatever_their_ids() {
        let awaited_by = |id: JobId| match id.0 {
            1 => vec![JobId(2), JobId(4)],
            2 => vec![JobId(4)],
            4 => vec![JobId(3)],
            _ => Vec::new(),
        };
        assert_eq!(awaited_first(&(1..=5).map(JobId).collect(), awaited_by), [3, 4, 2, 1, 5].map(JobId));
    }
}
