//! Ending a process that someone else started, with its descendants, when it or its parent ends.
//!
//! A watcher is not their subreaper, so an orphan is no longer anyone's descendant by the time it
//! looks. It therefore lists the tree as it goes, and remembers what it saw.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::identity::{self, Group, Process};
use super::outsiders::Outsiders;
use super::sys::{self, SingleThreaded};
use super::tree::{self, Tree};
use crate::model::ids::ProcessId;

const LIST_EVERY: Duration = Duration::from_millis(250);
const KILL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Watch {
    pub parent: i32,
    pub target: i32,
    pub known_children: Vec<i32>,
    /// Signals the target's process group, if it leads one, instead of its tree.
    pub by_group: bool,
    pub grace: Duration,
}

/// Takes hold of the processes, then watches them from a detached process.
pub fn start(watch: &Watch) -> io::Result<()> {
    let alone = SingleThreaded::check()?;
    alone.close_all_but(None);
    super::raise_open_files();
    let open = |pid| Process::open_if(pid, |_| true);
    let parent = open(watch.parent);
    let target = open(watch.target);
    let led = Group::led_by(watch.target).filter(|group| target.is_some() && group.contains(watch.target));
    let mut watched = Watched { members: HashMap::new(), group: led.filter(|_| watch.by_group) };
    watched
        .members
        .extend(watch.known_children.iter().chain([&watch.target]).filter_map(|&pid| Some((pid, open(pid)?.id))));
    watched.refresh();
    alone.fork_detached(|| {
        let _ = sys::drop_stdio().and_then(|()| std::env::set_current_dir("/"));
        if let (Some(parent), Some(target)) = (&parent, &target) {
            while parent.is_alive() && target.is_alive() {
                Process::wait_for_any([parent, target].into_iter(), LIST_EVERY);
                watched.refresh();
            }
        }
        watched.end(watch.grace);
        0
    })
}

struct Watched {
    /// Not held open, since there may be more of them than descriptors.
    members: HashMap<i32, ProcessId>,
    group: Option<Group>,
}

impl Watched {
    /// Forgets the dead, and notes new descendants of the living.
    fn refresh(&mut self) {
        self.members.retain(|_, process| !identity::is_gone(*process));
        let tree = Tree::now();
        let me = std::process::id() as i32;
        let mut parents: Vec<i32> = self.members.keys().copied().collect();
        while let Some(parent) = parents.pop() {
            for child in tree.children(parent) {
                let is_new = child.pid != me && !self.members.contains_key(&child.pid);
                if is_new && let Some(process) = Process::open_if(child.pid, |stat| stat.ppid == parent) {
                    self.members.insert(child.pid, process.id);
                    parents.push(child.pid);
                }
            }
        }
    }

    /// For a group kill: exactly the group's members, who keep its id from being reused.
    fn narrow_to_group(&mut self, group: Group) {
        let in_group = tree::all_processes().filter_map(|stat| group.contains(stat.pid).then_some(stat.pid));
        self.members =
            in_group.filter_map(|pid| Some((pid, Process::open_if(pid, |_| group.contains(pid))?.id))).collect();
    }

    fn end(&mut self, grace: Duration) {
        Outsiders { grace, asks_latecomers: false, patience: KILL_PATIENCE }.end(|is_killing| {
            match self.group {
                Some(group) => self.narrow_to_group(group),
                None => self.refresh(),
            }
            if let Some(group) = self.group.filter(|_| is_killing && !self.members.is_empty()) {
                group.signal(Signal::SIGKILL);
            }
            self.members.values().copied().collect()
        });
    }
}
