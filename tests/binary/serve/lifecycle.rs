use std::net::TcpStream;

use super::http::{get, under_load};
use super::*;

#[test]
fn down_leaves_no_process_and_no_open_port() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    eventually("both logs", || sandbox.headlet(&["serve", "logs", "s"]).ok() == "[1] a is up\n[2] a is up\n");
    let follower = sandbox.start(&["serve", "logs", "s", "--follow", "--tail", "0"]);
    eventually("the follower", || follower.process().open_files() > 3);
    let processes =
        [server(&sandbox, 1), server(&sandbox, 2), sandbox.process("helper-1"), sandbox.process("helper-2")];
    sandbox.headlet(&["serve", "up", "a.yaml", "--name", "s"]).refused(&["exists", "serve update"]);
    sandbox.headlet(&["cancel", "--all"]).ok();
    sandbox.headlet(&["wait", "--all"]).ok();
    assert_eq!(status(&sandbox)["ready"], 2);

    sandbox.headlet(&["serve", "down", "s"]).ok();
    processes.into_iter().for_each(Process::assert_gone);
    assert!(TcpStream::connect(&address).is_err());
    follower.finish();
    sandbox.headlet(&["serve", "status", "s"]).refused(&["no service"]);
    assert_eq!(sandbox.info()["load"]["free_cpus"], 4);
}

#[test]
fn replicas_are_adopted_and_the_endpoint_stays() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    let before = [1, 2].map(|id| server(&sandbox, id));
    sandbox.kill_agent();
    assert_eq!(status(&sandbox)["endpoint"], format!("http://{address}"));
    assert_eq!(get(&address, "/").status, 200);
    assert!(before.iter().all(|server| server.is_alive()) && list(&sandbox.jobs()).len() == 2);

    sandbox.kill_agent();
    sandbox.kill(before[0]);
    await_status(&sandbox, "a replacement", |status| replica(status, 3)["state"] == "ready");
    sandbox.headlet(&["serve", "down", "s", "--replica", "2"]).ok();
    await_status(&sandbox, "another", |status| replica(status, 4)["state"] == "ready" && status["settled"] == true);
    before[1].assert_gone();
}

#[test]
fn a_replica_that_fails_its_probes_leaves_the_rotation() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    sandbox.release("sick-1");
    await_status(&sandbox, "the probe", |status| replica(status, 1)["state"] == "not_ready");
    let refusal = get(&address, "/");
    assert_eq!(refusal.status, 503);
    assert_contains(&refusal.body, "no replica of the service s is ready");
    std::fs::remove_file(sandbox.path("sick-1")).unwrap();
    eventually("its return", || get(&address, "/").body == "a 1");
}

#[test]
fn a_replica_that_hangs_is_replaced() {
    let sandbox = Sandbox::new();
    let probe = "{path: /health, timeout_seconds: 1, endpoint_probe_interval_seconds: 0.2, consecutive_failure_threshold_timeout: 0.6}";
    up(&sandbox, "a", &format!("replicas: 1, readiness_probe: {probe}"));
    let hung = server(&sandbox, 1);
    sandbox.signal(hung, Signal::SIGSTOP);
    let status =
        await_status(&sandbox, "its end", |status| replica(status, 1)["state"] == "failed" && status["ready"] == 1);
    assert_reason(replica(&status, 1), "no answer within 1s");
    hung.assert_gone();
}

#[test]
fn a_probe_has_a_body_and_headers_and_secrets_go_with_the_service() {
    let sandbox = Sandbox::new();
    let probe = "{path: /secret, post_data: {n: 1}, headers: {Authorization: Bearer $TOKEN}}";
    let file = write_service(&sandbox, "a", &format!("readiness_probe: {probe}"));
    sandbox.headlet(&["serve", "up", &file, "--name", "s", "--secret", "TOKEN=s3cret"]).ok();
    sandbox.headlet(&["serve", "down", "s"]).ok();
    sandbox.shell("grep -r s3cret $HEADLET_HOME").exits(1);
}

#[test]
fn check_shows_a_probe_with_its_secrets_as_their_names() {
    let sandbox = Sandbox::new();
    let probe = "{path: $WHERE, post_data: {model: $MODEL, key: $TOKEN}, headers: {Authorization: Bearer $TOKEN}}";
    let file = write_service(&sandbox, "a", &format!("readiness_probe: {probe}"));
    let variables = ["--env", "MODEL=m", "--secret", "TOKEN=s3cret", "--secret", "WHERE=/s3cret"];
    let checked = sandbox.headlet(&[&["check", &file, "--json"][..], &variables].concat()).json();
    let probe = &checked["service"]["probe"];
    assert_eq!([&probe["path"], &probe["headers"][0][1]], ["/$WHERE", "Bearer $TOKEN"]);
    assert_contains(probe["body"].as_str().unwrap(), r#""model":"m""#);
    assert_eq!(probe["patience_seconds"].as_f64(), Some(180.0));
    assert!(!checked.to_string().contains("s3cret"));
}

#[test]
fn a_service_that_keeps_failing_says_why_and_no_longer_keeps_the_machine_up() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.yaml", "service: {readiness_probe: /}\nrun: echo out of cheese; exit 3");
    sandbox.headlet(&["autostop", "--idle", "1h", "--wait-for", "jobs", "--stop-command", "false"]).ok();
    let failed = sandbox.headlet(&["serve", "up", "bad.yaml", "--name", "s"]).exits(1);
    ["| out of cheese", "exited with code 3", "headlet logs 4"]
        .iter()
        .for_each(|part| assert_contains(&failed.stderr, part));
    assert_eq!(status(&sandbox)["state"], "failed");
    eventually("the countdown", || sandbox.info()["autostop"]["kept_awake_by"].is_null());
    sandbox.headlet(&["serve", "update", "s", &write_service(&sandbox, "a", "replicas: 0")]).ok();
    assert_eq!(sandbox.info()["autostop"]["kept_awake_by"], "1 service");
}

#[test]
fn the_size_follows_the_load() {
    let sandbox = Sandbox::new();
    let policy = "min_replicas: 1, max_replicas: 3, target_qps_per_replica: 2, upscale_delay_seconds: 0, downscale_delay_seconds: 0";
    let address = up(&sandbox, "a", &format!("replica_policy: {{{policy}}}"));
    let answers = under_load(&address, || drop(await_status(&sandbox, "three", |status| status["ready"] == 3)));
    assert!(answers.iter().flatten().all(|answer| answer.status == 200));
    await_status(&sandbox, "one", |status| list(&status["replicas"]).len() == 1);
}

#[test]
fn a_job_that_cannot_fit_beside_a_service_holds_up_no_other() {
    let sandbox = Sandbox::new();
    up(&sandbox, "a", "replicas: 1");
    let large = sandbox.submit(&["--cpus", "4", "--priority", "5", "--", "true"]);
    sandbox.headlet(&["run", "--array", "1-20", "--", "true"]).ok();
    sandbox.headlet(&["serve", "down", "s"]).ok();
    assert_ended(&sandbox.wait(&large), "succeeded", 0);
}

#[test]
fn up_says_what_a_slow_replica_has_yet_to_do() {
    let sandbox = Sandbox::new();
    let run = format!("fixture await go; exec {}", SERVER.display());
    sandbox.write("slow.yaml", format!("service: {{readiness_probe: /}}\nrun: {run}"));
    let up = sandbox.start(&["serve", "up", "slow.yaml", "--name", "s"]);
    eventually("the note", || {
        up.stderr().contains("replica 1 is still starting: it is not listening on its HEADLET_PORT")
    });
    sandbox.release("go");
    up.finish().ok();
}
