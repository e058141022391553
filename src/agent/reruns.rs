//! Running a job again, and after it the jobs that its failure made the agent skip.

use std::collections::HashSet;
use std::pin::pin;

use futures::TryStreamExt;

use super::Agent;
use crate::actors::facade::Resubmit;
use crate::model::calls::{Filter, Listing, Submitted};
use crate::model::edit::{Dependencies, Edit};
use crate::model::environment::Environment;
use crate::model::error::Result;
use crate::model::ids::{JobId, JobRef};
use crate::model::job::{Job, JobState};
use crate::model::plan::Dependency;
use crate::model::rerun::Rerun;
use crate::model::user::Owner;
use crate::store::Database;

impl Agent {
    /// Queues a finished job, or one member of it, again, as a new job. That has the results of the members that it
    /// leaves out too. With [`Rerun::failed_only`], the jobs that were skipped for the failure are queued behind it.
    pub async fn rerun(&self, job: impl Into<JobRef>, mut how: Rerun) -> Result<Submitted> {
        if self.asker().is_none() {
            how.base_env.get_or_insert_with(crate::process::machine::environment_for_jobs);
        }
        let mut submitted = self.perform(Resubmit::new(job.into(), how.clone())).await?;
        // The job is queued by now, so its caller must get its id.
        if how.failed_only
            && let Err(error) = self.rerun_skipped(&mut submitted, &how).await
        {
            submitted.notes.push(format!("jobs that were skipped for it may not be queued again: {error}"));
        }
        Ok(submitted)
    }

    async fn rerun_skipped(&self, first: &mut Submitted, how: &Rerun) -> Result<()> {
        let mut skipped = self.skipped_jobs_of(self.record(first.id.into()).await?.owner()).await?;
        let mut queued = HashSet::from([first.id]);
        // An edit can have a job wait for a later one, so one pass may not find them all.
        loop {
            let before = queued.len();
            for id in std::mem::take(&mut skipped) {
                let Some((job, awaited)) = self.read(move |database| revivable(database, id)).await? else {
                    skipped.push(id);
                    continue;
                };
                if !awaited.iter().any(|dependency| queued.contains(&dependency.on.id)) {
                    skipped.push(id);
                    continue;
                }
                match self.perform(Resubmit::new(id.into(), for_dependent(how, &job, awaited))).await {
                    Ok(Submitted { id: again, notes }) => {
                        queued.insert(again);
                        first.notes.push(format!("job {id} was skipped for it, and is queued again as job {again}"));
                        first.notes.extend(notes.iter().map(|note| format!("job {again}: {note}")));
                    }
                    Err(error) => {
                        first.notes.push(format!("job {id} stays skipped until `headlet rerun {id}`: {error}"));
                    }
                }
            }
            if queued.len() == before {
                return Ok(());
            }
        }
    }

    async fn skipped_jobs_of(&self, owner: Owner) -> Result<Vec<JobId>> {
        let mut found = Vec::new();
        let listing = Listing { states: vec![JobState::Skipped], ..Listing::of(Filter::Unsuccessful) };
        let mut batches = pin!(self.summaries(listing));
        while let Some(batch) = batches.try_next().await? {
            found.extend(batch.iter().filter(|job| job.owner() == owner).map(|job| job.id));
        }
        Ok(found)
    }
}

/// The skipped job and what it would wait for, if it has not been rerun, needs no caller, and nothing rules it out.
fn revivable(database: &Database, id: JobId) -> Result<Option<(Job, Vec<Dependency>)>> {
    let job = database.job(id.into())?;
    if job.started_at.is_some() || job.tied || job.stdin.is_some() || database.successor(id)?.is_some() {
        return Ok(None);
    }
    let can_be_met = |(dependency, awaited): (Dependency, Option<Job>)| {
        let state = awaited?.state;
        (!dependency.needs_success || !state.is_final() || state == JobState::Succeeded).then_some(dependency)
    };
    let awaited: Option<Vec<_>> = database.awaited_by(id)?.into_iter().map(can_be_met).collect();
    Ok(awaited.map(|awaited| (job, awaited)))
}

/// The changes were meant for the job that failed. Its dependents get only its secrets, and fresh code if it has that.
fn for_dependent(how: &Rerun, job: &Job, awaited: Vec<Dependency>) -> Rerun {
    Rerun {
        edit: Edit { dependencies: Some(Dependencies::of(awaited)), ..Edit::default() },
        fresh_snapshot: how.fresh_snapshot && job.snapshot.is_some(),
        name: None,
        priority: None,
        retries: None,
        grace: None,
        env: Environment::default(),
        ..how.clone()
    }
}
