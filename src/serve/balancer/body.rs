//! A body on its way through, in either direction. Nothing is buffered: a frame is read only when
//! the last has been taken.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::rotation::Lease;

pub enum Relayed {
    /// The balancer's own, or none.
    Whole(Option<Bytes>),
    Request(Incoming),
    /// The replica counts as busy until it has all been passed on.
    Response {
        body: Incoming,
        _lease: Lease,
    },
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(Frame::data).map(Ok)),
            Self::Request(body) | Self::Response { body, .. } => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_none(),
            Self::Request(body) | Self::Response { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Request(body) | Self::Response { body, .. } => body.size_hint(),
        }
    }
}
