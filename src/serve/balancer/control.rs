//! Finding, starting and ending balancers' processes. All of it blocks.
//!
//! A balancer is known by its socket, whose other end the kernel names, or else by that socket's path in its arguments.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use super::process::{FLAG, NAME};
use super::protocol::{BalancerSetup, StartResult};
use crate::model::ids::ProcessId;
use crate::process::identity::{self, Process};
use crate::process::outsiders::Outsiders;
use crate::process::patience::Patience;
use crate::process::{protocol, sockets, spawner};
use crate::store::home::{self, Home};

const START: Patience = Patience::seconds(10, "the new process");
const KILL: Patience = Patience::seconds(3, "its process, which got KILL,");

fn folder(home: &Home) -> PathBuf {
    home.path().join("balancers")
}

pub fn socket_of(home: &Home, incarnation: &str) -> PathBuf {
    folder(home).join(format!("{incarnation}.sock"))
}

/// Connects to the balancer, if there is one that takes calls, and continues it if it was stopped.
pub fn find(socket: &Path) -> io::Result<Option<(UnixStream, ProcessId)>> {
    let Some((connection, process)) = connect(socket)? else { return Ok(None) };
    process.signal(Signal::SIGCONT);
    Ok(Some((connection, process.id)))
}

fn connect(socket: &Path) -> io::Result<Option<(UnixStream, Process)>> {
    use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
    let connection = match home::connect_at_once(socket) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => return Ok(None),
        connected => connected?,
    };
    let pid = rustix::net::sockopt::socket_peercred(&connection)?.pid.as_raw_pid();
    let process = Process::open_if(pid, |stat| stat.comm.as_bytes() == NAME.to_bytes())
        .ok_or_else(|| io::Error::other(format!("its process, {pid}, cannot be found")))?;
    Ok(Some((connection, process)))
}

/// Starts one from `program`, to serve on `port`. It takes no client before an agent has given it routes.
pub fn start(program: &Path, setup: &BalancerSetup, port: &TcpListener) -> io::Result<()> {
    setup.socket.as_path().parent().map_or(Ok(()), home::create_private)?;
    let (starting, detached): (_, StartResult) =
        spawner::launch_by(Command::new(program).arg0("headlet-balancer"), FLAG, setup)?;
    detached.map_err(io::Error::other)?;
    sockets::send_descriptor(starting.as_fd(), 0, port.as_fd())?;
    starting.set_read_timeout(Some(START.limit))?;
    match protocol::receive::<StartResult>(&starting) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(START.ran_out()),
        started => started?.map_err(io::Error::other),
    }
}

/// The balancers whose sockets are or were in this folder, each with its socket.
fn running_in(folder: &Path) -> Vec<(PathBuf, ProcessId)> {
    let home = folder.parent().unwrap_or(folder);
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let balancer = |pid: i32| {
        let stat = identity::stat(pid).filter(|stat| stat.comm.as_bytes() == NAME.to_bytes())?;
        let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let setup: BalancerSetup = serde_json::from_slice(arguments.split(|&byte| byte == 0).nth(2)?).ok()?;
        let socket = setup.socket.as_path();
        // In a container, the same path leads to another agent's directory.
        let its_home = Path::new(&format!("/proc/{pid}/root")).join(home.strip_prefix("/").ok()?);
        let is_ours = socket.parent() == Some(folder) && inode(&its_home)? == inode(home)?;
        is_ours.then(|| (socket.into(), identity::id_of(&stat)))
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| balancer(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// Ends the balancers whose sockets are chosen, and those `known`. The error is `TimedOut` if the kernel keeps one.
fn end_each(folder: &Path, is_chosen: impl Fn(&Path) -> bool, known: Option<ProcessId>) -> io::Result<()> {
    let running = running_in(folder).into_iter().filter(|(socket, _)| is_chosen(socket));
    let mut processes: Vec<_> = running.map(|(_, process)| process).chain(known).collect();
    let mut result = Ok(());
    let sockets = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    for socket in sockets.filter(|socket| is_chosen(socket)) {
        // One that was continued now would take the waiting clients with it.
        match connect(&socket) {
            Ok(found) => {
                processes.extend(found.map(|(_, process)| process.id));
                let _ = std::fs::remove_file(socket);
            }
            Err(error) => result = Err(error),
        }
    }
    let alive = |_| processes.iter().copied().filter(|&process| !identity::is_gone(process)).collect();
    let survivors = Outsiders::without_grace(KILL.limit).end(alive);
    result.and(if survivors.is_empty() { Ok(()) } else { Err(KILL.ran_out()) })
}

/// Returns once no process is left that has or had this socket. `known` is one.
pub fn end(socket: &Path, known: Option<ProcessId>) -> io::Result<()> {
    end_each(socket.parent().unwrap_or(socket), |other| other == socket, known)
}

/// Ends every balancer of the state directory but those of these incarnations. The caller holds the agent's lock.
pub fn end_all_but(home: &Home, kept: &[&str]) -> io::Result<()> {
    let kept: Vec<_> = kept.iter().map(|incarnation| socket_of(home, incarnation)).collect();
    end_each(&folder(home), |socket| !kept.iter().any(|kept| kept == socket), None)
}

/// Whether one was ever started here. If not, no one need look through the machine's processes.
pub fn has_had_any(home: &Home) -> bool {
    folder(home).exists()
}

/// Whether any may be running.
#[cfg(feature = "cli")]
pub fn any_in(home: &Home) -> bool {
    let folder = folder(home);
    std::fs::read_dir(&folder).is_ok_and(|mut sockets| sockets.next().is_some() || !running_in(&folder).is_empty())
}
