//! Giving TERM to a tree in an order that lets its programs save.
//!
//! A *program* is the first process on the way down that handles TERM and is no *launcher*, which is a process whose
//! command line ends with the command that it runs. Programs get TERM first, and what is below them is left to them.
//! The shells and launchers above them are held, so that none goes on to its next command or passes a second TERM on,
//! and get theirs afterwards. *Filters*, which read a program's output, get the time to pass it all on.

mod family;
mod ranks;
mod seen;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::Stat;

pub use self::family::Family;
pub use self::ranks::Ranks;
pub use self::seen::{Seen, was_put_in_background};
pub use self::sequence::{Round, Sequence};
use super::identity::{self, POLL_WITHOUT_PIDFD, Process};
use super::tree::Descendant;
use crate::model::ids::ProcessId;

/// A process that is orphaned deep in the tree comes with no event.
const LOOK_ANYWAY: Duration = Duration::from_secs(1);
/// How long a process may take to act on a STOP.
const STOP_PATIENCE: Duration = Duration::from_millis(50);

/// Carries out a [`Sequence`] on the calling process's descendants.
#[derive(Debug)]
pub struct Stopper {
    sequence: Sequence,
    awaited: Vec<Process>,
    ranks: Ranks,
    /// Write ends of the pipes that held processes read.
    held_open: HashMap<ProcessId, Vec<File>>,
    pub due: Instant,
}

impl Stopper {
    /// Takes the first round. Returns none if no process handles TERM, when the order does not matter.
    pub fn begin(everyone: &[Descendant], sequence: Sequence) -> Option<Self> {
        let stats = stats_of(everyone);
        if !stats.iter().any(|stat| seen::expects(stat, Signal::SIGTERM)) {
            return None;
        }
        let (awaited, ranks, held_open) = Default::default();
        let mut stopper = Self { sequence, awaited, ranks, held_open, due: Instant::now() };
        let all = describe(&stats, Signal::SIGTERM);
        let family = Family::of(&all);
        let round = stopper.sequence.next(&family, Instant::now());
        stopper.ranks = Ranks::among(&family, &round.programs);
        stopper.carry_out(&all, &round);
        Some(stopper)
    }

    /// Readable when [`has_news`](Self::has_news) must be asked.
    pub fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.awaited.iter().filter_map(Process::pidfd).chain(self.ranks.pidfds())
    }

    /// Whether another round is called for.
    pub fn has_news(&mut self) -> bool {
        self.ranks.check();
        self.due <= Instant::now() || !self.awaited.iter().all(Process::is_alive)
    }

    pub fn advance(&mut self, everyone: &[Descendant]) {
        let all = describe(&stats_of(everyone), Signal::SIGTERM);
        let round = self.sequence.next(&Family::of(&all), Instant::now());
        self.carry_out(&all, &round);
    }

    fn carry_out(&mut self, all: &[Seen], round: &Round) {
        let mut held_before = std::mem::take(&mut self.held_open);
        for seen in all.iter().filter(|seen| round.held_open.contains(&seen.id)) {
            self.held_open.insert(seen.id, held_before.remove(&seen.id).unwrap_or_else(|| write_ends(seen)));
        }
        send(&round.stop, Signal::SIGSTOP);
        await_stops(&round.stop);
        send(&round.term, Signal::SIGTERM);
        send(&round.resume, Signal::SIGCONT);
        self.awaited = round.awaited.iter().copied().filter_map(Process::open).collect();
        let pause = if self.awaited.len() < round.awaited.len() {
            // One has ended since the look.
            Duration::from_millis(1)
        } else if self.awaited.iter().any(|process| process.pidfd().is_none()) {
            POLL_WITHOUT_PIDFD
        } else {
            LOOK_ANYWAY
        };
        let latest = Instant::now() + pause;
        self.due = round.due.map_or(latest, |due| due.min(latest));
    }
}

/// Sends a warning to the user's programs. Returns who got it, and the ranks among them.
pub fn warn(everyone: &[Descendant], signal: Signal) -> (Vec<ProcessId>, Ranks) {
    let all = describe(&stats_of(everyone), signal);
    let family = Family::of(&all);
    let places = family.warned();
    let ranks = Ranks::among(&family, &places);
    let warned: Vec<ProcessId> = places.into_iter().map(|at| all[at].id).collect();
    send(&warned, signal);
    (warned, ranks)
}

/// Of those that still live, and whose pid has not changed hands.
fn stats_of(everyone: &[Descendant]) -> Vec<Stat> {
    let me = std::process::id() as i32;
    let stat_of = |it: &Descendant| identity::stat(it.pid).filter(|stat| stat.ppid == it.parent || stat.ppid == me);
    everyone.iter().filter_map(stat_of).filter(identity::is_live).collect()
}

fn describe(stats: &[Stat], signal: Signal) -> Vec<Seen> {
    stats.iter().map(|stat| Seen::read(stat, signal)).collect()
}

fn send(processes: &[ProcessId], signal: Signal) {
    for process in processes.iter().copied().filter_map(Process::open) {
        process.signal(signal);
    }
}

/// A TERM that reaches a process before it has stopped is acted on first.
fn await_stops(processes: &[ProcessId]) {
    let give_up = Instant::now() + STOP_PATIENCE;
    let runs = |id: &ProcessId| identity::stat(id.pid).is_some_and(|stat| matches!(stat.state, 'R' | 'S'));
    for id in processes {
        while runs(id) && Instant::now() < give_up {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// While these are open, a process that collects its child's output takes that child to be running still.
fn write_ends(reader: &Seen) -> Vec<File> {
    let open = |descriptor: i32, pipe: u64| {
        // The process could put any file at that number, so it is checked before it is really opened.
        let path = format!("/proc/{}/fd/{descriptor}", reader.id.pid);
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        handle.metadata().ok().filter(|found| found.file_type().is_fifo() && found.ino() == pipe)?;
        let again = format!("/proc/self/fd/{}", handle.as_raw_fd());
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(again).ok()
    };
    reader.own_pipes().filter(|end| end.reads).filter_map(|end| open(end.descriptor, end.pipe)).collect()
}
