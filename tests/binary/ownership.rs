//! One agent owns a state directory, whatever is deleted from it and whoever starts it.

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
fn run_does_not_take_a_new_state_directorys_job_for_its_own() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "-c", "echo begun; fixture await go; exit 7"]);
    eventually("its output", || !run.stdout().is_empty());
    run.signal(Signal::SIGSTOP);
    sandbox.shut_down();
    std::fs::remove_dir_all(sandbox.state()).unwrap();
    sandbox.headlet(&["run", "--", "echo", "another job's output"]).ok();

    run.signal(Signal::SIGCONT);

    assert_contains(&run.finish().exits(1).stderr, "was deleted");
    sandbox.release("go");
}

#[test]
fn an_agent_that_a_job_started_outlives_that_job() {
    for (sandbox, prefix) in [(Sandbox::new(), ""), (Sandbox::new().unprivileged(), "env -u HEADLET_WORKER")] {
        let submit = format!("{prefix} headlet submit -- fixture linger second");
        let id = sandbox.submit(&["-c", &format!("fixture linger first & fixture await go; {submit}")]);
        let first = sandbox.process("first");
        sandbox.shut_down();
        sandbox.release("go");
        let second = sandbox.process("second");
        let agent = sandbox.agent();

        assert_ended(&sandbox.wait(&id), "succeeded", 0);

        first.assert_gone();
        assert!(agent.is_alive() && second.is_alive());
        sandbox.headlet(&["cancel", "2"]).ok();
        second.assert_gone();
    }
}

#[test]
fn an_agent_that_was_started_under_contain_outlives_it() {
    let sandbox = Sandbox::new();
    let script = "fixture linger left & fixture await left.pid; headlet submit -- fixture await go";
    assert_eq!(sandbox.headlet(&["contain", "--", "bash", "-c", script]).ok(), "1\n");
    sandbox.process("left").assert_gone();
    let agent = sandbox.agent();
    sandbox.release("go");
    assert_ended(&sandbox.wait("1"), "succeeded", 0);
    assert_eq!(sandbox.agent(), agent);
}

#[test]
fn a_job_can_start_the_agent_of_another_state_directory() {
    let contained = "headlet contain -- bash -c";
    for (outer, shell) in
        [(Ok(Sandbox::new()), "bash -c"), (Ok(Sandbox::new()), contained), (Sandbox::new().with_cgroups(), "bash -c")]
    {
        let (outer, inner) = (require!(outer), Sandbox::new());
        let (state, go) = (inner.state(), inner.quoted("go"));
        let submit = format!("HEADLET_HOME={} headlet submit -- fixture await {go}", state.display());
        let id = outer.submit(&["-c", &format!("{shell} \"{submit}; fixture linger main\"")]);
        let main = outer.process("main");
        let agent = inner.agent();

        outer.headlet(&["cancel", &id, "--force"]).ok();

        main.assert_gone();
        inner.release("go");
        assert_ended(&inner.wait("1"), "succeeded", 0);
        assert_eq!(inner.agent(), agent);
        inner.shut_down();
    }
}

#[test]
fn an_agent_that_is_a_jobs_own_program_ends_with_it() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "HEADLET_HOME=$PWD/other headlet agent & echo $! >agent.pid; wait"]);
    let agent = sandbox.process("agent");
    sandbox.await_file("other/agent.sock");
    sandbox.headlet(&["cancel", &id]).ok();
    agent.assert_gone();
}
