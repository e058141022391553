//! The system calls that no crate offers safely.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::ForkResult;
use procfs::process::{MMPermissions, MemoryMap};

use super::exec::{Exec, NoExec, Texts};
use crate::model::bar::{Shadow, is_locked_password};
use crate::model::environment::Environment;
use crate::model::job::Usage;

/// Proof that this process has one thread, so that a fork of it may do anything.
#[derive(Debug, Clone, Copy)]
pub struct SingleThreaded(());

impl SingleThreaded {
    /// The holder must start no thread while it keeps the proof.
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(())),
            threads => Err(io::Error::other(format!(
                "the process has {threads} threads; call headlet::init() before any thread or runtime is started"
            ))),
        }
    }

    /// Runs `child` in a new process, which exits with the code it returns.
    pub fn fork(self, child: impl FnOnce() -> i32) -> io::Result<i32> {
        // SAFETY: there is no other thread, so the child inherits no lock that is held.
        match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => Ok(child.as_raw()),
            // A panic must not unwind into the parent's frames, whose destructors are the parent's.
            ForkResult::Child => exit_now(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(101)),
        }
    }

    /// Runs `child` in a process that is outside this one's tree, group and session.
    pub fn fork_detached(self, child: impl FnOnce() -> i32) -> io::Result<()> {
        let go_between = self.fork(|| i32::from(nix::unistd::setsid().is_err() || self.fork(child).is_err()))?;
        match nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(go_between), None) {
            Ok(nix::sys::wait::WaitStatus::Exited(_, 0)) | Err(Errno::ECHILD) => Ok(()),
            _ => Err(io::Error::other("cannot fork: too many processes, or too little memory")),
        }
    }

    /// Closes every descriptor above 2 but `kept`. Only for a process that will never again use
    /// or drop the objects that own them: a fresh one, or a child inside [`Self::fork`].
    pub fn close_all_but(self, kept: Option<BorrowedFd<'_>>) {
        let kept = kept.map_or(2, |fd| fd.as_raw_fd().max(2));
        for (first, last) in [(3, kept - 1), (kept + 1, RawFd::MAX)].into_iter().filter(|(first, last)| first <= last) {
            // SAFETY: by this function's contract, nothing uses these descriptors again.
            if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
                for fd in open_descriptors().into_iter().filter(|fd| (first..=last).contains(fd)) {
                    // SAFETY: as above. Kernels before 5.9 lack `close_range`.
                    unsafe { libc::close(fd) };
                }
            }
        }
    }

    /// Gives every signal its default action, so that jobs inherit none that is ignored.
    pub fn reset_signals(self) {
        for signal in 1..=libc::SIGRTMAX() {
            // SAFETY: the default action runs no code of ours. KILL and STOP just refuse.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
    }
}

fn open_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Exits without running the exit handlers, which belong to the process that was forked.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Signals taken as data, so that one `poll` waits for them and for sockets.
pub struct Signals(SignalFd);

impl Signals {
    /// Takes these signals. PIPE and XFSZ are blocked too, so a closed socket or too large a file is only an error.
    pub fn take(signals: &[Signal]) -> io::Result<Self> {
        let taken: SigSet = signals.iter().copied().collect();
        (taken | Signal::SIGPIPE | Signal::SIGXFSZ).thread_set_mask()?;
        Ok(Self(SignalFd::with_flags(&taken, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// One signal that has arrived, if any has.
    pub fn next(&self) -> Option<Signal> {
        Signal::try_from(self.0.read_signal().ok()??.ssi_signo as c_int).ok()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.0)
    }
}

/// Waits until one of these can be read or has hung up, and says which.
pub fn readable<const N: usize>(fds: [Option<BorrowedFd<'_>>; N], timeout: Option<Duration>) -> [bool; N] {
    ready(fds.map(|fd| Some((fd?, PollFlags::POLLIN))), timeout)
}

/// As [`readable`], for any event.
pub fn ready<const N: usize>(fds: [Option<(BorrowedFd<'_>, PollFlags)>; N], timeout: Option<Duration>) -> [bool; N] {
    ready_or(fds, std::iter::empty(), timeout)
}

/// As [`ready`], but it also returns when one of `others` is readable.
pub fn ready_or<'a, const N: usize>(
    fds: [Option<(BorrowedFd<'a>, PollFlags)>; N],
    others: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> [bool; N] {
    let others = others.map(|fd| (fd, PollFlags::POLLIN));
    let mut ready = any_ready(fds.iter().flatten().copied().chain(others), timeout).into_iter();
    fds.map(|fd| fd.is_some() && ready.next() == Some(true))
}

/// As [`readable`], for a list.
pub fn any_readable<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, timeout: Option<Duration>) -> Vec<bool> {
    any_ready(fds.map(|fd| (fd, PollFlags::POLLIN)), timeout)
}

/// As [`ready`] with no timeout, for a process that has nothing to do meanwhile.
pub fn rest_until_ready<const N: usize>(fds: [Option<(BorrowedFd<'_>, PollFlags)>; N]) -> [bool; N] {
    let soon = ready(fds, Some(super::REST_AFTER));
    if soon.contains(&true) {
        return soon;
    }
    release_memory();
    ready(fds, None)
}

/// An interruption looks like a timeout; callers loop.
fn any_ready<'a>(fds: impl Iterator<Item = (BorrowedFd<'a>, PollFlags)>, timeout: Option<Duration>) -> Vec<bool> {
    let mut polled: Vec<PollFd> = fds.map(|(fd, events)| PollFd::new(fd, events)).collect();
    let polled_well = ppoll(&mut polled, timeout.map(Into::into), None).is_ok();
    polled.iter().map(|fd| polled_well && fd.any().unwrap_or(true)).collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Exited(i32),
    Signaled(i32),
}

#[derive(Debug, Clone, Copy)]
pub enum Reaped {
    Child {
        pid: i32,
        status: Status,
        usage: Usage,
    },
    /// Children remain, and none has ended.
    Running,
    /// `ECHILD`. In a subreaper it proves that no descendant is left.
    Empty,
}

/// Reaps one child, if one has ended. nix's `waitpid` would lose real-time signals and usage.
pub fn reap() -> Reaped {
    let mut status = 0;
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: both pointers are to live memory of the right type.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, usage.as_mut_ptr()) };
    if pid <= 0 {
        return if pid < 0 && Errno::last() == Errno::ECHILD { Reaped::Empty } else { Reaped::Running };
    }
    // SAFETY: all zeros is a valid `rusage`, and the kernel has filled it in.
    let usage = unsafe { usage.assume_init() };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let usage = Usage {
        cpu_time: time(usage.ru_utime) + time(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
        disk_bytes: 0,
    };
    let status = match libc::WIFSIGNALED(status) {
        true => Status::Signaled(libc::WTERMSIG(status)),
        false => Status::Exited(libc::WEXITSTATUS(status)),
    };
    Reaped::Child { pid, status, usage }
}

/// What a new process takes over from its parent.
#[derive(Clone, Copy)]
pub struct Handover<'a> {
    /// In place of `/dev/null`.
    pub input: Option<BorrowedFd<'a>>,
    pub output: Option<BorrowedFd<'a>>,
    /// The `cgroup.procs` of a group to join.
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// For the leader of a new session. A terminal becomes the session's own, which gives it job control.
pub fn take_as_stdin(input: BorrowedFd<'_>) {
    let _ = nix::unistd::dup2_stdin(input);
    let _ = rustix::process::ioctl_tiocsctty(input);
}

/// Returns only if it fails.
pub fn execve(program: &CStr, argv: &Texts, env: &Texts) -> rustix::io::Errno {
    // SAFETY: `Texts` are null-terminated arrays of NUL-terminated strings, and the kernel only reads them.
    unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    last_errno()
}

fn last_errno() -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(Errno::last_raw().max(1))
}

/// The child of [`spawn`] has this to itself until the kernel clears `is_in_use`, at its `execve` or its end.
struct ChildMemory {
    is_in_use: AtomicU32,
    /// Its input, output and cgroup.
    descriptors: [Option<RawFd>; 3],
    exec: UnsafeCell<Exec>,
    failure: UnsafeCell<Option<NoExec>>,
    /// Lazy symbol binding may save the whole register file on it.
    stack: Box<[MaybeUninit<u128>]>,
}

/// A process that may still be on the way to its program.
pub struct Spawned {
    pub pid: i32,
    memory: NonNull<ChildMemory>,
}

impl Spawned {
    fn is_in_use(&self) -> &AtomicU32 {
        // SAFETY: the memory is freed only when this is dropped.
        unsafe { &(*self.memory.as_ptr()).is_in_use }
    }

    /// Known once the process has ended.
    pub fn failure(&self) -> Option<NoExec> {
        // SAFETY: the child no longer runs in this memory.
        (self.is_in_use().load(Ordering::Acquire) == 0).then(|| unsafe { *self.memory.as_ref().failure.get() })?
    }
}

impl Drop for Spawned {
    /// The memory is leaked if the child still has it.
    fn drop(&mut self) {
        if self.is_in_use().load(Ordering::Acquire) == 0 {
            // SAFETY: it came from a box, and nothing else refers to it any more.
            drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
        }
    }
}

/// Starts a program in a session of its own, and waits at most `patience` for it to begin. This process stays as it is.
///
/// This is `vfork`, which copies nothing, without the wait that nothing can end. Signal handlers need no resetting,
/// since a worker has none: see [`SingleThreaded::reset_signals`].
pub fn spawn(_: SingleThreaded, exec: Exec, given: Handover<'_>, patience: Duration) -> io::Result<Spawned> {
    extern "C" fn start(memory: *mut libc::c_void) -> c_int {
        // SAFETY: `Spawned` keeps the memory, and stays out of its cells while `is_in_use`. The descriptors are this
        // process's own copies. Nothing here allocates or locks. All else that it shares is `errno`, which it sets only
        // if a call fails, and which its parent can be using only after giving up its wait.
        unsafe {
            let memory = &*memory.cast::<ChildMemory>();
            let [input, output, cgroup] = memory.descriptors;
            let redirected = output.is_none_or(|fd| libc::dup2(fd, 1) >= 0 && libc::dup2(fd, 2) >= 0);
            let joined = cgroup.is_none_or(|fd| libc::write(fd, c"0".as_ptr().cast(), 1) == 1);
            *memory.failure.get() = Some(if redirected && joined && libc::setsid() >= 0 {
                if let Some(input) = input {
                    take_as_stdin(BorrowedFd::borrow_raw(input));
                }
                (*memory.exec.get()).run()
            } else {
                NoExec::Program(last_errno())
            });
            libc::_exit(127)
        }
    }
    let mut memory = Box::new(ChildMemory {
        is_in_use: AtomicU32::new(1),
        descriptors: [given.input, given.output, given.cgroup].map(|fd| fd.map(|fd| fd.as_raw_fd())),
        exec: exec.into(),
        failure: None.into(),
        stack: Box::new_uninit_slice(3072),
    });
    let stack = memory.stack.as_mut_ptr_range().end;
    let mut child = Spawned { pid: 0, memory: Box::leak(memory).into() };
    let (flags, word) = (libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD, child.is_in_use().as_ptr());
    let unused = std::ptr::null_mut::<libc::c_void>();
    // SAFETY: the child gets the top of an aligned stack of its own. That and `word` last until the kernel clears `word`.
    child.pid = unsafe { libc::clone(start, stack.cast(), flags, child.memory.as_ptr().cast(), unused, unused, word) };
    if child.pid < 0 {
        child.is_in_use().store(0, Ordering::Release);
        return Err(io::Error::last_os_error());
    }
    let timeout = nix::sys::time::TimeSpec::from(patience);
    // SAFETY: both pointers are to live memory of the right type.
    unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAIT, 1, std::ptr::from_ref(timeout.as_ref())) };
    Ok(child)
}

/// Gives all threads one heap with no lists of small blocks. glibc grows a thread's own heap by a system call for each
/// page, and those lists make it slow to allocate and free many records.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both settings may change at any time.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MXFAST, 0);
    }
}

/// Where the program's code and constants are mapped, as they are in its file. Finding out takes half a millisecond,
/// so a process that forks many does it first.
pub static UNCHANGED_PAGES: LazyLock<Vec<(u64, u64)>> = LazyLock::new(|| {
    let maps = procfs::process::Process::myself().and_then(|me| me.smaps()).map(|maps| maps.0).unwrap_or_default();
    let here = release_memory as fn() as usize as u64;
    let program = maps.iter().find(|map| (map.address.0..map.address.1).contains(&here) && map.inode != 0);
    let is_as_in_the_file = |map: &&MemoryMap| {
        program.is_some_and(|program| (program.dev, program.inode) == (map.dev, map.inode))
            && !map.perms.contains(MMPermissions::WRITE)
            && map.extension.map.get("Anonymous") == Some(&0)
    };
    maps.iter().filter(is_as_in_the_file).map(|map| map.address).collect()
});

/// Returns the heap's free pages, and unmaps the program's code and constants. Those stay in the page cache for as
/// long as nothing else needs the room, and are mapped again when they are used.
pub fn release_memory() {
    let unchanged = &*UNCHANGED_PAGES;
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
    for &(start, end) in unchanged {
        // SAFETY: the program stays mapped, and these pages are its file's, from which they are read again.
        unsafe { libc::madvise(start as *mut libc::c_void, (end - start) as usize, libc::MADV_DONTNEED) };
    }
}

/// Undoes `chrt` and `ionice` for this thread, where it may.
pub fn reset_scheduling() {
    const IOPRIO_WHO_PROCESS: c_int = 1;
    // SAFETY: all zeros is a valid `sched_param`, which outlives the call. The other arguments are plain numbers.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_OTHER, MaybeUninit::zeroed().as_ptr());
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
    }
}

/// Points stdin, stdout and stderr at `/dev/null`, so that no caller waits on this process's pipes.
pub fn drop_stdio() -> io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    nix::unistd::dup2_stdin(&null)?;
    nix::unistd::dup2_stdout(&null)?;
    Ok(nix::unistd::dup2_stderr(&null)?)
}

pub fn unblock_signals() -> io::Result<()> {
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Makes a closed pipe an error and not a death, as in any Rust program. `Command` undoes this in
/// its children, whereas it would pass on a blocked SIGPIPE.
pub fn ignore_closed_pipes() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Undoes an ignored SIGCHLD, under which the kernel reaps children before they can be waited for.
pub fn keep_ended_children() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Another process's hard limit, if it is this user's.
pub fn hard_limit_of(pid: i32, resource: nix::sys::resource::Resource) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: no new limit is given, and the old one is written to live memory of the right type.
    (unsafe { libc::prlimit(pid, resource as _, std::ptr::null(), &mut limit) } == 0).then_some(limit.rlim_max)
}

/// Zeroes the end of each of this process's arguments, where `ps` reads them, so that it is as long as its match in `cut`.
pub fn shorten_arguments(_: SingleThreaded, cut: &[OsString]) {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    // SAFETY: the C library points it at the first argument before `main`.
    let mut next = unsafe { program_invocation_name };
    for (word, cut) in std::env::args_os().zip(cut) {
        // SAFETY: the kernel puts the arguments one after the other in writable memory, each with its NUL. Only bytes
        // that were just found to be this argument are written, and there is no other thread to read them meanwhile.
        unsafe {
            if CStr::from_ptr(next).to_bytes() != word.as_encoded_bytes() {
                return;
            }
            let kept = cut.len().min(word.len());
            next.add(kept).write_bytes(0, word.len() - kept);
            next = next.add(word.len() + 1);
        }
    }
}

/// Takes an empty session keyring, since whoever holds root's can read its keys. A sandbox may have no keyrings.
pub fn leave_keyring() {
    // SAFETY: a null name asks for a keyring that has none.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<c_char>()) };
}

/// Replaces this process's whole environment.
pub fn set_environment(_: SingleThreaded, variables: &Environment) {
    // SAFETY: there is no other thread to read the environment meanwhile.
    unsafe { libc::clearenv() };
    for (name, value) in variables.iter() {
        // SAFETY: as above.
        unsafe { std::env::set_var(name, value) };
    }
}

/// What `getent shadow` has for this name.
pub fn shadow_entry(name: &CStr) -> io::Result<Option<Shadow>> {
    let mut entry = MaybeUninit::<libc::spwd>::uninit();
    let mut texts = [0 as c_char; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: each pointer is to memory that outlives the call, and the buffer has the length that is given.
    let code =
        unsafe { libc::getspnam_r(name.as_ptr(), entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found) };
    if code != 0 {
        return Err(io::Error::from_raw_os_error(code));
    }
    // SAFETY: it is null, or points to `entry`, which has then been filled in.
    let Some(entry) = (unsafe { found.as_ref() }) else { return Ok(None) };
    // SAFETY: unless it is null, it points to a C string in `texts`.
    let password = (!entry.sp_pwdp.is_null()).then(|| unsafe { CStr::from_ptr(entry.sp_pwdp) });
    let days = |field: libc::c_long| u32::try_from(field).ok().map(i64::from);
    Ok(Some(Shadow {
        is_locked: password.is_some_and(|password| is_locked_password(password.to_bytes())),
        expires_on: days(entry.sp_expire),
        password_changed_on: days(entry.sp_lstchg),
        password_lasts: days(entry.sp_max),
        password_grace: days(entry.sp_inact),
    }))
}

/// The further groups that the process at the other end had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes to the buffer, which has that many.
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut bytes,
            )
        };
        let result = Errno::result(result);
        // Either way, it has said how many there are.
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        if result != Err(Errno::ERANGE) {
            return Ok(result.map(|_| groups)?);
        }
    }
}
