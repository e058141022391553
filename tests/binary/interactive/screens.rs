//! What an attach shows, and how it leaves the user's terminal.

use avt::ScreenKind;

use super::{SHELL, Terminal};
use crate::harness::*;

const TAKE_OVER: &str = r"printf '\033[?1049h\033[?25l\033[?1002;1006;2004h\033=\033[2;9r\033[41m'";
const GIVEN_BACK: [&str; 8] = ["[?1049l", "[?25h", "[?1002l", "[?1006l", "[?2004l", ">", "[r", "[m"];

#[track_caller]
fn assert_given_back(terminal: &mut Terminal) {
    terminal.finish();
    for undo in GIVEN_BACK {
        assert_contains(&terminal.unread, &format!("\x1b{undo}"));
    }
    assert_eq!(terminal.screen().active_screen_kind(), ScreenKind::Primary);
}

#[test]
fn old_questions_reach_no_terminal_and_new_ones_reach_an_attached_one() {
    let sandbox = Sandbox::new();
    let asks = r"printf 'a\033[6n\033[c\033]11;?\007\033P$qm\033\\\005\033[?1004hb\n'";
    let id = sandbox.submit(&["--tty", "-c", &format!(r"{asks}; read; printf '\033[5n'")]);
    eventually("the questions", || sandbox.log(&id).contains('b'));
    let commands = ["logs 1", "logs 1 --tail 1", "logs 1 --last-line", "attach 1", "attach 1 > >(cat)"];
    let mut terminals = commands.map(|command| Terminal::running(&sandbox, &format!("headlet {command}")));
    for terminal in &mut terminals {
        terminal.expect("ab");
        let shown = String::from_utf8_lossy(&terminal.shown);
        assert!(!["[6n", "[c", "]11", "$q", "\x05", "1004"].iter().any(|asked| shown.contains(asked)), "{shown:?}");
    }
    let attached = &mut terminals[3];
    attached.await_raw_mode();
    attached.press("\r");
    attached.expect("\x1b[5n");
    assert_contains(&sandbox.log(&id), "a\x1b[6n");
}

#[test]
fn a_question_gets_one_answer_from_two_terminals() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--tty", "-c", r"echo begun; read; printf '\033[6n'; head -n 2 >typed"]);
    let mut terminals = [(); 2].map(|()| Terminal::running(&sandbox, "headlet attach 1"));
    for terminal in &mut terminals {
        terminal.expect("begun");
        terminal.await_raw_mode();
    }
    terminals[0].press("\r");
    for terminal in &mut terminals {
        terminal.expect("\x1b[6n");
    }
    for terminal in &mut terminals {
        terminal.press("\x1b[3;1Rkey\r");
    }
    sandbox.wait("1");
    assert_eq!(sandbox.read("typed"), "\x1b[3;1Rkey\nkey\n");
}

#[test]
fn a_screen_that_was_drawn_long_ago_is_shown_whole_though_its_log_was_dropped() {
    let sandbox = Sandbox::new();
    let ticks = r"seq 20000 | sed 's/.*/\x1b[5;1Htick &\r/'";
    let job = format!(
        r"stty rows 30 cols 100; {TAKE_OVER}; printf '\033[1;3HTitle\033[20;1H\033(0lqk\033(B'; {ticks}; touch drawn; read"
    );
    let id = sandbox.submit(&["--tty", "--log-limit", "64KB", "-c", &job]);
    sandbox.await_file("drawn");
    sandbox.kill_agent();
    let mut terminal = Terminal::running(&sandbox, &format!("headlet attach {id}"));
    terminal.expect("20000");
    terminal.await_raw_mode();
    eventually("the cursor to be hidden", || !terminal.screen().cursor().visible);
    let screen = terminal.screen();
    let rows = [0, 4, 19].map(|row| screen.screen().row(row).unwrap().text().trim_end().to_owned());
    assert_eq!(rows, ["  Title", "tick 20000", "┌─┐"]);
    assert_eq!(screen.screen().row(0).unwrap().cells()[2].pen().background(), Some(avt::Color::Indexed(1)));
    terminal.press("\r");
    assert_given_back(&mut terminal);
}

#[test]
fn a_shell_is_shown_with_the_lines_that_scrolled_away() {
    let sandbox = Sandbox::new();
    let mut first = Terminal::running(&sandbox, &format!("headlet run --tty {SHELL}"));
    first.expect("ready> ");
    first.press("seq -f line%g 500\r");
    first.expect("line500");
    let mut second = Terminal::running(&sandbox, "headlet attach 1");
    for text in ["line401\r", "line500\r", "ready>"] {
        second.expect(text);
    }
    second.press("exit 4\r");
    assert_eq!((first.finish(), second.finish()), (4, 4));
}

#[test]
fn however_it_ends_the_terminal_is_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.write("job", format!("{TAKE_OVER}; echo drawn; read"));
    let start = |command: &str| {
        let mut terminal = Terminal::running(&sandbox, &format!("headlet {command}"));
        terminal.expect("drawn");
        terminal
    };
    let signal = |terminal: &Terminal, signal| Process::find(terminal.child.id() as i32).unwrap().signal(signal);
    let mut left = start("run --tty -- bash job");
    left.await_raw_mode();
    left.press("\x1dd");
    assert_given_back(&mut left);
    for sent in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
        let mut signalled = start("attach 1");
        signal(&signalled, sent);
        assert_given_back(&mut signalled);
        assert_eq!(signalled.finish(), 128 + sent as i32);
    }

    let mut following = start("logs --follow 1");
    following.press("\x03");
    assert_eq!(following.finish(), 130);
    assert!(following.screen().cursor().visible && following.screen().active_screen_kind() == ScreenKind::Primary);

    let mut without_agent = start("attach 1");
    without_agent.await_raw_mode();
    sandbox.shut_down();
    without_agent.expect("waiting for the next agent\r\n");
    without_agent.press("\x1dd");
    assert_given_back(&mut without_agent);

    let mut killed = start("attach 1");
    sandbox.headlet(&["cancel", "--grace", "0", "1"]).ok();
    assert_given_back(&mut killed);
}

#[test]
fn a_string_that_a_job_never_ended_is_ended() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::running(&sandbox, r"headlet run --tty -- printf '\033Pqstray\n'");
    terminal.expect("stray\r");
    terminal.finish();
    assert!(terminal.unread.ends_with("\n\x1b\\"), "{:?}", terminal.unread);
}

#[test]
fn an_attach_that_waited_shows_a_job_that_ends_at_once() {
    let sandbox = Sandbox::new();
    for _ in 0..3 {
        sandbox.headlet(&["pause"]).ok();
        let id = sandbox.submit(&["--tty", "--", "sh", "-c", "echo no data; exit 3"]);
        let mut terminal = Terminal::running(&sandbox, &format!("headlet attach {id}"));
        terminal.expect("is pending");
        sandbox.headlet(&["resume"]).ok();
        terminal.expect("no data");
        assert_eq!(terminal.finish(), 3);
    }
}
