//! Jobs that wait for other jobs.

use crate::harness::*;

#[test]
fn a_job_waits_for_every_dependency_even_across_a_restart() {
    let sandbox = Sandbox::new();
    let [first, second] = ["first", "second"].map(|gate| sandbox.submit(&["--", "fixture", "await", gate]));
    let last = sandbox.submit(&["--after", &first, "--after", &second, "--", "true"]);
    sandbox.release("second");
    sandbox.wait(&second);
    sandbox.kill_agent();
    assert_eq!(sandbox.status(&last)["reason"], "waiting for job 1");
    sandbox.release("first");
    assert_ended(&sandbox.wait(&last), "succeeded", 0);
}

#[test]
fn a_failure_skips_the_whole_chain_but_not_jobs_that_take_any_ending() {
    let sandbox = Sandbox::new();
    let failing = sandbox.submit(&["-c", "fixture await go; exit 1"]);
    let child = sandbox.submit(&["--after", &failing, "--", "touch", "ran"]);
    let grandchild = sandbox.submit(&["--after", &child, "--", "touch", "ran"]);
    let tolerant = sandbox.submit(&["--after-any", &failing, "--after-any", &grandchild, "--", "true"]);
    sandbox.release("go");
    assert_ended(&sandbox.wait(&tolerant), "succeeded", 0);
    let late = sandbox.submit(&["--after", &failing, "--", "touch", "ran"]);
    for (id, cause) in [(&child, "job 1"), (&grandchild, "job 2"), (&late, "job 1")] {
        let job = sandbox.wait(id);
        assert_eq!(job["state"], "skipped");
        assert_reason(&job, cause);
    }
    assert!(!sandbox.exists("ran"));
}

#[test]
fn a_job_can_wait_for_a_whole_array_or_one_element() {
    let sandbox = Sandbox::new();
    let array = sandbox.submit(&["--array", "0-1", "-c", "fixture await go$HEADLET_ARRAY_INDEX"]);
    let after_all = sandbox.submit(&["--after", &array, "--", "true"]);
    let after_one = sandbox.submit(&["--after", "1.1", "--", "true"]);
    sandbox.release("go1");
    assert_ended(&sandbox.wait(&after_one), "succeeded", 0);
    assert_eq!(sandbox.state_of(&after_all), "pending");
    sandbox.release("go0");
    assert_ended(&sandbox.wait(&after_all), "succeeded", 0);
}

#[test]
fn an_unknown_dependency_is_refused() {
    Sandbox::new().headlet(&["submit", "--after", "41", "--", "true"]).refused(&["no job 41"]);
}
