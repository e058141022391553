//! Many runs under one id.

use crate::harness::*;

#[test]
fn each_element_gets_its_index_and_the_log_holds_them_in_order() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.headlet(&["run", "--array", "3-7", "-c", "echo $HEADLET_ARRAY_INDEX"]).ok(), "3\n4\n5\n6\n7\n");
    assert_eq!(sandbox.log("1.5"), "5\n");
    assert_eq!(sandbox.status("1")["members"]["succeeded"], 5);
    sandbox.headlet(&["status", "1.8"]).refused(&["no job 1.8"]);
}

#[test]
fn the_cap_holds_across_a_restart() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--array", "0-3%2", "-c", "touch up$HEADLET_ARRAY_INDEX; fixture await go"]);
    ["up0", "up1"].into_iter().for_each(|file| sandbox.await_file(file));
    sandbox.kill_agent();
    assert_eq!(column(&sandbox.members(&id), "state"), ["running", "running", "pending", "pending"]);
    assert_reason(&sandbox.status("1.3"), "at most 2");
    sandbox.release("go");
    sandbox.headlet(&["wait", &id]).ok();
}

#[test]
fn one_element_or_all_can_be_cancelled() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--array", "0-3%2", "-c", "fixture linger $HEADLET_ARRAY_INDEX"]);
    let [first, second] = ["0", "1"].map(|name| sandbox.process(name));
    sandbox.headlet(&["cancel", "1.0"]).ok();
    first.assert_gone();
    let third = sandbox.process("2");
    assert!(second.is_alive());

    sandbox.headlet(&["cancel", &id]).ok();
    [second, third].into_iter().for_each(Process::assert_gone);
    assert_eq!(column(&sandbox.members(&id), "state"), ["cancelled"; 4]);
    assert!(!sandbox.exists("3.pid"));
}

#[test]
fn only_the_failed_elements_can_be_run_again() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&[
        "--array",
        "0-4",
        "-c",
        "echo $HEADLET_ARRAY_INDEX; [ -e fixed ] || exit $((HEADLET_ARRAY_INDEX % 2))",
    ]);
    let array = sandbox.wait(&id);
    assert!(array["state"] == "failed" && array["members"]["failed"] == 2, "{array}");

    sandbox.release("fixed");
    assert_eq!(sandbox.headlet(&["rerun", &id, "--failed"]).ok(), "2\n");
    assert_eq!(sandbox.headlet(&["rerun", &id]).ok(), "3\n");

    sandbox.headlet(&["wait", "2", "3"]).ok();
    assert_eq!([sandbox.log("2"), sandbox.log("3")], ["0\n1\n2\n3\n4\n"; 2]);
    assert!(list(&sandbox.members("2")).iter().map(|element| &element["id"]).eq([1, 2, 1, 2, 1].iter()));
    sandbox.headlet(&["rerun", "3", "--failed"]).refused(&["nothing to rerun"]);
}

#[test]
fn a_hundred_thousand_elements_share_one_environment() {
    let sandbox = Sandbox::new().with("PADDING", "x".repeat(50_000));
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--array", "0-99999", "--", "true"]);
    assert_eq!(sandbox.status(&id)["members"]["pending"], 100_000);
    assert_eq!(sandbox.state_of("1.99999"), "pending");
    sandbox.headlet(&["cancel", &id]).ok();
    assert_eq!(sandbox.status(&id)["members"]["cancelled"], 100_000);
    let megabytes: u64 = sandbox.shell("du -sm $HEADLET_HOME | cut -f1").ok().trim().parse().unwrap();
    assert!(megabytes < 20, "the state takes {megabytes} MB");
}

/// Waits until JSON gives this reason for the whole job, and then looks for it wherever else the job is shown.
#[track_caller]
fn await_reason(sandbox: &Sandbox, id: &str, reason: &str) {
    sandbox.await_job(id, |job| {
        job["state"] == "running" && job["reason"].as_str().is_some_and(|why| why.contains(reason))
    });
    for command in [&["status", id][..], &["queue"], &["queue", "--json"]] {
        assert_contains(&sandbox.headlet(command).ok(), reason);
    }
}

#[test]
fn an_array_says_why_the_rest_of_it_waits() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    let blocker = sandbox.submit(&["--gpus", "1", "--", "sleep", "600"]);
    sandbox.submit(&["--gpus", "2", "--", "true"]);
    let id =
        sandbox.submit(&["--array", "0-99999", "--gpus", "1", "-c", "[ $HEADLET_ARRAY_INDEX -lt 8 ] || sleep 600"]);
    sandbox.await_job(&id, |job| job["members"]["succeeded"] == 8);
    await_reason(&sandbox, &id, "room is being kept for job 2");
    sandbox.headlet(&["cancel", &blocker]).ok();
    assert!(sandbox.await_job(&id, |job| job["members"]["running"] == 2)["reason"].is_null());
}

#[test]
fn an_array_says_which_element_waits_for_a_retry() {
    let sandbox = Sandbox::new();
    let script = "[ $HEADLET_ARRAY_INDEX != 1 ]";
    let id = sandbox.submit(&["--array", "0-2", "--retries", "1", "--retry-delay", "10m", "-c", script]);
    sandbox.await_job(&id, |job| job["members"]["succeeded"] == 2);
    await_reason(&sandbox, &id, "element 1.1: attempt 1: exited with code 1; trying again");
    sandbox.kill_agent();
    await_reason(&sandbox, &id, "element 1.1: attempt 1: exited with code 1; trying again");
}

#[test]
fn a_pipeline_says_what_its_next_task_waits_for() {
    for execution in ["serial", "parallel"] {
        let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
        sandbox.submit(&["--gpus", "1", "--", "sleep", "600"]);
        let tasks = "name: a\nrun: 'true'\n---\nname: b\nresources: {accelerators: 1}\nrun: 'true'\n";
        sandbox.write("two.yaml", format!("name: two\nexecution: {execution}\n---\n{tasks}"));
        let id = sandbox.submit(&["two.yaml"]);
        await_reason(&sandbox, &id, "task 2.1: waiting for 1 GPU");
    }
}
