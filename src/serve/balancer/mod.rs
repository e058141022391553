//! A service's load balancer: an HTTP/1.1 reverse proxy in a process of its own, which outlives the agent.

mod body;
pub mod control;
mod headers;
mod interim;
pub mod keeper;
mod listener;
pub mod ports;
mod probe;
pub mod process;
pub mod protocol;
mod proxy;
mod redirect;
mod rotation;

use std::net::TcpListener;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use http::HeaderValue;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_stream::wrappers::TcpListenerStream;

use self::interim::{ClientSocket, Interim};
pub use self::probe::probe;
use self::rotation::Rotation;
use crate::process::sockets::accepted;

/// How long a client's connection may sit with no request, or with half of one's head.
const IDLE_CLIENT: Duration = Duration::from_secs(75);

/// What the requests of one connection share.
struct Visitor {
    rotation: Arc<Rotation>,
    address: HeaderValue,
    interim: Arc<Interim>,
    /// Its place among the clients, which a tunnel keeps after its HTTP connection is over.
    _place: OwnedSemaphorePermit,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn accept(listener: TcpListener, rotation: Arc<Rotation>) -> std::io::Result<()> {
    // Each client may need a second descriptor for its replica, and others are kept open to idle replicas.
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let room = Arc::new(Semaphore::new(descriptors.map_or(Semaphore::MAX_PERMITS, |all| all as usize / 4)));
    rotation.has_routes().await;
    let mut clients = pin!(accepted(TcpListenerStream::new(tokio::net::TcpListener::from_std(listener)?)));
    while let Some(client) = clients.next().await {
        // Further clients wait in the kernel's backlog, where they cost no descriptor.
        let Ok(place) = Arc::clone(&room).acquire_owned().await else { break };
        tokio::spawn(serve_connection(client, Arc::clone(&rotation), place));
    }
    Ok(())
}

async fn serve_connection(
    client: TcpStream,
    rotation: Arc<Rotation>,
    place: OwnedSemaphorePermit,
) -> std::io::Result<()> {
    crate::process::sockets::tune(&client)?;
    let address = headers::address_value(client.peer_addr()?.ip());
    let visitor = Arc::new(Visitor { rotation, address, interim: Arc::default(), _place: place });
    let client = ClientSocket::new(client, Arc::clone(&visitor.interim));
    let forward = hyper::service::service_fn(move |request| proxy::forward(request, Arc::clone(&visitor)));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_CLIENT);
    // A client that hangs up or talks nonsense concerns no one else.
    let _ = http.serve_connection(TokioIo::new(client), forward).with_upgrades().await;
    Ok(())
}
