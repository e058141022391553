//! What a job's texts do with its sweep's names: the slips that are refused, and the notes on the rest.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::fill::{Placeholder, placeholders};
use super::format_strings::is_format_string;
use super::script::{self, Quoting};
use super::spelling::{are_relatives, is_word, resembles};
use super::{Axis, mentions};
use crate::model::error::{Error, Result, require};
use crate::model::spec::JobSpec;
use crate::model::task_spec::{Command, Workdir};
use crate::model::text::{OsText, shorten, some_of};

/// So many names, and so many unknown words, are compared for likeness.
const COMPARED: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Text,
    /// An argument of awk or the like, whose braces are mostly its own.
    FiltersArgument,
    Script {
        is_posix: bool,
    },
    /// It is there once for all elements. This says what to do instead.
    Whole(&'static str),
}

fn texts(spec: &JobSpec) -> Vec<(OsText, Role)> {
    const COPIED: Role = Role::Whole(
        "files are copied once, for all runs; name the folder that holds them all, and choose among them in the command",
    );
    const HOOK: Role = Role::Whole("--on-end runs once, for the whole sweep; --cleanup runs after each run");
    let mut texts = Vec::from_iter(spec.on_end.clone().map(|script| (script, HOOK)));
    texts.extend(spec.output.clone().map(|path| (path, Role::Text)));
    for task in &spec.tasks {
        let script = |script: &OsText| (script.clone(), Role::Script { is_posix: true });
        texts.extend([&task.setup, &task.cleanup, &task.event_callback].into_iter().flatten().map(script));
        match &task.run {
            Some(Command::Shell(run)) => texts.push(script(run)),
            Some(Command::Argv(argv)) => texts.extend(argv.iter().cloned().zip(roles_of(argv))),
            None => {}
        }
        let directory = task.cwd.as_ref().or(spec.cwd.as_ref());
        let mut plain: Vec<OsText> = task.env.iter().map(|(_, value)| value.into()).collect();
        plain.extend(directory.cloned().into_iter().chain(task.image.as_ref().map(Into::into)));
        plain.extend(task.storage.iter().flat_map(|storage| [(&storage.source).into(), storage.destination.clone()]));
        plain.extend(task.mounts.iter().map(|mount| mount.destination.clone()));
        texts.extend(plain.into_iter().map(|text| (text, Role::Text)));
        texts.extend(task.mounts.iter().map(|mount| (mount.source.clone(), COPIED)));
        texts.extend(task.workdir.as_ref().map(|workdir| match workdir {
            Workdir::Path(path) => (path.clone(), COPIED),
            Workdir::Git { url, reference } => (format!("{url} {}", reference.as_deref().unwrap_or("")).into(), COPIED),
        }));
    }
    texts
}

fn roles_of(argv: &[OsText]) -> impl Iterator<Item = Role> {
    let script = script::among(argv);
    let filter = argv.iter().position(|word| script::is_one_of(word.as_bytes(), &script::FILTERS));
    // Its program comes before its files.
    let program = filter.and_then(|filter| (filter..argv.len()).find(|&at| argv[at].as_bytes().contains(&b'{')));
    (0..argv.len()).map(move |position| match script {
        Some((at, is_posix)) if at == position => Role::Script { is_posix },
        _ if program == Some(position) => Role::FiltersArgument,
        _ => Role::Text,
    })
}

/// The placeholders of a whole job.
#[derive(Default)]
pub struct NameUsage {
    texts: Vec<(OsText, Role)>,
    /// The names that are filled in somewhere.
    filled: HashSet<String>,
    /// Those of them that go where quotes cannot protect a value.
    in_code: BTreeSet<String>,
    /// The first name that has a format after it, as in `{lr:.2f}`, with that format.
    formatted: Option<(String, String)>,
    /// Words in braces that are no names, each with whether its text has several such, as a format string does.
    unknown: Vec<(String, bool)>,
}

impl NameUsage {
    pub fn of(spec: &JobSpec) -> Self {
        let names: HashSet<&str> = spec.sweep.iter().flat_map(|axis| &axis.names).map(String::as_str).collect();
        let mut usage = Self::default();
        let texts = texts(spec);
        for (text, role) in texts.iter().filter(|(text, _)| text.as_bytes().contains(&b'{')) {
            usage.read(text.as_bytes(), *role, &names, spec.output.as_ref() == Some(text));
        }
        usage.unknown.sort();
        usage.unknown.dedup_by(|later, first| later.0 == first.0);
        usage.unknown.truncate(COMPARED);
        Self { texts, ..usage }
    }

    fn read(&mut self, text: &[u8], role: Role, names: &HashSet<&str>, has_id: bool) {
        let all = if let Role::Script { is_posix } = role { Some(script::quoting(text, is_posix)) } else { None };
        let mut others = Vec::new();
        for Placeholder { at, word, .. } in placeholders(text).filter(|found| !found.is_doubled) {
            let quoting = all.as_ref().map(|all| script::quoting_at(text, all, at.start));
            if quoting == Some(Quoting::Kept) || (has_id && word == "id") {
                continue;
            }
            let is_code = quoting == Some(Quoting::Code);
            if names.contains(word) {
                self.filled.insert(word.into());
                self.in_code.extend(is_code.then(|| word.into()));
            } else if !is_code && role != Role::FiltersArgument && !is_format_string(text, at.start) {
                let formatted = word.split_once(':').filter(|(name, format)| names.contains(name) && is_format(format));
                self.formatted = self.formatted.take().or(formatted.map(|(name, format)| (name.into(), format.into())));
                others.push(word);
            }
        }
        let is_format = others.iter().any(|word| *word != others[0]);
        self.unknown.extend(others.into_iter().filter(|word| is_word(word)).map(|word| (word.into(), is_format)));
    }

    /// Whether the job has `{word}`, `$word` or `${word}`, or quotes it as a program does to read a variable.
    pub fn has(&self, word: &str) -> bool {
        let is_part_of_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let is_in = |text: &[u8]| {
            memchr::memmem::find_iter(text, word).any(|at| {
                text[..at].last().is_some_and(|before| b"${\"'".contains(before))
                    && !text.get(at + word.len()).is_some_and(is_part_of_name)
            })
        };
        self.filled.contains(word) || self.texts.iter().any(|(text, _)| is_in(text.as_bytes()))
    }

    /// Whether it has any of the axis's names.
    pub fn has_any_of(&self, axis: &Axis) -> bool {
        axis.names.iter().any(|name| self.filled.contains(name))
            || axis.names.iter().take(COMPARED).any(|name| self.has(name))
    }

    /// A word in braces that names no value.
    pub fn stray(&self) -> Option<&str> {
        self.unknown.first().map(|(word, _)| word.as_str())
    }

    fn misspelt<'a>(&'a self, axes: &'a [Axis]) -> Option<(&'a str, &'a str)> {
        self.unknown.iter().find_map(|(word, is_in_format)| {
            let could_be_meant =
                |name: &str| self.filled.contains(name) && (*is_in_format || are_relatives(word, name));
            let mut names = axes.iter().flat_map(|axis| &axis.names).take(COMPARED);
            let name = names.find(|name| resembles(word, name) && !could_be_meant(name))?;
            Some((word.as_str(), name.as_str()))
        })
    }
}

/// Such as `.2f` or `03d`, as opposed to a value in YAML's or jq's braces.
fn is_format(text: &str) -> bool {
    let width = text.strip_suffix(['d', 'e', 'f', 'g', 's', '%']).unwrap_or(text);
    !text.is_empty() && width.chars().all(|next| next.is_ascii_digit() || ".<>+".contains(next))
}

fn values_by_name(axes: &[Axis]) -> HashMap<&str, impl Iterator<Item = &String> + Clone> {
    let columns = axes.iter().flat_map(|axis| {
        let column = move |at: usize| axis.values.iter().skip(at).step_by(axis.names.len());
        axis.names.iter().enumerate().map(move |(at, name)| (name.as_str(), column(at)))
    });
    columns.collect()
}

/// Refuses a sweep whose values would not get where its author plainly meant them to, or not as text.
pub fn check_placeholders(spec: &JobSpec) -> Result<()> {
    let usage = NameUsage::of(spec);
    if let Some((word, name)) = usage.misspelt(&spec.sweep) {
        return Err(Error::invalid(format_args!(
            "{{{word}}} names no value of the sweep; did you mean {{{name}}}? For the text {{{word}}} itself, write \
             {{{{{word}}}}}"
        )));
    }
    let values = values_by_name(&spec.sweep);
    let named_in = |text: &OsText| {
        let found = placeholders(text.as_bytes()).filter(|found| !found.is_doubled && values.contains_key(found.word));
        found.map(|found| found.word.to_owned()).collect::<BTreeSet<_>>()
    };
    for (text, role) in &usage.texts {
        if let Role::Whole(why) = role
            && let Some(name) = named_in(text).first()
        {
            return Err(Error::invalid(format_args!("{{{name}}} cannot be filled into {text:?}: {why}")));
        }
    }
    let first_of = |name: &str, is_wrong: fn(&str) -> bool| values.get(name)?.clone().find(|value| is_wrong(value));
    for name in &usage.in_code {
        if let Some(value) = first_of(name, |value| !script::is_inert(value)) {
            return Err(Error::invalid(format_args!(
                "the script has {{{name}}} where its value {:?} would be read as code; have that code read the variable \
                 {name}, or pass {{{name}}} to it as an argument",
                shorten(value, 60)
            )));
        }
    }
    for name in spec.tasks.iter().filter_map(|task| task.image.as_ref()).flat_map(|image| named_in(&image.into())) {
        if let Some(value) = first_of(&name, |value| value.starts_with('-') || !script::is_inert(value)) {
            return Err(Error::invalid(format_args!("{:?} cannot be part of an image's name", shorten(value, 60))));
        }
    }
    let Some(path) = &spec.output else { return Ok(()) };
    let is_stray = |found: &Placeholder| is_word(found.word) && found.word != "id" && !values.contains_key(found.word);
    if let Some(stray) = placeholders(path.as_bytes()).find(is_stray) {
        let known = names_of(&spec.sweep);
        return Err(Error::invalid(format_args!("--output has {{{}}}, but can have only {{id}}, {known}", stray.word)));
    }
    require(named_in(path).is_empty() || mentions(path, "id") || tells_apart(path, &spec.sweep), || {
        format!("several elements would write to {path}; add the other names to it, or {{id}}")
    })
}

/// Whether no two elements would have the same text, once it is filled in.
fn tells_apart(text: &OsText, axes: &[Axis]) -> bool {
    axes.iter().all(|axis| {
        let columns: Vec<usize> = (0..axis.names.len()).filter(|&at| mentions(text, &axis.names[at])).collect();
        let mut seen = HashSet::new();
        axis.choices().all(|choice| seen.insert(Vec::from_iter(columns.iter().map(|&at| &choice[at]))))
    })
}

fn names_of(axes: &[Axis]) -> String {
    some_of(Vec::from_iter(axes.iter().flat_map(|axis| &axis.names)).into_iter().map(|name| format!("{{{name}}}")))
}

/// What the submitter may not expect of a sweep's placeholders.
pub fn note(spec: &JobSpec) -> Option<String> {
    if spec.sweep.is_empty() {
        return None;
    }
    let usage = NameUsage::of(spec);
    if let Some((name, format)) = &usage.formatted {
        return Some(format!(
            "{{{name}:{format}}} stays as it is; only {{{name}}} is filled in, with the value as written"
        ));
    }
    let has_all = || spec.sweep.iter().take(COMPARED).all(|axis| usage.has_any_of(axis));
    let (stray, _) = usage
        .unknown
        .iter()
        .find(|(_, is_in_format)| !is_in_format)
        .or_else(|| usage.unknown.first().filter(|_| !has_all()))?;
    Some(format!("{{{stray}}} stays as it is, since the sweep has only {}", names_of(&spec.sweep)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(names: &[&str], argv: &[&str]) -> Result<()> {
        check_placeholders(
            &names
                .iter()
                .fold(JobSpec::argv(argv.iter().copied()), |spec, name| spec.each(Axis::of(*name, ["1", "a b"]))),
        )
    }

    #[test]
    fn a_slip_is_refused_with_the_name_that_was_meant() {
        for (name, argv) in [
            ("lr", &["x", "{lrr}"][..]),
            ("lr", &["x", "{lr}", "out/{rl}"]),
            ("lr", &["x", "--lr={LR}"]),
            ("seed", &["sh", "-c", "x '{sead}'"]),
            ("epochs", &["x", "{epoch}"]),
            ("batch_size", &["x", "{batch-size}"]),
            ("HEADLET_ITEM", &["x", "{item}"]),
        ] {
            let error = verdict(&[name], argv).unwrap_err().to_string();
            assert!(error.contains(&format!("did you mean {{{name}}}")), "{error}");
        }
    }

    #[test]
    fn braces_of_other_programs_pass() {
        for argv in [
            &["find", "-exec", "x", "{}", "{lr}", ";"][..],
            &["awk", "{print}", "{lr}"],
            &["sh", "-c", "awk '{print}' {lr} | grep 'a{3}' {a,b}"],
            &["x", r#"{"lrr": {lr}, "more": {}}"#],
            &["python", "-c", "print(f'{lrs}', '{prints}'.format(prints=1))"],
            &["x", "{epochs}", "--ckpt={epoch}-{loss:.2f}", "{lr:.3f}", "{{lrr}}", "{name}"],
        ] {
            assert!(verdict(&["lr", "epochs", "prints"], argv).is_ok(), "{argv:?}");
        }
    }
}
