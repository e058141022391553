//! The spawner: a small, single-threaded process from which workers are forked, so that they
//! start quickly and share memory.
//!
//! It is a subreaper too. When a worker is killed, everything it held becomes the spawner's, and
//! is killed at once, with or without an agent. It exits when its agent and its workers have.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handlers::Handlers;
use super::protocol::{self, FromSpawner, FromWorker, SpawnerSetup};
use super::sys::{self, Reaped, Signals, SingleThreaded, Status};
use super::tree::Tree;
use super::worker::{self, WorkerSetup};
use super::{cgroup, controllers, identity, sockets};
use crate::model::ids::WorkerName;
use crate::store::home::Home;

/// The first argument of a program that is to serve as the spawner.
pub const FLAG: &str = "--headlet-spawner";
/// How long a dead worker's processes get to die before its death is reported all the same.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(1);
const READY_WITHIN: Duration = Duration::from_secs(30);

/// Starts a spawner from `program`, and returns the socket to it with its first message.
pub fn launch(program: &Path, setup: &SpawnerSetup) -> io::Result<(UnixStream, FromSpawner)> {
    if let Some(mut in_scope) = (setup.cgroups && setup.enforces).then(controllers::scope_command).flatten() {
        let for_others = program
            .strip_prefix("/proc/self")
            .map(|rest| Path::new("/proc").join(std::process::id().to_string()).join(rest));
        match launch_by(in_scope.arg("--").arg(for_others.as_deref().unwrap_or(program)), FLAG, setup) {
            Ok(launched) => return Ok(launched),
            Err(_) => tracing::warn!("systemd-run gave no scope for the jobs, so their memory is watched instead"),
        }
    }
    launch_by(Command::new(program).arg0("headlet-worker"), FLAG, setup)
}

/// Runs a worker program in the role that `flag` names. It detaches, and greets on its stdin.
pub fn launch_by<G: DeserializeOwned>(
    command: &mut Command,
    flag: &str,
    setup: &impl Serialize,
) -> io::Result<(UnixStream, G)> {
    let (socket, theirs) = UnixStream::pair()?;
    let mut first = command
        .args([flag, &serde_json::to_string(setup)?])
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    // While the command holds the other end, a program that exits without a word goes unnoticed.
    command.stdin(Stdio::null());
    socket.set_read_timeout(Some(READY_WITHIN))?;
    let greeting = protocol::receive(&socket);
    if greeting.is_err() {
        let _ = first.kill();
    }
    // It exits as soon as it has forked. A host that reaps all its children may have been quicker.
    let _ = first.wait();
    let silent = |_| io::Error::other("it did not answer as a worker; does its `main` begin with headlet::init()?");
    Ok((socket, greeting.map_err(silent)?))
}

/// Asks for a worker that will talk on `theirs`.
pub fn request_worker(spawner: BorrowedFd<'_>, name: WorkerName, theirs: BorrowedFd<'_>) -> io::Result<()> {
    sockets::send_descriptor(spawner, name.0, theirs)
}

/// Becomes the spawner, in a process that [`launch`] started.
pub fn main(setup: &OsStr, handlers: &Handlers) -> ! {
    let report = |error: io::Error| {
        let agent = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
        let _ = agent.and_then(|agent| protocol::send(&agent, &FromSpawner::Failed { problem: error.to_string() }));
        1
    };
    let detached = SingleThreaded::check().and_then(|alone| {
        alone.close_all_but(None);
        alone.reset_signals();
        let setup: SpawnerSetup = serde_json::from_slice(setup.as_encoded_bytes())?;
        // Before the fork, while no other process is in its cgroup.
        let controlled = (setup.cgroups && setup.enforces).then(controllers::enable_beneath_me).flatten();
        alone.fork_detached(|| Spawner::set_up(alone, setup, controlled, handlers).map_or_else(report, Spawner::serve))
    });
    sys::exit_now(detached.map_or_else(report, |()| 0))
}

struct Spawner<'a> {
    alone: SingleThreaded,
    setup: SpawnerSetup,
    home: Home,
    handlers: &'a Handlers,
    cgroup: Option<PathBuf>,
    has_controllers: bool,
    signals: Signals,
    agent: Option<UnixStream>,
    workers: HashMap<i32, WorkerName>,
    /// Dead workers, whose deaths are reported once what they left is gone.
    dead: Vec<(WorkerName, Option<i32>)>,
    /// While orphans remain: when to stop holding back those reports.
    sweeping_until: Option<Instant>,
}

impl<'a> Spawner<'a> {
    fn set_up(
        alone: SingleThreaded,
        setup: SpawnerSetup,
        controlled: Option<PathBuf>,
        handlers: &'a Handlers,
    ) -> io::Result<Self> {
        std::env::set_current_dir("/")?;
        nix::sys::prctl::set_child_subreaper(true)?;
        nix::sys::prctl::set_name(c"headlet-spawner")?;
        if let Some(soft) = setup.open_files {
            setrlimit(Resource::RLIMIT_NOFILE, soft, getrlimit(Resource::RLIMIT_NOFILE)?.1)?;
        }
        // TERM is taken and dropped: the spawner stays for as long as a worker needs it.
        let signals = Signals::take(&[Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
        let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        sys::drop_stdio()?;
        let has_controllers = controlled.is_some();
        let cgroup = controlled.or_else(|| setup.cgroups.then(cgroup::writable_parent).flatten());
        let ready = FromSpawner::Ready {
            version: protocol::VERSION,
            cgroups: cgroup.is_some(),
            has_controllers,
            handlers: handlers.catalogue(),
            process: identity::stat(std::process::id() as i32).map(|stat| identity::id_of(&stat)),
        };
        protocol::send(&agent, &ready)?;
        LazyLock::force(&sys::UNCHANGED_PAGES);
        // A stopped agent must not stop the spawner too.
        agent.set_nonblocking(true)?;
        let home = Home::at(setup.home.as_path());
        let agent = Some(agent);
        Ok(Self {
            alone,
            setup,
            home,
            handlers,
            cgroup,
            has_controllers,
            signals,
            agent,
            workers: HashMap::new(),
            dead: Vec::new(),
            sweeping_until: None,
        })
    }

    fn serve(mut self) -> i32 {
        while self.reap() || self.agent.is_some() {
            let reports_due = self.sweeping_until.filter(|_| !self.dead.is_empty());
            let timeout = reports_due.map(|due| due.saturating_duration_since(Instant::now()));
            let sources = [self.agent.as_ref().map(AsFd::as_fd), Some(self.signals.fd())];
            let sources = sources.map(|fd| Some((fd?, PollFlags::POLLIN)));
            let [asked, _] =
                if timeout.is_some() { sys::ready(sources, timeout) } else { sys::rest_until_ready(sources) };
            self.signals.next();
            if asked && self.fork_worker().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
                self.agent = None;
            }
        }
        0
    }

    fn fork_worker(&mut self) -> io::Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        let (name, socket) = sockets::receive_descriptor(agent.as_fd())?;
        let Some(socket) = socket.map(UnixStream::from) else { return Ok(()) };
        let name = WorkerName(name);
        let worker_setup = WorkerSetup {
            alone: self.alone,
            name,
            boot: &self.setup.boot,
            cgroup: self.cgroup_of(name),
            has_controllers: self.has_controllers,
            home: Some(&self.home),
            handlers: self.handlers,
            recycling: self.setup.recycling,
        };
        let mut socket = Some(socket);
        let forked = self.alone.fork(|| {
            self.alone.close_all_but(socket.as_ref().map(AsFd::as_fd));
            socket.take().map_or(1, |socket| worker::serve(worker_setup, socket))
        });
        match (forked, socket) {
            (Ok(pid), _) => drop(self.workers.insert(pid, name)),
            (Err(error), Some(socket)) => {
                drop(protocol::send(&socket, &FromWorker::SetupFailed { problem: error.to_string() }))
            }
            (Err(_), None) => {}
        }
        Ok(())
    }

    fn cgroup_of(&self, name: WorkerName) -> Option<PathBuf> {
        self.cgroup.as_ref().map(|parent| cgroup::of_worker(parent, name))
    }

    /// Says whether any child is left.
    fn reap(&mut self) -> bool {
        let has_children = loop {
            let (pid, status) = match sys::reap() {
                Reaped::Child { pid, status, .. } => (pid, status),
                last => break matches!(last, Reaped::Running),
            };
            match (self.workers.remove(&pid), status) {
                (None, _) => {}
                (Some(name), Status::Exited(0)) => {
                    if let Some(cgroup) = &self.cgroup_of(name) {
                        cgroup::remove(cgroup);
                    }
                }
                (Some(name), _) => {
                    if let Some(cgroup) = &self.cgroup_of(name) {
                        let _ = cgroup::kill(cgroup);
                    }
                    self.dead.push((name, if let Status::Signaled(signal) = status { Some(signal) } else { None }));
                    self.sweeping_until = Some(Instant::now() + ORPHAN_PATIENCE);
                }
            }
        };
        self.sweep();
        has_children
    }

    /// Any child that is not a worker is what a dead worker left.
    fn sweep(&mut self) {
        let Some(until) = self.sweeping_until else { return };
        let me = std::process::id() as i32;
        let mut orphans = Tree::now().children(me);
        orphans.retain(|child| !self.workers.contains_key(&child.pid));
        for orphan in &orphans {
            orphan.signal(me, &[Signal::SIGKILL]);
        }
        if orphans.is_empty() {
            self.sweeping_until = None;
        } else if Instant::now() < until {
            return;
        }
        for (worker, signal) in std::mem::take(&mut self.dead) {
            if let Some(cgroup) = &self.cgroup_of(worker) {
                cgroup::remove(cgroup);
            }
            if let Some(agent) = &self.agent {
                let _ = protocol::send(agent, &FromSpawner::WorkerDied { worker, signal });
            }
        }
    }
}
