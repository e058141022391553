//! CPUs, memory, GPUs and the order of the queue.

use crate::harness::*;

const SHOW_GPUS: &str = r#"echo "[${CUDA_VISIBLE_DEVICES-unset}]""#;

/// Submits a job that runs until `gate` is released.
fn hold(sandbox: &Sandbox, options: &[&str], gate: &str) -> String {
    sandbox.submit(&[options, &["--", "fixture", "await", gate]].concat())
}

fn gpus_of_running_jobs(sandbox: &Sandbox) -> Vec<String> {
    let jobs = sandbox.jobs();
    let mut gpus: Vec<_> = list(&jobs).iter().flat_map(|job| list(&job["gpus"])).map(Value::to_string).collect();
    gpus.sort();
    gpus.iter().map(|id| id.trim_matches('"').into()).collect()
}

#[test]
fn jobs_start_by_priority_then_age() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    sandbox.headlet(&["pause"]).ok();
    for priority in ["0", "5", "0", "-1", "5", "0"] {
        sandbox.submit(&["--priority", priority, "-c", "printf $HEADLET_JOB_ID >> order"]);
    }
    sandbox.headlet(&["priority", "6", "9"]).ok();
    sandbox.kill_agent();
    assert_reason(&sandbox.status("1"), "paused");
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "--all"]).ok();
    assert_eq!(sandbox.read("order"), "625134");
}

#[test]
fn a_waiting_job_says_what_it_waits_for() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    hold(&sandbox, &["--cpus", "3", "--memory", "6GB", "--gpus", "1"], "go");
    for (option, amount, reason) in
        [("--cpus", "2", "2 CPUs (1 free)"), ("--memory", "4GB", "memory"), ("--gpus", "1", "1 GPU")]
    {
        let id = sandbox.submit(&[option, amount, "--", "true"]);
        assert_reason(&sandbox.status(&id), reason);
        assert_contains(&sandbox.headlet(&["status", &id]).ok(), reason);
    }
    sandbox.release("go");
    sandbox.headlet(&["wait", "--all"]).ok();
}

#[test]
fn a_request_that_can_never_fit_is_refused_with_what_the_machine_has() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0=T4,1=T4");
    for [option, amount] in [["--cpus", "5"], ["--memory", "9GB"], ["--gpus", "3"], ["--gpus", "A100:1"]] {
        sandbox.headlet(&["submit", option, amount, "--", "true"]).refused(&["4 CPUs", "2 GPUs (T4)"]);
    }
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn the_pool_does_not_cap_jobs_that_the_scheduler_has_admitted() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1").with("HEADLET_POOL_PROFILE", "deploy");
    let id = sandbox.submit(&["--cpus", "0", "--array", "1-40", "-c", "fixture linger $HEADLET_ARRAY_INDEX"]);
    let running: Vec<_> = (1..=40).map(|index| sandbox.process(&index.to_string())).collect();
    sandbox.headlet(&["cancel", &id]).ok();
    running.into_iter().for_each(Process::assert_gone);
}

#[test]
fn a_job_that_asks_for_no_gpu_sees_none_and_is_told() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1").with("CUDA_VISIBLE_DEVICES", "0,1");
    let run = sandbox.headlet(&["run", "--setup", SHOW_GPUS, "-c", SHOW_GPUS]).exits(0);
    assert_eq!(run.text(), "[unset]\n[]\n");
    assert_contains(&run.stderr, "--gpus");
}

#[test]
fn gpus_are_chosen_by_count_or_model() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "2=T4,5=A100");
    for (request, expected) in [("2", "[2,5]\n"), ("A100", "[5]\n"), ("T4:0.5", "[2]\n")] {
        assert_eq!(sandbox.headlet(&["run", "--gpus", request, "-c", SHOW_GPUS]).ok(), expected);
    }
}

#[test]
fn gpu_ids_are_opaque_and_each_is_handed_out_once() {
    let sandbox = Sandbox::new();
    sandbox.start_agent(&["--gpus", "MIG-aa,MIG-bb"]);
    let ids = [(); 3].map(|()| sandbox.submit(&["--gpus", "1", "-c", "touch $CUDA_VISIBLE_DEVICES; fixture await go"]));
    ["MIG-aa", "MIG-bb"].into_iter().for_each(|gpu| sandbox.await_file(gpu));
    assert_eq!(sandbox.state_of(&ids[2]), "pending");
}

#[test]
fn halves_share_gpus_in_pairs() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    let ids = [(); 5].map(|()| hold(&sandbox, &["--cpus", "0", "--gpus", "0.5"], "go"));
    sandbox.await_state(&ids[3], "running");
    assert_eq!(gpus_of_running_jobs(&sandbox), ["0", "0", "1", "1"]);
    assert_eq!(sandbox.state_of(&ids[4]), "pending");
}

#[test]
fn ten_tenths_fit_one_gpu() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let id = hold(&sandbox, &["--cpus", "0.1", "--gpus", "0.1", "--array", "0-10"], "go");
    let array = sandbox.await_job(&id, |job| job["members"]["running"].as_u64() >= Some(10));
    assert_eq!(array["members"]["pending"], 1);
}

#[test]
fn a_cpu_job_passes_jobs_that_wait_for_a_gpu() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let [_, waiting] = [(); 2].map(|()| hold(&sandbox, &["--gpus", "1"], "go"));
    sandbox.headlet(&["run", "--", "true"]).ok();
    assert_eq!(sandbox.state_of(&waiting), "pending");
}

#[test]
fn a_stream_of_small_jobs_cannot_starve_a_large_one() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "2");
    hold(&sandbox, &[], "go");
    let large = sandbox.submit(&["--cpus", "2", "-c", "echo large >> order"]);
    sandbox.submit(&["--array", "1-100", "-c", "echo small >> order; fixture await go"]);
    sandbox.release("go");
    sandbox.headlet(&["wait", &large]).ok();
    let passed = sandbox.read("order").lines().take_while(|&line| line == "small").count();
    assert!(passed < 50, "{passed} small jobs went first");
}

#[test]
fn detected_capacity_respects_affinity() {
    let mut sandbox = Sandbox::new().without("HEADLET_CPUS");
    let allowed = procfs::process::Process::myself().unwrap().status().unwrap().cpus_allowed_list.unwrap();
    sandbox.wrap(["taskset", "--cpu-list", &allowed[0].0.to_string()]);
    sandbox.start_agent(&[]);
    assert!(sandbox.info()["capacity"]["cpus"].as_f64() <= Some(1.0));
}

#[test]
fn detected_capacity_respects_a_memory_cgroup() {
    let sandbox = require!(Sandbox::new().without("HEADLET_MEMORY").with_memory_limit(512 << 20));
    sandbox.ensure_agent();
    assert!(sandbox.info()["capacity"]["memory"].as_u64() <= Some(512 << 20));
}
