//! Bounds on one user's gRPC calls: how many are under way, and how much of their requests is held in memory.

use std::sync::Arc;

use futures::StreamExt;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;

use crate::actors::allowance::Allowance;
use crate::model::error::{Error, Result};

/// Of which each user has a part.
const CALLS: usize = 16_384;
const REQUEST_BYTES: usize = 256 << 20;

pub struct CallRoom {
    calls: Allowance,
    bytes: Allowance,
}

pub struct CallPlace {
    call: Option<OwnedSemaphorePermit>,
    bytes: Arc<Semaphore>,
}

impl Default for CallRoom {
    fn default() -> Self {
        Self { calls: Allowance::part_of(CALLS), bytes: Allowance::part_of(REQUEST_BYTES) }
    }
}

impl CallRoom {
    pub fn enter(&self, uid: u32) -> Result<CallPlace> {
        Ok(CallPlace { call: self.calls.take(Some(uid), "calls under way")?, bytes: self.bytes.of(uid) })
    }
}

impl CallPlace {
    /// What is read of the request counts until it has been decoded.
    pub fn metered(&self, request: Body) -> Body {
        let room = Arc::clone(&self.bytes);
        let mut held = Arc::clone(&room).try_acquire_many_owned(0).ok();
        Body::new(StreamBody::new(BodyStream::new(request).map(move |frame| {
            let frame = frame?;
            let size = frame.data_ref().map_or(0, |data| data.len() as u32);
            let (Some(held), Ok(more)) = (&mut held, Arc::clone(&room).try_acquire_many_owned(size)) else {
                let problem = "too many large requests of yours are arriving at once; send them in turn".into();
                return Err(Status::from(Error::Overloaded { problem }));
            };
            held.merge(more);
            Ok(frame)
        })))
    }

    /// A stream keeps its place until it ends.
    pub fn kept_by(self, answer: Body) -> Body {
        Body::new(answer.map_frame(move |frame| {
            let _place = &self.call;
            frame
        }))
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    fn body(mebibytes: usize) -> Body {
        Body::new(Full::new(bytes::Bytes::from(vec![0; mebibytes << 20])))
    }

    #[tokio::test]
    async fn a_users_calls_and_bytes_come_back_and_are_not_anothers() {
        let room = CallRoom::default();
        let mut first = room.enter(1).unwrap().metered(body(20));
        assert!(first.frame().await.unwrap().is_ok());
        assert!(room.enter(1).unwrap().metered(body(20)).collect().await.is_err());
        assert!(room.enter(2).unwrap().metered(body(20)).collect().await.is_ok());
        drop(first);
        assert!(room.enter(1).unwrap().metered(body(20)).collect().await.is_ok());

        let stream = room.enter(1).unwrap().kept_by(body(1));
        let others: Vec<_> = std::iter::from_fn(|| room.enter(1).ok()).collect();
        assert_eq!(others.len(), CALLS / 8 - 1);
        drop(stream);
        assert!(room.enter(1).is_ok());
    }
}
