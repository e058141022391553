//! `headlet.v1.Node`.

use tonic::Request;

use super::answer;
use crate::agent::Agent;
use crate::wire::convert::all;
use crate::wire::{Answer, proto};

#[tonic::async_trait]
impl proto::node_server::Node for Agent {
    async fn get_info(&self, _: Request<proto::InfoRequest>) -> Answer<proto::Info> {
        answer(self.info().await)
    }

    async fn set_paused(&self, request: Request<proto::SetPausedRequest>) -> Answer<proto::Empty> {
        answer(self.set_paused(request.get_ref().paused).await)
    }

    async fn set_autostop(&self, request: Request<proto::SetAutostopRequest>) -> Answer<proto::Empty> {
        let proto::SetAutostopRequest { change, replace_hooks, hooks } = request.into_inner();
        answer(self.set_autostop(change.unwrap_or_default().try_into()?, replace_hooks.then_some(all(hooks)?)).await)
    }

    async fn preempted(&self, _: Request<proto::PreemptedRequest>) -> Answer<proto::Empty> {
        answer(self.preempted().await)
    }

    async fn shutdown(&self, _: Request<proto::ShutdownRequest>) -> Answer<proto::Empty> {
        self.begin_shutdown();
        answer(Ok(()))
    }
}
