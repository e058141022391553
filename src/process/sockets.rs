//! What every listener needs.

use std::io;
use std::time::Duration;

use futures::{Stream, StreamExt};
use rustix::net::sockopt;
use tokio::net::TcpStream;

/// Out of descriptors, `accept` fails at once, again and again.
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// Sends small writes at once, and gives up within two minutes on a peer that vanished without a word.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(socket, 6)?;
    socket.set_nodelay(true)
}

/// The connections that a listener accepts, through its failures.
pub fn accepted<C>(attempts: impl Stream<Item = io::Result<C>>) -> impl Stream<Item = C> {
    attempts.filter_map(|attempt| async move {
        if let Err(error) = &attempt {
            tracing::warn!(%error, "cannot accept a client");
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
        }
        attempt.ok()
    })
}
