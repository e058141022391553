//! The deadline on a wait for another process, a path or a device. `docs/stalls.md` lists the waits.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::identity::{POLL_WITHOUT_PIDFD, Process};
use super::sys;
use super::tree::Tree;
use crate::model::time::brief;

/// A program that is stuck in the kernel outlives its KILL, and is then left behind.
const TIME_TO_DIE: Duration = Duration::from_secs(1);
const LONGEST_LOCK_POLL: Duration = Duration::from_millis(20);

/// What is waited for, and for how long. Running out of it is an error of the kind `TimedOut`.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// Completes "... did not answer".
    pub what: &'static str,
    pub limit: Duration,
}

impl Patience {
    pub const fn seconds(seconds: u64, what: &'static str) -> Self {
        Self { what, limit: Duration::from_secs(seconds) }
    }

    pub fn ran_out(self) -> io::Error {
        io::Error::new(io::ErrorKind::TimedOut, format!("{} did not answer within {}", self.what, brief(self.limit)))
    }

    /// Runs a program with no input, and collects what it prints.
    pub fn output(self, command: &mut Command) -> io::Result<Output> {
        self.wait(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
    }

    /// Runs a program with the streams that the command has.
    pub fn status(self, command: &mut Command) -> io::Result<ExitStatus> {
        Ok(self.wait(command.spawn()?)?.status)
    }

    /// Waits for a program, and collects from the pipes that it has. If it is late, it is killed with its descendants.
    ///
    /// It starts no thread, so the caller may still fork. Nor does it wait for a daemon that inherited a pipe.
    pub fn wait(self, mut child: Child) -> io::Result<Output> {
        let deadline = Instant::now() + self.limit;
        drop(child.stdin.take());
        let process = Process::open_if(child.id() as i32, |_| true);
        let ended = process.as_ref().and_then(Process::pidfd);
        let mut stdout = Collected::from(child.stdout.take())?;
        let mut stderr = Collected::from(child.stderr.take())?;
        loop {
            let status = child.try_wait()?;
            stdout.read()?;
            stderr.read()?;
            if let Some(status) = status {
                return Ok(Output { status, stdout: stdout.bytes, stderr: stderr.bytes });
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                kill(child);
                return Err(self.ran_out());
            };
            let pause = if ended.is_some() { left } else { left.min(POLL_WITHOUT_PIDFD) };
            let [stdout, stderr] = [&stdout, &stderr].map(|stream| stream.pipe.as_ref().map(File::as_fd));
            sys::readable([ended, stdout, stderr], Some(pause));
        }
    }

    /// Makes a call that cannot be interrupted, on a thread that is given up if it is late.
    pub fn call<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
        let (answer, answered) = std::sync::mpsc::channel();
        let thread = start(work, move |result| drop(answer.send(result)))?;
        let result = answered.recv_timeout(self.limit).map_err(|_| self.ran_out())?;
        let _ = thread.join();
        Ok(result.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// As [`Self::call`], for a task. The thread is not the runtime's, which has few and waits for them when it stops.
    pub async fn blocking<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        start(work, move |result| drop(answer.send(result)))?;
        let result = self.on(answered).await?.map_err(io::Error::other)?;
        Ok(result.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Awaits a future, which is dropped if it is late.
    pub async fn on<T>(self, future: impl Future<Output = T>) -> io::Result<T> {
        tokio::time::timeout(self.limit, future).await.map_err(|_| self.ran_out())
    }

    /// Locks a file, whose holder may be stopped.
    pub fn lock(self, file: &File) -> io::Result<()> {
        self.lock_by(|| file.try_lock())
    }

    /// Tries for a lock until it is free. The kernel's own wait has no deadline.
    pub fn lock_by(self, take: impl Fn() -> Result<(), TryLockError>) -> io::Result<()> {
        let (deadline, mut pause) = (Instant::now() + self.limit, Duration::from_millis(1));
        loop {
            match take() {
                Err(TryLockError::WouldBlock) if Instant::now() > deadline => return Err(self.ran_out()),
                Err(TryLockError::WouldBlock) => std::thread::sleep(pause),
                locked => return Ok(locked?),
            }
            pause = (pause * 2).min(LONGEST_LOCK_POLL);
        }
    }

    /// For work that may take any time, so long as it moves.
    pub fn progress<T: PartialEq>(self) -> Progress<T> {
        Progress { patience: self, last: None, since: Instant::now() }
    }
}

/// Runs out when some measure of the work, such as the bytes sent, has stayed the same for too long.
pub struct Progress<T> {
    patience: Patience,
    last: Option<T>,
    since: Instant,
}

impl<T: PartialEq> Progress<T> {
    pub fn note(&mut self, measure: T) -> io::Result<()> {
        if self.last.as_ref() != Some(&measure) {
            (self.last, self.since) = (Some(measure), Instant::now());
        }
        if self.since.elapsed() > self.patience.limit { Err(self.patience.ran_out()) } else { Ok(()) }
    }
}

fn start<T>(
    work: impl FnOnce() -> T + Send + 'static,
    answer: impl FnOnce(std::thread::Result<T>) + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().name("headlet-wait".into()).spawn(move || answer(catch_unwind(AssertUnwindSafe(work))))
}

fn kill(mut child: Child) {
    let pid = child.id() as i32;
    let family = Tree::now().descendants(pid).into_iter().map(|descendant| descendant.pid);
    let family: Vec<_> = family.chain([pid]).filter_map(|pid| Process::open_if(pid, |_| true)).collect();
    for process in &family {
        process.signal(Signal::SIGKILL);
    }
    let deadline = Instant::now() + TIME_TO_DIE;
    for process in &family {
        process.wait(Some(deadline));
    }
    let _ = child.try_wait();
}

struct Collected {
    pipe: Option<File>,
    bytes: Vec<u8>,
}

impl Collected {
    fn from(pipe: Option<impl Into<OwnedFd>>) -> io::Result<Self> {
        let pipe = pipe.map(|pipe| File::from(pipe.into()));
        if let Some(pipe) = &pipe {
            rustix::io::ioctl_fionbio(pipe, true)?;
        }
        Ok(Self { pipe, bytes: Vec::new() })
    }

    /// Takes what is there now.
    fn read(&mut self) -> io::Result<()> {
        let Some(pipe) = &self.pipe else { return Ok(()) };
        // No more than a pipe can hold, so that a program that never pauses still meets its deadline.
        match pipe.take(1 << 20).read_to_end(&mut self.bytes) {
            Ok(0) => self.pipe = None,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::identity;

    const SHORT: Patience = Patience { what: "it", limit: Duration::from_millis(50) };
    const LONG: Patience = Patience::seconds(60, "it");

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    fn end(pid: &[u8]) -> bool {
        let process = Process::open_if(String::from_utf8_lossy(pid).trim().parse().unwrap(), identity::is_live);
        process.inspect(|process| process.signal(Signal::SIGKILL)).is_some()
    }

    #[test]
    fn more_than_a_pipe_holds_is_collected_from_both_streams() {
        let output = LONG.output(&mut shell("head -c 3000000 /dev/zero >&2; echo said; exit 3")).unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..], output.stderr.len()),
            (Some(3), &b"said\n"[..], 3_000_000)
        );
    }

    #[test]
    fn a_daemon_that_keeps_the_pipe_is_not_waited_for() {
        assert!(end(&LONG.output(&mut shell("sleep 100 & echo $!")).unwrap().stdout));
    }

    #[test]
    fn a_late_program_is_killed_with_what_it_started() {
        let mut child = shell("sleep 100 & echo $!; wait").stdout(Stdio::piped()).spawn().unwrap();
        let mut pid = Vec::new();
        io::BufRead::read_until(&mut io::BufReader::new(child.stdout.take().unwrap()), b'\n', &mut pid).unwrap();
        let error = SHORT.wait(child).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert!(error.to_string().starts_with("it did not answer within"));
        assert!(!end(&pid));
    }

    #[tokio::test]
    async fn a_call_that_hangs_is_given_up() {
        let hang = || std::thread::sleep(LONG.limit);
        assert_eq!(SHORT.call(hang).unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(SHORT.blocking(hang).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!((LONG.call(|| 1).unwrap(), LONG.blocking(|| 2).await.unwrap()), (1, 2));
    }

    #[test]
    fn a_lock_is_waited_for_only_so_long() {
        let held = tempfile::NamedTempFile::new().unwrap();
        let other = held.reopen().unwrap();
        SHORT.lock(held.as_file()).unwrap();
        assert_eq!(SHORT.lock(&other).unwrap_err().kind(), io::ErrorKind::TimedOut);
        held.as_file().unlock().unwrap();
        LONG.lock(&other).unwrap();
    }

    #[test]
    fn only_work_that_stands_still_runs_out() {
        let mut progress = LONG.progress();
        progress.note(1).unwrap();
        progress.since -= 2 * LONG.limit;
        assert!(progress.note(1).is_err());
        assert!(progress.note(2).is_ok());
    }
}
