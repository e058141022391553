//! Holding on to a process in a way that a reused pid cannot fool.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};

use super::sys;
use crate::model::caller::TiedTo;
use crate::model::environment::Environment;
use crate::model::ids::ProcessId;

/// How often to look at a process on kernels before 5.3, which cannot announce its end.
pub const POLL_WITHOUT_PIDFD: Duration = Duration::from_millis(50);
/// A kernel thread never gets a command line.
const EXEC_PATIENCE: Duration = Duration::from_secs(2);

pub fn stat(pid: i32) -> Option<Stat> {
    parse_stat(&std::fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// A process chooses its own name, which is in this line.
pub fn parse_stat(line: &[u8]) -> Option<Stat> {
    // procfs trims it and slices it by these brackets, without checking that it is as the kernel writes it.
    let line = line.trim_ascii();
    let open = memchr::memchr(b'(', line)?;
    let close = memchr::memrchr(b')', line)?;
    let is_whole = [line.first()?, line.last()?].iter().all(|end| end.is_ascii_digit())
        && line[..open].ends_with(b" ")
        && open < close
        && line[close..].starts_with(b") ");
    is_whole.then(|| Stat::from_read(line).ok()).flatten()
}

/// Whether it can still run. A zombie can, if it is a main thread that left others behind.
pub fn is_live(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1
}

pub fn id_of(stat: &Stat) -> ProcessId {
    ProcessId { pid: stat.pid, start_ticks: stat.starttime }
}

/// This process, its parent, and so on upwards.
pub fn ancestors() -> impl Iterator<Item = Stat> {
    std::iter::successors(stat(std::process::id() as i32), |child| stat(child.ppid))
}

pub fn session_of(pid: i32) -> Option<i32> {
    nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(pid))).ok().map(nix::unistd::Pid::as_raw)
}

/// Whether the process's command line holds this text.
pub fn is_marked(pid: i32, mark: &str) -> bool {
    memchr::memmem::find(&arguments(pid), mark.as_bytes()).is_some()
}

/// As [`is_marked`], for a process that may be in the middle of an `exec`, when it has no command line.
pub fn is_marked_once_started(pid: i32, mark: &str) -> bool {
    let give_up = Instant::now() + EXEC_PATIENCE;
    loop {
        let arguments = arguments(pid);
        if !arguments.is_empty() || !stat(pid).is_some_and(|stat| is_live(&stat)) || Instant::now() > give_up {
            return memchr::memmem::find(&arguments, mark.as_bytes()).is_some();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn arguments(pid: i32) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

/// The environment that the process was started with. Another user's reads as empty.
pub fn environment(pid: i32) -> Environment {
    Environment::from_block(&std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default())
}

/// Whether the process has provably ended. Being unable to look, for want of descriptors say, proves nothing.
pub fn is_gone(id: ProcessId) -> bool {
    match stat(id.pid) {
        Some(stat) => !is_live(&stat) || id_of(&stat) != id,
        None => matches!(std::fs::exists(format!("/proc/{}", id.pid)), Ok(false)),
    }
}

/// Where this process's pids and start times hold. Finding it out takes no descriptor.
fn scope(boot: &str) -> String {
    let namespaces =
        ["pid", "time"].map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default());
    format!("{boot} {} {}", namespaces[0].display(), namespaces[1].display())
}

impl TiedTo {
    /// It is looked at only while no call holds on to its job, which is rarely for long.
    pub const LOOK_EVERY: Duration = Duration::from_millis(250);

    #[cfg(feature = "cli")]
    pub fn process(pid: i32) -> Option<Self> {
        Some(Self { process: id_of(&stat(pid)?), scope: scope(&super::machine::boot_id().ok()?) })
    }

    /// If not, it is on another machine or in a container, and nothing can be said of it.
    pub fn is_in_sight(&self, boot: &str) -> bool {
        self.scope == scope(boot)
    }

    pub fn has_ended(&self) -> bool {
        let pid = self.process.pid;
        // `/proc` may hide another user's process.
        let is_hidden = || stat(pid).is_none() && kill(nix::unistd::Pid::from_raw(pid), None) == Err(nix::Error::EPERM);
        is_gone(self.process) && !is_hidden()
    }
}

/// One particular process, through a pidfd where the kernel has them.
#[derive(Debug)]
pub struct Process {
    pub id: ProcessId,
    pidfd: Option<OwnedFd>,
}

impl Process {
    /// The live process with this pid, if `is_ours` accepts it.
    pub fn open_if(pid: i32, is_ours: impl FnOnce(&Stat) -> bool) -> Option<Self> {
        // The pidfd comes first: if the check then passes, both are about the same process.
        let pidfd = pidfd_open(Pid::from_raw(pid.max(0))?, PidfdFlags::empty()).ok();
        stat(pid).filter(|stat| is_live(stat) && is_ours(stat)).map(|stat| Self { id: id_of(&stat), pidfd })
    }

    /// The process, if it is still alive.
    pub fn open(id: ProcessId) -> Option<Self> {
        Self::open_if(id.pid, |stat| id_of(stat) == id)
    }

    pub fn is_alive(&self) -> bool {
        match self.pidfd() {
            Some(pidfd) => sys::readable([Some(pidfd)], Some(Duration::ZERO)) == [false],
            None => !is_gone(self.id),
        }
    }

    /// A process that has gone, or that may not be signalled, shows in what is still alive.
    pub fn signal(&self, signal: Signal) {
        match (&self.pidfd, rustix::process::Signal::from_named_raw(signal as i32)) {
            (Some(pidfd), Some(signal)) => _ = pidfd_send_signal(pidfd, signal),
            _ if self.is_alive() => _ = kill(nix::unistd::Pid::from_raw(self.id.pid), signal),
            _ => {}
        }
    }

    /// Becomes readable when the process ends.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(AsFd::as_fd)
    }

    /// Sleeps until it has ended, or until the deadline.
    pub fn wait(&self, deadline: Option<Instant>) {
        let left = || deadline.map_or(Some(Duration::from_secs(60)), |at| at.checked_duration_since(Instant::now()));
        while let Some(left) = left().filter(|_| self.is_alive()) {
            Self::wait_for_any([self].into_iter(), left);
        }
    }

    /// Sleeps until one of these may have ended, or for `timeout`.
    pub fn wait_for_any<'a>(processes: impl Iterator<Item = &'a Self> + Clone, timeout: Duration) {
        let blind = processes.clone().any(|process| process.pidfd.is_none());
        let timeout = if blind { timeout.min(POLL_WITHOUT_PIDFD) } else { timeout };
        sys::any_readable(processes.filter_map(Self::pidfd), Some(timeout));
    }
}

/// A process group that is safe to signal: 0 and 1 would reach far more than a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Group(i32);

impl Group {
    /// The caller must know that the leader is not reaped, or that a member is alive.
    pub fn led_by(leader: i32) -> Option<Self> {
        (leader > 1).then_some(Self(leader))
    }

    pub fn signal(self, signal: Signal) {
        let _ = nix::sys::signal::killpg(nix::unistd::Pid::from_raw(self.0), signal);
    }

    pub fn contains(self, pid: i32) -> bool {
        nix::unistd::getpgid(Some(nix::unistd::Pid::from_raw(pid))).is_ok_and(|group| group.as_raw() == self.0)
    }
}
