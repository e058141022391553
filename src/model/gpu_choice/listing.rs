//! What a driver says of its cards.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What the driver answered.
#[derive(Debug, Default, Serialize, Deserialize)]
pub enum Driver {
    #[default]
    Absent,
    /// What is wrong, and what to do about it.
    Fails(String),
    /// For how long it has been silent.
    Hangs(String),
    /// In the order of `nvidia-smi`, or of `rocminfo`.
    Lists(Vendor, Vec<ListedCard>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ListedCard {
    Whole(ListedDevice),
    /// It is in MIG mode, so only its slices can compute.
    Sliced {
        uuid: String,
        slices: Vec<ListedDevice>,
    },
    /// It does not answer, for this reason.
    Lost(String),
}

/// A whole card, or a slice.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListedDevice {
    pub uuid: String,
    pub model: Option<String>,
    pub memory: Option<u64>,
    /// Whether it is a CPU's small graphics part, which is counted with the others and is of little use to a job.
    pub is_integrated: bool,
    /// Its card's file under `/dev`.
    pub node: Option<PathBuf>,
    /// A slice has none.
    pub load: Option<u32>,
    pub memory_used: Option<u64>,
    /// Those that compute on it, as opposed to those that only draw.
    pub processes: Option<Vec<ListedProcess>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListedProcess {
    pub pid: i32,
    pub memory: Option<u64>,
    pub also_draws: bool,
}

impl Driver {
    pub fn cards(&self) -> &[ListedCard] {
        if let Self::Lists(_, cards) = self { cards } else { &[] }
    }

    pub fn is_amds(&self) -> bool {
        matches!(self, Self::Lists(Vendor::Amd, _))
    }

    /// Each that can compute, with its card's index.
    pub fn devices(&self) -> impl Iterator<Item = (usize, &ListedDevice)> {
        self.cards().iter().enumerate().flat_map(|(index, card)| {
            let devices = match card {
                ListedCard::Whole(device) => std::slice::from_ref(device),
                ListedCard::Sliced { slices, .. } => slices,
                ListedCard::Lost(_) => &[],
            };
            devices.iter().map(move |device| (index, device))
        })
    }

    /// Those that an index, or the beginning of a UUID, stands for. A sliced card stands for its slices.
    pub fn devices_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, &'a ListedDevice)> {
        let card = self.card_named(name).map(|(index, _)| index);
        let found = self.devices().filter(move |(index, device)| card == Some(*index) || begins(&device.uuid, name));
        found.take(if matches!(self.card_named(name), Some((_, ListedCard::Sliced { .. }))) { usize::MAX } else { 1 })
    }

    pub(super) fn card_named(&self, name: &str) -> Option<(usize, &ListedCard)> {
        self.cards().iter().enumerate().find(|(index, card)| match card {
            _ if name.parse() == Ok(*index) => true,
            ListedCard::Whole(ListedDevice { uuid, .. }) | ListedCard::Sliced { uuid, .. } => begins(uuid, name),
            ListedCard::Lost(_) => false,
        })
    }
}

fn begins(uuid: &str, name: &str) -> bool {
    name.contains('-') && uuid.starts_with(name)
}
