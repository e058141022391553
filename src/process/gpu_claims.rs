//! Telling other agents on this machine which GPUs are taken.
//!
//! A claim is a socket with an abstract name, which the job's worker holds. So it needs no folder that all users can
//! write, it outlives the agent, and it ends with the worker however that ends.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::store::home::Home;

const PREFIX: &str = "headlet-gpu";

/// The same for every agent that has this state directory, and for their workers.
pub fn claimant(home: &Home) -> String {
    format!("{}-{:08x}", nix::unistd::geteuid(), crc32fast::hash(home.path().as_os_str().as_encoded_bytes()))
}

pub struct Claim {
    pub uuid: String,
    pub worker: i32,
}

/// Those of every other agent.
pub fn of_others(claimant: &str) -> Vec<Claim> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let read = |line: &str| match line.rsplit_once(" @")?.1.split(':').collect::<Vec<_>>()[..] {
        [PREFIX, uuid, by, worker] if by != claimant => Some(Claim { uuid: uuid.into(), worker: worker.parse().ok()? }),
        _ => None,
    };
    String::from_utf8_lossy(&sockets).lines().filter_map(read).collect()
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
    match of_others(claimant).iter().any(|other| uuids.contains(&other.uuid)) {
        true => Err(io::Error::other("another agent has just handed it out")),
        false => Ok(claims),
    }
}
