//! The handle's calls about named requests.

use serde::Serialize;

use super::Agent;
use super::ticket::{Ticket, encode_input};
use crate::actors::ask;
use crate::actors::facade::{CallHandler, CancelRequest};
use crate::actors::requests::RequestOrder;
use crate::model::error::{Error, Result};
use crate::model::ids::RequestId;
use crate::model::request::{Request, RequestResult};

impl Agent {
    /// Calls one of the [`Handlers`](crate::Handlers) in a worker process. It fails at once with
    /// [`Error::PoolFull`] if the handler's lane has no room.
    pub async fn request<O>(&self, name: &str, input: &impl Serialize) -> Result<Ticket<O>> {
        let (id, ending) =
            self.perform(CallHandler { name: name.into(), input: encode_input(input)?, owner: None }).await?;
        Ok(Ticket::new(id, async { ending.await.map_err(|_| Error::stopped())? }))
    }

    /// Another ticket for a request, while it is among those that [`requests`](Self::requests) lists.
    pub fn ticket<O>(&self, id: RequestId) -> Ticket<O> {
        Ticket::new(id, self.request_ended(id))
    }

    /// Unfinished requests and the latest finished ones, oldest first.
    pub async fn requests(&self) -> Result<Vec<Request>> {
        let mut all = ask(&self.parts.requests, |reply| RequestOrder::List { reply }).await?;
        all.retain(|request| self.asker().is_none_or(|asker| asker.may_touch(request.uid, request.user.as_deref())));
        Ok(all)
    }

    /// Cancels a request, and waits until it is over. One that is over already stays as it is.
    pub async fn cancel_request(&self, id: RequestId) -> Result<Request> {
        self.perform(CancelRequest(id)).await
    }

    pub(crate) fn request_ended(&self, id: RequestId) -> impl Future<Output = Result<RequestResult>> + use<> {
        ask(&self.parts.requests, move |reply| RequestOrder::Wait { id, reply })
    }
}
