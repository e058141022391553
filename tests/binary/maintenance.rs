//! A pause that is planned for later.

use crate::harness::*;

const WHY: &str = "could run past";

#[test]
fn only_what_ends_in_time_starts_before_a_planned_pause_whichever_agent_runs() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause", "--at", "2020-01-01 08:00"]).refused(&["has passed"]);
    sandbox.headlet(&["pause", "--at", "+1h"]).ok();
    // It would keep the whole machine for itself, if it stood in the queue.
    let endless = sandbox.submit(&["--cpus", "4", "--priority", "9", "--", "true"]);
    let long = sandbox.submit(&["--timeout", "2h", "--array", "1-3", "--", "true"]);
    let shortened = sandbox.submit(&["--timeout", "59m", "--grace", "2m", "--", "true"]);
    sandbox.kill_agent();

    sandbox.headlet(&["run", "--timeout", "10m", "--array", "1-200", "--", "true"]).ok();

    for id in [&endless, &long, &shortened] {
        assert_reason(&sandbox.status(id), WHY);
    }
    let at = sandbox.info()["load"]["pause_at"].as_str().unwrap().to_owned();
    assert_contains(&sandbox.headlet(&["info"]).ok(), &at);
    assert_contains(&sandbox.headlet(&["queue"]).ok(), &at);
    sandbox.shell(&format!("headlet edit {shortened} --timeout 5m && headlet wait {shortened}")).ok();
    sandbox.shell("headlet resume && headlet wait --all").ok();
    assert_eq!(sandbox.info()["load"]["pause_at"], Value::Null);
}

#[test]
fn neither_an_extension_nor_a_retry_runs_into_a_planned_pause() {
    let sandbox = Sandbox::new();
    let flags = ["--timeout", "2h", "--retries", "1", "--retry-delay", "1ms", "-c", "fixture await go; false"];
    let id = sandbox.submit(&flags);
    sandbox.await_state(&id, "running");
    sandbox.headlet(&["pause", "--at", "+3h"]).ok();
    sandbox.headlet(&["edit", &id, "--timeout", "4h"]).refused(&["pause"]);
    sandbox.headlet(&["edit", &id, "--timeout", "150m"]).ok();
    sandbox.headlet(&["pause", "--at", "+1h"]).ok();

    sandbox.release("go");

    let job = sandbox.await_job(&id, |job| job["reason"].as_str().is_some_and(|reason| reason.contains(WHY)));
    assert_eq!(list(&job["attempts"]).len(), 1);
}

#[test]
fn a_waiting_job_misses_its_last_start_and_then_the_pause_begins() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--cpus", "4", "--", "fixture", "linger", "first"]);
    sandbox.process("first");
    let id = sandbox.submit(&["--timeout", "57m", "--grace", "178s", "--", "true"]);
    let await_reason = |part: &str| sandbox.await_job(&id, |job| job["reason"].as_str().unwrap().contains(part));

    sandbox.headlet(&["pause", "--at", "+1h"]).ok();
    await_reason(WHY);
    sandbox.headlet(&["pause", "--at", "+3s"]).ok();
    await_reason("the queue is paused");

    assert_eq!(sandbox.info()["load"]["paused"], true);
}
