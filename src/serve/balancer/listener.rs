//! Whether what took a connection is the replica. Any process can bind its port, as while it loads.
//!
//! For each new connection the kernel is asked which socket listens there. Only one that is new is traced to its process.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use procfs::net::TcpState;
use procfs::process::Process;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::net::TcpStream;

use super::lock;
use crate::process::patience::Patience;
use crate::process::tree::{self, Tree};
use crate::process::{identity, sockets};

const PROCESSES: Patience = Patience::seconds(5, "the list of processes");
/// These hold a container's published port, outside both the container and the job that started it.
const FORWARDERS: [&str; 6] = ["docker", "rootless", "pasta", "slirp4netns", "conmon", "podman"];
const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Debug, Clone, Copy)]
struct Socket {
    uid: u32,
    inode: u64,
}

/// Knows one replica's socket from others.
#[derive(Default)]
pub struct ListenerCheck {
    /// The pid of the replica's worker.
    pub worker: Option<i32>,
    /// The inode of the socket that was last found to be the replica's.
    trusted: AtomicU64,
    kernel: Mutex<Option<OwnedFd>>,
}

impl ListenerCheck {
    pub fn below(worker: Option<i32>) -> Self {
        Self { worker, ..Self::default() }
    }

    /// Before anything is sent. A stranger is an error of the kind `AddrInUse`.
    pub async fn confirm(&self, connection: &TcpStream, theirs: SocketAddr) -> io::Result<()> {
        let listening = self.listener_at(theirs);
        if listening.is_some_and(|socket| socket.inode == self.trusted.load(Ordering::Relaxed)) {
            return Ok(());
        }
        let (worker, ours) = (self.worker, connection.local_addr()?);
        let trace = move || {
            // With no socket at all, a firewall rule has sent it on to a container, which only root can arrange.
            let Some(socket) = listening.or_else(|| listed(ours, theirs)) else { return Ok(None) };
            match is_replicas(socket, worker) {
                true => Ok(Some(socket.inode)),
                false => Err(io::Error::new(
                    io::ErrorKind::AddrInUse,
                    format!("a process that is not the replica's listens there, with the uid {}", socket.uid),
                )),
            }
        };
        let traced = PROCESSES.blocking(trace).await?;
        // What could not be read proves nothing either way.
        if sockets::is_short_of_descriptors() {
            return Err(nix::errno::Errno::EMFILE.into());
        }
        if let Some(inode) = traced? {
            self.trusted.store(inode, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The socket that gets connections to this address, by one look-up of `sock_diag(7)`.
    fn listener_at(&self, address: SocketAddr) -> Option<Socket> {
        let mut kernel = lock(&self.kernel);
        if kernel.is_none() {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let protocol = Some(netlink::SOCK_DIAG);
            *kernel = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol).ok();
        }
        let kernel = kernel.as_ref()?;
        let mut answer = [0; 512];
        // The kernel has answered by the time that `send` returns.
        rustix::net::send(kernel, &question(address), SendFlags::empty()).ok()?;
        rustix::net::recv(kernel, &mut answer[..], RecvFlags::empty()).ok()?;
        // An `nlmsghdr`, and an `inet_diag_msg` that ends with these two.
        let number = |at: usize| answer[at..].first_chunk().copied().map(u32::from_ne_bytes);
        let socket = Socket { uid: number(80)?, inode: number(84)?.into() };
        (answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()).then_some(socket)
    }
}

/// An `nlmsghdr` and an `inet_diag_req_v2`. With no remote address, only a listener matches.
fn question(address: SocketAddr) -> [u8; 72] {
    let (family, ip) = match address.ip() {
        IpAddr::V4(ip) => (libc::AF_INET, &ip.octets()[..]),
        IpAddr::V6(ip) => (libc::AF_INET6, &ip.octets()[..]),
    };
    let mut bytes = [0; 72];
    let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    put(16, &[family as u8, libc::IPPROTO_TCP as u8]);
    put(24, &address.port().to_be_bytes());
    put(28, ip);
    // No cookie.
    put(64, &[0xff; 8]);
    bytes
}

/// The slow way, for a kernel without `sock_diag`, and for a server that has stopped listening since it took the connection.
fn listed(ours: SocketAddr, theirs: SocketAddr) -> Option<Socket> {
    let all = [procfs::net::tcp6(), procfs::net::tcp()].into_iter().flatten().flatten();
    let closeness = |entry: &procfs::net::TcpNetEntry| {
        let ip = entry.local_address.ip().to_canonical();
        match entry.state {
            TcpState::Listen if ip == theirs.ip() => Some(3),
            TcpState::Listen if ip.is_unspecified() && ip.is_ipv4() == theirs.is_ipv4() => Some(2),
            TcpState::Listen if ip.is_unspecified() && ip.is_ipv6() => Some(1),
            _ => (ip == theirs.ip() && entry.remote_address.port() == ours.port()).then_some(0),
        }
    };
    let on_port = all.filter(|entry| entry.local_address.port() == theirs.port());
    let (_, entry) = on_port.filter_map(|entry| Some((closeness(&entry)?, entry))).max_by_key(|(rank, _)| *rank)?;
    Some(Socket { uid: entry.uid, inode: entry.inode })
}

/// It is if one of the replica's processes holds it. A daemon's container is not among those, so that of root or of
/// the replica's own user passes too, as does what of theirs cannot be looked into.
fn is_replicas(socket: Socket, worker: Option<i32>) -> bool {
    let family = worker.map(|worker| Tree::now().descendants(worker)).unwrap_or_default();
    if family.iter().any(|process| holds(process.pid, socket)) {
        return true;
    }
    let uid_of = |pid| Some(Process::new(pid).ok()?.status().ok()?.euid);
    let is_own_users = [0, nix::unistd::geteuid().as_raw()].contains(&socket.uid)
        || family.iter().any(|process| uid_of(process.pid) == Some(socket.uid));
    // `/proc` may hide a shared agent's worker from a balancer, and with it the way to the replica's processes.
    let is_family_known = worker.and_then(identity::stat).is_some();
    let is_plain_holder = |stat: procfs::process::Stat| {
        let forwards = FORWARDERS.iter().any(|name| stat.comm.starts_with(name));
        !forwards && holds(stat.pid, socket) && root_folder(stat.pid) == root_folder("self")
    };
    is_own_users && !(is_family_known && tree::all_processes().any(is_plain_holder))
}

fn holds(pid: i32, socket: Socket) -> bool {
    let name = format!("socket:[{}]", socket.inode);
    let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    open.any(|file| std::fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == name.as_str()))
}

/// A container has its own.
fn root_folder(process: impl std::fmt::Display) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/{process}/root")).ok().map(|folder| (folder.dev(), folder.ino()))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ways_find_the_listener_and_the_slow_one_a_server_that_has_closed_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, inode) = (listener.local_addr().unwrap(), rustix::fs::fstat(&listener).unwrap().st_ino);
        let client = TcpStream::connect(address).unwrap();
        let ours = client.local_addr().unwrap();
        let check = ListenerCheck::default();
        assert_eq!(listed(ours, address).unwrap().inode, inode);
        assert!(check.listener_at(address).is_none_or(|socket| socket.inode == inode));

        let (taken, _) = listener.accept().unwrap();
        drop(listener);
        assert!(check.listener_at(address).is_none_or(|socket| socket.inode == inode));
        assert!([inode, rustix::fs::fstat(&taken).unwrap().st_ino].contains(&listed(ours, address).unwrap().inode));
    }
}
