//! The handle's calls about named requests.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Agent;
use crate::actors::ask;
use crate::actors::facade::Command;
use crate::actors::requests::{Ending, RequestOrder, Standing};
use crate::error::{Error, Result};
use crate::model::ids::RequestId;
use crate::model::request::Request;

/// Yields a request's value, or [`Error::Request`] with why there is none. It only observes:
/// dropping it cancels nothing.
#[derive(Debug)]
pub struct Ticket<O> {
    id: RequestId,
    ending: Ending,
    output: PhantomData<fn() -> O>,
}

impl<O> Ticket<O> {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }
}

impl<O: DeserializeOwned> Future for Ticket<O> {
    type Output = Result<O>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<O>> {
        self.ending.poll_unpin(cx).map(|ended| decode_value(ended.map_err(|_| Error::stopped())??))
    }
}

pub(crate) fn encode_input(input: &impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(input).map_err(|error| Error::invalid(format_args!("the input cannot be encoded: {error}")))
}

pub(crate) fn decode_value<O: DeserializeOwned>(standing: Standing) -> Result<O> {
    let mismatch = |error| Error::invalid(format_args!("the handler's value is not of the type asked for: {error}"));
    serde_json::from_str(&standing.into_value()?).map_err(mismatch)
}

impl Agent {
    /// Calls one of the [`Handlers`](crate::Handlers) in a worker process. It fails at once with
    /// [`Error::PoolFull`] if the handler's lane has no room.
    pub async fn request<O>(&self, name: &str, input: &impl Serialize) -> Result<Ticket<O>> {
        let (name, input) = (name.to_owned(), encode_input(input)?);
        let (id, ending) = ask(&self.0.facade, |reply| Command::Request { name, input, reply }).await?;
        Ok(Ticket { id, ending, output: PhantomData })
    }

    /// Unfinished requests and the latest finished ones, oldest first.
    pub async fn requests(&self) -> Result<Vec<Request>> {
        ask(&self.0.requests, |reply| RequestOrder::List { reply }).await
    }

    /// Cancels a request, and waits until it is over. One that is over already stays as it is.
    pub async fn cancel_request(&self, id: RequestId) -> Result<Request> {
        Ok(ask(&self.0.requests, |reply| RequestOrder::Cancel { id, reply }).await?.request)
    }

    pub(crate) async fn request_ended(&self, id: RequestId) -> Result<Standing> {
        ask(&self.0.requests, |reply| RequestOrder::Wait { id, reply }).await
    }
}
