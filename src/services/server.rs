//! Serving on the agent's Unix socket.

use std::future::ready;
use std::io;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use futures::StreamExt;
use tokio::net::UnixStream;
use tokio_stream::wrappers::UnixListenerStream;

use super::proto::jobs_server::JobsServer;
use super::proto::node_server::NodeServer;
use super::proto::requests_server::RequestsServer;
use super::proto::services_server::ServicesServer;
use crate::agent::Agent;
use crate::error::{Doing, Result};
use crate::home;
use crate::net::accepted;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// tonic waits for every connection without a deadline, so this is the deadline.
const FAREWELL: Duration = Duration::from_millis(200);

/// Serves until the agent begins to shut down.
pub async fn serve(agent: Agent, listener: UnixListener) -> Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener).doing("listen")?;
    let may_connect = |caller: &UnixStream| ready(caller.peer_cred().is_ok_and(|peer| home::may_connect(peer.uid())));
    let callers = accepted(UnixListenerStream::new(listener)).filter(may_connect).map(Ok::<_, io::Error>);
    let (health, health_service) = tonic_health::server::health_reporter();
    let services = ["", "headlet.v1.Jobs", "headlet.v1.Requests", "headlet.v1.Node", "headlet.v1.Services"];
    let report = async |status| {
        for service in services {
            health.set_service_status(service, status).await;
        }
    };
    report(tonic_health::ServingStatus::Serving).await;
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let serving = tonic::transport::Server::builder()
        .max_frame_size(Some(1 << 20))
        .add_service(JobsServer::new(agent.clone()))
        .add_service(RequestsServer::new(agent.clone()))
        .add_service(NodeServer::new(agent.clone()))
        .add_service(ServicesServer::new(agent.clone()))
        .add_service(health_service)
        .add_service(reflection().build_v1().doing("describe the API")?)
        .add_service(reflection().build_v1alpha().doing("describe the API")?)
        .serve_with_incoming_shutdown(callers, async {
            agent.actors_stopped().await;
            report(tonic_health::ServingStatus::NotServing).await;
        });
    tokio::select! {
        served = serving => served.doing("serve the API"),
        () = async { agent.actors_stopped().await; tokio::time::sleep(FAREWELL).await } => Ok(()),
    }
}
