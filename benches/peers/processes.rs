//! Observing processes.

use std::fs::File;
use std::io::read_to_string;
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::commands::PATIENCE;
use crate::{Result, ensure};

pub fn is_sleeper(process: &Process) -> bool {
    process.stat().is_ok_and(|stat| stat.comm == "sleep")
}

pub fn pss_kib(process: &Process) -> Result<f64> {
    let rollup = read_to_string(process.open_relative("smaps_rollup")?)?;
    let pss = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next());
    Ok(pss.ok_or("the kernel reports no PSS")?.parse()?)
}

/// Over all of its threads.
pub fn context_switches(process: &Process) -> Result<u64> {
    let mut switches = 0;
    for thread in process.tasks()? {
        let status = thread?.status()?;
        switches += status.voluntary_ctxt_switches.unwrap_or(0) + status.nonvoluntary_ctxt_switches.unwrap_or(0);
    }
    Ok(switches)
}

/// In user and kernel mode, over all of its threads.
pub fn cpu_seconds(process: &Process) -> Result<f64> {
    let stat = process.stat()?;
    Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
}

/// Lets the benchmark write a job's log itself, and so know when each write happened.
pub fn stdout_of(process: &Process) -> Result<File> {
    Ok(File::options().append(true).open(format!("/proc/{}/fd/1", process.pid))?)
}

/// It turns readable when the process ends.
pub fn pidfd(pid: i32) -> Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid).ok_or("0 is not a pid")?, PidfdFlags::empty())?)
}

pub fn kill(process: &Process) {
    // If the process is still there once the pidfd is open, its pid has not been reused.
    if let (Ok(pidfd), Ok(_)) = (pidfd(process.pid), process.stat()) {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
    }
}

pub fn await_readable(file: impl AsFd) -> Result {
    let ready = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], PollTimeout::try_from(PATIENCE)?)?;
    ensure(ready > 0, "gave up waiting for a process")
}

/// The benchmark holds a descriptor for each process that it watches, and for each follower.
pub fn raise_open_files() -> Result {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard.min(16_384), hard)?)
}
