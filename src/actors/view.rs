//! The unfinished jobs, as last committed, for readers outside the actors. The supervisor alone writes here, so
//! that reading a status never queues behind scheduling. No guard leaves this file.

use std::sync::{Arc, PoisonError, RwLock};

use dashmap::DashMap;

use super::metrics::Metrics;
use crate::model::explain::{QueueState, with_reason};
use crate::model::ids::{AttemptId, JobRef, WorkerName};
use crate::model::job::Job;
use crate::model::plan::Row;

#[derive(Debug, Default)]
pub struct View {
    rows: DashMap<JobRef, Arc<Row>>,
    queue_state: RwLock<Arc<QueueState>>,
    pub(crate) metrics: Metrics,
}

impl View {
    /// The job, if it is unfinished and has a row. Otherwise the store knows.
    pub fn job(&self, job: JobRef) -> Option<Job> {
        self.row(job).map(|row| self.explained(row.job.clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Brings a job that was read from the store up to date.
    pub fn freshen(&self, stored: Job) -> Job {
        if stored.state.is_final() {
            return stored;
        }
        self.job(stored.reference()).unwrap_or_else(|| self.explained(stored))
    }

    /// Whether a job's stored row names this worker.
    pub fn names_worker(&self, name: WorkerName) -> bool {
        self.rows
            .iter()
            .any(|row| row.run.as_ref().and_then(|run| run.worker.as_ref()).is_some_and(|id| id.name == name))
    }

    /// The attempt that this job or member has in flight, once it has a worker.
    pub fn worker_of(&self, job: JobRef) -> Option<(AttemptId, WorkerName)> {
        let row = self.row(job)?;
        Some((AttemptId { job, number: row.job.attempts.len() as u32 }, row.run.as_ref()?.worker.as_ref()?.name))
    }

    /// Every plain job and member that has an attempt in flight, unless that waits in a lease.
    pub fn running(&self) -> Vec<Job> {
        self.rows
            .iter()
            .filter(|row| row.run.as_ref().is_some_and(|run| !run.is_following))
            .map(|row| row.job.clone())
            .collect()
    }

    /// Every unfinished job and member that has started.
    pub fn begun(&self) -> Vec<Job> {
        self.rows.iter().filter(|row| row.job.started_at.is_some()).map(|row| row.job.clone()).collect()
    }

    fn with_queue_state<T>(&self, read: impl FnOnce(&QueueState) -> T) -> T {
        read(&self.queue_state.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn row(&self, job: JobRef) -> Option<Arc<Row>> {
        self.rows.get(&job).map(|row| Arc::clone(&row))
    }

    pub(super) fn insert(&self, row: Arc<Row>) {
        self.rows.insert(row.job.reference(), row);
    }

    pub(super) fn remove(&self, job: JobRef) {
        self.rows.remove(&job);
    }

    pub(super) fn set_queue_state(&self, queue_state: Arc<QueueState>) {
        *self.queue_state.write().unwrap_or_else(PoisonError::into_inner) = queue_state;
    }

    fn explained(&self, job: Job) -> Job {
        let find = |member| self.row(member).map(|row| row.job.clone());
        match job.is_waiting().then(|| self.row(job.id.into())).flatten() {
            Some(whole) => self.with_queue_state(|queue_state| with_reason(job, &whole, queue_state, find)),
            None => job,
        }
    }
}
