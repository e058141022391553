//! Who uses a GPU: a job, a stranger, or another agent.

use super::{given, with_driver};
use crate::harness::*;

/// A second agent on the first one's cards.
fn beside(first: &Sandbox) -> Sandbox {
    Sandbox::new().without("HEADLET_GPUS").with("LD_LIBRARY_PATH", first.path("lib"))
}

#[test]
fn a_card_on_which_a_stranger_computes_is_not_handed_out_until_it_is_free() {
    let sandbox = with_driver();
    let stranger = sandbox.keep(sandbox.start_shell("exec fixture linger stranger"));
    sandbox.process("stranger");
    sandbox.write("gpu0", format!("90 {}", stranger.pid));

    assert_eq!(given(&sandbox, "1"), "1\n");
    let id = sandbox.submit(&["--gpus", "T4", "--", "true"]);
    sandbox.await_job(&id, |job| job["reason"].as_str().is_some_and(|why| why.contains("fixture")));
    let info = sandbox.headlet(&["info"]).ok();
    assert!(info.contains(&format!("pid {}", stranger.pid)) && info.contains("90%"), "{info}");

    sandbox.write("gpu0", "");
    sandbox.headlet(&["wait", &id]).ok();
}

#[test]
fn a_card_on_which_a_job_computes_without_holding_it_is_not_handed_out_and_the_job_is_named() {
    let sandbox = with_driver();
    for (name, gpus) in [("without", "0"), ("with", "1")] {
        // While card 0 is busy, a job that asks for one gets card 1.
        sandbox.write("gpu0", format!("90 {}", std::process::id()));
        let id = sandbox.submit(&["--gpus", gpus, "--", "fixture", "linger", name]);
        sandbox.await_job(&id, |job| job["pid"].is_number());
        sandbox.write("gpu0", format!("90 {}", sandbox.process(name).pid));

        let waiting = sandbox.submit(&["--gpus", "T4", "--", "true"]);
        let named = format!("GPU 0 is used by job {id}, which does not hold it");
        sandbox.await_job(&waiting, |job| job["reason"].as_str().is_some_and(|why| why.contains(&named)));
        assert_eq!(sandbox.info()["gpu_use"][0]["strangers"][0]["job"], id.as_str());
        if gpus == "1" {
            assert_contains(&sandbox.status(&id)["warnings"].to_string(), "it computes on GPU 0");
        }

        sandbox.write("gpu0", "");
        sandbox.headlet(&["wait", &waiting]).ok();
    }
}

#[test]
fn the_mps_server_takes_a_card_only_while_it_works() {
    let sandbox = with_driver();
    let script = "cp -L ../bin/fixture nvidia-cuda-mps-server && exec ./nvidia-cuda-mps-server linger server";
    let server = sandbox.keep(sandbox.start_shell(script));
    sandbox.process("server");
    sandbox.write("gpu0", format!("90 {}", server.pid));
    assert_eq!(given(&sandbox, "1"), "1\n");
    sandbox.write("gpu0", format!("0 {}", server.pid));
    assert_eq!(given(&sandbox, "T4"), "0\n");
}

#[test]
fn an_idle_process_that_also_draws_takes_a_card_only_if_it_is_large() {
    let sandbox = with_driver();
    sandbox.write("gpu0", format!("3 {}", std::process::id()));
    sandbox.write("draws", "6000");
    assert_eq!(given(&sandbox, "1"), "1\n");
    sandbox.write("draws", "300");
    assert_eq!(given(&sandbox, "T4"), "0\n");
}

#[test]
fn a_process_in_a_jobs_container_is_no_stranger_whoever_its_parent_is() {
    require!(namespaces(&["--mount"]));
    let sandbox = with_driver();
    let id = sandbox.submit(&["--gpus", "T4:0.5", "--", "fixture", "linger", "job"]);
    let mark = format!("root/.headlet-worker-{}", sandbox.worker_of(&id).pid);
    let container = format!(
        "mkdir -p {mark} && mount -t tmpfs none {mark} && cc -static -xc -o root/idle - <<<'int pause(); int main() {{ pause(); }}' \
         && exec chroot root /idle"
    );
    let inside = sandbox.keep(sandbox.spawn(sandbox.command("unshare").args(["--mount", "bash", "-c", &container])));
    eventually("the container", || inside.command_line().starts_with("/idle"));
    sandbox.write("gpu0", format!("75 {}", inside.pid));
    assert_eq!(given(&sandbox, "T4:0.5"), "0\n");
}

#[test]
fn a_stranger_can_be_ignored() {
    let sandbox = with_driver().with("HEADLET_AVOID_BUSY_GPUS", "false");
    sandbox.write("gpu0", format!("90 {}", std::process::id()));
    assert_eq!(given(&sandbox, "T4"), "0\n");
}

#[test]
fn a_jobs_own_process_is_no_stranger_and_an_idle_holder_is_flagged() {
    let sandbox = with_driver().with("HEADLET_GPU_IDLE_AFTER", "1s");
    let id = sandbox.submit(&["--gpus", "T4:0.5", "--", "fixture", "linger", "job"]);
    let job = sandbox.process("job");
    sandbox.write("gpu0", format!("75 {}", job.pid));

    let busy = sandbox.await_job(&id, |job| job["gpu_use"][0]["load"] == 75);
    assert!(busy["warnings"].is_null() && busy["gpu_use"][0]["strangers"] == json!([]), "{busy}");
    assert_eq!(given(&sandbox, "T4:0.5"), "0\n");

    sandbox.write("gpu0", format!("0 {}", job.pid));
    sandbox.await_job(&id, |job| job["warnings"] == json!(["it holds GPU 0 idle"]));
    assert_eq!(sandbox.info()["gpu_use"][0]["holders"][0]["is_idle"], true);
}

#[test]
fn the_driver_is_not_asked_for_jobs_without_gpus() {
    let sandbox = with_driver();
    sandbox.headlet(&["run", "--array", "1-5", "--", "true"]).ok();
    sandbox.headlet(&["queue", "--all"]).ok();
    sandbox.status("1");
    assert_eq!(sandbox.read("looks"), "");
    sandbox.info();
    assert_ne!(sandbox.read("looks"), "");
}

#[test]
fn two_users_agents_never_give_out_one_card_even_while_one_is_down() {
    let first = with_driver();
    first.shell("chmod -R a+rX ..").ok();
    let second = beside(&first).unprivileged();
    let holder = first.submit(&["--gpus", "T4", "--", "fixture", "linger", "holder"]);
    first.process("holder");
    first.kill_agent();

    assert_eq!(given(&second, "1"), "1\n");
    let waiting = second.submit(&["--gpus", "T4", "--", "true"]);
    second.await_job(&waiting, |job| job["reason"].as_str().is_some_and(|why| why.contains("GPU 0 is used by")));

    first.headlet(&["cancel", &holder]).ok();
    second.headlet(&["wait", &waiting]).ok();
}

#[test]
fn agents_that_race_for_a_card_take_turns() {
    let first = with_driver();
    let second = beside(&first);
    let alone = format!("mkdir {0} && rmdir {0}", first.quoted("taken"));
    let ids = [&first, &second].map(|sandbox| sandbox.submit(&["--gpus", "T4", "--array", "1-20", "-c", &alone]));
    for (sandbox, id) in [&first, &second].into_iter().zip(ids) {
        assert_ended(&sandbox.wait(&id), "succeeded", 0);
    }
}

#[test]
fn declared_gpus_are_given_out_whatever_another_agent_does() {
    let first = with_driver();
    first.submit(&["--gpus", "T4", "--", "fixture", "linger", "holder"]);
    first.process("holder");
    assert_eq!(given(&beside(&first).with("HEADLET_GPUS", "0"), "1"), "0\n");
}
