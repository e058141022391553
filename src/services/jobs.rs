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
        let (agent, asked) = self.open(request)?;
        answer(agent.wait_idle_of(Wire::decode(asked.whose)?).await)
    }

    async fn mark_reported(&self, request: Request<proto::JobRef>) -> Answer<proto::JobRef> {
        let (agent, up_to) = self.open(request)?;
        answer(agent.mark_reported(JobId(up_to.id)).await.map(JobRef::from))
    }

    async fn cancel(&self, request: Request<proto::CancelRequest>) -> Answer<proto::JobList> {
        let (agent, asked) = self.open(request)?;
        let grace = Wire::decode(asked.grace_us)?;
        if asked.all {
            return answer(agent.cancel_all_of(Wire::decode(asked.whose)?, grace).await);
        }
        answer(agent.cancel_many(Vec::<JobRef>::decode(asked.jobs)?, grace).await)
    }

    async fn cancel_ranges(&self, request: Request<proto::CancelRangesRequest>) -> Answer<proto::JobList> {
        let (agent, proto::CancelRangesRequest { ranges, jobs, grace_us }) = self.open(request)?;
        answer(agent.cancel_ranges(Wire::decode(ranges)?, Wire::decode(jobs)?, Wire::decode(grace_us)?).await)
    }

    async fn rerun(&self, request: Request<proto::RerunRequest>) -> Answer<proto::Submitted> {
        let (agent, asked) = self.open(request)?;
        answer(agent.rerun(JobRef::decode(asked.job.unwrap_or_default())?, Rerun::decode(asked)?).await)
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
        let agent = agent.with_home(Wire::decode(which.home.clone())?);
        match Vec::decode(which.jobs.clone())? {
            jobs if jobs.is_empty() => {
                answer(agent.prune_of(Wire::decode(which.whose.clone())?, Wire::decode(which)?).await)
            }
            jobs => answer(agent.prune_jobs(jobs, Wire::decode(which)?).await),
        }
    }

    async fn edit(&self, request: Request<proto::EditRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.edit(JobId(asked.id), Wire::decode(asked.edit.unwrap_or_default())?).await)
    }

    async fn set_held(&self, request: Request<proto::SetHeldRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.set_held(JobId(asked.id), asked.held).await)
    }

    async fn send_input(&self, request: Request<proto::InputRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.send_input(JobId(asked.id), Wire::decode(asked.input.unwrap_or_default())?).await)
    }

    async fn get_screen(&self, request: Request<proto::JobRef>) -> Answer<proto::Screen> {
        let (agent, job) = self.open(request)?;
        answer(agent.screen(JobId(job.id)).await)
    }

    async fn tie(&self, request: Request<proto::JobRef>) -> Answer<proto::Job> {
        let (agent, job) = self.open(request)?;
        answer(agent.tie(JobId(job.id)).await)
    }

    async fn get_usage(&self, request: Request<proto::UsageRequest>) -> Answer<proto::UsageList> {
        let (agent, asked) = self.open(request)?;
        Ok(proto::UsageList { totals: agent.usage(Wire::decode(asked.since_us)?).await?.encode() }.into())
    }
}
