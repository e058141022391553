//! Output passes through the worker: nothing truncates it, and it keeps to its limit and to the disk.

use std::os::unix::fs::MetadataExt;

use crate::harness::*;

fn nothing_that_a_job_opens_truncates_its_log(sandbox: &Sandbox) {
    let script = "echo 2; echo 3 >/dev/stderr; echo 4 | tee /dev/stderr >/dev/null; echo 5 >/proc/self/fd/1";
    let job = ["run", "--setup", "echo 1 >/dev/stdout", "--cleanup", "echo 6 >/dev/stderr", "-c", script];
    assert_eq!(sandbox.headlet(&job).ok(), "1\n2\n3\n4\n5\n6\n");
    assert_eq!(sandbox.log("1"), "1\n2\n3\n4\n5\n6\n");
}

in_every_setting!(nothing_that_a_job_opens_truncates_its_log);

#[test]
fn more_than_a_pipe_holds_is_logged_while_there_is_no_agent() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "touch up; fixture await go; head -c 5M /dev/zero; touch wrote"]);
    sandbox.await_file("up");
    sandbox.kill_agent();
    sandbox.release("go");
    sandbox.await_file("wrote");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    assert!(sandbox.headlet(&["logs", &id]).stdout == vec![0; 5 << 20]);
}

#[test]
fn a_job_that_floods_its_log_is_still_cancelled_and_timed_out() {
    let sandbox = Sandbox::new();
    let flood = ["--log-limit", "1MB", "-c", "yes | head -c 20G"];
    let cancelled = sandbox.submit(&flood);
    assert_eq!(sandbox.wait(&sandbox.submit(&[&["--timeout", "200ms"], &flood[..]].concat()))["state"], "timed_out");
    sandbox.headlet(&["cancel", &cancelled]).ok();
    assert_eq!(sandbox.state_of(&cancelled), "cancelled");
}

#[test]
fn python_is_unbuffered_unless_the_user_says_otherwise() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "run: echo \"[$PYTHONUNBUFFERED]\"");
    sandbox.write("buffered.yaml", "envs: {PYTHONUNBUFFERED: ''}\nrun: echo \"[$PYTHONUNBUFFERED]\"");
    let seen = sandbox.shell(
        "headlet run -- printenv PYTHONUNBUFFERED; headlet run task.yaml; headlet run buffered.yaml
         headlet run --env PYTHONUNBUFFERED=0 task.yaml; PYTHONUNBUFFERED= headlet run task.yaml",
    );
    assert_eq!(seen.ok(), "1\n[1]\n[]\n[0]\n[]\n");
}

/// The lines are numbers in order, up to `last`, and fill most of 64 KiB.
#[track_caller]
fn assert_newest_part(log: &str, last: u64) {
    assert!((48 << 10..=64 << 10).contains(&log.len()), "{} bytes", log.len());
    assert!(
        log.lines()
            .rev()
            .map(|line| line.parse::<u64>().unwrap())
            .eq((last + 1 - log.lines().count() as u64..=last).rev())
    );
}

#[test]
fn a_log_limit_keeps_the_newest_whole_lines_and_frees_the_rest() {
    let sandbox = Sandbox::new();
    let script = "seq $((HEADLET_ATTEMPT * 1000000)); [ $HEADLET_ATTEMPT = 2 ]";
    let run = sandbox.headlet(&["run", "--log-limit", "64KB", "--retries", "1", "--retry-delay", "0", "-c", script]);
    assert!(run.stdout.ends_with(b"\n2000000\n") && !run.stdout.contains(&0), "{run}");

    let logs = sandbox.headlet(&["logs", "1"]).exits(0);
    assert_newest_part(&logs.text(), 2_000_000);
    assert_contains(&logs.stderr, "log limit");
    for option in [["--tail", "999999"], ["--attempt", "2"]] {
        assert_eq!(sandbox.headlet(&[&["logs", "1"], &option[..]].concat()).ok(), logs.text());
    }
    sandbox.headlet(&["logs", "1", "--attempt", "1"]).refused(&["log limit"]);
    assert!(sandbox.state().join("logs/0/1.log").metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn each_element_has_a_log_limit_of_its_own() {
    let sandbox = Sandbox::new();
    sandbox.wait(&sandbox.submit(&["--log-limit", "64KB", "--array", "1-2", "-c", "seq ${HEADLET_ARRAY_INDEX}00000"]));
    let (first, second) = (sandbox.log("1.1"), sandbox.log("1.2"));
    assert_newest_part(&first, 100_000);
    assert_newest_part(&second, 200_000);
    assert!(sandbox.log("1") == first + &second);
}

#[test]
fn a_log_limit_needs_a_unit_and_some_room() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.headlet(&["run", "--log-limit", "1000", "--", "true"]).exits(2).stderr, "unit");
    sandbox.headlet(&["run", "--log-limit", "0B", "--", "true"]).refused(&["at least 1 KiB"]);
}

#[test]
fn near_a_full_disk_output_is_dropped_and_marked_while_everything_goes_on() {
    let sandbox = require!(Sandbox::new().with_small_disk("16m"));
    sandbox.shell("head -c 6M /dev/zero >$HEADLET_HOME/filler").ok();
    let id = sandbox.submit(&["-c", "set -e; head -c 64M /dev/zero; touch wrote; fixture await go; echo last words"]);
    sandbox.await_file("wrote");

    assert_eq!(sandbox.headlet(&["run", "--array", "1-3", "--", "echo", "fine"]).ok(), "fine\n".repeat(3));
    sandbox.shell("rm $HEADLET_HOME/filler").ok();
    sandbox.release("go");

    let job = sandbox.wait(&id);
    assert_ended(&job, "succeeded", 0);
    assert_reason(&job, "of its output was dropped");
    let logs = sandbox.headlet(&["logs", &id]).exits(1);
    assert_contains(&logs.stderr, "was full");
    let log = logs.text().replace('\0', "");
    assert!(
        log.starts_with("\nheadlet: the disk is nearly full") && log.ends_with("dropped here\nlast words\n"),
        "{log}"
    );
}

#[test]
fn run_fails_if_a_full_disk_has_dropped_output() {
    let sandbox = require!(Sandbox::new().with_small_disk("16m"));
    for layout in ["", "--array 1-2"] {
        let run = sandbox.shell(&format!("headlet run {layout} -- head -c 20M /dev/zero >/dev/null"));
        assert_contains(&run.exits(1).stderr, "was full");
        sandbox.headlet(&["prune", "--yes"]).ok();
    }
}

#[test]
fn run_fails_if_the_log_limit_outruns_it() {
    let sandbox = Sandbox::new();
    let run = "set -o pipefail; headlet run --log-limit 64KB -c 'head -c 20M /dev/zero; touch wrote'";
    let stalled = sandbox.shell(&format!("{run} | (fixture await wrote; cat >/dev/null)"));
    assert_contains(&stalled.exits(1).stderr, "log limit");
}

#[test]
fn run_and_logs_fail_if_a_log_was_deleted_before_they_read_it() {
    let sandbox = Sandbox::new();
    // The second element is over, and its log gone, while the first is still being followed.
    let script = "echo $HEADLET_ARRAY_INDEX
                  [ $HEADLET_ARRAY_INDEX = 2 ] || { headlet wait 1.2; rm $HEADLET_HOME/logs/0/1/2.log; }";
    let run = sandbox.headlet(&["run", "--cpus", "0", "--array", "1-2", "-c", script]).exits(1);
    assert_contains(&run.stderr, "was deleted");
    assert_eq!([run.text(), sandbox.headlet(&["logs", "1"]).exits(1).text()], ["1\n"; 2]);
}

#[test]
fn run_fails_if_stdout_or_the_copy_cannot_be_written() {
    let sandbox = Sandbox::new();
    sandbox.shell("headlet run -- echo result >/dev/full").refused(&["write to stdout"]);
    let sandbox = require!(Sandbox::new().with_mounts("mkdir small && mount -t tmpfs -o size=64k tmpfs small"));
    let run = sandbox.headlet(&["run", "--output", "small/copy", "--", "head", "-c", "1M", "/dev/zero"]).exits(1);
    assert_contains(&run.stderr, "missing from the --output");
    assert_reason(&sandbox.status("1"), "could not be written");
}
