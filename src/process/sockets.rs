//! What every listener needs, and passing a socket to another process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use futures::{Stream, StreamExt};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sockopt,
};
use tokio::net::TcpStream;

/// Out of descriptors, `accept` fails at once, again and again.
const PAUSE_WHEN_SHORT: Duration = Duration::from_millis(100);
/// So many descriptors are left for the work that clients wait for.
const SPARE_DESCRIPTORS: u64 = 16;

/// Sends small writes at once, and gives up within two minutes on a peer that vanished without a word.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(socket, 6)?;
    socket.set_nodelay(true)
}

/// The connections that a listener accepts, through its failures. Near the limit on descriptors they come slowly.
pub fn accepted<C: AsRawFd>(attempts: impl Stream<Item = io::Result<C>>) -> impl Stream<Item = C> {
    attempts.filter_map(|attempt| async move {
        let accepted = attempt.inspect_err(|error| tracing::warn!(%error, "cannot accept a client")).ok();
        if accepted.as_ref().is_none_or(is_among_the_last) {
            tokio::time::sleep(PAUSE_WHEN_SHORT).await;
        }
        accepted
    })
}

/// Whether what has just failed may have lacked only a descriptor.
pub fn is_short_of_descriptors() -> bool {
    std::fs::File::open("/").map_or_else(|error| super::is_shortage(&error), |file| is_among_the_last(&file))
}

/// The kernel gives out the lowest free number, so all below this one are in use.
fn is_among_the_last(descriptor: &impl AsRawFd) -> bool {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.is_some_and(|limit| descriptor.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= limit)
}

/// Sends a number with a descriptor attached.
pub fn send_descriptor(socket: BorrowedFd<'_>, number: u64, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let fds = [descriptor];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&fds));
    rustix::net::sendmsg(socket, &[IoSlice::new(&number.to_le_bytes())], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The descriptor is missing if this process has no room for another.
pub fn receive_descriptor(socket: BorrowedFd<'_>) -> io::Result<(u64, Option<OwnedFd>)> {
    let mut number = [0; 8];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut number)], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    if received.bytes != number.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next(),
        _ => None,
    };
    Ok((u64::from_le_bytes(number), descriptor))
}
