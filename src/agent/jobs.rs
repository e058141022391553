//! The handle's calls about jobs.

use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use tokio_stream::wrappers::BroadcastStream;

use super::Agent;
use crate::actors::facade::{PruneJobs, Resubmit, Submit};
use crate::actors::supervisor::{Commit, FindJobs, Until, WatchJob, WatchQueue};
use crate::actors::{Inspect, ask};
use crate::model::calls::{Listing, Page, Prune, Pruned, Submitted};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::info::GpuUse;
use crate::model::job::Job;
use crate::model::limits;
use crate::model::operation::Operation;
use crate::model::rerun::Rerun;
use crate::model::spec::JobSpec;
use crate::model::summary::Summary;
use crate::model::user::Asker;

/// Fills in the directory and the environment from this process, where the spec leaves them open.
pub(crate) fn with_callers_context(mut spec: JobSpec) -> Result<JobSpec> {
    let cwd = spec.cwd.as_ref().map_or_else(std::env::current_dir, |cwd| std::path::absolute(cwd.as_path()));
    spec.cwd = Some(cwd.doing("find the current directory")?.into());
    spec.base_env.get_or_insert_with(crate::process::machine::environment);
    Ok(spec)
}

impl Agent {
    /// Queues a job. Once this returns, the job is on disk: it will not be lost, nor run twice.
    pub async fn submit(&self, spec: JobSpec) -> Result<Submitted> {
        let (agent, spec) = self.with_context(spec)?;
        agent.perform(Submit(spec)).await
    }

    /// Queues a finished job, or one member of it, again, as a new job in the same directory.
    pub async fn rerun(&self, job: impl Into<JobRef>, how: Rerun) -> Result<Submitted> {
        self.perform(Resubmit { job: job.into(), how, owner: None }).await
    }

    /// How a job stands.
    pub async fn job(&self, job: impl Into<JobRef>) -> Result<Job> {
        let mut job = self.record(job.into()).await?;
        job.warnings.extend(job.outgrown_reservation());
        if job.worker_pid.is_some() && !job.gpus.is_empty() {
            let all: Vec<GpuUse> = ask(&self.parts.gpus, Inspect).await?;
            job.gpu_use = all.into_iter().filter(|gpu| job.gpus.contains(&gpu.id)).collect();
            job.warnings.extend(job.idle_gpus());
        }
        Ok(job)
    }

    /// The job without what is worked out only for showing it.
    pub(crate) async fn record(&self, job: JobRef) -> Result<Job> {
        match self.parts.view.job(job) {
            Some(live) => Ok(live),
            None => self
                .parts
                .store
                .read(move |database| database.job(job))
                .await
                .map(|stored| self.parts.view.freshen(stored)),
        }
    }

    /// One page of jobs.
    pub async fn list(&self, listing: Listing) -> Result<Page> {
        let Listing { filter, members_of, after, limit, .. } = listing;
        let limit = if limit == 0 { limits::PAGE_JOBS } else { limit.min(limits::PAGE_JOBS) };
        let stored =
            match (members_of, after.and_then(|after| after.member).map_or(Some(0), |last| last.checked_add(1))) {
                (Some(_), None) => Vec::new(),
                (Some(id), Some(from)) => {
                    self.parts.store.read(move |database| database.members(id, from, limit)).await?
                }
                (None, _) => {
                    let after = after.map(|after| after.id).unwrap_or_default();
                    self.parts.store.read(move |database| database.jobs(filter, after, limit)).await?
                }
            };
        let next = stored.last().filter(|_| stored.len() == limit).map(Job::reference);
        let jobs = stored
            .into_iter()
            .map(|job| self.parts.view.freshen(job))
            .filter(|job| filter.accepts(job.state) && listing.is_of_its_user(job.user.as_ref()))
            .collect();
        Ok(Page { jobs, next })
    }

    /// A line for each job, in batches. [`Listing::limit`] bounds them all together, and 0 is no bound.
    pub fn summaries(&self, listing: Listing) -> impl Stream<Item = Result<Vec<Summary>>> + Send + use<> {
        let agent = self.clone();
        let most = if listing.limit == 0 { usize::MAX } else { listing.limit };
        let first = self.read_summaries(&listing, listing.after, most);
        futures::stream::try_unfold((Some(first), most), move |(reading, left)| {
            let agent = agent.clone();
            let listing = listing.clone();
            async move {
                let Some(reading) = reading else { return Ok(None) };
                let mut batch = reading.await?;
                let last = batch.last().filter(|_| batch.len() == limits::PAGE_JOBS).map(Summary::reference);
                batch.retain(|summary| listing.is_of_its_user(summary.user.as_ref()));
                batch.truncate(left);
                let left = left - batch.len();
                // The store reads the next batch while this one is on its way.
                let next = last.filter(|_| left > 0).map(|last| agent.read_summaries(&listing, Some(last), left));
                for stored in batch.iter_mut().filter(|stored| !stored.state.is_final()) {
                    agent.parts.view.job(stored.reference()).inspect(|live| *stored = live.into());
                }
                batch.retain(|summary| listing.filter.accepts(summary.state));
                Ok(Some((batch, (next, left))))
            }
        })
    }

    fn read_summaries(
        &self,
        listing: &Listing,
        after: Option<JobRef>,
        most: usize,
    ) -> BoxFuture<'static, Result<Vec<Summary>>> {
        let filter = listing.filter;
        let limit = if listing.user.is_some() { limits::PAGE_JOBS } else { most.min(limits::PAGE_JOBS) };
        if let Some(id) = listing.members_of {
            let agent = self.clone();
            let listing = Listing { after, limit, ..Listing::members(id) };
            return async move { Ok(agent.list(listing).await?.jobs.iter().map(Summary::from).collect()) }.boxed();
        }
        let after = after.map(|after| after.id).unwrap_or_default();
        self.parts.store.read(move |database| database.summaries(filter, after, limit)).boxed()
    }

    /// Waits until a job is final, which is when its last process is gone.
    pub async fn wait(&self, job: impl Into<JobRef>) -> Result<Job> {
        self.watch(job.into(), Until::Final).await
    }

    pub(super) fn watch(&self, job: JobRef, until: Until) -> impl Future<Output = Result<Job>> {
        let watched = ask(&self.parts.supervisor, move |reply| WatchJob { job, until, reply });
        async move {
            match watched.await? {
                Some(found) => Ok(found),
                None => match self.record(job).await {
                    Err(Error::UnknownJob { .. }) => {
                        self.parts.store.read(move |database| database.just_pruned(job)).await
                    }
                    found => found,
                },
            }
        }
    }

    /// Waits until no job is unfinished, the replicas of services and pools aside.
    pub async fn wait_idle(&self) -> Result<()> {
        let Some(uid) = self.asker().and_then(Asker::scope) else {
            return ask(&self.parts.supervisor, WatchQueue).await;
        };
        loop {
            let jobs = ask(&self.parts.supervisor, |reply| FindJobs::Finite { uid, reply }).await?;
            if jobs.is_empty() {
                // The last of them may have ended only just now, and its outcome is read from the store next.
                return ask(&self.parts.supervisor, Commit::all).await;
            }
            for job in jobs {
                ask(&self.parts.supervisor, |reply| WatchJob { job, until: Until::Final, reply }).await?;
            }
        }
    }

    /// Cancels a job, and waits until its processes are gone. If KILL cannot end some of them, the
    /// job is returned still cancelling, with [`Job::survivors`].
    pub async fn cancel(&self, job: impl Into<JobRef>) -> Result<Job> {
        let job = job.into();
        self.cancel_many([job], None).await?.pop().ok_or(Error::UnknownJob { job })
    }

    /// As [`cancel`](Self::cancel), for several jobs at once. `grace` replaces their own. If one of
    /// them does not exist, none is cancelled.
    pub async fn cancel_many(
        &self,
        jobs: impl IntoIterator<Item = impl Into<JobRef>>,
        grace: Option<Duration>,
    ) -> Result<Vec<Job>> {
        let jobs = jobs.into_iter().map(Into::into).collect();
        let mut ended = Vec::new();
        for job in self.order_cancel(Some(jobs), grace).await? {
            ended.push(self.watch(job, Until::Settled).await?);
        }
        Ok(ended)
    }

    /// Cancels every unfinished job but replicas, and waits. Returns those that have survivors.
    pub async fn cancel_all(&self, grace: Option<Duration>) -> Result<Vec<Job>> {
        let mut stuck = Vec::new();
        for job in self.order_cancel(None, grace).await? {
            let settled = ask(&self.parts.supervisor, |reply| WatchJob { job, until: Until::Settled, reply }).await?;
            stuck.extend(settled.filter(|job| !job.state.is_final()));
        }
        Ok(stuck)
    }

    /// Returns once the order is on disk.
    pub(crate) fn order_cancel(
        &self,
        jobs: Option<Vec<JobRef>>,
        grace: Option<Duration>,
    ) -> impl Future<Output = Result<Vec<JobRef>>> + use<> {
        self.perform(Operation::Cancel { jobs, grace })
    }

    /// Changes an unfinished job's priority.
    pub async fn set_priority(&self, job: JobId, priority: i32) -> Result<()> {
        self.record(job.into()).await?;
        self.perform(Operation::SetPriority { job, priority }).await.map(drop)
    }

    /// Removes finished jobs and their logs. Their ids are never used again.
    pub async fn prune(&self, which: Prune) -> Result<Pruned> {
        self.perform(PruneJobs { which, scope: None, account: None }).await
    }

    /// Each change of a job's or a member's state from now on, once it is on disk. States that share
    /// a commit show as the last of them. A reader that falls far behind gets an error.
    pub async fn events(&self) -> Result<impl Stream<Item = Result<Job>> + Send + use<>> {
        let events = self.parts.events.upgrade().ok_or_else(Error::stopped)?.subscribe();
        let behind = |_| Error::Overloaded {
            problem: "events were read too slowly, and some were missed; list the jobs again".into(),
        };
        let events = BroadcastStream::new(events).map(move |row| row.map(|row| row.job.clone()).map_err(behind));
        Ok(events.chain(futures::stream::iter([Err(Error::stopped())])))
    }
}
