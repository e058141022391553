//! Protobuf as usual, except that a job's parts are counted before they are decoded.
//!
//! An empty task takes two bytes in a message and hundreds in memory, so the limit on a message's size is not enough.

use std::any::TypeId;
use std::fmt::Debug;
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
    if kind == TypeId::of::<proto::SetAutostopRequest>() {
        let hooks = AutostopOutline::decode(message.clone()).map_err(Error::invalid)?.hooks;
        return at_most("the number of hooks", hooks.len(), limits::HOOKS);
    }
    let Some(job) = outline::<()>(kind, message)? else { return Ok(()) };
    at_most("the number of tasks", job.tasks.len(), limits::PIPELINE_TASKS)?;
    at_most("the number of dependencies", job.after.len() + job.after_any.len(), limits::DEPENDENCIES)?;
    at_most("the number of hooks", job.hooks.len(), limits::HOOKS)?;
    let tasks = outline::<TaskOutline>(kind, message)?.map(|job| job.tasks).unwrap_or_default();
    let fallbacks = tasks.iter().map(|task| task.resources.len().saturating_sub(1)).sum();
    at_most("the number of fallback resources", fallbacks, limits::FALLBACKS)?;
    tasks.iter().try_for_each(|task| {
        at_most("the number of mounts", task.mounts.len(), limits::MOUNTS)?;
        at_most("the number of a task's storage mounts", task.storage.len(), limits::STORAGE_MOUNTS)
    })
}

/// The job in a message, if it is of a kind that has one.
fn outline<Task: Message + Default + Debug>(kind: TypeId, message: &Bytes) -> Result<Option<JobOutline<Task>>> {
    let job = if kind == TypeId::of::<proto::JobSpec>() {
        JobOutline::decode(message.clone()).map(Some)
    } else if kind == TypeId::of::<proto::Deployment>() {
        DeploymentOutline::decode(message.clone()).map(|deployment| deployment.spec?.replica)
    } else {
        Ok(None)
    };
    job.map_err(Error::invalid)
}

// These have the numbers of the fields in `proto/`. A list of `()` takes no memory.

#[derive(Message)]
struct AutostopOutline {
    #[prost(message, repeated, tag = "3")]
    hooks: Vec<()>,
}

#[derive(Message)]
struct TaskOutline {
    #[prost(message, repeated, tag = "14")]
    mounts: Vec<()>,
    #[prost(message, repeated, tag = "16")]
    resources: Vec<()>,
    #[prost(message, repeated, tag = "31")]
    storage: Vec<()>,
}

#[derive(Message)]
struct JobOutline<Task: Message + Default + Debug> {
    #[prost(message, repeated, tag = "2")]
    tasks: Vec<Task>,
    #[prost(message, repeated, tag = "10")]
    after: Vec<()>,
    #[prost(message, repeated, tag = "11")]
    after_any: Vec<()>,
    #[prost(message, repeated, tag = "15")]
    hooks: Vec<()>,
}

#[derive(Message)]
struct ServiceOutline<Task: Message + Default + Debug> {
    #[prost(message, optional, tag = "2")]
    replica: Option<JobOutline<Task>>,
}

#[derive(Message)]
struct DeploymentOutline<Task: Message + Default + Debug> {
    #[prost(message, optional, tag = "2")]
    spec: Option<ServiceOutline<Task>>,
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
        let with = |mounts, choices| {
            let (mounts, resources) = (vec![Default::default(); mounts], vec![Default::default(); choices]);
            proto::JobSpec { tasks: vec![proto::TaskSpec { mounts, resources, ..Default::default() }], ..job() }
        };
        for (job, expected) in [
            (with(769, 0), "mounts is 769"),
            (with(0, 10_002), "resources is 10001"),
            (proto::JobSpec { tasks: vec![Default::default(); 1001], ..job() }, "tasks is 1001"),
            (proto::JobSpec { after: many.clone(), after_any: many, ..job() }, "dependencies is 10002"),
            (proto::JobSpec { hooks: vec![Default::default(); 33], ..job() }, "hooks is 33"),
        ] {
            assert!(problem(&job).contains(expected));
            let spec = Some(proto::ServiceSpec { replica: Some(job), ..Default::default() });
            assert!(problem(&proto::Deployment { spec, ..Default::default() }).contains(expected));
        }
        assert_eq!(problem(&proto::JobSpec { tasks: vec![Default::default(); 1000], ..job() }), "");
        let autostop = proto::SetAutostopRequest { hooks: vec![Default::default(); 33], ..Default::default() };
        assert!(problem(&autostop).contains("hooks is 33"));
    }
}
