//! Clusters as lists of machines, and the verdict on a task.

mod accelerators;
mod machine;
mod machine_types;
mod quantity;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use self::accelerators::will_do;
pub use self::accelerators::{Tpu, gpus_of};
pub use self::machine::Machine;
pub use self::machine_types::machine_type;
pub use self::quantity::{parse_quantity, parse_shape};
use crate::model::named_enum;
use crate::model::resources::{Capacity, Gpu, Resources};
use crate::model::task_spec::TaskSpec;
use crate::model::text::counted;

named_enum! {
    /// From the best answer to the worst.
    Verdict, "a verdict" {
        /// The nodes are there. Other work may keep it waiting.
        FitsNow = "fits_now",
        FitsAfterScaling = "fits_after_scaling",
        Unknown = "unknown",
        CannotFit = "cannot_fit",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub nodes: Vec<Machine>,
    pub growth: Growth,
}

/// What nodes could be added.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Growth {
    Fixed,
    Pools {
        pools: Vec<Machine>,
        /// The most nodes that they may have together.
        cap: Option<u32>,
    },
    /// This autoscaler cannot be asked, and is taken to add whatever is needed.
    Opaque(String),
    /// Why that could not be found out.
    Unknown(String),
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fit {
    pub verdict: Verdict,
    pub reason: String,
    /// On each node.
    pub wanted: Resources,
    pub nodes: u32,
    pub places: Vec<Place>,
    /// The name by which Ray must be asked for these GPUs.
    #[serde(skip)]
    pub gpu_type: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Place {
    pub name: String,
    /// `node` or `pool`.
    pub kind: &'static str,
    pub verdict: Verdict,
    pub reason: String,
}

impl Cluster {
    pub fn of_one(capacity: Capacity) -> Self {
        let Capacity { cpus, memory, gpus, .. } = capacity;
        let machine = Machine {
            name: "this machine".into(),
            cpus: Some(cpus),
            memory: Some(memory),
            gpus,
            is_local: true,
            ..Machine::default()
        };
        Self { nodes: vec![machine], growth: Growth::Fixed }
    }

    /// The answer for the best of the task's choices, and the first of those.
    pub fn fit(&self, task: &TaskSpec) -> Fit {
        let first = self.fit_choice(&task.resources, task.nodes);
        let others = task.fallbacks.iter().map(|wanted| self.fit_choice(wanted, task.nodes));
        others.fold(first, |best, other| if other.verdict < best.verdict { other } else { best })
    }

    fn pools(&self) -> &[Machine] {
        if let Growth::Pools { pools, .. } = &self.growth { pools } else { &[] }
    }

    /// A gang asks Ray for one type of GPU, so nodes of different types do not add up.
    fn fit_choice(&self, wanted: &Resources, nodes: u32) -> Fit {
        let on_any = self.fit_on(wanted, nodes, None);
        let is_particular = wanted.wanted_gpus().filter(|request| !request.accepts(&Gpu::new("")));
        let Some(request) = is_particular.filter(|_| on_any.verdict != Verdict::CannotFit) else { return on_any };
        let types: BTreeSet<_> = self.nodes.iter().chain(self.pools()).flat_map(|one| &one.gpu_types).collect();
        let fits = types.into_iter().map(|name| self.fit_on(wanted, nodes, Some(name)));
        let rank = |fit: &Fit| {
            // Of `A100` and `A100-80G` on the same nodes, only the second keeps a gang off smaller cards.
            let is_exact =
                gpus_of(fit.gpu_type.as_deref(), None, 1).iter().all(|gpu| will_do(request, gpu) == Some(true));
            let able = fit.places.iter().filter(|place| place.verdict != Verdict::CannotFit).count();
            (fit.verdict, able == 0, !is_exact, Reverse(able))
        };
        match fits.min_by_key(rank) {
            // None of the types will do, so it is for an autoscaler to bring what was asked for.
            Some(best) if rank(&best).1 && !matches!(self.growth, Growth::Fixed | Growth::Pools { .. }) => on_any,
            best => best.unwrap_or(on_any),
        }
    }

    fn fit_on(&self, wanted: &Resources, nodes: u32, gpu_type: Option<&str>) -> Fit {
        let live = self.nodes.iter().map(|node| node.place(wanted, false, gpu_type));
        let places: Vec<_> = live.chain(self.pools().iter().map(|pool| pool.place(wanted, true, gpu_type))).collect();
        let most = |worst| self.most_nodes(&places, worst);
        let now = most(Verdict::FitsNow);
        let short = match (now, nodes) {
            (0, _) => format!("no node has {wanted}"),
            _ => format!("only {now} of the {nodes} nodes that it needs have {wanted}"),
        };
        let first = |verdict| places.iter().find(|place| place.verdict == verdict);
        let (verdict, reason) = match (&self.growth, first(Verdict::FitsAfterScaling), first(Verdict::Unknown)) {
            _ if now >= nodes => (Verdict::FitsNow, format!("{} can give {wanted}", counted(now, "node"))),
            (_, Some(pool), _) if most(Verdict::FitsAfterScaling) >= nodes => {
                (Verdict::FitsAfterScaling, format!("{short}, but the autoscaler can add to the pool {}", pool.name))
            }
            (Growth::Opaque(name), ..) => (
                Verdict::FitsAfterScaling,
                format!("{short}; {name} cannot be asked, so it is optimistically taken to add what is needed"),
            ),
            (Growth::Unknown(why), ..) => (Verdict::Unknown, format!("{short}, and {why}")),
            (_, _, Some(unclear)) if most(Verdict::Unknown) >= nodes => {
                (Verdict::Unknown, format!("{short} for certain; {} {}", unclear.name, unclear.reason))
            }
            (Growth::Pools { cap, .. }, ..) => {
                let cap = cap.map(|cap| format!(" within the cluster's limit of {}", counted(cap, "worker")));
                (Verdict::CannotFit, format!("{short}, and no pool can add enough that do{}", cap.unwrap_or_default()))
            }
            (Growth::Fixed, ..) => (Verdict::CannotFit, short),
        };
        Fit { verdict, reason, wanted: wanted.clone(), nodes, places, gpu_type: gpu_type.map(Into::into) }
    }

    /// How many nodes could be had at once from the places whose verdict is no worse than this.
    fn most_nodes(&self, places: &[Place], worst: Verdict) -> u32 {
        let is_able = |(_, place): &(&Machine, &Place)| place.verdict <= worst;
        let nodes: Vec<_> = self.nodes.iter().zip(places).filter(is_able).map(|(node, _)| node).collect();
        let mut room = if let Growth::Pools { cap: Some(cap), .. } = self.growth { cap } else { u32::MAX };
        let mut offered = 0u32;
        for (pool, place) in self.pools().iter().zip(places.iter().skip(self.nodes.len())) {
            let members = nodes.iter().filter(|node| node.pool.as_ref() == Some(&pool.name)).count() as u32;
            // Nodes of no use to the task make room once they are idle, but for those that their pool must keep.
            if place.verdict <= worst {
                offered = offered.saturating_add(pool.count);
                room = room.saturating_sub(members);
            } else {
                room = room.saturating_sub(members.max(pool.least));
            }
        }
        (nodes.len() as u32).saturating_add(offered.min(room))
    }
}

impl Fit {
    pub fn unknown(task: &TaskSpec, reason: String) -> Self {
        Self {
            verdict: Verdict::Unknown,
            reason,
            wanted: task.resources.clone(),
            nodes: task.nodes,
            places: Vec::new(),
            gpu_type: None,
        }
    }
}
