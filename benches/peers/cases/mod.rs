//! The cases, by name. Each checks that its work was done, and prints its own tables.

mod balancer;
mod cancel;
mod crowd;
mod followers;
mod history;
mod list;
mod logs;
mod memory;
mod requests;
mod sizes;
mod slow_sync;
mod throughput;

use crate::Result;
use crate::options::Options;

type Case = (&'static str, fn(&Options) -> Result);

const BESIDE_PEERS: &[Case] = &[
    ("library", throughput::library),
    ("array", throughput::array),
    ("slots", throughput::slots),
    ("submit", throughput::submit),
    ("run", throughput::round_trip),
    ("cancel", cancel::measure),
    ("list", list::measure),
    ("follow", logs::follow),
    ("latency", logs::latency),
    ("idle", memory::idle),
    ("per-job", memory::per_job),
    ("balancer", balancer::measure),
];

const GROWTH: &[Case] = &[
    ("history", history::measure),
    ("crowd", crowd::measure),
    ("followers", followers::measure),
    ("tail", logs::tail),
    ("requests", requests::measure),
    ("sizes", sizes::measure),
    ("sweeps", sizes::sweeps),
    ("slow-sync", slow_sync::measure),
];

pub fn select(names: &[String]) -> Result<Vec<Case>> {
    let all = || BESIDE_PEERS.iter().chain(GROWTH);
    let mut selected = if names.is_empty() { BESIDE_PEERS.to_vec() } else { Vec::new() };
    for name in names {
        match all().find(|(known, _)| known == name) {
            Some(case) => selected.push(*case),
            None if name == "growth" => selected.extend(GROWTH),
            None => {
                let known: Vec<_> = all().map(|(known, _)| *known).collect();
                return Err(format!("there is no case `{name}`; try growth, {}", known.join(", ")).into());
            }
        }
    }
    Ok(selected)
}
