//! Sweeps: arrays whose elements differ by named values.

mod fill;
mod format_strings;
mod kept;
pub mod script;
mod spelling;
mod usage;

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

pub use self::fill::{fill_task, filled, filled_directory};
pub use self::kept::KeptSweep;
#[cfg(feature = "cli")]
pub use self::usage::NameUsage;
pub use self::usage::{check_placeholders, note};
use super::error::{Result, at_most, require};
use super::gpu_choice::variables::GPU_LISTS;
use super::limits;
use super::text::{OsText, shorten};

/// One element's, by name.
pub type Values = BTreeMap<String, String>;

/// One dimension of a sweep. Element 0 has the first choice of every axis, and the last axis changes fastest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Axis {
    /// The names that it sets.
    pub names: Vec<String>,
    /// A value for each name, for one choice after another.
    pub values: Vec<String>,
}

impl Axis {
    /// One name, which takes each of these values.
    pub fn of(name: impl Into<String>, values: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::table([name], values.into_iter().map(|value| [value]))
    }

    /// Several names, which take their values together from each row.
    pub fn table(
        names: impl IntoIterator<Item = impl Into<String>>,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = impl ToString>>,
    ) -> Self {
        Self {
            names: names.into_iter().map(Into::into).collect(),
            values: rows.into_iter().flatten().map(|value| value.to_string()).collect(),
        }
    }

    fn choices(&self) -> std::slice::Chunks<'_, String> {
        self.values.chunks(self.names.len().max(1))
    }
}

/// How many elements the whole sweep has.
pub fn count(axes: &[Axis]) -> u64 {
    axes.iter().map(|axis| axis.choices().len() as u64).fold(1, u64::saturating_mul)
}

pub fn validate(axes: &[Axis]) -> Result<()> {
    let mut seen = HashSet::new();
    for name in axes.iter().flat_map(|axis| &axis.names) {
        let shown = shorten(name, 40);
        require(!name.is_empty() && !name.contains(['=', '\0', '{', '}']), || {
            format!("{shown:?} cannot name a sweep's value; use no =, braces or NUL")
        })?;
        require(name != "PATH" && !GPU_LISTS.contains(&name.as_str()), || {
            format!("{name} means something else to a job; give the value another name")
        })?;
        require(seen.insert(name), || format!("the sweep has two values named {shown:?}; rename one"))?;
    }
    for Axis { names, values } in axes {
        require(!values.is_empty() && !names.is_empty() && values.len() % names.len() == 0, || {
            "each axis of a sweep needs a name, and a value for each name in each choice".into()
        })?;
        require(values.iter().all(|value| !value.contains('\0')), || {
            "a sweep's value holds a NUL, which no program can be given".into()
        })?;
    }
    let size = |texts: &[String]| texts.iter().map(|text| text.len() + 2).sum::<usize>();
    let widest = |axis: &Axis| size(&axis.names) + axis.choices().map(size).max().unwrap_or(0);
    at_most("the size of a sweep's values", axes.iter().map(|axis| size(&axis.values)).sum(), limits::SWEEP_BYTES)?;
    at_most("the size of one element's values", axes.iter().map(widest).sum(), limits::ELEMENT_BYTES)?;
    at_most("the number of a sweep's elements", count(axes) as usize, limits::ARRAY_ELEMENTS as usize)
}

pub fn mentions(text: &OsText, name: &str) -> bool {
    fill::placeholders(text.as_bytes()).any(|found| found.word == name && !found.is_doubled)
}

/// As in `lr=1e-3 seed=2`.
pub fn described(values: &Values) -> String {
    Vec::from_iter(values.iter().map(|(name, value)| format!("{name}={}", shorten(value, 60)))).join(" ")
}
