//! An admin's program that reviews operations.

use crate::harness::*;

/// A sandbox whose policy is this script, run in the working directory.
fn with_policy(script: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let program = sandbox.write_program("policy", &format!("cd {}\n{script}", sandbox.quoted("")));
    sandbox.with("HEADLET_POLICY", program)
}

#[test]
fn the_policy_sees_changes_but_neither_reads_nor_secrets() {
    let sandbox = with_policy("cat >> seen");
    assert_eq!(sandbox.headlet(&["run", "--secret", "TOKEN=swordfish", "-c", "echo $TOKEN"]).ok(), "swordfish\n");
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--", "true"]);
    sandbox.status(&id);
    sandbox.headlet(&["priority", &id, "3"]).ok();
    sandbox.headlet(&["cancel", &id]).ok();

    let seen = sandbox.read("seen");
    let operations: Value =
        serde_json::Deserializer::from_str(&seen).into_iter::<Value>().map(Result::unwrap).collect();
    assert_eq!(
        column(&operations, "operation"),
        ["jobs.launch", "queue.pause", "jobs.launch", "jobs.priority", "jobs.cancel"]
    );
    assert!(!seen.contains("swordfish"));
}

#[test]
fn the_policy_can_amend_a_job_without_losing_its_secrets() {
    let sandbox = with_policy("sed s/as-submitted/as-amended/g");
    let run = sandbox.headlet(&["run", "--name", "as-submitted", "--secret", "TOKEN=swordfish", "-c", "echo $TOKEN"]);
    assert_eq!(run.ok(), "swordfish\n");
    assert_eq!(sandbox.status("1")["name"], "as-amended");
}

#[test]
fn the_policy_can_reject_with_a_message() {
    let sandbox = with_policy("if grep -q forbidden; then echo 'not on this machine' >&2; exit 1; fi");
    sandbox.headlet(&["submit", "--", "echo", "forbidden"]).refused(&["jobs.launch", "not on this machine"]);
    assert_eq!(sandbox.jobs(), json!([]));
    sandbox.headlet(&["run", "--", "true"]).ok();
}

#[test]
fn a_policy_that_crashes_babbles_or_hangs_refuses() {
    for script in ["kill -KILL $$", "echo not json", "fixture linger policy"] {
        let sandbox = with_policy(script).with("HEADLET_POLICY_TIMEOUT", "500ms");
        sandbox.headlet(&["submit", "--", "true"]).refused(&["policy"]);
        assert_eq!(sandbox.jobs(), json!([]));
    }
}

#[test]
fn a_program_that_a_handler_starts_dies_of_a_closed_pipe() {
    let sandbox = with_policy("yes | head -1 >/dev/null; echo ${PIPESTATUS[0]} > code");
    sandbox.headlet(&["run", "--", "true"]).ok();
    assert_eq!(sandbox.read("code"), "141\n");
}

#[test]
fn a_policy_that_is_missing_or_hangs_refuses_a_prune() {
    let sandbox = with_policy("if grep -qv jobs.launch; then fixture linger policy; fi");
    let sandbox = sandbox.with("HEADLET_POLICY_TIMEOUT", "2s");
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.headlet(&["prune", "--yes"]).refused(&["did not answer"]);
    std::fs::remove_file(sandbox.path("policy")).unwrap();
    sandbox.headlet(&["prune", "--yes"]).refused(&["cannot run"]);
    assert_eq!(sandbox.state_of("1"), "succeeded");
}

#[test]
fn a_policy_that_hangs_delays_neither_a_preemption_nor_the_cancel_of_its_own_review() {
    let sandbox = with_policy("if grep -qv autostop.set; then fixture linger policy; fi");
    let sandbox = sandbox.with("HEADLET_POLICY_TIMEOUT", "1h");
    let hook = format!("touch {}", sandbox.quoted("hook"));
    sandbox.headlet(&["autostop", "--idle", "1h", "--stop-command", "true", "--hook", &hook]).ok();
    let submit = sandbox.start(&["submit", "--", "true"]);
    sandbox.process("policy");
    let requests = sandbox.headlet(&["requests", "--json"]).json();
    let review = list(&requests).iter().find(|request| request["state"] == "running").unwrap();
    sandbox.headlet(&["requests", "cancel", review["id"].as_str().unwrap()]).ok();
    submit.finish().refused(&["policy"]);
    sandbox.headlet(&["autostop", "--preempted"]).ok();
    sandbox.await_file("hook");
}

#[test]
fn a_policy_that_allows_only_launches_is_obeyed_in_all_else() {
    let sandbox = with_policy("grep -q jobs.launch || { echo 'ask an admin' >&2; exit 1; }");
    let sandbox = sandbox.with("HEADLET_STOP_COMMAND", "true");
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.headlet(&["prune", "1"]).refused(&["jobs.prune", "ask an admin"]);
    sandbox.write("task.yaml", "resources: {autostop: 60}\nrun: 'true'");
    sandbox.headlet(&["submit", "task.yaml"]).refused(&["ask an admin"]);
    assert_eq!(column(&sandbox.jobs(), "state"), ["succeeded"]);
}
