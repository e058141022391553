//! `headlet.v1.Jobs`.

use std::time::Duration;

use tonic::Request;

use super::{answer, streamed};
use crate::agent::Agent;
use crate::model::calls::Prune;
use crate::model::ids::{JobId, JobRef};
use crate::model::rerun::Rerun;
use crate::wire::convert::each;
use crate::wire::{Answer, Streamed, proto};

#[tonic::async_trait]
impl proto::jobs_server::Jobs for Agent {
    type EventsStream = Streamed<proto::Job>;
    type SummariesStream = Streamed<proto::SummaryBatch>;
    type LogsStream = Streamed<proto::LogPart>;

    async fn submit(&self, request: Request<proto::JobSpec>) -> Answer<proto::Submitted> {
        answer(self.submit(request.into_inner().try_into()?).await)
    }

    async fn get(&self, request: Request<proto::JobRef>) -> Answer<proto::Job> {
        answer(self.job(request.into_inner()).await)
    }

    async fn find(&self, request: Request<proto::JobName>) -> Answer<proto::JobRef> {
        answer(Agent::find(self, &request.get_ref().name).await.map(JobRef::from))
    }

    async fn processes(&self, request: Request<proto::JobRef>) -> Answer<proto::ProcessList> {
        let found = Agent::processes(self, request.into_inner()).await;
        answer(found.map(|processes| proto::ProcessList { processes: each(processes) }))
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Answer<proto::Page> {
        answer(self.list(request.into_inner().try_into()?).await)
    }

    async fn summaries(&self, request: Request<proto::ListRequest>) -> Answer<Self::SummariesStream> {
        streamed(self.summaries(request.into_inner().try_into()?))
    }

    async fn wait(&self, request: Request<proto::JobRef>) -> Answer<proto::Job> {
        answer(self.wait(request.into_inner()).await)
    }

    async fn wait_idle(&self, _: Request<proto::WaitIdleRequest>) -> Answer<proto::Empty> {
        answer(self.wait_idle().await)
    }

    async fn cancel(&self, request: Request<proto::CancelRequest>) -> Answer<proto::JobList> {
        let proto::CancelRequest { jobs, all, grace_us } = request.into_inner();
        let grace = grace_us.map(Duration::from_micros);
        let jobs = match all {
            true => self.cancel_all(grace).await,
            false => self.cancel_many(jobs, grace).await,
        };
        answer(jobs.map(|jobs| proto::JobList { jobs: each(jobs) }))
    }

    async fn rerun(&self, request: Request<proto::RerunRequest>) -> Answer<proto::Submitted> {
        let proto::RerunRequest { job, failed_only, secrets } = request.into_inner();
        answer(
            self.rerun(
                job.unwrap_or_default(),
                Rerun { failed_only, secrets: secrets.unwrap_or_default().try_into()? },
            )
            .await,
        )
    }

    async fn set_priority(&self, request: Request<proto::SetPriorityRequest>) -> Answer<proto::Empty> {
        answer(self.set_priority(JobId(request.get_ref().id), request.get_ref().priority).await)
    }

    async fn events(&self, _: Request<proto::EventsRequest>) -> Answer<Self::EventsStream> {
        streamed(self.events().await?)
    }

    async fn logs(&self, request: Request<proto::LogsRequest>) -> Answer<Self::LogsStream> {
        let proto::LogsRequest { job, query } = request.into_inner();
        streamed(self.log(job.unwrap_or_default(), query.unwrap_or_default().into()))
    }

    async fn prune(&self, request: Request<proto::PruneRequest>) -> Answer<proto::Pruned> {
        let proto::PruneRequest { older_than_us, snapshots } = request.into_inner();
        answer(self.prune(Prune { older_than: Duration::from_micros(older_than_us), snapshots }).await)
    }
}
