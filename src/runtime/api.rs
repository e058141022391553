//! Serving the API: on the agent's Unix socket, and on a TCP port if it has one.

use std::convert::Infallible;
use std::future::ready;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use super::port::Port;
use crate::agent::Agent;
use crate::model::error::{Doing, Error, Result};
use crate::model::limits::MESSAGE_BYTES;
use crate::model::operation::{Channel, Origin};
use crate::process::sockets::accepted;
use crate::services::Api;
use crate::sharing::{Callers, Visitor};
use crate::store::OpenFiles;
use crate::store::logs::Changes;
use crate::wire::net::{PortAccess, Socket, bearer};
use crate::wire::proto::jobs_server::JobsServer;
use crate::wire::proto::node_server::NodeServer;
use crate::wire::proto::requests_server::RequestsServer;
use crate::wire::proto::services_server::ServicesServer;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
const NAMES: [&str; 5] = ["", "headlet.v1.Jobs", "headlet.v1.Requests", "headlet.v1.Node", "headlet.v1.Services"];
/// How long open connections have to finish once the agent has stopped.
const TIME_TO_FINISH: Duration = Duration::from_millis(200);
/// How long a connection beyond the limit is kept, to be told so.
const TIME_TO_HEAR_A_REFUSAL: Duration = Duration::from_secs(2);
/// While the disk has no room for the socket.
const LISTEN_AGAIN_AFTER: Duration = Duration::from_secs(1);
const CALLS_ON_A_CONNECTION: u32 = 10_000;

pub struct Listeners {
    pub socket: UnixListener,
    pub database: OpenFiles,
    pub port: Option<Port>,
    pub most_connections: usize,
    pub callers: Callers,
}

#[derive(Clone)]
struct Server {
    agent: Agent,
    callers: Callers,
    routes: Routes,
    room: Arc<Semaphore>,
    most_connections: usize,
}

/// How the calls on one connection are known to be someone's.
#[derive(Clone)]
enum Proof {
    /// By the socket's credentials, which may have earned a refusal.
    Peer(Result<Origin>),
    Token(Arc<PortAccess>),
}

/// Serves until the agent has stopped.
pub async fn serve(
    agent: Agent,
    Listeners { socket, database, port, most_connections, callers }: Listeners,
) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let report = async |status| {
        for name in NAMES {
            health.set_service_status(name, status).await;
        }
    };
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let api = || Api(callers.clone());
    let routes = Routes::new(JobsServer::new(api()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(RequestsServer::new(api()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(NodeServer::new(api()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(ServicesServer::new(api()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(health_service)
        .add_service(reflection().build_v1().doing("describe the API")?)
        .add_service(reflection().build_v1alpha().doing("describe the API")?);
    let server = Server {
        agent,
        callers,
        routes: routes.prepare(),
        room: Semaphore::new(most_connections).into(),
        most_connections,
    };
    report(ServingStatus::Serving).await;
    let remote = server.clone();
    let on_port =
        futures::future::OptionFuture::from(port.map(|port| {
            port.serve(move |socket, access| remote.clone().serve_connection(socket, Proof::Token(access)))
        }));
    tokio::select! {
        failed = server.on_socket(socket, &database) => failed?,
        never = server.stop_when_deleted(&database) => match never {},
        Some(failed) = on_port => failed?,
        () = server.agent.actors_stopped() => {}
    }
    report(ServingStatus::NotServing).await;
    let _ = tokio::time::timeout(TIME_TO_FINISH, server.room.acquire_many(most_connections as u32)).await;
    Ok(())
}

impl Server {
    async fn stop_when_deleted(&self, database: &OpenFiles) -> Infallible {
        // If it cannot be watched, the next commit will notice.
        until(self.agent.changes(), &self.agent.parts.home.database(), || database.are_gone()).await;
        tracing::error!("the database was deleted, so the agent stops; running jobs go on to their end, unrecorded");
        self.agent.parts.lifecycle.shutdown_asked.cancel();
        std::future::pending().await
    }

    /// A cleaner of temporary files may delete the socket, and is answered with a new one.
    async fn on_socket(&self, mut listener: UnixListener, database: &OpenFiles) -> Result<()> {
        let path = self.agent.parts.home.socket();
        loop {
            let callers =
                accepted(UnixListenerStream::new(tokio::net::UnixListener::from_std(listener).doing("listen")?));
            let talk = |caller: UnixStream| {
                let server = self.clone();
                tokio::spawn(async move {
                    if let Some(Visitor { origin, place: _place }) = server.callers.on_socket(&caller).await {
                        server.serve_connection(Box::new(caller), Proof::Peer(origin)).await;
                    }
                });
                ready(())
            };
            let replaced = async {
                deleted(self.agent.changes(), &path).await;
                // Without the database, the path may be another agent's by now.
                while !database.are_gone() && !self.agent.is_stopping() {
                    match self.agent.parts.home.listen() {
                        Ok(listener) => return listener,
                        Err(_) => tokio::time::sleep(LISTEN_AGAIN_AFTER).await,
                    }
                }
                std::future::pending().await
            };
            listener = tokio::select! {
                () = callers.for_each(talk) => return Ok(()),
                listener = replaced => listener,
            };
            tracing::warn!("the agent's socket was missing, and has been made again");
        }
    }

    async fn serve_connection(self, socket: Socket, proof: Proof) {
        let is_refused = matches!(proof, Proof::Peer(Err(_)));
        let place = (!is_refused).then(|| Arc::clone(&self.room).try_acquire_owned().ok()).flatten();
        let has_place = place.is_some();
        let server = Self { agent: self.agent.clone().for_one_client(), ..self.clone() };
        let call = move |request| server.clone().answer(request, proof.clone(), has_place);
        let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        http.max_frame_size(1 << 20).max_concurrent_streams(CALLS_ON_A_CONNECTION).auto_date_header(false);
        // What a stalled reader of a log has not taken stays in this buffer.
        http.max_send_buf_size(32 * 1024);
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket), hyper::service::service_fn(call)));
        tokio::select! {
            _ = &mut connection => return,
            () = async { tokio::time::sleep(TIME_TO_HEAR_A_REFUSAL).await }, if !has_place => return,
            () = self.agent.actors_stopped() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }

    async fn answer(
        mut self,
        mut request: http::Request<Incoming>,
        proof: Proof,
        has_place: bool,
    ) -> Result<http::Response<tonic::body::Body>, Infallible> {
        let origin = match proof {
            Proof::Peer(origin) => origin,
            Proof::Token(access) => {
                let shown = bearer(request.headers()).map(Vec::from);
                self.callers.with_token(shown, &access, Channel::Port).await
            }
        };
        let full =
            || format!("the agent has {} connections; close some, or raise max_connections", self.most_connections);
        let admitted = origin.and_then(|origin| match has_place {
            true => Ok((self.callers.place_for_call(&origin)?, origin)),
            // A stop takes every place, as it waits for the last connections.
            false if self.agent.is_stopping() => Err(Error::stopped()),
            false => Err(Error::Overloaded { problem: full() }),
        });
        let (place, origin) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return Ok(Status::from(refusal).into_http()),
        };
        request.extensions_mut().insert(self.agent.on_behalf_of(origin));
        let began = Instant::now();
        let uri = request.uri().clone();
        let request = request.map(tonic::body::Body::new);
        let response = match place {
            Some(place) => {
                self.routes.call(request.map(|body| place.metered(body))).await?.map(|body| place.kept_by(body))
            }
            None => self.routes.call(request).await?,
        };
        // A method that does not exist is the caller's text, and must not become a label.
        if response.headers().get("grpc-status").is_none_or(|code| code != "12") {
            self.agent.metrics().called(uri.path(), began.elapsed());
        }
        Ok(response)
    }
}

async fn deleted(changes: &Changes, path: &Path) {
    let identity = || path.metadata().map(|file| file.ino()).ok();
    let first = identity();
    until(changes, path, || first.is_none() || identity() != first).await;
}

/// Looks now, and at each change to the file. If that cannot be watched it never looks again: an idle agent does not poll.
async fn until(changes: &Changes, path: &Path, holds: impl Fn() -> bool) {
    let mut subscription = changes.subscribe(path);
    while !holds() {
        match subscription.is_watching() {
            true => subscription.changed().await,
            false => std::future::pending().await,
        }
    }
}
