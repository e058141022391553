//! `envs` and `secrets`, and filling them into paths.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

use super::node::{Parsed, YamlNode, YamlValue};
use super::reader::TaskReader;
use crate::model::environment::Environment;
use crate::model::limits;
use crate::model::task_spec::TaskSpec;

impl TaskReader<'_> {
    pub fn variables(&mut self, document: &YamlNode, task: &mut TaskSpec) -> Parsed<()> {
        let env = document.get("envs");
        let secrets = document.get("secrets");
        let is_stored = |node: &&YamlNode| match &node.value {
            YamlValue::List(names) => !names.is_empty(),
            YamlValue::Map(entries) => entries.iter().any(|entry| entry.key.starts_with("secrets:")),
            _ => false,
        };
        if let Some(stored) = secrets.filter(is_stored) {
            self.refuse(stored, "`secrets` kept on a server");
        }
        let secrets = secrets.filter(|node| !is_stored(node) && !node.is_empty());
        // What the file calls a secret stays one, whichever flag gives its value.
        task.secrets = self.declared(secrets, "--secret")?.overlaid(&self.options.secrets);
        let env = self.declared(env, "--env")?.overlaid(&self.options.env);
        task.env = env.without_those_of(&task.secrets);
        Ok(())
    }

    fn declared(&mut self, map: Option<&YamlNode>, flag: &str) -> Parsed<Environment> {
        let given = self.options.env.overlaid(&self.options.secrets);
        let given = given.by_name();
        let mut variables = Vec::new();
        for entry in map.map_or(Ok(&[][..]), YamlNode::entries)? {
            let name = entry.key.as_str();
            if name.is_empty() || leading_name(name) != name {
                // The key is not shown: `TOKEN=value` is a likely slip, and holds the value.
                return Err(entry.problem("this is not a variable's name; use letters, digits and _, then a colon"));
            }
            match given.get(OsStr::new(name)) {
                Some(&given) => variables.push((name, given)),
                None if entry.is_null() && self.options.swept.iter().any(|swept| swept == name) => {}
                None if entry.is_null() => drop(self.missing.entry(format!("{flag} {name}")).or_insert(entry.line)),
                None => variables.push((name, OsStr::new(value(entry)?))),
            }
        }
        Ok(variables.into_iter().collect())
    }
}

/// Scripts written for SkyPilot test for Python's spelling of booleans.
fn value(entry: &YamlNode) -> Parsed<&str> {
    let plain = matches!(entry.value, YamlValue::Scalar { plain: true, .. });
    Ok(match entry.text()? {
        "true" | "TRUE" if plain => "True",
        "false" | "FALSE" if plain => "False",
        text => text,
    })
}

pub fn leading_name(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    if text.starts_with(|c: char| c.is_ascii_digit()) { "" } else { &text[..end] }
}

pub type Values<'a> = HashMap<&'a OsStr, &'a OsStr>;

pub fn values<'a>(env: &'a Environment, secrets: &'a Environment) -> Values<'a> {
    env.iter().chain(secrets.iter()).collect()
}

/// Replaces `$NAME` and `${NAME}`. Unknown names stay, and values are not searched again.
pub fn substitute(at: &YamlNode, text: &str, values: &Values) -> Parsed<OsString> {
    let mut pieces = text.split('$');
    let mut filled = OsString::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let inner = piece.strip_prefix('{');
        let name = leading_name(inner.unwrap_or(piece));
        let rest = inner.map_or_else(|| Some(&piece[name.len()..]), |inner| inner[name.len()..].strip_prefix('}'));
        match values.get(OsStr::new(name)).copied().zip(rest) {
            Some((value, rest)) => filled.extend([value, OsStr::new(rest)]),
            None => filled.extend([OsStr::new("$"), OsStr::new(piece)]),
        }
        if filled.len() > limits::ARGUMENT_BYTES {
            return Err(at.problem(format_args!("{} is too long with its variables filled in; shorten it", at.name())));
        }
    }
    Ok(filled)
}
