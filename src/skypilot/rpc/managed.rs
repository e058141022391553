//! `managed_jobs.v1.ManagedJobsService`, over headlet's own jobs.

use std::time::Duration;

use tonic::Request;

use super::answer;
use super::proto::managed::cancel_jobs_request::CancellationCriteria as Criteria;
use super::proto::managed::managed_jobs_service_server::ManagedJobsService;
use super::proto::managed::*;
use super::tail::Out;
use crate::model::calls::{Filter, Listing};
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::job::{Job, JobKind, JobState};
use crate::skypilot::Skylet;
use crate::skypilot::controller::relay::MANAGED_JOBS;
use crate::skypilot::model::job::{NOT_FOUND, Status};
use crate::skypilot::model::managed::{INFRA, Managed, Query, Table, WORKSPACE, status};
use crate::skypilot::model::transcript::Transcript;
use crate::skypilot::node::{now, seconds};
use crate::skypilot::placement::sky_id;
use crate::store::logs::LogQuery;
use crate::wire::{Answer, Streamed};

#[tonic::async_trait]
impl ManagedJobsService for Skylet {
    type StreamLogsStream = Streamed<StreamLogsResponse>;

    async fn get_version(&self, request: Request<GetVersionRequest>) -> Answer<GetVersionResponse> {
        if let Some(answer) = self.as_controller(MANAGED_JOBS, "GetVersion", &request).await {
            return answer;
        }
        answer(Ok(GetVersionResponse { controller_version: self.node.runtime.protocol_version().to_string() }))
    }

    async fn get_job_table(&self, request: Request<GetJobTableRequest>) -> Answer<GetJobTableResponse> {
        if let Some(answer) = self.as_controller(MANAGED_JOBS, "GetJobTable", &request).await {
            return answer;
        }
        answer(self.table(query(request.into_inner())).await)
    }

    async fn get_all_job_ids_by_name(
        &self,
        request: Request<GetAllJobIdsByNameRequest>,
    ) -> Answer<GetAllJobIdsByNameResponse> {
        if let Some(answer) = self.as_controller(MANAGED_JOBS, "GetAllJobIdsByName", &request).await {
            return answer;
        }
        let name = request.into_inner().job_name;
        let ids = self.managed_ids(Filter::All, |job| name.is_none() || job.name == name).await;
        answer(ids.map(|ids| GetAllJobIdsByNameResponse { job_ids: ids.iter().map(|id| id.0 as i64).collect() }))
    }

    async fn cancel_jobs(&self, request: Request<CancelJobsRequest>) -> Answer<CancelJobsResponse> {
        if let Some(answer) = self.as_controller(MANAGED_JOBS, "CancelJobs", &request).await {
            return answer;
        }
        answer(self.cancel_managed(request.into_inner()).await.map(|message| CancelJobsResponse { message }))
    }

    async fn stream_logs(&self, request: Request<StreamLogsRequest>) -> Answer<Self::StreamLogsStream> {
        if self.is_controller().await {
            // As with skylet, clients read a controller's logs over SSH.
            return Err(tonic::Status::unimplemented("StreamLogs is not implemented"));
        }
        let skylet = self.clone();
        let message = |log_line, exit_code| StreamLogsResponse { log_line, exit_code };
        answer(Ok(Out::stream(message, |out| async move { skylet.send_log(request.into_inner(), out).await })))
    }
}

/// Ray drivers are the cluster's jobs, and replicas are their service's.
fn is_managed(job: &Job) -> bool {
    sky_id(job).is_none() && job.service().is_none()
}

impl Skylet {
    /// The newest first.
    async fn managed_ids(&self, filter: Filter, wanted: impl Fn(&Job) -> bool) -> Result<Vec<JobId>> {
        let mut ids = Vec::new();
        self.agent
            .each_job(Listing::of(filter), |job| ids.extend((is_managed(&job) && wanted(&job)).then_some(job.id)))
            .await?;
        ids.reverse();
        Ok(ids)
    }

    async fn table(&self, query: Query) -> Result<GetJobTableResponse> {
        let mut table = Table::default();
        let mut listing = Some(Listing::of(Filter::All));
        while let Some(asked) = listing {
            let page = self.agent.list(asked.clone()).await?;
            for job in page.jobs.into_iter().filter(is_managed) {
                let tasks = match job.kind {
                    JobKind::Serial | JobKind::Parallel => self.agent.list(Listing::members(job.id)).await?.jobs,
                    _ => vec![job.clone()],
                };
                table.offer(&query, Managed { job, tasks });
            }
            listing = page.next.map(|after| Listing { after: Some(after), ..asked });
        }
        Ok(GetJobTableResponse {
            jobs: table.page(&query).flat_map(|found| found.tasks.iter().map(|task| row(&found.job, task))).collect(),
            total: table.matching_jobs as i32,
            total_no_filter: table.all_tasks as i32,
            status_counts: table.status_counts.iter().map(|(name, count)| (name.to_string(), *count as i32)).collect(),
            infra_match_applied: true,
            // No job of headlet's launches another, so each is its whole tree.
            include_tree_applied: self.node.runtime.protocol_version() > 42,
            infra_options: (table.all_tasks > 0).then(|| INFRA.into()).into_iter().collect(),
        })
    }

    /// Returns what the client prints.
    async fn cancel_managed(&self, request: CancelJobsRequest) -> Result<String> {
        let criteria = request.cancellation_criteria.as_ref();
        let criteria =
            criteria.ok_or_else(|| Error::invalid("say which jobs to cancel: ids, a name, a pool or all"))?;
        let wanted = |job: &Job| match criteria {
            // No job of headlet's has a user hash.
            Criteria::AllUsers(all) => *all,
            Criteria::JobIds(JobIds { ids }) => ids.contains(&(job.id.0 as i64)),
            Criteria::JobName(name) => job.name.as_ref() == Some(name),
            Criteria::PoolName(name) => job.pool() == Some(name),
        };
        let ids = self.managed_ids(Filter::Unfinished, wanted).await?;
        let listed = ids.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let subject =
            if ids.len() == 1 { format!("Job with ID {listed} is") } else { format!("Jobs with IDs {listed} are") };
        Ok(match (criteria, ids.len()) {
            (Criteria::AllUsers(false), _) if request.user_hash.is_none() => {
                return Err(Error::invalid("user_hash is required when all_users is false"));
            }
            (Criteria::JobName(name), 0) => format!("No running job found with name '{name}'."),
            (Criteria::PoolName(name), 0) => format!("No running job found in pool '{name}'."),
            (_, 0) => "No job to cancel.".into(),
            // Clients know a failure by these first words.
            (Criteria::JobName(name), 2..) => format!("Multiple jobs found with name '{name}'. Cancel by id: {listed}"),
            _ if ![WORKSPACE, ""].contains(&request.current_workspace.as_str()) => {
                format!("No job to cancel. {subject} skipped, being in the workspace '{WORKSPACE}'.")
            }
            _ => {
                let grace = request.graceful_timeout.and_then(|limit| limit.try_into().ok()).map(Duration::from_secs);
                let jobs = ids.into_iter().map(Into::into).collect();
                self.agent.order_cancel(Some(jobs), grace.filter(|_| request.graceful())).await?;
                format!("{subject} scheduled to be cancelled.")
            }
        })
    }

    async fn send_log(&self, request: StreamLogsRequest, out: Out<StreamLogsResponse>) -> Result<i32> {
        let found = match request.job_id {
            Some(id) => id.try_into().ok().map(JobId),
            None => {
                let is_named = |job: &Job| request.job_name.is_none() || job.name == request.job_name;
                self.managed_ids(Filter::All, is_named).await?.first().copied()
            }
        };
        let job = match self.agent.record(found.unwrap_or_default().into()).await {
            Ok(job) if is_managed(&job) => job,
            Ok(_) | Err(Error::UnknownJob { .. }) => {
                return out
                    .say("Managed job not found (see `headlet queue --all`).\n".into())
                    .await
                    .map(|()| NOT_FOUND);
            }
            Err(error) => return Err(error),
        };
        if request.controller {
            // There is no controller, so this is what the agent has to say about the job.
            let ended = if request.follow { self.agent.wait(job.id).await? } else { job.clone() };
            let attempts = (1..).zip(&ended.attempts).map(|(number, attempt)| {
                format!(
                    "Attempt {number}, {}: {}\n",
                    attempt.started_at,
                    attempt.reason.as_deref().unwrap_or(attempt.state.as_str())
                )
            });
            out.say(attempts.collect()).await?;
        } else {
            let tail = request.tail.and_then(|lines| lines.try_into().ok()).filter(|&lines| lines > 0);
            let log = self.agent.log(job.id, LogQuery { follow: request.follow, tail, ..LogQuery::default() });
            out.relay(log, Transcript::new(true, false)).await?;
        }
        let job = self.agent.record(job.id.into()).await?;
        let ended = match job.state {
            state if !state.is_final() => return Ok(0),
            JobState::Succeeded => Status::Succeeded,
            JobState::Cancelled | JobState::Skipped => Status::Cancelled,
            _ => Status::Failed,
        };
        out.say_finished(status(&job)).await.map(|()| ended.exit_code())
    }
}

fn query(request: GetJobTableRequest) -> Query {
    let excludes =
        |all: &str, part: &Option<String>| part.as_ref().is_some_and(|part| !all.contains(&part.to_lowercase()));
    let micros = |seconds: f64| (seconds * 1e6) as u64;
    let count = |number: i32| number.try_into().unwrap_or(0);
    Query {
        skip_finished: request.skip_finished,
        matches_nothing: excludes(WORKSPACE, &request.workspace_match)
            || excludes(INFRA, &request.infra_match)
            || request.accessible_workspaces.is_some_and(|list| !list.workspaces.iter().any(|name| name == WORKSPACE))
            || (request.user_hashes.is_some() && !request.show_jobs_without_user_hash),
        ids: request.job_ids.map(|list| list.ids),
        name_part: request.name_match.filter(|part| !part.is_empty()),
        pool_part: request.pool_match.filter(|part| !part.is_empty()),
        statuses: request.statuses.map(|list| list.statuses),
        submitted: (request.submitted_after.map(micros), request.submitted_before.map(micros)),
        page: request.limit.map(|size| (count(request.page.unwrap_or(1)), count(size))),
    }
}

fn row(job: &Job, task: &Job) -> ManagedJobInfo {
    let name = job.name.clone().unwrap_or_else(|| "-".into());
    let resources = format!("1x[{}]", task.resources);
    let start_at = task.started_at.map(seconds);
    let end_at = task.ended_at.map(seconds);
    let schedule_state = match job.state {
        JobState::Pending if job.attempts.is_empty() => ManagedJobScheduleState::Waiting,
        JobState::Pending => ManagedJobScheduleState::AliveBackoff,
        state if state.is_final() => ManagedJobScheduleState::Done,
        _ => ManagedJobScheduleState::Alive,
    };
    let array = task.members.filter(|_| task.kind == JobKind::Array);
    let gpus =
        task.resources.wanted_gpus().map(|gpus| (gpus.model().unwrap_or("GPU").into(), gpus.count().as_f64() as f32));
    ManagedJobInfo {
        job_id: job.id.0 as i64,
        task_id: task.member.unwrap_or(0).into(),
        task_name: task.name.clone().unwrap_or_else(|| name.clone()),
        job_name: name,
        job_duration: start_at.map_or(0.0, |start| (end_at.unwrap_or_else(now) - start).max(0.0)),
        workspace: Some(WORKSPACE.into()),
        status: ManagedJobStatus::from_str_name(&format!("MANAGED_JOB_STATUS_{}", status(task)))
            .unwrap_or_default()
            .into(),
        schedule_state: schedule_state.into(),
        cluster_resources: resources.clone(),
        cluster_resources_full: resources.clone(),
        resources,
        cloud: "-".into(),
        region: "-".into(),
        infra: INFRA.into(),
        accelerators: gpus.into_iter().collect(),
        recovery_count: task.attempts.len().saturating_sub(1) as i32,
        details: task.reason.clone(),
        failure_reason: task.reason.clone().filter(|_| task.state.is_failure()),
        submitted_at: Some(seconds(task.submitted_at)),
        start_at,
        end_at,
        entrypoint: Some(task.command.clone()),
        pool: job.pool().map(Into::into),
        labels: job.labels.clone().into_iter().collect(),
        is_batch: array.map(|_| true),
        batch_total_batches: array.map(|counts| counts.total() as i32),
        batch_completed_batches: array.map(|counts| counts.finished() as i32),
        ..ManagedJobInfo::default()
    }
}
