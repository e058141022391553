//! Which replicas get requests, how busy each is, and the connections that are kept open to them.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::body::Relayed;
use crate::serve::model::Balancing;

/// Servers close idle connections after as little as two seconds. A request that meets such a close
/// is lost, so one that cannot be sent again takes only a connection that was used just now.
const FRESH: Duration = Duration::from_secs(1);
const IDLE_CONNECTIONS: usize = 1024;

/// Written by the service's controller, and read by its balancer.
#[derive(Default)]
pub struct Rotation {
    line: Mutex<Line>,
    requests: AtomicU64,
    requested: Notify,
}

#[derive(Default)]
struct Line {
    backends: Vec<Arc<Backend>>,
    balancing: Balancing,
    turn: usize,
    why_empty: String,
}

pub struct Backend {
    port: u16,
    in_flight: AtomicUsize,
    unloaded: Notify,
    /// The most recently used last.
    idle: Mutex<Vec<(SendRequest<Relayed>, Instant)>>,
}

/// One request's claim on a backend.
pub struct Lease {
    pub backend: Arc<Backend>,
    pub connection: Option<SendRequest<Relayed>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rotation {
    /// Once this returns, the backends that it leaves out get no new request.
    pub fn set(&self, backends: Vec<Arc<Backend>>, balancing: Balancing, why_empty: String) {
        let mut line = lock(&self.line);
        *line = Line { backends, balancing, why_empty, turn: line.turn };
    }

    /// How many requests have come so far, served or not.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    /// Waits until more than this many have come.
    pub async fn requests_exceed(&self, count: u64) {
        let requested = self.requested.notified();
        if self.requests.load(Ordering::SeqCst) <= count {
            requested.await;
        }
    }

    pub fn count_request(&self) {
        self.requests.fetch_add(1, Ordering::SeqCst);
        self.requested.notify_waiters();
    }

    /// A backend whose port is not among those `tried`, or why there is none.
    pub(super) fn pick(&self, tried: &[u16]) -> Result<Lease, String> {
        let mut line = lock(&self.line);
        line.turn = line.turn.wrapping_add(usize::from(tried.is_empty()));
        let (later, first) = line.backends.split_at(line.turn.checked_rem(line.backends.len()).unwrap_or(0));
        let mut in_turn = first.iter().chain(later).filter(|backend| !tried.contains(&backend.port));
        let chosen = match line.balancing {
            Balancing::LeastLoad => in_turn.min_by_key(|backend| backend.in_flight.load(Ordering::Relaxed)),
            Balancing::RoundRobin => in_turn.next(),
        };
        let backend = Arc::clone(chosen.ok_or_else(|| line.why_empty.clone())?);
        backend.in_flight.fetch_add(1, Ordering::SeqCst);
        Ok(Lease { backend, connection: None })
    }
}

impl Backend {
    pub fn on(port: u16) -> Self {
        Self { port, in_flight: AtomicUsize::new(0), unloaded: Notify::new(), idle: Mutex::default() }
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    /// Waits until no request is in flight, and closes the connections that were kept.
    pub async fn drained(&self) {
        loop {
            let unloaded = self.unloaded.notified();
            if self.in_flight.load(Ordering::SeqCst) == 0 {
                return lock(&self.idle).clear();
            }
            unloaded.await;
        }
    }

    pub(super) fn kept_connection(&self, may_be_stale: bool) -> Option<SendRequest<Relayed>> {
        let mut idle = lock(&self.idle);
        while idle.pop_if(|(connection, _)| connection.is_closed()).is_some() {}
        let latest = idle.iter().rposition(|(connection, _)| connection.is_ready())?;
        if may_be_stale || idle[latest].1.elapsed() < FRESH {
            return Some(idle.remove(latest).0);
        }
        // Or each would stay open beside its successor, and hold one of the replica's threads.
        idle.drain(..=latest);
        None
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // hyper closes a connection whose exchange was cut short, so a spoilt one is never ready.
        if let Some(connection) = self.connection.take().filter(|connection| !connection.is_closed()) {
            let mut idle = lock(&self.backend.idle);
            if idle.len() == IDLE_CONNECTIONS {
                idle.drain(..IDLE_CONNECTIONS / 4);
            }
            idle.push((connection, Instant::now()));
        }
        if self.backend.in_flight.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.backend.unloaded.notify_waiters();
        }
    }
}

/// A replica that was told to listen on `localhost` may have taken either address.
pub async fn connect(port: u16) -> io::Result<SendRequest<Relayed>> {
    let socket = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Err(refused) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| refused)?,
        Ok(socket) => socket,
    };
    socket.set_nodelay(true)?;
    let (sender, connection) = http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
