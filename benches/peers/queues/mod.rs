//! The queues, each driven through its own command line.

mod gflow;
mod headlet;
mod hyperqueue;
mod pueue;
mod spooler;

use std::process::Command;

pub use self::gflow::Gflow;
pub use self::headlet::{Headlet, embedded, many};
pub use self::hyperqueue::HyperQueue;
use crate::Result;
use crate::commands::{Run, is_installed};
use crate::sandbox::Sandbox;

/// A running daemon. Dropping it ends it and its jobs.
pub trait Queue {
    fn sandbox(&self) -> &Sandbox;
    /// Prints the new job's id.
    fn submit(&self, argv: &[&str]) -> Command;
    /// Submits a job, and waits for it.
    fn run(&self, argv: &[&str]) -> Result;
    fn wait_all(&self) -> Result;
    fn cancel(&self, id: &str) -> Command;
    fn follow(&self, id: &str) -> Command;
    /// Prints a line for every job.
    fn list(&self) -> Command;
    fn count_succeeded(&self) -> Result<usize>;

    fn submit_for_id(&self, argv: &[&str]) -> Result<String> {
        Ok(self.submit(argv).text()?.trim().into())
    }

    /// Submits with one call for each job, then waits for all.
    fn work_through(&self, argv: &[&str], jobs: usize) -> Result {
        (0..jobs).try_for_each(|_| self.submit(argv).succeed())?;
        self.wait_all()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Spooler,
    Headlet,
    Pueue,
    Gflow,
}

impl Peer {
    /// The installed ones. The slow ones are only in the first run.
    pub fn in_run(run: usize) -> impl Iterator<Item = Self> {
        [Self::Spooler, Self::Headlet, Self::Pueue, Self::Gflow].into_iter().filter(move |peer| match peer {
            Self::Spooler => is_installed("tsp"),
            Self::Headlet => true,
            Self::Pueue => run == 0 && is_installed("pueue") && is_installed("pueued"),
            Self::Gflow => run == 0 && is_installed("gflow") && is_installed("tmux"),
        })
    }

    /// These take seconds where the others take milliseconds, so they get fewer jobs.
    pub fn is_slow(self) -> bool {
        matches!(self, Self::Pueue | Self::Gflow)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Spooler => "tsp",
            Self::Headlet => "headlet",
            Self::Pueue => "pueue",
            Self::Gflow => "gflow",
        }
    }

    pub fn start(self, slots: usize) -> Result<Box<dyn Queue>> {
        Ok(match self {
            Self::Spooler => Box::new(spooler::Spooler::start(slots)?),
            Self::Headlet => Box::new(Headlet::start(slots)?),
            Self::Pueue => Box::new(pueue::Pueue::start(slots)?),
            Self::Gflow => Box::new(Gflow::start(slots)?),
        })
    }
}
