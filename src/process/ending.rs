//! The steps from TERM to KILL, as taken by the subreaper at the top of a tree.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::cgroup;
use super::identity::{self, Group, Process};
use super::tree::{self, Descendant, Tree};
use super::user_program::{self, UserProgram};
use crate::model::task::Survivor;
use crate::model::task_spec::KillMode;

/// CONT lets a stopped process act on its TERM.
const ASK: &[Signal] = &[Signal::SIGTERM, Signal::SIGCONT];
/// How often to look whether the user's program has ended, which is seldom the worker's own child.
const PROGRAM_POLL: Duration = Duration::from_millis(50);
/// A rank's end must be seen before its launcher sees it, and torchrun looks every 100 ms.
const RANK_POLL: Duration = Duration::from_millis(2);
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

    fn is_led_by(self, pid: i32) -> bool {
        self.leader_alive && self.group == Group::led_by(pid)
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
    /// With [`KillMode::Main`]: who has been asked to end and still lives, and what passes its output on.
    asked: UserProgram,
    /// With [`KillMode::Main`]: when to look at them again.
    look_at: Option<Instant>,
}

impl Ending {
    pub fn begin(tree: &Tree, job: JobGroup, mode: KillMode, grace: Duration) -> Self {
        let me = std::process::id() as i32;
        let mut ending = Self {
            me,
            mode,
            due: Instant::now() + grace,
            killing_since: None,
            told: HashSet::new(),
            asked: UserProgram::default(),
            look_at: None,
        };
        if !grace.is_zero() && mode == KillMode::Main {
            let children = tree.children(me);
            let main = children.iter().copied().find(|child| job.is_led_by(child.pid));
            ending.ask_programs(tree, job, main.map_or(children, |main| vec![main]));
        } else if !grace.is_zero() {
            // Listing comes first, so that what a TERM handler starts is left to do its work.
            let everyone = tree.own_descendants();
            ending.told.extend(everyone.iter().map(|process| process.pid));
            let whole = job.signallable();
            let apart: Vec<_> = everyone
                .into_iter()
                .filter(|process| !whole.is_some_and(|group| group.contains(process.pid)))
                .collect();
            // One signal to the group also reaches whatever its members fork meanwhile.
            if let Some(group) = whole {
                for &signal in ASK {
                    group.signal(signal);
                }
            }
            for process in apart {
                ending.ask(process, job);
            }
        }
        ending
    }

    fn ask(&self, process: Descendant, job: JobGroup) {
        if self.mode == KillMode::Tree || job.group.is_some_and(|group| group.contains(process.pid)) {
            process.signal(self.me, ASK);
        }
    }

    /// Asks the user's program at or below each of these children, and nobody else.
    fn ask_programs(&mut self, tree: &Tree, job: JobGroup, children: Vec<Descendant>) {
        let is_first_round = self.told.is_empty();
        for child in children {
            let UserProgram { mut programs, filters, unprepared, launchers } =
                user_program::find(tree, child, Signal::SIGTERM);
            if !is_first_round && job.is_led_by(child.pid) {
                programs.retain(|program| !unprepared.contains(&program.id.pid));
            }
            programs.retain(|program| self.told.insert(program.id.pid));
            // A launcher with no new ranks may be a fork that has yet to exec, so it is not remembered.
            if !programs.is_empty() {
                self.asked.launchers.extend(launchers);
            }
            for program in programs {
                for &signal in ASK {
                    program.signal(signal);
                }
                self.asked.programs.push(program);
            }
            self.asked.filters.extend(filters);
        }
        self.look_at = Some(Instant::now() + if self.asked.launchers.is_empty() { PROGRAM_POLL } else { RANK_POLL });
    }

    /// Once the program has ended, asks what it left behind, and a next one in its script that handles TERM.
    fn ask_next_programs(&mut self, tree: &Tree, job: JobGroup) {
        let ended: Vec<Process> = self.asked.programs.extract_if(.., |program| !program.is_alive()).collect();
        self.asked.filters.retain(Process::is_alive);
        if self.asked.programs.is_empty() {
            for launcher in self.asked.launchers.drain(..).filter(|launcher| self.told.insert(launcher.id.pid)) {
                for &signal in ASK {
                    launcher.signal(signal);
                }
            }
        } else if ended.iter().any(has_failed) {
            // It would send a second TERM to the ranks that are still saving, and end their data loaders.
            for launcher in &self.asked.launchers {
                launcher.signal(Signal::SIGSTOP);
            }
        }
        let UserProgram { programs, filters, .. } = &self.asked;
        let may_be_asked = |child: &Descendant| {
            let waits_for_filter = job.is_led_by(child.pid) && !filters.is_empty();
            programs.is_empty() && !waits_for_filter && !filters.iter().any(|filter| filter.id.pid == child.pid)
        };
        let children = tree.children(self.me).into_iter().filter(may_be_asked).collect();
        self.ask_programs(tree, job, children);
    }

    /// Cancellation only escalates: a longer grace changes nothing.
    pub fn shorten_grace(&mut self, grace: Duration) {
        self.due = self.due.min(Instant::now() + grace);
    }

    /// When [`escalate`](Self::escalate) must be called even if no child ends.
    pub fn due(&self) -> Instant {
        self.look_at.map_or(self.due, |look_at| look_at.min(self.due))
    }

    /// Whether the grace period is running and every child has had its TERM, so that a look at the rest would be wasted.
    pub fn only_waits(&self) -> bool {
        let has_been_told = |child: &Descendant| self.told.contains(&child.pid);
        Instant::now() < self.due
            && !self.needed_kill()
            && self.look_at.is_none()
            && Tree::now().children(self.me).iter().all(has_been_told)
    }

    pub fn needed_kill(&self) -> bool {
        self.killing_since.is_some()
    }

    pub fn forget(&mut self, reaped: i32) {
        self.told.remove(&reaped);
    }

    /// Acts on a tree that is not empty yet. Returns the survivors once KILL has had its time.
    pub fn escalate(&mut self, tree: &Tree, job: JobGroup, cgroup: Option<&Path>) -> Option<Vec<Survivor>> {
        let now = Instant::now();
        if now < self.due {
            match self.look_at {
                Some(look_at) if now < look_at && job.leader_alive => {}
                Some(_) => self.ask_next_programs(tree, job),
                None => self.signal_orphans(tree, job),
            }
            return None;
        }
        self.look_at = None;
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
        (spent >= PATIENCE && !survivors.is_empty()).then_some(survivors)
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

/// It is known only until the process's parent has reaped it.
fn has_failed(ended: &Process) -> bool {
    identity::stat(ended.id.pid).is_none_or(|stat| stat.exit_code != Some(0))
}
