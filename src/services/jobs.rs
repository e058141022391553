//! `headlet.v1.Jobs`.

use tonic::Request;

use super::{Api, answer, streamed};
use crate::model::ids::{JobId, JobRef};
use crate::model::rerun::Rerun;
use crate::wire::{Answer, Streamed, Wire, proto};

#[tonic::async_trait]
impl proto::jobs_server::Jobs for Api {
    type EventsStream = Streamed<proto::Job>;
    type SummariesStream = Streamed<proto::SummaryBatch>;
    type LogsStream = Streamed<proto::LogPart>;

    async fn submit(&self, request: Request<proto::JobSpec>) -> Answer<proto::Submitted> {
        let (agent, spec) = self.open(request)?;
        answer(agent.submit(Wire::decode(spec)?).await)
    }

    async fn get(&self, request: Request<proto::JobRef>) -> Answer<proto::Job> {
        let (agent, job) = self.open(request)?;
        answer(agent.job(JobRef::decode(job)?).await)
    }

    async fn find(&self, request: Request<proto::JobName>) -> Answer<proto::JobRef> {
        let (agent, asked) = self.open(request)?;
        answer(agent.find(&asked.name).await.map(JobRef::from))
    }

    async fn processes(&self, request: Request<proto::JobRef>) -> Answer<proto::ProcessList> {
        let (agent, job) = self.open(request)?;
        answer(agent.processes(JobRef::decode(job)?).await)
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Answer<proto::Page> {
        let (agent, listing) = self.open(request)?;
        answer(agent.list(Wire::decode(listing)?).await)
    }

    async fn summaries(&self, request: Request<proto::ListRequest>) -> Answer<Self::SummariesStream> {
        let (agent, listing) = self.open(request)?;
        streamed(agent.summaries(Wire::decode(listing)?))
    }

    async fn wait(&self, request: Request<proto::JobRef>) -> Answer<proto::Job> {
        let (agent, job) = self.open(request)?;
        answer(agent.wait(JobRef::decode(job)?).await)
    }

    async fn wait_idle(&self, request: Request<proto::WaitIdleRequest>) -> Answer<proto::Empty> {
        let (agent, _) = self.open(request)?;
        answer(agent.wait_idle().await)
    }

    async fn cancel(&self, request: Request<proto::CancelRequest>) -> Answer<proto::JobList> {
        let (agent, asked) = self.open(request)?;
        let grace = Wire::decode(asked.grace_us)?;
        if asked.all {
            return answer(agent.cancel_all(grace).await);
        }
        answer(agent.cancel_many(Vec::<JobRef>::decode(asked.jobs)?, grace).await)
    }

    async fn rerun(&self, request: Request<proto::RerunRequest>) -> Answer<proto::Submitted> {
        let (agent, asked) = self.open(request)?;
        let how = Rerun { failed_only: asked.failed_only, secrets: Wire::decode(asked.secrets.unwrap_or_default())? };
        answer(agent.rerun(JobRef::decode(asked.job.unwrap_or_default())?, how).await)
    }

    async fn set_priority(&self, request: Request<proto::SetPriorityRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.set_priority(JobId(asked.id), asked.priority).await)
    }

    async fn events(&self, request: Request<proto::EventsRequest>) -> Answer<Self::EventsStream> {
        let (agent, _) = self.open(request)?;
        streamed(agent.events().await?)
    }

    async fn logs(&self, request: Request<proto::LogsRequest>) -> Answer<Self::LogsStream> {
        let (agent, asked) = self.open(request)?;
        let query = Wire::decode(asked.query.unwrap_or_default())?;
        streamed(agent.log(JobRef::decode(asked.job.unwrap_or_default())?, query))
    }

    async fn prune(&self, request: Request<proto::PruneRequest>) -> Answer<proto::Pruned> {
        let (agent, which) = self.open(request)?;
        answer(agent.with_home(Wire::decode(which.home.clone())?).prune(Wire::decode(which)?).await)
    }
}
