//! Passing a call on to the servicer that Python's skylet would answer it with.

use std::process::Stdio;
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tonic::{Code, Response, Status};

use crate::skypilot::node::Node;
use crate::wire::Answer;

const RELAY: &str = include_str!("relay.py");
/// Clients wait ten seconds. The hook's warm process is ready at once, but a cold one may not be in time.
const START_PATIENCE: Duration = Duration::from_secs(6);

/// A service, and the module of its messages.
#[derive(Clone, Copy)]
pub struct Service(&'static str, &'static str);

pub const JOBS: Service = Service("jobsv1_pb2", "JobsService");
pub const MANAGED_JOBS: Service = Service("managed_jobsv1_pb2", "ManagedJobsService");
pub const SERVE: Service = Service("servev1_pb2", "ServeService");

pub async fn call<R: Message + Default>(
    node: &Node,
    service: Service,
    method: &str,
    request: &impl Message,
) -> Answer<R> {
    let failed = |problem: &dyn ToString| {
        Status::internal(format!(
            "SkyPilot's {method} failed: {}; see {}",
            problem.to_string(),
            node.skylet_log().display()
        ))
    };
    let Service(module, service) = service;
    let code = format!("{RELAY}answer({module:?}, {service:?}, {method:?})");
    let mut python = tokio::process::Command::from(node.python(&["-u", "-c", &code]));
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(|error| failed(&error))?;
    let (Some(mut input), Some(mut output)) = (python.stdin.take(), python.stdout.take().map(BufReader::new)) else {
        return Err(failed(&"it has no pipes"));
    };
    // SkyPilot's import may log first.
    let mut greeting = Vec::new();
    let _ = tokio::time::timeout(START_PATIENCE, output.read_until(0, &mut greeting)).await;
    if greeting.last() != Some(&0) {
        // Nothing has been done yet, so the client may safely do the same over SSH, as this code tells it to.
        return Err(Status::unimplemented("SkyPilot's Python is not ready"));
    }
    input.write_all(&[&[0], &*request.encode_to_vec()].concat()).await.map_err(|error| failed(&error))?;
    drop(input);
    let mut reply = Vec::new();
    output.read_to_end(&mut reply).await.map_err(|error| failed(&error))?;
    let _ = python.wait().await;
    match reply.split_first() {
        Some((0, message)) => R::decode(message).map(Response::new).map_err(|error| failed(&error)),
        Some((&code, details)) => Err(Status::new(Code::from_i32(code.into()), String::from_utf8_lossy(details))),
        None => Err(failed(&"it gave no answer")),
    }
}
