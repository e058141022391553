//! `headlet.v1.Requests`.

use tonic::Request;

use super::{answer, streamed};
use crate::agent::Agent;
use crate::model::error::{Error, Result};
use crate::model::ids::RequestId;
use crate::wire::{Answer, Streamed, proto};

fn id_in(request: &Request<proto::RequestId>) -> Result<RequestId> {
    Ok(request.get_ref().id.parse()?)
}

#[tonic::async_trait]
impl proto::requests_server::Requests for Agent {
    type LogsStream = Streamed<proto::LogPart>;

    async fn submit(&self, request: Request<proto::CallRequest>) -> Answer<proto::RequestId> {
        let proto::CallRequest { name, input_json } = request.into_inner();
        let input: serde_json::Value = serde_json::from_str(&input_json)
            .map_err(|error| Error::invalid(format_args!("the input is not JSON: {error}")))?;
        answer(
            self.request::<serde_json::Value>(&name, &input)
                .await
                .map(|ticket| proto::RequestId { id: ticket.id().to_string() }),
        )
    }

    async fn list(&self, _: Request<proto::ListRequestsRequest>) -> Answer<proto::RequestList> {
        answer(
            self.requests().await.map(|all| proto::RequestList { requests: all.into_iter().map(Into::into).collect() }),
        )
    }

    async fn wait(&self, request: Request<proto::RequestId>) -> Answer<proto::Request> {
        let standing = self.request_ended(id_in(&request)?).await;
        answer(standing.map(|standing| proto::Request { value_json: standing.value, ..standing.request.into() }))
    }

    async fn cancel(&self, request: Request<proto::RequestId>) -> Answer<proto::Request> {
        answer(self.cancel_request(id_in(&request)?).await)
    }

    async fn logs(&self, request: Request<proto::RequestLogsRequest>) -> Answer<Self::LogsStream> {
        let proto::RequestLogsRequest { id, query } = request.into_inner();
        streamed(self.request_log(id.parse().map_err(Error::from)?, query.unwrap_or_default().into()))
    }
}
