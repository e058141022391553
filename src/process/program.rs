//! Starting one step's program as a shell would find it.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::io::PipeReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::inheritance::ChildSettings;
use super::sys::{self, Exec, SingleThreaded};
use super::{MARKER, protocol, users};
use crate::model::task::{End, Step};
use crate::model::text::shorten;
use crate::model::user::Account;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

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

/// Returns the step's pid.
pub fn start(step: &Step, with: &Start<'_>) -> Result<i32, End> {
    start_by(step, with, |exec| sys::spawn(with.alone, exec))
}

/// As [`start`], as another user. Once the process has ended, the pipe holds an [`End`] if the program never began.
///
/// The child is a real fork, and is not waited for: its user can stop it, or give it a directory that hangs.
/// It alone looks at the user's paths. `prepare` runs in it too.
pub fn start_as(
    account: &Account,
    step: &Step,
    with: &Start<'_>,
    prepare: impl FnOnce(&mut Step),
) -> Result<(i32, PipeReader), End> {
    let forked = io::pipe().and_then(|(reader, writer)| {
        let pid = with.alone.fork(|| {
            let started = leave_worker(account, with, writer.as_fd())
                .map_err(|error| cannot(&format!("become the user {}", account.name), &error, 1))
                .and_then(|()| {
                    let mut step = step.clone();
                    prepare(&mut step);
                    start_by(&step, with, replace_this_process)
                });
            let _ = started.map_err(|failure| protocol::send(&writer, &failure));
            127
        })?;
        Ok((pid, reader))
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

/// The limits and niceness are the caller's own word, so they are set only now, with no privilege.
fn replace_this_process(exec: &Exec<'_>) -> io::Result<i32> {
    nix::unistd::chdir(exec.cwd)?;
    exec.settings.apply();
    sys::unblock_signals()?;
    match nix::unistd::execve(exec.program, exec.argv, exec.env)? {}
}

fn start_by(step: &Step, with: &Start<'_>, run: impl Fn(&Exec<'_>) -> io::Result<i32>) -> Result<i32, End> {
    spawn(step, with, run).map_err(|error| {
        // The child gives only a number, which may be about either the directory or the program.
        if let Err(closed) = access(&with.cwd.join("."), AccessFlags::X_OK) {
            return cannot(&format!("enter the directory {}", with.cwd.display()), &closed.into(), 1);
        }
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        cannot(&format!("run {:?}", step.argv.first().cloned().unwrap_or_default()), &error, code)
    })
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

fn spawn(step: &Step, with: &Start<'_>, run: impl Fn(&Exec<'_>) -> io::Result<i32>) -> io::Result<i32> {
    let argv = step.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<&CStr> = argv.iter().map(CString::as_c_str).collect();
    let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let is_marker = |entry: &[u8]| entry.strip_prefix(MARKER.as_bytes()).is_some_and(|rest| rest.starts_with(b"="));
    let inherited = step.env.entries().filter(|entry| !is_marker(entry));
    let env: Vec<&CStr> = inherited.flat_map(CStr::from_bytes_until_nul).chain([with.marker]).collect();
    let search_path = step.env.get("PATH").unwrap_or(DEFAULT_PATH.as_ref());
    let program = find(OsStr::from_bytes(name.to_bytes()), search_path, with.cwd)?;
    let program = CString::new(program.as_os_str().as_bytes())?;
    let cwd = CString::new(with.cwd.as_os_str().as_bytes())?;
    let exec = Exec {
        program: &program,
        argv: &argv,
        env: &env,
        cwd: &cwd,
        output: with.output,
        input: with.input,
        cgroup: with.cgroup,
        settings: with.settings,
    };
    match run(&exec) {
        // A script without a `#!` line.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
            run(&Exec { program: c"/bin/sh", argv: &[&[c"sh", &program], arguments].concat(), ..exec })
        }
        started => started,
    }
}

pub fn is_on_path(name: &OsStr, search_path: Option<&OsStr>) -> bool {
    find(name, search_path.unwrap_or(DEFAULT_PATH.as_ref()), Path::new("/")).is_ok()
}

fn find(name: &OsStr, search_path: &OsStr, cwd: &Path) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let is_program = |path: &PathBuf| {
        let path = cwd.join(path);
        access(&path, AccessFlags::X_OK).is_ok() && !path.is_dir()
    };
    std::env::split_paths(search_path).map(|directory| directory.join(name)).find(is_program).ok_or_else(|| {
        let hint = match name.as_bytes() {
            _ if cwd.join(name).is_file() => "; for the file of that name, put ./ or its interpreter before it",
            name if name.contains(&b'=') => "; to set a variable, use --env NAME=value, or -c",
            name if name.contains(&b' ') => "; for a whole command line in one argument, use -c",
            _ => "",
        };
        io::Error::new(io::ErrorKind::NotFound, format!("not found in the job's PATH{hint}"))
    })
}
