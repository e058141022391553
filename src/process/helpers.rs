//! Children that look at a user's paths for their worker, which must never wait for one itself.
//!
//! Each has fully become the user, so it sees what the job sees. It is no part of the task's tree, and one that is stuck
//! in the kernel is left behind: it holds nothing of the task's.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::identity::Process;
use super::sys::SingleThreaded;
use super::users;
use crate::model::user::Account;

pub const NAME: &CStr = c"headlet-helper";
const TIME_TO_DIE: Duration = Duration::from_millis(250);

/// Those that have not been reaped.
#[derive(Default)]
pub struct Helpers(Vec<i32>);

impl Helpers {
    /// Returns its pid. `work` gives its exit code, and may use no descriptor but `kept`.
    pub fn start(
        &mut self,
        alone: SingleThreaded,
        owner: Option<&Account>,
        kept: Option<BorrowedFd<'_>>,
        work: impl FnOnce() -> i32,
    ) -> io::Result<i32> {
        let begin = || {
            alone.close_all_but(kept);
            nix::unistd::setsid()?;
            nix::sys::prctl::set_name(NAME)?;
            owner.map_or(Ok(()), |owner| users::switch_to(owner, alone))
        };
        let pid = alone.fork(|| begin().map_or(126, |()| work()))?;
        self.0.push(pid);
        Ok(pid)
    }

    pub fn pids(&self) -> &[i32] {
        &self.0
    }

    /// Says whether the process that was reaped was one of them.
    pub fn forget(&mut self, reaped: i32) -> bool {
        self.0.extract_if(.., |pid| *pid == reaped).count() > 0
    }

    /// Kills them, and says whether any is left all the same.
    pub fn dismiss(&mut self) -> bool {
        self.0.retain(|&pid| {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            if let Some(process) = Process::open_if(pid, |_| true) {
                process.wait(Some(Instant::now() + TIME_TO_DIE));
            }
            waitpid(Pid::from_raw(pid), Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
        });
        !self.0.is_empty()
    }
}
