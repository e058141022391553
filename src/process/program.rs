//! Starting one step's program as a shell would find it.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, Pid, access};

use super::exec::{Exec, NoExec};
use super::inheritance::ChildSettings;
use super::sys::{self, Handover, SingleThreaded};
use super::{protocol, users};
use crate::model::task::{End, Step};
use crate::model::text::{OsText, shorten};
use crate::model::user::Account;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// After this a process that has not reached its program is followed like one that has, since a path may hang.
const PROMPT_START: Duration = Duration::from_millis(100);

/// What every step of one task is started with.
pub struct Start<'a> {
    pub alone: SingleThreaded,
    pub cwd: &'a Path,
    /// In place of `/dev/null`.
    pub input: Option<BorrowedFd<'a>>,
    /// An entry to add to the environment.
    pub marker: &'a CStr,
    pub output: Option<BorrowedFd<'a>>,
    pub cgroup: Option<BorrowedFd<'a>>,
    pub settings: &'a ChildSettings,
}

/// A step's first process. It alone looks at the user's paths, so its program may yet fail to begin.
pub struct Started {
    pub pid: i32,
    explain: Box<dyn FnOnce() -> Option<End>>,
}

impl Started {
    /// Why its program never began, if so. Ask once the process has ended.
    pub fn failure(self) -> Option<End> {
        (self.explain)()
    }
}

/// `folder_variables` name temporary folders to make again, should they be gone.
pub fn start(step: &Step, with: &Start<'_>, folder_variables: &[String]) -> Result<Started, End> {
    let (name, cwd) = (name_of(step), with.cwd.to_owned());
    let given = Handover { input: with.input, output: with.output, cgroup: with.cgroup };
    let child = Exec::new(step, with, folder_variables)
        .and_then(|exec| sys::spawn(with.alone, exec, given, PROMPT_START))
        .map_err(|error| cannot_run(&name, &error))?;
    if let Some(failure) = child.failure() {
        let _ = nix::sys::wait::waitpid(Pid::from_raw(child.pid), None);
        return Err(explain(failure, &name, &cwd));
    }
    Ok(Started { pid: child.pid, explain: Box::new(move || Some(explain(child.failure()?, &name, &cwd))) })
}

/// As [`start`], as another user. The child is a real fork, and is not waited for at all, since its user can stop it.
pub fn start_as(account: &Account, step: &Step, with: &Start<'_>, folder_variables: &[String]) -> Result<Started, End> {
    let forked = io::pipe().and_then(|(reader, writer)| {
        let pid = with.alone.fork(|| {
            // The limits and niceness are the caller's own word, so they are set only once there is no privilege.
            let failure =
                match leave_worker(account, with, writer.as_fd()).map(|()| Exec::new(step, with, folder_variables)) {
                    Ok(Ok(mut exec)) => explain(exec.run(), &name_of(step), with.cwd),
                    Ok(Err(error)) => cannot_run(&name_of(step), &error),
                    Err(error) => cannot(&format!("become the user {}", account.name), &error, 1),
                };
            let _ = protocol::send(&writer, &failure);
            127
        })?;
        Ok(Started { pid, explain: Box::new(|| protocol::receive(reader).ok()) })
    });
    forked.map_err(|error| cannot("start a process", &error, 126))
}

fn leave_worker(account: &Account, with: &Start<'_>, kept: BorrowedFd<'_>) -> io::Result<()> {
    nix::unistd::setsid()?;
    if let Some(output) = with.output {
        // A job opens its own output again as /dev/stdout.
        std::os::unix::fs::fchown(output, Some(account.uid), Some(account.gid))?;
        nix::unistd::dup2_stdout(output)?;
        nix::unistd::dup2_stderr(output)?;
    }
    if let Some(input) = with.input {
        std::os::unix::fs::fchown(input, Some(account.uid), Some(account.gid))?;
        sys::take_as_stdin(input);
    }
    if let Some(cgroup) = with.cgroup {
        nix::unistd::write(cgroup, b"0")?;
    }
    with.alone.close_all_but(Some(kept));
    users::switch_to(account, with.alone)
}

fn name_of(step: &Step) -> OsText {
    step.argv.first().cloned().unwrap_or_default()
}

fn explain(failure: NoExec, name: &OsText, cwd: &Path) -> End {
    match failure {
        NoExec::Directory(error) => cannot(&format!("enter the directory {}", cwd.display()), &error.into(), 1),
        NoExec::Program(error) => cannot_run(name, &error.into()),
        NoExec::NotOnPath { is_in_directory } => {
            let hint = match name.as_bytes() {
                _ if is_in_directory => "; for the file of that name, put ./ or its interpreter before it",
                name if name.contains(&b'=') => "; to set a variable, use --env NAME=value, or -c",
                name if name.contains(&b' ') => "; for a whole command line in one argument, use -c",
                _ => "",
            };
            cannot_run(name, &io::Error::new(io::ErrorKind::NotFound, format!("not found in the job's PATH{hint}")))
        }
    }
}

fn cannot_run(name: &OsText, error: &io::Error) -> End {
    cannot(&format!("run {name:?}"), error, if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// A shortage passes, so it is a reason to try again, where any other error fails the task.
pub fn cannot(action: &str, error: &io::Error, code: i32) -> End {
    let problem = format!("cannot {}: {error}", shorten(action, 400));
    if is_shortage(error) { End::NeverStarted { problem: Some(problem) } } else { End::CannotStart { code, problem } }
}

/// Whether the machine, or this process, is only short of something for now.
pub fn is_shortage(error: &io::Error) -> bool {
    use libc::{EAGAIN, EDQUOT, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(error.raw_os_error(), Some(ENOSPC | EDQUOT | EMFILE | ENFILE | EAGAIN | ENOMEM | ENOBUFS))
}

pub fn is_on_path(name: &OsStr, search_path: Option<&OsStr>) -> bool {
    let directories = std::env::split_paths(search_path.unwrap_or(DEFAULT_PATH.as_ref()));
    let mut candidates = directories.map(|directory| Path::new("/").join(directory).join(name));
    name.as_encoded_bytes().contains(&b'/')
        || candidates.any(|path| access(&path, AccessFlags::X_OK).is_ok() && !path.is_dir())
}
