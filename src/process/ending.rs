//! The steps from TERM to KILL, as taken by the subreaper at the top of a tree.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::cgroup;
use super::identity::Group;
use super::stopping::{Sequence, Stopper};
use super::tree::{self, Descendant, Tree};
use crate::model::ids::ProcessId;
use crate::model::task::Survivor;
use crate::model::task_spec::KillMode;

/// CONT lets a stopped process act on its TERM.
const ASK: &[Signal] = &[Signal::SIGTERM, Signal::SIGCONT];
const FIRST_REPEAT: Duration = Duration::from_millis(250);
const LONGEST_REPEAT: Duration = Duration::from_secs(30);
/// How long KILL may take before the survivors are named. Freeing a large GPU job takes seconds.
const PATIENCE: Duration = Duration::from_secs(3);

/// The job's process group.
#[derive(Debug, Clone, Copy)]
pub struct JobGroup {
    pub group: Option<Group>,
    /// Once its leader is reaped, the group's id may pass to a stranger.
    pub leader_alive: bool,
}

impl JobGroup {
    fn signallable(self) -> Option<Group> {
        self.group.filter(|_| self.leader_alive)
    }
}

#[derive(Debug)]
pub struct Ending {
    me: i32,
    /// Whether TERM is only for the job's process group.
    is_for_group: bool,
    /// When the next round of KILL is due.
    due: Instant,
    killing_since: Option<Instant>,
    /// Whether survivors are named without waiting for [`PATIENCE`].
    is_overdue: bool,
    /// Who has had the current signal. A second TERM makes many programs skip their clean-up.
    told: HashSet<i32>,
    /// During the grace period, if processes get their TERM in turn and not all at once.
    stopper: Option<Stopper>,
}

impl Ending {
    pub fn begin(tree: &Tree, job: JobGroup, mode: KillMode, grace: Duration) -> Self {
        Self::begin_after(&[], tree, job, mode, grace)
    }

    /// `warned` have had a TERM already.
    pub fn begin_after(warned: &[ProcessId], tree: &Tree, job: JobGroup, mode: KillMode, grace: Duration) -> Self {
        let now = Instant::now();
        let mut ending = Self {
            me: std::process::id() as i32,
            is_for_group: mode == KillMode::Group,
            due: now + grace,
            killing_since: None,
            is_overdue: false,
            told: HashSet::new(),
            stopper: None,
        };
        if grace.is_zero() {
            return ending;
        }
        // Listing comes first, so that what a TERM handler starts is left to do its work.
        let everyone = tree.own_descendants();
        if matches!(mode, KillMode::Auto | KillMode::Main) {
            ending.stopper = Stopper::begin(&everyone, Sequence::new(mode == KillMode::Main, now + grace / 2, warned));
        }
        if ending.stopper.is_none() {
            ending.ask_all(everyone, job);
        }
        ending
    }

    fn ask_all(&mut self, everyone: Vec<Descendant>, job: JobGroup) {
        self.told.extend(everyone.iter().map(|process| process.pid));
        let whole = job.signallable();
        let apart: Vec<_> =
            everyone.into_iter().filter(|process| !whole.is_some_and(|group| group.contains(process.pid))).collect();
        // One signal to the group also reaches whatever its members fork meanwhile.
        if let Some(group) = whole {
            for &signal in ASK {
                group.signal(signal);
            }
        }
        for process in apart {
            self.ask(process, job);
        }
    }

    fn ask(&self, process: Descendant, job: JobGroup) {
        if !self.is_for_group || job.group.is_some_and(|group| group.contains(process.pid)) {
            process.signal(self.me, ASK);
        }
    }

    /// Cancellation only escalates: a longer grace changes nothing.
    pub fn shorten_grace(&mut self, grace: Duration) {
        self.due = self.due.min(Instant::now() + grace);
    }

    /// Has the next round of KILL name its survivors, however short a time they have had.
    pub fn note_overdue(&mut self) {
        self.is_overdue = true;
    }

    /// When [`escalate`](Self::escalate) must be called even if no child ends.
    pub fn due(&self) -> Instant {
        self.stopper.as_ref().map_or(self.due, |stopper| stopper.due.min(self.due))
    }

    /// It must also be called when one of these is readable.
    pub fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.stopper.iter().flat_map(Stopper::pidfds)
    }

    /// Whether the grace period is running and nobody's TERM is due, so that a look at the tree would be wasted.
    pub fn only_waits(&mut self) -> bool {
        if self.due <= Instant::now() || self.needed_kill() {
            return false;
        }
        match &mut self.stopper {
            Some(stopper) => !stopper.has_news(),
            None => Tree::now().children(self.me).iter().all(|child| self.told.contains(&child.pid)),
        }
    }

    pub fn needed_kill(&self) -> bool {
        self.killing_since.is_some()
    }

    /// How long the tree has outlived KILL.
    pub fn killing_for(&self) -> Duration {
        self.killing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn forget(&mut self, reaped: i32) {
        self.told.remove(&reaped);
        // Its children are ours now.
        if let Some(stopper) = &mut self.stopper {
            stopper.due = Instant::now();
        }
    }

    /// Acts on a tree that is not empty yet. Returns the survivors once KILL has had its time.
    pub fn escalate(&mut self, tree: &Tree, job: JobGroup, cgroup: Option<&Path>) -> Option<Vec<Survivor>> {
        let now = Instant::now();
        if now < self.due {
            match &mut self.stopper {
                Some(stopper) => stopper.advance(&tree.own_descendants()),
                None => self.signal_orphans(tree, job),
            }
            return None;
        }
        self.stopper = None;
        let spent = now - *self.killing_since.get_or_insert(now);
        self.due = now + spent.clamp(FIRST_REPEAT, LONGEST_REPEAT);
        self.told.clear();
        if let Some(group) = job.signallable() {
            group.signal(Signal::SIGKILL);
        }
        self.signal_orphans(tree, job);
        if spent.is_zero() {
            return None;
        }
        // A process has survived KILL, so its children have not passed to us. They must be found by a walk.
        let everyone = tree.descendants(self.me);
        for process in &everyone {
            process.signal(self.me, &[Signal::SIGKILL]);
        }
        if let Some(cgroup) = cgroup {
            let _ = cgroup::kill_all_but_me(cgroup);
        }
        let survivors = tree::survivors(everyone.iter().map(|process| process.pid));
        ((self.is_overdue || spent >= PATIENCE) && !survivors.is_empty()).then_some(survivors)
    }

    /// Signals children that are new to us. When one dies, its children become ours, so KILL needs no
    /// walk of the tree, and is quick enough to catch a chain of forks.
    fn signal_orphans(&mut self, tree: &Tree, job: JobGroup) {
        for orphan in tree.children(self.me) {
            if !self.told.insert(orphan.pid) {
                continue;
            }
            if self.needed_kill() {
                orphan.signal(self.me, &[Signal::SIGKILL]);
                continue;
            }
            self.ask(orphan, job);
            for below in tree.descendants(orphan.pid) {
                if self.told.insert(below.pid) {
                    self.ask(below, job);
                }
            }
        }
    }
}
