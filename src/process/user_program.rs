//! Finding the user's program among the shells, wrappers and filters around it.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use procfs::process::StatFlags;

use super::identity::{self, Process};
use super::tree::{Descendant, Tree};
use crate::model::shell::SHELLS;

/// Each stays as the parent of the program that it is given.
const WRAPPERS: &[&str] = &["time", "timeout", "flock", "setsid", "xargs"];
/// torchrun, by its names. It would pass a signal on to each rank's whole group, data loaders included.
const LAUNCHERS: &[&str] = &["torchrun", "pt_elastic"];
/// What a script runs beside its program, to feed it, to pass its output on, or to wait.
const TOOLS: &[&str] = &[
    "tee", "cat", "zcat", "tail", "head", "grep", "sed", "awk", "gawk", "mawk", "cut", "tr", "ts", "pv", "yes", "sleep",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A shell, a wrapper or a launcher. The program is below it, unless it is a script that does the work itself.
    Shell,
    Tool,
    Program,
}

/// What is known of one process.
#[derive(Debug, Clone)]
struct Candidate {
    pid: i32,
    kind: Kind,
    is_launcher: bool,
    /// It, or a shell above it, was started with `&`.
    is_in_background: bool,
    ignores_signal: bool,
    traps_signal: bool,
    /// A fork that has yet to exec looks like its shell, traps and all.
    is_bare_fork: bool,
    /// The pipes that it reads and writes.
    stdin: Option<PathBuf>,
    outputs: Vec<PathBuf>,
}

/// The user's program, and what must outlast it.
#[derive(Debug, Default)]
pub struct UserProgram {
    /// Several, if a script runs them side by side.
    pub programs: Vec<Process>,
    /// What their output passes through, such as `tee`. Each ends by itself once they have.
    pub filters: Vec<Process>,
    /// Programs in the foreground that would only die of the signal, as a copy of a checkpoint would, and forks that
    /// are about to become a program.
    pub unprepared: Vec<i32>,
    /// What started them as its ranks, and ends the rest once one of them fails.
    pub launchers: Vec<Process>,
}

/// Looks at `root`, a child of the calling process, and below it as far as there are shells.
pub fn find(tree: &Tree, root: Descendant, signal: Signal) -> UserProgram {
    let mut held = Vec::new();
    let mut candidates = Vec::new();
    let mut next = vec![(root, false)];
    while let Some((Descendant { pid, parent }, is_below_background)) = next.pop() {
        let Some(process) = Process::open_if(pid, |stat| stat.ppid == parent) else { continue };
        let Some(mut candidate) = describe(pid, signal) else { continue };
        candidate.is_in_background = pid != root.pid && (candidate.is_in_background || is_below_background);
        if candidate.kind == Kind::Shell {
            next.extend(tree.children(pid).into_iter().map(|child| (child, candidate.is_in_background)));
        }
        held.push(process);
        candidates.push(candidate);
    }
    let (programs, filters) = choose(&candidates);
    let mut found = UserProgram::default();
    for (process, candidate) in held.into_iter().zip(candidates) {
        let would_die = candidate.kind == Kind::Program && !candidate.is_in_background && !candidate.traps_signal;
        if would_die || (candidate.is_bare_fork && tree.children(candidate.pid).is_empty()) {
            found.unprepared.push(candidate.pid);
        }
        if programs.contains(&process.id.pid) {
            found.programs.push(process);
        } else if filters.contains(&process.id.pid) {
            found.filters.push(process);
        } else if candidate.is_launcher {
            found.launchers.push(process);
        }
    }
    found
}

fn describe(pid: i32, signal: Signal) -> Option<Candidate> {
    let stat = identity::stat(pid)?;
    let link = |name: &str| std::fs::read_link(format!("/proc/{pid}/{name}")).ok();
    let pipe = |name: &str| link(name).filter(|target| target.as_os_str().as_encoded_bytes().starts_with(b"pipe:"));
    // A script has its own name, and its interpreter's file.
    let is_shell = |file: &Path| file.file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell));
    let name = stat.comm.as_str();
    let is_launcher = LAUNCHERS.contains(&name);
    let is_wrapper = is_launcher || WRAPPERS.contains(&name);
    let kind = if TOOLS.contains(&name) {
        Kind::Tool
    } else if SHELLS.contains(&name) || is_wrapper || link("exe").is_some_and(|file| is_shell(&file)) {
        Kind::Shell
    } else {
        Kind::Program
    };
    let has = |mask: u64, signal: Signal| mask & (1 << (signal as i32 - 1)) != 0;
    // For a trap on EXIT bash catches every fatal signal, down to one that no script has a use for.
    let has_trap = has(stat.sigcatch, signal) && !has(stat.sigcatch, Signal::SIGVTALRM) && !is_wrapper;
    Some(Candidate {
        pid,
        kind,
        is_launcher,
        // A script has what it starts with `&` ignore both of these.
        is_in_background: has(stat.sigignore, Signal::SIGINT) && has(stat.sigignore, Signal::SIGQUIT),
        ignores_signal: has(stat.sigignore, signal),
        traps_signal: has_trap,
        is_bare_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
        stdin: pipe("fd/0"),
        outputs: ["fd/1", "fd/2"].into_iter().filter_map(pipe).collect(),
    })
}

/// The pids of the programs, and of their filters. `all` has parents before their children.
fn choose(all: &[Candidate]) -> (Vec<i32>, Vec<i32>) {
    let of_kind = |kind: Kind| all.iter().filter(move |candidate| candidate.kind == kind);
    let mut filters = downstream(all, of_kind(Kind::Program).collect());
    // In `feeder | trainer`, only the trainer handles the signal.
    if !of_kind(Kind::Program).any(|program| program.traps_signal && !filters.contains(&program.pid)) {
        filters.retain(|&pid| !of_kind(Kind::Program).any(|program| program.pid == pid && program.traps_signal));
    }
    let programs = || of_kind(Kind::Program).filter(|program| !filters.contains(&program.pid));
    let shells = || of_kind(Kind::Shell).filter(|shell| !shell.ignores_signal && !filters.contains(&shell.pid));
    let in_order_of_preference: [Vec<&Candidate>; 5] = [
        programs().filter(|program| !program.is_in_background).collect(),
        // It has asked for the signal, as in `trap 'kill -USR1 $!' USR1; train & wait`.
        shells().filter(|shell| shell.traps_signal).take(1).collect(),
        programs().collect(),
        shells().rfind(|shell| !shell.is_in_background).into_iter().collect(),
        all.first().into_iter().collect(),
    ];
    let chosen = in_order_of_preference.into_iter().find(|choice| !choice.is_empty()).unwrap_or_default();
    (chosen.iter().map(|program| program.pid).collect(), downstream(all, chosen))
}

/// All that read, through pipes, what these processes write.
fn downstream<'a>(all: &'a [Candidate], mut writers: Vec<&'a Candidate>) -> Vec<i32> {
    let mut readers = Vec::new();
    while let Some(writer) = writers.pop() {
        for reader in all {
            let reads_it = reader.stdin.as_ref().is_some_and(|pipe| writer.outputs.contains(pipe));
            if reads_it && !readers.contains(&reader.pid) {
                readers.push(reader.pid);
                writers.push(reader);
            }
        }
    }
    readers
}
