//! Holding a job to what it reserves.

use serde::{Deserialize, Serialize};

use super::named_enum;
use super::resources::Resources;
use super::units::{Amount, format_size};

named_enum! {
    /// How reservations are made into limits.
    #[derive(Default)]
    Enforcement, "a kind of enforcement" {
        /// They are not.
        #[default]
        Off = "off",
        /// The kernel limits each job's memory, and weighs its CPU time.
        Cgroup = "cgroup",
        /// Each worker watches its job's memory. CPU time is not weighed.
        Watch = "watch",
    }
}

/// What a worker knows of its task's reservation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserved {
    pub cpus: Amount,
    /// 0 if it reserves none, and then it has no limit either.
    pub memory: u64,
    pub is_enforced: bool,
}

impl Reserved {
    /// `None` if the worker has no use for it.
    pub fn of(resources: &Resources, is_enforced: bool) -> Option<Self> {
        (is_enforced || resources.memory > 0).then_some(Self {
            cpus: resources.cpus,
            memory: resources.memory,
            is_enforced,
        })
    }

    pub fn memory_limit(self) -> Option<u64> {
        (self.is_enforced && self.memory > 0).then_some(self.memory)
    }

    /// In the range of `cpu.weight`, in which an ordinary process has 100.
    pub fn cpu_weight(self) -> u64 {
        (self.cpus.millis() / 10).clamp(1, 10_000)
    }

    pub fn threads(self) -> u64 {
        self.cpus.millis().div_ceil(1000).max(1)
    }
}

/// A task was ended for its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrun {
    pub limit: u64,
    /// The kernel stops it at the limit, whereas a watch sees it only beyond.
    pub used: u64,
}

impl std::fmt::Display for Overrun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ended for passing its memory limit of {}", format_size(self.limit))?;
        if self.used > self.limit {
            write!(f, ", with {}", format_size(self.used))?;
        }
        f.write_str("; raise --memory")
    }
}
