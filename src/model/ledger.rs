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

impl Grant {
    pub fn gpu_millis(&self) -> u64 {
        self.gpus.len() as u64 * self.gpu_share.millis()
    }
}

/// Use may exceed capacity: when jobs are adopted by an agent that was given less, and while some wait for others to give way.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ledger {
    capacity: Capacity,
    cpu_millis: u64,
    memory: u64,
    /// Thousandths in use, in the order of `capacity.gpus`.
    gpu_millis: Vec<u64>,
    /// What preemptible jobs have of each, where [`without`](Self::without) has left that out.
    lent_gpu_millis: Vec<u64>,
    /// The ids of GPUs that are not to be offered.
    pub withheld: Vec<String>,
}

impl Ledger {
    pub fn new(capacity: Capacity) -> Self {
        let withheld = capacity.gpus.iter().filter(|gpu| gpu.fault.is_some()).map(|gpu| gpu.id.clone()).collect();
        Self { gpu_millis: vec![0; capacity.gpus.len()], withheld, capacity, ..Self::default() }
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
        let offered =
            self.capacity.gpus.iter().zip(&self.gpu_millis).filter(|(gpu, _)| !self.withheld.contains(&gpu.id));
        Amount::from_millis(offered.map(|(_, used)| 1000u64.saturating_sub(*used)).sum())
    }

    /// As it is for a job that can have preemptible ones give way.
    pub fn without(&self, preemptible: &Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.saturating_sub(preemptible.cpu_millis),
            memory: self.memory.saturating_sub(preemptible.memory),
            gpu_millis: self
                .gpu_millis
                .iter()
                .zip(&preemptible.gpu_millis)
                .map(|(all, lent)| all.saturating_sub(*lent))
                .collect(),
            lent_gpu_millis: preemptible.gpu_millis.clone(),
            ..self.clone()
        }
    }

    /// Whether more is held than there is, of a GPU that this grant has.
    pub fn lacks_gpus_for(&self, grant: &Grant) -> bool {
        self.capacity.gpus.iter().zip(&self.gpu_millis).any(|(gpu, &used)| used > 1000 && grant.gpus.contains(&gpu.id))
    }

    /// The same, of anything that it has.
    pub fn lacks_room_for(&self, grant: &Grant) -> bool {
        (grant.cpus > Amount::ZERO && self.cpu_millis > self.capacity.cpus.millis())
            || (grant.memory > 0 && self.memory > self.capacity.memory)
            || self.lacks_gpus_for(grant)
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

    /// Fullest first, so that shares pack together and leave whole GPUs free. Those that a job would have to give up come last.
    pub fn pick_gpus(&self, request: &GpuRequest, allowed: impl Fn(&Gpu) -> bool) -> Option<Vec<String>> {
        let share = request.share().millis();
        let mut roomy: Vec<(&Gpu, u64)> = Vec::new();
        for (position, (gpu, used)) in self.capacity.gpus.iter().zip(&self.gpu_millis).enumerate() {
            if used + share <= 1000 && allowed(gpu) && request.accepts(gpu) && !self.withheld.contains(&gpu.id) {
                roomy.push((gpu, used + self.lent_gpu_millis.get(position).unwrap_or(&0)));
            }
        }
        roomy.sort_by_key(|(_, used)| (used + share > 1000, std::cmp::Reverse(*used)));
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
