//! The values of sweeps. They are stored apart from jobs, in pieces, and once for a job and its reruns.

use std::sync::Arc;

use rusqlite::{Connection, params};

use super::{Database, decode, encode};
use crate::model::array::ArraySpec;
use crate::model::error::{Doing, Result};
use crate::model::ids::JobId;
use crate::model::plan::Row;
use crate::model::spec::JobSpec;
use crate::model::sweep::KeptSweep;

pub(super) const FORGET_JOB: &str = "DELETE FROM swept_jobs WHERE id = ?";

/// A rerun's pieces are there already, unless the earlier job has been pruned just now.
pub(super) fn save(connection: &Connection, id: JobId, spec: &JobSpec) -> rusqlite::Result<()> {
    let Some(sweep) = &spec.kept_sweep else { return Ok(()) };
    connection.prepare_cached("INSERT INTO swept_jobs VALUES (?, ?)")?.execute([id.0, sweep.key.0])?;
    let mut insert = connection.prepare_cached("INSERT OR IGNORE INTO sweep_pieces VALUES (?, ?, ?, ?)")?;
    for ((axis, number), piece) in &sweep.pieces {
        insert.execute(params![sweep.key.0, axis, number, encode(piece)?])?;
    }
    Ok(())
}

/// Reads the values of these elements, or of all.
pub(super) fn load(
    connection: &Connection,
    sweep: &mut Option<Arc<KeptSweep>>,
    elements: Option<&ArraySpec>,
) -> rusqlite::Result<()> {
    let Some(sweep) = sweep else { return Ok(()) };
    let mut query =
        connection.prepare_cached("SELECT piece FROM sweep_pieces WHERE sweep = ? AND axis = ? AND number = ?")?;
    for (axis, number) in sweep.lacking(elements) {
        let piece = query.query_row(params![sweep.key.0, axis, number], |row| decode(row, 0))?;
        Arc::make_mut(sweep).pieces.insert((axis, number), piece);
    }
    Ok(())
}

/// The spec as it was submitted, with every value in its axes.
pub(super) fn spelt_out(connection: &Connection, mut spec: JobSpec) -> rusqlite::Result<JobSpec> {
    load(connection, &mut spec.kept_sweep, None)?;
    if let Some(kept) = spec.kept_sweep.take() {
        kept.put_back(&mut spec.sweep);
    }
    Ok(spec)
}

/// The migration. Until then, each job had its whole sweep in its spec, and again in its row.
pub(super) fn keep_apart(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch(
        "CREATE TABLE sweep_pieces (sweep INTEGER, axis INTEGER, number INTEGER, piece BLOB NOT NULL, PRIMARY KEY (sweep, axis, number));
         CREATE TABLE swept_jobs (id INTEGER PRIMARY KEY, sweep INTEGER NOT NULL);
         CREATE INDEX swept_jobs_by_sweep ON swept_jobs (sweep);",
    )?;
    let mut candidates = connection.prepare("SELECT id FROM specs WHERE instr(spec, CAST('sweep' AS BLOB))")?;
    let candidates: Vec<u64> = candidates.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
    let sql = "SELECT spec, row FROM specs JOIN jobs USING (id) WHERE id = ?";
    for id in candidates {
        // A damaged record must not keep the others from opening.
        let read = |row: &rusqlite::Row<'_>| Ok(decode::<JobSpec>(row, 0).ok().zip(decode::<Row>(row, 1).ok()));
        let found = connection.prepare_cached(sql)?.query_map([id], read)?.next().transpose()?.flatten();
        let Some((mut spec, row)) = found.filter(|(spec, _)| !spec.sweep.is_empty()) else { continue };
        spec.keep_sweep(JobId(id));
        save(connection, JobId(id), &spec)?;
        let row = Row { sweep: spec.kept_sweep.clone(), ..row };
        connection.execute("UPDATE specs SET spec = ? WHERE id = ?", params![encode(&spec)?, id])?;
        connection.execute("UPDATE jobs SET row = ? WHERE id = ?", params![encode(&row)?, id])?;
    }
    Ok(())
}

impl Database {
    /// The spec of a rerun, with the values of the members that it runs.
    pub fn with_own_values(&self, mut spec: JobSpec) -> Result<JobSpec> {
        let own = spec.part().map(|part| part.own.clone());
        load(&self.connection, &mut spec.kept_sweep, own.as_ref()).doing(self.action("read the sweep in"))?;
        Ok(spec)
    }

    pub fn with_whole_sweep(&self, spec: JobSpec) -> Result<JobSpec> {
        spelt_out(&self.connection, spec).doing(self.action("read the sweep in"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fingerprint::Fingerprint;
    use crate::model::sweep::{Axis, described};
    use crate::model::time::Timestamp;
    use crate::store::Batch;
    use crate::store::home::Home;

    #[test]
    fn the_migration_moves_each_sweep_and_passes_a_damaged_record() {
        let mut database = Database::in_memory(&Home::at("/nowhere".as_ref())).unwrap();
        let grid = |last| JobSpec::shell("true").each(Axis::of("a", ["x", last])).each(Axis::of("n", 0..100));
        let specs = [grid("y").idempotency_key("key"), grid("y"), JobSpec::shell("true").name("sweep")];
        for (spec, id) in specs.into_iter().zip((1..).map(JobId)) {
            let rows = vec![Row::accepted(id, &spec, None, Timestamp::default()).into()];
            database.commit(&Batch { specs: vec![(id, spec.into(), None)], rows, ..Batch::default() }).unwrap();
        }
        let earlier = "DROP TABLE sweep_pieces; DROP TABLE swept_jobs; UPDATE jobs SET row = x'c1' WHERE id = 2";
        database.connection.execute_batch(earlier).unwrap();
        keep_apart(&database.connection).unwrap();

        assert_eq!(described(&database.job(JobId(1).member(170)).unwrap().values), "a=y n=70");
        let spec = database.spec(JobId(1)).unwrap();
        assert!(spec.sweep.iter().all(|axis| axis.values.is_empty()));
        assert_eq!(database.with_whole_sweep(spec).unwrap().sweep, grid("y").sweep);
        assert_eq!(database.row(JobId(3)).unwrap().sweep, None);
        // It was stored without a fingerprint, so a repeat is told by its values.
        let repeat = |spec: JobSpec| {
            let mut spec = JobSpec { fingerprint: Some(Fingerprint::of(&spec)), ..spec.idempotency_key("key") };
            spec.keep_sweep(JobId(4));
            database.original_of(&spec).ok()
        };
        assert_eq!([repeat(grid("y")), repeat(grid("z"))], [Some(Some(JobId(1))), None]);
    }
}
