//! What a job asks for, and what a machine has.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::gpu_names::{Card, is_sold_as};
use super::text::counted;
use super::units::{Amount, GIB, format_size, parse_size};
use super::{ParseError, serde_as_text};

/// What is set aside for a job while it runs. CPUs and memory are limits too only if the agent enforces them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// CPUs; one by default.
    pub cpus: Amount,
    /// Memory, in bytes.
    pub memory: u64,
    /// GPUs.
    pub gpus: Option<GpuRequest>,
}

impl Default for Resources {
    fn default() -> Self {
        Self { cpus: Amount::ONE, memory: 0, gpus: None }
    }
}

impl Resources {
    /// The GPU request, unless it is for none.
    pub(crate) fn wanted_gpus(&self) -> Option<&GpuRequest> {
        self.gpus.as_ref().filter(|request| request.count > Amount::ZERO)
    }

    /// Whether a job that asks for these could run on what a host has reserved.
    pub(crate) fn fit_on_host(&self, has: &Self) -> bool {
        let gpus = |resources: &Self| resources.wanted_gpus().map(GpuRequest::count).unwrap_or_default();
        // Every job asks for one CPU unless it says otherwise, and a host need not reserve memory.
        gpus(self) <= gpus(has)
            && self.cpus <= has.cpus.max(Amount::ONE)
            && (self.memory <= has.memory || has.memory == 0)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&counted(self.cpus, "CPU"))?;
        if self.memory > 0 {
            write!(f, ", {}", format_size(self.memory))?;
        }
        self.wanted_gpus().map_or(Ok(()), |request| write!(f, ", {}", request.described()))
    }
}

/// GPUs by count, fraction, model or memory: `2`, `0.5`, `A100:4`, `40GB+:2`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GpuRequest {
    count: Amount,
    model: Option<String>,
    memory: Option<GpuMemory>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct GpuMemory {
    bytes: u64,
    or_more: bool,
}

impl GpuRequest {
    /// How many GPUs: a whole number, or a share of one.
    pub fn count(&self) -> Amount {
        self.count
    }

    /// The model, if only one will do.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Whether only the GPU's memory, which is not known, could rule it out.
    pub(crate) fn cannot_judge(&self, gpu: &Gpu) -> bool {
        gpu.memory.is_none() && self.memory.is_some() && Self { memory: None, ..self.clone() }.accepts(gpu)
    }

    /// The same count of exactly this model, unless any GPU would do.
    pub(crate) fn narrowed_to(self, model: Option<&str>) -> Self {
        match model.filter(|_| !self.kind().is_empty()) {
            Some(model) => Self { count: self.count, model: Some(model.into()), memory: None },
            None => self,
        }
    }

    /// How many devices the request touches.
    pub(crate) fn devices(&self) -> usize {
        self.count.millis().div_ceil(1000) as usize
    }

    /// How much of each of them it takes.
    pub(crate) fn share(&self) -> Amount {
        self.count.min(Amount::ONE)
    }

    pub(crate) fn accepts(&self, gpu: &Gpu) -> bool {
        let card = gpu.model.as_deref().map(Card::named);
        let model_fits = match &self.model {
            Some(wanted) => card.is_some_and(|card| card.answers_to(wanted, gpu.memory)),
            // A process can use only one slice, so several make no multi-GPU job.
            None => self.devices() <= 1 || !card.is_some_and(|card| card.is_slice()),
        };
        let memory_fits =
            |wanted: GpuMemory| gpu.memory.is_some_and(|has| is_sold_as(has, wanted.bytes, wanted.or_more));
        model_fits && self.memory.is_none_or(memory_fits)
    }

    /// How the request or the declaration could change, for it to accept more of these.
    fn advice(&self, gpus: &[Gpu]) -> Option<&'static str> {
        let is_slice = |gpu: &Gpu| gpu.model.as_deref().is_some_and(|model| Card::named(model).is_slice());
        if self.model.is_some() && gpus.iter().any(|gpu| gpu.model.is_none()) {
            Some("GPUs of no known model are declared with one as in `headlet agent --gpus 0-3=A100`")
        } else if gpus.iter().any(|gpu| self.cannot_judge(gpu)) {
            Some("only the driver can tell a GPU's memory, so ask by count or by model")
        } else if gpus.iter().any(|gpu| is_slice(gpu) && !self.accepts(gpu)) {
            Some("MIG slices are asked for as in `--gpus 1`, `--gpus 1g.10gb` or `--gpus MIG:2`")
        } else {
            None
        }
    }

    fn kind(&self) -> Vec<String> {
        let memory = self.memory.map(|GpuMemory { bytes, or_more }| {
            format!("{}GB{}", bytes as f64 / GIB as f64, if or_more { "+" } else { "" })
        });
        self.model.iter().cloned().chain(memory).collect()
    }

    pub(crate) fn described(&self) -> String {
        counted(self.count, &[self.kind(), vec!["GPU".into()]].concat().join(" "))
    }
}

impl From<u32> for GpuRequest {
    fn from(count: u32) -> Self {
        Self { count: count.into(), model: None, memory: None }
    }
}

impl FromStr for GpuRequest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = || ParseError::new(text, "a GPU request such as 2, 0.5, A100:4 or 40GB+:2");
        let mut parts: Vec<&str> = text.split(':').map(str::trim).collect();
        let count = parts.last().and_then(|last| last.parse::<Amount>().ok());
        parts.truncate(parts.len() - usize::from(count.is_some()));
        let count = count.unwrap_or(Amount::ONE);
        if count > Amount::ONE && !count.millis().is_multiple_of(1000) {
            return Err(ParseError::new(text, "a whole number of GPUs, or a share of one"));
        }
        let memory = parts.last().and_then(|last| {
            let size = last.trim_end_matches('+');
            let bytes = parse_size(size).ok().filter(|_| size.ends_with(['B', 'b']))?;
            Some(GpuMemory { bytes, or_more: last.ends_with('+') })
        });
        parts.truncate(parts.len() - usize::from(memory.is_some()));
        let is_model = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || " -_.".contains(c))
        };
        let model = match parts[..] {
            [] => None,
            // Not all of NVIDIA's cards have it in their names.
            [vendor] if vendor.eq_ignore_ascii_case("nvidia") => None,
            [model] if is_model(model) => Some(model.to_owned()),
            _ => return Err(invalid()),
        };
        Ok(Self { count, model, memory })
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&[self.kind(), vec![self.count.to_string()]].concat().join(":"))
    }
}
serde_as_text!(GpuRequest);

/// One GPU, or one MIG slice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gpu {
    /// Its index in `nvidia-smi` or `rocminfo`, its UUID, or the name that it was declared with.
    pub id: String,
    /// The model's name, if known.
    pub model: Option<String>,
    /// Its memory in bytes, if known.
    pub memory: Option<u64>,
    /// What a job finds in `CUDA_VISIBLE_DEVICES`, if not `id`.
    #[serde(skip)]
    pub(crate) cuda_name: Option<String>,
    /// Known if the driver lists it.
    #[serde(skip)]
    pub(crate) uuid: Option<String>,
    /// Whether the settings name it. Then it is this agent's, whatever other agents do.
    #[serde(skip)]
    pub(crate) is_declared: bool,
    /// Whether AMD's driver lists it.
    #[serde(skip)]
    pub(crate) is_amd: bool,
    /// Why it cannot be used now, in words that follow "GPU 0 is".
    #[serde(skip)]
    pub(crate) fault: Option<String>,
}

impl Gpu {
    /// A GPU of no known model or memory.
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            model: None,
            memory: None,
            cuda_name: None,
            uuid: None,
            is_declared: false,
            is_amd: false,
            fault: None,
        }
    }
}

/// Words for "whatever is found".
const ALL_GPUS: [&str; 5] = ["all", "auto", "true", "yes", "on"];
/// The last is how CUDA says it.
const NO_GPUS: [&str; 6] = ["", "none", "false", "no", "off", "-1"];
/// No machine has more, and a range comes from outside.
const LONGEST_RANGE: u32 = 1024;

fn is_among(words: &[&str], text: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()))
}

/// Reads the `gpus` setting. `None` leaves them to be detected.
pub(crate) fn parse_gpu_setting(text: &str) -> Result<Option<Vec<Gpu>>, ParseError> {
    if is_among(&ALL_GPUS, text) { Ok(None) } else { parse_gpus(text).map(Some) }
}

/// Reads GPUs declared by hand: `0,1,2,3`, `0-3`, `0=A100,1=T4`, or `none`.
pub fn parse_gpus(text: &str) -> Result<Vec<Gpu>, ParseError> {
    let invalid =
        || ParseError::new(text, "all, none, or a list of distinct GPU ids such as 0,1 or 0-3 or 0-3=A100,4=T4");
    let mut gpus: Vec<Gpu> = Vec::new();
    if is_among(&NO_GPUS, text) {
        return Ok(gpus);
    }
    for entry in text.split(',') {
        let (ids, model) = entry.split_once('=').unwrap_or((entry, ""));
        let model = Some(model.trim()).filter(|model| !model.is_empty());
        if model.is_some_and(|model| model.contains('=')) {
            return Err(invalid());
        }
        for id in gpu_ids(ids.trim()).ok_or_else(invalid)? {
            if gpus.iter().any(|gpu| gpu.id == id) {
                return Err(invalid());
            }
            gpus.push(Gpu { model: model.map(Into::into), ..Gpu::new(id) });
        }
    }
    match &gpus[..] {
        [only] if Card::named(&only.id).is_plain_model() => Err(invalid()),
        _ => Ok(gpus),
    }
}

/// An index, a range of them, or a name such as a UUID. `4xA100`, `A100:4` and `2.0` are none of these.
fn gpu_ids(text: &str) -> Option<Vec<String>> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        let is_sound = last.checked_sub(first)? < LONGEST_RANGE;
        return is_sound.then(|| (first..=last).map(|index| index.to_string()).collect());
    }
    let is_name = text.starts_with(|first: char| first.is_alphabetic() || first == '/')
        && text.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c));
    (is_name && !is_among(&ALL_GPUS, text) && !is_among(&NO_GPUS, text)).then(|| vec![text.into()])
}

/// What the agent may hand out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capacity {
    /// CPUs.
    pub cpus: Amount,
    /// Memory, in bytes.
    pub memory: u64,
    /// GPUs.
    pub gpus: Vec<Gpu>,
    /// Why there are no more of them.
    #[serde(skip)]
    pub(crate) gpu_problems: Vec<String>,
    /// The program through which their driver is asked, if it has anything to tell.
    #[serde(skip)]
    pub(crate) gpu_probe: Option<PathBuf>,
}

impl Capacity {
    pub(crate) fn has_fault_in(&self, ids: &[String]) -> bool {
        self.gpus.iter().any(|gpu| gpu.fault.is_some() && ids.contains(&gpu.id))
    }

    /// Whether the request would fit if nothing else ran.
    pub(crate) fn could_hold(&self, wanted: &Resources) -> bool {
        let has_gpus =
            |request: &GpuRequest| self.gpus.iter().filter(|gpu| request.accepts(gpu)).count() >= request.devices();
        wanted.cpus <= self.cpus && wanted.memory <= self.memory && wanted.wanted_gpus().is_none_or(has_gpus)
    }

    /// What it has, and why that may be of no use to a job that wants these.
    pub(crate) fn described_for(&self, wanted: &Resources) -> String {
        let Some(request) = wanted.wanted_gpus() else { return self.to_string() };
        let remarks = self.gpu_problems.iter().map(String::as_str).chain(request.advice(&self.gpus));
        remarks.fold(self.to_string(), |text, remark| format!("{text}; {remark}"))
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}, {}", counted(self.cpus, "CPU"), format_size(self.memory), counted(self.gpus.len(), "GPU"))?;
        let mut models: Vec<&str> = self.gpus.iter().filter_map(|gpu| gpu.model.as_deref()).collect();
        models.sort_unstable();
        models.dedup();
        match &self.gpus[..] {
            _ if !models.is_empty() => write!(f, " ({})", models.join(", ")),
            // Whoever declared it may have meant a count.
            [only] if only.id.parse().is_ok_and(|index: u32| index > 1) => write!(f, " (whose id is {})", only.id),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::units::MIB;

    fn accepts(request: &str, model: &str, mebibytes: u64) -> bool {
        let request: GpuRequest = request.parse().unwrap();
        assert_eq!(request.to_string().parse(), Ok(request.clone()));
        request.accepts(&Gpu { model: Some(model.into()), memory: Some(mebibytes * MIB), ..Gpu::new("0") })
    }

    #[test]
    fn models_match_by_whole_words() {
        assert!(accepts("A100:4", "NVIDIA A100-SXM4-80GB", 81920));
        assert!(accepts("a100-80GB", "NVIDIA A100-SXM4-80GB", 81920));
        assert!(accepts("RTX4090:0.5", "NVIDIA GeForce RTX 4090", 24564));
        assert!(!accepts("A10", "NVIDIA A100-SXM4-80GB", 81920));
        assert!(!accepts("L4", "NVIDIA L40S", 46068));
    }

    #[test]
    fn memory_matches_the_size_on_the_box() {
        assert!(accepts("NVIDIA:80GB:8", "NVIDIA H100 80GB HBM3", 81559));
        assert!(accepts("16GB", "Tesla T4", 15360));
        assert!(accepts("32GB+", "NVIDIA L40S", 46068));
        assert!(!accepts("32GB", "NVIDIA L40S", 46068));
    }

    #[test]
    fn no_card_passes_for_one_that_is_sold_with_more() {
        let cards = [(11264, 11), (11019, 11), (11441, 12), (12288, 12), (15109, 16), (16384, 16), (22731, 24)];
        let larger = [(24564, 24), (40960, 40), (46068, 48), (81559, 80), (95830, 94), (143771, 141), (4864, 5)];
        for (mebibytes, sold) in cards.into_iter().chain(larger) {
            let fits = |request: String| accepts(&request, "card", mebibytes);
            assert!(fits(format!("{sold}GB")) && fits(format!("{sold}GB+")), "{mebibytes}");
            assert!(!fits(format!("{}GB", sold + 1)) && !fits(format!("{}GB+", sold + 1)), "{mebibytes}");
        }
    }

    #[test]
    fn a_slice_is_not_the_card_that_it_was_cut_from() {
        let fits = |request| accepts(request, "NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864);
        for request in ["1", "0.5", "1g.5gb", "MIG:2", "A100-MIG", "1g.5gb:2", "5GB", "4GB+"] {
            assert!(fits(request), "{request}");
        }
        for request in ["2", "A100", "A100-40GB", "40GB", "2g.10gb", "1g.10gb", "4GB+:2"] {
            assert!(!fits(request), "{request}");
        }
        assert!(!accepts("3g.40gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19968));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "1.5", "-1", "A100:x", "A100:", ":2", "0,1"] {
            assert!(text.parse::<GpuRequest>().is_err(), "{text}");
        }
        assert!(parse_gpus("0,0").is_err());
    }
}
