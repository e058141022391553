//! One look at the GPUs. It blocks, for seconds if the driver is asleep.

use std::collections::{HashMap, HashSet};

use nvml_wrapper::Nvml;

use super::model::Seen;
use crate::model::info::Stranger;
use crate::process::machine::nvml;
use crate::process::{gpu_claims, identity, users};

/// By UUID. `driver` is opened if need be, and kept for the next look.
pub fn look(driver: &mut Option<Nvml>, workers: &HashSet<i32>, claimant: &str) -> HashMap<String, Seen> {
    if driver.is_none() {
        *driver = nvml::open().inspect_err(|error| tracing::warn!(%error, "cannot see who uses the GPUs")).ok();
    }
    let is_ours = |pid| {
        std::iter::successors(identity::stat(pid), |child| identity::stat(child.ppid))
            .any(|above| workers.contains(&above.pid))
    };
    let mut seen: HashMap<String, Seen> = HashMap::new();
    for card in driver.iter().flat_map(nvml::activity) {
        let outsiders = card.pids.iter().flatten().filter(|&&pid| !is_ours(pid)).map(|&pid| describe(pid)).collect();
        let has_processes = card.pids.map(|pids| !pids.is_empty());
        seen.insert(
            card.uuid,
            Seen { load: card.load, memory_used: card.memory_used, has_processes, outsiders, claimed_by: Vec::new() },
        );
    }
    for claim in gpu_claims::of_others(claimant) {
        seen.entry(claim.uuid).or_default().claimed_by.push(describe(claim.worker));
    }
    seen
}

fn describe(pid: i32) -> Stranger {
    let status = procfs::process::Process::new(pid).and_then(|process| process.status()).ok();
    Stranger {
        pid,
        user: status.as_ref().map(|status| users::name_of(status.ruid)),
        command: status.map(|status| status.name),
    }
}
