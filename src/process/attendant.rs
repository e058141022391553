//! A process that serves a task from beside it, as a mount does, and must outlast the task's own processes.
//!
//! It is a subreaper in a session of its own. If the task has a [closing step](crate::model::task::Closing), the
//! worker overlooks it and all below it until that step is over, and then kills whatever is left of it. It kills what
//! is below it sooner if that holds the task up.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::identity::{self, Group, Process};
use super::sys::{self, Reaped, Signals, SingleThreaded, Status};
use super::tree::Tree;
use crate::model::ids::ProcessId;

const NAME: &CStr = c"headlet-attend";
/// For a program that was never started, or whose attendant was killed.
const NO_CODE: u8 = 126;

pub struct Attendant {
    pub process: Process,
    code: PipeReader,
}

impl Attendant {
    /// Runs the command, and passes TERM and WINCH on to it. Without one, it only holds this process's open files.
    pub fn start(command: Option<&mut Command>) -> io::Result<Self> {
        let (code, report) = io::pipe()?;
        let (mut began, beginning) = io::pipe()?;
        let pid = SingleThreaded::check()?.fork(|| i32::from(attend(command, beginning, report).is_err()))?;
        let process = Process::open_if(pid, |_| true);
        let mut problem = String::new();
        began.read_to_string(&mut problem)?;
        let process = process.filter(|_| problem.is_empty()).ok_or_else(|| io::Error::other(problem))?;
        Ok(Self { process, code })
    }

    /// Readable once the command has ended.
    pub fn ended(&self) -> BorrowedFd<'_> {
        self.code.as_fd()
    }

    /// Waits for the command's exit code, as a shell would give it.
    pub fn code(&mut self) -> u8 {
        let mut code = [NO_CODE];
        let _ = self.code.read(&mut code);
        code[0]
    }

    /// Waits until `is_ready`, and says whether that came before the command's end.
    pub fn wait_until(&self, is_ready: impl Fn() -> bool) -> bool {
        while !is_ready() {
            if sys::readable([Some(self.ended())], Some(Duration::from_millis(10))) == [true] {
                return false;
            }
        }
        true
    }

    /// Lets a later step [`find`] it.
    pub fn note_in(&self, file: &Path) -> io::Result<()> {
        std::fs::write(file, serde_json::to_vec(&self.process.id)?)
    }
}

pub fn find(file: &Path) -> Option<Process> {
    let id: ProcessId = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
    Process::open_if(id.pid, |stat| identity::id_of(stat) == id && stat.comm.as_bytes() == NAME.to_bytes())
}

/// Asks the attendant that is noted in `file` to end, and kills it and its command if that takes too long.
pub fn stop(file: &Path, patience: Duration) {
    let Some(process) = find(file) else { return };
    process.signal(Signal::SIGTERM);
    process.signal(Signal::SIGCONT);
    process.wait(Some(Instant::now() + patience));
    if let Some(group) = Group::led_by(process.id.pid).filter(|_| process.is_alive()) {
        group.signal(Signal::SIGKILL);
        process.wait(Some(Instant::now() + patience));
    }
}

/// The sessions of the attendants below the calling process.
pub(super) fn sessions(tree: &Tree) -> HashSet<i32> {
    let everyone = tree.descendants(std::process::id() as i32).into_iter();
    let leaders = everyone.filter(|process| identity::session_of(process.pid) == Some(process.pid));
    let stats = leaders.filter_map(|leader| identity::stat(leader.pid));
    stats.filter(|stat| stat.comm.as_bytes() == NAME.to_bytes()).map(|stat| stat.pid).collect()
}

/// Signals all that runs below the calling process's attendants, and wakes those, should they be stopped.
pub(super) fn signal_what_they_run(signal: Signal) {
    let (tree, me) = (Tree::now(), std::process::id() as i32);
    for attendant in sessions(&tree) {
        for process in tree.descendants(attendant) {
            process.signal(me, &[signal]);
        }
        if let Some(attendant) = Process::open_if(attendant, |stat| stat.comm.as_bytes() == NAME.to_bytes()) {
            attendant.signal(Signal::SIGCONT);
        }
    }
}

fn attend(command: Option<&mut Command>, mut beginning: PipeWriter, mut report: PipeWriter) -> io::Result<()> {
    let (mut child, signals) = begin(command).inspect_err(|error| _ = write!(beginning, "{error}"))?;
    drop(beginning);
    let only_holds = child.is_none();
    loop {
        match sys::reap() {
            Reaped::Child { pid, status, .. } if child.take_if(|child| *child == pid).is_some() => {
                let code = match status {
                    Status::Exited(code) => code,
                    Status::Signaled(signal) => 128 + signal,
                };
                let _ = report.write_all(&[code as u8]);
            }
            Reaped::Child { .. } => {}
            Reaped::Empty if !only_holds => return Ok(()),
            Reaped::Running | Reaped::Empty => {
                sys::readable([Some(signals.fd())], None);
                match (signals.next(), child) {
                    (Some(signal @ (Signal::SIGTERM | Signal::SIGWINCH)), Some(child)) => {
                        let _ = kill(Pid::from_raw(child), signal);
                    }
                    (Some(Signal::SIGTERM), None) => return Ok(()),
                    _ => {}
                }
            }
        }
    }
}

fn begin(command: Option<&mut Command>) -> io::Result<(Option<i32>, Signals)> {
    nix::unistd::setsid()?;
    nix::sys::prctl::set_name(NAME)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // The command would inherit a blocked signal.
    sys::unblock_signals()?;
    let child = command.map(Command::spawn).transpose()?.map(|child| child.id() as i32);
    Ok((child, Signals::take(&[Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGWINCH])?))
}
