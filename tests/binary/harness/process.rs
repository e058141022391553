//! Processes, told from later owners of their pid by their start time.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Stat;

use super::eventually;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub start_ticks: u64,
}

impl Process {
    pub fn find(pid: i32) -> Option<Self> {
        stat(pid).map(|stat| Self { pid, start_ticks: stat.starttime })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let names = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| Self::find(name.to_str()?.parse().ok()?))
    }

    pub fn stat(self) -> Option<Stat> {
        stat(self.pid).filter(|stat| stat.starttime == self.start_ticks)
    }

    /// A zombie counts as dead once its last thread has gone, since that is what frees its files.
    pub fn is_alive(self) -> bool {
        self.stat().is_some_and(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
    }

    pub fn is_stopped(self) -> bool {
        self.stat().is_some_and(|stat| stat.state == 'T')
    }

    pub fn parent(self) -> Self {
        self.stat().and_then(|stat| Self::find(stat.ppid)).expect("a living process has a parent")
    }

    pub fn children(self) -> Vec<Self> {
        Self::all().filter(|other| other.stat().is_some_and(|stat| stat.ppid == self.pid)).collect()
    }

    pub fn open_files(self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count()
    }

    pub fn peak_memory(self) -> u64 {
        procfs::process::Process::new(self.pid).unwrap().status().unwrap().vmhwm.unwrap() * 1024
    }

    pub fn command_line(self) -> String {
        String::from_utf8_lossy(&self.read("cmdline")).replace('\0', " ")
    }

    #[track_caller]
    pub fn await_end(self) {
        eventually(format_args!("the end of {self:?}"), || !self.is_alive());
    }

    #[track_caller]
    pub fn assert_gone(self) {
        assert!(!self.is_alive(), "pid {} is alive: {}", self.pid, self.command_line());
    }

    /// Whether it runs in this directory, or has it in its arguments or environment.
    pub(super) fn mentions(self, directory: &Path) -> bool {
        let marker = directory.as_os_str().as_bytes();
        std::fs::read_link(format!("/proc/{}/cwd", self.pid)).is_ok_and(|cwd| cwd.starts_with(directory))
            || ["cmdline", "environ"]
                .iter()
                .any(|file| self.read(file).windows(marker.len()).any(|part| part == marker))
    }

    pub fn signal(self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }

    fn read(self, file: &str) -> Vec<u8> {
        std::fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default()
    }
}

fn stat(pid: i32) -> Option<Stat> {
    procfs::process::Process::new(pid).ok()?.stat().ok()
}
