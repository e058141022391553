//! Commands with a time limit. Their output goes to files, so that nothing blocks on a pipe.

use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Process, assert_contains, poll};

/// A command that leads its own process group. Dropping it kills that one process.
pub struct Running {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub(super) fn start(command: &mut Command, scratch: &Path) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new_in(scratch).unwrap());
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).process_group(0);
        let words: Vec<_> = std::iter::once(command.get_program()).chain(command.get_args()).collect();
        Self { command: format!("{words:?}"), child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn process(&self) -> Process {
        Process::find(self.child.id() as i32).expect("an unreaped child is in /proc")
    }

    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(Pid::from_raw(self.process().pid), signal).unwrap();
    }

    pub fn stdout(&self) -> Vec<u8> {
        std::fs::read(self.stdout.path()).unwrap()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stderr.path()).unwrap()).into()
    }

    /// Waits until it has printed exactly this.
    #[track_caller]
    pub fn await_output(&self, expected: impl AsRef<[u8]>) {
        poll(|| (self.stdout().len() >= expected.as_ref().len()).then_some(()));
        let (seen, expected) = (self.stdout().escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
        assert_eq!(seen, expected, "{} with stderr {:?}", self.command, self.stderr());
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let Some(status) = self.await_status() else { panic!("{} hangs; stderr: {}", self.command, self.stderr()) };
        Finished { command: self.command.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }

    pub(super) fn await_status(&mut self) -> Option<ExitStatus> {
        poll(|| self.child.try_wait().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Finished {
    command: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self}");
        self
    }

    /// What it printed, given that it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).text()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let finished = self.exits(0);
        let Ok(value) = serde_json::from_slice(&finished.stdout) else { panic!("not JSON: {finished}") };
        value
    }

    /// Checks that it failed with one line that has all these parts, and printed no result.
    #[track_caller]
    pub fn refused(self, parts: &[&str]) {
        let finished = self.exits(1);
        let one_line = finished.stderr.starts_with("headlet: ") && finished.stderr.lines().count() == 1;
        assert!(one_line && finished.stdout.is_empty(), "expected a one-line error: {finished}");
        for part in parts {
            assert_contains(&finished.stderr, part);
        }
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ended with {}\nstdout: {:.2000}\nstderr: {}", self.command, self.status, self.text(), self.stderr)
    }
}
