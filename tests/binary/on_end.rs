//! Being told: `--on-end` and `--output`.

use crate::harness::*;

const TELL: &str = "echo $HEADLET_JOB_ID $HEADLET_STATE $HEADLET_EXIT_CODE $KEY >>told";

#[test]
fn it_runs_once_for_the_whole_job_however_that_ends() {
    let sandbox = Sandbox::new();
    let job = ["run", "--on-end", TELL, "--secret", "KEY=k", "--array", "1-3", "--retries", "1", "--retry-delay", "0"];
    sandbox.headlet(&[&job[..], &["-c", "exit 7"]].concat()).exits(7);
    sandbox.await_text("told", "1 failed 7 k\n");
    sandbox.submit(&["--on-end", TELL, "--after", "1", "--", "true"]);
    sandbox.await_text("told", "1 failed 7 k\n2 skipped 1\n");
}

#[test]
fn it_runs_for_a_job_that_ended_without_an_agent_and_not_again() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--on-end", TELL, "--secret", "KEY=k", "-c", "echo $$ >job.pid; fixture await go"]);
    let job = sandbox.process("job");
    sandbox.kill_agent();
    sandbox.release("go");
    job.await_end();

    sandbox.ensure_agent();

    sandbox.await_text("told", "1 succeeded 0 k\n");
    eventually("its end", || sandbox.headlet(&["requests", "--all", "--json"]).json()[0]["state"] == "succeeded");
    sandbox.shut_down();
    sandbox.headlet(&["run", "--on-end", TELL, "--", "true"]).ok();
    sandbox.await_text("told", "1 succeeded 0 k\n2 succeeded 0\n");
}

#[test]
fn one_that_dies_with_its_agent_is_run_by_the_next_with_all_its_variables() {
    let sandbox = Sandbox::new().with("LYING", "x7Qp2-9fK4z");
    sandbox.submit(&[
        "--on-end",
        &format!("[ -e first.pid ] || exec fixture linger first; echo $LYING >lying; {TELL}"),
        "--secret",
        "KEY=k",
        "--",
        "true",
    ]);
    let first = sandbox.process("first");
    sandbox.kill_agent();
    first.await_end();
    sandbox.ensure_agent();
    sandbox.await_text("told", "1 succeeded 0 k\n");
    assert_eq!(sandbox.read("lying"), "x7Qp2-9fK4z\n");
    eventually("the erasing", || sandbox.shell("grep -rl LYING=x7Qp2-9fK4z $HEADLET_HOME").stdout.is_empty());
}

#[test]
fn the_copy_of_a_log_grows_with_it_and_keeps_what_a_limit_drops() {
    let sandbox = Sandbox::new();
    let script = "echo begun; fixture await go; seq 100000";
    let id = sandbox.submit(&["--output", "runs/{id}.log", "--log-limit", "4KB", "-c", script]);
    sandbox.await_text("runs/1.log", "begun\n");
    sandbox.release("go");
    sandbox.wait(&id);
    assert_eq!(sandbox.read("runs/1.log").lines().count(), 100_001);
}

#[test]
fn each_element_has_its_own_copy_and_a_bad_path_fails_before_the_work() {
    let sandbox = Sandbox::new();
    for path in ["lr-{lr}/out", "out"] {
        sandbox.headlet(&["run", "--each", "lr=a,b", "--output", path, "--", "echo", "{lr}"]).ok();
    }
    assert_eq!(["lr-a/out", "lr-b/out", "out.0", "out.1"].map(|file| sandbox.read(file)).concat(), "a\nb\na\nb\n");
    sandbox.shell("mkfifo pipe").ok();
    for path in ["out.0/below", "pipe"] {
        assert_contains(&sandbox.headlet(&["run", "--output", path, "--", "touch", "ran"]).exits(1).stderr, "--output");
    }
    assert!(!sandbox.exists("ran"));
}

#[test]
fn the_machine_is_not_idle_until_it_has_run() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--on-end", "fixture linger hook; true", "--", "true"]).ok();
    let hook = sandbox.process("hook");
    sandbox.headlet(&["autostop", "--idle", "1h", "--wait-for", "jobs", "--stop-command", "true"]).ok();
    let counts_down = || sandbox.info()["autostop"]["stops_in_seconds"].is_number();
    assert!(!counts_down());
    sandbox.kill(hook);
    eventually("the countdown", counts_down);
}
