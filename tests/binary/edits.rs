//! Second thoughts: edits, holds and reruns with changes.

use crate::harness::*;

#[test]
fn a_waiting_job_gets_other_resources_and_keeps_them_through_a_restart_and_a_rerun() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    sandbox.submit(&["--gpus", "1", "--", "fixture", "linger", "holder"]);
    let id = sandbox.submit(&["--gpus", "2", "-c", "echo $CUDA_VISIBLE_DEVICES"]);
    sandbox.headlet(&["hold", &id]).ok();
    sandbox.headlet(&["edit", &id, "--gpus", "3"]).refused(&["3 GPUs"]);
    sandbox.headlet(&["edit", &id, "--gpus", "1", "--timeout", "1h"]).ok();
    sandbox.kill_agent();
    assert_reason(&sandbox.status(&id), "headlet release");

    sandbox.headlet(&["release", &id]).ok();

    assert_eq!(sandbox.headlet(&["logs", "--follow", &id]).ok(), "1\n");
    sandbox.headlet(&["edit", &id, "--cpus", "2"]).refused(&["is over"]);
    sandbox.headlet(&["rerun", &id]).ok();
    let again = sandbox.wait("3");
    assert_eq!(
        [&again["gpus"], &again["timeout_seconds"], &again["rerun_of"]],
        [&json!(["1"]), &json!(3600.0), &json!("2")]
    );
}

#[test]
fn a_running_jobs_time_limit_moves_both_ways_and_holds_without_the_agent() {
    let sandbox = Sandbox::new();
    let spared = sandbox.submit(&["--timeout", "10s", "--", "fixture", "linger", "spared"]);
    sandbox.headlet(&["edit", &spared, "--timeout", "none"]).ok();
    sandbox.process("spared");
    let cut = sandbox.submit(&["--", "fixture", "linger", "cut"]);
    let process = sandbox.process("cut");
    sandbox.headlet(&["edit", &cut, "--memory", "1GB"]).refused(&["only its time limit"]);
    sandbox.headlet(&["hold", &cut]).refused(&["has started"]);
    sandbox.headlet(&["edit", &cut, "--timeout", "11s"]).ok();
    sandbox.shut_down();

    process.await_end();

    assert_reason(&sandbox.wait(&cut), "11s");
    assert_eq!(sandbox.state_of(&spared), "running");
}

#[test]
fn dependencies_are_replaced_but_never_by_a_circle() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "false"]).exits(1);
    let slow = sandbox.submit(&["--", "fixture", "linger", "slow"]);
    let first = sandbox.submit(&["--after", &slow, "--", "true"]);
    let second = sandbox.submit(&["--after", &first, "--", "true"]);
    sandbox.headlet(&["edit", &first, "--after", &second]).refused(&["wait for itself"]);
    sandbox.headlet(&["edit", &first, "--after", "99"]).refused(&["99"]);

    sandbox.headlet(&["edit", &second, "--after", "none"]).ok();
    assert_ended(&sandbox.wait(&second), "succeeded", 0);
    sandbox.headlet(&["edit", &first, "--after", "1"]).ok();
    assert_eq!(sandbox.wait(&first)["state"], "skipped");
}

#[test]
fn an_arrays_cap_and_resources_change_for_the_elements_to_come() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--array", "1-4%1", "--", "fixture", "await", "go"]);
    sandbox.headlet(&["edit", &id, "--max-running", "3", "--cpus", "0.5"]).ok();
    sandbox.await_job(&id, |job| job["members"]["running"] == 3);
    assert_eq!(sandbox.info()["load"]["free_cpus"], 2.0);
    sandbox.headlet(&["hold", &id]).ok();
    sandbox.release("go");
    assert_eq!(sandbox.await_job(&id, |job| job["members"]["succeeded"] == 3)["members"]["pending"], 1);
    sandbox.shell("headlet release 1 && headlet wait 1").ok();
}

#[test]
fn an_edit_cannot_get_around_a_rule_for_launches() {
    let sandbox = Sandbox::new();
    let policy = sandbox.write_program("policy", r#"! grep -q '"cpus":4' || { echo too many >&2; false; }"#);
    let sandbox = sandbox.with("HEADLET_POLICY", policy);
    sandbox.shell("headlet pause && headlet submit -- true && headlet edit 1 --cpus 2").ok();
    sandbox.headlet(&["edit", "1", "--cpus", "4"]).refused(&["too many"]);
}

#[test]
fn a_rerun_takes_changes_and_a_fresh_snapshot() {
    let sandbox = Sandbox::new();
    sandbox.write("code", "old ");
    sandbox.headlet(&["run", "--snapshot", "-c", "cat code; echo $LR"]).ok();
    sandbox.write("code", "new ");
    let rerun = |options: &[&str]| {
        let id = sandbox.headlet(&[&["rerun"], options].concat()).ok();
        sandbox.headlet(&["logs", "--follow", id.trim()]).ok()
    };
    assert_eq!(rerun(&["1", "--memory", "2GB", "--env", "LR=3", "--name", "larger"]), "old 3\n");
    assert_eq!(rerun(&["larger", "--snapshot"]), "new 3\n");
    assert_eq!(sandbox.status("3")["resources"]["memory"], 2u64 << 30);
}
