//! Telling agents on this machine which GPUs are taken, and by whom.
//!
//! A claim is a socket with an abstract name, which the job's worker holds. So it needs no folder that all users can
//! write, it outlives the agent, and it ends with the worker however that ends.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::store::home::Home;

const PREFIX: &str = "headlet-gpu";
const CONTAINER_MARK: &str = "/.headlet-worker-";

/// The same for every agent that has this state directory, and for their workers.
pub fn claimant(home: &Home) -> String {
    format!("{}-{:08x}", nix::unistd::geteuid(), crc32fast::hash(home.path().as_os_str().as_encoded_bytes()))
}

pub struct Claim {
    pub uuid: String,
    pub worker: i32,
    /// Whether the worker is the claimant's, and not another agent's.
    pub is_own: bool,
}

/// Those of every agent on the machine.
pub fn all(claimant: &str) -> Vec<Claim> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let read = |line: &str| match line.rsplit_once(" @")?.1.split(':').collect::<Vec<_>>()[..] {
        [PREFIX, uuid, by, worker] => {
            Some(Claim { uuid: uuid.into(), worker: worker.parse().ok()?, is_own: by == claimant })
        }
        _ => None,
    };
    String::from_utf8_lossy(&sockets).lines().filter_map(read).collect()
}

/// Where a container of this worker's has an empty mount. Docker's processes do not descend from the worker, and their
/// mounts are among the few things that any user can read of them.
pub fn container_mark(worker: i32) -> String {
    format!("{CONTAINER_MARK}{worker}")
}

pub fn worker_of_container(pid: i32) -> Option<i32> {
    let mounts = std::fs::read(format!("/proc/{pid}/mountinfo")).ok()?;
    let marked = |line: &str| line.split(' ').nth(4)?.strip_prefix(CONTAINER_MARK)?.parse().ok();
    String::from_utf8_lossy(&mounts).lines().find_map(marked)
}

/// Claims these GPUs until the result is dropped.
pub fn take(uuids: &[String], claimant: &str) -> io::Result<Vec<UnixDatagram>> {
    if uuids.is_empty() {
        return Ok(Vec::new());
    }
    let bind = |uuid| {
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
            "{PREFIX}:{uuid}:{claimant}:{}",
            std::process::id()
        ))?)
    };
    let claims = uuids.iter().map(bind).collect::<io::Result<_>>()?;
    // Each claims before it looks, so of two that race, at least one sees the other.
    match all(claimant).iter().any(|claim| !claim.is_own && uuids.contains(&claim.uuid)) {
        true => Err(io::Error::other("another agent has just handed it out")),
        false => Ok(claims),
    }
}
