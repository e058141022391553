//! Finding, starting and ending balancers' processes. All of it blocks.
//!
//! A balancer is known by its socket alone, whose other end the kernel names.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::process::{FLAG, NAME};
use super::protocol::{BalancerSetup, StartResult};
use crate::model::ids::ProcessId;
use crate::process::identity::{self, Process};
use crate::process::outsiders::Outsiders;
use crate::process::{protocol, sockets, spawner};
use crate::store::home::{self, Home};

const KILL_PATIENCE: Duration = Duration::from_secs(3);

fn folder(home: &Home) -> PathBuf {
    home.path().join("balancers")
}

pub fn socket_of(home: &Home, incarnation: &str) -> PathBuf {
    folder(home).join(format!("{incarnation}.sock"))
}

/// Connects to the balancer, if there is one.
pub fn find(socket: &Path) -> io::Result<Option<(UnixStream, ProcessId)>> {
    let connection = match home::connect_at_once(socket) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        connected => connected?,
    };
    let pid = rustix::net::sockopt::socket_peercred(&connection)?.pid.as_raw_pid();
    let process = Process::open_if(pid, |stat| stat.comm.as_bytes() == NAME.to_bytes())
        .ok_or_else(|| io::Error::other(format!("its process, {pid}, cannot be found")))?;
    // It may have been stopped.
    process.signal(Signal::SIGCONT);
    Ok(Some((connection, process.id)))
}

/// Starts one from `program`, to serve on `port`. It takes no client before an agent has given it routes.
pub fn start(program: &Path, setup: &BalancerSetup, port: &TcpListener) -> io::Result<()> {
    setup.socket.as_path().parent().map_or(Ok(()), home::create_private)?;
    let (starting, detached): (_, StartResult) =
        spawner::launch_by(Command::new(program).arg0("headlet-balancer"), FLAG, setup)?;
    detached.map_err(io::Error::other)?;
    sockets::send_descriptor(starting.as_fd(), 0, port.as_fd())?;
    protocol::receive::<StartResult>(&starting)?.map_err(io::Error::other)
}

/// Returns once its process is gone. `known` is that process, which may have lost its socket.
pub fn end(socket: &Path, known: Option<ProcessId>) -> io::Result<()> {
    let kill = |process: ProcessId| {
        let alive = |_| Vec::from_iter(Some(process).filter(|&process| !identity::is_gone(process)));
        match Outsiders::without_grace(KILL_PATIENCE).end(alive)[..] {
            [] => Ok(()),
            _ => Err(io::Error::other(format!("KILL has not ended its process, {}", process.pid))),
        }
    };
    known.map_or(Ok(()), kill)?;
    find(socket)?.map_or(Ok(()), |(_, process)| kill(process))?;
    let _ = std::fs::remove_file(socket);
    Ok(())
}

/// Ends every balancer of the state directory but those of these incarnations. The caller holds the agent's lock.
pub fn end_all_but(home: &Home, kept: &[&str]) -> io::Result<()> {
    let mut result = Ok(());
    for socket in std::fs::read_dir(folder(home)).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if !kept.iter().any(|incarnation| socket == socket_of(home, incarnation)) {
            result = result.and(end(&socket, None));
        }
    }
    result
}

/// Whether any may be running.
#[cfg(feature = "cli")]
pub fn any_in(home: &Home) -> bool {
    std::fs::read_dir(folder(home)).is_ok_and(|mut sockets| sockets.next().is_some())
}
