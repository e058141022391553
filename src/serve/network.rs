//! What the service controller needs of the network. A simulation puts a fake here.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use super::balancer::keeper::{BalancerNews, Keeper};
use super::balancer::protocol::{BalancerSetup, Routes};
use super::balancer::{self, control, ports};
use super::model::{Probe, Service};
use crate::model::user::Account;
use crate::store::home::Home;

/// Where a service's balancer listens, and for whom.
pub struct Endpoint {
    pub service: String,
    pub incarnation: String,
    pub owner: Option<Account>,
    pub address: SocketAddr,
    /// If this agent has opened it already.
    pub port: Option<TcpListener>,
}

#[async_trait(?Send)]
pub trait Network {
    /// Opens a port there. With port 0, a free one that is not among those `promised`.
    fn listen(&self, at: SocketAddr, promised: &[u16]) -> io::Result<(SocketAddr, Option<TcpListener>)>;
    /// Keeps a load balancer on the endpoint until its routes are `None`. Returns once it is gone and the port is closed.
    async fn balance(
        &self,
        endpoint: Endpoint,
        routes: watch::Receiver<Option<Routes>>,
        tell: Box<dyn Fn(BalancerNews)>,
    );
    fn port_for_replica(&self, fixed: Option<u16>, promised: &[u16]) -> io::Result<u16>;
    /// Says why the replica is not ready, if it is not. `None` means that this process lacked the means to ask.
    /// `worker` is the pid that its processes are below.
    async fn probe(&self, port: u16, worker: Option<i32>, probe: &Probe) -> Option<Result<(), String>>;
}

pub struct RealNetwork {
    /// What balancers are started from.
    program: PathBuf,
    home: Home,
}

impl RealNetwork {
    /// This blocks, while it ends any balancer whose service the database has lost.
    pub fn new(program: PathBuf, home: Home, stored: &[Service]) -> Self {
        let known: Vec<&str> = stored.iter().map(|service| service.incarnation.as_str()).collect();
        if control::has_had_any(&home)
            && let Err(error) = control::end_all_but(&home, &known)
        {
            tracing::warn!(%error, "cannot end a load balancer that has no service");
        }
        Self { program, home }
    }
}

#[async_trait(?Send)]
impl Network for RealNetwork {
    fn listen(&self, at: SocketAddr, promised: &[u16]) -> io::Result<(SocketAddr, Option<TcpListener>)> {
        let listener = ports::listen(at, promised)?;
        Ok((listener.local_addr()?, Some(listener)))
    }

    async fn balance(
        &self,
        endpoint: Endpoint,
        routes: watch::Receiver<Option<Routes>>,
        tell: Box<dyn Fn(BalancerNews)>,
    ) {
        let Endpoint { service, incarnation, owner, address, port } = endpoint;
        let setup = BalancerSetup { service, socket: control::socket_of(&self.home, &incarnation).into(), owner };
        Keeper { program: self.program.clone(), setup, address, port: port.map(Arc::new) }.keep(routes, &tell).await
    }

    fn port_for_replica(&self, fixed: Option<u16>, promised: &[u16]) -> io::Result<u16> {
        ports::for_replica(fixed, promised)
    }

    async fn probe(&self, port: u16, worker: Option<i32>, probe: &Probe) -> Option<Result<(), String>> {
        balancer::probe(port, worker, probe).await
    }
}
