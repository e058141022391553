//! Asking NVIDIA's driver for its cards, through NVML, which is loaded only if it is there.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::model::gpu_choice::{Driver, ListedCard, ListedDevice};

pub fn open() -> Result<Nvml, NvmlError> {
    // The name without a version comes only with the development package.
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

pub fn ask() -> Driver {
    match open().and_then(|nvml| cards(&nvml)) {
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
    Ok(match slices(device)? {
        Some(slices) => {
            ListedCard::Sliced { uuid: whole.uuid, slices: slices.iter().map(describe).collect::<Result<_, _>>()? }
        }
        None => ListedCard::Whole(whole),
    })
}

/// `None` unless it is in MIG mode.
fn slices<'a>(device: &Device<'a>) -> Result<Option<Vec<Device<'a>>>, NvmlError> {
    // Cards and drivers from before MIG refuse the question.
    if !device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        return Ok(None);
    }
    // The count is the most that it could have, and the indexes of those that it has may have gaps.
    Ok(Some((0..device.mig_device_count()?).filter_map(|index| device.mig_device_by_index(index).ok()).collect()))
}

fn describe(device: &Device<'_>) -> Result<ListedDevice, NvmlError> {
    let memory = device.memory_info().ok().map(|memory| memory.total);
    Ok(ListedDevice { uuid: device.uuid()?, model: device.name().ok(), memory })
}

/// What a card or a slice is doing. A slice has no load.
pub struct Activity {
    pub uuid: String,
    pub load: Option<u32>,
    pub memory_used: Option<u64>,
    /// The processes that compute on it, as opposed to those that only draw.
    pub pids: Option<Vec<i32>>,
}

/// Of each that answers.
pub fn activity(nvml: &Nvml) -> Vec<Activity> {
    let cards = (0..nvml.device_count().unwrap_or(0)).filter_map(|index| nvml.device_by_index(index).ok());
    let devices = cards.flat_map(|card| slices(&card).ok().flatten().unwrap_or_else(|| vec![card]));
    let read = |device: Device<'_>| {
        Some(Activity {
            uuid: device.uuid().ok()?,
            load: device.utilization_rates().ok().map(|rates| rates.gpu),
            memory_used: device.memory_info().ok().map(|memory| memory.used),
            pids: device
                .running_compute_processes()
                .ok()
                .map(|all| all.iter().map(|process| process.pid as i32).collect()),
        })
    };
    devices.filter_map(read).collect()
}
