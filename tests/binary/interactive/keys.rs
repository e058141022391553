//! What is typed, pasted or piped into a job's terminal.

use super::{SHELL, Terminal};
use crate::harness::*;

/// It prints before it saves, and never reads.
const SAVER: &str = "trap 'echo saving; touch saved; exit' TERM USR1; echo begun; while :; do sleep 0.05; done";

#[test]
fn piped_input_ends_for_every_reader() {
    let sandbox = Sandbox::new();
    for input in ["", "x", r"x\n", r"x\ny"] {
        sandbox.shell(&format!("printf '{input}' | headlet run --tty -c 'cat >got; cat; cat'")).ok();
        assert_eq!(sandbox.read("got"), input.replace(r"\n", "\n"));
    }
    for end in ["", r"\n"] {
        let shown = sandbox.shell(&format!("printf 'echo $((6 * 7)){end}' | headlet run --tty {SHELL}")).ok();
        assert_contains(&shown, "42");
    }
    sandbox.shell(&format!(r"printf 'sleep 0.2\ncat\n' | headlet run --tty {SHELL}")).ok();
}

#[test]
fn piped_input_ends_at_pythons_prompt() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v python3").status.success().then_some(()).ok_or("python3"));
    let polls = r#"-c 'import select, sys; select.select([0], [], []); print(len(sys.stdin.read()) + 42)'"#;
    for (input, flags) in [("print(6 * 7)", ""), (r"print(6 * 7)\n", ""), (r"if 1:\n  print(6 * 7)\n", ""), ("", polls)]
    {
        let shown = sandbox.shell(&format!("printf '{input}' | headlet run --tty -- python3 {flags}")).ok();
        assert_contains(&shown, "42\r");
    }
}

#[test]
fn a_long_line_arrives_whole() {
    let sandbox = Sandbox::new();
    sandbox.write("sent", format!("{}\n{}\n{}", "a".repeat(4000), "b".repeat(50_000), "c".repeat(8000)));
    sandbox.shell("headlet run --tty -c 'cat >got' <sent && cmp sent got").ok();
}

#[test]
fn ctrl_s_stops_no_job_and_reaches_a_program_that_asks_for_it() {
    let sandbox = Sandbox::new();
    let job = "read line; echo got $line; stty raw; echo raw; head -c 1 | od -An -to1";
    let mut terminal = Terminal::running(&sandbox, &format!("headlet run --tty -c '{job}'"));
    terminal.await_raw_mode();
    terminal.press("a\x13b\r");
    terminal.expect("got ab");
    terminal.expect("raw");
    terminal.press("\x13");
    terminal.expect("023");
}

#[test]
fn a_job_whose_output_is_stopped_saves() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--tty", "--grace", "10m", "-c", SAVER]);
    eventually("its start", || sandbox.log("1").contains("begun"));
    let pid = sandbox.worker_of("1").children()[0].pid;
    let flags = rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY;
    let theirs = rustix::fs::open(format!("/proc/{pid}/fd/0"), flags, rustix::fs::Mode::empty()).unwrap();
    rustix::termios::tcflow(theirs, rustix::termios::Action::OOff).unwrap();
    sandbox.headlet(&["cancel", "1"]).ok();
    assert!(sandbox.exists("saved"));
}

#[test]
fn a_paste_that_is_never_read_holds_up_neither_ctrl_c_nor_an_attach_nor_a_cancel() {
    let sandbox = Sandbox::new();
    sandbox.write("job", format!("stty -echo; trap 'echo interrupted' INT; {SAVER}"));
    let paste = "a line that nobody reads\r".repeat(20_000);
    let mut first = Terminal::running(&sandbox, "headlet run --tty --grace 10m -- bash job");
    first.expect("begun");
    first.await_raw_mode();
    first.press(&paste);
    // One that is read together with the paste's end counts as part of it.
    eventually("the interrupt", || {
        first.press("\x03");
        first.unread.contains("interrupted")
    });
    first.press(&format!("{paste}\x1dd"));
    assert_eq!(first.finish(), 0);

    let mut second = Terminal::running(&sandbox, "headlet attach 1");
    second.expect("begun");
    second.await_raw_mode();
    let interrupts = || sandbox.log("1").matches("interrupted").count();
    let before = interrupts();
    second.press("\x03");
    eventually("another interrupt", || interrupts() > before);
    second.press(&paste);
    sandbox.headlet(&["cancel", "1"]).ok();
    assert!(sandbox.exists("saved"));
}

#[test]
fn a_suspended_program_and_its_helper_wake_to_save() {
    for stop in ["cancel 1", "edit 1 --timeout 3601s"] {
        let sandbox = Sandbox::new();
        // It can save only once its helper has answered.
        let helper = "(trap '' TERM USR1; until [ -e asked ]; do sleep 0.05; done) &";
        sandbox.write("train", format!("{helper}\n{}", SAVER.replace("echo saving", "touch asked; wait")));
        let flags = "--grace 10m --timeout 9h --warn USR1@1h";
        let mut terminal = Terminal::running(&sandbox, &format!("headlet run --tty {flags} {SHELL}"));
        terminal.expect("ready> ");
        terminal.await_raw_mode();
        terminal.press("bash train\r");
        terminal.expect("begun");
        terminal.press("\x1a");
        terminal.expect("Stopped");
        sandbox.shell(&format!("headlet {stop}")).ok();
        sandbox.await_file("saved");
    }
}
