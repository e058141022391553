//! Who is waiting for which job.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Until;
use crate::actors::Reply;
use crate::model::ids::JobRef;
use crate::model::job::Job;
use crate::model::plan::Row;

type Watcher = (Until, Reply<Option<Job>>);

#[derive(Default)]
pub struct Watchers {
    by_job: BTreeMap<JobRef, Vec<Watcher>>,
    for_idle: Vec<Reply<()>>,
}

impl Watchers {
    pub fn add(&mut self, job: JobRef, until: Until, reply: Reply<Option<Job>>) {
        let watchers = self.by_job.entry(job).or_default();
        // Clearing out only when the list is full keeps the cost constant on average.
        if watchers.len() == watchers.capacity() {
            watchers.retain(|(_, reply)| !reply.is_closed());
        }
        watchers.push((until, reply));
    }

    pub fn add_for_idle(&mut self, reply: Reply<()>) {
        self.for_idle.retain(|reply| !reply.is_closed());
        self.for_idle.push(reply);
    }

    /// Whether anyone waits for this job, or for the queue to empty.
    pub fn include(&self, job: JobRef) -> bool {
        !self.for_idle.is_empty() || self.by_job.contains_key(&job) || self.by_job.contains_key(&job.id.into())
    }

    pub fn job_changed(&mut self, job: &Job) {
        if let Some(watchers) = self.by_job.get_mut(&job.reference()) {
            for (_, reply) in watchers.extract_if(.., |(until, _)| until.is_met(job)) {
                let _ = reply.send(Ok(Some(job.clone())));
            }
        }
        if job.state.is_final() {
            self.job_gone(job.reference());
        }
    }

    /// Sends whoever still waits for the job, or for its members, to the store.
    pub fn job_gone(&mut self, job: JobRef) {
        let last = job.member.map_or(job.id.member(u32::MAX), |_| job);
        self.send_to_store(job..=last, |_| true);
    }

    /// The same for the members that were cancelled as a range, and so have no row whose change would tell of it.
    pub fn ranges_cancelled(&mut self, whole: &Row, has_row: impl Fn(JobRef) -> bool) {
        for range in whole.cancelled.all() {
            self.send_to_store(whole.job.id.member(range.first)..=whole.job.id.member(range.last), |job| !has_row(job));
        }
    }

    fn send_to_store(&mut self, jobs: RangeInclusive<JobRef>, is_gone: impl Fn(JobRef) -> bool) {
        let left = self.by_job.extract_if(jobs, |&job, _| is_gone(job)).flat_map(|(_, watchers)| watchers);
        for (_, reply) in left {
            let _ = reply.send(Ok(None));
        }
    }

    pub fn queue_is_idle(&mut self) {
        for reply in self.for_idle.drain(..) {
            let _ = reply.send(Ok(()));
        }
    }
}
