//! Sweeps: arrays whose elements differ by named values.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::error::{Result, at_most, require};
use super::limits;
use super::shell::SHELLS;
use super::task_spec::Command;
use super::text::{OsText, shorten, some_of};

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

pub fn values_of(axes: &[Axis], index: u32) -> Values {
    let mut rest = index as usize;
    let mut values = Values::new();
    for axis in axes.iter().rev() {
        let choices = axis.choices().len().max(1);
        values.extend(axis.names.iter().cloned().zip(axis.choices().nth(rest % choices).unwrap_or_default().to_vec()));
        rest /= choices;
    }
    values
}

pub fn validate(axes: &[Axis]) -> Result<()> {
    let mut seen = HashSet::new();
    for name in axes.iter().flat_map(|axis| &axis.names) {
        let shown = shorten(name, 40);
        require(!name.is_empty() && !name.contains(['=', '\0', '{', '}']), || {
            format!("{shown:?} cannot name a sweep's value; use no =, braces or NUL")
        })?;
        require(name != "PATH" && name != "CUDA_VISIBLE_DEVICES", || {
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

/// Replaces each `{name}` that has a value. What is put in is not read again.
pub fn filled(text: &OsText, values: &Values) -> OsText {
    let mut pieces = text.as_bytes().split(|&byte| byte == b'{');
    let mut out = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let known = |end: usize| Some((values.get(str::from_utf8(&piece[..end]).ok()?)?, &piece[end + 1..]));
        // `${name}` is a shell's own.
        match memchr::memchr(b'}', piece).filter(|_| !out.ends_with(b"$")).and_then(known) {
            Some((value, rest)) => out.extend([value.as_bytes(), rest].concat()),
            None => out.extend([b"{", piece].concat()),
        }
    }
    OsText::from_bytes(out)
}

/// Which argument is a script, as in `bash -lc SCRIPT`. No value is put in there.
pub fn script_among(argv: &[OsText]) -> Option<usize> {
    let is_shell =
        |word: &OsText| word.as_path().file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell));
    let asks_for_script = |word: &OsText| matches!(word.as_bytes(), [b'-', flags @ ..] if flags.contains(&b'c') && flags.iter().all(u8::is_ascii_alphabetic));
    let shell = argv.iter().position(is_shell)?;
    let flag = shell + argv[shell..].iter().position(asks_for_script)?;
    (flag..argv.len()).find(|&at| !argv[at].as_bytes().starts_with(b"-"))
}

pub fn mentions(text: &OsText, name: &str) -> bool {
    filled(text, &[(name.into(), String::new())].into()) != *text
}

/// Whether no two elements would have the same text, once it is filled in.
pub fn tells_apart(text: &OsText, axes: &[Axis]) -> bool {
    axes.iter().all(|axis| {
        let columns: Vec<usize> = (0..axis.names.len()).filter(|&at| mentions(text, &axis.names[at])).collect();
        let mut seen = HashSet::new();
        axis.choices().all(|choice| seen.insert(Vec::from_iter(columns.iter().map(|&at| &choice[at]))))
    })
}

/// What the submitter may not expect of the placeholders in a command.
pub fn note(command: &Command, axes: &[Axis]) -> Option<String> {
    let (script, arguments) = match command {
        Command::Shell(script) => (Some(script), &[][..]),
        Command::Argv(argv) => (script_among(argv).map(|at| &argv[at]), &argv[..]),
    };
    let names: Vec<&String> = axes.iter().flat_map(|axis| &axis.names).take(100).collect();
    if let Some(name) = names.iter().find(|name| script.is_some_and(|script| mentions(script, name))) {
        return Some(format!("{{{name}}} is filled in only in exact arguments; in a script, write \"${name}\""));
    }
    let has_braces = script.is_none() && arguments.iter().any(|word| word.as_bytes().contains(&b'{'));
    let uses_one = arguments.iter().any(|word| names.iter().any(|name| mentions(word, name)));
    let known = some_of(names.iter().map(|name| format!("{{{name}}}")));
    (has_braces && !uses_one && !names.is_empty())
        .then(|| format!("no argument names a value of the sweep, which has {known}"))
}

/// As in `lr=1e-3 seed=2`.
pub fn described(values: &Values) -> String {
    Vec::from_iter(values.iter().map(|(name, value)| format!("{name}={}", shorten(value, 60)))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_axis_changes_fastest() {
        let axes = [Axis::of("lr", ["a", "b"]), Axis::table(["x", "y"], [[1, 2], [3, 4], [5, 6]])];
        assert_eq!(count(&axes), 6);
        let found = [0, 1, 3, 5].map(|index| described(&values_of(&axes, index)));
        assert_eq!(found, ["lr=a x=1 y=2", "lr=a x=3 y=4", "lr=b x=1 y=2", "lr=b x=5 y=6"]);
    }

    #[test]
    fn other_braces_stay_and_values_are_not_read_again() {
        let values = [("a".into(), "{b}".into()), ("b".into(), "2".into())].into();
        assert_eq!(filled(&"{a}-{b} {} {c} {{b}} ${b} {b".into(), &values), "{b}-2 {} {c} {2} ${b} {b".into());
    }
}
