//! What `/proc` shows of one process, as far as it bears on who gets a signal.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use procfs::process::{Stat, StatFlags};

use crate::model::ids::ProcessId;
use crate::model::shell::SHELLS;
use crate::process::identity;

/// A server can have a million. Those that tie it to its parent and children were opened first.
const MOST_DESCRIPTORS: usize = 256;

/// What a process would do on getting the signal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Reaction {
    #[default]
    Dies,
    Ignores,
    Handles,
    /// A shell that runs its trap on EXIT, and then dies.
    Tidies,
}

/// One end of a pipe, as a process has it open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PipeEnd {
    pub descriptor: i32,
    pub pipe: u64,
    pub reads: bool,
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub id: ProcessId,
    pub parent: i32,
    pub reaction: Reaction,
    /// A trap may have it save with USR1 or USR2, in place of TERM.
    pub handles_user_signal: bool,
    pub is_shell: bool,
    pub is_in_background: bool,
    /// It is a copy of its parent, and has started no program of its own.
    pub is_fork: bool,
    /// It is stopped, and has a TERM waiting.
    pub has_term_pending: bool,
    pub file: Option<PathBuf>,
    pub words: Vec<Vec<u8>>,
    pub pipes: Vec<PipeEnd>,
    /// A socket, or a terminal's far end.
    pub has_socket: bool,
    /// Its one thread is waiting for a child to end, so it does nothing else until then.
    pub only_waits: bool,
}

fn has(mask: u64, signal: Signal) -> bool {
    mask & (1 << (signal as i32 - 1)) != 0
}

/// Whether the process has made any arrangement for the signal, other than to ignore it.
pub fn expects(stat: &Stat, signal: Signal) -> bool {
    has(stat.sigcatch | stat.blocked, signal)
}

/// A script has what it starts with `&` ignore INT and QUIT. Many programs then handle INT, and bash always ignores QUIT.
fn is_in_background(stat: &Stat, is_shell: bool) -> bool {
    has(stat.sigignore, Signal::SIGQUIT) && (!is_shell || has(stat.sigignore, Signal::SIGINT))
}

/// Whether a script started this process with `&`, as far as its signals still show.
pub fn was_put_in_background(stat: &Stat) -> bool {
    is_in_background(stat, is_shell(stat, file_of(stat).as_deref()))
}

/// A script has its own name, and its interpreter's file.
fn is_shell(stat: &Stat, file: Option<&Path>) -> bool {
    let names = [Some(OsStr::new(&stat.comm)), file.and_then(Path::file_name)];
    names.into_iter().flatten().any(|name| SHELLS.iter().any(|shell| name == *shell))
}

fn file_of(stat: &Stat) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{}/exe", stat.pid)).ok()
}

impl Seen {
    /// What its `stat` line and its program's file tell. The rest is added by [`Self::note_words`] and its like.
    pub fn new(stat: &Stat, file: Option<PathBuf>, signal: Signal) -> Self {
        let is_shell = is_shell(stat, file.as_deref());
        let is_fork = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        // A shell's child has the script's traps until it starts its command. A subshell with its own waits, or has run something.
        let is_starting = is_shell && is_fork && matches!(stat.state, 'R' | 'D') && stat.cminflt == 0;
        let catches = |signal| !is_starting && has(stat.sigcatch, signal);
        let reaction = if has(stat.sigignore, signal) {
            Reaction::Ignores
        } else if is_shell && catches(signal) && catches(Signal::SIGVTALRM) {
            // For a trap on EXIT bash catches every fatal signal, down to one that no script has a use for.
            Reaction::Tidies
        } else if catches(signal) || (!is_shell && expects(stat, signal)) {
            Reaction::Handles
        } else {
            Reaction::Dies
        };
        Self {
            id: identity::id_of(stat),
            parent: stat.ppid,
            reaction,
            handles_user_signal: catches(Signal::SIGUSR1) || catches(Signal::SIGUSR2),
            is_shell,
            is_in_background: is_in_background(stat, is_shell),
            is_fork,
            has_term_pending: false,
            file,
            words: Vec::new(),
            pipes: Vec::new(),
            has_socket: false,
            only_waits: false,
        }
    }

    /// A process of this machine's.
    pub fn read(stat: &Stat, signal: Signal) -> Self {
        let folder = PathBuf::from(format!("/proc/{}", stat.pid));
        let mut seen = Self::new(stat, file_of(stat), signal);
        seen.note_words(&std::fs::read(folder.join("cmdline")).unwrap_or_default());
        seen.only_waits = stat.num_threads == 1 && std::fs::read(folder.join("wchan")).is_ok_and(|at| at == b"do_wait");
        if stat.state == 'T' {
            seen.note_status(&String::from_utf8_lossy(&std::fs::read(folder.join("status")).unwrap_or_default()));
        }
        for entry in std::fs::read_dir(folder.join("fd")).into_iter().flatten().flatten().take(MOST_DESCRIPTORS) {
            let Ok(target) = std::fs::read_link(entry.path()) else { continue };
            // The link's own mode says how it is open.
            let reads = || entry.metadata().is_ok_and(|link| link.mode() & 0o400 != 0);
            seen.note_descriptor(&entry.file_name().to_string_lossy(), &target.to_string_lossy(), reads);
        }
        seen
    }

    pub fn note_words(&mut self, cmdline: &[u8]) {
        let words = cmdline.strip_suffix(&[0]).unwrap_or(cmdline).split(|&byte| byte == 0);
        self.words = words.map(Into::into).collect();
    }

    pub fn note_status(&mut self, status: &str) {
        let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
        self.has_term_pending = mask.is_some_and(|mask| has(mask, Signal::SIGTERM));
    }

    pub fn note_descriptor(&mut self, number: &str, target: &str, reads: impl FnOnce() -> bool) {
        let Ok(descriptor) = number.parse() else { return };
        self.has_socket |= descriptor > 2 && (target.starts_with("socket:") || target.ends_with("/ptmx"));
        let pipe = target.strip_prefix("pipe:[").and_then(|rest| rest.strip_suffix(']')?.parse().ok());
        self.pipes.extend(pipe.map(|pipe| PipeEnd { descriptor, pipe, reads: reads() }));
    }

    pub fn handles_it(&self) -> bool {
        matches!(self.reaction, Reaction::Handles | Reaction::Tidies)
    }

    pub fn stdin(&self) -> Option<u64> {
        self.pipes.iter().find(|end| end.descriptor == 0).map(|end| end.pipe)
    }

    /// Those beyond its standard input and output.
    pub fn own_pipes(&self) -> impl Iterator<Item = &PipeEnd> {
        self.pipes.iter().filter(|end| end.descriptor > 2)
    }

    /// Whether its children may need it to keep running: it reads what they write, or answers them.
    pub fn serves(&self) -> bool {
        !self.is_shell && (self.has_socket || self.own_pipes().any(|end| end.reads))
    }

    /// Whether its own command line ends with the command that `other` runs, as `uv run train.py` does.
    pub fn was_given(&self, other: &Self) -> bool {
        let subject = other.subject();
        // A trainer that starts more of itself is no launcher.
        let is_same_program = self.file == other.file && self.name_at(self.subject()) == other.name_at(subject);
        let is_from = |given: usize, run: usize| {
            let (given, run) = (&self.words[given + 1..], &other.words[run + 1..]);
            // A launcher may add options of its own, such as the rank.
            run.strip_suffix(given).is_some_and(|added| added.iter().all(|word| word.starts_with(b"-")))
        };
        let matches = |given, run| {
            self.name_at(given).is_some_and(|name| other.name_at(run) == Some(name)) && is_from(given, run)
        };
        let line = other.words.join(&b' ');
        let is_it = |given| matches(given, 0) || matches(given, subject) || self.words[given] == line;
        !is_same_program && (1..self.words.len()).any(is_it)
    }

    /// Where an interpreter has its script or module.
    fn subject(&self) -> usize {
        (1..self.words.len()).find(|&at| !self.words[at].starts_with(b"-")).unwrap_or(0)
    }

    fn name_at(&self, position: usize) -> Option<&OsStr> {
        Path::new(OsStr::from_bytes(self.words.get(position)?)).file_name()
    }
}
