//! Clusters as lists of machines, and the verdict on a task.

mod accelerators;
mod machine_types;
mod quantity;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::accelerators::{Tpu, gpus_of};
pub use self::machine_types::machine_type;
pub use self::quantity::{parse_quantity, parse_shape};
use crate::model::named_enum;
use crate::model::resources::{Capacity, Gpu, Resources};
use crate::model::task_spec::TaskSpec;
use crate::model::text::counted;
use crate::model::units::{Amount, format_size};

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

/// A node, or the kind of node that a pool adds. `None` is not known.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    pub cpus: Option<Amount>,
    pub memory: Option<u64>,
    pub gpus: Vec<Gpu>,
    pub tpu: Option<Tpu>,
    /// 1 for a node. For a pool, how many more it may add.
    pub count: u32,
    /// Why it takes no work at all.
    pub excluded: Option<String>,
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
    Pools(Vec<Machine>),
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
            count: 1,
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

    fn fit_choice(&self, wanted: &Resources, nodes: u32) -> Fit {
        let mut places: Vec<_> = self.nodes.iter().map(|node| (node.place(wanted, false), node.count)).collect();
        let count = |places: &[(Place, u32)], worst| {
            places
                .iter()
                .filter(|(place, _)| place.verdict <= worst)
                .fold(0u32, |sum, (_, count)| sum.saturating_add(*count))
        };
        let now = count(&places, Verdict::FitsNow);
        if let Growth::Pools(pools) = &self.growth {
            places.extend(pools.iter().map(|pool| (pool.place(wanted, true), pool.count)));
        }
        let short = match (now, nodes) {
            (0, _) => format!("no node has {wanted}"),
            _ => format!("only {now} of the {nodes} nodes that it needs have {wanted}"),
        };
        let first = |verdict| places.iter().map(|(place, _)| place).find(|place| place.verdict == verdict);
        let (verdict, reason) = match (&self.growth, first(Verdict::FitsAfterScaling), first(Verdict::Unknown)) {
            _ if now >= nodes => (Verdict::FitsNow, format!("{} can give {wanted}", counted(now, "node"))),
            (_, Some(pool), _) if count(&places, Verdict::FitsAfterScaling) >= nodes => {
                (Verdict::FitsAfterScaling, format!("{short}, but the autoscaler can add to the pool {}", pool.name))
            }
            (Growth::Opaque(name), ..) => (
                Verdict::FitsAfterScaling,
                format!("{short}; {name} cannot be asked, so it is optimistically taken to add what is needed"),
            ),
            (Growth::Unknown(why), ..) => (Verdict::Unknown, format!("{short}, and {why}")),
            (_, _, Some(unclear)) if count(&places, Verdict::Unknown) >= nodes => {
                (Verdict::Unknown, format!("{short} for certain; {} {}", unclear.name, unclear.reason))
            }
            (Growth::Pools(_), ..) => (Verdict::CannotFit, format!("{short}, and no pool can add enough that do")),
            (Growth::Fixed, ..) => (Verdict::CannotFit, short),
        };
        Fit {
            verdict,
            reason,
            wanted: wanted.clone(),
            nodes,
            places: places.into_iter().map(|(place, _)| place).collect(),
        }
    }

    /// What a node or pool that could run it calls the GPU model that is wanted.
    pub fn name_for_model(&self, wanted: &Resources) -> Option<&str> {
        let pools = if let Growth::Pools(pools) = &self.growth { &pools[..] } else { &[] };
        let mut able = self.nodes.iter().chain(pools).filter(|machine| machine.lacks(wanted, false).is_none());
        able.next()?.gpus.first().map(|gpu| gpu.id.as_str())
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
        }
    }
}

impl Machine {
    fn place(&self, wanted: &Resources, is_pool: bool) -> Place {
        let (kind, fits) = if is_pool { ("pool", Verdict::FitsAfterScaling) } else { ("node", Verdict::FitsNow) };
        let (verdict, reason) =
            self.lacks(wanted, is_pool).unwrap_or_else(|| (fits, format!("has {}", self.described())));
        Place { name: self.name.clone(), kind, verdict, reason }
    }

    fn accelerators(&self) -> String {
        match (&self.tpu, self.gpus.first().map(|gpu| gpu.model.as_deref())) {
            (Some(tpu), _) => tpu.to_string(),
            (None, None) => "no GPU".into(),
            (None, Some(model)) => {
                format!("{} ({})", counted(self.gpus.len(), "GPU"), model.unwrap_or("of no known model"))
            }
        }
    }

    fn described(&self) -> String {
        let parts =
            [self.cpus.map(|cpus| counted(cpus, "CPU")), self.memory.map(format_size), Some(self.accelerators())];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// What rules it out, or else what is not known of it.
    fn lacks(&self, wanted: &Resources, is_pool: bool) -> Option<(Verdict, String)> {
        let no = |why| Some((Verdict::CannotFit, why));
        let unclear = |why: &str| Some((Verdict::Unknown, why.to_owned()));
        let request = wanted.wanted_gpus();
        let tpu = wanted.wanted_gpus().and_then(Tpu::asked_for);
        let accelerators = match (request, &tpu) {
            (_, Some(_)) if self.tpu.as_ref().is_some_and(|has| has.is_multi_host) => {
                no("is part of a multi-host TPU slice".into())
            }
            (_, Some(tpu)) if self.tpu.as_ref() != Some(tpu) => {
                no(format!("has {}, and exactly {tpu} are needed", self.accelerators()))
            }
            // Its nodes are tainted, so nothing else makes it grow.
            (None, _) if is_pool && self.tpu.is_some() => no("is kept for TPU work".into()),
            (None, _) | (_, Some(_)) => None,
            (Some(request), None)
                if self.gpus.iter().filter(|gpu| request.accepts(gpu)).count() >= request.devices() =>
            {
                None
            }
            (Some(request), None)
                if self.gpus.len() >= request.devices() && self.gpus.iter().any(|gpu| request.cannot_judge(gpu)) =>
            {
                unclear("has GPUs whose memory is not known")
            }
            (Some(request), None) => no(format!("has {}, and needs {}", self.accelerators(), request.described())),
        };
        // A TPU's machine type comes with the chips, so there is no choice of CPUs and memory.
        let is_checked = !(is_pool && tpu.is_some());
        let cpus = match self.cpus {
            Some(cpus) if cpus < wanted.cpus => no(format!("has {}, and needs {}", counted(cpus, "CPU"), wanted.cpus)),
            known => known.is_none().then(|| unclear("has a number of CPUs that is not known")).flatten(),
        };
        let memory = match self.memory {
            Some(has) if has < wanted.memory => {
                no(format!("has {}, and needs {}", format_size(has), format_size(wanted.memory)))
            }
            known => (known.is_none() && wanted.memory > 0)
                .then(|| unclear("has an amount of memory that is not known"))
                .flatten(),
        };
        let all = [
            self.excluded.clone().and_then(no),
            accelerators,
            cpus.filter(|_| is_checked),
            memory.filter(|_| is_checked),
        ];
        all.into_iter().flatten().min_by_key(|(verdict, _)| *verdict != Verdict::CannotFit)
    }
}
