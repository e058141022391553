//! The variables by which CUDA and ROCm choose a process's GPUs.
//!
//! ROCm first keeps the cards in `ROCR_VISIBLE_DEVICES`. Among those, HIP takes `HIP_VISIBLE_DEVICES`, or else CUDA's
//! list, and OpenCL takes `GPU_DEVICE_ORDINAL`.

use crate::model::environment::Environment;
use crate::model::resources::Gpu;

pub const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
pub const GPU_ORDER: &str = "CUDA_DEVICE_ORDER";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// Each that a job has lists its GPUs.
pub const GPU_LISTS: [&str; 4] = [VISIBLE_GPUS, HIP, "GPU_DEVICE_ORDINAL", ROCR];

/// The list that this environment confines a process to, in the driver's own indexes.
pub(super) fn visible_in(env: &Environment, is_amds: bool) -> Option<String> {
    let [cuda, hip, rocr] = [VISIBLE_GPUS, HIP, ROCR].map(|name| env.get(name).map(|list| list.to_string_lossy()));
    if !is_amds {
        return cuda.map(Into::into);
    }
    match (rocr, hip.clone().filter(|list| !list.is_empty()).or(cuda).or(hip)) {
        (Some(kept), Some(picked)) => {
            let among_kept = |name| str::parse(name).map_or(Some(name), |index| kept.split(',').nth(index));
            Some(picked.split(',').map(str::trim).map_while(among_kept).collect::<Vec<_>>().join(","))
        }
        (kept, picked) => kept.or(picked).map(Into::into),
    }
}

/// The list by which a job finds the GPUs with these ids.
pub fn list_of(ids: &[String], machines: &[Gpu]) -> String {
    let find = |id: &String| machines.iter().find(|gpu| gpu.id == *id);
    let names: Vec<&str> =
        ids.iter().map(|id| find(id).and_then(|gpu| gpu.cuda_name.as_ref()).unwrap_or(id).as_str()).collect();
    let indexes = names.iter().filter(|name| name.parse::<u32>().is_ok()).count();
    if indexes == 0 || indexes == names.len() {
        return names.join(",");
    }
    // PyTorch reads a list of indexes or of UUIDs, and stops at the first of the other kind.
    let uuids = ids.iter().zip(names).map(|(id, name)| find(id).and_then(|gpu| gpu.uuid.as_deref()).unwrap_or(name));
    uuids.collect::<Vec<_>>().join(",")
}

/// `env`, for a process that is to see only the GPUs in `list`.
pub fn confined(env: &Environment, list: &str, machines: &[Gpu]) -> Environment {
    // Libraries for NVIDIA's cards refuse a HIP list that differs from CUDA's, which a launcher changes for each process.
    if !machines.iter().any(|gpu| gpu.is_amd) {
        return env.overlaid(&[(VISIBLE_GPUS, list)].into_iter().collect());
    }
    // ROCR's list would renumber the cards. But only there does an empty list mean none to every version.
    let lists = GPU_LISTS.into_iter().filter(|&name| name != ROCR || list.is_empty());
    env.without(|name| name == ROCR).overlaid(&lists.map(|name| (name, list)).collect())
}
