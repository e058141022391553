//! The gRPC edge: decode, call the [`Agent`](crate::Agent), encode. Generated types stop here and
//! in the client.

#[cfg(feature = "dashboard")]
pub mod dashboard;
mod jobs;
mod node;
mod requests;
mod serving;

use futures::{Stream, StreamExt};
use tonic::Response;

use crate::model::error::Result;
use crate::wire::{Answer, Streamed};

fn answer<T, P: From<T>>(result: Result<T>) -> Answer<P> {
    Ok(Response::new(result?.into()))
}

fn streamed<T, P: From<T>>(items: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Streamed<P>> {
    Ok(Response::new(items.map(|item| Ok(item?.into())).boxed()))
}
