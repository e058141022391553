//! Cards that fall off the bus, and drivers that hang or fail.

use super::{given, with_driver};
use crate::harness::*;

fn mend(sandbox: &Sandbox, fault: &str) {
    std::fs::remove_file(sandbox.path(fault)).unwrap();
}

fn await_reason(sandbox: &Sandbox, id: &str, words: &str) {
    sandbox.await_job(id, |job| {
        job["state"] == "pending" && job["reason"].as_str().is_some_and(|why| why.contains(words))
    });
}

#[test]
fn a_lost_card_is_withheld_with_its_reason_until_it_is_back() {
    let sandbox = with_driver();
    assert_eq!(given(&sandbox, "1"), "0\n");
    sandbox.write("lost", "");
    let both = sandbox.submit(&["--gpus", "2", "--priority", "9", "-c", "echo $CUDA_VISIBLE_DEVICES"]);
    await_reason(&sandbox, &both, "GPU 0 is out of order (device fell off the bus");

    assert_eq!(given(&sandbox, "1"), "GPU-2a\n");
    assert!(sandbox.info()["gpu_use"][0]["fault"].as_str().unwrap().contains("off the bus"));
    assert!(sandbox.headlet(&["doctor"]).ok().contains("GPU 0 does not answer"));

    mend(&sandbox, "lost");
    sandbox.headlet(&["wait", &both]).ok();
    assert_eq!(sandbox.log(&both), "0,1\n");
    assert_eq!(sandbox.info()["notices"], json!([]));
}

#[test]
fn a_card_that_was_lost_from_the_start_is_taken_up() {
    let sandbox = with_driver().with("HEADLET_GPUS", "0,1").with("HEADLET_AVOID_BUSY_GPUS", "false");
    sandbox.write("lost", "");
    assert_eq!(given(&sandbox, "1"), "GPU-2a\n");
    mend(&sandbox, "lost");
    eventually("the card", || sandbox.info()["load"]["free_gpus"] == 2);
    assert_eq!(given(&sandbox, "2"), "0,1\n");
}

#[test]
fn a_pools_jobs_keep_off_the_worker_whose_card_is_lost() {
    let sandbox = with_driver();
    sandbox.write("pool.yaml", "pool: {workers: 2}\nresources: {accelerators: 1}\n");
    sandbox.headlet(&["pool", "apply", "pool.yaml", "--name", "cards"]).ok();
    eventually("both workers", || sandbox.info()["load"]["running"] == 2);
    sandbox.write("lost", "");
    let on_the_good_card = "[[ $CUDA_VISIBLE_DEVICES = GPU-2a* ]]";
    sandbox.headlet(&["run", "--pool", "cards", "--array", "1-6", "-c", on_the_good_card]).ok();
}

#[test]
fn an_adopted_job_keeps_its_card_when_that_has_moved_up_in_the_list() {
    let sandbox = with_driver().with("HEADLET_AVOID_BUSY_GPUS", "false");
    let holder = sandbox.submit(&["--gpus", "A100-80GB", "--", "fixture", "linger", "holder"]);
    sandbox.process("holder");
    let worker = sandbox.worker_of(&holder).pid;
    sandbox.shut_down();
    sandbox.write("forbidden", "");

    let next = sandbox.submit(&["--gpus", "1", "--", "true"]);

    await_reason(&sandbox, &next, &format!("used by pid {worker}"));
    sandbox.headlet(&["cancel", &holder]).ok();
    sandbox.headlet(&["wait", &next]).ok();
}

#[test]
fn jobs_wait_while_the_driver_fails() {
    let sandbox = with_driver();
    sandbox.ensure_agent();
    sandbox.write("mismatch", "");
    let id = sandbox.submit(&["--gpus", "1", "--", "true"]);
    await_reason(&sandbox, &id, "version mismatch");
    mend(&sandbox, "mismatch");
    sandbox.headlet(&["wait", &id]).ok();
}

#[test]
fn an_agent_starts_beside_a_hung_driver_and_its_jobs_keep_their_cards_and_their_places() {
    let sandbox = with_driver();
    let holder = sandbox.submit(&["--gpus", "T4", "--", "fixture", "linger", "holder"]);
    sandbox.process("holder");
    let same_card = sandbox.submit(&["--gpus", "T4", "--", "true"]);
    sandbox.shut_down();

    sandbox.write("hung", "");
    let others = [sandbox.start(&["doctor"]), sandbox.start(&["fit", "--cpus", "1"])];
    sandbox.headlet(&["run", "--gpus", "0", "--", "true"]).ok();
    let [doctor, _] = others.map(|command| command.finish().ok());
    assert!(doctor.contains("did not answer"), "{doctor}");
    await_reason(&sandbox, &same_card, "did not answer");

    mend(&sandbox, "hung");
    await_reason(&sandbox, &same_card, "waiting for 1 T4 GPU");
    assert_eq!(given(&sandbox, "1"), "1\n");
    assert_eq!(sandbox.state_of(&holder), "running");
    sandbox.headlet(&["cancel", &holder]).ok();
    sandbox.headlet(&["wait", &same_card]).ok();
}

#[test]
fn no_job_starts_on_a_driver_that_has_hung_and_the_agent_still_shuts_down() {
    let sandbox = with_driver();
    sandbox.ensure_agent();
    sandbox.write("hung", "");
    let id = sandbox.submit(&["--gpus", "1", "--", "true"]);
    sandbox.headlet(&["run", "--gpus", "0", "--", "true"]).ok();
    await_reason(&sandbox, &id, "GPU 0 is out of order (the GPUs' driver did not answer");
    sandbox.shut_down();
    eventually("the probe's end", || sandbox.processes().is_empty());
    mend(&sandbox, "hung");
    sandbox.headlet(&["wait", &id]).ok();
}
