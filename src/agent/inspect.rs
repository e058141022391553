//! The handle's calls that look more closely at jobs.

use super::Agent;
use crate::actors::metrics::Metrics;
use crate::model::calls::Filter;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobId, JobRef};
use crate::model::info::ProcessInfo;
use crate::model::job::Job;
use crate::model::limits;
use crate::model::summary::Summary;
use crate::model::text::some_of;
use crate::model::time::Timestamp;
use crate::process::tree;

impl Agent {
    /// The unfinished job with this name, or else the newest that had it.
    pub async fn find(&self, name: &str) -> Result<JobId> {
        let (wanted, owner) = (name.to_owned(), self.askers_uid());
        match &self.parts.store.read(move |database| database.named(&wanted, owner)).await?[..] {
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
        let worker = job.worker_pid;
        let describe = move || worker.map(|worker| tree::describe(worker, limits::PROCESSES_SHOWN)).unwrap_or_default();
        Ok(self.parts.lifecycle.api_runtime.spawn_blocking(describe).await?)
    }

    pub(crate) async fn latest(&self, filter: Filter, before: JobId, limit: usize) -> Result<Vec<Summary>> {
        let mut found = self.parts.store.read(move |database| database.latest(filter, before, limit)).await?;
        for stored in found.iter_mut().filter(|stored| !stored.state.is_final()) {
            self.parts.view.job(stored.reference()).inspect(|live| *stored = live.into());
        }
        Ok(found)
    }

    pub(crate) async fn ran_since(&self, since: Timestamp, limit: usize) -> Result<Vec<Job>> {
        let stored = self.parts.store.read(move |database| database.ran_since(since, limit)).await?;
        Ok(stored.into_iter().map(|job| self.parts.view.freshen(job)).collect())
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.parts.view.metrics
    }
}
