//! What one version leaves, the next takes up.

use crate::harness::*;

#[test]
fn the_binary_can_be_replaced_under_running_jobs() {
    let sandbox = Sandbox::new();
    let install = format!("cp {} ../bin/next && mv ../bin/next ../bin/headlet", env!("CARGO_BIN_EXE_headlet"));
    sandbox.shell(&install).ok();
    let [kept, cancelled] = ["echo before; fixture await go; echo after; exit 3", "fixture linger job"]
        .map(|script| sandbox.submit(&["-c", script]));
    let (job, worker) = (sandbox.process("job"), sandbox.worker_of(&kept));
    sandbox.shell(&install).ok();
    // The old agent can still make workers, though its file is gone.
    sandbox.kill(worker.parent());
    sandbox.headlet(&["run", "--array", "1-2", "--", "true"]).ok();
    sandbox.shut_down();

    assert_eq!(sandbox.worker_of(&kept), worker);
    sandbox.headlet(&["cancel", &cancelled]).ok();
    job.assert_gone();
    sandbox.release("go");
    assert_ended(&sandbox.wait(&kept), "failed", 3);
    assert_eq!(sandbox.log(&kept), "before\nafter\n");
}

/// Each folder in `tests/fixtures` is what an agent of that format left when the power was cut.
#[test]
fn a_state_directory_of_format_1_opens_whole() {
    let sandbox = Sandbox::new();
    sandbox.shell(&format!("cp -r {}/tests/fixtures/state-1 $HEADLET_HOME", env!("CARGO_MANIFEST_DIR"))).ok();
    sandbox.ensure_agent();
    assert_eq!(sandbox.info()["notices"], json!([]));
    // It was running, and has a retry.
    sandbox.await_job("interrupted", |job| job["attempts"][0]["state"] == "lost");
    assert_eq!((sandbox.status("done")["exit_code"].as_i64(), sandbox.log("done")), (Some(0), "hello\n".into()));
    assert_eq!(column(&sandbox.members("sweep"), "state"), ["succeeded", "failed", "succeeded"]);
    assert_eq!(column(&sandbox.members("pipeline"), "name"), ["first", "second"]);
    let usage = sandbox.headlet(&["usage", "--json"]).json();
    let sweep = list(&usage).iter().find(|total| total["name"] == "sweep").unwrap().clone();
    assert!(sweep["jobs"] == 1 && sweep["cpu_seconds"].as_f64() > Some(0.0), "{usage}");
    // It ended while no agent ran, so only its worker's record knows how.
    assert_ended(&sandbox.wait("unseen"), "failed", 7);
    assert_eq!(sandbox.info()["autostop"]["rule"]["idle_seconds"].as_f64(), Some(86_400.0));
    assert_eq!(sandbox.headlet(&["pool", "status", "workers", "--json"]).json()["version"], 1);

    assert_eq!(sandbox.info()["load"]["paused"], true);
    sandbox.headlet(&["resume"]).ok();
    assert_ended(&sandbox.wait("queued"), "succeeded", 0);
    assert_eq!(sandbox.log("queued"), "plain hidden\n");
    assert!(sandbox.submit(&["--", "true"]).parse::<u64>().unwrap() > 7);
}
