//! Asking NVIDIA's driver for its cards, through NVML, which is loaded only if it is there.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::model::gpu_choice::{Driver, ListedCard, ListedDevice};

pub fn ask() -> Driver {
    // The name without a version comes only with the development package.
    let listed = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().and_then(|nvml| cards(&nvml));
    match listed {
        Ok(cards) => Driver::Lists(cards),
        Err(NvmlError::LibloadingError(error)) => {
            tracing::debug!(%error, "no GPUs: NVML cannot be loaded");
            Driver::Absent
        }
        Err(error) => Driver::Fails(error.to_string()),
    }
}

fn cards(nvml: &Nvml) -> Result<Vec<ListedCard>, NvmlError> {
    let mut cards = Vec::new();
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index).and_then(|device| card(&device)) {
            Ok(card) => cards.push(card),
            // NVML counts a card that a device cgroup withholds, and CUDA does not.
            Err(NvmlError::NoPermission) => {}
            Err(error) => cards.push(ListedCard::Lost(error.to_string())),
        }
    }
    Ok(cards)
}

fn card(device: &Device<'_>) -> Result<ListedCard, NvmlError> {
    let whole = describe(device)?;
    // Cards and drivers from before MIG refuse the question.
    if !device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        return Ok(ListedCard::Whole(whole));
    }
    // The count is the most that it could have, and the indexes of those that it has may have gaps.
    let slices = (0..device.mig_device_count()?).filter_map(|index| device.mig_device_by_index(index).ok());
    Ok(ListedCard::Sliced { uuid: whole.uuid, slices: slices.map(|slice| describe(&slice)).collect::<Result<_, _>>()? })
}

fn describe(device: &Device<'_>) -> Result<ListedDevice, NvmlError> {
    let memory = device.memory_info().ok().map(|memory| memory.total);
    Ok(ListedDevice { uuid: device.uuid()?, model: device.name().ok(), memory })
}
