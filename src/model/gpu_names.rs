//! Whether the short name that a job asks for is that of a card as its driver or a label spells it.

use super::units::GIB;

/// GiB, for the models whose names do not always say. The usual size is first.
const MEMORY: [(&str, &[u64]); 15] = [
    ("k80", &[12]),
    ("p4", &[8]),
    ("p100", &[16, 12]),
    ("t4", &[16]),
    ("v100", &[16, 32]),
    ("a10", &[24]),
    ("a10g", &[24]),
    ("a40", &[48]),
    ("a100", &[40, 80]),
    ("l4", &[24]),
    ("l40", &[48]),
    ("l40s", &[48]),
    ("h100", &[80, 94]),
    ("h200", &[141]),
    ("b200", &[180]),
];
/// How the words begin that tell one form of a model from another.
const FORMS: [&str; 13] =
    ["sxm", "pcie", "nvl", "hbm", "mega", "ada", "sff", "blackwell", "server", "workstation", "wk", "ws", "maxq"];
/// GiB, as cards are sold. Smaller ones come in every whole size.
const SIZES_SOLD: [u64; 16] = [8, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96, 141, 192];

/// A card's name, in lower-case words.
pub struct Card(Vec<String>);

impl Card {
    pub fn named(name: &str) -> Self {
        Self(words(name).collect())
    }

    /// Whether `A100-80GB-SXM` names `NVIDIA A100-SXM4-80GB`. Whole words must match: `L4` is no `L40S`.
    pub fn answers_to(&self, wanted: &str, memory: Option<u64>) -> bool {
        if self.is_slice() {
            return self.slice_answers_to(&Self::named(wanted));
        }
        let unsaid = self.unsaid_words();
        let has_size = |size: u64| {
            let memory = memory.or_else(|| Some(self.gibibytes()?.saturating_mul(GIB)));
            memory.is_some_and(|memory| is_sold_as(memory, size.saturating_mul(GIB), false))
        };
        words(wanted).all(|word| {
            // Some catalogs write the variant without a dash, as in RTXPRO6000WS.
            let mut stems = unsaid.iter().filter_map(|variant| word.strip_suffix(variant));
            self.spells(&word)
                || stems.any(|stem| stem.is_empty() || self.spells(stem))
                || size_in(&word).is_some_and(has_size)
        })
    }

    /// The driver names one as in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    pub fn is_slice(&self) -> bool {
        self.has("mig")
    }

    /// Whoever names only the card wants all of it, and a size in the request is the slice's own.
    fn slice_answers_to(&self, wanted: &Self) -> bool {
        let is_in_profile = |word: &String| self.0.iter().skip_while(|own| *own != "mig").any(|own| own == word);
        wanted.0.iter().any(is_in_profile)
            && wanted.0.iter().all(|word| is_in_profile(word) || (size_in(word).is_none() && self.spells(word)))
    }

    /// The memory that its name gives, or else what is usual for the model.
    fn gibibytes(&self) -> Option<u64> {
        self.sizes().first().copied()
    }

    /// Each size, in GiB, that a card of this name may have. There are none for a model that is not known here.
    pub fn sizes(&self) -> Vec<u64> {
        if let Some(named) = self.0.iter().rev().find_map(|word| size_in(word)) {
            return vec![named];
        }
        match MEMORY.iter().find(|(model, _)| self.has(model)) {
            Some(("h100", _)) if self.has("nvl") => vec![94],
            Some(("h100", _)) if self.has_form() => vec![80],
            Some((_, sizes)) => sizes.to_vec(),
            None => Vec::new(),
        }
    }

    /// The well-known model that it is of, such as `a100`.
    pub fn model(&self) -> Option<&'static str> {
        MEMORY.iter().map(|(model, _)| *model).find(|model| self.has(model))
    }

    /// The words of `wanted` that a label such as `H100` leaves open: the card's driver may have them or not.
    pub fn leaves_open(&self, wanted: &str, knows_size: bool) -> Vec<String> {
        // Some schedulers cut `GeForce RTX 3090` down to `G`, and `RTX A6000` to `RTX`.
        let is_cut = self.0 == ["g"] || self.0 == ["rtx"];
        let is_rtx = |word: String| {
            let is_a_series = word.len() == 5 && word.strip_prefix('a').is_some_and(|rest| rest.parse::<u32>().is_ok());
            is_a_series || word.starts_with("rtx") || word.starts_with("gtx")
        };
        if is_cut && words(wanted).any(is_rtx) {
            return words(wanted).collect();
        }
        // A MIG profile, such as `1g.5gb`, reads as two sizes, and a label would have named it.
        let is_profile = words(wanted).filter_map(|word| size_in(&word)).count() > 1;
        let is_open = |word: &String| match size_in(word) {
            Some(_) => !knows_size && !is_profile,
            None => ["nvidia", "tesla"].contains(&word.as_str()) || (is_form(word) && !self.has_form()),
        };
        words(wanted).filter(is_open).collect()
    }

    fn has_form(&self) -> bool {
        self.0.iter().any(|word| is_form(word)) || self.unsaid_words().contains(&"sxm")
    }

    /// Whether the name is a well-known model's and no more, such as `T4` or `A100-80GB`.
    pub fn is_plain_model(&self) -> bool {
        let is_model = |word: &str| word.starts_with("rtx") || MEMORY.iter().any(|(model, _)| *model == word);
        self.0
            .split_first()
            .is_some_and(|(first, rest)| is_model(first) && rest.iter().all(|word| size_in(word).is_some()))
    }

    fn has(&self, word: &str) -> bool {
        self.0.iter().any(|own| own == word)
    }

    /// Whether this is one word of the name, or several in a row without their spaces.
    fn spells(&self, word: &str) -> bool {
        for start in 0..self.0.len() {
            let mut rest = word;
            for own in &self.0[start..] {
                match rest.strip_prefix(own.as_str()) {
                    Some("") => return true,
                    Some(shorter) => rest = shorter,
                    None => break,
                }
            }
        }
        false
    }

    /// What catalogs call this variant, and its driver does not.
    fn unsaid_words(&self) -> Vec<&'static str> {
        let mut unsaid = Vec::new();
        // From Hopper on, the driver marks the other forms and leaves SXM unmarked. A bare "H100" could be any.
        let is_unmarked = !self.has("pcie") && !self.has("nvl") && (self.has("nvidia") || self.has("hbm3"));
        if is_unmarked && ["h100", "h200", "h800"].iter().any(|model| self.has(model)) {
            unsaid.extend(["sxm", "sxm5"]);
        } else if self.has("b200") || self.has("b300") {
            unsaid.extend(["sxm", "sxm6"]);
        } else if self.0.iter().any(|word| word.starts_with("sxm")) {
            unsaid.push("sxm");
        }
        // Google's H100-MEGA is this card in a machine with a faster network.
        if self.has("h100") && self.has("hbm3") {
            unsaid.push("mega");
        }
        if self.has("workstation") && !self.spells("maxq") {
            unsaid.extend(["wk", "ws"]);
        }
        if self.has("server") || self.has("super") {
            unsaid.push("s");
        }
        if self.has("tesla") || self.has("quadro") {
            unsaid.push("nvidia");
        }
        unsaid
    }
}

/// Drivers report less than the size on the box, by up to a twelfth where ECC takes its part.
pub fn is_sold_as(has: u64, size: u64, or_more: bool) -> bool {
    let next_size = SIZES_SOLD.iter().map(|size| size * GIB).find(|&size| size >= has);
    let on_the_box = next_size.filter(|&size| has > size - size / 12).unwrap_or(has.div_ceil(GIB).saturating_mul(GIB));
    size <= on_the_box && (or_more || has <= size.saturating_add(size / 20))
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_ascii_lowercase)
}

/// Cards of several forms have NVLink.
fn is_form(word: &str) -> bool {
    word != "nvlink" && FORMS.iter().any(|form| word.starts_with(form))
}

/// The GiB in `80gb` or `80g`.
fn size_in(word: &str) -> Option<u64> {
    word.strip_suffix("gb").or(word.strip_suffix('g'))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::units::MIB;

    /// Each card as its driver names it, with every name among these that it answers to.
    const CARDS: &[(&str, &str)] = &[
        ("NVIDIA H100 80GB HBM3", "H100 H100-80GB H100-SXM H100-SXM5 H100-80GB-SXM H100-MEGA H100-MEGA-80GB"),
        ("NVIDIA H100 PCIe", "H100 H100-80GB H100-PCIe"),
        ("NVIDIA H100 NVL", "H100 H100-NVL"),
        ("NVIDIA H200", "H200 H200-141GB H200-SXM"),
        ("NVIDIA H200 NVL", "H200 H200-141GB NVIDIA-H200-NVL"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA B200", "B200 B200-SXM"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA A100-SXM4-80GB", "A100 A100-80GB a100-80g A100-SXM A100-80GB-SXM"),
        ("NVIDIA A100-SXM4-40GB", "A100 A100-40GB A100-SXM"),
        ("NVIDIA A100 80GB PCIe", "A100 A100-80GB a100-80g"),
        ("NVIDIA RTX A1000", "A1000"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA L4", "L4"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA L40S", "L40S"),
        ("Tesla T4", "T4 NVIDIA-T4"),
        ("NVIDIA T4G", "T4g"),
        ("Tesla V100-SXM2-32GB", "V100 V100-32GB V100-SXM2 V100-32GB-SXM2"),
        ("Tesla V100-PCIE-16GB", "V100 V100-16GB-PCIe"),
        ("NVIDIA RTX A6000", "A6000 RTXA6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000 RTX6000-Ada RTX6000Ada"),
        ("Quadro RTX 6000", "RTX6000"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "RTX4000-Ada-SFF"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000 RTXPRO6000S"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTXPRO6000 RTXPRO6000-WK RTXPRO6000WS"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTXPRO6000 RTXPRO6000-MaxQ"),
        ("NVIDIA GeForce RTX 3090", "RTX3090"),
        ("NVIDIA GeForce RTX 3090 Ti", "RTX3090 RTX3090Ti"),
        ("NVIDIA GeForce RTX 4080 SUPER", "RTX4080SUPER RTX4080S"),
    ];

    #[test]
    fn each_card_answers_to_its_own_names_and_to_no_others() {
        for (card, own) in CARDS {
            for name in CARDS.iter().flat_map(|(_, names)| names.split(' ')) {
                let is_own = own.split(' ').any(|own| own == name);
                assert_eq!(Card::named(card).answers_to(name, None), is_own, "{name} and {card}");
            }
        }
    }

    #[test]
    fn the_memory_that_the_driver_reports_beats_what_is_usual() {
        let answers = |name| Card::named("NVIDIA H100").answers_to(name, Some(95830 * MIB));
        assert_eq!(["H100-94GB", "H100-80GB"].map(answers), [true, false]);
    }

    #[test]
    fn a_label_that_does_not_give_the_form_is_not_taken_for_sxm() {
        assert!(!Card::named("h100").answers_to("H100-SXM", None));
    }
}
