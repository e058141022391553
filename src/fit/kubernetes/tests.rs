//! The documents here were written from the API references.

use serde_json::json;

use super::*;
use crate::fit::model::{Fit, Verdict, parse_shape};
use crate::model::task_spec::TaskSpec;

fn fit(shape: &str, nodes: &[Value], pools: Option<Value>) -> Fit {
    let growth = pools.map_or(Growth::Fixed, |pools| gke::growth(&pools, nodes));
    let cluster = Cluster { nodes: nodes.iter().map(nodes::machine).collect(), growth };
    cluster.fit(&TaskSpec { resources: parse_shape(shape).unwrap(), ..TaskSpec::default() })
}

fn pool(config: Value) -> Value {
    json!({"name": "p", "config": config, "autoscaling": {"enabled": true, "maxNodeCount": 2}})
}

#[track_caller]
fn assert_scales(pool: &Value, fitting: &[&str], others: &[&str]) {
    for (shapes, verdict) in [(fitting, Verdict::FitsAfterScaling), (others, Verdict::CannotFit)] {
        for shape in shapes {
            let fit = fit(shape, &[], Some(json!([pool])));
            assert_eq!(fit.verdict, verdict, "{shape}: {fit:?}");
        }
    }
}

#[test]
fn each_family_of_labels_names_a_gpu() {
    for (label, value, wanted, other) in [
        ("cloud.google.com/gke-accelerator", "nvidia-tesla-v100", "V100", "P100"),
        ("cloud.google.com/gke-accelerator", "nvidia-tesla-a100", "A100", "A100-80GB"),
        ("karpenter.k8s.aws/instance-gpu-name", "a10g", "A10G", "A10"),
        ("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-80GB", "A100-80GB", "A10"),
        ("gpu.nvidia.com/class", "H100_NVLINK_80GB", "H100", "H200"),
        ("skypilot.co/accelerator", "h100", "H100", "H100-80GB"),
        ("nebius.com/gpu-name", "H200", "H200-141GB", "H100"),
    ] {
        let allocatable = json!({"cpu": "7910m", "memory": "29079216Ki", "nvidia.com/gpu": "2"});
        let node = [json!({"metadata": {"labels": {label: value}}, "status": {"allocatable": allocatable}})];
        let shapes = [
            format!("7CPU--27GB--{wanted}:2"),
            format!("1CPU--1GB--{other}:1"),
            format!("1CPU--1GB--{wanted}:4"),
            "8CPU--1GB".into(),
        ];
        assert_eq!(
            shapes.map(|shape| fit(&shape, &node, None).verdict == Verdict::FitsNow),
            [true, false, false, false],
            "{value}"
        );
    }
}

/// Each list holds GPU requests, with spaces between them.
#[track_caller]
fn assert_gpus(labels: Value, mut allocatable: Value, fitting: &str, others: &str) {
    allocatable["cpu"] = "1".into();
    let node = [json!({"metadata": {"labels": labels}, "status": {"allocatable": allocatable}})];
    for (requests, verdict) in [(fitting, Verdict::FitsNow), (others, Verdict::CannotFit)] {
        for gpus in requests.split_whitespace() {
            let fit = fit(&format!("1CPU--0GB--{gpus}"), &node, None);
            assert_eq!(fit.verdict, verdict, "{gpus}: {fit:?}");
        }
    }
}

#[test]
fn a_memory_label_gives_the_size() {
    let karpenter = |name, memory| json!({"karpenter.k8s.aws/instance-gpu-name": name, "karpenter.k8s.aws/instance-gpu-memory": memory});
    let eight = || json!({"nvidia.com/gpu": "8"});
    assert_gpus(karpenter("a100", "81920"), eight(), "A100-80GB:8 80GB A100", "A100-40GB 81GB+");
    assert_gpus(karpenter("a100", "40960"), eight(), "A100-40GB:8", "A100-80GB");
    assert_gpus(karpenter("l4", "22888"), eight(), "24GB", "25GB+");
    let discovered = json!({"nvidia.com/gpu.product": "NVIDIA-RTX-A6000", "nvidia.com/gpu.memory": "49140"});
    assert_gpus(discovered, eight(), "48GB A6000-48GB", "80GB+");
}

#[test]
fn slices_and_shares_are_not_whole_cards() {
    for labels in [
        json!({"nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb", "gpu.nvidia.com/class": "A100_NVLINK_40GB"}),
        json!({"cloud.google.com/gke-accelerator": "nvidia-tesla-a100", "cloud.google.com/gke-gpu-partition-size": "1g.5gb"}),
        json!({"nebius.com/gpu-name": "A100", "nvidia.com/mig.config": "all-1g.5gb", "karpenter.k8s.aws/instance-gpu-memory": "40960"}),
    ] {
        assert_gpus(labels, json!({"nvidia.com/gpu": "7"}), "1 1g.5gb:7 5GB", "A100 A100-40GB A100-SXM 6GB+ 2");
    }
    let product = |name| json!({"nvidia.com/gpu.product": name, "nvidia.com/mig.config": "all-disabled"});
    let mixed = json!({"nvidia.com/gpu": "1", "nvidia.com/mig-3g.20gb": "2"});
    assert_gpus(product("A100-SXM4-40GB"), mixed, "A100 3g.20gb:2", "A100:2 2 1g.5gb");
    assert_gpus(product("A100-SXM4-40GB-MIG-INVALID"), json!({"nvidia.com/gpu": "1"}), "", "1 40GB");
    let shared = json!({"nvidia.com/gpu.product": "Tesla-T4-SHARED", "nvidia.com/gpu.replicas": "4"});
    assert_gpus(shared, json!({"nvidia.com/gpu": "8"}), "T4:2", "T4:3");
    for (card, profile, slices) in
        [("nvidia-tesla-a100", "1g.5gb", 7), ("nvidia-h100-80gb", "1g.20gb", 4), ("nvidia-h200-141gb", "3g.71gb", 2)]
    {
        let attached = json!({"acceleratorCount": "1", "acceleratorType": card, "gpuPartitionSize": profile});
        let shape = |gpus: String| format!("1CPU--1GB--{gpus}");
        assert_scales(
            &pool(json!({"machineType": "a2-highgpu-1g", "accelerators": [attached]})),
            &[&shape(format!("{profile}:{slices}"))],
            &[&shape(format!("{profile}:{}", slices + 1)), &shape(card.into())],
        );
    }
}

#[test]
fn a_pool_counts_if_it_autoscales_and_its_machines_are_large_enough() {
    let mut v100 = pool(
        json!({"machineType": "n1-standard-8", "accelerators": [{"acceleratorCount": "2", "acceleratorType": "nvidia-tesla-v100"}]}),
    );
    assert_scales(
        &v100,
        &["8CPU--30GB--V100:2", "1CPU--1GB"],
        &["9CPU--1GB", "1CPU--31GB", "1CPU--1GB--V100:4", "1CPU--1GB--T4:1"],
    );
    assert_scales(
        &pool(json!({"machineType": "a2-ultragpu-2g"})),
        &["24CPU--340GB--A100-80GB:2"],
        &["1CPU--1GB--H100:1"],
    );
    v100["autoscaling"] = json!({});
    assert_scales(&v100, &[], &["1CPU--1GB"]);
    assert_eq!(
        fit("1CPU--1GB", &[], Some(json!([pool(json!({"machineType": "z9-standard-4"}))]))).verdict,
        Verdict::Unknown
    );
}

#[test]
fn tpu_chips_must_match_exactly_on_one_host_whatever_the_cpus() {
    let v5e = pool(json!({"machineType": "ct5lp-hightpu-4t"}));
    assert_scales(
        &v5e,
        &["999CPU--9999GB--tpu-v5litepod-4:1", "1CPU--1GB--tpu-v5-lite-podslice:4", "1CPU--1GB--tpu-v5e-4"],
        &["1CPU--1GB--tpu-v5e-1", "1CPU--1GB--tpu-v6e-4", "1CPU--1GB"],
    );
    assert_scales(
        &pool(json!({"machineType": "ct6e-standard-8t"})),
        &["1CPU--1GB--tpu-v6e-8:1"],
        &["1CPU--1GB--tpu-v6e-4:1"],
    );
    let mut v5p = pool(json!({"machineType": "ct5p-hightpu-4t"}));
    v5p["placementPolicy"] = json!({"tpuTopology": "2x2x1"});
    assert_scales(&v5p, &["1CPU--1GB--tpu-v5p-slice:4"], &[]);
    v5p["placementPolicy"] = json!({"tpuTopology": "2x2x2"});
    assert_scales(&v5p, &[], &["1CPU--1GB--tpu-v5p-slice:4"]);
    let labelled =
        json!({"machineType": "ct5p-hightpu-4t", "resourceLabels": {"goog-gke-tpu-node-pool-type": "multi-host"}});
    assert_scales(&pool(labelled), &[], &["1CPU--1GB--tpu-v5p-slice:4"]);
}

#[test]
fn only_gkes_own_context_names_say_where_a_cluster_is() {
    assert_eq!(gke::parts_of("gke_my-project_us-central1-c_main"), Some(["my-project", "us-central1-c", "main"]));
    assert_eq!(["kind-kind", "gke_a_b", "gke_a_b_c_d", "gke_--flag_b_c"].map(gke::parts_of), [None; 4]);
}
