//! The gRPC handlers and the dashboard: decode, call the [`Agent`], encode.

#[cfg(feature = "dashboard")]
pub mod dashboard;
mod jobs;
mod node;
mod requests;
mod serving;

use futures::{Stream, StreamExt};
use tonic::Response;

use crate::agent::Agent;
use crate::model::error::{Error, Result};
use crate::sharing::Callers;
use crate::wire::{Answer, Streamed, Wire};

/// Implements each gRPC service.
#[derive(Clone)]
pub struct Api(pub Callers);

impl Api {
    /// The handle that acts for the caller, which the listener has attached, and what is asked.
    fn open<P>(&self, request: tonic::Request<P>) -> Result<(Agent, P)> {
        let agent = request.extensions().get::<Agent>().ok_or(Error::Unauthenticated)?.clone();
        Ok((agent, request.into_inner()))
    }
}

fn answer<T: Wire<P>, P>(result: Result<T>) -> Answer<P> {
    Ok(Response::new(result?.encode()))
}

fn streamed<T: Wire<P>, P>(items: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Streamed<P>> {
    Ok(Response::new(items.map(|item| Ok(item?.encode())).boxed()))
}
