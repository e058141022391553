//! The handle's calls about jobs.

use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio_stream::wrappers::BroadcastStream;

use super::Agent;
use super::users::shown_to;
use crate::actors::facade::{Amend, CancelRanges, PruneJobs, Signed, Submit};
use crate::actors::supervisor::{Commit, FindJobs, Until, WatchJob, WatchQueue};
use crate::actors::{Inspect, ask};
use crate::model::calls::{Prune, Pruned, Submitted, Whose};
use crate::model::edit::Edit;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::info::GpuUse;
use crate::model::job::Job;
use crate::model::operation::Operation;
use crate::model::range::MemberRange;
use crate::model::spec::JobSpec;

/// Fills in the directory and the environment from this process, where the spec leaves them open.
pub(crate) fn with_callers_context(mut spec: JobSpec) -> Result<JobSpec> {
    let cwd = spec.cwd.as_ref().map_or_else(std::env::current_dir, |cwd| std::path::absolute(cwd.as_path()));
    spec.cwd = Some(cwd.doing("find the current directory")?.into());
    spec.base_env.get_or_insert_with(crate::process::machine::environment_for_jobs);
    Ok(spec)
}

impl Agent {
    /// Queues a job. Once this returns, the job is on disk: it will not be lost, nor run twice.
    pub async fn submit(&self, spec: JobSpec) -> Result<Submitted> {
        let (agent, spec) = self.with_context(spec)?;
        agent.perform(Submit(spec)).await
    }

    /// How a job stands.
    pub async fn job(&self, job: impl Into<JobRef>) -> Result<Job> {
        let mut job = self.record(job.into()).await?;
        job.usage.cpu_time += self.cpu_time_so_far(&job).await?;
        job.warnings.extend(job.outgrown_reservation());
        if job.worker_pid.is_some() && !job.gpus.is_empty() {
            let all: Vec<GpuUse> = ask(&self.parts.gpus, Inspect).await?;
            job.warnings.extend(job.gpus_taken(&all));
            job.gpu_use = all.into_iter().filter(|gpu| job.gpus.contains(&gpu.id)).collect();
            job.warnings.extend(job.idle_gpus());
        }
        Ok(job)
    }

    /// The job without what is worked out only for showing it.
    pub(crate) async fn record(&self, job: JobRef) -> Result<Job> {
        let found = match self.parts.view.job(job) {
            Some(live) => live,
            None => self.parts.view.freshen(self.read(move |database| database.job(job)).await?),
        };
        Ok(shown_to(self.asker(), found))
    }

    /// Waits until a job is final, which is when its last process is gone.
    pub async fn wait(&self, job: impl Into<JobRef>) -> Result<Job> {
        Ok(shown_to(self.asker(), self.watch(job.into(), Until::Final).await?))
    }

    pub(super) fn watch(&self, job: JobRef, until: Until) -> impl Future<Output = Result<Job>> {
        let watched = ask(&self.parts.supervisor, move |reply| WatchJob { job, until, reply });
        async move {
            match watched.await? {
                Some(found) => Ok(found),
                None => match self.record(job).await {
                    Err(Error::UnknownJob { .. }) => self.read(move |database| database.just_pruned(job)).await,
                    found => found,
                },
            }
        }
    }

    /// Waits until no job is unfinished, the replicas of services and pools aside.
    pub async fn wait_idle(&self) -> Result<()> {
        self.wait_idle_of(Whose::Own).await
    }

    /// As [`wait_idle`](Self::wait_idle), for these users' jobs.
    pub async fn wait_idle_of(&self, whose: Whose) -> Result<()> {
        let Some(user) = self.scope(whose).await? else {
            return ask(&self.parts.supervisor, WatchQueue).await;
        };
        loop {
            let jobs = ask(&self.parts.supervisor, |reply| FindJobs::Finite { user, reply }).await?;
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
        self.once_settled(self.order_cancel(Some(jobs), grace).await?).await
    }

    /// As [`cancel_many`](Self::cancel_many), for ranges of members and any other jobs. Of a range's members it returns
    /// only those that had processes to end.
    pub async fn cancel_ranges(
        &self,
        ranges: Vec<MemberRange>,
        jobs: Vec<JobRef>,
        grace: Option<Duration>,
    ) -> Result<Vec<Job>> {
        let others = Operation::Cancel { jobs: Some(jobs), grace };
        self.once_settled(self.perform(CancelRanges { ranges, others, by: self.user() }).await?).await
    }

    async fn once_settled(&self, cancelled: Vec<JobRef>) -> Result<Vec<Job>> {
        let mut ended = Vec::new();
        for job in cancelled {
            ended.push(self.watch(job, Until::Settled).await?);
        }
        Ok(ended)
    }

    /// Cancels every unfinished job but replicas, and waits. Returns those that have survivors.
    pub async fn cancel_all(&self, grace: Option<Duration>) -> Result<Vec<Job>> {
        self.cancel_all_of(Whose::Own, grace).await
    }

    /// As [`cancel_all`](Self::cancel_all), for these users' jobs.
    pub async fn cancel_all_of(&self, whose: Whose, grace: Option<Duration>) -> Result<Vec<Job>> {
        let order = Signed::within(self.scope(whose).await?, Operation::Cancel { jobs: None, grace });
        let mut stuck = Vec::new();
        for job in self.perform(order).await? {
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
        self.perform(Signed::new(Operation::Cancel { jobs, grace }))
    }

    /// Changes an unfinished job's priority.
    pub async fn set_priority(&self, job: JobId, priority: i32) -> Result<()> {
        self.record(job.into()).await?;
        self.perform(Signed::new(Operation::SetPriority { job, priority })).await.map(drop)
    }

    /// Changes an unfinished job. Attempts that are running get only a new time limit.
    pub async fn edit(&self, job: JobId, edit: Edit) -> Result<()> {
        self.perform(Amend { job, edit, by: self.user(), before: None }).await
    }

    /// Keeps a job from starting, or lets it go. Those of its members that run go on.
    pub async fn set_held(&self, job: JobId, held: bool) -> Result<()> {
        self.record(job.into()).await?;
        self.perform(Signed::new(Operation::Hold { job, held })).await.map(drop)
    }

    /// Removes finished jobs and their logs. Their ids are never used again.
    pub async fn prune(&self, which: Prune) -> Result<Pruned> {
        self.prune_of(Whose::Own, which).await
    }

    /// As [`prune`](Self::prune), for these users' jobs.
    pub async fn prune_of(&self, whose: Whose, which: Prune) -> Result<Pruned> {
        which.check_scope()?;
        self.perform(PruneJobs { which, scope: self.scope(whose).await?, ..PruneJobs::default() }).await
    }

    /// As [`prune`](Self::prune), for these jobs and their snapshots alone.
    pub async fn prune_jobs(&self, jobs: Vec<JobId>, which: Prune) -> Result<Pruned> {
        match jobs.is_empty() {
            true => Ok(Pruned::default()),
            false => self.perform(PruneJobs { which, jobs, ..PruneJobs::default() }).await,
        }
    }

    /// Each change of a job's or a member's state from now on, once it is on disk. States that share
    /// a commit show as the last of them. A reader that falls far behind gets an error.
    pub async fn events(&self) -> Result<impl Stream<Item = Result<Job>> + Send + use<>> {
        let events = self.parts.events.upgrade().ok_or_else(Error::stopped)?.subscribe();
        let behind = |_| Error::Overloaded {
            problem: "events were read too slowly, and some were missed; list the jobs again".into(),
        };
        let asker = self.origin.asker.clone();
        let events = BroadcastStream::new(events)
            .map(move |row| row.map(|row| shown_to(asker.as_deref(), row.job.clone())).map_err(behind));
        Ok(events.chain(futures::stream::iter([Err(Error::stopped())])))
    }
}
