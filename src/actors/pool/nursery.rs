//! The agent's end of the spawner's socket. A spawner that has died is replaced when next needed.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;

use actix::Recipient;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::WorkerDied;
use super::link::{Frames, Worker, frames, next};
use crate::actors::watched;
use crate::model::error::{Doing, Result};
use crate::model::ids::WorkerName;
use crate::model::lanes::Lane;
use crate::process::protocol::{self, FromSpawner, SpawnerSetup};
use crate::process::spawner;

/// How to start a spawner.
#[derive(Debug, Clone)]
pub struct Recipe {
    pub program: PathBuf,
    pub setup: SpawnerSetup,
}

/// A spawner that has just started, and what it said of itself.
#[derive(Debug)]
pub struct Launched {
    socket: StdStream,
    pub cgroups: bool,
    pub handlers: Vec<(String, Lane)>,
}

impl Recipe {
    /// This blocks until the spawner answers.
    pub fn launch(&self) -> Result<Launched> {
        let action = format!("start workers from {}", self.program.display());
        match spawner::launch(&self.program, &self.setup).doing(&action)? {
            (socket, FromSpawner::Ready { version: protocol::VERSION, cgroups, handlers }) => {
                Ok(Launched { socket, cgroups, handlers })
            }
            (_, FromSpawner::Failed { problem }) => Err(problem).doing(&action),
            _ => Err("it was built with another version of headlet").doing(&action),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Nursery(mpsc::UnboundedSender<(WorkerName, StdStream)>);

impl Nursery {
    pub fn start(recipe: Recipe, first: Launched, deaths: Recipient<WorkerDied>) -> Self {
        let (orders, taken) = mpsc::unbounded_channel();
        watched::spawn("spawner link", serve(recipe, first, taken, deaths));
        Self(orders)
    }

    pub async fn fork(self, name: WorkerName) -> io::Result<Worker> {
        let (ours, theirs) = StdStream::pair()?;
        // If this is not delivered, `theirs` closes and the greeting fails.
        let _ = self.0.send((name, theirs));
        Worker::greet(ours).await
    }
}

async fn serve(
    recipe: Recipe,
    first: Launched,
    mut orders: mpsc::UnboundedReceiver<(WorkerName, StdStream)>,
    deaths: Recipient<WorkerDied>,
) {
    let mut spawner = connect(first);
    loop {
        let said = async { next::<FromSpawner>(spawner.as_mut()?).await.map(Some).or(Some(None)) };
        tokio::select! {
            biased;
            Some(said) = said => match said {
                Some(FromSpawner::WorkerDied { worker, signal }) => deaths.do_send(WorkerDied { worker, signal }),
                _ => spawner = None,
            },
            order = orders.recv() => {
                let Some((name, theirs)) = order else { return };
                if spawner.is_none() {
                    spawner = relaunch(recipe.clone()).await;
                }
                if let Some(socket) = spawner.as_ref().map(Frames::get_ref) {
                    let _ = socket.async_io(Interest::WRITABLE, || spawner::request_worker(socket.as_fd(), name, theirs.as_fd())).await;
                }
            }
        }
    }
}

async fn relaunch(recipe: Recipe) -> Option<Frames<UnixStream>> {
    tracing::warn!("the spawner has gone; starting another");
    let launched = spawn_blocking(move || recipe.launch()).await.ok()?;
    connect(launched.inspect_err(|error| tracing::error!(%error, "no spawner")).ok()?)
}

fn connect(Launched { socket, .. }: Launched) -> Option<Frames<UnixStream>> {
    socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).map(frames).ok()
}
