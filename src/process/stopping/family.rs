//! How the processes of one tree stand to each other, and which of them are the user's programs.

use std::collections::{HashMap, HashSet};

use super::seen::{Reaction, Seen};

/// A place in the list of a family's processes.
pub type Place = usize;

/// What a process is to the search for programs.
#[derive(Debug, Clone, Copy)]
pub enum Role {
    Program,
    /// It is a program only if it handles the signal, and nothing below it does.
    Around,
    /// It is none, and the search goes on below it.
    Transparent,
    /// It is none, and nor is anything below it.
    Aside,
}

pub struct Family<'a> {
    pub all: &'a [Seen],
    pub roots: Vec<Place>,
    pub children: Vec<Vec<Place>>,
    parents: Vec<Option<Place>>,
    /// By pipe: who has it as stdin, and who writes to it.
    readers: HashMap<u64, Vec<Place>>,
    writers: HashMap<u64, Vec<Place>>,
}

impl<'a> Family<'a> {
    pub fn of(all: &'a [Seen]) -> Self {
        let by_pid: HashMap<i32, Place> = all.iter().enumerate().map(|(at, seen)| (seen.id.pid, at)).collect();
        let parents: Vec<_> = all.iter().map(|seen| by_pid.get(&seen.parent).copied()).collect();
        let (roots, readers, writers) = Default::default();
        let mut family = Self { all, roots, children: vec![Vec::new(); all.len()], parents, readers, writers };
        for (at, seen) in all.iter().enumerate() {
            family.parents[at].map_or(&mut family.roots, |parent| &mut family.children[parent]).push(at);
            for end in &seen.pipes {
                match end.descriptor {
                    0 => family.readers.entry(end.pipe).or_default().push(at),
                    _ if !end.reads => family.writers.entry(end.pipe).or_default().push(at),
                    _ => {}
                }
            }
        }
        family
    }

    /// Its parent first.
    pub fn ancestors(&self, at: Place) -> impl Iterator<Item = Place> {
        // The limit is for a look that was torn by a reused pid.
        std::iter::successors(self.parents[at], |&at| self.parents[at]).take(self.all.len())
    }

    pub fn above(&self, places: impl IntoIterator<Item = Place>) -> HashSet<Place> {
        let mut above = HashSet::new();
        for at in places {
            for ancestor in self.ancestors(at) {
                if !above.insert(ancestor) {
                    break;
                }
            }
        }
        above
    }

    /// These processes, and what is below each that `goes_below` accepts. Parents come first.
    pub fn walk(&self, from: &[Place], goes_below: impl Fn(Place) -> bool) -> Vec<Place> {
        let mut found = from.to_vec();
        let mut next = 0;
        while let Some(&at) = found.get(next) {
            if goes_below(at) {
                found.extend(&self.children[at]);
            }
            next += 1;
        }
        found
    }

    /// Whether it is a part of its parent, as a data loader is: a fork, or joined to it by a pipe of their own.
    pub fn is_helper(&self, at: Place) -> bool {
        let shares_pipe = |parent: Place| {
            let is_shared = |pipe| self.all[parent].own_pipes().any(|end| end.pipe == pipe);
            self.all[at].own_pipes().any(|end| is_shared(end.pipe))
        };
        self.all[at].is_fork || self.parents[at].is_some_and(shares_pipe)
    }

    /// Whether it is there only to run a command that it was given. What has helpers does work of its own.
    pub fn is_launcher(&self, at: Place) -> bool {
        let (seen, children) = (&self.all[at], &self.children[at]);
        !seen.is_shell
            && !children.iter().any(|&child| self.is_helper(child))
            && self.walk(children, |_| true).into_iter().any(|below| seen.was_given(&self.all[below]))
    }

    /// The first processes on the way down that handle the signal, launchers aside. A script that traps it counts
    /// only if nothing below it does, since its trap may pass the signal on.
    pub fn programs(&self, from: &[Place], known: impl Fn(Place) -> Option<Role>) -> Vec<Place> {
        let role = |at: Place| match &self.all[at] {
            _ if let Some(known) = known(at) => known,
            seen if seen.is_shell => Role::Around,
            seen if seen.handles_it() && !self.is_launcher(at) => Role::Program,
            _ => Role::Transparent,
        };
        let reached = self.walk(from, |at| matches!(role(at), Role::Around | Role::Transparent));
        let mut has_one_below = HashSet::new();
        let mut programs = Vec::new();
        for at in reached.into_iter().rev() {
            let counts = match role(at) {
                Role::Program => true,
                Role::Around => self.all[at].handles_it() && !has_one_below.contains(&at),
                Role::Transparent | Role::Aside => false,
            };
            programs.extend(counts.then_some(at));
            if counts || has_one_below.contains(&at) {
                has_one_below.extend(self.parents[at]);
            }
        }
        programs.reverse();
        programs
    }

    /// What the output of these programs passes through, such as `tee`. It may include some of them.
    pub fn filters_of(&self, programs: &[Place]) -> HashSet<Place> {
        let outputs = |at: Place| self.all[at].pipes.iter().filter(|end| !end.reads).map(|end| end.pipe).collect();
        let above = self.above(programs.iter().copied());
        // A launcher may take a program's output, and print it as its own.
        let writers = Vec::from_iter(programs.iter().chain(&above).copied());
        let mut filters = self.along_pipes(&writers, outputs, &self.readers);
        // Programs that read each other must not all be left to wait for the others.
        let is_circle = programs.iter().all(|at| filters.contains(at));
        filters.retain(|at| !(above.contains(at) || is_circle && programs.contains(at)));
        filters
    }

    /// What these programs get their input from.
    pub fn feeders_of(&self, programs: &[Place]) -> HashSet<Place> {
        self.along_pipes(programs, |at| Vec::from_iter(self.all[at].stdin()), &self.writers)
    }

    /// Whether anything can still write to its stdin.
    pub fn is_fed(&self, at: Place) -> bool {
        self.all[at].stdin().is_some_and(|pipe| self.writers.contains_key(&pipe))
    }

    fn along_pipes(
        &self,
        from: &[Place],
        pipes_of: impl Fn(Place) -> Vec<u64>,
        far_ends: &HashMap<u64, Vec<Place>>,
    ) -> HashSet<Place> {
        let mut next = from.to_vec();
        let (mut found, mut followed) = (HashSet::new(), HashSet::new());
        while let Some(at) = next.pop() {
            for pipe in pipes_of(at).into_iter().filter(|&pipe| followed.insert(pipe)) {
                next.extend(far_ends.get(&pipe).into_iter().flatten().filter(|&&other| found.insert(other)));
            }
        }
        found
    }

    /// Who gets a warning. It is sent only once, so a script that traps it and only waits gets it in place of its
    /// programs, as in `trap 'kill -USR1 $!; resubmit' USR1; train & wait`.
    pub fn warned(&self) -> Vec<Place> {
        let traps = |at: &Place| self.all[*at].is_shell && self.all[*at].reaction == Reaction::Handles;
        let mut programs = self.programs(&self.roots, |_| None);
        programs.retain(|&at| self.all[at].reaction == Reaction::Handles);
        let filters = self.filters_of(&programs);
        programs.retain(|at| !filters.contains(at));
        if programs.is_empty() {
            programs = self.foreground();
        }
        let in_foreground = self.above(programs.iter().copied().filter(|&at| !self.all[at].is_in_background));
        let script_of = |at| self.ancestors(at).filter(traps).find(|script| !in_foreground.contains(script));
        let mut warned: Vec<Place> = programs.into_iter().map(|at| script_of(at).unwrap_or(at)).collect();
        warned.sort_unstable();
        warned.dedup();
        warned
    }

    /// What the shells and launchers are running, whether it handles anything or not.
    fn foreground(&self) -> Vec<Place> {
        let is_around = |at: Place| self.all[at].is_shell || self.is_launcher(at);
        let mut found = self.walk(&self.roots, is_around);
        found.retain(|&at| !is_around(at));
        if found.iter().any(|&at| !self.all[at].is_in_background) {
            found.retain(|&at| !self.all[at].is_in_background);
        }
        if found.is_empty() { self.roots.clone() } else { found }
    }

    /// Each launcher above these programs that would end the rest of them once one has failed, with those below it.
    pub fn overseers(&self, programs: &[Place]) -> HashMap<Place, Vec<Place>> {
        let mut overseers: HashMap<Place, Vec<Place>> = HashMap::new();
        for &program in programs {
            for at in self.ancestors(program).filter(|&at| self.all[at].serves()) {
                overseers.entry(at).or_default().push(program);
            }
        }
        overseers.retain(|&at, ranks| ranks.len() > 1 && self.is_launcher(at));
        let outer = self.above(overseers.keys().copied());
        overseers.retain(|at, _| !outer.contains(at));
        overseers
    }
}
