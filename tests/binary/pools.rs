//! Pools: workers that are prepared once, and the jobs that run on them.

use crate::harness::*;

const SETUP: &str = "echo $HEADLET_REPLICA_ID >> setups; fixture linger daemon-$HEADLET_REPLICA_ID &";

fn apply(sandbox: &Sandbox, pool: &str, rest: &str) {
    sandbox.write("pool.yaml", format!("pool: {{{pool}}}\nsetup: {SETUP}\n{rest}"));
    assert_eq!(sandbox.headlet(&["pool", "apply", "pool.yaml", "--name", "p"]).ok(), "");
}

fn await_pool(sandbox: &Sandbox, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    awaited(what, || Some(sandbox.headlet(&["pool", "status", "p", "--json"]).json()).filter(&holds))
}

fn hold(sandbox: &Sandbox, name: &str) -> String {
    sandbox.submit(&["--pool", "p", "-c", &format!("echo $HEADLET_REPLICA_ID > {name}.on; fixture await {name}")])
}

#[test]
fn a_file_is_started_only_as_what_it_is() {
    let sandbox = Sandbox::new();
    sandbox.write("pool.yaml", "pool: {workers: 2}\nsetup: 'true'");
    sandbox.write("service.yaml", "service: {readiness_probe: /}\nrun: 'true'");
    assert_eq!(sandbox.headlet(&["check", "pool.yaml", "--json"]).json()["service"]["scaling"]["max"], 2);
    sandbox.headlet(&["serve", "up", "pool.yaml", "--name", "p"]).refused(&["headlet pool apply pool.yaml"]);
    sandbox.headlet(&["pool", "apply", "service.yaml", "--name", "s"]).refused(&["headlet serve up service.yaml"]);
}

#[test]
fn jobs_run_in_order_on_a_prepared_worker_and_leave_it_clean() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    apply(&sandbox, "workers: 1", "resources: {accelerators: 1, cpus: 4}\nenvs: {MODEL: m}");
    let first = hold(&sandbox, "first");
    let script = "echo $HEADLET_ARRAY_INDEX $MODEL $CUDA_VISIBLE_DEVICES >> runs
        (setsid fixture linger left-$HEADLET_ARRAY_INDEX &); fixture await left-$HEADLET_ARRAY_INDEX.pid";
    let array = sandbox.submit(&["--pool", "p", "--array", "1-3", "-c", script]);
    assert_reason(&sandbox.status(&array), "a worker of the pool p");
    await_pool(&sandbox, "its job", |pool| pool["replicas"][0]["used_by"] == first.as_str());
    sandbox.headlet(&["pool", "down", "p"]).refused(&["2 unfinished jobs", "--cancel"]);
    sandbox.headlet(&["submit", "--pool", "p", "--gpus", "2", "--", "true"]).refused(&["workers have"]);
    sandbox.headlet(&["submit", "--pool", "q", "--", "true"]).refused(&["no pool"]);

    sandbox.release("first");
    assert_ended(&sandbox.wait(&array), "succeeded", 0);
    assert_eq!((sandbox.read("runs"), sandbox.read("setups")), ("1 m 0\n2 m 0\n3 m 0\n".into(), "1\n".into()));
    for index in 1..=3 {
        sandbox.process(&format!("left-{index}")).assert_gone();
    }
    let daemon = sandbox.process("daemon-1");
    assert!(daemon.is_alive());
    let last = hold(&sandbox, "last");
    sandbox.headlet(&["pool", "down", "p", "--cancel"]).ok();
    daemon.assert_gone();
    assert_eq!(sandbox.wait(&last)["state"], "cancelled");
}

#[test]
fn a_dead_workers_resources_stay_with_its_job_and_then_go_to_its_replacement() {
    let sandbox = Sandbox::new();
    apply(&sandbox, "workers: 1", "resources: {cpus: 4}");
    let [first, second] = ["a", "b"].map(|name| hold(&sandbox, name));
    sandbox.await_text("a.on", "1\n");
    sandbox.kill(sandbox.worker_of("1"));
    await_pool(&sandbox, "a replacement", |pool| pool["replicas"][1]["job"].is_number());
    sandbox.kill_agent();
    assert_eq!([sandbox.state_of(&first), sandbox.state_of(&second)], ["running", "pending"]);
    assert_eq!((sandbox.read("setups").as_str(), &sandbox.info()["load"]["free_cpus"]), ("1\n", &json!(0)));
    sandbox.release("a");
    sandbox.await_text("b.on", "2\n");
}

#[test]
fn a_busy_worker_outlasts_a_restart_and_an_update() {
    let sandbox = Sandbox::new();
    apply(&sandbox, "workers: 1", "");
    let busy = hold(&sandbox, "a");
    sandbox.await_text("a.on", "1\n");
    sandbox.kill_agent();
    let next = hold(&sandbox, "b");
    assert_eq!(sandbox.state_of(&next), "pending");
    let update = sandbox.start(&["pool", "apply", "pool.yaml", "--name", "p"]);
    sandbox.await_text("b.on", "2\n");
    assert!(sandbox.process("daemon-1").is_alive());
    sandbox.release("a");
    update.finish().ok();
    assert_ended(&sandbox.wait(&busy), "succeeded", 0);
    sandbox.process("daemon-1").assert_gone();
}

#[test]
fn the_size_follows_the_queue_and_jobs_run_in_the_pools_workdir() {
    let sandbox = Sandbox::new();
    sandbox.write("project/data", "prepared\n");
    apply(
        &sandbox,
        "min_workers: 0, max_workers: 2, upscale_delay_seconds: 0, downscale_delay_seconds: 0",
        "workdir: project",
    );
    let array = sandbox.submit(&[
        "--pool",
        "p",
        "--array",
        "1-3",
        "-c",
        &format!("cat data; fixture await {}", sandbox.quoted("go")),
    ]);
    sandbox.await_job(&array, |job| job["members"]["running"] == 2);
    sandbox.release("go");
    assert_eq!(
        (sandbox.wait(&array)["state"].as_str(), sandbox.log(&array)),
        (Some("succeeded"), "prepared\n".repeat(3))
    );
    await_pool(&sandbox, "no worker", |pool| pool["state"] == "idle" && list(&pool["replicas"]).is_empty());
}

#[test]
fn a_pools_workers_leave_out_its_run() {
    let sandbox = Sandbox::new();
    for setup in ["setup: touch prepared\n", ""] {
        sandbox.write("pool.yaml", format!("pool: {{workers: 1}}\n{setup}run: touch ran"));
        assert_contains(&sandbox.headlet(&["check", "pool.yaml"]).exits(0).stderr, "--pool NAME");
        assert_contains(&sandbox.headlet(&["pool", "apply", "pool.yaml", "--name", "p"]).exits(0).stderr, "`run`");
        assert_eq!(sandbox.headlet(&["run", "--pool", "p", "--", "ls"]).ok(), "pool.yaml\nprepared\n");
    }
    sandbox.headlet(&["run", "--pool", "p", "pool.yaml"]).ok();
    assert!(sandbox.exists("ran"));
}

#[test]
fn a_waiting_job_gets_the_pools_newest_variables_and_can_be_run_again() {
    let sandbox = Sandbox::new();
    apply(&sandbox, "workers: 1", "envs: {MODEL: old, DROPPED: old}\nsecrets: {TOKEN: old}");
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--pool", "p", "-c", "echo $MODEL $TOKEN ${DROPPED-unset} >> seen"]);
    let busy = sandbox.submit(&["--pool", "p", "--priority", "9", "--", "fixture", "await", "go"]);
    sandbox.headlet(&["resume"]).ok();
    sandbox.await_state(&busy, "running");
    sandbox.write("pool.yaml", "pool: {workers: 1}\nenvs: {MODEL: new}\nsecrets: {TOKEN: new}");
    let update = sandbox.start(&["pool", "apply", "pool.yaml", "--name", "p"]);
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    sandbox.release("go");
    update.finish().ok();
    sandbox.kill_agent();

    let again = sandbox.headlet(&["rerun", &id]).ok();

    assert_ended(&sandbox.wait(again.trim()), "succeeded", 0);
    assert_eq!(sandbox.read("seen"), "new new unset\n".repeat(2));
}

#[test]
fn a_hook_has_the_pools_secrets_even_once_the_pool_has_gone() {
    let sandbox = Sandbox::new();
    apply(&sandbox, "workers: 1", "secrets: {TOKEN: of-the-pool}");
    let hook = "fixture await go; echo $TOKEN >told";
    sandbox.headlet(&["run", "--pool", "p", "--on-end", hook, "--", "true"]).ok();
    sandbox.headlet(&["pool", "down", "p"]).ok();
    sandbox.shut_down();
    sandbox.release("go");
    sandbox.ensure_agent();
    sandbox.await_text("told", "of-the-pool\n");
    eventually("the erasing", || sandbox.shell("grep -rl of-the-pool $HEADLET_HOME").stdout.is_empty());
}

#[test]
fn a_job_that_needs_another_kind_of_gpu_is_refused_or_takes_its_fallback() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0=A100,1=V100");
    apply(&sandbox, "workers: 1", "resources: {accelerators: V100}");
    sandbox.headlet(&["submit", "--pool", "p", "--gpus", "A100", "--", "true"]).refused(&["A100", "V100"]);
    sandbox.write("task.yaml", "resources: {accelerators: [A100, V100]}\nrun: echo $CUDA_VISIBLE_DEVICES");
    assert_eq!(sandbox.headlet(&["run", "--pool", "p", "task.yaml"]).ok(), "1\n");
}
