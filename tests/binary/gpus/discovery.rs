//! Finding GPUs.

use super::{given, tag, with_driver};
use crate::harness::*;

#[test]
fn gpus_are_asked_for_by_the_model_or_memory_that_the_driver_reports() {
    let sandbox = with_driver();
    assert_eq!(["A100", "16GB", "40GB+", "2"].map(|request| given(&sandbox, request)), ["1\n", "0\n", "1\n", "0,1\n"]);
    sandbox.headlet(&["submit", "--gpus", "H100", "--", "true"]).refused(&["H100", "Tesla T4"]);
}

#[test]
fn an_inherited_list_of_devices_limits_the_agent() {
    let sandbox = with_driver().with("CUDA_VISIBLE_DEVICES", "GPU-2a");
    assert_eq!(given(&sandbox, "A100"), "GPU-2a\n");
    sandbox.headlet(&["submit", "--gpus", "2", "--", "true"]).refused(&["1 GPU"]);
}

#[test]
fn skypilots_names_find_the_drivers_cards() {
    let sandbox = with_driver();
    assert_eq!(["A100-80GB-SXM", "T4-16GB"].map(|request| given(&sandbox, request)), ["1\n", "0\n"]);
    sandbox.headlet(&["submit", "--gpus", "A100-80GB-PCIe", "--", "true"]).refused(&["A100-SXM4-80GB"]);
}

#[test]
fn all_means_those_that_are_found_whatever_the_file_says() {
    let sandbox = with_driver().with("HEADLET_GPUS", "all");
    sandbox.write("../state/config.toml", "gpus = false\n");
    assert_eq!(given(&sandbox, "2"), "0,1\n");
}

#[test]
fn a_card_in_mig_mode_is_handed_out_as_its_slices() {
    let sandbox = with_driver().with("NVIDIA_FAULT", "sliced");
    let answers = ["T4", "1g.10gb", "40GB+", "MIG:2"].map(|request| given(&sandbox, request));
    assert_eq!(answers, ["0\n", "MIG-4a\n", "MIG-3a\n", "MIG-3a,MIG-4a\n"]);
    for request in ["A100", "2"] {
        sandbox.headlet(&["submit", "--gpus", request, "--", "true"]).refused(&["--gpus MIG:2"]);
    }
}

#[test]
fn a_failing_driver_is_named_wherever_its_gpus_are_missed() {
    let sandbox = with_driver().with("NVIDIA_FAULT", "mismatch");
    assert!(sandbox.headlet(&["doctor"]).ok().contains("version mismatch"));
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.headlet(&["submit", "--gpus", "1", "--", "true"]).refused(&["0 GPUs", "version mismatch", "nvidia-smi"]);
    assert!(sandbox.headlet(&["info"]).ok().contains("version mismatch"));
}

#[test]
fn a_lost_card_shifts_no_other_and_a_running_job_keeps_its_own() {
    let mut sandbox = with_driver();
    let holder = sandbox.submit(&["--gpus", "A100", "--", "fixture", "linger", "holder"]);
    sandbox.process("holder");
    sandbox.shut_down();

    sandbox.set("NVIDIA_FAULT", "lost");
    let next = sandbox.submit(&["--gpus", "1", "-c", "echo $CUDA_VISIBLE_DEVICES"]);
    assert_eq!(sandbox.headlet(&["status", &next, "--json"]).json()["reason"], "waiting for 1 GPU");
    sandbox.headlet(&["submit", "--gpus", "T4", "--", "true"]).refused(&["GPU 0 does not answer"]);
    sandbox.headlet(&["cancel", &holder]).ok();
    assert_eq!(sandbox.wait(&next)["gpus"], serde_json::json!(["1"]));
    assert_eq!(sandbox.headlet(&["logs", &next]).ok(), format!("GPU-2a{}\n", tag(&sandbox)));
}

#[test]
fn a_forbidden_card_is_not_counted() {
    let sandbox = with_driver().with("NVIDIA_FAULT", "forbidden").with("CUDA_VISIBLE_DEVICES", "0");
    assert_eq!(given(&sandbox, "A100"), "0\n");
}

#[test]
fn an_inherited_list_adds_no_gpus() {
    let sandbox = with_driver().with("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    assert_eq!(given(&sandbox, "2"), "0,1\n");
    sandbox.headlet(&["submit", "--gpus", "4", "--", "true"]).refused(&["2 GPUs", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn a_declaration_adds_no_gpus_to_a_driver_that_answers() {
    let sandbox = with_driver().with("HEADLET_GPUS", "1,4");
    assert_eq!(given(&sandbox, "1"), "1\n");
    sandbox.headlet(&["submit", "--gpus", "2", "--", "true"]).refused(&["1 GPU", "GPU 4 is declared"]);
}

#[test]
fn no_order_of_the_users_points_an_index_at_another_card() {
    let sandbox = with_driver().with("CUDA_DEVICE_ORDER", "FASTEST_FIRST");
    sandbox.shell("echo export CUDA_DEVICE_ORDER=FASTEST_FIRST >~/.bashrc").ok();
    sandbox.write("task.yaml", "resources: {accelerators: T4}\nrun: echo $CUDA_DEVICE_ORDER");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "PCI_BUS_ID\n");
    assert_eq!(sandbox.headlet(&["run", "--gpus", "1", "-c", "echo $CUDA_DEVICE_ORDER"]).ok(), "PCI_BUS_ID\n");
}

#[test]
fn a_request_that_declared_gpus_cannot_answer_says_what_to_change() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "8,9");
    sandbox.headlet(&["submit", "--gpus", "A100", "--", "true"]).refused(&["--gpus 0-3=A100"]);
    sandbox.headlet(&["submit", "--gpus", "40GB+", "--", "true"]).refused(&["ask by count or by model"]);
}
