//! Work that a task starts on behalf of others, and that must outlive it: an agent that one of its commands
//! started, or what its controller has marked or spares.
//!
//! Nothing can leave a subreaper's tree, so guests stay in their worker's, and are overlooked.

use std::collections::HashSet;

use super::identity;
use super::tree::Tree;

/// In a guest's environment, the pids of the workers that are to overlook it. Other workers do not, so that
/// it means nothing to the guest's own jobs, which may inherit it.
pub const HOSTS: &str = "HEADLET_GUEST_OF";

/// The variable that lets a process which this one detaches outlive the tasks that this one is part of.
pub fn variable_to_outlive_tasks() -> Option<(&'static str, String)> {
    let workers = identity::ancestors().filter(|stat| stat.comm == "headlet-worker");
    let pids: Vec<String> = workers.map(|worker| worker.pid.to_string()).collect();
    (!pids.is_empty()).then(|| (HOSTS, pids.join(",")))
}

pub struct Guests {
    /// The worker whose guests they are.
    host: i32,
    mark: Option<String>,
    /// Every session but the task's own is a guest.
    admits_all: bool,
    sessions: HashSet<i32>,
    /// The processes whose environment has been read, and makes no guests of them.
    ordinary: HashSet<i32>,
}

impl Guests {
    pub fn marked(mark: Option<String>) -> Self {
        let host = std::process::id() as i32;
        Self { host, mark, admits_all: false, sessions: HashSet::new(), ordinary: HashSet::new() }
    }

    /// For a task's first process, if it is a subreaper that ends its own descendants.
    pub fn of_the_parent() -> Self {
        Self { host: std::os::unix::process::parent_id() as i32, ..Self::marked(None) }
    }

    pub fn admit_all(&mut self) {
        self.admits_all = true;
    }

    pub fn any(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// The calling process's tree as it is now, without the guests. `own` is the task's sessions.
    pub fn tree_without_them(&mut self, own: &[i32]) -> Tree {
        let mut tree = Tree::now();
        // What has gone is forgotten, since its id may be reused.
        let known = std::mem::take(&mut self.sessions);
        let ordinary = std::mem::take(&mut self.ordinary);
        // An agent detaches, but a subreaper within the task keeps it further down.
        for pid in tree.list_own_descendants().iter().map(|process| process.pid) {
            let Some(session) = identity::session_of(pid).filter(|session| !own.contains(session)) else { continue };
            let is_marked = || self.mark.as_ref().is_some_and(|mark| identity::is_marked(pid, mark));
            let is_admitted = self.admits_all || known.contains(&session);
            if is_admitted || is_marked() || (!ordinary.contains(&pid) && is_guest_of(pid, self.host)) {
                self.sessions.insert(session);
            } else {
                self.ordinary.insert(pid);
            }
        }
        tree.without_sessions(self.sessions.clone())
    }
}

fn is_guest_of(pid: i32, worker: i32) -> bool {
    let environment = identity::environment(pid);
    let hosts = environment.get(HOSTS).unwrap_or_default().to_string_lossy();
    hosts.split(',').any(|host| host.parse() == Ok(worker))
}
