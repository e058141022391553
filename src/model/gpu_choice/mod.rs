//! Which GPUs to hand out, given the settings, the agent's environment and what the driver lists.

mod listing;
#[cfg(test)]
mod tests;
pub mod variables;

pub use self::listing::{Driver, ListedCard, ListedDevice, ListedProcess, Vendor};
use super::environment::Environment;
use super::resources::Gpu;

#[derive(Debug, Default)]
pub struct Chosen {
    pub gpus: Vec<Gpu>,
    /// Why there are fewer than one would expect, each with what to do.
    pub problems: Vec<String>,
}

/// Those declared, else those that the agent's environment leaves it, else all.
pub fn choose(declared: Option<&[Gpu]>, env: &Environment, driver: &Driver) -> Chosen {
    let is_declared = declared.is_some();
    let declared = declared.map(|gpus| gpus.iter().map(|gpu| Gpu { is_declared, ..gpu.clone() }).collect::<Vec<_>>());
    let visible = variables::visible_in(env, driver.is_amds()).as_deref().map(read_visible);
    match driver {
        Driver::Absent => return Chosen { gpus: declared.or(visible).unwrap_or_default(), problems: Vec::new() },
        Driver::Fails(problem) => {
            return Chosen { gpus: declared.unwrap_or_default(), problems: vec![problem.clone()] };
        }
        Driver::Hangs(silence) => {
            // A job that touched one would hang in the kernel too, where nothing can end it.
            let gpus = declared.into_iter().flatten().map(|gpu| Gpu { fault: fault(silence), ..gpu }).collect();
            let problem = format!("{silence}, so no GPU is handed out until it does; try `nvidia-smi` or `amd-smi`");
            return Chosen { gpus, problems: vec![problem] };
        }
        Driver::Lists(..) => {}
    }
    let all = || {
        let is_integrated = |card: &ListedCard| matches!(card, ListedCard::Whole(device) if device.is_integrated);
        let cards = driver.cards().iter().enumerate().filter(|(_, card)| !is_integrated(card));
        cards.map(|(index, _)| Gpu::new(index.to_string())).collect()
    };
    let lister = if driver.is_amds() { "rocminfo" } else { "nvidia-smi -L" };
    let mut chosen = Chosen::default();
    for named in declared.or(visible).unwrap_or_else(all) {
        let id = &named.id;
        if chosen.take(&named, driver) {
            continue;
        }
        // The driver does not list slices by their old names, which CUDA still takes, nor names of the user's own.
        if !names_device(id) || id.starts_with("MIG-GPU-") {
            chosen.gpus.push(named);
        } else if is_declared {
            chosen
                .problems
                .push(format!("GPU {id} is declared, and `{lister}` does not list it; correct the `gpus` setting"));
        } else {
            let list = if driver.is_amds() { "the list of visible devices" } else { variables::VISIBLE_GPUS };
            chosen.problems.push(format!("{list} is read only up to {id}, which `{lister}` does not list"));
            break;
        }
    }
    chosen
}

fn names_device(id: &str) -> bool {
    id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-")
}

/// As CUDA reads the list: it ends at the first entry that names no device, such as `-1`.
fn read_visible(list: &str) -> Vec<Gpu> {
    let mut seen = std::collections::HashSet::new();
    list.split(',')
        .map(str::trim)
        .take_while(|id| names_device(id))
        .filter(|id| seen.insert(*id))
        .map(Gpu::new)
        .collect()
}

fn fault(why: &str) -> Option<String> {
    Some(format!("out of order ({why})"))
}

/// What leads a job to this device, which is on the card with this index.
fn cuda_name(id: &str, (index, device): (usize, &ListedDevice), driver: &Driver) -> Option<String> {
    // CUDA does not count a lost or sliced card as NVML does, so from there on an index could lead a job to another.
    let index_holds = driver.cards().iter().take(index + 1).all(|card| matches!(card, ListedCard::Whole(_)));
    let is_named_by_index = id.parse::<u32>().is_ok();
    if driver.is_amds() || (index_holds && is_named_by_index) {
        Some(index.to_string())
    } else {
        (is_named_by_index || !index_holds).then(|| device.uuid.clone())
    }
}

impl Chosen {
    /// Takes what `named` stands for, and says whether the driver lists it.
    fn take(&mut self, named: &Gpu, driver: &Driver) -> bool {
        let card = driver.card_named(&named.id);
        match card {
            Some((index, ListedCard::Lost(error))) => self.note_lost(&index.to_string(), error),
            Some((index, ListedCard::Sliced { slices, .. })) if slices.is_empty() => self
                .problems
                .push(format!("GPU {index} is in MIG mode and has no slices; make some with `nvidia-smi mig`")),
            _ => {}
        }
        let mut is_listed = card.is_some();
        for found @ (_, device) in driver.devices_named(&named.id) {
            is_listed = true;
            // One device has several names.
            if self.gpus.iter().any(|gpu| gpu.uuid.as_ref() == Some(&device.uuid)) {
                continue;
            }
            let (id, model) = match card {
                Some((_, ListedCard::Sliced { .. })) => (&device.uuid, None),
                _ => (&named.id, named.model.clone()),
            };
            self.gpus.push(Gpu {
                id: id.clone(),
                model: model.or(device.model.clone()),
                memory: device.memory,
                cuda_name: cuda_name(id, found, driver),
                uuid: Some(device.uuid.clone()),
                is_amd: driver.is_amds(),
                ..named.clone()
            });
        }
        is_listed
    }

    fn note_lost(&mut self, id: &str, why: &str) {
        let problem = format!("GPU {id} does not answer ({why}); reset it or reboot");
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// This choice, for an agent that has been handing out the `earlier` ones.
    ///
    /// Running jobs hold those by id, so each keeps its id wherever the driver lists it now. One that has gone stays,
    /// with its fault, so that jobs wait for it.
    pub fn after(mut self, earlier: &[Gpu], driver: &Driver) -> Self {
        let fresh = std::mem::take(&mut self.gpus);
        for gpu in earlier {
            let Some(uuid) = &gpu.uuid else { continue };
            if let Some(found) = driver.devices().find(|(_, device)| device.uuid == *uuid) {
                self.gpus.push(Gpu { cuda_name: cuda_name(&gpu.id, found, driver), fault: None, ..gpu.clone() });
            } else if let Some(why) = self.why_gone(gpu, uuid, driver) {
                self.gpus.push(Gpu { fault: fault(&why), ..gpu.clone() });
            }
        }
        let kept = self.gpus.len();
        for new in &fresh {
            let clashes = |old: &Gpu| {
                old.id == new.id || old.uuid == new.uuid || (new.uuid.is_some() && old.is_amd != new.is_amd)
            };
            if !self.gpus[..kept].iter().any(clashes) {
                self.gpus.push(new.clone());
            }
        }
        if self.gpus.len() > kept {
            self.gpus.sort_by_key(|gpu| fresh.iter().position(|new| new.id == gpu.id));
        }
        self
    }

    /// `None` if an admin has cut its card anew, so that it will not be back.
    fn why_gone(&mut self, gpu: &Gpu, uuid: &str, driver: &Driver) -> Option<String> {
        let error_of = |card: &ListedCard| if let ListedCard::Lost(error) = card { Some(error.clone()) } else { None };
        let own_error = driver.card_named(&gpu.id).and_then(|(_, card)| error_of(card));
        let error = own_error.or_else(|| driver.cards().iter().find_map(error_of));
        let why = match driver {
            Driver::Fails(why) | Driver::Hangs(why) => return Some(why.clone()),
            Driver::Lists(..) if driver.card_named(uuid).is_some() || (uuid.starts_with("MIG-") && error.is_none()) => {
                return None;
            }
            _ => error.unwrap_or_else(|| "the driver no longer lists it".into()),
        };
        self.note_lost(&gpu.id, &why);
        Some(why)
    }
}
