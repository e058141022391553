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
use crate::model::error::Result;
use crate::wire::{Answer, Streamed, Wire};

/// Implements each gRPC service.
#[derive(Clone)]
pub struct Api(pub Agent);

impl Api {
    /// The agent, and what it is asked.
    fn open<P>(&self, request: tonic::Request<P>) -> (Agent, P) {
        (self.0.clone(), request.into_inner())
    }
}

fn answer<T: Wire<P>, P>(result: Result<T>) -> Answer<P> {
    Ok(Response::new(result?.encode()))
}

fn streamed<T: Wire<P>, P>(items: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Streamed<P>> {
    Ok(Response::new(items.map(|item| Ok(item?.encode())).boxed()))
}
