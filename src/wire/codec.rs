//! Protobuf as usual, except that a job's parts are counted before they are decoded.
//!
//! An empty task takes two bytes in a message and hundreds in memory, so the limit on a message's size is not enough.

use std::any::TypeId;
use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use super::proto;
use crate::model::error::{Error, Result, at_most};
use crate::model::limits;

pub struct CountingCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for CountingCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + Send + 'static, U: Message + Default + Send + 'static> Codec for CountingCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = CountingDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self::Decoder {
        CountingDecoder(PhantomData)
    }
}

pub struct CountingDecoder<U>(PhantomData<U>);

impl<U: Message + Default + 'static> Decoder for CountingDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        count_parts(TypeId::of::<U>(), &message)?;
        U::decode(message).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

fn count_parts(kind: TypeId, message: &Bytes) -> Result<()> {
    let job = if kind == TypeId::of::<proto::JobSpec>() {
        Some(JobOutline::decode(message.clone()).map_err(Error::invalid)?)
    } else if kind == TypeId::of::<proto::Deployment>() {
        DeploymentOutline::decode(message.clone()).map_err(Error::invalid)?.spec.and_then(|spec| spec.replica)
    } else {
        None
    };
    let Some(job) = job else { return Ok(()) };
    at_most("the number of tasks", job.tasks.len(), limits::PIPELINE_TASKS)?;
    at_most("the number of dependencies", job.after.len() + job.after_any.len(), limits::DEPENDENCIES)?;
    at_most("the number of hooks", job.hooks.len(), limits::HOOKS)
}

// These have the numbers of the fields in `proto/`. A list of `()` takes no memory.

#[derive(Message)]
struct JobOutline {
    #[prost(message, repeated, tag = "2")]
    tasks: Vec<()>,
    #[prost(message, repeated, tag = "10")]
    after: Vec<()>,
    #[prost(message, repeated, tag = "11")]
    after_any: Vec<()>,
    #[prost(message, repeated, tag = "15")]
    hooks: Vec<()>,
}

#[derive(Message)]
struct ServiceOutline {
    #[prost(message, optional, tag = "2")]
    replica: Option<JobOutline>,
}

#[derive(Message)]
struct DeploymentOutline {
    #[prost(message, optional, tag = "2")]
    spec: Option<ServiceOutline>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem<M: Message + 'static>(message: &M) -> String {
        count_parts(TypeId::of::<M>(), &message.encode_to_vec().into())
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn each_list_is_counted_in_a_job_and_in_a_replica() {
        let job = proto::JobSpec::default;
        let many = vec![proto::JobRef::default(); limits::DEPENDENCIES / 2 + 1];
        for (job, expected) in [
            (proto::JobSpec { tasks: vec![Default::default(); 1001], ..job() }, "tasks is 1001"),
            (proto::JobSpec { after: many.clone(), after_any: many, ..job() }, "dependencies is 10002"),
            (proto::JobSpec { hooks: vec![Default::default(); 33], ..job() }, "hooks is 33"),
        ] {
            assert!(problem(&job).contains(expected));
            let spec = Some(proto::ServiceSpec { replica: Some(job), ..Default::default() });
            assert!(problem(&proto::Deployment { spec, ..Default::default() }).contains(expected));
        }
        assert_eq!(problem(&proto::JobSpec { tasks: vec![Default::default(); 1000], ..job() }), "");
    }
}
