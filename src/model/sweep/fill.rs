//! Putting one element's values in place of each `{name}`.

use std::ops::Range;
use std::path::PathBuf;

use super::Values;
use super::script::{self, Quoting};
use super::spelling::resembles;
use crate::model::environment::Environment;
use crate::model::task_spec::{Command, TaskSpec};
use crate::model::text::OsText;

/// Braces with a word between them, which may or may not name a value.
pub(super) struct Placeholder<'a> {
    pub at: Range<usize>,
    pub word: &'a str,
    /// `{{name}}` stands for the text `{name}`.
    pub is_doubled: bool,
}

pub(super) fn placeholders(text: &[u8]) -> impl Iterator<Item = Placeholder<'_>> {
    memchr::memchr_iter(b'{', text).filter_map(|start| {
        let end = start + 1 + memchr::memchr2(b'{', b'}', &text[start + 1..])?;
        let (before, after) = (&text[..start], &text[end + 1..]);
        // `${name}` is a shell's own, and `${{name}}` a template's.
        if text[end] != b'}' || before.ends_with(b"$") || before.ends_with(b"${") {
            return None;
        }
        let is_doubled = before.ends_with(b"{") && after.starts_with(b"}");
        Some(Placeholder { at: start..end + 1, word: str::from_utf8(&text[start + 1..end]).ok()?, is_doubled })
    })
}

/// Replaces each placeholder for which `put` has something. What is put in is not read again.
fn replaced(text: &[u8], values: &Values, mut put: impl FnMut(usize, &str) -> Option<String>) -> Vec<u8> {
    let (mut out, mut done) = (Vec::with_capacity(text.len()), 0);
    for Placeholder { at, word, is_doubled } in placeholders(text) {
        let is_meant = || values.contains_key(word) || values.keys().take(100).any(|name| resembles(word, name));
        let new = match is_doubled {
            true => is_meant().then(|| word.to_owned()),
            false => values.get(word).and_then(|value| put(at.start, value)),
        };
        if let Some(new) = new {
            out.extend([&text[done..at.start], new.as_bytes()].concat());
            done = at.end;
        }
    }
    out.extend(&text[done..]);
    out
}

pub fn filled(text: &OsText, values: &Values) -> OsText {
    OsText::from_bytes(replaced(text.as_bytes(), values, |_, value| Some(value.into())))
}

/// A directory's path has been made absolute, so a value that is absolute itself replaces what comes before it.
pub fn filled_directory(path: &OsText, values: &Values) -> OsText {
    if values.is_empty() {
        return path.clone();
    }
    let parts = path.as_path().iter().map(|part| filled(&part.into(), values).as_path().to_owned());
    parts.collect::<PathBuf>().into()
}

/// The values are set as variables before the script's first word, where no quote can be open, and each placeholder
/// reads its variable. So a script whose quotes are misjudged still never has a value read as code.
fn filled_script(script: &OsText, values: &Values, is_for_posix_shell: bool) -> OsText {
    let text = script.as_bytes();
    if placeholders(text).next().is_none() {
        return script.clone();
    }
    let quoting = script::quoting(text, is_for_posix_shell);
    let mut used: Vec<String> = Vec::new();
    let mut variable = |value: &str| {
        let number = used.iter().position(|known| known == value).unwrap_or(used.len());
        used.extend((number == used.len()).then(|| value.to_owned()));
        format!("${{HEADLET_VALUE_{number}}}")
    };
    let body = replaced(text, values, |at, value| match script::quoting_at(text, &quoting, at) {
        Quoting::Bare => Some(format!("\"{}\"", variable(value))),
        Quoting::Double | Quoting::Document => Some(variable(value)),
        Quoting::Single => Some(format!("'\"{}\"'", variable(value))),
        Quoting::Code => script::is_inert(value).then(|| value.into()),
        Quoting::Kept => None,
    });
    let setting = |(number, value): (usize, &String)| {
        format!("export HEADLET_VALUE_{number}='{}'; ", value.replace('\'', r"'\''"))
    };
    OsText::from_bytes([used.iter().enumerate().map(setting).collect::<String>().as_bytes(), &body].concat())
}

/// Makes the task one element's. Its values become variables too.
pub fn fill_task(task: &mut TaskSpec, values: &Values) {
    let env = task.env.iter().map(|(name, value)| (name, filled(&value.into(), values))).collect::<Vec<_>>();
    let env: Environment = env.iter().map(|(name, text)| (name, text.as_os_str())).collect();
    task.env = env.overlaid(&values.iter().collect());
    task.cwd = task.cwd.as_ref().map(|cwd| filled_directory(cwd, values));
    task.image = task.image.as_ref().map(|image| filled(&image.into(), values).to_string());
    for storage in &mut task.storage {
        storage.source = filled(&storage.source.as_str().into(), values).to_string();
        storage.destination = filled(&storage.destination, values);
    }
    for mount in &mut task.mounts {
        mount.destination = filled(&mount.destination, values);
    }
    for script in [&mut task.setup, &mut task.cleanup, &mut task.event_callback].into_iter().flatten() {
        *script = filled_script(script, values, true);
    }
    match &mut task.run {
        Some(Command::Shell(script)) => *script = filled_script(script, values, true),
        Some(Command::Argv(argv)) => {
            let script = script::among(argv);
            for (position, word) in argv.iter_mut().enumerate() {
                *word = match script {
                    Some((at, is_posix)) if at == position => filled_script(word, values, is_posix),
                    _ => filled(word, values),
                };
            }
        }
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_braces_stay_and_values_are_not_read_again() {
        let values = [("a".into(), "{b}".into()), ("b".into(), "2".into())].into();
        let text = r#"{a}-{b} {} {c} {{b}} {{c}} {"k":{b}} ${b} {b"#;
        assert_eq!(filled(&text.into(), &values), r#"{b}-2 {} {c} {b} {{c}} {"k":2} ${b} {b"#.into());
    }

    #[test]
    fn a_directory_is_relative_or_absolute_as_its_value_is() {
        for (value, expected) in [("a/b", "/here/a/b/out"), ("/a", "/a/out")] {
            let values = [("dir".into(), value.into())].into();
            assert_eq!(filled_directory(&"/here/{dir}/out".into(), &values), expected.into());
        }
    }
}
