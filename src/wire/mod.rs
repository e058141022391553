//! What the server and the client share: generated types, conversions, status codes, tokens and TLS.

mod codec;
mod convert;
pub mod net;
mod records;
mod specs;
pub mod status;

#[allow(missing_docs, clippy::all, clippy::pedantic)]
pub mod proto {
    tonic::include_proto!("headlet.v1");
}

use futures::stream::BoxStream;
use tonic::{Response, Status};

pub use self::convert::Wire;

pub type Answer<T> = Result<Response<T>, Status>;
pub type Streamed<T> = BoxStream<'static, Result<T, Status>>;
