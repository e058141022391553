//! Finding a process's descendants, at a cost that depends on them and not on the machine.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Io, Stat, StatFlags};

use super::helpers;
use super::identity::{Process, is_live, session_of, stat};
use crate::model::info::ProcessInfo;
use crate::model::task::Survivor;

/// A descendant, and the parent it had when it was seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Descendant {
    pub pid: i32,
    pub parent: i32,
}

impl Descendant {
    /// Signals a descendant of `me`, the calling process, unless its pid has changed hands.
    pub fn signal(self, me: i32, signals: &[Signal]) {
        if self.parent == me {
            // Only we can reap our own child, so its pid is still its own.
            for &signal in signals {
                let _ = kill(Pid::from_raw(self.pid), signal);
            }
        } else if let Some(process) = Process::open_if(self.pid, |stat| stat.ppid == self.parent || stat.ppid == me) {
            for &signal in signals {
                process.signal(signal);
            }
        }
    }
}

/// One look at the process tree. Processes that fork meanwhile can be missed, so callers look again.
pub struct Tree {
    /// Every process by parent, on kernels built without `/proc/PID/task/TID/children`.
    scanned: Option<HashMap<i32, Vec<i32>>>,
    hidden_sessions: HashSet<i32>,
    /// All below the calling process, if they were listed a moment ago and nothing has been hidden since.
    listed: Option<Vec<Descendant>>,
}

impl Tree {
    pub fn now() -> Self {
        static LISTS_CHILDREN: OnceLock<bool> = OnceLock::new();
        match LISTS_CHILDREN.get_or_init(|| std::path::Path::new("/proc/thread-self/children").exists()) {
            true => Self { scanned: None, hidden_sessions: HashSet::new(), listed: None },
            false => Self::scanned(),
        }
    }

    fn scanned() -> Self {
        let mut by_parent: HashMap<i32, Vec<i32>> = HashMap::new();
        for stat in all_processes() {
            by_parent.entry(stat.ppid).or_default().push(stat.pid);
        }
        Self { scanned: Some(by_parent), hidden_sessions: HashSet::new(), listed: None }
    }

    /// Hides the members of these sessions, and all that is below them.
    pub fn without_sessions(mut self, sessions: HashSet<i32>) -> Self {
        self.listed.take_if(|_| !sessions.is_empty());
        self.hidden_sessions.extend(sessions);
        self
    }

    /// Lists all below the calling process, and keeps the list for [`Self::own_descendants`].
    pub fn list_own_descendants(&mut self) -> &[Descendant] {
        self.listed.insert(self.descendants(std::process::id() as i32))
    }

    /// As they were listed, if they were.
    pub fn own_descendants(&self) -> Vec<Descendant> {
        self.listed.clone().unwrap_or_else(|| self.descendants(std::process::id() as i32))
    }

    pub fn children(&self, parent: i32) -> Vec<Descendant> {
        let mut pids: Vec<i32> = match &self.scanned {
            Some(by_parent) => by_parent.get(&parent).cloned().unwrap_or_default(),
            None => threads(parent).into_iter().flat_map(|thread| children_of_thread(parent, thread)).collect(),
        };
        if !self.hidden_sessions.is_empty() {
            // A process that was only just forked has yet to begin its session.
            let is_hidden = |id: i32| self.hidden_sessions.contains(&id);
            pids.retain(|&pid| !is_hidden(pid) && !session_of(pid).is_some_and(is_hidden));
        }
        pids.into_iter().map(|pid| Descendant { pid, parent }).collect()
    }

    /// These processes and all below them, parents first.
    pub fn with_descendants(&self, mut found: Vec<Descendant>) -> Vec<Descendant> {
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(self.children(process.pid));
            next += 1;
        }
        found
    }

    pub fn descendants(&self, root: i32) -> Vec<Descendant> {
        self.with_descendants(self.children(root))
    }
}

fn threads(pid: i32) -> Vec<i32> {
    let directory = format!("/proc/{pid}/task");
    // A directory has two links of its own, and one for each thread in it.
    match std::fs::metadata(&directory).map(|metadata| metadata.nlink()) {
        Ok(3) => vec![pid],
        Ok(_) => numbered_entries(&directory).collect(),
        Err(_) => Vec::new(),
    }
}

fn children_of_thread(pid: i32, thread: i32) -> Vec<i32> {
    let mut list = String::with_capacity(4096);
    if let Ok(file) = std::fs::File::open(format!("/proc/{pid}/task/{thread}/children")) {
        // Through `take`, the read does not first ask for the file's size.
        let _ = file.take(u64::MAX).read_to_string(&mut list);
    }
    list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

fn numbered_entries(directory: &str) -> impl Iterator<Item = i32> + use<> {
    std::fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all_processes() -> impl Iterator<Item = Stat> {
    numbered_entries("/proc").filter_map(stat)
}

/// What `root` and then each process below it has read and written, in files and sockets, where the kernel says.
pub fn traffic(root: i32) -> impl Iterator<Item = Option<Io>> {
    let below = Tree::now().descendants(root).into_iter().map(|process| process.pid);
    std::iter::once(root).chain(below).map(|pid| procfs::process::Process::new(pid).ok()?.io().ok())
}

/// Up to `most` of the processes below `root`, each before its children. A worker's helpers are not among them.
pub fn describe(root: i32, most: usize) -> Vec<ProcessInfo> {
    let tree = Tree::now();
    let mut found = Vec::new();
    let below = |parent, depth| tree.children(parent).into_iter().rev().map(move |child| (child.pid, depth));
    let mut next: Vec<(i32, u32)> = below(root, 0).collect();
    while let Some((pid, depth)) = next.pop().filter(|_| found.len() < most) {
        let Some(stat) = stat(pid).filter(is_live) else { continue };
        if depth == 0
            && stat.comm.as_bytes() == helpers::NAME.to_bytes()
            && stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
        {
            continue;
        }
        let mut arguments = Vec::new();
        let _ =
            std::fs::File::open(format!("/proc/{pid}/cmdline")).map(|file| file.take(1024).read_to_end(&mut arguments));
        let line = String::from_utf8_lossy(&arguments).replace(['\0', '\n'], " ");
        let cpu_time = Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second());
        let command = if line.trim().is_empty() { stat.comm } else { line.trim().into() };
        found.push(ProcessInfo { pid, depth, cpu_time, memory: stat.rss * procfs::page_size(), command });
        next.extend(below(pid, depth + 1));
    }
    found
}

/// Names those of these processes that are still alive, up to a screenful.
pub fn survivors(pids: impl Iterator<Item = i32>) -> Vec<Survivor> {
    let name = |pid| match stat(pid) {
        Some(stat) => is_live(&stat).then_some(stat.comm),
        // With `hidepid=2`, /proc does not show another user's.
        None => (kill(Pid::from_raw(pid), None) == Err(Errno::EPERM)).then(|| "hidden".into()),
    };
    pids.filter_map(|pid| Some(Survivor { pid, name: name(pid)? })).take(64).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_scan_finds_what_the_kernel_lists() {
        let script = "exec 3<&0; (cat <&3 & echo $!; wait) & wait";
        let mut shell =
            Command::new("sh").args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let root = shell.id() as i32;
        let listed = Tree::now().descendants(root);
        let scanned = Tree::scanned().descendants(root);
        shell.wait().unwrap();
        assert_eq!(listed, scanned);
        assert_eq!(listed.last().unwrap().pid.to_string(), line.trim());
    }
}
