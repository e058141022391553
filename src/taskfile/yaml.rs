//! Builds trees from the YAML parser's events. Serde would lose lines, and turn `3.10` into `3.1`.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};

use super::node::{Parsed, Problem, YamlNode, YamlValue};
use crate::model::text_file::Lookalike;

const SCRIPTS: &[&str] = &["setup", "run", "event_callback", "hook"];
const DEPTH: usize = 32;
/// Roughly the memory that a file's trees may take, with every alias expanded.
const TREE_BYTES: usize = 32 * 1024 * 1024;

/// Each document that is not empty.
pub fn documents(text: &str) -> Parsed<Vec<YamlNode>> {
    let mut builder = Builder { parser: Parser::new_from_str(text), anchors: HashMap::new(), spent: 0 };
    let mut documents = Vec::new();
    while let Some((event, line)) = builder.next()? {
        if event.is_node() {
            documents.push(builder.node(event, line, "", 0)?);
        }
    }
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// What YAML would keep as part of an unquoted key or value, though its author sees a space, a quote or nothing.
fn misleading(text: &str, key: &str) -> Option<Lookalike> {
    let first = text.chars().next().and_then(Lookalike::of);
    if SCRIPTS.contains(&key) {
        return first;
    }
    first.or_else(|| text.chars().filter_map(Lookalike::of).find(Lookalike::is_blank))
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, YamlValue>,
    spent: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Parsed<Option<(Event<'a>, usize)>> {
        let next = self.parser.next().transpose().map_err(|error| {
            let text = format!("this is not valid YAML ({}); check the indentation and quotes", error.info());
            Problem::new(error.marker().line(), text)
        })?;
        Ok(next.map(|(event, span)| (event, span.start.line())))
    }

    /// The next value of the list or map being read, or `None` at its end.
    fn child(&mut self, key: &str, depth: usize) -> Parsed<Option<YamlNode>> {
        while let Some((event, line)) = self.next()? {
            match event {
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => break,
                event if event.is_node() => return self.node(event, line, key, depth + 1).map(Some),
                _ => {}
            }
        }
        Ok(None)
    }

    fn node(&mut self, event: Event<'a>, line: usize, key: &str, depth: usize) -> Parsed<YamlNode> {
        if event.tag().is_some_and(|tag| tag.is_custom()) {
            return Err(Problem::new(line, "a value that begins with ! is a YAML tag; put it in quotes"));
        }
        self.spend(size_of::<YamlNode>() + key.len(), depth, line)?;
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style, tag, .. } => {
                let is_text = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let is_unquoted = matches!(style, ScalarStyle::Plain { .. });
                if is_unquoted && let Some(found) = misleading(&value, key) {
                    return Err(Problem::new(line, format_args!("this line has {}", found.advice())));
                }
                match (&*value, is_unquoted && !is_text) {
                    ("" | "~" | "null" | "Null" | "NULL", true) => YamlValue::Null,
                    (text, _) if text.contains('\0') => {
                        return Err(Problem::new(line, "no program can be given a NUL character; remove it"));
                    }
                    (text, plain) => YamlValue::Scalar { text: text.into(), plain },
                }
            }
            Event::SequenceStart { .. } => {
                YamlValue::List(std::iter::from_fn(|| self.child(key, depth).transpose()).collect::<Parsed<_>>()?)
            }
            Event::MappingStart { .. } => YamlValue::Map(self.entries(depth)?),
            alias => {
                let value = alias.alias_id().and_then(|id| self.anchors.get(&id)).cloned();
                let value =
                    value.ok_or_else(|| Problem::new(line, "this alias is inside its own anchor; remove it"))?;
                self.spend_on_copy(&value, depth, line)?;
                value
            }
        };
        if let Some(anchor) = anchor {
            self.spend_on_copy(&value, depth, line)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(YamlNode { key: key.into(), line, value })
    }

    fn entries(&mut self, depth: usize) -> Parsed<Vec<YamlNode>> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut seen = HashSet::new();
        while let Some(key) = self.child("", depth)? {
            let YamlValue::Scalar { text, plain } = &key.value else {
                return Err(key.problem("a key must be text; put it in quotes"));
            };
            let Some(value) = self.child(text, depth)? else { break };
            let entry = YamlNode { line: key.line, ..value };
            if *plain && text == "<<" {
                for source in entry.items() {
                    merged.extend_from_slice(source.entries()?);
                }
            } else if seen.insert(text.clone()) {
                entries.push(entry);
            } else {
                return Err(entry.problem(format_args!("{} is given twice; keep one", entry.name())));
            }
        }
        // A map's own keys win over merged ones, and earlier merges over later.
        merged.retain(|entry| seen.insert(entry.key.clone()));
        merged.append(&mut entries);
        Ok(merged)
    }

    fn spend_on_copy(&mut self, value: &YamlValue, depth: usize, line: usize) -> Parsed<()> {
        match value {
            YamlValue::Null => Ok(()),
            YamlValue::Scalar { text, .. } => self.spend(text.len(), depth, line),
            YamlValue::List(nodes) | YamlValue::Map(nodes) => nodes.iter().try_for_each(|node| {
                self.spend(size_of::<YamlNode>() + node.key.len(), depth + 1, line)?;
                self.spend_on_copy(&node.value, depth + 1, line)
            }),
        }
    }

    fn spend(&mut self, bytes: usize, depth: usize, line: usize) -> Parsed<()> {
        self.spent += bytes;
        if depth > DEPTH {
            Err(Problem::new(line, format_args!("values are nested over {DEPTH} deep; flatten them")))
        } else if self.spent > TREE_BYTES {
            Err(Problem::new(line, "the file is too large with its aliases expanded; use fewer"))
        } else {
            Ok(())
        }
    }
}
