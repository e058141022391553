//! A job's bytes come back unchanged, and as soon as they are written.

use crate::harness::*;

#[test]
fn invalid_and_half_written_utf8_comes_back_unchanged() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "-c", r"printf 'a\377\0b\342\202'; fixture await go; printf '\254\n'"]);
    run.await_output(b"a\xff\0b\xe2\x82");
    sandbox.release("go");
    assert_eq!(run.finish().exits(0).stdout, b"a\xff\0b\xe2\x82\xac\n");
    assert_eq!(sandbox.headlet(&["logs", "1"]).stdout, b"a\xff\0b\xe2\x82\xac\n");
}

#[test]
fn each_frame_of_a_progress_bar_reaches_the_follower() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", r"for i in 1 2 3; do printf '\r%s/3' $i; fixture await seen$i; done"]);
    let follower = sandbox.start(&["logs", &id, "--follow"]);
    let mut shown = String::new();
    for frame in 1..=3 {
        shown += &format!("\r{frame}/3");
        follower.await_output(&shown);
        sandbox.release(&format!("seen{frame}"));
    }
    assert_eq!(follower.finish().ok(), shown);
}

#[test]
fn a_follower_misses_nothing_of_a_log_that_was_truncated_and_has_grown_again() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&[
        "run",
        "-c",
        "echo short; fixture await go; echo a longer message >$HEADLET_HOME/logs/0/1.log",
    ]);
    run.await_output("short\n");
    sandbox.release("go");
    assert_eq!(run.finish().ok(), "short\na longer message\n");
}

#[test]
fn a_huge_line_passes_whole_in_bounded_memory() {
    const SIZE: u64 = 200 << 20;
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", &format!("head -c {SIZE} /dev/zero")]);
    for option in ["--follow", "--tail 1"] {
        // The data limit holds the client to well under the size of the line.
        let count =
            sandbox.shell(&format!("set -o pipefail; ulimit -d 100000; headlet logs {id} {option} | wc -c")).ok();
        assert_eq!(count.trim(), SIZE.to_string());
    }
    assert!(sandbox.agent().peak_memory() < SIZE / 2);
}

#[test]
fn a_closed_pipe_ends_the_reader_quietly() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "seq 300000; fixture linger main"]);
    sandbox.process("main");
    for option in ["", "--follow"] {
        let reader = sandbox.shell(&format!("headlet logs {id} {option} | head -n 1")).exits(0);
        assert_eq!([reader.text(), reader.stderr], ["1\n", ""]);
    }
}

#[test]
fn tail_counts_lines_from_the_end() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "-c", "seq 3"]).ok();
    sandbox.headlet(&["run", "--", "printf", r"1\n2\n3"]).ok();
    for (id, lines, expected) in [("1", "2", "2\n3\n"), ("1", "9", "1\n2\n3\n"), ("1", "0", ""), ("2", "2", "2\n3")] {
        assert_eq!(sandbox.headlet(&["logs", id, "--tail", lines]).ok(), expected);
    }
}

#[test]
fn following_can_start_from_the_tail() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "seq 3; fixture await go; echo 4"]);
    sandbox.await_log(&id, "1\n2\n3\n");
    let follower = sandbox.start(&["logs", &id, "--follow", "--tail", "1"]);
    follower.await_output("3\n");
    sandbox.release("go");
    assert_eq!(follower.finish().ok(), "3\n4\n");
}

#[test]
fn following_a_queued_job_waits_for_it_to_run_or_be_cancelled() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    let ids = [(); 2].map(|()| sandbox.submit(&["--", "echo", "ran"]));
    assert_eq!(sandbox.log(&ids[0]), "");
    let followers = ids.each_ref().map(|id| sandbox.start(&["logs", id, "--follow"]));
    sandbox.headlet(&["cancel", &ids[1]]).ok();
    sandbox.headlet(&["resume"]).ok();
    assert_eq!(followers.map(|follower| follower.finish().ok()), ["ran\n", ""]);
}

#[test]
fn a_stalled_follower_holds_up_neither_the_job_nor_the_agent() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "echo up; fixture await go; head -c 20M /dev/zero"]);
    let stalled = sandbox.start(&["logs", &id, "--follow"]);
    stalled.await_output("up\n");
    stalled.signal(Signal::SIGSTOP);
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    sandbox.shut_down();
}
