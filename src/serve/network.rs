//! What the service controller needs of the network. A simulation puts a fake here.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;

use super::balancer::{self, Balancer, Rotation, ports};
use super::model::Probe;

#[async_trait(?Send)]
pub trait Network {
    /// Starts a load balancer there. With port 0, on a free one that is not among those `promised`.
    fn listen(
        &self,
        at: SocketAddr,
        promised: &[u16],
        rotation: Arc<Rotation>,
    ) -> io::Result<(SocketAddr, Option<Balancer>)>;
    fn port_for_replica(&self, fixed: Option<u16>, promised: &[u16]) -> io::Result<u16>;
    /// Says why the replica is not ready, if it is not. `None` means that this process lacked the means to ask.
    async fn probe(&self, port: u16, probe: &Probe) -> Option<Result<(), String>>;
}

pub struct RealNetwork;

#[async_trait(?Send)]
impl Network for RealNetwork {
    fn listen(
        &self,
        at: SocketAddr,
        promised: &[u16],
        rotation: Arc<Rotation>,
    ) -> io::Result<(SocketAddr, Option<Balancer>)> {
        let listener = ports::listen(at, promised)?;
        Ok((listener.local_addr()?, Some(Balancer::start(listener, rotation)?)))
    }

    fn port_for_replica(&self, fixed: Option<u16>, promised: &[u16]) -> io::Result<u16> {
        ports::for_replica(fixed, promised)
    }

    async fn probe(&self, port: u16, probe: &Probe) -> Option<Result<(), String>> {
        balancer::probe(port, probe).await
    }
}
