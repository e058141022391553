//! Real workers, which the spawner forks. A spawner that has died is replaced when next needed.

use std::cell::Cell;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use actix::Recipient;
use async_trait::async_trait;
use nix::sys::signal::Signal;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::link::{Frames, Worker, frames, next};
use super::{Sighting, WorkerDied, Workers};
use crate::actors::watched;
use crate::model::error::{Doing, Result};
use crate::model::ids::{ProcessId, WorkerId, WorkerName};
use crate::model::lanes::Lane;
use crate::model::task::Survivor;
use crate::process::identity::{self, Process};
use crate::process::protocol::{self, FromSpawner, SpawnerSetup};
use crate::process::record::Record;
use crate::process::{REBIND, spawner, sweep};
use crate::store::home::{self, Home};

/// How long KILL may take before the survivors are named.
const KILL_PATIENCE: Duration = Duration::from_secs(3);
/// A spawner that has not forked a worker after this long may have been stopped.
const FORK_PATIENCE: Duration = Duration::from_secs(1);

/// How to start a spawner.
#[derive(Debug, Clone)]
pub struct SpawnerCommand {
    pub program: PathBuf,
    pub setup: SpawnerSetup,
}

/// A spawner that has just started, and what it said of itself.
#[derive(Debug)]
pub struct LaunchedSpawner {
    socket: StdStream,
    process: Option<ProcessId>,
    pub cgroups: bool,
    pub has_controllers: bool,
    pub handlers: Vec<(String, Lane)>,
}

impl SpawnerCommand {
    /// This blocks until the spawner answers.
    pub fn launch(&self) -> Result<LaunchedSpawner> {
        let action = format!("start workers from {}", self.program.display());
        match spawner::launch(&self.program, &self.setup).doing(&action)? {
            (
                socket,
                FromSpawner::Ready { version: protocol::VERSION, cgroups, handlers, process, has_controllers },
            ) => Ok(LaunchedSpawner { socket, process, cgroups, has_controllers, handlers }),
            (_, FromSpawner::Failed { problem }) => Err(problem).doing(&action),
            _ => Err("it was built with another version of headlet").doing(&action),
        }
    }
}

pub struct SpawnedWorkers {
    orders: mpsc::UnboundedSender<(WorkerName, StdStream)>,
    spawner: Rc<Cell<Option<ProcessId>>>,
    home: Home,
    boot: String,
}

impl SpawnedWorkers {
    pub fn start(command: SpawnerCommand, first: LaunchedSpawner, deaths: Recipient<WorkerDied>) -> Self {
        let (orders, taken) = mpsc::unbounded_channel();
        let spawner = Rc::new(Cell::new(first.process));
        let home = Home::at(command.setup.home.as_path());
        let workers = Self { orders, spawner: Rc::clone(&spawner), home, boot: command.setup.boot.clone() };
        watched::spawn("spawner link", serve(command, first, spawner, taken, deaths));
        workers
    }
}

#[async_trait(?Send)]
impl Workers for SpawnedWorkers {
    async fn start(&self, name: WorkerName) -> io::Result<Worker> {
        let (ours, theirs) = StdStream::pair()?;
        // If this is not delivered, `theirs` closes and the greeting fails.
        let _ = self.orders.send((name, theirs));
        let mut greeted = std::pin::pin!(Worker::greet(ours));
        loop {
            match tokio::time::timeout(FORK_PATIENCE, &mut greeted).await {
                Ok(worker) => return worker,
                Err(_) => signal(self.spawner.get(), Signal::SIGCONT),
            }
        }
    }

    async fn look_for(&self, worker: &WorkerId) -> Sighting {
        let has_rebooted = worker.boot != self.boot;
        let home = self.home.clone();
        let worker = worker.clone();
        let greeted = match spawn_blocking(move || reach(&home, &worker, has_rebooted)).await {
            Ok(ControlFlow::Continue(socket)) => Worker::greet(socket).await,
            Ok(ControlFlow::Break(sighting)) => return sighting,
            Err(error) => Err(error.into()),
        };
        let greeted = greeted.inspect_err(|error| tracing::debug!(%error, "the worker did not greet"));
        greeted.map_or(Sighting::Unreachable(None), Sighting::Connected)
    }

    fn is_gone(&self, worker: &WorkerId) -> bool {
        identity::is_gone(worker.process)
    }

    async fn end_processes(&self, worker: &WorkerId, session: Option<i32>) -> Result<Vec<Survivor>> {
        let worker = worker.clone();
        let home = self.home.clone();
        let session = move |worker: &WorkerId| session.or_else(|| sweep::recorded_session(&home, worker));
        Ok(spawn_blocking(move || sweep::kill_leftovers(&worker, session(&worker), KILL_PATIENCE)).await?)
    }

    fn wake(&self, worker: &WorkerId) {
        signal(Some(worker.process).filter(|_| worker.boot == self.boot), Signal::SIGCONT);
    }

    fn kill(&self, worker: &WorkerId) {
        signal(Some(worker.process).filter(|_| worker.boot == self.boot), Signal::SIGKILL);
    }

    fn remove_files(&self, dead: WorkerId) {
        let home = self.home.clone();
        spawn_blocking(move || sweep::remove_files(&home, &dead));
    }
}

fn signal(process: Option<ProcessId>, signal: Signal) {
    if let Some(process) = process.and_then(Process::open) {
        process.signal(signal);
    }
}

/// Connects to the worker, or finds out why that cannot be done.
fn reach(home: &Home, worker: &WorkerId, has_rebooted: bool) -> ControlFlow<Sighting, StdStream> {
    let read_record = || Record::read(&home.worker_record(worker.name));
    if !has_rebooted && !identity::is_gone(worker.process) {
        if let Ok(socket) = home::connect(&home.worker_socket(worker.name)) {
            return ControlFlow::Continue(socket);
        }
        // It is on its way out, or its socket was deleted.
        let _ = home::create_private(&home.workers());
        if let Some(process) = Process::open(worker.process) {
            process.signal(REBIND);
        }
        return ControlFlow::Break(Sighting::Unreachable(read_record().ok()));
    }
    let record = match read_record() {
        Ok(record) if record.worker == *worker => Ok(record),
        Ok(_) => Err("it is another process's".to_owned()),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
            return ControlFlow::Break(Sighting::Unreachable(None));
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err("it is missing".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    ControlFlow::Break(Sighting::Gone { record, has_rebooted })
}

async fn serve(
    command: SpawnerCommand,
    first: LaunchedSpawner,
    process: Rc<Cell<Option<ProcessId>>>,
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
                    let launched = relaunch(command.clone()).await;
                    process.set(launched.as_ref().and_then(|launched| launched.process));
                    spawner = launched.and_then(connect);
                }
                if let Some(socket) = spawner.as_ref().map(Frames::get_ref) {
                    let _ = socket.async_io(Interest::WRITABLE, || spawner::request_worker(socket.as_fd(), name, theirs.as_fd())).await;
                }
            }
        }
    }
}

async fn relaunch(command: SpawnerCommand) -> Option<LaunchedSpawner> {
    tracing::warn!("the spawner has gone; starting another");
    let launched = spawn_blocking(move || command.launch()).await.ok()?;
    launched.inspect_err(|error| tracing::error!(%error, "no spawner")).ok()
}

fn connect(LaunchedSpawner { socket, .. }: LaunchedSpawner) -> Option<Frames<UnixStream>> {
    socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).map(frames).ok()
}
