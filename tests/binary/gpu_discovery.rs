//! Finding GPUs, through a stand-in for the driver's library.

use crate::harness::*;

const DRIVER: &str = r#"
#include <stdio.h>
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.82"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return 0; }
int nvmlDeviceGetName(long device, char *text, unsigned size) {
    snprintf(text, size, device == 1 ? "Tesla T4" : "NVIDIA A100-SXM4-80GB");
    return 0;
}
int nvmlDeviceGetUUID(long device, char *text, unsigned size) { snprintf(text, size, "GPU-%lda", device); return 0; }
int nvmlDeviceGetMemoryInfo(long device, Memory *memory) { memory->total = (device == 1 ? 15ull : 80ull) << 30; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long device, Memory2 *memory) { memory->total = (device == 1 ? 15ull : 80ull) << 30; return 0; }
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
