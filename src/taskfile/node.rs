//! YAML values that remember their lines, and ways to read them as what a field takes.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::model::ParseError;
use crate::model::text::{nearest, shorten};
pub use crate::model::text_file::Problem;
use crate::model::time::parse_duration;

pub type Parsed<T> = Result<T, Problem>;

#[derive(Debug, Clone)]
pub enum YamlValue {
    Null,
    /// Text as written. Only `plain` text, which had no quotes, can be a boolean.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<YamlNode>),
    Map(Vec<YamlNode>),
}

/// A value with the key and line that it stands at. A list's items carry the list's key.
#[derive(Debug, Clone)]
pub struct YamlNode {
    pub key: String,
    pub line: usize,
    pub value: YamlValue,
}

impl YamlNode {
    pub fn problem(&self, text: impl Display) -> Problem {
        Problem::new(self.line, text)
    }

    /// The key, short enough for a message.
    pub fn name(&self) -> String {
        format!("`{}`", shorten(&self.key, 60))
    }

    /// Never shows the value, which may be a secret.
    pub fn expected(&self, what: &str) -> Problem {
        self.problem(format_args!("{} has a value that it cannot take; give it {what}", self.name()))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, YamlValue::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, YamlValue::Map(_))
    }

    /// Whether it says nothing: null, `[]` or `{}`.
    pub fn is_empty(&self) -> bool {
        match &self.value {
            YamlValue::Null => true,
            YamlValue::Scalar { .. } => false,
            YamlValue::List(nodes) | YamlValue::Map(nodes) => nodes.is_empty(),
        }
    }

    pub fn text(&self) -> Parsed<&str> {
        match &self.value {
            YamlValue::Scalar { text, .. } => Ok(text),
            _ => Err(self.expected("text, in quotes if it begins with [ or { or holds a colon")),
        }
    }

    pub fn parse<T: FromStr<Err = ParseError>>(&self, text: &str) -> Parsed<T> {
        text.parse().map_err(|error| self.problem(format_args!("in {}, {error}", self.name())))
    }

    pub fn number<T: FromStr + PartialOrd + Display>(&self, least: T, most: T) -> Parsed<T> {
        let number = self.text().ok().and_then(|text| text.parse().ok());
        number
            .filter(|number| *number >= least && *number <= most)
            .ok_or_else(|| self.expected(&format!("a whole number from {least} to {most}")))
    }

    /// As YAML 1.1 spells them, which SkyPilot reads.
    pub fn boolean(&self) -> Parsed<bool> {
        match self.text().unwrap_or_default().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    /// A bare number counts in `unit`.
    pub fn duration(&self, unit: &str) -> Parsed<Duration> {
        let text = self.text().unwrap_or_default().to_ascii_lowercase();
        let unit = if text.bytes().all(|byte| byte.is_ascii_digit()) { unit } else { "" };
        parse_duration(&format!("{text}{unit}")).map_err(|_| self.expected("a duration such as 30m, 2h or 1d"))
    }

    /// A list's items. Anything else is a list of one.
    pub fn items(&self) -> &[YamlNode] {
        match &self.value {
            YamlValue::Null => &[],
            YamlValue::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Parsed<&[YamlNode]> {
        match &self.value {
            YamlValue::Null => Ok(&[]),
            YamlValue::Map(entries) => Ok(entries),
            _ => Err(self.expected("`key: value` lines")),
        }
    }

    /// A map's entry. As in SkyPilot, a null is the same as none.
    pub fn get(&self, key: &str) -> Option<&YamlNode> {
        self.entries().ok()?.iter().find(|entry| entry.key == key && !entry.is_null())
    }

    /// Requires a map with only these keys, or SkyPilot's internal ones.
    pub fn only(&self, known: &[&str]) -> Parsed<()> {
        let is_unknown = |entry: &&YamlNode| !known.contains(&entry.key.as_str()) && !entry.key.starts_with('_');
        self.entries()?.iter().find(is_unknown).map_or(Ok(()), |entry| Err(entry.unknown(known)))
    }

    pub fn unknown(&self, known: &[&str]) -> Problem {
        let next = match nearest(&self.key, known.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if known.len() <= 8 => format!("use one of: {}", known.join(", ")),
            None => "remove it, or check its indentation".into(),
        };
        self.problem(format_args!("unknown field {}; {next}", self.name()))
    }
}
