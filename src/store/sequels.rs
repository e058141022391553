//! Which job took over the work of which, and what follows from that.

use std::collections::{HashMap, HashSet};

use rusqlite::{Connection, params};

use super::read::key;
use super::{Database, encode};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::Job;
use crate::model::plan::{Dependency, Row};
use crate::model::text::OsText;
use crate::model::time::Timestamp;

/// It goes with the earlier job, so it still tells of a successor that has been pruned.
pub(super) const FORGET_SUCCESSOR: &str = "DELETE FROM settings WHERE name = 'successor:' || ?";

pub(super) fn save_successor(connection: &Connection, earlier: JobId, later: JobId) -> rusqlite::Result<()> {
    let sql = "REPLACE INTO settings VALUES ('successor:' || ?, ?)";
    connection.execute(sql, params![earlier.0, encode(&later)?]).map(drop)
}

impl Database {
    pub fn successor(&self, id: JobId) -> Result<Option<JobId>> {
        Ok(self.select("SELECT value FROM settings WHERE name = 'successor:' || ?", [key(id)])?.pop())
    }

    /// The newest job on record that carries on this one's work, which may be the job itself.
    pub fn latest(&self, id: JobId) -> Result<Job> {
        let mut is_on_record =
            self.connection.prepare_cached("SELECT 1 FROM jobs WHERE id = ?").doing(self.action("read"))?;
        let mut latest = id;
        while let Some(next) = self.successor(latest)?
            && is_on_record.exists([key(next)]).doing(self.action("read"))?
        {
            latest = next;
        }
        Ok(self.row(latest)?.job)
    }

    /// Whether a later job has gone on with this latest one's work, or in its snapshot, though nothing leads to it:
    /// it has been pruned, or is from before successors were stored.
    pub fn was_taken_over(&self, latest: &Job) -> Result<bool> {
        let has_later_user = |snapshot: &OsText| {
            let mut query = self.connection.prepare("SELECT 1 FROM specs WHERE id > ? AND snapshot = ?")?;
            query.exists(params![key(latest.id), snapshot.as_bytes()])
        };
        let is_shared = latest.snapshot.as_ref().map_or(Ok(false), has_later_user).doing(self.action("read"))?;
        Ok(is_shared || self.successor(latest.id)?.is_some())
    }

    /// The runs whose outputs may be what this job's directory holds now: those that gave its results, and the
    /// latest rerun of the same command that succeeded there.
    pub fn runs_behind(&self, job: JobRef) -> Result<Vec<Job>> {
        let whole = self.row(job.id)?;
        let sql = "SELECT row FROM jobs WHERE id > ? AND standing = 1 ORDER BY id DESC LIMIT 1000";
        let is_repeat = |later: &Job| {
            later.rerun_of.is_some()
                && (later.uid, &later.cwd, &later.command) == (whole.job.uid, &whole.job.cwd, &whole.job.command)
        };
        let later = self.select::<Row>(sql, [key(job.id)])?;
        let mut runs = Vec::from_iter(later.into_iter().map(|row| row.job).find(is_repeat));
        if job.member.is_some() {
            runs.push(self.job(job)?);
            return Ok(runs);
        }
        runs.push(self.latest(job.id)?);
        let mut next = Some(whole);
        while let Some(row) = next {
            next = row.rest().map_or(Ok(None), |rest| self.row_unless_pruned(rest.job))?;
            runs.push(row.job);
        }
        Ok(runs)
    }

    fn successor_row(&self, id: JobId) -> Result<Option<Row>> {
        self.successor(id)?.map_or(Ok(None), |next| self.row_unless_pruned(next))
    }

    pub(super) fn row_unless_pruned(&self, id: JobId) -> Result<Option<Row>> {
        match self.row(id) {
            Err(Error::UnknownJob { .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Those of these jobs whose results no rerun shows that outlasts a prune of all that had ended by then.
    pub fn unneeded(&self, jobs: Vec<JobId>, ended_by: Timestamp) -> Result<Vec<JobId>> {
        let is_old = |job: &Job| job.state.is_final() && job.ended_at <= Some(ended_by);
        let mut known = HashMap::new();
        // A row that cannot be read must still be pruned.
        Ok(jobs.into_iter().filter(|&id| !matches!(self.needed_by(id, is_old, &mut known), Ok(Some(_)))).collect())
    }

    pub fn check_unneeded(&self, jobs: &[JobId]) -> Result<()> {
        let going: HashSet<&JobId> = jobs.iter().collect();
        let mut known = HashMap::new();
        for &id in jobs {
            if let Some(rerun) = self.needed_by(id, |job| going.contains(&job.id), &mut known)? {
                let problem = format!("has some of the results of job {rerun}, its rerun; prune them together");
                return Err(Error::WrongState { job: id.into(), problem });
            }
        }
        Ok(())
    }

    /// A job that shows some of this one's members as its own, and that `goes` does not accept. `known` keeps the
    /// answer for each job on the way, so that a chain of reruns is read once, and not once for each of them.
    fn needed_by(
        &self,
        mut id: JobId,
        goes: impl Fn(&Job) -> bool,
        known: &mut HashMap<JobId, Option<JobId>>,
    ) -> Result<Option<JobId>> {
        let mut passed = Vec::new();
        let answer = loop {
            if let Some(&answer) = known.get(&id) {
                break answer;
            }
            passed.push(id);
            match self.successor_row(id)?.filter(|next| next.rest().is_some()) {
                Some(next) if goes(&next.job) => id = next.job.id,
                next => break next.map(|next| next.job.id),
            }
        };
        known.extend(passed.into_iter().map(|id| (id, answer)));
        Ok(answer)
    }

    /// What a skipped job waited for, as that work stands now: each names the latest job, with its record if it has one.
    pub fn awaited_by(&self, skipped: JobId) -> Result<Vec<(Dependency, Option<Job>)>> {
        let mut dependencies = self.row(skipped)?.blocked_by;
        if dependencies.is_empty() {
            dependencies.extend(Dependency::all_of(&self.spec(skipped)?));
        }
        let as_it_stands = |dependency: Dependency| {
            let on = self.latest(dependency.on.id).map(|latest| JobRef { id: latest.id, ..dependency.on });
            match on.and_then(|on| Ok((on, self.job(on)?))) {
                Ok((on, job)) => Ok((Dependency { on, ..dependency }, Some(job))),
                Err(Error::UnknownJob { .. }) => Ok((dependency, None)),
                Err(error) => Err(error),
            }
        };
        dependencies.into_iter().map(as_it_stands).collect()
    }
}
