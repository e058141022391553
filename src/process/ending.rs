//! The steps from TERM to KILL, as taken by the subreaper at the top of a tree.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::cgroup;
use super::identity::Group;
use super::tree::{self, Descendant, Tree};
use crate::model::spec::KillMode;
use crate::model::task::Survivor;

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
    mode: KillMode,
    /// When the next round of KILL is due.
    due: Instant,
    killing_since: Option<Instant>,
    /// Who has had the current signal. A second TERM makes many programs skip their clean-up.
    told: HashSet<i32>,
}

impl Ending {
    pub fn begin(tree: &Tree, job: JobGroup, mode: KillMode, grace: Duration) -> Self {
        let me = std::process::id() as i32;
        let mut ending = Self { me, mode, due: Instant::now() + grace, killing_since: None, told: HashSet::new() };
        if !grace.is_zero() {
            // Listing comes first, so that what a TERM handler starts is left to do its work.
            let everyone = tree.descendants(me);
            ending.told.extend(everyone.iter().map(|process| process.pid));
            let whole = job.signallable();
            let apart: Vec<_> = everyone
                .into_iter()
                .filter(|process| !whole.is_some_and(|group| group.contains(process.pid)))
                .collect();
            // One signal to the group also reaches whatever its members fork meanwhile.
            whole.into_iter().for_each(|group| ASK.iter().for_each(|&signal| group.signal(signal)));
            apart.into_iter().for_each(|process| ending.ask(process, job));
        }
        ending
    }

    fn ask(&self, process: Descendant, job: JobGroup) {
        if self.mode == KillMode::Tree || job.group.is_some_and(|group| group.contains(process.pid)) {
            process.signal(self.me, ASK);
        }
    }

    /// Cancellation only escalates: a longer grace changes nothing.
    pub fn hurry(&mut self, grace: Duration) {
        self.due = self.due.min(Instant::now() + grace);
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn needed_kill(&self) -> bool {
        self.killing_since.is_some()
    }

    pub fn forget(&mut self, reaped: i32) {
        self.told.remove(&reaped);
    }

    /// Acts on a tree that is not empty yet. Returns the survivors once KILL has had its time.
    pub fn press(&mut self, tree: &Tree, job: JobGroup, cgroup: Option<&Path>) -> Option<Vec<Survivor>> {
        let now = Instant::now();
        if now < self.due {
            self.greet_orphans(tree, job);
            return None;
        }
        let spent = now - *self.killing_since.get_or_insert(now);
        self.due = now + spent.clamp(FIRST_REPEAT, LONGEST_REPEAT);
        self.told.clear();
        job.signallable().into_iter().for_each(|group| group.signal(Signal::SIGKILL));
        self.greet_orphans(tree, job);
        if spent.is_zero() {
            return None;
        }
        // Someone lived through a round, and shields its children from being orphaned to us.
        let everyone = tree.descendants(self.me);
        everyone.iter().for_each(|process| process.signal(self.me, &[Signal::SIGKILL]));
        if let Some(cgroup) = cgroup {
            let _ = cgroup::kill_all_but_me(cgroup);
        }
        let survivors = tree::survivors(everyone.iter().map(|process| process.pid));
        (spent >= PATIENCE && !survivors.is_empty()).then_some(survivors)
    }

    /// Signals children that are new to us. Each death hands us the next generation, so KILL
    /// needs no walk, and is quick enough to catch a chain of forks.
    fn greet_orphans(&mut self, tree: &Tree, job: JobGroup) {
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
