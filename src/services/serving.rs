//! `headlet.v1.Services`.

use tonic::Request;

use super::{Api, answer, streamed};
use crate::wire::{Answer, Streamed, Wire, proto};

#[tonic::async_trait]
impl proto::services_server::Services for Api {
    type WatchStream = Streamed<proto::ServiceStatus>;

    async fn up(&self, request: Request<proto::Deployment>) -> Answer<proto::ServiceStatus> {
        let (agent, asked) = self.open(request)?;
        answer(agent.serve(&asked.name, Wire::decode(asked.spec.unwrap_or_default())?).await)
    }

    async fn update(&self, request: Request<proto::Deployment>) -> Answer<proto::ServiceStatus> {
        let (agent, asked) = self.open(request)?;
        let mode = Option::decode(asked.mode)?.unwrap_or_default();
        answer(agent.update_service(&asked.name, Wire::decode(asked.spec.unwrap_or_default())?, mode).await)
    }

    async fn scale(&self, request: Request<proto::ScaleRequest>) -> Answer<proto::ServiceStatus> {
        let (agent, asked) = self.open(request)?;
        answer(agent.scale_service(&asked.name, asked.replicas).await)
    }

    async fn list(&self, request: Request<proto::ListServicesRequest>) -> Answer<proto::ServiceList> {
        let (agent, _) = self.open(request)?;
        answer(agent.services().await)
    }

    async fn get(&self, request: Request<proto::ServiceName>) -> Answer<proto::ServiceStatus> {
        let (agent, asked) = self.open(request)?;
        answer(agent.service(&asked.name).await)
    }

    async fn watch(&self, request: Request<proto::ServiceName>) -> Answer<Self::WatchStream> {
        let (agent, asked) = self.open(request)?;
        streamed(agent.watch_service(&asked.name))
    }

    async fn end_replica(&self, request: Request<proto::EndReplicaRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.end_replica(&asked.name, asked.replica).await)
    }

    async fn down(&self, request: Request<proto::DownRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(agent.take_down(&asked.name, asked.cancel_jobs).await)
    }
}
