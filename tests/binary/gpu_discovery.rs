//! Finding GPUs, through a stand-in for the driver's library.

use crate::harness::*;

/// A T4 and an A100. `FAULT` gives it a version mismatch, a lost or forbidden first card, or a sliced second one.
const DRIVER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
typedef struct { const char *uuid, *name; unsigned long long mebibytes; } Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
static Device cards[] = {{"GPU-1a", "Tesla T4", 15360}, {"GPU-2a", "NVIDIA A100-SXM4-80GB", 81920}};
static Device slices[7] = {
    [0] = {"MIG-3a", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", 40192},
    [4] = {"MIG-4a", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9728},
};
static int has(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }
int nvmlInit_v2(void) { return has("mismatch") ? VERSION_MISMATCH : OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.82"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    *device = &cards[index];
    return index > 0 ? OK : has("lost") ? GPU_IS_LOST : has("forbidden") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetName(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->name); return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", device->uuid); return OK; }
int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) { memory->total = device->mebibytes << 20; return OK; }
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory2 *memory) { memory->total = device->mebibytes << 20; return OK; }
int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = has("sliced");
    return device == cards ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **slice) {
    *slice = &slices[index];
    return slices[index].uuid ? OK : NOT_FOUND;
}
"#;

fn with_driver() -> Sandbox {
    let mut sandbox = Sandbox::new().without("HEADLET_GPUS");
    sandbox.write("driver.c", DRIVER);
    sandbox.shell("mkdir lib && cc -shared -fPIC -o lib/libnvidia-ml.so.1 driver.c").ok();
    sandbox.set("LD_LIBRARY_PATH", sandbox.path("lib"));
    sandbox
}

fn given(sandbox: &Sandbox, request: &str) -> String {
    sandbox.headlet(&["run", "--gpus", request, "-c", "echo $CUDA_VISIBLE_DEVICES"]).ok()
}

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
    let sandbox = with_driver().with("FAULT", "sliced");
    let answers = ["T4", "1g.10gb", "40GB+", "MIG:2"].map(|request| given(&sandbox, request));
    assert_eq!(answers, ["GPU-1a\n", "MIG-4a\n", "MIG-3a\n", "MIG-3a,MIG-4a\n"]);
    for request in ["A100", "2"] {
        sandbox.headlet(&["submit", "--gpus", request, "--", "true"]).refused(&["--gpus MIG:2"]);
    }
}

#[test]
fn a_failing_driver_is_named_wherever_its_gpus_are_missed() {
    let sandbox = with_driver().with("FAULT", "mismatch");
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

    sandbox.set("FAULT", "lost");
    let next = sandbox.submit(&["--gpus", "1", "-c", "echo $CUDA_VISIBLE_DEVICES"]);
    assert_eq!(sandbox.headlet(&["status", &next, "--json"]).json()["reason"], "waiting for 1 GPU");
    sandbox.headlet(&["submit", "--gpus", "T4", "--", "true"]).refused(&["GPU 0 does not answer"]);
    sandbox.headlet(&["cancel", &holder]).ok();
    assert_eq!(sandbox.wait(&next)["gpus"], serde_json::json!(["1"]));
    assert_eq!(sandbox.headlet(&["logs", &next]).ok(), "GPU-2a\n");
}

#[test]
fn a_forbidden_card_is_not_counted() {
    let sandbox = with_driver().with("FAULT", "forbidden").with("CUDA_VISIBLE_DEVICES", "0");
    assert_eq!(given(&sandbox, "A100"), "0\n");
}

#[test]
fn an_inherited_list_adds_no_gpus() {
    let sandbox = with_driver().with("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    assert_eq!(given(&sandbox, "2"), "0,1\n");
    sandbox.headlet(&["submit", "--gpus", "4", "--", "true"]).refused(&["2 GPUs", "CUDA_VISIBLE_DEVICES"]);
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
