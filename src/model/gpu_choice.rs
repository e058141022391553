//! Which GPUs to hand out, given the settings, the agent's environment and what the driver lists.

use super::resources::Gpu;

/// What NVIDIA's driver answered.
pub enum Driver {
    Absent,
    Fails(String),
    /// In the order of `nvidia-smi`.
    Lists(Vec<ListedCard>),
}

pub enum ListedCard {
    Whole(ListedDevice),
    /// It is in MIG mode, so only its slices can compute.
    Sliced {
        uuid: String,
        slices: Vec<ListedDevice>,
    },
    /// It does not answer, for this reason.
    Lost(String),
}

pub struct ListedDevice {
    pub uuid: String,
    pub model: Option<String>,
    pub memory: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Chosen {
    pub gpus: Vec<Gpu>,
    /// Why there are fewer than one would expect, each with what to do.
    pub problems: Vec<String>,
}

/// Those declared, else those in `visible`, which is `CUDA_VISIBLE_DEVICES`, else all.
pub fn choose(declared: Option<Vec<Gpu>>, visible: Option<&str>, driver: &Driver) -> Chosen {
    let cards = match driver {
        Driver::Absent => {
            return Chosen { gpus: declared.or(visible.map(read_visible)).unwrap_or_default(), problems: Vec::new() };
        }
        Driver::Fails(error) => {
            let problem =
                format!("NVIDIA's driver fails ({error}); mend it until `nvidia-smi` works, and restart the agent");
            return Chosen { gpus: declared.unwrap_or_default(), problems: vec![problem] };
        }
        Driver::Lists(cards) => cards,
    };
    let is_declared = declared.is_some();
    let all = || (0..cards.len()).map(|index| Gpu::new(index.to_string())).collect();
    let mut choice = Choice { cards, is_declared, taken: Vec::new(), chosen: Chosen::default() };
    for named in declared.or(visible.map(read_visible)).unwrap_or_else(all) {
        if choice.take(&named) {
            continue;
        }
        // The driver does not list slices by their old names, which CUDA still takes.
        if !is_declared && !named.id.starts_with("MIG-GPU-") {
            let problem =
                format!("CUDA_VISIBLE_DEVICES is read only up to {}, which `nvidia-smi -L` does not list", named.id);
            choice.chosen.problems.push(problem);
            break;
        }
        choice.chosen.gpus.push(named);
    }
    choice.chosen
}

/// As CUDA reads the list: it ends at the first entry that names no device, such as `-1`.
fn read_visible(list: &str) -> Vec<Gpu> {
    let names_device = |id: &&str| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    let mut seen = std::collections::HashSet::new();
    list.split(',').map(str::trim).take_while(names_device).filter(|id| seen.insert(*id)).map(Gpu::new).collect()
}

struct Choice<'a> {
    cards: &'a [ListedCard],
    is_declared: bool,
    /// Their UUIDs, since one device has several names.
    taken: Vec<&'a str>,
    chosen: Chosen,
}

impl<'a> Choice<'a> {
    /// Takes what `named` stands for, and says whether the driver lists it.
    fn take(&mut self, named: &Gpu) -> bool {
        let begins = |uuid: &str| named.id.contains('-') && uuid.starts_with(&named.id);
        for (index, card) in self.cards.iter().enumerate() {
            let has_index = named.id.parse() == Ok(index);
            match card {
                ListedCard::Whole(device) if has_index || begins(&device.uuid) => self.add(named.clone(), device),
                ListedCard::Sliced { uuid, slices } if has_index || begins(uuid) => self.add_slices(index, slices),
                ListedCard::Sliced { slices, .. } => match slices.iter().find(|slice| begins(&slice.uuid)) {
                    Some(slice) => self.add(named.clone(), slice),
                    None => continue,
                },
                ListedCard::Lost(error) if has_index => self
                    .chosen
                    .problems
                    .push(format!("GPU {index} does not answer ({error}); reset it or reboot, and restart the agent")),
                _ => continue,
            }
            return true;
        }
        false
    }

    fn add_slices(&mut self, index: usize, slices: &'a [ListedDevice]) {
        if slices.is_empty() {
            self.chosen.problems.push(format!(
                "GPU {index} is in MIG mode and has no slices; make some with `nvidia-smi mig`, and restart the agent"
            ));
        }
        for slice in slices {
            self.add(Gpu::new(&slice.uuid), slice);
        }
    }

    fn add(&mut self, named: Gpu, device: &'a ListedDevice) {
        if self.taken.contains(&device.uuid.as_str()) {
            return;
        }
        self.taken.push(&device.uuid);
        // CUDA does not count a lost or sliced card as NVML does, so an index could lead a job to another.
        let indexes_agree = self.cards.iter().all(|card| matches!(card, ListedCard::Whole(_)));
        self.chosen.gpus.push(Gpu {
            id: named.id,
            model: named.model.or(device.model.clone()),
            memory: device.memory,
            cuda_name: (!indexes_agree).then(|| device.uuid.clone()),
            uuid: Some(device.uuid.clone()),
            is_declared: self.is_declared,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::resources::parse_gpus;

    fn device(uuid: &str, model: &str) -> ListedDevice {
        ListedDevice { uuid: uuid.into(), model: Some(model.into()), memory: None }
    }

    fn two_cards() -> Driver {
        Driver::Lists(vec![ListedCard::Whole(device("GPU-000", "A100")), ListedCard::Whole(device("GPU-111", "T4"))])
    }

    /// Each GPU as `id=model`, and then the problems.
    fn chosen(declared: Option<&str>, visible: Option<&str>, driver: &Driver) -> (String, usize) {
        let chosen = choose(declared.map(|list| parse_gpus(list).unwrap()), visible, driver);
        let shown = |gpu: &Gpu| format!("{}={}", gpu.id, gpu.model.as_deref().unwrap_or_default());
        (chosen.gpus.iter().map(shown).collect::<Vec<_>>().join(" "), chosen.problems.len())
    }

    #[test]
    fn a_declaration_beats_the_environment_which_beats_the_driver() {
        assert_eq!(chosen(None, None, &two_cards()), ("0=A100 1=T4".into(), 0));
        assert_eq!(chosen(None, Some("GPU-11,-1,0"), &two_cards()), ("GPU-11=T4".into(), 0));
        assert_eq!(chosen(Some("1,MIG-aa,7=L4"), Some("0"), &two_cards()), ("1=T4 MIG-aa= 7=L4".into(), 0));
        assert_eq!(chosen(None, Some(""), &two_cards()), (String::new(), 0));
    }

    #[test]
    fn the_environment_makes_no_more_gpus_than_there_are() {
        assert_eq!(chosen(None, Some("0,1,2,3"), &two_cards()), ("0=A100 1=T4".into(), 1));
        assert_eq!(chosen(None, Some("1,5,0"), &two_cards()), ("1=T4".into(), 1));
        assert_eq!(chosen(None, Some("1,GPU-1,01"), &two_cards()), ("1=T4".into(), 0));
        assert_eq!(chosen(None, Some("0,1"), &Driver::Absent), ("0= 1=".into(), 0));
    }

    #[test]
    fn only_a_declaration_outlasts_a_failing_driver() {
        let driver = Driver::Fails("mismatch".into());
        assert_eq!(chosen(None, Some("0,1"), &driver), (String::new(), 1));
        assert_eq!(chosen(Some("0"), None, &driver), ("0=".into(), 1));
    }

    #[test]
    fn a_sliced_card_stands_for_its_slices_by_any_name() {
        let sliced = |uuid: &str, slices| ListedCard::Sliced { uuid: uuid.into(), slices };
        let driver = Driver::Lists(vec![
            sliced("GPU-0", vec![device("MIG-a", "1g"), device("MIG-b", "2g")]),
            sliced("GPU-1", vec![]),
        ]);
        assert_eq!(chosen(None, None, &driver), ("MIG-a=1g MIG-b=2g".into(), 1));
        assert_eq!(chosen(Some("MIG-b,0"), None, &driver), ("MIG-b=2g MIG-a=1g".into(), 0));
        assert_eq!(chosen(None, Some("GPU-0,MIG-GPU-1/2/0"), &driver), ("MIG-a=1g MIG-b=2g MIG-GPU-1/2/0=".into(), 0));
    }
}
