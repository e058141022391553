//! Jobs with a terminal or a pipe, and jobs that end with their caller.

mod keys;
mod screens;

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::harness::*;

/// A real terminal, with a command as the leader of its session.
pub struct Terminal {
    ours: File,
    theirs: File,
    child: Child,
    unread: String,
    /// All that has been read.
    shown: Vec<u8>,
}

impl Terminal {
    pub fn running(sandbox: &Sandbox, script: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags).unwrap();
        pty::unlockpt(&ours).unwrap();
        rustix::io::ioctl_fionbio(&ours, true).unwrap();
        let theirs = File::from(pty::ioctl_tiocgptpeer(&ours, flags).unwrap());
        termios::tcsetwinsize(&ours, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let end = || theirs.try_clone().unwrap();
        let mut command = sandbox.command("setsid");
        command.args(["--ctty", "bash", "-c", &format!("exec {script}")]).env("TERM", "dumb");
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        Self { ours: ours.into(), theirs, child, unread: String::new(), shown: Vec::new() }
    }

    pub fn press(&mut self, keys: &str) {
        let mut rest = keys.as_bytes();
        eventually("the keys to be taken", || {
            self.read();
            while let Ok(count @ 1..) = self.ours.write(rest) {
                rest = &rest[count..];
            }
            rest.is_empty()
        });
    }

    fn read(&mut self) {
        let mut bytes = Vec::new();
        let _ = self.ours.read_to_end(&mut bytes);
        self.unread += &String::from_utf8_lossy(&bytes);
        self.shown.extend(bytes);
    }

    /// Until then, keys are not the job's.
    fn await_raw_mode(&self) {
        eventually("raw mode", || !termios::tcgetattr(&self.theirs).unwrap().local_modes.contains(LocalModes::ICANON));
    }

    /// What a person would see by now.
    fn screen(&mut self) -> avt::Terminal {
        self.read();
        let mut screen = avt::Terminal::with_scrollback(100, 30, None).unwrap();
        screen.feed(&*String::from_utf8_lossy(&self.shown));
        screen
    }

    /// Reads up to the end of this text.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let began = std::time::Instant::now();
        let end = awaited(text, || {
            self.read();
            assert!(began.elapsed() < PATIENCE * 9 / 10, "{text:?} is not in {:?}", self.unread);
            self.unread.find(text)
        });
        self.unread.drain(..end + text.len());
    }

    /// Returns the exit code, once it is known that the terminal is as it was.
    pub fn finish(&mut self) -> i32 {
        let status = awaited("its end", || {
            self.read();
            self.child.try_wait().unwrap()
        });
        self.read();
        assert!(termios::tcgetattr(&self.theirs).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO));
        status.code().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub const SHELL: &str = "--env 'PS1=ready> ' -- bash --norc";

#[test]
fn a_shell_has_its_gpu_job_control_and_the_windows_size() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "5").unprivileged();
    let mut terminal = Terminal::running(&sandbox, &format!("headlet run --tty --gpus 1 {SHELL}"));
    terminal.expect("ready> ");
    terminal.press("echo gpu$CUDA_VISIBLE_DEVICES $(stty size); fixture linger inner\r");
    terminal.expect("gpu5 30 100");
    let inner = sandbox.process("inner");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.press("fg\r");
    eventually("it to go on", || !inner.is_stopped());
    terminal.press("\x03");
    inner.await_end();

    termios::tcsetwinsize(&terminal.ours, Winsize { ws_row: 11, ws_col: 77, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    terminal.press("until [ \"$(stty size)\" = '11 77' ]; do :; done; exit 3\r");
    assert_eq!(terminal.finish(), 3);
}

#[test]
fn a_shell_outlives_its_connection_and_the_agent_and_a_cancel_needs_no_kill() {
    let sandbox = Sandbox::new();
    let mut first = Terminal::running(&sandbox, &format!("headlet run --tty --grace 10m {SHELL}"));
    first.expect("ready> ");
    first.press("kept=41; echo set$kept\r");
    first.expect("set41");
    drop(first);

    let mut second = Terminal::running(&sandbox, "headlet attach 1");
    second.expect("set41");
    sandbox.kill_agent();
    second.press("echo $((kept + 1))\r");
    sandbox.ensure_agent();
    second.expect("42");
    sandbox.shut_down();
    second.press("unsent\x1dd");
    second.expect("headlet attach 1");
    assert_eq!((second.finish(), sandbox.state_of("1")), (0, "running".into()));

    sandbox.headlet(&["cancel", "1"]).ok();
}

#[test]
fn ctrl_c_during_the_setup_cancels() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::running(&sandbox, "headlet run --tty --setup 'echo busy; sleep 100' -- bash");
    terminal.expect("busy");
    terminal.press("\x03");
    terminal.expect("cancelled");
}

#[test]
fn python_can_stop_at_a_breakpoint_until_someone_attaches() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v python3").status.success().then_some(()).ok_or("python3"));
    let id = sandbox.submit(&["--tty", "--", "python3", "-c", "loss = 6 * 7\nbreakpoint()\nexit(5)"]);
    let mut terminal = Terminal::running(&sandbox, &format!("headlet attach {id}"));
    terminal.expect("(Pdb)");
    terminal.press("p loss\r");
    terminal.expect("42");
    terminal.press("c\r");
    assert_eq!(terminal.finish(), 5);
}

#[test]
fn a_pipe_passes_every_byte_once_though_the_agent_is_killed() {
    let sandbox = Sandbox::new();
    let job = "head -c 1000000 >copy; touch half; fixture await go; cat >>copy";
    let script = format!("head -c 8000000 /dev/urandom >data; cat data | headlet run --stdin --setup cat -c '{job}'");
    let run = sandbox.start_shell(&script);
    sandbox.await_file("half");
    sandbox.kill_agent();
    sandbox.release("go");
    sandbox.ensure_agent();
    run.finish().ok();
    sandbox.shell("cmp data copy").ok();
    assert_eq!(sandbox.shell("yes | headlet run --stdin -- head -n 2").ok(), "y\ny\n");
}

#[test]
fn what_cannot_work_says_so() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.headlet(&["run", "--", "bash"]).exits(0).stderr, "--tty");
    sandbox.headlet(&["attach", "1"]).refused(&["has no terminal"]);
    sandbox.headlet(&["run", "--stdin", "--retries", "1", "--", "cat"]).refused(&["only once"]);
}

#[test]
fn a_script_gets_no_hint_about_a_terminal() {
    let run = Sandbox::new().shell("echo 'run: sh' > task.yaml && headlet run task.yaml && headlet run -c sh").exits(0);
    assert_eq!(run.stderr, "");
}

#[test]
fn a_tied_job_outlives_the_agent_and_not_its_caller() {
    let sandbox = Sandbox::new();
    let start = |name| (sandbox.start(&["run", "--tied", "--", "fixture", "linger", name]), sandbox.process(name));
    let [(kept, kept_job), (early, early_job)] = ["kept", "early"].map(start);
    sandbox.shut_down();
    early.signal(Signal::SIGKILL);
    early_job.await_end();

    assert_eq!(sandbox.wait("2")["state"], "cancelled");
    assert_eq!(sandbox.state_of("1"), "running");
    kept.signal(Signal::SIGKILL);
    kept_job.await_end();
    assert_eq!(sandbox.wait("1")["state"], "cancelled");
}

#[test]
fn a_job_is_tied_before_its_caller_has_heard_of_it() {
    let mut sandbox = Sandbox::new();
    let (asked, go) = (sandbox.quoted("asked"), sandbox.quoted("go"));
    let policy = format!("if grep -q jobs.launch; then touch {asked}; fixture await {go}; fi");
    sandbox.set("HEADLET_POLICY", sandbox.write_program("policy", &policy));
    let caller = sandbox.start(&["run", "--tied", "--", "fixture", "linger", "job"]);
    sandbox.await_file("asked");
    caller.signal(Signal::SIGSTOP);
    sandbox.release("go");
    let job = sandbox.process("job");

    // Neither caller can tell the next agent of itself.
    let other = sandbox.start(&["run", "--tied", "--", "fixture", "linger", "other"]);
    let others_job = sandbox.process("other");
    other.signal(Signal::SIGSTOP);
    sandbox.kill_agent();
    sandbox.ensure_agent();
    other.signal(Signal::SIGKILL);
    others_job.await_end();
    assert!(job.is_alive());
    caller.signal(Signal::SIGKILL);
    job.await_end();
    assert_eq!(sandbox.wait("1")["state"], "cancelled");
    // The rerun is no one's.
    sandbox.headlet(&["rerun", "1"]).ok();
    assert_ne!(sandbox.await_state("3", "running")["tied"], true);
}

#[test]
fn a_run_waits_for_room_once_it_has_a_job() {
    let sandbox = Sandbox::new().with("HEADLET_MAX_CONNECTIONS", "1");
    // Its second connection, which holds the tie, is one too many.
    let script = "until headlet run --tied -c 'fixture await go; echo shown' || test -e go; do :; done";
    let run = sandbox.start_shell(script);
    eventually("the refusal", || run.stderr().contains("waiting for room"));
    sandbox.release("go");
    assert_eq!(run.finish().ok(), "shown\n");
}

#[test]
fn a_cancelled_driver_leaves_no_trial() {
    let sandbox = Sandbox::new();
    let driver = sandbox.submit(&["-c", "headlet run --tied -- fixture linger trial; true"]);
    let trial = sandbox.process("trial");
    sandbox.headlet(&["cancel", &driver]).ok();
    trial.await_end();
}
