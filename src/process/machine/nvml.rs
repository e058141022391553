//! Asking NVIDIA's driver for its cards, through NVML, which is loaded only if it is there.

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use crate::model::gpu_choice::{Driver, ListedCard, ListedDevice, ListedProcess, Vendor};

/// `library` is opened if need be, and kept for the next time.
pub fn ask(library: &mut Option<Nvml>, with_processes: bool) -> Driver {
    // The name without a version comes only with the development package.
    let opened = library.take().map_or_else(|| Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init(), Ok);
    match opened.and_then(|nvml| cards(library.insert(nvml), with_processes)) {
        Ok(cards) => Driver::Lists(Vendor::Nvidia, cards),
        Err(NvmlError::LibloadingError(_)) => Driver::Absent,
        Err(error) => Driver::Fails(format!("NVIDIA's driver fails: {error}; mend it until `nvidia-smi` works")),
    }
}

fn cards(nvml: &Nvml, with_processes: bool) -> Result<Vec<ListedCard>, NvmlError> {
    let mut cards = Vec::new();
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index).and_then(|device| card(&device, with_processes)) {
            Ok(card) => cards.push(card),
            // NVML counts a card that a device cgroup withholds, and CUDA does not.
            Err(NvmlError::NoPermission) => {}
            Err(error) => cards.push(ListedCard::Lost(error.to_string())),
        }
    }
    Ok(cards)
}

fn card(card: &Device<'_>, with_processes: bool) -> Result<ListedCard, NvmlError> {
    let node = optional(card.minor_number())?.map(|minor| format!("/dev/nvidia{minor}").into());
    let describe = |device: &Device<'_>| -> Result<ListedDevice, NvmlError> {
        let memory = optional(device.memory_info())?;
        Ok(ListedDevice {
            uuid: device.uuid()?,
            model: optional(device.name())?,
            memory: memory.as_ref().map(|memory| memory.total),
            is_integrated: false,
            node: node.clone(),
            load: optional(device.utilization_rates())?.map(|rates| rates.gpu),
            memory_used: memory.map(|memory| memory.used),
            processes: if with_processes { optional(processes(device))? } else { None },
        })
    };
    // Cards and drivers from before MIG refuse the question.
    if optional(card.mig_mode())?.is_none_or(|mode| mode.current == 0) {
        return describe(card).map(ListedCard::Whole);
    }
    // The count is the most that it could have, and the indexes of those that it has may have gaps.
    let slices = (0..card.mig_device_count()?).filter_map(|index| card.mig_device_by_index(index).ok());
    Ok(ListedCard::Sliced {
        uuid: card.uuid()?,
        slices: slices.map(|slice| describe(&slice)).collect::<Result<_, _>>()?,
    })
}

/// An answer that a healthy card may refuse. Any question can be the first to show that the card is lost, since the
/// library remembers its handle and its name.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(lost @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(lost),
        other => Ok(other.ok()),
    }
}

fn processes(device: &Device<'_>) -> Result<Vec<ListedProcess>, NvmlError> {
    let mut computing = device.running_compute_processes()?;
    computing.extend(device.mps_running_compute_processes().unwrap_or_default());
    computing.sort_by_key(|process| process.pid);
    computing.dedup_by_key(|process| process.pid);
    let drawing = device.running_graphics_processes().unwrap_or_default();
    let listed = |process: ProcessInfo| ListedProcess {
        pid: process.pid as i32,
        memory: if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { Some(bytes) } else { None },
        also_draws: drawing.iter().any(|other| other.pid == process.pid),
    };
    Ok(computing.into_iter().map(listed).collect())
}
