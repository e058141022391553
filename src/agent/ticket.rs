//! The typed ends of a named request, whose input and value travel as JSON.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::error::{Error, Result};
use crate::model::ids::RequestId;
use crate::model::request::RequestResult;

/// Yields a request's value, or [`Error::Request`] with why there is none. It only observes:
/// dropping it cancels nothing.
pub struct Ticket<O> {
    id: RequestId,
    ending: BoxFuture<'static, Result<RequestResult>>,
    output: PhantomData<fn() -> O>,
}

impl<O> Ticket<O> {
    pub(crate) fn new(id: RequestId, ending: impl Future<Output = Result<RequestResult>> + Send + 'static) -> Self {
        Self { id, ending: ending.boxed(), output: PhantomData }
    }

    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }
}

impl<O> std::fmt::Debug for Ticket<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Ticket").field(&self.id).finish()
    }
}

impl<O: DeserializeOwned> Future for Ticket<O> {
    type Output = Result<O>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<O>> {
        self.ending.poll_unpin(cx).map(|ended| decode_value(ended?))
    }
}

pub fn encode_input(input: &impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(input).map_err(|error| Error::invalid(format_args!("the input cannot be encoded: {error}")))
}

fn decode_value<O: DeserializeOwned>(standing: RequestResult) -> Result<O> {
    let mismatch = |error| Error::invalid(format_args!("the handler's value is not of the type asked for: {error}"));
    serde_json::from_str(&standing.into_value()?).map_err(mismatch)
}
