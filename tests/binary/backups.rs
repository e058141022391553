//! `headlet backup` and `restore`.

use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

const UNTIL_GO: &str = "echo $HEADLET_JOB_ID >>began; until [ -e go ]; do sleep 0.02; done";

#[test]
fn a_restore_brings_the_queue_back_held_and_loses_nothing_newer() {
    let sandbox = Sandbox::new();
    let pruned = sandbox.submit(&["--", "true"]);
    sandbox.wait(&pruned);
    let running = sandbox.submit(&["-c", UNTIL_GO]);
    sandbox.await_file("began");
    sandbox.headlet(&["pause"]).ok();
    let ran = sandbox.submit(&["-c", "echo once >>ran"]);
    let cancelled = sandbox.shell("COLOUR='dark red' headlet submit --array 1-2 -c 'echo $COLOUR >>colours'").ok();
    let cancelled = cancelled.trim();
    sandbox.headlet(&["backup", "copy"]).ok();
    assert_eq!(sandbox.path("copy").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    sandbox.shell(&format!("headlet cancel {cancelled}; headlet prune {pruned} && headlet resume")).ok();
    sandbox.wait(&ran);
    let later = sandbox.submit(&["-c", UNTIL_GO]);
    sandbox.await_state(&later, "running");
    let agent = sandbox.agent();

    sandbox.headlet(&["restore", "copy"]).ok();

    assert_eq!(sandbox.agent().pid, agent.pid);
    assert_reason(&sandbox.status(cancelled), "may have run");
    let states = [&pruned, &running, &ran, &later].map(|id| sandbox.state_of(id));
    assert_eq!(states, ["succeeded", "running", "succeeded", "running"]);
    assert_eq!(sandbox.submit(&["--", "true"]), "6");
    sandbox.shell("test -s $HEADLET_HOME/before-restore-*/records.db").ok();
    sandbox.shell(&format!("touch go; headlet resume; headlet wait {running} {later} {cancelled}")).ok();
    assert_eq!([sandbox.read("ran"), sandbox.read("colours")], ["once\n", "dark red\ndark red\n"]);
    assert_eq!(sandbox.read("began").lines().count(), 2);
}

#[test]
fn no_secret_is_in_a_backup_and_no_job_starts_without_its_own() {
    let (old, new) = (Sandbox::new(), Sandbox::new());
    let script = "headlet pause; export KEY=swordfish-42
        headlet submit --secret KEY -c 'echo $KEY'; headlet submit -c 'echo $KEY'; headlet backup copy";
    old.shell(script).ok();
    old.headlet(&["restore", "copy"]).ok();
    old.shell("headlet resume; headlet wait 1 2").ok();
    assert_eq!(old.log("1").len(), "swordfish-42\n".len());
    old.shell("grep -rl swordfish-42 copy $HEADLET_HOME/before-restore-*").exits(1);

    let restore = new.headlet(&["restore", old.path("copy").to_str().unwrap()]);
    assert_contains(&restore.stderr, "no secrets");
    new.headlet(&["resume"]).ok();
    for id in ["1", "2"] {
        assert_reason(&new.wait(id), "came from a backup");
    }
    new.shell("KEY=another headlet rerun 1 --secret KEY").ok();
}

#[test]
fn a_lost_or_damaged_database_comes_back_with_its_running_job() {
    for harm in ["rm headlet.db*", "rm headlet.db-*; head -c 8192 /dev/urandom >headlet.db"] {
        let sandbox = Sandbox::new();
        let running = sandbox.submit(&["-c", UNTIL_GO]);
        sandbox.await_file("began");
        let queued = sandbox.submit(&["--after", &running, "--", "true"]);
        sandbox.headlet(&["backup", "copy"]).ok();
        let later: u64 = sandbox.submit(&["--after", &running, "--", "true"]).parse().unwrap();
        sandbox.shut_down();
        sandbox.shell(&format!("cd $HEADLET_HOME; {harm}")).ok();

        sandbox.headlet(&["restore", "copy"]).ok();

        assert_eq!(sandbox.state_of(&running), "running");
        sandbox.write("go", "");
        assert_ended(&sandbox.wait(&running), "succeeded", 0);
        assert_reason(&sandbox.status(&queued), "may have run");
        assert!(sandbox.submit(&["--", "true"]).parse::<u64>().unwrap() > later);
    }
}

#[test]
fn what_cannot_be_restored_changes_nothing() {
    let (old, new) = (Sandbox::new(), Sandbox::new());
    old.shell("headlet run -c 'echo old' && headlet backup copy").ok();
    new.shell(&format!("cp {} copy; head -c 9000 copy >cut; echo text >text", old.quoted("copy"))).ok();
    let id = new.submit(&["-c", &format!("echo new; {UNTIL_GO}")]);
    for file in ["cut", "text"] {
        new.headlet(&["restore", file]).refused(&["damaged"]);
    }
    new.headlet(&["restore", "copy"]).refused(&["unfinished jobs have ids"]);
    new.shell("headlet backup $HEADLET_HOME/headlet.db").refused(&["elsewhere"]);
    new.write("go", "");
    assert_ended(&new.wait(&id), "succeeded", 0);

    new.headlet(&["restore", "copy"]).ok();
    assert_contains(&new.status(&id).to_string(), "echo old");
    assert_eq!(new.shell("cat $HEADLET_HOME/before-restore-*/1.log").ok(), "new\n");
}
