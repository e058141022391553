//! Changes of size, starts from zero, and who gets a dead replica's place.

use super::http::{Connection, get, under_load};
use super::*;

/// A service whose replicas listen only once `go` is released.
fn up_slowly(sandbox: &Sandbox, fields: &str) -> String {
    let run = format!("fixture await go; exec {} a", SERVER.display());
    sandbox.write("slow.yaml", format!("service: {{{fields}}}\nrun: {run}"));
    let printed = sandbox.headlet(&["serve", "up", "slow.yaml", "--name", "s", "--no-wait"]).ok();
    printed.trim_end().strip_prefix("http://").unwrap().into()
}

#[test]
fn scale_restarts_nothing_and_updates_keep_the_count() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let first = server(&sandbox, 1);
    let size = || ["version", "ready", "scaled_to"].map(|field| status(&sandbox)[field].as_u64());
    let answers = under_load(&address, || {
        for count in [3, 2] {
            sandbox.headlet(&["serve", "scale", "s", &count.to_string()]).ok();
            assert_eq!(size(), [Some(1), Some(count), Some(count)]);
        }
    });
    assert!(first.is_alive() && answers.iter().flatten().all(|answer| answer.status == 200));

    sandbox.kill_agent();
    assert_contains(&sandbox.headlet(&["serve", "update", "s", "a.yaml"]).exits(0).stderr, "stays scaled to 2");
    assert_eq!(size(), [Some(2), Some(2), Some(2)]);
    sandbox.headlet(&["serve", "scale", "s", "--reset"]).ok();
    assert_eq!(size(), [Some(2), Some(1), None]);

    sandbox.headlet(&["serve", "scale", "s", "0"]).ok();
    assert_contains(&get(&address, "/").body, "has been scaled to zero");
    sandbox.headlet(&["serve", "update", "s", "a.yaml", "--replicas", "1"]).ok();
    assert_eq!(size(), [Some(3), Some(1), None]);
}

#[test]
fn a_size_that_cannot_be_had_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("pool.yaml", "pool: {workers: 1}");
    sandbox.headlet(&["pool", "apply", "pool.yaml", "--name", "s"]).ok();
    sandbox.headlet(&["pool", "scale", "s", "5"]).refused(&["5 replicas", "4 CPUs"]);
    sandbox.headlet(&["pool", "scale", "s", "5000"]).refused(&["1000"]);
    sandbox.headlet(&["pool", "scale", "other", "1"]).refused(&["other"]);
    sandbox.headlet(&["pool", "scale", "s", "3"]).ok();
    let larger = ["pool", "apply", "pool.yaml", "--name", "s", "--cpus", "2"];
    sandbox.headlet(&larger).refused(&["scaled to 3", "--replicas"]);
    assert_eq!([&status(&sandbox)["version"], &status(&sandbox)["ready"]], [1, 3]);
}

#[test]
fn a_request_waits_for_a_start_from_zero_even_if_it_came_while_no_agent_ran() {
    let sandbox = Sandbox::new();
    let policy = "min_replicas: 0, max_replicas: 1, target_qps_per_replica: 1";
    let mut first = Connection::to(&up_slowly(&sandbox, &format!("replica_policy: {{{policy}}}")));
    balancer(&sandbox);
    sandbox.kill_agent();
    first.ask("POST", "/");
    let loading = await_status(&sandbox, "a probe", |status| {
        replica(status, 1)["state"] == "starting" && replica(status, 1)["reason"].is_string()
    });
    assert_reason(replica(&loading, 1), "still starting: it is not listening on its HEADLET_PORT");
    sandbox.release("go");
    assert_eq!(first.answer().body, "a 1");
}

#[test]
fn the_wait_for_a_first_replica_is_bounded() {
    let sandbox = Sandbox::new();
    let refusal = get(&up_slowly(&sandbox, "load_balancer: {start_wait_seconds: 0.2}"), "/");
    assert_eq!(refusal.status, 503);
    assert_contains(&refusal.head, "retry-after");
}

#[test]
fn a_crashed_replicas_gpu_goes_to_its_replacement_and_not_to_a_queued_job() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let file = write_service(&sandbox, "a", "replicas: 1");
    sandbox.headlet(&["serve", "up", &file, "--name", "s", "--gpus", "1"]).ok();
    let queued = sandbox.submit(&["--gpus", "1", "--priority", "100", "--", "true"]);
    for (id, is_seen) in [(1, true), (2, false)] {
        let crashing = server(&sandbox, id);
        if !is_seen {
            sandbox.kill_agent();
        }
        sandbox.kill(crashing);
        await_status(&sandbox, "a replacement", |status| replica(status, id + 1)["state"] == "ready");
        assert_eq!(sandbox.state_of(&queued), "pending");
    }
    sandbox.headlet(&["serve", "scale", "s", "0"]).ok();
    assert_ended(&sandbox.wait(&queued), "succeeded", 0);
}
