//! `headlet.v1.Requests`.

use tonic::Request;

use super::{Api, answer, streamed};
use crate::model::error::Error;
use crate::wire::{Answer, Streamed, Wire, proto};

#[tonic::async_trait]
impl proto::requests_server::Requests for Api {
    type LogsStream = Streamed<proto::LogPart>;

    async fn submit(&self, request: Request<proto::CallRequest>) -> Answer<proto::RequestId> {
        let (agent, call) = self.open(request)?;
        let input: serde_json::Value = serde_json::from_str(&call.input_json)
            .map_err(|error| Error::invalid(format_args!("the input is not JSON: {error}")))?;
        answer(agent.request::<serde_json::Value>(&call.name, &input).await.map(|ticket| ticket.id()))
    }

    async fn list(&self, request: Request<proto::ListRequestsRequest>) -> Answer<proto::RequestList> {
        let (agent, _) = self.open(request)?;
        answer(agent.requests().await)
    }

    async fn wait(&self, request: Request<proto::RequestId>) -> Answer<proto::Request> {
        let (agent, id) = self.open(request)?;
        let id = Wire::decode(id)?;
        agent.check_request_reader(id).await?;
        answer(agent.request_ended(id).await)
    }

    async fn cancel(&self, request: Request<proto::RequestId>) -> Answer<proto::Request> {
        let (agent, id) = self.open(request)?;
        answer(agent.cancel_request(Wire::decode(id)?).await)
    }

    async fn logs(&self, request: Request<proto::RequestLogsRequest>) -> Answer<Self::LogsStream> {
        let (agent, asked) = self.open(request)?;
        streamed(agent.request_log(Wire::decode(asked.id)?, Wire::decode(asked.query.unwrap_or_default())?))
    }
}
