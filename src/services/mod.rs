//! The gRPC edge: decode, call the [`Agent`](crate::Agent), encode. Generated types stop here and
//! in the client.

pub mod convert;
mod jobs;
mod node;
mod requests;
pub mod server;
mod serving;
pub mod status;

#[allow(missing_docs, clippy::all, clippy::pedantic)]
pub mod proto {
    tonic::include_proto!("headlet.v1");
}

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tonic::{Response, Status};

use crate::error::Result;

pub type Answer<T> = Result<Response<T>, Status>;
pub type Streamed<T> = BoxStream<'static, Result<T, Status>>;

fn answer<T, P: From<T>>(result: Result<T>) -> Answer<P> {
    Ok(Response::new(result?.into()))
}

fn streamed<T, P: From<T>>(items: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Streamed<P>> {
    Ok(Response::new(items.map(|item| Ok(item?.into())).boxed()))
}
