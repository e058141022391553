//! GPUs and TPUs, by the names that labels and machine types give them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::gpu_names::Card;
use crate::model::resources::{Gpu, GpuRequest};
use crate::model::units::GIB;

/// No node has more, and a count comes from outside.
const MOST_GPUS: u64 = 1024;

/// Each one's `id` is the model as it was given, for those who must ask for it by that name.
pub fn gpus_of(model: Option<&str>, count: u64) -> Vec<Gpu> {
    let lower = model.unwrap_or_default().to_ascii_lowercase();
    let gibibytes = Card::named(&lower).gibibytes();
    let size = gibibytes
        .filter(|size| !lower.contains(&format!("{size}gb")))
        .map_or(String::new(), |size| format!(" {size}GB"));
    let named = Gpu::new(model.unwrap_or_default());
    let memory = gibibytes.map(|size| size.saturating_mul(GIB));
    vec![Gpu { model: model.map(|model| format!("{model}{size}")), memory, ..named }; count.min(MOST_GPUS) as usize]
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
