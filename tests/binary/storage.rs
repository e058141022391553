//! The database, and pruning.

use std::fs;

use crate::harness::*;

#[test]
fn a_database_from_a_newer_version_is_refused_untouched() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.shut_down();
    let path = sandbox.state().join("headlet.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 9999).unwrap();
    let before = fs::read(&path).unwrap();

    sandbox.headlet(&["agent"]).refused(&["9999", "upgrade"]);
    sandbox.headlet(&["queue"]).refused(&["9999", "upgrade"]);

    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn a_damaged_database_is_a_one_line_error_and_is_kept() {
    let sandbox = Sandbox::new();
    let damaged = "not a database\n".repeat(500);
    sandbox.write("../state/headlet.db", &damaged);
    sandbox.headlet(&["queue"]).refused(&["headlet.db"]);
    assert!(sandbox.read("../state/headlet.db") == damaged);
}

#[test]
fn prune_removes_finished_jobs_and_their_ids_are_never_reused() {
    let sandbox = Sandbox::new();
    let running = sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.headlet(&["run", "-c", "echo finished | tr a-z A-Z"]).ok();
    sandbox.headlet(&["prune", "--older-than", "1h"]).ok();
    assert_eq!(sandbox.log("2"), "FINISHED\n");

    sandbox.headlet(&["prune", "--yes"]).ok();

    sandbox.headlet(&["status", "2"]).refused(&["no job 2"]);
    sandbox.shell("grep -r FINISHED $HEADLET_HOME/logs").exits(1);
    assert_eq!(sandbox.state_of(&running), "running");
    sandbox.kill_agent();
    assert_eq!(sandbox.submit(&["--", "true"]), "3");
}

#[test]
fn a_prune_between_a_submit_and_its_wait_does_not_hide_the_exit_code() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "exit 7"]);
    sandbox.wait(&id);
    sandbox.headlet(&["prune", "--yes"]).ok();
    sandbox.headlet(&["wait", &id]).exits(7);
    sandbox.headlet(&["wait", "2"]).refused(&["no job 2"]);
}

#[test]
fn run_gives_the_code_of_a_job_that_was_pruned_before_it_found_the_next_agent() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "-c", "fixture await go; exit 7"]);
    eventually("the job", || sandbox.headlet(&["queue"]).ok().contains("running"));
    run.signal(Signal::SIGSTOP);
    sandbox.kill_agent();
    sandbox.release("go");
    sandbox.wait("1");
    sandbox.headlet(&["prune", "--yes"]).ok();

    run.signal(Signal::SIGCONT);

    assert!(run.finish().exits(7).stderr.contains("pruned"));
}

#[test]
fn thousands_of_jobs_leak_no_descriptors() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--array", "1-20", "--", "true"]).ok();
    let agent = sandbox.agent();
    let before = agent.open_files();

    let id = sandbox.submit(&["--array", "1-2000", "--", "echo"]);
    assert_eq!(sandbox.headlet(&["logs", &id, "--follow"]).ok().len(), 2000);
    assert_eq!(list(&sandbox.members(&id)).len(), 2000);
    sandbox.headlet(&["prune", "--yes"]).ok();

    eventually("the descriptors to be closed", || agent.open_files() <= before + 4);
    assert_eq!(sandbox.shell("find $HEADLET_HOME/logs -type f").ok(), "");
}
