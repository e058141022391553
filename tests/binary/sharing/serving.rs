//! One user's service among the others' jobs.

use super::Lab;
use crate::harness::*;
use crate::serve::{SERVER, balancer, http};

/// Starts Alice's service `s`, and returns its address.
pub(super) fn up(lab: &Lab, resources: &str) -> String {
    lab.root.shell(&format!("cp {} ../bin/server", SERVER.display())).ok();
    let run = "echo $$ >replica-$HEADLET_REPLICA_ID.pid; exec server a";
    lab.root.write("s.yaml", format!("service: {{replicas: 1}}\nresources: {{{resources}}}\nrun: {run}"));
    lab.alice.headlet(&["serve", "up", "s.yaml", "--name", "s"]).ok().trim_end().replace("http://", "")
}

#[test]
fn a_balancer_runs_as_its_owner_who_can_end_it_and_no_more() {
    let lab = require!(Lab::new());
    let address = up(&lab, "cpus: 1");
    let first = balancer(&lab.alice);
    let ids = procfs::process::Process::new(first.pid).unwrap().status().unwrap();
    assert_eq!([ids.ruid, ids.euid, ids.suid, ids.rgid], [2001; 4]);
    for attempt in [format!("ls /proc/{}/fd", first.pid), format!("ls {}/balancers", lab.root.state().display())] {
        assert_contains(&lab.alice.shell(&attempt).stderr, "denied");
    }
    lab.bob.shell(&format!("kill {}", first.pid)).exits(1);

    lab.root.kill_agent();
    assert_eq!(http::get(&address, "/").body, "a 1");
    lab.root.start_agent(&["--shared"]);
    assert_eq!(balancer(&lab.alice), first);

    lab.alice.shell(&format!("kill {}", first.pid)).ok();
    first.await_end();
    assert_eq!(http::get(&address, "/").body, "a 1");
    let second = balancer(&lab.alice);
    lab.alice.headlet(&["serve", "down", "s"]).ok();
    second.assert_gone();
}

#[test]
fn a_replacement_gets_its_gpu_back_whoever_is_first_by_fair_share() {
    let lab = require!(Lab::with(&[("HEADLET_GPUS", "0"), ("HEADLET_USER_GPUS", "1")]));
    up(&lab, "accelerators: 1");
    let queued = lab.bob.submit(&["--gpus", "1", "--", "true"]);
    lab.root.kill(lab.root.process("replica-1"));
    lab.root.process("replica-2");
    assert_eq!(lab.bob.state_of(&queued), "pending");
    lab.alice.headlet(&["serve", "down", "s"]).ok();
    assert_ended(&lab.bob.wait(&queued), "succeeded", 0);
}
