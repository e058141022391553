//! The process that a balancer runs in. It sits outside the agent's tree, and goes by the last routes that it was given,
//! whether or not there is an agent.

use std::ffi::{CStr, OsStr};
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use rustix::fs::{Mode, OFlags};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;

use super::protocol::{BalancerSetup, Routes, StartResult, Traffic};
use super::rotation::Rotation;
use crate::actors::pool::{frames, next};
use crate::process::sys::{self, SingleThreaded};
use crate::process::{protocol, raise_open_files, sockets, users};
use crate::store::home;

/// The first argument of a program that is to serve as a balancer.
pub const FLAG: &str = "--headlet-balancer";
/// As much of it as the kernel keeps.
pub const NAME: &CStr = c"headlet-balance";

/// No load may wake the agent more often than this.
const REPORT_EVERY: Duration = Duration::from_millis(50);
const LOOK_AROUND_EVERY: Duration = Duration::from_millis(500);

/// Becomes a balancer, in a process that [`super::control::start`] started.
pub fn main(setup: &OsStr) -> ! {
    let report = |error: io::Error| {
        let _ = starter().and_then(|starter| protocol::send(&starter, &StartResult::Err(error.to_string())));
        1
    };
    let detached = SingleThreaded::check().and_then(|alone| {
        alone.close_all_but(None);
        alone.reset_signals();
        sys::ignore_closed_pipes();
        let setup: BalancerSetup = serde_json::from_slice(setup.as_encoded_bytes())?;
        alone.fork_detached(|| run(alone, &setup).map_or_else(report, |()| 0))
    });
    sys::exit_now(detached.map_or_else(report, |()| 0))
}

fn starter() -> io::Result<StdStream> {
    io::stdin().as_fd().try_clone_to_owned().map(StdStream::from)
}

fn run(alone: SingleThreaded, setup: &BalancerSetup) -> io::Result<()> {
    std::env::set_current_dir("/")?;
    nix::sys::prctl::set_name(NAME)?;
    raise_open_files();
    let starter = starter()?;
    protocol::send(&starter, &StartResult::Ok(()))?;
    let (_, port) = sockets::receive_descriptor(starter.as_fd())?;
    let port = TcpListener::from(port.ok_or_else(|| io::Error::other("it was given no port"))?);
    port.set_nonblocking(true)?;
    let agents = home::listen(setup.socket.as_path())?;
    let socket_file = rustix::fs::open(setup.socket.as_path(), OFlags::PATH, Mode::empty())?;
    // Before it becomes a user, who could stop it and keep the agent waiting.
    protocol::send(&starter, &StartResult::Ok(()))?;
    drop(starter);
    sys::drop_stdio()?;
    let agents_uid = nix::unistd::geteuid().as_raw();
    if let Some(owner) = &setup.owner {
        users::switch_to(owner, alone)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve_agents(agents, agents_uid, &socket_file, port))
}

/// Returns once no agent could find it any more, since nothing else would then free its port.
async fn serve_agents(
    agents: std::os::unix::net::UnixListener,
    agents_uid: u32,
    socket_file: &OwnedFd,
    port: TcpListener,
) -> io::Result<()> {
    let rotation = Arc::new(Rotation::default());
    tokio::spawn(super::accept(port.try_clone()?, Arc::clone(&rotation)));
    let is_an_agent = |caller: &UnixStream| {
        std::future::ready(caller.peer_cred().is_ok_and(|peer| [0, agents_uid].contains(&peer.uid())))
    };
    let callers = sockets::accepted(UnixListenerStream::new(UnixListener::from_std(agents)?));
    let mut callers = std::pin::pin!(callers.filter(is_an_agent));
    let mut agent = None;
    loop {
        let attend = async {
            if let Some(agent) = agent.take() {
                let _ = obey(agent, &port, &rotation).await;
            }
            while rustix::fs::fstat(socket_file).is_ok_and(|file| file.st_nlink > 0) {
                tokio::time::sleep(LOOK_AROUND_EVERY).await;
                rotation.drop_the_dead(false);
            }
        };
        // Only one agent holds the lock, so the last one is gone even if its socket is not.
        agent = tokio::select! {
            Some(caller) = callers.next() => Some(caller),
            () = attend => return Ok(()),
        };
    }
}

async fn obey(mut agent: UnixStream, port: &TcpListener, rotation: &Rotation) -> io::Result<()> {
    agent.async_io(Interest::WRITABLE, || sockets::send_descriptor(agent.as_fd(), 0, port.as_fd())).await?;
    let (orders, mut reports) = agent.split();
    let mut orders = frames(orders);
    let Some(first) = next::<Routes>(&mut orders).await else { return Ok(()) };
    rotation.set(first);
    // All that came while there was no agent would read as one burst.
    let first = rotation.traffic();
    let mut traffic = Traffic { requests: first.has_waiting.into(), ..first };
    loop {
        reports.write_all(&protocol::frame(&traffic)?).await?;
        let has_news = async {
            tokio::time::sleep(REPORT_EVERY).await;
            rotation.changed().await;
        };
        tokio::select! {
            routes = next(&mut orders) => rotation.set(routes.ok_or(io::ErrorKind::UnexpectedEof)?),
            () = has_news => {}
        }
        traffic = rotation.traffic();
    }
}
