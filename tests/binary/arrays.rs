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
    assert_eq!([sandbox.log("2"), sandbox.log("3")], ["1\n3\n", "0\n1\n2\n3\n4\n"]);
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
