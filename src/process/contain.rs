//! Running one program under a worker, with no agent.
//!
//! The calling process plays the agent. The worker is outside its tree, group and session, and
//! ends the program's whole tree when the socket between them closes, however that comes about.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::handlers::Handlers;
use super::identity::{POLL_WITHOUT_PIDFD, Process};
use super::protocol::{self, FromWorker, Recycling, ToWorker};
use super::sys::{self, Signals, SingleThreaded};
use super::worker::{self, WorkerSetup};
use super::{clock, sweep};
use crate::model::ids::WorkerName;
use crate::model::task::{End, Outcome, Task};

const ENDING: [Signal; 2] = [Signal::SIGTERM, Signal::SIGHUP];
const PASSED_ON: [Signal; 5] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGWINCH];

/// Runs the task, and returns once its tree is empty.
pub fn run(task: Task, mut on_stall: impl FnMut(&[crate::model::task::Survivor])) -> io::Result<Outcome> {
    let caller = Process::open_if(nix::unistd::getppid().as_raw(), |_| true);
    let signals = Signals::take(&[&ENDING[..], &PASSED_ON].concat())?;
    let socket = start_worker()?;
    let FromWorker::Hello { worker, .. } = protocol::receive(&socket)? else {
        return Err(io::Error::other("its worker could not be set up"));
    };
    let id = task.id;
    let mut session = None;
    let mut watched = caller;
    let mut asked = false;
    protocol::send(&socket, &ToWorker::Run(Box::new(task)))?;
    loop {
        let pidfd = watched.as_ref().and_then(Process::pidfd);
        let timeout = (watched.is_some() && pidfd.is_none()).then_some(POLL_WITHOUT_PIDFD);
        let [told, _, _] = sys::readable([Some(socket.as_fd()), Some(signals.fd()), pidfd], timeout);
        let order = match signals.next() {
            Some(signal) if PASSED_ON.contains(&signal) => Some(ToWorker::Signal(signal as i32)),
            // A second TERM skips the grace period.
            Some(_) => {
                Some(ToWorker::Kill { task: id, grace: std::mem::replace(&mut asked, true).then_some(Duration::ZERO) })
            }
            None => watched.take_if(|caller| !caller.is_alive()).map(|_| ToWorker::Kill { task: id, grace: None }),
        };
        if let Some(order) = &order {
            let _ = protocol::send(&socket, order);
        }
        match told.then(|| protocol::receive(&socket)) {
            Some(Ok(FromWorker::TreeEmpty(outcome))) => return Ok(outcome),
            Some(Ok(FromWorker::Began(progress))) => session = Some(progress.pid),
            Some(Ok(FromWorker::Stalled(survivors))) => on_stall(&survivors),
            Some(Ok(_)) | None => {}
            Some(Err(_)) => {
                let survivors = sweep::kill_leftovers(&worker, session, Duration::from_secs(5));
                if !survivors.is_empty() {
                    on_stall(&survivors);
                }
                return Ok(Outcome::new(End::WorkerDied { pid: worker.process.pid, signal: None }, clock::wall()));
            }
        }
    }
}

fn start_worker() -> io::Result<UnixStream> {
    let alone = SingleThreaded::check()?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut ours = Some(ours);
    alone.fork_detached(|| {
        // Were this end open in the worker too, it would never see it close.
        ours.take();
        alone.reset_signals();
        let name = WorkerName(fastrand::u64(..));
        let handlers = &Handlers::new();
        let recycling = Recycling { tasks: 1, memory: 0 };
        worker::serve(
            WorkerSetup {
                alone,
                name,
                boot: "",
                cgroup: None,
                has_controllers: false,
                home: None,
                handlers,
                recycling,
            },
            theirs,
        )
    })?;
    ours.ok_or_else(|| io::ErrorKind::NotConnected.into())
}
