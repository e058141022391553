//! What a look at the GPUs means.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::model::gpu_choice::ListedProcess;
use crate::model::ids::JobRef;
use crate::model::info::{GpuHolder, GpuUse, Stranger};
use crate::model::resources::Gpu;
use crate::model::text::some_of;
use crate::model::time::Timestamp;
use crate::model::units::GIB;

/// A desktop's daemons keep a few hundred megabytes each.
const SMALL: u64 = GIB;
/// In percent, what drawing a desktop may take.
const DESKTOP_LOAD: u32 = 20;
/// As much of `nvidia-cuda-mps-server` as the kernel keeps.
const MPS_SERVER: &str = "nvidia-cuda-mps";

/// An attempt that has a worker, with its GPUs if it has any.
#[derive(Debug, Clone)]
pub struct Held {
    pub gpus: Vec<String>,
    pub user: Option<String>,
    pub worker: i32,
    pub since: Timestamp,
}

/// One card, at one look.
#[derive(Debug, Clone, Default)]
pub struct Seen {
    pub load: Option<u32>,
    pub memory_used: Option<u64>,
    /// Whether anything computes on it, if the driver tells.
    pub has_processes: Option<bool>,
    /// Those of them that belong to no job that holds it.
    pub outsiders: Vec<Stranger>,
    /// Others that are there whether or not they have work.
    pub bystanders: Vec<Stranger>,
    /// Other agents' workers that have claimed it.
    pub claimed_by: Vec<Stranger>,
    /// This agent's that have.
    pub own_workers: Vec<Stranger>,
}

#[derive(Debug, Default)]
pub struct Knowledge {
    pub held: BTreeMap<JobRef, Held>,
    /// By UUID.
    seen: HashMap<String, Seen>,
    busy_at: HashMap<String, Timestamp>,
    /// Attempts from before this got their GPUs from an earlier agent.
    began: Timestamp,
}

/// A remote desktop or a browser keeps a small context for good, and the MPS server outlasts its clients.
pub fn is_bystander(process: &ListedProcess, who: &Stranger) -> bool {
    who.command.as_deref() == Some(MPS_SERVER) || (process.also_draws && process.memory.is_some_and(|has| has <= SMALL))
}

/// The job whose processes are below a worker.
pub struct Occupant {
    pub job: JobRef,
    /// Of the cards that it holds.
    pub uuids: Vec<String>,
}

impl Seen {
    fn is_busy(&self) -> Option<bool> {
        self.load.map(|load| load > 0).or(self.has_processes)
    }
}

impl Knowledge {
    pub fn new(began: Timestamp) -> Self {
        Self { began, ..Self::default() }
    }

    pub fn learn(&mut self, seen: HashMap<String, Seen>, now: Timestamp) {
        self.busy_at
            .extend(seen.iter().filter(|(_, card)| card.is_busy() == Some(true)).map(|(uuid, _)| (uuid.clone(), now)));
        self.seen = seen;
    }

    /// By worker.
    pub fn occupants(&self, gpus: &[Gpu]) -> HashMap<i32, Occupant> {
        let occupant = |(&job, held): (&JobRef, &Held)| {
            let uuids = gpus.iter().filter(|gpu| held.gpus.contains(&gpu.id)).filter_map(|gpu| gpu.uuid.clone());
            (held.worker, Occupant { job, uuids: uuids.collect() })
        };
        self.held.iter().map(occupant).collect()
    }

    fn holders<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = (&'a JobRef, &'a Held)> {
        self.held.iter().filter(|(_, held)| held.gpus.contains(&gpu.id))
    }

    fn card(&self, gpu: &Gpu) -> Option<&Seen> {
        self.seen.get(gpu.uuid.as_ref()?)
    }

    /// The workers that have the card though the ledger does not show it: other agents', and those of adopted jobs that
    /// hold it by another id, as they do once a card before it has gone.
    fn claimants<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = &'a Stranger> {
        let has_other_id = move |worker: &&Stranger| {
            let mut adopted = self.held.values().filter(|held| held.since < self.began);
            adopted.any(|held| held.worker == worker.pid && !held.gpus.contains(&gpu.id))
        };
        self.card(gpu).into_iter().flat_map(move |card| {
            let others = card.claimed_by.iter().filter(|_| !gpu.is_declared);
            others.chain(card.own_workers.iter().filter(has_other_id))
        })
    }

    fn strangers(&self, gpu: &Gpu) -> Vec<Stranger> {
        let Some(card) = self.card(gpu) else { return Vec::new() };
        // In a container the driver gives the host's pids, so one that is not found here may be the holder's.
        let is_held = self.holders(gpu).next().is_some();
        let outsiders = card.outsiders.iter().filter(|outsider| outsider.command.is_some() || !is_held);
        // Only a load that nothing else explains can be theirs.
        let is_unexplained = !is_held && card.outsiders.is_empty() && card.load > Some(DESKTOP_LOAD);
        let at_work = card.bystanders.iter().filter(|_| is_unexplained);
        outsiders.chain(at_work).chain(self.claimants(gpu)).cloned().collect()
    }

    /// By id, those that are not to be handed out, and why.
    pub fn withheld(&self, gpus: &[Gpu], avoids_busy: bool) -> BTreeMap<String, String> {
        let why = |gpu: &Gpu| {
            if let Some(fault) = &gpu.fault {
                return Some((gpu.id.clone(), fault.clone()));
            }
            let mut strangers = self.strangers(gpu);
            strangers.retain(|stranger| avoids_busy || self.claimants(gpu).any(|claimant| claimant == stranger));
            (!strangers.is_empty()).then(|| (gpu.id.clone(), format!("used by {}", some_of(strangers.iter()))))
        };
        gpus.iter().filter_map(why).collect()
    }

    pub fn use_of(&self, gpu: &Gpu, idle_after: Duration, now: Timestamp) -> GpuUse {
        let card = self.card(gpu);
        let busy_at = gpu.uuid.as_ref().and_then(|uuid| self.busy_at.get(uuid)).copied().unwrap_or_default();
        let holder = |(&job, held): (&JobRef, &Held)| GpuHolder {
            job,
            user: held.user.clone(),
            is_idle: card.and_then(Seen::is_busy) == Some(false) && now.since(held.since.max(busy_at)) >= idle_after,
        };
        GpuUse {
            id: gpu.id.clone(),
            holders: self.holders(gpu).map(holder).collect(),
            strangers: self.strangers(gpu),
            load: card.and_then(|card| card.load),
            memory_used: card.and_then(|card| card.memory_used),
            fault: gpu.fault.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ids::JobId;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_micros(seconds * 1_000_000)
    }

    fn gpu() -> Gpu {
        Gpu { uuid: Some("u".into()), ..Gpu::new("0") }
    }

    fn holding(knowledge: &mut Knowledge) {
        knowledge.held.insert(JobId(1).into(), Held { gpus: vec!["0".into()], user: None, worker: 9, since: at(100) });
    }

    #[test]
    fn a_pid_from_outside_the_container_is_a_stranger_unless_a_job_has_the_card() {
        let mut knowledge = Knowledge::default();
        let outsiders = vec![Stranger { pid: 7, ..Stranger::default() }];
        knowledge.learn([("u".into(), Seen { outsiders, ..Seen::default() })].into(), at(0));
        assert_eq!(knowledge.withheld(&[gpu()], true)["0"], "used by pid 7");
        assert!(knowledge.withheld(&[gpu()], false).is_empty());
        holding(&mut knowledge);
        assert!(knowledge.withheld(&[gpu()], true).is_empty());
    }

    #[test]
    fn a_bystander_takes_a_card_only_by_a_load_that_is_nobody_elses() {
        let mut knowledge = Knowledge::default();
        let is_withheld = |knowledge: &mut Knowledge, load| {
            let card = Seen { load, bystanders: vec![Stranger::default()], ..Seen::default() };
            knowledge.learn([("u".into(), card)].into(), at(0));
            !knowledge.withheld(&[gpu()], true).is_empty()
        };
        assert_eq!([None, Some(5), Some(90)].map(|load| is_withheld(&mut knowledge, load)), [false, false, true]);
        holding(&mut knowledge);
        assert!(!is_withheld(&mut knowledge, Some(90)));
    }

    #[test]
    fn a_pause_between_two_busy_looks_is_not_idleness() {
        let mut knowledge = Knowledge::default();
        holding(&mut knowledge);
        let is_idle = [(110, 0), (200, 90), (230, 0), (270, 0), (280, 5)].map(|(second, load)| {
            knowledge.learn([("u".into(), Seen { load: Some(load), ..Seen::default() })].into(), at(second));
            knowledge.use_of(&gpu(), Duration::from_secs(60), at(second)).holders[0].is_idle
        });
        assert_eq!(is_idle, [false, false, false, true, false]);
    }
}
