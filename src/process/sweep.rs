//! Ending what a dead worker left, from outside its tree.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::identity::{self, Process};
use super::record::Record;
use super::tree::{self, Tree};
use super::{MARKER, cgroup};
use crate::model::ids::{ProcessId, WorkerId, WorkerName};
use crate::model::task::Survivor;
use crate::store::home::Home;

/// How many processes are held by pidfd at once.
const BATCH: usize = 256;

/// Kills until nothing is found, for at most `patience`. Returns what is left. This blocks.
///
/// `session` must be known to have been the task's a moment ago: a session's id can be reused.
pub fn kill_leftovers(worker: &WorkerId, session: Option<i32>, patience: Duration) -> Vec<Survivor> {
    let give_up = Instant::now() + patience;
    loop {
        worker.cgroup.iter().for_each(|cgroup| drop(cgroup::kill(cgroup)));
        let found = find(worker, session);
        if found.is_empty() {
            worker.cgroup.iter().for_each(|cgroup| cgroup::remove(cgroup));
            return Vec::new();
        }
        if Instant::now() >= give_up {
            return tree::survivors(found.iter().map(|process| process.pid));
        }
        for batch in found.chunks(BATCH) {
            let mut held: Vec<Process> = batch.iter().copied().filter_map(Process::open).collect();
            held.iter().for_each(|process| process.signal(Signal::SIGKILL));
            while let Some(left) = give_up.checked_duration_since(Instant::now()).filter(|_| !held.is_empty()) {
                Process::wait_for_any(held.iter(), left);
                held.retain(Process::is_alive);
            }
        }
    }
}

/// Removes a dead worker's files and cgroup.
pub fn remove_files(home: &Home, worker: &WorkerId) {
    home.remove_worker_files(worker.name);
    worker.cgroup.iter().for_each(|cgroup| cgroup::remove(cgroup));
}

/// Removes the files of dead workers that no job needs any more. `is_needed` is asked after the death is seen.
pub fn remove_forgotten(home: &Home, boot: &str, is_needed: impl Fn(WorkerName) -> bool) -> std::io::Result<()> {
    for entry in std::fs::read_dir(home.workers())? {
        let Ok(Record { worker, .. }) = Record::read(&entry?.path()) else { continue };
        if (worker.boot != boot || identity::is_gone(worker.process)) && !is_needed(worker.name) {
            remove_files(home, &worker);
        }
    }
    Ok(())
}

fn find(worker: &WorkerId, session: Option<i32>) -> Vec<ProcessId> {
    let pids: HashSet<i32> = match &worker.cgroup {
        Some(cgroup) => cgroup::members(cgroup).into_iter().collect(),
        None => {
            let name = worker.name.to_string();
            let is_marked = |pid: i32| identity::environment(pid).get(MARKER).is_some_and(|marker| *marker == *name);
            let (tree, younger) =
                (Tree::now(), tree::all_processes().filter(|stat| stat.starttime >= worker.process.start_ticks));
            let roots = younger.filter(|stat| session == Some(stat.session) || is_marked(stat.pid));
            roots
                .flat_map(|root| tree.descendants(root.pid).into_iter().map(|below| below.pid).chain([root.pid]))
                .collect()
        }
    };
    // An agent that a job started carries that job's marker.
    let others = pids.into_iter().filter(|&pid| pid != std::process::id() as i32);
    others.filter_map(identity::stat).filter(identity::is_live).map(|stat| identity::id_of(&stat)).collect()
}
