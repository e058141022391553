//! `jobs.v1.JobsService`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tonic::{Request, Status as Refusal};

use super::proto::jobs::jobs_service_server::JobsService;
use super::proto::jobs::*;
use super::{answer, tail};
use crate::model::error::{Doing, Error, Result};
use crate::skypilot::Skylet;
use crate::skypilot::controller::relay::JOBS;
use crate::skypilot::files::NewJob;
use crate::skypilot::model::job::{SkyJob, Status, driver_command};
use crate::wire::{Answer, Streamed};

/// On UNIMPLEMENTED a client does the same over SSH, in Python's own databases.
const FOR_PYTHON: &str = "managed jobs are registered by SkyPilot's Python";

#[tonic::async_trait]
impl JobsService for Skylet {
    type TailLogsStream = Streamed<TailLogsResponse>;

    async fn add_job(&self, request: Request<AddJobRequest>) -> Answer<AddJobResponse> {
        let AddJobRequest { job_name, username, run_timestamp, resources_str, metadata } = request.into_inner();
        let name = job_name.unwrap_or("-".into());
        let metadata = if metadata.is_empty() { "{}".into() } else { metadata };
        let new = NewJob { name, user: username, run_timestamp, resources: resources_str, metadata };
        let added = self.blocking(move |skylet| skylet.jobs.add(&new)).await;
        answer(added.map(|(job_id, log_dir)| AddJobResponse { job_id, log_dir }))
    }

    async fn queue_job(&self, request: Request<QueueJobRequest>) -> Answer<QueueJobResponse> {
        let request = request.into_inner();
        if request.managed_job.is_some() && self.node.runtime.registers_managed_jobs {
            return Err(Refusal::unimplemented(FOR_PYTHON));
        }
        answer(self.change(move |skylet| skylet.queue(&request)).await.map(|()| QueueJobResponse {}))
    }

    async fn update_status(&self, _: Request<UpdateStatusRequest>) -> Answer<UpdateStatusResponse> {
        answer(self.bridge.sweep().await.map(|()| UpdateStatusResponse {}))
    }

    async fn get_job_queue(&self, request: Request<GetJobQueueRequest>) -> Answer<GetJobQueueResponse> {
        let GetJobQueueRequest { user_hash, all_jobs } = request.into_inner();
        let jobs = self.blocking(move |skylet| skylet.jobs.of_user(user_hash.as_deref(), all_jobs)).await;
        answer(jobs.map(|jobs| GetJobQueueResponse { jobs: jobs.into_iter().rev().map(Into::into).collect() }))
    }

    async fn cancel_jobs(&self, request: Request<CancelJobsRequest>) -> Answer<CancelJobsResponse> {
        let request = request.into_inner();
        let cancelled = self.change(move |skylet| skylet.cancel(request)).await;
        answer(cancelled.map(|cancelled_job_ids| CancelJobsResponse { cancelled_job_ids }))
    }

    async fn fail_all_in_progress_jobs(
        &self,
        _: Request<FailAllInProgressJobsRequest>,
    ) -> Answer<FailAllInProgressJobsResponse> {
        answer(self.change(|skylet| skylet.jobs.fail_unfinished()).await.map(|()| FailAllInProgressJobsResponse {}))
    }

    async fn tail_logs(&self, request: Request<TailLogsRequest>) -> Answer<Self::TailLogsStream> {
        answer(Ok(tail::logs(self.clone(), request.into_inner())))
    }

    async fn get_job_status(&self, request: Request<GetJobStatusRequest>) -> Answer<GetJobStatusResponse> {
        let status = |(id, job): (i64, Option<SkyJob>)| (id, job.map_or(0, |job| on_the_wire(job.status)));
        let jobs = self.these_or_latest(request.into_inner().job_ids).await;
        answer(jobs.map(|jobs| GetJobStatusResponse { job_statuses: jobs.into_iter().map(status).collect() }))
    }

    async fn get_job_submitted_timestamp(
        &self,
        request: Request<GetJobSubmittedTimestampRequest>,
    ) -> Answer<GetJobSubmittedTimestampResponse> {
        let job = self.known_job(request.into_inner().job_id).await;
        answer(job.map(|job| GetJobSubmittedTimestampResponse { timestamp: job.submitted_at as f32 }))
    }

    async fn get_job_ended_timestamp(
        &self,
        request: Request<GetJobEndedTimestampRequest>,
    ) -> Answer<GetJobEndedTimestampResponse> {
        let end = |job: SkyJob| job.end_at.ok_or_else(|| Error::invalid(format_args!("job {} has not ended", job.id)));
        let ended = self.known_job(request.into_inner().job_id).await.and_then(end);
        answer(ended.map(|time| GetJobEndedTimestampResponse { timestamp: time as f32 }))
    }

    async fn get_log_dirs_for_jobs(
        &self,
        request: Request<GetLogDirsForJobsRequest>,
    ) -> Answer<GetLogDirsForJobsResponse> {
        let folder = |(id, job): (i64, Option<SkyJob>)| Some((id, job?.log_dir));
        let jobs = self.these_or_latest(request.into_inner().job_ids).await;
        answer(jobs.map(|jobs| GetLogDirsForJobsResponse { job_log_dirs: jobs.into_iter().flat_map(folder).collect() }))
    }

    async fn get_job_exit_codes(&self, request: Request<GetJobExitCodesRequest>) -> Answer<GetJobExitCodesResponse> {
        let job = self.job_or_latest(request.into_inner().job_id).await;
        answer(job.map(|job| GetJobExitCodesResponse { exit_codes: job.map(|job| job.exit_codes).unwrap_or_default() }))
    }

    async fn set_job_info_without_job_id(
        &self,
        request: Request<SetJobInfoWithoutJobIdRequest>,
    ) -> Answer<SetJobInfoWithoutJobIdResponse> {
        if let Some(answer) = self.as_controller(JOBS, "SetJobInfoWithoutJobId", &request).await {
            return answer;
        }
        Err(Refusal::unimplemented(FOR_PYTHON))
    }
}

impl Skylet {
    /// The change stands once it is in `jobs.db`. If the bridge cannot act on it now, it tries again.
    async fn change<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        let changed = self.blocking(work).await?;
        let _ = self.bridge.catch_up().await;
        Ok(changed)
    }

    fn queue(&self, request: &QueueJobRequest) -> Result<()> {
        if request.script_path.is_empty() || request.remote_log_dir.is_empty() {
            return Err(Error::invalid("QueueJob needs script_path and remote_log_dir"));
        }
        // A client that is unsure of an answer calls again, and the files may be in use by then.
        let Some(row) = self.jobs.lock(request.job_id)?.filter(|row| row.job.may_be_queued()) else { return Ok(()) };
        let script = self.node.expand(&request.script_path);
        let log = self.node.expand(&request.remote_log_dir).join("run.log");
        let touch = |log: &Path| File::options().append(true).create(true).open(log).map(drop);
        create(&log, touch)?;
        if let Some(program) = &request.codegen {
            let executable = fs::Permissions::from_mode(0o755);
            create(&script, |path| fs::write(path, program).and_then(|()| fs::set_permissions(path, executable)))?;
        }
        let enters_workdir = self.node.runtime.enters_workdir;
        let python = self.node.python_words();
        row.queue(&driver_command(
            row.job.id,
            enters_workdir,
            &python,
            &script.to_string_lossy(),
            &log.to_string_lossy(),
        ))
    }

    /// The newest first, so that no cancel lets a job start that is about to be cancelled.
    fn cancel(&self, CancelJobsRequest { job_ids, cancel_all, user_hash }: CancelJobsRequest) -> Result<Vec<i64>> {
        let active = if cancel_all { self.jobs.of_user(user_hash.as_deref(), false)? } else { Vec::new() };
        let ids: BTreeSet<i64> = active.iter().map(|job| job.id).chain(job_ids).collect();
        let mut cancelled = Vec::new();
        for id in ids.into_iter().rev() {
            if let Some(mut row) = self.jobs.lock(id)?.filter(|row| row.job.status.is_active()) {
                row.end(Status::Cancelled)?;
                cancelled.push(id);
            }
        }
        Ok(cancelled)
    }

    pub(super) async fn job_or_latest(&self, id: Option<i64>) -> Result<Option<SkyJob>> {
        self.blocking(move |skylet| skylet.jobs.job_or_latest(id)).await
    }

    async fn known_job(&self, id: Option<i64>) -> Result<SkyJob> {
        let unknown = || id.map_or("no job has been submitted".into(), |id| format!("job {id} not found"));
        self.job_or_latest(id).await?.ok_or_else(|| Error::invalid(unknown()))
    }

    async fn these_or_latest(&self, ids: Vec<i64>) -> Result<Vec<(i64, Option<SkyJob>)>> {
        let read = move |skylet: &Self| match ids.is_empty() {
            true => Ok(skylet.jobs.job_or_latest(None)?.map(|job| (job.id, Some(job))).into_iter().collect()),
            false => ids.into_iter().map(|id| Ok((id, skylet.jobs.job(id)?))).collect(),
        };
        self.blocking(read).await
    }
}

fn create(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let folder = path.parent().map(fs::create_dir_all).transpose();
    folder.and_then(|_| write(path)).doing(format_args!("write {}", path.display()))
}

fn on_the_wire(status: Status) -> i32 {
    status as i32 + 1
}

impl From<SkyJob> for JobInfo {
    fn from(job: SkyJob) -> Self {
        Self {
            job_id: job.id,
            job_name: job.name,
            username: job.user,
            submitted_at: job.submitted_at,
            status: on_the_wire(job.status),
            // Not where the log is, but what skylet answers.
            log_path: format!("~/sky_logs/{}", job.run_timestamp),
            run_timestamp: job.run_timestamp,
            start_at: job.start_at,
            end_at: job.end_at,
            resources: job.resources,
            pid: Some(job.pid.into()),
            metadata: job.metadata,
        }
    }
}
