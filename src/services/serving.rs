//! `headlet.v1.Services`.

use tonic::Request;

use super::{answer, streamed};
use crate::agent::Agent;
use crate::wire::convert::{each, word_or_default};
use crate::wire::{Answer, Streamed, proto};

#[tonic::async_trait]
impl proto::services_server::Services for Agent {
    type WatchStream = Streamed<proto::ServiceStatus>;

    async fn up(&self, request: Request<proto::Deployment>) -> Answer<proto::ServiceStatus> {
        let proto::Deployment { name, spec, .. } = request.into_inner();
        answer(self.serve(&name, spec.unwrap_or_default().try_into()?).await)
    }

    async fn update(&self, request: Request<proto::Deployment>) -> Answer<proto::ServiceStatus> {
        let proto::Deployment { name, spec, mode } = request.into_inner();
        answer(self.update_service(&name, spec.unwrap_or_default().try_into()?, word_or_default(mode)?).await)
    }

    async fn list(&self, _: Request<proto::ListServicesRequest>) -> Answer<proto::ServiceList> {
        answer(self.services().await.map(|services| proto::ServiceList { services: each(services) }))
    }

    async fn get(&self, request: Request<proto::ServiceName>) -> Answer<proto::ServiceStatus> {
        answer(self.service(&request.get_ref().name).await)
    }

    async fn watch(&self, request: Request<proto::ServiceName>) -> Answer<Self::WatchStream> {
        streamed(self.watch_service(&request.get_ref().name))
    }

    async fn end_replica(&self, request: Request<proto::EndReplicaRequest>) -> Answer<proto::Empty> {
        answer(Agent::end_replica(self, &request.get_ref().name, request.get_ref().replica).await)
    }

    async fn down(&self, request: Request<proto::DownRequest>) -> Answer<proto::Empty> {
        answer(self.take_down(&request.get_ref().name, request.get_ref().cancel_jobs).await)
    }
}
