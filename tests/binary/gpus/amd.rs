//! AMD's cards, through a stand-in for sysfs and `/dev`.

use crate::harness::*;

const LISTS: &str = "echo ${CUDA_VISIBLE_DEVICES-unset}/${HIP_VISIBLE_DEVICES-unset}/${GPU_DEVICE_ORDINAL-unset}/${ROCR_VISIBLE_DEVICES-unset}";
const INTEGRATED: (u32, u32) = (0x164e, 100306);
const MI300X: (u32, u32) = (0x74a1, 90402);
const MI210: (u32, u32) = (0x740f, 90010);

/// Node 0 is a CPU. Then come, in ROCm's order, its graphics, an MI300X and an MI210. One more card has no device file.
fn with_cards() -> Result<Sandbox, String> {
    let sandbox = Sandbox::new().without("HEADLET_GPUS");
    let node = |number: u32, file: &str, text: String| {
        sandbox.write(&format!("class/kfd/kfd/topology/nodes/{number}/{file}"), text)
    };
    node(0, "gpu_id", "0\n".into());
    node(0, "properties", "cpu_cores_count 8\nsimd_count 0\ndrm_render_minor 0\n".into());
    // Agents claim cards across the whole machine.
    let unique = fastrand::u64(..);
    for (number, (device, version)) in [(1, INTEGRATED), (2, MI300X), (3, MI300X), (10, MI210)] {
        let minor = 127 + number;
        node(number, "gpu_id", format!("{}\n", 5000 + number));
        let properties =
            format!("gfx_target_version {version}\ndevice_id {device}\ndrm_render_minor {minor}\nunique_id {unique}\n");
        node(number, "properties", properties);
        let gibibytes: u64 = if (device, version) == MI300X { 192 } else { 64 };
        node(
            number,
            "mem_banks/0/properties",
            format!("heap_type 1\nsize_in_bytes {}\n", (gibibytes << 30) - (16 << 20)),
        );
        sandbox.write(&format!("class/drm/renderD{minor}/device/gpu_busy_percent"), "42\n");
    }
    for file in ["kfd", "dri/renderD128", "dri/renderD130", "dri/renderD137", "null", "urandom"] {
        sandbox.write(&format!("dev/{file}"), "");
    }
    sandbox.with_mounts(
        "mount --bind class /sys/class && mount --bind /dev/null dev/null && mount --bind /dev/urandom dev/urandom \
         && ln -s /proc/self/fd dev/fd && mount --rbind dev /dev",
    )
}

fn lists(sandbox: &Sandbox, request: &str) -> String {
    sandbox.headlet(&["run", "--gpus", request, "-c", LISTS]).ok().trim_end().into()
}

#[test]
fn cards_are_numbered_as_rocm_does_and_answer_to_skypilots_and_rays_names() {
    let sandbox = require!(with_cards());
    sandbox.ensure_agent();
    assert_eq!(column(&sandbox.info()["capacity"]["gpus"], "id"), ["1", "2"]);
    let given = ["MI210", "AMD-Instinct-MI300X-OAM", "192GB", "2", "0"].map(|request| lists(&sandbox, request));
    assert_eq!(given, ["2/2/2/unset", "1/1/1/unset", "1/1/1/unset", "1,2/1,2/1,2/unset", "///"]);
}

#[test]
fn the_agents_lists_confine_it_and_a_callers_mean_nothing() {
    let mut sandbox = require!(with_cards()).with("ROCR_VISIBLE_DEVICES", "1,2").with("HIP_VISIBLE_DEVICES", "1");
    assert_eq!(lists(&sandbox, "1"), "2/2/2/unset");
    sandbox.set("GPU_DEVICE_ORDINAL", "0");
    sandbox.shell("echo export HIP_VISIBLE_DEVICES=0 >~/.bashrc").ok();
    sandbox.write("task.yaml", format!("resources: {{accelerators: MI210}}\nrun: {LISTS}"));
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "2/2/2/unset\n");
}

#[test]
fn a_callers_lists_are_dropped_where_the_cards_are_only_declared() {
    let sandbox = Sandbox::new()
        .with("HEADLET_GPUS", "0-1=MI300X")
        .with("HIP_VISIBLE_DEVICES", "1")
        .with("ROCR_VISIBLE_DEVICES", "1");
    assert_eq!(lists(&sandbox, "1"), "0/unset/unset/unset");
}

#[test]
fn a_stranger_takes_only_the_card_that_it_has_a_queue_on() {
    let sandbox = require!(with_cards());
    let process = format!("class/kfd/kfd/proc/{}", std::process::id());
    sandbox.write(&format!("{process}/queues/0/gpuid"), "5003\n");
    sandbox.write(&format!("{process}/vram_5010"), "0\n");
    assert_eq!(lists(&sandbox, "1"), "2/2/2/unset");
    let taken = &sandbox.info()["gpu_use"][0];
    assert!(taken["strangers"][0]["pid"] == std::process::id() && taken["load"] == 42, "{taken}");
}

#[test]
fn a_card_that_leaves_shifts_no_job_onto_anothers() {
    let sandbox = require!(with_cards());
    sandbox.submit(&["--gpus", "MI210:0.5", "--", "fixture", "linger", "holder"]);
    sandbox.process("holder");
    sandbox.shell("rm -r class/kfd/kfd/topology/nodes/3").ok();
    let whole = sandbox.submit(&["--gpus", "1", "--", "true"]);
    sandbox.await_job(&whole, |job| job["reason"].as_str().is_some_and(|why| why.contains("no longer lists")));
    assert_eq!(lists(&sandbox, "0.5"), "1/1/1/unset");
}

#[test]
fn a_user_who_cannot_open_the_cards_is_told_why() {
    let sandbox = require!(with_cards()).unprivileged();
    sandbox.shell("chmod 0 /dev/kfd").ok();
    sandbox.ensure_agent();
    sandbox.headlet(&["submit", "--gpus", "1", "--", "true"]).refused(&["/dev/kfd", "Permission denied", "render"]);
}
