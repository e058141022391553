//! Finding ports for replicas and endpoints.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

/// Below the ports that the kernel gives to outgoing connections, so that none of those can take a
/// port while its replica starts or its agent restarts. Also below Kubernetes' node ports.
const RANGE: Range<u16> = 20_000..30_000;
const TRIES: usize = 200;
/// The kernel cuts it to its own limit.
const BACKLOG: i32 = 65_535;

/// Listens there. With port 0, on a free one that is not among those `promised`.
pub fn listen(address: SocketAddr, promised: &[u16]) -> io::Result<TcpListener> {
    let bind = |port| TcpListener::bind((address.ip(), port));
    let listener = match address.port() {
        0 => {
            let random = std::iter::repeat_with(|| fastrand::u16(RANGE));
            let mut tries = random.take(TRIES).filter(|port| !promised.contains(port)).map(bind);
            let is_taken =
                |tried: &io::Result<_>| tried.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
            tries.find(|tried| !is_taken(tried)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))?
        }
        port => bind(port)?,
    };
    rustix::net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

/// A port that is free now on every address: the one that is asked for, or any.
pub fn for_replica(fixed: Option<u16>, promised: &[u16]) -> io::Result<u16> {
    if fixed.is_some_and(|port| promised.contains(&port)) {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    let everywhere = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), fixed.unwrap_or(0));
    Ok(listen(everywhere, promised)?.local_addr()?.port())
}
