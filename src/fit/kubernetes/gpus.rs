//! What a node's labels and resources, or a GKE pool's accelerators, say of the GPUs.

use serde_json::Value;

use super::number;
use crate::fit::model::gpus_of;
use crate::model::resources::Gpu;
use crate::model::units::{GIB, MIB};

const GKE_MODEL: &str = "cloud.google.com/gke-accelerator";
/// GPU Feature Discovery's, which is the driver's name for the card, with `-MIG-` and a profile for its slices.
const PRODUCT: &str = "nvidia.com/gpu.product";
/// SkyPilot's, GKE's, Karpenter's, GPU Feature Discovery's, CoreWeave's and Nebius's.
const MODEL_LABELS: [&str; 6] = [
    "skypilot.co/accelerator",
    GKE_MODEL,
    "karpenter.k8s.aws/instance-gpu-name",
    PRODUCT,
    "gpu.nvidia.com/class",
    "nebius.com/gpu-name",
];
/// MiB on each GPU. The first is measured, and the second is from a catalog.
const MEMORY_LABELS: [&str; 2] = ["nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory"];
/// How many times each GPU is offered, where pods share them.
const SHARING_LABELS: [&str; 2] = ["nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu"];
const GPU_RESOURCES: [&str; 2] = ["nvidia.com/gpu", "amd.com/gpu"];
/// Followed by a profile, on a node whose slices differ or stand beside whole cards.
const SLICE_RESOURCE: &str = "nvidia.com/mig-";
/// A card has this many of the units that a profile's `1g` counts.
const COMPUTE_UNITS: u64 = 7;

pub fn of_node(node: &Value) -> Vec<Gpu> {
    let label = |name: &str| node["metadata"]["labels"][name].as_str().filter(|value| !value.is_empty());
    let amount = |name: &str| label(name)?.parse::<u64>().ok().filter(|amount| *amount > 0);
    let offered = &node["status"]["allocatable"];
    let has = |resource: &str| number(&offered[resource]).unwrap_or(0.0) as u64;
    // A node may carry several, and a request may name its GPU as any of them does.
    let models: Vec<_> =
        MODEL_LABELS.into_iter().filter_map(label).filter_map(|name| name.split("-MIG-").next()).collect();
    let model = (!models.is_empty()).then(|| models.join(", "));
    let memory = MEMORY_LABELS.into_iter().find_map(amount).map(|size| size.saturating_mul(MIB));
    let profile = match label(PRODUCT) {
        Some(product) => product.split_once("-MIG-").map(|(_, profile)| profile),
        // This one is only a wish, so what was discovered comes first.
        None => {
            label("nvidia.com/mig.config").and_then(|config| config.strip_prefix("all-")).filter(|p| p.contains("g."))
        }
    };
    let offers = GPU_RESOURCES.map(has).into_iter().fold(0, u64::saturating_add);
    let count = offers.div_ceil(SHARING_LABELS.into_iter().filter_map(amount).max().unwrap_or(1));
    let mut gpus = match label("cloud.google.com/gke-gpu-partition-size").or(profile) {
        Some("INVALID") => Vec::new(),
        Some(profile) => slices_of(model.as_deref(), profile, count),
        None => gpus_of(model.as_deref(), memory.or(label(GKE_MODEL).and_then(memory_on_gke)), count),
    };
    for resource in offered.as_object().into_iter().flat_map(|offered| offered.keys()) {
        if let Some(profile) = resource.strip_prefix(SLICE_RESOURCE) {
            let sharers = amount(&format!("{resource}.replicas")).unwrap_or(1);
            gpus.extend(slices_of(model.as_deref(), profile, has(resource).div_ceil(sharers)));
        }
    }
    gpus
}

/// From one AcceleratorConfig.
pub fn of_gke_pool(attached: &Value) -> Vec<Gpu> {
    let model = attached["acceleratorType"].as_str();
    let count = number(&attached["acceleratorCount"]).unwrap_or(0.0) as u64;
    let cards = gpus_of(model, model.and_then(memory_on_gke), count);
    let Some(profile) = attached["gpuPartitionSize"].as_str().filter(|profile| !profile.is_empty()) else {
        return cards;
    };
    slices_of(model, profile, cards.iter().map(|card| slices_in(card, profile).unwrap_or(1)).sum())
}

/// MIG slices with a `profile` such as `1g.5gb`, named as the driver would.
fn slices_of(card: Option<&str>, profile: &str, count: u64) -> Vec<Gpu> {
    gpus_of(Some(format!("{} MIG {profile}", card.unwrap_or_default()).trim_start()), None, count)
}

/// A card runs out of compute units or of memory, whichever is first. A profile's size is rounded.
fn slices_in(card: &Gpu, profile: &str) -> Option<u64> {
    let (units, size) = profile.strip_suffix("gb")?.split_once("g.")?;
    let by_units = COMPUTE_UNITS.checked_div(units.parse().ok()?)?;
    let size = u64::from(size.parse::<u32>().ok()?);
    Some(card.memory.and_then(|bytes| (bytes / GIB + size / 2).checked_div(size)).map_or(by_units, |n| n.min(by_units)))
}

/// Each of GKE's types is of one size, though these names do not say it.
fn memory_on_gke(model: &str) -> Option<u64> {
    match model {
        "nvidia-tesla-a100" => Some(40 * GIB),
        "nvidia-tesla-v100" | "nvidia-tesla-p100" => Some(16 * GIB),
        _ => None,
    }
}
