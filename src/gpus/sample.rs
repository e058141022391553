//! Whose the processes on the GPUs are, by what `/proc` shows.

use std::collections::HashMap;

use super::model::{Occupant, Seen, is_bystander};
use crate::model::gpu_choice::Driver;
use crate::model::info::Stranger;
use crate::process::{gpu_claims, identity, users};

/// By UUID.
pub fn look(driver: &Driver, occupants: &HashMap<i32, Occupant>, claimant: &str) -> HashMap<String, Seen> {
    let occupant_of = |pid| {
        std::iter::successors(identity::stat(pid), |child| identity::stat(child.ppid))
            .find_map(|above| occupants.get_key_value(&above.pid))
            .or_else(|| occupants.get_key_value(&gpu_claims::worker_of_container(pid)?))
    };
    let claims = Vec::from_iter(gpu_claims::all(claimant));
    let mut seen: HashMap<String, Seen> = HashMap::new();
    for (_, device) in driver.devices() {
        let mut card = Seen { load: device.load, memory_used: device.memory_used, ..Seen::default() };
        // An adopted job may know its card by another id, but its worker's claim still has the UUID.
        let holds_it = |(&worker, occupant): (&i32, &Occupant)| {
            occupant.uuids.contains(&device.uuid)
                || claims.iter().any(|claim| claim.worker == worker && claim.uuid == device.uuid)
        };
        for process in device.processes.iter().flatten() {
            let occupant = occupant_of(process.pid);
            if occupant.is_some_and(holds_it) {
                continue;
            }
            let stranger = Stranger { job: occupant.map(|(_, occupant)| occupant.job), ..describe(process.pid) };
            match is_bystander(process, &stranger) {
                true => card.bystanders.push(stranger),
                false => card.outsiders.push(stranger),
            }
        }
        card.has_processes = device.processes.as_ref().map(|all| all.len() > card.bystanders.len());
        seen.insert(device.uuid.clone(), card);
    }
    for claim in claims {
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
        job: None,
    }
}
