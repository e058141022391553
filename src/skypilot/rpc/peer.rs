//! Who is at the other end of a loopback connection. The port has no authentication of its own.

use std::net::SocketAddr;

use procfs::net::{TcpNetEntry, TcpState};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;

use crate::store::home;

/// The kernel's tables can skip an entry when sockets come and go while they are read.
const LOOKS: usize = 3;

/// The connection, if it is from the agent's own user or from root.
pub async fn admit(caller: TcpStream) -> Option<TcpStream> {
    let theirs = caller.peer_addr().ok()?;
    let ours = caller.local_addr().ok()?;
    let owner = spawn_blocking(move || (0..LOOKS).find_map(|_| owner(theirs, ours))).await.ok()??;
    if !home::may_connect(owner) {
        tracing::warn!(uid = owner, "refused a connection from another user");
        return None;
    }
    caller.set_nodelay(true).ok().map(|()| caller)
}

fn owner(theirs: SocketAddr, ours: SocketAddr) -> Option<u32> {
    // A socket of either family can have made a connection over IPv4.
    let same = |one: SocketAddr, other: SocketAddr| (one.ip().to_canonical(), one.port()) == (other.ip(), other.port());
    // A socket that has been closed has no inode, and is listed as root's.
    let is_theirs = |socket: &TcpNetEntry| {
        socket.state == TcpState::Established
            && socket.inode != 0
            && same(socket.local_address, theirs)
            && same(socket.remote_address, ours)
    };
    let tables = [procfs::net::tcp, procfs::net::tcp6];
    tables.iter().flat_map(|table| table().unwrap_or_default()).find(is_theirs).map(|socket| socket.uid)
}
