//! headlet's own jobs, seen as SkyPilot's managed jobs: which of them a query wants.

use std::collections::{HashMap, VecDeque};

use crate::model::job::{Job, JobState};

pub const WORKSPACE: &str = "default";
/// Where every one of them runs.
pub const INFRA: &str = "headlet";

/// The name of the task's `ManagedJobStatus`.
pub fn status(task: &Job) -> &'static str {
    match task.state {
        JobState::Pending if task.attempts.is_empty() => "PENDING",
        JobState::Pending => "RECOVERING",
        JobState::SettingUp => "STARTING",
        JobState::Running => "RUNNING",
        JobState::Cancelling => "CANCELLING",
        JobState::Succeeded => "SUCCEEDED",
        JobState::Cancelled | JobState::Skipped => "CANCELLED",
        JobState::FailedSetup => "FAILED_SETUP",
        JobState::Failed | JobState::TimedOut | JobState::Lost => "FAILED",
    }
}

/// A job with the rows that it has in the table: a pipeline's tasks, or else itself.
#[derive(Debug, Clone)]
pub struct Managed {
    pub job: Job,
    pub tasks: Vec<Job>,
}

/// `None` lets everything through, and an empty list nothing.
#[derive(Debug, Default)]
pub struct Query {
    pub skip_finished: bool,
    /// What is the same for every job, such as the workspace, has ruled them all out.
    pub matches_nothing: bool,
    pub ids: Option<Vec<i64>>,
    pub name_part: Option<String>,
    pub pool_part: Option<String>,
    pub statuses: Option<Vec<String>>,
    /// In microseconds since the epoch.
    pub submitted: (Option<u64>, Option<u64>),
    /// Its number, from 1, and its size.
    pub page: Option<(usize, usize)>,
}

impl Query {
    fn accepts(&self, job: &Job) -> bool {
        let holds = |text: Option<&str>, part: &Option<String>| {
            part.as_ref().is_none_or(|part| text.is_some_and(|text| text.to_lowercase().contains(&part.to_lowercase())))
        };
        let at = job.submitted_at.as_micros();
        let (after, before) = self.submitted;
        !(self.matches_nothing || (self.skip_finished && job.state.is_final()))
            && self.ids.as_ref().is_none_or(|ids| ids.contains(&(job.id.0 as i64)))
            && holds(job.name.as_deref(), &self.name_part)
            && holds(job.pool(), &self.pool_part)
            && (after.unwrap_or(0)..=before.unwrap_or(u64::MAX)).contains(&at)
    }
}

/// The answer to a query, gathered from the oldest job to the newest.
#[derive(Debug, Default)]
pub struct Table {
    /// The newest first, and no more than reach the end of the page.
    found: VecDeque<Managed>,
    pub matching_jobs: usize,
    pub all_tasks: usize,
    /// Of the tasks that match, whatever their status.
    pub status_counts: HashMap<&'static str, usize>,
}

impl Table {
    pub fn offer(&mut self, query: &Query, mut managed: Managed) {
        self.all_tasks += managed.tasks.len();
        if !query.accepts(&managed.job) {
            return;
        }
        for task in &managed.tasks {
            *self.status_counts.entry(status(task)).or_default() += 1;
        }
        let is_wanted =
            |task: &Job| query.statuses.as_ref().is_none_or(|all| all.iter().any(|one| one == status(task)));
        managed.tasks.retain(is_wanted);
        if !managed.tasks.is_empty() {
            self.matching_jobs += 1;
            self.found.push_front(managed);
            self.found.truncate(query.page.map_or(usize::MAX, |(number, size)| number.saturating_mul(size)));
        }
    }

    pub fn page(&self, query: &Query) -> impl Iterator<Item = &Managed> {
        self.found.iter().skip(query.page.map_or(0, |(number, size)| number.saturating_sub(1).saturating_mul(size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ids::JobId;

    #[test]
    fn pages_count_jobs_and_the_counts_ignore_the_status_filter() {
        let query = Query { statuses: Some(vec!["SUCCEEDED".into()]), page: Some((2, 2)), ..Query::default() };
        let mut table = Table::default();
        for id in 1..=10 {
            let state = if id % 2 == 0 { JobState::Succeeded } else { JobState::Failed };
            let job = Job { id: JobId(id), state, ..Job::default() };
            table.offer(&query, Managed { tasks: vec![job.clone(); 2], job });
        }
        assert_eq!(table.page(&query).map(|found| found.job.id.0).collect::<Vec<_>>(), [6, 4]);
        assert_eq!((table.matching_jobs, table.all_tasks, table.status_counts["FAILED"]), (5, 20, 10));
    }
}
