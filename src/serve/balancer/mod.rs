//! A service's load balancer: an HTTP/1.1 reverse proxy on a thread of its own, so that no load on
//! it can delay a cancel.

mod body;
mod headers;
pub mod ports;
mod probe;
mod proxy;
mod redirect;
mod rotation;

use std::convert::Infallible;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::StreamExt;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio_stream::wrappers::TcpListenerStream;

pub use self::probe::probe;
pub use self::rotation::{Backend, Rotation};
use crate::process::sockets::accepted;

/// How long a client's connection may sit with no request, or with half of one's head.
const IDLE_CLIENT: Duration = Duration::from_secs(75);

/// For the clients of all services. Each may need a second descriptor for its replica, which leaves the agent half.
static ROOM: LazyLock<Semaphore> = LazyLock::new(|| {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    Semaphore::new(descriptors.map_or(Semaphore::MAX_PERMITS, |descriptors| descriptors as usize / 4))
});

/// A client's part of [`ROOM`], which a tunnel keeps after its HTTP connection is over.
type Place = Arc<SemaphorePermit<'static>>;

/// Dropping it closes the port and every connection.
pub struct Balancer {
    stop: oneshot::Sender<Infallible>,
    stopped: oneshot::Receiver<Infallible>,
}

impl Balancer {
    pub fn start(listener: TcpListener, rotation: Arc<Rotation>) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let (stop, told) = oneshot::channel();
        let (done, stopped) = oneshot::channel();
        let serve = move || {
            runtime.spawn(accept(listener, rotation));
            let _ = runtime.block_on(told);
            drop((runtime, done));
        };
        std::thread::Builder::new().name("headlet-balancer".into()).spawn(serve)?;
        Ok(Self { stop, stopped })
    }

    /// Returns once the port is closed.
    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.stopped.await;
    }
}

async fn accept(listener: TcpListener, rotation: Arc<Rotation>) -> std::io::Result<()> {
    let mut clients = pin!(accepted(TcpListenerStream::new(tokio::net::TcpListener::from_std(listener)?)));
    while let Some(client) = clients.next().await {
        // Further clients wait in the kernel's backlog, where they cost no descriptor.
        let Ok(place) = ROOM.acquire().await else { break };
        tokio::spawn(serve_connection(client, Arc::clone(&rotation), Arc::new(place)));
    }
    Ok(())
}

async fn serve_connection(client: TcpStream, rotation: Arc<Rotation>, place: Place) -> std::io::Result<()> {
    crate::process::sockets::tune(&client)?;
    let origin = headers::address_value(client.peer_addr()?.ip());
    let forward = hyper::service::service_fn(move |request| {
        proxy::forward(request, Arc::clone(&rotation), origin.clone(), Arc::clone(&place))
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_CLIENT);
    // A client that hangs up or talks nonsense concerns no one else.
    let _ = http.serve_connection(TokioIo::new(client), forward).with_upgrades().await;
    Ok(())
}
