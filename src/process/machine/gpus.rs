//! Finding GPUs through NVML, which is loaded only if the driver is there.

use nvml_wrapper::Nvml;

use crate::model::resources::Gpu;

/// A GPU as the driver lists it.
struct Found {
    gpu: Gpu,
    uuid: String,
}

/// The GPUs to hand out: those declared, else those in `CUDA_VISIBLE_DEVICES`, else all.
pub fn detect(declared: Option<Vec<Gpu>>) -> Vec<Gpu> {
    let inherited = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    if declared.as_ref().is_some_and(Vec::is_empty) {
        return Vec::new();
    }
    choose(declared, inherited.as_deref(), &ask_driver())
}

fn ask_driver() -> Vec<Found> {
    // The name without a version comes only with the development package.
    let nvml = match Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init() {
        Ok(nvml) => nvml,
        Err(error) => {
            tracing::debug!(%error, "no GPUs: NVML cannot be loaded");
            return Vec::new();
        }
    };
    let describe = |index: u32| {
        let device = nvml.device_by_index(index).ok()?;
        let memory = device.memory_info().ok().map(|memory| memory.total);
        Some(Found {
            gpu: Gpu { id: index.to_string(), model: device.name().ok(), memory },
            uuid: device.uuid().unwrap_or_default(),
        })
    };
    (0..nvml.device_count().unwrap_or(0)).filter_map(describe).collect()
}

fn choose(declared: Option<Vec<Gpu>>, inherited: Option<&str>, found: &[Found]) -> Vec<Gpu> {
    let Some(named) = declared.or_else(|| inherited.map(visible)) else {
        return found.iter().map(|found| found.gpu.clone()).collect();
    };
    let describe = |gpu: Gpu| {
        let is_it =
            |found: &&Found| found.gpu.id == gpu.id || (gpu.id.starts_with("GPU-") && found.uuid.starts_with(&gpu.id));
        let known = found.iter().find(is_it).map(|found| &found.gpu);
        Gpu {
            model: gpu.model.or_else(|| known?.model.clone()),
            memory: known.and_then(|known| known.memory),
            id: gpu.id,
        }
    };
    named.into_iter().map(describe).collect()
}

/// As CUDA reads the list: it ends at the first entry that names no device, such as `-1`.
fn visible(list: &str) -> Vec<Gpu> {
    let names_device = |id: &&str| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    let mut seen = std::collections::HashSet::new();
    let ids = list.split(',').map(str::trim).take_while(names_device).filter(|id| seen.insert(*id));
    ids.map(|id| Gpu { id: id.into(), model: None, memory: None }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::resources::parse_gpus;

    fn chosen(declared: Option<&str>, inherited: Option<&str>) -> Vec<String> {
        let gpus = parse_gpus("0=A100,1=T4").unwrap().into_iter();
        let found: Vec<_> = gpus.map(|gpu| Found { uuid: format!("GPU-{0}{0}{0}", gpu.id), gpu }).collect();
        let chosen = choose(declared.map(|list| parse_gpus(list).unwrap()), inherited, &found);
        chosen.into_iter().map(|gpu| format!("{}={}", gpu.id, gpu.model.unwrap_or_default())).collect()
    }

    #[test]
    fn a_declaration_beats_the_environment_which_beats_the_driver() {
        assert_eq!(chosen(None, None), ["0=A100", "1=T4"]);
        assert_eq!(chosen(None, Some("GPU-11,-1,0")), ["GPU-11=T4"]);
        assert_eq!(chosen(Some("1,MIG-aa"), Some("0")), ["1=T4", "MIG-aa="]);
        assert!(chosen(None, Some("")).is_empty());
    }
}
