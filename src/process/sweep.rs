//! Ending what a dead worker left, from outside its tree.

use std::collections::HashSet;
use std::time::Duration;

use super::identity;
use super::outsiders::Outsiders;
use super::record::Record;
use super::tree::{self, Tree};
use super::{MARKER, cgroup};
use crate::model::ids::{ProcessId, WorkerId, WorkerName};
use crate::model::task::Survivor;
use crate::store::home::Home;

/// Kills until nothing is found, for at most `patience`. Returns what is left. This blocks.
///
/// `session` must be known to have been the task's a moment ago: a session's id can be reused.
pub fn kill_leftovers(worker: &WorkerId, session: Option<i32>, patience: Duration) -> Vec<Survivor> {
    let left = Outsiders::without_grace(patience).end(|_| {
        if let Some(cgroup) = &worker.cgroup {
            let _ = cgroup::kill(cgroup);
        }
        find(worker, session)
    });
    if let Some(cgroup) = &worker.cgroup {
        cgroup::remove(cgroup);
    }
    tree::survivors(left.iter().map(|process| process.pid))
}

/// Removes a dead worker's files and cgroup.
pub fn remove_files(home: &Home, worker: &WorkerId) {
    home.remove_worker_files(worker.name);
    if let Some(cgroup) = &worker.cgroup {
        cgroup::remove(cgroup);
    }
}

/// Removes the files of dead workers that no job needs any more. `is_needed` is asked after the death is seen.
///
/// It also continues any that was stopped. An idle one would otherwise outlast its agent.
pub fn remove_forgotten(home: &Home, boot: &str, is_needed: impl Fn(WorkerName) -> bool) -> std::io::Result<()> {
    for entry in std::fs::read_dir(home.workers())? {
        let Ok(Record { worker, .. }) = Record::read(&entry?.path()) else { continue };
        let is_stopped = |stat: &procfs::process::Stat| {
            identity::id_of(stat) == worker.process && stat.state == 'T' && worker.boot == boot
        };
        if let Some(stopped) = identity::Process::open_if(worker.process.pid, is_stopped) {
            stopped.signal(nix::sys::signal::Signal::SIGCONT);
        }
        if (worker.boot != boot || identity::is_gone(worker.process)) && !is_needed(worker.name) {
            // Only a killed worker leaves its socket. If its spawner and its agent were killed too, nothing has ended its request.
            if worker.boot == boot && home.worker_socket(worker.name).exists() {
                kill_leftovers(&worker, None, Duration::from_secs(1));
            }
            remove_files(home, &worker);
        }
    }
    Ok(())
}

/// Whether this process descends from one of the state directory's workers that would end an agent with its task.
pub fn is_beneath_an_old_worker(home: &Home) -> bool {
    let ancestors: Vec<ProcessId> = identity::ancestors().map(|stat| identity::id_of(&stat)).collect();
    let entries = std::fs::read_dir(home.workers()).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Record::read(&entry.path()).ok())
        .any(|record| !record.spares_agents && ancestors.contains(&record.worker.process))
}

/// The session of the step that a dead worker was running, if its leader still lives to vouch for the id.
pub fn recorded_session(home: &Home, worker: &WorkerId) -> Option<i32> {
    let leader = Record::read(&home.worker_record(worker.name)).ok()?.leader?;
    identity::Process::open(leader).map(|_| leader.pid)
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
