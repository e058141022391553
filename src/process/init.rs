//! Being pid 1, as in a container: every orphan comes to us, and no signal has a default action.

use std::io;

use nix::sys::signal::{Signal, kill};

use super::sys::{self, Reaped, Signals, SingleThreaded, Status};

/// Runs `main` in a child, passing `forwarded` on to it and reaping all, and returns its exit code.
pub fn stand_in(alone: SingleThreaded, forwarded: &[Signal], main: impl FnOnce() -> i32) -> io::Result<u8> {
    let signals = Signals::take(&[forwarded, &[Signal::SIGCHLD]].concat())?;
    let child = alone.fork(|| sys::unblock_signals().map_or(1, |()| main()))?;
    loop {
        match sys::reap() {
            Reaped::Child { pid, status: Status::Exited(code), .. } if pid == child => return Ok(code as u8),
            Reaped::Child { pid, status: Status::Signaled(signal), .. } if pid == child => {
                return Ok(128 + signal as u8);
            }
            Reaped::Child { .. } => {}
            Reaped::Running | Reaped::Empty => {
                sys::readable([Some(signals.fd())], None);
                if let Some(signal) = signals.next().filter(|signal| forwarded.contains(signal)) {
                    kill(nix::unistd::Pid::from_raw(child), signal)?;
                }
            }
        }
    }
}
