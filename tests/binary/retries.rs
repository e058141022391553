//! Time limits and further attempts.

use std::time::Duration;

use crate::harness::*;

#[test]
fn a_time_limit_ends_a_job_that_ignores_term() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--timeout", "300ms", "--grace", "50ms", "-c", "trap '' TERM; fixture linger main"]);
    assert!(!sandbox.headlet(&["wait", &id]).status.success());
    let job = sandbox.status(&id);
    assert_eq!(job["state"], "timed_out");
    assert_reason(&job, "300ms");
}

#[test]
fn a_flaky_job_is_retried_with_backoff_and_each_log_is_kept() {
    let sandbox = Sandbox::new();
    let script = "echo try $HEADLET_ATTEMPT; [ $HEADLET_ATTEMPT = 3 ]";
    let output = sandbox.headlet(&["run", "--retries", "5", "--retry-delay", "100ms", "-c", script]).ok();
    assert_eq!(output, "try 1\ntry 2\ntry 3\n");
    assert_eq!(sandbox.headlet(&["logs", "1", "--attempt", "2"]).ok(), "try 2\n");
    let attempts = &sandbox.status("1")["attempts"];
    assert_eq!(column(attempts, "state"), ["failed", "failed", "succeeded"]);
    for (pair, least) in list(attempts).windows(2).zip([95, 195]) {
        assert!(
            time(&pair[1]["started_at"]) >= time(&pair[0]["ended_at"]) + Duration::from_millis(least),
            "{attempts}"
        );
    }
}

#[test]
fn retries_run_out_and_can_be_limited_to_some_codes() {
    let sandbox = Sandbox::new();
    for (code, attempts) in [(75, 3), (1, 1)] {
        let script = format!("exit {code}");
        let job = sandbox.wait(&sandbox.submit(&[
            "--retries",
            "2",
            "--retry-delay",
            "0",
            "--retry-on",
            "9,75",
            "-c",
            &script,
        ]));
        assert_ended(&job, "failed", code);
        assert_eq!(list(&job["attempts"]).len(), attempts);
    }
}

#[test]
fn two_attempts_never_overlap() {
    let sandbox = Sandbox::new();
    let script = r#"
        if [ $HEADLET_ATTEMPT = 2 ]; then ! kill -0 $(cat straggler.pid); exit; fi
        (trap '' TERM; setsid fixture linger straggler &); fixture await straggler.pid; exit 1
    "#;
    sandbox.headlet(&["run", "--retries", "1", "--retry-delay", "0", "--grace", "300ms", "-c", script]).ok();
}

#[test]
fn a_backoff_frees_the_cpu_outlasts_a_restart_and_can_be_cancelled() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    let id = sandbox.submit(&["--retries", "1", "--retry-delay", "1h", "--", "false"]);
    sandbox.await_job(&id, |job| job["retry_at"].is_string());
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.kill_agent();
    assert_reason(&sandbox.status(&id), "trying again");
    sandbox.headlet(&["cancel", &id]).ok();
    let job = sandbox.status(&id);
    assert!(job["state"] == "cancelled" && list(&job["attempts"]).len() == 1, "{job}");
}
