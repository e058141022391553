//! One node or pool, and what it lacks for a task.

use serde::{Deserialize, Serialize};

use super::accelerators::{Tpu, will_do};
use super::{Place, Verdict};
use crate::model::resources::{Gpu, GpuRequest, Resources};
use crate::model::text::counted;
use crate::model::units::{Amount, format_size};

/// A node, or the kind of node that a pool adds. `None` is not known.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    pub cpus: Option<Amount>,
    pub memory: Option<u64>,
    pub gpus: Vec<Gpu>,
    /// The names by which Ray can be asked for its GPUs.
    pub gpu_types: Vec<String>,
    pub tpu: Option<Tpu>,
    /// Whether its GPUs are judged as the agent judges its own, and not as labels that may leave things out.
    pub is_local: bool,
    /// For a node, the pool that added it.
    pub pool: Option<String>,
    /// For a pool, how many more nodes it may add.
    pub count: u32,
    /// For a pool, how many nodes it keeps even if they are idle.
    pub least: u32,
    /// Why it takes no work at all.
    pub excluded: Option<String>,
}

impl Machine {
    pub(super) fn place(&self, wanted: &Resources, is_pool: bool, gpu_type: Option<&str>) -> Place {
        let (kind, fits) = if is_pool { ("pool", Verdict::FitsAfterScaling) } else { ("node", Verdict::FitsNow) };
        let other_type = gpu_type.filter(|name| !self.gpu_types.iter().any(|own| own == name));
        let (verdict, reason) = match (self.lacks(wanted, is_pool), other_type) {
            (Some((Verdict::CannotFit, why)), _) => (Verdict::CannotFit, why),
            (_, Some(name)) => {
                (Verdict::CannotFit, format!("has {}, and a gang takes one type, here {name}", self.accelerators()))
            }
            (Some(unclear), None) => unclear,
            (None, None) => (fits, format!("has {}", self.described())),
        };
        Place { name: self.name.clone(), kind, verdict, reason }
    }

    fn accelerators(&self) -> String {
        let alike = self.gpus.chunk_by(|one, next| one.model == next.model).map(|gpus| {
            let model = gpus[0].model.as_deref().unwrap_or("of no known model");
            let size = gpus[0].memory.map(|bytes| format!(", {}", format_size(bytes)));
            format!("{} ({model}{})", counted(gpus.len(), "GPU"), size.unwrap_or_default())
        });
        match &self.tpu {
            Some(tpu) => tpu.to_string(),
            None if self.gpus.is_empty() => "no GPU".into(),
            None => alike.collect::<Vec<_>>().join(" and "),
        }
    }

    fn lacks_gpus(&self, request: &GpuRequest) -> Option<(Verdict, String)> {
        let answer = |gpu| match self.is_local {
            true => Some(request.accepts(gpu)).filter(|_| !request.cannot_judge(gpu)),
            false => will_do(request, gpu),
        };
        let answers: Vec<_> = self.gpus.iter().map(answer).collect();
        let enough = |doubted| answers.iter().filter(|answer| answer.unwrap_or(doubted)).count() >= request.devices();
        let has = self.accelerators();
        match (enough(false), enough(true)) {
            (true, _) => None,
            (_, true) => Some((Verdict::Unknown, format!("has {has}, whose exact size or form is not known"))),
            _ => Some((Verdict::CannotFit, format!("has {has}, and needs {}", request.described()))),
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
            (Some(request), None) => self.lacks_gpus(request),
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
