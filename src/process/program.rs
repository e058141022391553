//! Starting one step's program as a shell would find it.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::MARKER;
use super::sys::{self, SingleThreaded};
use crate::model::task::{End, Step};
use crate::model::text::shorten;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Starts the step in `cwd`, with `marker` in its environment, and returns its pid.
pub fn start(
    alone: SingleThreaded,
    step: &Step,
    cwd: &Path,
    marker: &CStr,
    output: Option<BorrowedFd<'_>>,
) -> Result<i32, End> {
    std::env::set_current_dir(cwd)
        .map_err(|error| cannot(&format!("enter the directory {}", cwd.display()), &error, 1))?;
    let started = start_here(alone, step, marker, output);
    // An idle worker must not keep a filesystem busy.
    let _ = std::env::set_current_dir("/");
    started.map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        cannot(&format!("run {:?}", step.argv.first().cloned().unwrap_or_default()), &error, code)
    })
}

/// A shortage passes, so it is a reason to try again, where any other error fails the task.
pub fn cannot(action: &str, error: &io::Error, code: i32) -> End {
    let problem = format!("cannot {}: {error}", shorten(action, 400));
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM) => {
            End::NeverStarted { problem: Some(problem) }
        }
        _ => End::CannotStart { code, problem },
    }
}

fn start_here(alone: SingleThreaded, step: &Step, marker: &CStr, output: Option<BorrowedFd<'_>>) -> io::Result<i32> {
    let argv = step.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<&CStr> = argv.iter().map(CString::as_c_str).collect();
    let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let is_marker = |entry: &[u8]| entry.strip_prefix(MARKER.as_bytes()).is_some_and(|rest| rest.starts_with(b"="));
    let inherited = step.env.entries().filter(|entry| !is_marker(entry));
    let env: Vec<&CStr> = inherited.flat_map(CStr::from_bytes_until_nul).chain([marker]).collect();
    let program = find(OsStr::from_bytes(name.to_bytes()), step.env.get("PATH").unwrap_or(DEFAULT_PATH.as_ref()))?;
    let program = CString::new(program.as_os_str().as_bytes())?;
    match sys::spawn(alone, &program, &argv, &env, output) {
        // A script without a `#!` line.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
            sys::spawn(alone, c"/bin/sh", &[&[c"sh", &program], arguments].concat(), &env, output)
        }
        started => started,
    }
}

fn find(name: &OsStr, search_path: &OsStr) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let mut candidates = std::env::split_paths(search_path).map(|directory| directory.join(name));
    let found = candidates.find(|path| access(path, AccessFlags::X_OK).is_ok() && !path.is_dir());
    found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "not found in the job's PATH"))
}
