//! Shares, caps, and what keeps one user from using up the agent.

use super::Lab;
use crate::harness::*;

#[test]
fn one_job_does_not_wait_behind_a_colleagues_forty_whatever_their_priority() {
    let lab = require!(Lab::new());
    lab.root.shell("install -m 666 /dev/null order").ok();
    let script = "fixture await go; id -un >>order";
    let many = lab.alice.submit(&["--cpus", "4", "--priority", "100", "--array", "1-40", "-c", script]);
    lab.alice.await_state(&many, "running");
    lab.bob.submit(&["--cpus", "4", "-c", script]);
    assert_reason(&lab.alice.status(&format!("{many}.2")), "by fair share bob goes first");

    lab.root.release("go");

    lab.root.headlet(&["wait", "--everyone"]).ok();
    assert!(lab.root.read("order").starts_with("alice\nbob\nalice\n"));
}

#[test]
fn a_cap_holds_a_user_back_and_only_preemptible_jobs_go_beyond_it() {
    let settings = [("HEADLET_GPUS", "0,1"), ("HEADLET_USER_GPUS", "1"), ("HEADLET_USER_TIMEOUT", "1h")];
    let lab = require!(Lab::with(&settings));
    lab.alice.headlet(&["submit", "--gpus", "2", "--", "true"]).refused(&["the cap is 1 GPU"]);
    lab.alice.headlet(&["submit", "--timeout", "2h", "--", "true"]).refused(&["1h", "--preemptible"]);
    lab.alice.submit(&["--gpus", "1", "--", "fixture", "linger", "first"]);
    let second = lab.alice.submit(&["--gpus", "1", "--", "true"]);
    assert_reason(&lab.alice.status(&second), "at a cap");
    lab.alice.submit(&["--gpus", "1", "--preemptible", "--", "fixture", "linger", "beyond"]);
    let (first, beyond) = (lab.root.process("first"), lab.root.process("beyond"));

    lab.bob.headlet(&["run", "--gpus", "1", "--", "true"]).ok();

    beyond.assert_gone();
    assert!(first.is_alive() && lab.alice.state_of(&second) == "pending");
}

#[test]
fn many_ranges_do_not_get_around_the_limit_of_one_cancel() {
    let lab = require!(Lab::new());
    lab.carol.headlet(&["pause"]).ok();
    let id = lab.alice.submit(&["--array", "0-19999", "--", "true"]);
    let thousands = Vec::from_iter((0..11).map(|thousand| format!("{id}.{}-{thousand}999", thousand * 1000)));
    let cancel = Vec::from_iter(["cancel"].into_iter().chain(thousands.iter().map(String::as_str)));
    lab.alice.headlet(&cancel).refused(&["is 11000", "join some"]);
    assert_eq!(lab.alice.status(&id)["members"]["pending"], 20000);

    lab.alice.headlet(&["cancel", &format!("{id}.0-10999")]).ok();
    assert_eq!(lab.alice.status(&id)["members"]["cancelled"], 11000);
}

#[test]
fn one_user_cannot_fill_the_queue() {
    let lab = require!(Lab::with(&[("HEADLET_USER_QUEUE", "2")]));
    lab.carol.headlet(&["pause"]).ok();
    lab.alice.shell("headlet submit -- true && headlet submit -- true").ok();
    lab.alice.headlet(&["submit", "--", "true"]).refused(&["2 unfinished jobs"]);
    lab.bob.submit(&["--", "true"]);
}

#[test]
fn one_user_cannot_fill_the_disk_and_the_count_outlasts_the_agent() {
    let lab = require!(Lab::with(&[("HEADLET_USER_DISK", "1MB")]));
    let flood = "for turn in {1..40}; do headlet wait $(headlet submit -c 'yes | head -c 3000000') || break; done";
    lab.alice.shell(flood).ok();
    let kibibytes: u64 = lab.root.shell("du -sk ../state/logs | cut -f1").ok().trim().parse().unwrap();
    assert!(kibibytes < 2048, "{kibibytes} KiB");
    lab.root.kill_agent();
    lab.root.start_agent(&["--shared"]);

    lab.alice.headlet(&["submit", "--", "true"]).refused(&["headlet prune"]);
    lab.bob.headlet(&["run", "--", "true"]).ok();
    lab.alice.shell("headlet prune --yes && headlet run -- true").ok();
}

#[test]
fn one_user_cannot_take_every_connection() {
    let lab = require!(Lab::with(&[("HEADLET_MAX_CONNECTIONS", "16")]));
    let id = lab.alice.submit(&["-c", "echo up; fixture await go"]);
    let followers = [(); 2].map(|()| {
        let follower = lab.alice.start(&["logs", "--follow", &id]);
        follower.await_output("up\n");
        follower
    });
    lab.alice.headlet(&["queue"]).refused(&["2 connections"]);
    lab.bob.headlet(&["run", "--", "true"]).ok();
    lab.root.release("go");
    for follower in followers {
        follower.finish().ok();
    }
}

#[test]
fn a_job_that_a_lowered_cap_has_stranded_says_so() {
    let mut lab = require!(Lab::with(&[("HEADLET_GPUS", "0,1")]));
    lab.root.headlet(&["pause"]).ok();
    let id = lab.alice.submit(&["--gpus", "2", "--", "true"]);
    lab.root.kill_agent();
    lab.root.set("HEADLET_USER_GPUS", "1");
    lab.root.start_agent(&["--shared"]);
    lab.root.headlet(&["resume"]).ok();
    assert_reason(&lab.alice.status(&id), "it can no longer start");
}

#[test]
fn a_user_cancels_and_prunes_after_a_restart_on_a_full_disk() {
    let lab = require!(Lab::new());
    lab.root.kill_agent();
    lab.root.shell("mount -t tmpfs -o size=8m,mode=700 tmpfs $HEADLET_HOME").ok();
    lab.root.start_agent(&["--shared"]);
    lab.root.headlet(&["pause"]).ok();
    let id = lab.alice.submit(&["--", "true"]);
    lab.root.kill_agent();
    lab.root.shell("rm -f $HEADLET_HOME/workers/*; cat /dev/zero >$HEADLET_HOME/filler").exits(1);
    lab.root.start_agent(&["--shared"]);

    lab.alice.headlet(&["cancel", &id]).ok();
    lab.alice.headlet(&["prune", "--yes", "--snapshots"]).ok();

    lab.root.shell("rm $HEADLET_HOME/filler && headlet resume").ok();
    assert_eq!(lab.alice.headlet(&["run", "--", "echo", "again"]).ok(), "again\n");
}
