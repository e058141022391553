//! The agent's side of gang jobs, with a script for a driver. `tests/cluster` has the real Ray.

use crate::harness::*;

/// `run` waits for `placed-N`, and `settle` for `settled`. Both note that they were called.
const DRIVER: &str = r#"
field() { [[ $HEADLET_PLAN_000 =~ \"$1\":\"([^\"]*) ]] && echo "${BASH_REMATCH[1]}"; }
report() { echo "$1" > "$(field report)"; kill -USR1 $PPID; }
cd "$HOME/../work"
case $2 in
survey) echo '{"nodes": [{"name": "a", "resources": {"CPU": 2}}, {"name": "b", "resources": {"CPU": 2}}], "pools": [], "has_operator": false}';;
claim) touch "$(field state)"; fixture await claimed; report '{"gpus": ["7"]}';;
run) touch "$(field state)"; job=$(field HEADLET_JOB_ID); fixture await placed-$job
  report '{"phase": "Run", "ranks": [{"rank": 0, "address": "a"}, {"rank": 1, "address": "b", "exit_code": 0}]}'
  exec fixture linger driver-$job;;
settle) echo "settle$HEADLET_FORCED" >> calls; [ "$HEADLET_FORCED" ] || fixture await settled
  rm "$(field state)"; report '{"warning": "cannot reach b"}';;
esac"#;

fn with_ray() -> Sandbox {
    let sandbox = Sandbox::new().with("HEADLET_RAY", "auto").with("HEADLET_GPUS", "0");
    let python = sandbox.write_program("python", DRIVER);
    sandbox.with("HEADLET_RAY_PYTHON", python)
}

fn running_gang(sandbox: &Sandbox) -> String {
    let id = sandbox.submit(&["--nodes", "2", "--", "true"]);
    sandbox.release(&format!("placed-{id}"));
    sandbox.await_state(&id, "running");
    id
}

#[test]
fn a_gang_is_refused_without_ray_or_without_enough_nodes() {
    Sandbox::new().headlet(&["submit", "--nodes", "2", "--", "true"]).refused(&["2 nodes", "--ray"]);
    with_ray().headlet(&["submit", "--nodes", "3", "--", "true"]).refused(&["only 2 of the 3 nodes"]);
}

#[test]
fn gangs_wait_for_ray_one_at_a_time_and_through_a_restart() {
    let sandbox = with_ray();
    sandbox.release("settled");
    let [first, second] = [(); 2].map(|()| sandbox.submit(&["--nodes", "2", "--cpus", "2", "--", "true"]));
    sandbox.await_job(&first, |job| job["pid"].is_number());
    sandbox.kill_agent();
    assert_reason(&sandbox.status(&first), "waiting for Ray to free 2 nodes");
    assert_reason(&sandbox.status(&second), "an earlier gang");
    assert_eq!(sandbox.info()["load"]["free_cpus"], 4);
    sandbox.release("placed-1");
    assert_eq!(sandbox.await_job(&first, |job| job["ranks"][1]["address"] == "b")["state"], "running");
    sandbox.await_job(&second, |job| job["pid"].is_number() && job["state"] == "pending");
}

#[test]
fn a_gang_is_not_final_until_its_ranks_are_settled_even_if_its_driver_or_worker_is_killed() {
    for kills_worker in [false, true] {
        let sandbox = with_ray();
        let id = running_gang(&sandbox);
        sandbox.kill(if kills_worker { sandbox.worker_of(&id) } else { sandbox.process("driver-1") });
        sandbox.await_text("calls", "settle\n");
        assert_eq!(sandbox.state_of(&id), "running");
        sandbox.release("settled");
        assert_eq!(sandbox.wait(&id)["state"], "failed");
        assert_reason(&sandbox.status(&id), "cannot reach b");
    }
}

#[test]
fn a_forced_cancel_hurries_the_settling_and_never_skips_it() {
    let sandbox = with_ray();
    let id = running_gang(&sandbox);
    sandbox.kill(sandbox.process("driver-1"));
    sandbox.await_text("calls", "settle\n");
    sandbox.headlet(&["cancel", "--force", &id]).ok();
    assert_eq!(sandbox.read("calls"), "settle\nsettle1\n");
    assert_reason(&sandbox.status(&id), "cannot reach b");
}

#[test]
fn a_local_job_gets_its_gpus_from_ray_and_gives_them_back() {
    let sandbox = with_ray();
    sandbox.release("settled");
    let id = sandbox.submit(&["--gpus", "1", "-c", "echo $CUDA_VISIBLE_DEVICES"]);
    assert_eq!(sandbox.await_job(&id, |job| job["pid"].is_number())["state"], "pending");
    sandbox.release("claimed");
    assert_eq!(sandbox.wait(&id)["gpus"], json!(["7"]));
    assert_eq!((sandbox.log(&id), sandbox.read("calls")), ("7\n".into(), "settle\n".into()));
}
