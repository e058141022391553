//! GPUs and TPUs, by the names that labels and machine types give them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::gpu_names::Card;
use crate::model::resources::{Gpu, GpuRequest};
use crate::model::units::GIB;

/// No node has more, and a count comes from outside.
const MOST_GPUS: u64 = 1024;

/// Their memory is known only if it is `stated`, or the name leaves no doubt.
pub fn gpus_of(model: Option<&str>, stated: Option<u64>, count: u64) -> Vec<Gpu> {
    let named = match Card::named(model.unwrap_or_default()).sizes()[..] {
        [only] => Some(only.saturating_mul(GIB)),
        _ => None,
    };
    let gpu = Gpu { model: model.map(Into::into), memory: stated.or(named), ..Gpu::new("") };
    vec![gpu; count.min(MOST_GPUS) as usize]
}

/// Whether a GPU that is known only by a label will do. `None` if that depends on what the label leaves out.
pub(super) fn will_do(request: &GpuRequest, gpu: &Gpu) -> Option<bool> {
    let card = Card::named(gpu.model.as_deref().unwrap_or_default());
    let sizes = match (gpu.memory, card.sizes()) {
        (None, sizes) if !sizes.is_empty() => sizes.into_iter().map(|size| Some(size.saturating_mul(GIB))).collect(),
        (memory, _) => vec![memory],
    };
    if sizes.iter().all(|&memory| request.accepts(&Gpu { memory, ..gpu.clone() })) {
        return Some(true);
    }
    let could_be = |memory: Option<u64>| {
        let open = card.leaves_open(request.model().unwrap_or_default(), memory.is_some()).join(" ");
        let model = gpu.model.as_ref().map(|model| format!("{open} {model}"));
        let at_best = Gpu { model, memory, ..gpu.clone() };
        request.accepts(&at_best) || request.cannot_judge(&at_best)
    };
    (!sizes.into_iter().any(could_be)).then_some(false)
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tpu {
    generation: String,
    pub chips: u64,
    pub is_multi_host: bool,
}

impl Tpu {
    /// From a name such as `tpu-v5-lite-podslice` or `ct6e`. A `topology`, such as `2x4`, is that of the whole slice.
    pub fn named(name: &str, chips: u64, topology: Option<&str>) -> Self {
        let name = name.to_ascii_lowercase();
        let version = name.trim_start_matches("tpu-v").trim_start_matches("tpu").trim_start_matches("ct");
        let generation = match version.split('-').next().unwrap_or_default() {
            lite if lite.starts_with("5l") || version.starts_with("5-lite") => "5e",
            "4p" => "4",
            other => other,
        };
        let sides = topology.into_iter().flat_map(|topology| topology.split('x')).filter_map(|side| side.parse().ok());
        Self { generation: generation.into(), chips, is_multi_host: sides.fold(1, u64::saturating_mul) > chips }
    }

    /// `tpu-v6e-8` and `tpu-v6e-slice:8` ask for the same.
    pub(super) fn asked_for(request: &GpuRequest) -> Option<Self> {
        let name = request.model().filter(|name| name.to_ascii_lowercase().starts_with("tpu-"))?;
        let in_name = name.rsplit('-').next().and_then(|last| last.parse().ok());
        Some(Self::named(name, in_name.unwrap_or(request.devices() as u64), None))
    }
}

impl fmt::Display for Tpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} TPU v{} chips", self.chips, self.generation)
    }
}
