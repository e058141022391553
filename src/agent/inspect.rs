//! The handle's calls that look more closely at jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Agent;
use crate::actors::metrics::Metrics;
use crate::actors::supervisor::Upkeep;
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{AttemptId, JobId, JobRef};
use crate::model::info::ProcessInfo;
use crate::model::job::Job;
use crate::model::limits;
use crate::model::text::some_of;
use crate::model::time::Timestamp;
use crate::process::patience::Patience;
use crate::process::{identity, tree};

/// Reading one waits for the process's memory, which a hung file system or driver can keep locked.
const COMMAND_LINES: Patience = Patience::seconds(5, "one that is stuck in the kernel");

impl Agent {
    /// The unfinished job with this name, or else the newest that had it.
    pub async fn find(&self, name: &str) -> Result<JobId> {
        let (wanted, owner) = (name.to_owned(), self.askers_key());
        match &self.read(move |database| database.named(&wanted, owner)).await?[..] {
            [] => Err(Error::invalid(format_args!(
                "no job has the id or name {name:?}; `headlet queue --all` lists them"
            ))),
            [only] => Ok(only.id),
            several => {
                let ids = some_of(several.iter().map(|job| job.id));
                Err(Error::invalid(format_args!("several unfinished jobs are named {name:?} ({ids}); use an id")))
            }
        }
    }

    /// A running job's processes on this machine, each before its children.
    pub async fn processes(&self, job: impl Into<JobRef>) -> Result<Vec<ProcessInfo>> {
        let job = self.record(job.into()).await?;
        self.check_reader(&job)?;
        // An element that waits in a lease has a worker, whose processes are another's.
        let worker = job.worker_pid.filter(|_| job.started_at.is_some());
        let describe = move || worker.map(|worker| tree::describe(worker, limits::PROCESSES_SHOWN)).unwrap_or_default();
        self.parts.lifecycle.api_runtime.spawn(COMMAND_LINES.blocking(describe)).await?.doing("list its processes")
    }

    /// What each one's present attempt has used. Its worker adds that up only at its end.
    pub(super) async fn cpu_times_so_far(&self, jobs: &[Job]) -> Result<Vec<Duration>> {
        let workers = Vec::from_iter(jobs.iter().map(|job| job.worker_pid.filter(|_| job.pid.is_some())));
        if workers.iter().all(Option::is_none) {
            return Ok(vec![Duration::ZERO; jobs.len()]);
        }
        let add_up = move || {
            let tree = tree::Tree::now();
            let below = |worker: Option<i32>| {
                let processes = worker.into_iter().flat_map(|worker| tree.descendants(worker));
                let stats = processes.filter_map(|process| identity::stat(process.pid));
                let ticks: u64 =
                    stats.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs()).sum();
                Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
            };
            workers.into_iter().map(below).collect()
        };
        Ok(self.parts.lifecycle.api_runtime.spawn_blocking(add_up).await?)
    }

    pub(super) async fn cpu_time_so_far(&self, job: &Job) -> Result<Duration> {
        Ok(self.cpu_times_so_far(std::slice::from_ref(job)).await?.into_iter().sum())
    }

    /// Tells the scheduler what the running attempts have really used.
    pub(crate) async fn read_meters(&self) -> Result<()> {
        let mut running = self.running();
        running.retain(|job| job.pid.is_some());
        if !running.is_empty() {
            let attempts =
                running.iter().map(|job| AttemptId { job: job.reference(), number: job.attempts.len() as u32 });
            let readings = attempts.zip(self.cpu_times_so_far(&running).await?).collect();
            self.parts.supervisor.do_send(Upkeep::Metered(readings));
        }
        Ok(())
    }

    /// What runs now, and up to about `limit` jobs and members that have run since then.
    pub(crate) async fn ran_since(&self, since: Timestamp, limit: usize) -> Result<(Vec<Job>, bool)> {
        let stored = self.read(move |database| database.ran_since(since, limit)).await?;
        let is_cut = stored.len() == limit;
        let stored = stored.into_iter().map(|job| self.parts.view.freshen(job));
        let all: BTreeMap<JobRef, Job> = stored.chain(self.running()).map(|job| (job.reference(), job)).collect();
        Ok((all.into_values().collect(), is_cut))
    }

    pub(crate) fn running(&self) -> Vec<Job> {
        self.parts.view.running()
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.parts.view.metrics
    }
}
