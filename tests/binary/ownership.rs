//! One agent owns a state directory, whatever is deleted from it.

use std::fs;

use crate::harness::*;

#[test]
fn a_deleted_lock_file_lets_no_second_agent_in() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let agent = sandbox.agent();
    fs::remove_file(sandbox.state().join("agent.lock")).unwrap();
    sandbox.headlet(&["agent"]).refused(&["already"]);
    assert_eq!(sandbox.agent(), agent);
}

#[test]
fn nothing_is_acknowledged_into_a_database_that_is_gone() {
    for deleted in ["rm -rf $HEADLET_HOME", "rm $HEADLET_HOME/headlet.db*", "rm $HEADLET_HOME/headlet.db-wal"] {
        let sandbox = Sandbox::new();
        sandbox.headlet(&["run", "--", "true"]).ok();
        let agent = sandbox.agent();
        // `rm` may meet a socket that the agent has just made again.
        sandbox.shell(deleted);
        let id = sandbox.submit(&["--name", "after", "--", "true"]);
        agent.await_end();
        sandbox.wait(&id);
        sandbox.kill_agent();
        assert_eq!(sandbox.status(&id)["name"], "after", "{deleted}");
    }
}

#[test]
fn a_job_that_cleared_its_environment_starts_no_agent_beneath_itself() {
    let sandbox = Sandbox::new();
    let submit = "env -u HEADLET_WORKER headlet submit -- true 2>said";
    let id = sandbox.submit(&["-c", &format!("fixture linger main & fixture await go; {submit}")]);
    sandbox.process("main");
    sandbox.shut_down();
    sandbox.release("go");
    eventually("it to wait", || sandbox.exists("said") && sandbox.read("said").contains("waiting for one"));
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    assert_ended(&sandbox.wait("2"), "succeeded", 0);
}
