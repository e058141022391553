//! Which replicas get requests, how busy each is, and the connections that are kept open to them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::body::Relayed;
use super::listener::ListenerCheck;
use super::lock;
use super::protocol::{Route, Routes, Traffic};
use crate::serve::model::Balancing;

/// Servers close idle connections after as little as two seconds. A request that meets such a close
/// is lost, so one that cannot be sent again takes only a connection that was used just now.
const FRESH: Duration = Duration::from_secs(1);
const IDLE_CONNECTIONS: usize = 1024;
/// In one answer of a replica's. hyper prepares room for them all each time, so 1,000 would cost 4% of the CPU.
const MOST_HEADERS: usize = 256;

#[derive(Default)]
pub struct Rotation {
    line: Mutex<Line>,
    /// Since the last report.
    requests: AtomicU64,
    waiting: AtomicUsize,
    /// There may be something to report.
    changed: Arc<Notify>,
    rerouted: Notify,
}

#[derive(Default)]
struct Line {
    routes: Option<Routes>,
    serving: Vec<Arc<Backend>>,
    /// By replica: those, and any other that still had a request in flight when the routes last changed.
    known: HashMap<u32, Arc<Backend>>,
    turn: usize,
}

pub struct Backend {
    port: u16,
    pub check: ListenerCheck,
    in_flight: AtomicUsize,
    unloaded: Arc<Notify>,
    /// The most recently used last.
    idle: Mutex<Vec<(SendRequest<Relayed>, Instant)>>,
}

/// One request's claim on a backend.
pub struct Lease {
    pub backend: Arc<Backend>,
    pub connection: Option<SendRequest<Relayed>>,
}

/// Counts a request as waiting, until it goes on or its client hangs up.
struct Waiter<'a>(&'a Rotation);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
        self.0.changed.notify_one();
    }
}

impl Rotation {
    /// Once this returns, the replicas that it leaves out get no new request.
    pub fn set(&self, routes: Routes) {
        let mut line = lock(&self.line);
        let mut before = std::mem::take(&mut line.known);
        line.serving.clear();
        for &Route { replica, port, worker, .. } in routes.serving.iter().filter(|route| route.is_alive()) {
            // An agent that lost its last commit may give a number out again.
            let backend = before
                .remove(&replica)
                .filter(|backend| (backend.port, backend.check.worker) == (port, worker))
                .unwrap_or_else(|| {
                    let unloaded = Arc::clone(&self.changed);
                    Backend {
                        port,
                        check: ListenerCheck::below(worker),
                        in_flight: AtomicUsize::new(0),
                        unloaded,
                        idle: Mutex::default(),
                    }
                    .into()
                });
            line.serving.push(Arc::clone(&backend));
            line.known.insert(replica, backend);
        }
        line.known.extend(before.into_iter().filter(|(_, backend)| backend.is_busy()));
        line.routes = Some(routes);
        self.rerouted.notify_waiters();
    }

    pub fn drop_the_dead(&self, may_have_agent: bool) {
        let Some(mut routes) = lock(&self.line).routes.clone() else { return };
        let has_dead = !routes.serving.iter().all(Route::is_alive);
        if !may_have_agent {
            routes.why_empty = "no replica is ready, and no agent is running to start one".into();
        }
        // A service that was starting keeps its wait, since the agent may only be restarting.
        if !may_have_agent && has_dead {
            routes.wait = Duration::ZERO;
            routes.serving.retain(Route::is_alive);
        }
        if has_dead || !may_have_agent {
            self.set(routes);
        }
    }

    pub async fn has_routes(&self) {
        let rerouted = self.rerouted.notified();
        if lock(&self.line).routes.is_none() {
            rerouted.await;
        }
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Begins a new count of requests, and closes the connections that were kept to replicas that have drained.
    pub fn traffic(&self) -> Traffic {
        let mut line = lock(&self.line);
        let mut drained = line.routes.as_ref().map(|routes| routes.draining.clone()).unwrap_or_default();
        drained.retain(|replica| !line.known.get(replica).is_some_and(|backend| backend.is_busy()));
        for replica in &drained {
            line.known.remove(replica);
        }
        let has_waiting = self.waiting.load(Ordering::Relaxed) > 0;
        let serial = line.routes.as_ref().map(|routes| routes.serial);
        Traffic { requests: self.requests.swap(0, Ordering::Relaxed), has_waiting, drained, serial }
    }

    pub fn count_request(&self) {
        if self.requests.fetch_add(1, Ordering::Relaxed) == 0 {
            self.changed.notify_one();
        }
    }

    /// How long a request should wait for a replica, unless one is serving.
    fn wait(&self) -> Option<Duration> {
        let line = lock(&self.line);
        line.routes.as_ref().filter(|_| line.serving.is_empty()).map(|routes| routes.wait)
    }

    /// Waits for a first replica, for as long as the routes allow. Says whether one is serving now.
    pub async fn wait_for_a_replica(&self) -> bool {
        let began = Instant::now();
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiter = Waiter(self);
        self.changed.notify_one();
        loop {
            let rerouted = self.rerouted.notified();
            let Some(wait) = self.wait() else { return true };
            let Some(left) = wait.checked_sub(began.elapsed()) else { return false };
            let _ = tokio::time::timeout(left, rerouted).await;
        }
    }

    pub fn why_empty(&self) -> String {
        lock(&self.line).routes.as_ref().map(|routes| routes.why_empty.clone()).unwrap_or_default()
    }

    /// A backend whose port is not among those `tried`.
    pub fn pick(&self, tried: &[u16]) -> Option<Lease> {
        let mut line = lock(&self.line);
        line.turn = line.turn.wrapping_add(usize::from(tried.is_empty()));
        let (later, first) = line.serving.split_at(line.turn.checked_rem(line.serving.len())?);
        let mut in_turn = first.iter().chain(later).filter(|backend| !tried.contains(&backend.port));
        let backend = Arc::clone(match line.routes.as_ref()?.balancing {
            Balancing::LeastLoad => in_turn.min_by_key(|backend| backend.in_flight.load(Ordering::Relaxed))?,
            Balancing::RoundRobin => in_turn.next()?,
        });
        backend.in_flight.fetch_add(1, Ordering::Relaxed);
        Some(Lease { backend, connection: None })
    }
}

impl Backend {
    pub(super) fn port(&self) -> u16 {
        self.port
    }

    fn is_busy(&self) -> bool {
        self.in_flight.load(Ordering::Relaxed) > 0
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
        if self.backend.in_flight.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.backend.unloaded.notify_one();
        }
    }
}

/// A replica that was told to listen on `localhost` may have taken either address.
pub async fn connect(port: u16, check: &ListenerCheck) -> io::Result<SendRequest<Relayed>> {
    let reach = |ip: IpAddr| async move {
        let socket = TcpStream::connect((ip, port)).await?;
        check.confirm(&socket, (ip, port).into()).await.map(|()| socket)
    };
    let socket = match reach(Ipv4Addr::LOCALHOST.into()).await {
        Err(first) => reach(Ipv6Addr::LOCALHOST.into()).await.map_err(|second| match second.kind() {
            io::ErrorKind::AddrInUse => second,
            _ => first,
        })?,
        Ok(socket) => socket,
    };
    socket.set_nodelay(true)?;
    let handshake = http1::Builder::new().max_headers(MOST_HEADERS).handshake(TokioIo::new(socket));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
