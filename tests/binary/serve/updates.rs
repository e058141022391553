use super::http::{Answer, Connection, get, under_load};
use super::*;

/// The versions that one client met, in order, given that no request failed.
#[track_caller]
fn versions(answers: &[Answer]) -> Vec<&str> {
    assert!(answers.iter().all(|answer| answer.status == 200), "{:?}", answers.iter().find(|one| one.status != 200));
    let mut versions: Vec<_> = answers.iter().map(|answer| answer.body.split(' ').next().unwrap()).collect();
    versions.dedup();
    versions
}

#[test]
fn no_request_fails_in_a_rolling_or_a_blue_green_update() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    let update = |name, mode| {
        let file = write_service(&sandbox, name, "replicas: 2");
        under_load(&address, || drop(sandbox.headlet(&["serve", "update", "s", &file, "--mode", mode]).ok()))
    };
    for answers in update("b", "rolling") {
        assert_eq!((versions(&answers)[0], versions(&answers).pop()), ("a", Some("b")));
    }
    update("c", "blue-green").iter().for_each(|answers| assert_eq!(versions(answers), ["b", "c"]));
    let status = status(&sandbox);
    assert_eq!((&status["version"], column(&status["replicas"], "state")), (&json!(3), vec!["ready".into(); 2]));
    (1..=4).for_each(|id| sandbox.process(&format!("helper-{id}")).assert_gone());
}

#[test]
fn an_old_replica_finishes_its_request_first() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let mut slow = Connection::to(&address);
    slow.ask("POST", "/hold/slow");
    sandbox.await_file("slow.held");
    let update = sandbox.start(&["serve", "update", "s", &write_service(&sandbox, "b", "replicas: 1")]);
    await_status(&sandbox, "the drain", |status| replica(status, 1)["state"] == "draining");
    assert_eq!(get(&address, "/").body, "b 2");
    sandbox.release("slow");
    assert_eq!(slow.answer().body, "a 1");
    update.finish().ok();
}

#[test]
fn a_version_that_is_never_ready_leaves_the_old_one_serving() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    let file =
        write_service(&sandbox, "broken", "replicas: 2, readiness_probe: {path: /health, initial_delay_seconds: 0.2}");
    let fail =
        || assert_contains(&sandbox.headlet(&["serve", "update", "s", &file]).exits(1).stderr, "version 1 goes on");
    under_load(&address, fail).iter().for_each(|answers| assert_eq!(versions(answers), ["a"]));
    let status = await_status(&sandbox, "the way back", |status| status["settled"] == true);
    assert_eq!([&status["version"], &replica(&status, 1)["version"], &replica(&status, 2)["version"]], [1, 1, 1]);
}

#[test]
fn with_no_room_replicas_are_replaced_in_place_and_it_says_so() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 4");
    let file = write_service(&sandbox, "b", "replicas: 4");
    let update = || assert_contains(&sandbox.headlet(&["serve", "update", "s", &file]).exits(0).stderr, "in place");
    under_load(&address, update).iter().for_each(|answers| assert_eq!(versions(answers).pop(), Some("b")));
}

#[test]
fn of_two_replicas_that_fill_the_machine_one_always_serves() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "2");
    let address = up(&sandbox, "a", "replicas: 2");
    for (name, mode) in [("b", "rolling"), ("c", "blue-green")] {
        let file = write_service(&sandbox, name, "replicas: 2");
        let update = || drop(sandbox.headlet(&["serve", "update", "s", &file, "--mode", mode]).ok());
        for answers in under_load(&address, update) {
            assert_eq!(versions(&answers).pop(), Some(name));
        }
    }
}

#[test]
fn a_pool_that_fills_the_machine_keeps_a_worker_while_a_new_one_is_set_up() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "2");
    sandbox.write("old.yaml", "pool: {workers: 2}\nsetup: 'true'\n");
    sandbox.write("new.yaml", "pool: {workers: 2}\nsetup: touch begun; until [ -e go ]; do sleep 0.01; done\n");
    sandbox.headlet(&["pool", "apply", "old.yaml", "--name", "p"]).ok();
    let update = sandbox.start(&["pool", "apply", "new.yaml", "--name", "p"]);
    sandbox.await_file("begun");
    assert_eq!(sandbox.headlet(&["run", "--pool", "p", "-c", "echo $HEADLET_REPLICA_ID"]).ok(), "1\n");
    sandbox.release("go");
    update.finish().ok();
}

#[test]
fn one_replica_may_have_a_fixed_port() {
    let sandbox = Sandbox::new();
    // Below the ports that headlet hands out, and those of outgoing connections.
    let port = (10_000 + std::process::id() % 5000..)
        .find(|&port| std::net::TcpListener::bind(("0.0.0.0", port as u16)).is_ok());
    let fields = |replicas| format!("replicas: {replicas}, ports: {}", port.unwrap());
    let two = write_service(&sandbox, "a", &fields(2));
    sandbox.headlet(&["serve", "up", &two, "--name", "s"]).refused(&["$HEADLET_PORT", "--replicas 1"]);
    let same = port.unwrap().to_string();
    sandbox.headlet(&["serve", "up", &two, "--name", "s", "--replicas", "1", "--listen", &same]).refused(&["both"]);
    let address = up(&sandbox, "a", &fields(1));
    let updated = sandbox.headlet(&["serve", "update", "s", &write_service(&sandbox, "b", &fields(1))]).exits(0);
    assert_contains(&updated.stderr, "in place");
    assert_eq!((get(&address, "/").body, &replica(&status(&sandbox), 2)["port"]), ("b 2".into(), &json!(port)));
}

#[test]
fn down_cuts_short_a_drain_that_an_update_began() {
    let sandbox = Sandbox::new();
    let mut endless = Connection::to(&up(&sandbox, "a", "replicas: 1"));
    endless.ask("POST", "/hold/endless");
    sandbox.await_file("endless.held");
    let file = write_service(&sandbox, "b", "load_balancer: {stream_timeout_seconds: 3600}");
    sandbox.headlet(&["serve", "update", "s", &file, "--no-wait"]).ok();
    await_status(&sandbox, "the drain", |status| replica(status, 1)["state"] == "draining");
    sandbox.headlet(&["serve", "down", "s"]).ok();
    assert_ne!(endless.answer().status, 200);
}
