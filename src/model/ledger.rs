//! The one account of which CPUs, memory and GPUs are in use.

use serde::{Deserialize, Serialize};

use super::resources::{Capacity, Gpu, GpuRequest, Resources};
use super::units::Amount;

/// What one attempt holds.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub cpus: Amount,
    pub memory: u64,
    pub gpus: Vec<String>,
    /// How much of each of those GPUs.
    pub gpu_share: Amount,
}

/// Use may exceed capacity, when jobs are adopted by an agent that was given less.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ledger {
    capacity: Capacity,
    cpu_millis: u64,
    memory: u64,
    /// Thousandths in use, in the order of `capacity.gpus`.
    gpu_millis: Vec<u64>,
}

impl Ledger {
    pub fn new(capacity: Capacity) -> Self {
        Self { gpu_millis: vec![0; capacity.gpus.len()], capacity, cpu_millis: 0, memory: 0 }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn free_cpus(&self) -> Amount {
        Amount::from_millis(self.capacity.cpus.millis().saturating_sub(self.cpu_millis))
    }

    pub fn free_memory(&self) -> u64 {
        self.capacity.memory.saturating_sub(self.memory)
    }

    pub fn free_gpus(&self) -> Amount {
        Amount::from_millis(self.gpu_millis.iter().map(|used| 1000u64.saturating_sub(*used)).sum())
    }

    /// What the request would be given now, from among the GPUs that `allowed` accepts.
    pub fn offer(&self, wanted: &Resources, allowed: impl Fn(&Gpu) -> bool) -> Option<Grant> {
        if wanted.cpus > self.free_cpus() || wanted.memory > self.free_memory() {
            return None;
        }
        let (gpus, gpu_share) = match wanted.wanted_gpus() {
            Some(request) => (self.pick_gpus(request, allowed)?, request.share()),
            None => (Vec::new(), Amount::ZERO),
        };
        Some(Grant { cpus: wanted.cpus, memory: wanted.memory, gpus, gpu_share })
    }

    /// Fullest first, so that shares pack together and leave whole GPUs free.
    pub fn pick_gpus(&self, request: &GpuRequest, allowed: impl Fn(&Gpu) -> bool) -> Option<Vec<String>> {
        let mut roomy: Vec<(&Gpu, u64)> = (self.capacity.gpus.iter().zip(self.gpu_millis.iter().copied()))
            .filter(|(gpu, used)| used + request.share().millis() <= 1000 && allowed(gpu) && request.accepts(gpu))
            .collect();
        roomy.sort_by_key(|(_, used)| std::cmp::Reverse(*used));
        Some(roomy.get(..request.devices())?.iter().map(|(gpu, _)| gpu.id.clone()).collect())
    }

    pub fn hold(&mut self, grant: &Grant) {
        self.adjust(grant, u64::saturating_add);
    }

    pub fn release(&mut self, grant: &Grant) {
        self.adjust(grant, u64::saturating_sub);
    }

    fn adjust(&mut self, grant: &Grant, apply: fn(u64, u64) -> u64) {
        self.cpu_millis = apply(self.cpu_millis, grant.cpus.millis());
        self.memory = apply(self.memory, grant.memory);
        for (gpu, used) in self.capacity.gpus.iter().zip(&mut self.gpu_millis) {
            if grant.gpus.contains(&gpu.id) {
                *used = apply(*used, grant.gpu_share.millis());
            }
        }
    }
}
