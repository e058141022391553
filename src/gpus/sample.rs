//! Whose the processes on the GPUs are, by what `/proc` shows.

use std::collections::{HashMap, HashSet};

use super::model::{Seen, is_bystander};
use crate::model::gpu_choice::Driver;
use crate::model::info::Stranger;
use crate::process::{gpu_claims, identity, users};

/// By UUID.
pub fn look(driver: &Driver, workers: &HashSet<i32>, claimant: &str) -> HashMap<String, Seen> {
    let is_ours = |pid| {
        std::iter::successors(identity::stat(pid), |child| identity::stat(child.ppid))
            .any(|above| workers.contains(&above.pid))
            || gpu_claims::worker_of_container(pid).is_some_and(|worker| workers.contains(&worker))
    };
    let mut seen: HashMap<String, Seen> = HashMap::new();
    for (_, device) in driver.devices() {
        let mut card = Seen { load: device.load, memory_used: device.memory_used, ..Seen::default() };
        for process in device.processes.iter().flatten().filter(|process| !is_ours(process.pid)) {
            let stranger = describe(process.pid);
            match is_bystander(process, &stranger) {
                true => card.bystanders.push(stranger),
                false => card.outsiders.push(stranger),
            }
        }
        card.has_processes = device.processes.as_ref().map(|all| all.len() > card.bystanders.len());
        seen.insert(device.uuid.clone(), card);
    }
    for claim in gpu_claims::all(claimant) {
        let card = seen.entry(claim.uuid).or_default();
        match claim.is_own {
            true => card.own_workers.push(describe(claim.worker)),
            false => card.claimed_by.push(describe(claim.worker)),
        }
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
