//! Where the values of variables may and may not appear.

use crate::harness::*;

const SECRET: &str = "swordfish-4242";

#[test]
fn values_are_never_shown_or_logged() {
    let sandbox = Sandbox::new().with("RUST_LOG", "headlet=trace").with("INHERITED", "swordfish-inherited");
    let secret = format!("TOKEN={SECRET}");
    let id = sandbox.submit(&[
        "--secret",
        &secret,
        "--env",
        "PLAIN=swordfish-plain",
        "-c",
        "echo $TOKEN > seen; fixture await go",
    ]);
    sandbox.await_text("seen", &format!("{SECRET}\n"));
    let mut shown = sandbox
        .shell("set -e; for c in 'status 1' queue info 'requests --all'; do headlet $c; headlet $c --json; done")
        .ok();
    sandbox.release("go");
    sandbox.wait(&id);
    shown += &sandbox.agent_log();
    assert!(!shown.contains("swordfish"), "{shown}");
}

#[test]
fn a_secret_survives_a_restart_and_is_erased_once_the_job_is_final() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    sandbox.shell(&format!("TOKEN={SECRET} headlet submit --secret TOKEN -c 'echo $TOKEN > seen'")).ok();
    sandbox.kill_agent();
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "1"]).ok();
    assert_eq!(sandbox.read("seen").trim(), SECRET);
    eventually("the secret to leave the state directory", || {
        sandbox.shell(&format!("grep -rl {SECRET} $HEADLET_HOME")).stdout.is_empty()
    });
}

#[test]
fn a_rerun_needs_its_secrets_again() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "secrets: {TOKEN: null}\nrun: echo $TOKEN\n");
    sandbox.headlet(&["run", "task.yaml"]).refused(&["TOKEN"]);
    assert_eq!(sandbox.headlet(&["run", "--secret", "TOKEN=first", "task.yaml"]).ok(), "first\n");
    sandbox.headlet(&["rerun", "1"]).refused(&["--secret TOKEN"]);
    sandbox.headlet(&["rerun", "1", "--secret", "TOKEN=second"]).ok();
    assert_eq!(sandbox.headlet(&["logs", "2", "--follow"]).ok(), "second\n");
}

#[test]
fn an_outside_reader_only_puts_off_the_erasing() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    let reader = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM jobs").unwrap();
    sandbox.headlet(&["run", "--secret", &format!("TOKEN={SECRET}"), "--", "true"]).ok();
    assert!(sandbox.agent_log().contains("erased secrets stay"));
    drop(reader);
    sandbox.headlet(&["run", "--", "true"]).ok();
    assert!(sandbox.shell(&format!("grep -rl {SECRET} $HEADLET_HOME")).stdout.is_empty());
}
