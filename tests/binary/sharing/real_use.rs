//! Use that no reservation shows, and reservations that nothing uses.

use super::Lab;
use crate::harness::*;

/// A second of CPU time.
const BURN: &str = "until read -ra stat </proc/$BASHPID/stat; ((stat[13] + stat[14] >= 100)); do :; done";

/// Each has a job waiting that needs all CPUs. Bob, who loses a tie, has had a job that reserved one.
fn bob_goes_first(lab: &Lab) -> bool {
    lab.root.shell("headlet pause && install -m 666 /dev/null order").ok();
    let ids = [&lab.alice, &lab.bob].map(|user| user.submit(&["--cpus", "4", "-c", "id -un >>order"]));
    lab.root.shell(&format!("headlet resume && headlet wait {}", ids.join(" "))).ok();
    lab.root.read("order") == "bob\nalice\n"
}

#[test]
fn cpu_time_beyond_a_reservation_counts_towards_the_share_and_in_usage() {
    let lab = require!(Lab::new());
    lab.bob.headlet(&["run", "--cpus", "0.1", "--", "true"]).ok();
    lab.alice.headlet(&["run", "--cpus", "0", "-c", BURN]).ok();

    let usage = lab.carol.headlet(&["usage", "--user", "alice", "--json"]).json();
    assert!(usage[0]["cpu_seconds"].as_f64() >= Some(0.99), "{usage}");
    assert!(bob_goes_first(&lab));
}

#[test]
fn it_counts_while_the_job_still_runs() {
    let lab = require!(Lab::new());
    lab.bob.headlet(&["run", "--cpus", "0.1", "--", "true"]).ok();
    lab.alice.submit(&["--cpus", "0", "-c", &format!("{BURN}; fixture linger burnt")]);
    lab.root.process("burnt");
    let readings = || {
        let info = lab.root.info();
        list(&info["events"]).iter().find(|event| event["name"] == "metering").unwrap()["runs"].as_u64().unwrap()
    };
    let before = readings();
    eventually("a whole reading", || readings() >= before + 2);

    assert!(bob_goes_first(&lab));
}

#[test]
fn an_idle_pool_gives_up_what_another_users_job_needs_until_it_has_work() {
    let lab = require!(Lab::with(&[("HEADLET_GPUS", "0,1"), ("HEADLET_USER_TIMEOUT", "3s")]));
    lab.root.write("pool.yaml", "pool: {workers: 2}\nresources: {accelerators: 1}\nsetup: 'true'");
    lab.alice.headlet(&["pool", "apply", "pool.yaml", "--name", "p"]).ok();
    let pool = || lab.alice.headlet(&["pool", "status", "p", "--json"]).json();

    lab.bob.headlet(&["run", "--gpus", "1", "--", "true"]).ok();
    assert_eq!([&pool()["ready"], &pool()["target"]], [1, 1]);
    assert_reason(&pool(), "1 idle worker gave way");

    lab.bob.headlet(&["run", "--gpus", "2", "--", "true"]).ok();
    assert_eq!(pool()["state"], "idle");

    lab.alice.headlet(&["run", "--pool", "p", "--", "true"]).ok();
    eventually("both workers", || pool()["ready"] == 2);
}
