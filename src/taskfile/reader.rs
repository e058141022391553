//! The job being built, and the findings that are reported together once the whole file is read.

use std::collections::{BTreeMap, BTreeSet};

use super::node::{Parsed, Problem, YamlNode};
use super::{TaskFile, TaskFileOptions};
use crate::model::spec::JobSpec;
use crate::model::text::printable;
use crate::serve::model::{ServiceKind, ServiceSpec};

pub struct TaskReader<'a> {
    pub options: &'a TaskFileOptions,
    pub spec: JobSpec,
    /// With the line that it is at.
    pub service: Option<(usize, ServiceSpec)>,
    /// Whether a task has set the priority.
    pub has_priority: bool,
    /// Fields that only matter to a cloud.
    pub ignored: BTreeSet<String>,
    /// For each variable without a value, the flag that would give it one, and its line.
    pub missing: BTreeMap<String, usize>,
    /// Anything else that the author may not expect.
    pub notes: Vec<String>,
    /// Fields that the job cannot do without and headlet cannot honour, with their lines.
    refused: BTreeMap<String, usize>,
}

impl<'a> TaskReader<'a> {
    pub fn new(options: &'a TaskFileOptions) -> Self {
        let (spec, ignored, missing, notes, refused) = Default::default();
        Self { options, spec, service: None, has_priority: false, ignored, missing, notes, refused }
    }

    /// Notes which of these keys the map has.
    pub fn ignore(&mut self, map: &YamlNode, keys: &[&str]) {
        self.ignored.extend(keys.iter().filter(|key| map.get(key).is_some()).map(ToString::to_string));
    }

    pub fn refuse(&mut self, node: &YamlNode, what: impl Into<String>) {
        self.refused.entry(what.into()).or_insert(node.line);
    }

    /// Refuses whichever of these keys say something in the map.
    pub fn refuse_any(&mut self, map: &YamlNode, keys: &[&str]) {
        for node in keys.iter().filter_map(|key| map.get(key)).filter(|node| !node.is_empty()) {
            self.refuse(node, node.name());
        }
    }

    pub fn finish(self) -> Parsed<TaskFile> {
        if let Some(&first) = self.refused.values().min() {
            let mut refused: Vec<_> = self.refused.iter().map(|(what, line)| (line, what)).collect();
            refused.sort();
            let named: Vec<_> = refused.iter().map(|(line, what)| format!("{what} (line {line})")).collect();
            let them = if named.len() == 1 { "it" } else { "them" };
            let text = format!(
                "not supported by this headlet: {}; ignoring {them} would change what the job does, so edit {them} out",
                named.join(", ")
            );
            return Err(Problem::new(first, text));
        }
        let mut notes: Vec<String> = self.notes.iter().map(|note| printable(note).into()).collect();
        if !self.ignored.is_empty() {
            let fields = Vec::from_iter(self.ignored).join(", ");
            notes.push(printable(&format!("ignoring what only matters to a cloud: {fields}")).into());
        }
        if let Some(&first) = self.missing.values().min() {
            let flags: Vec<_> = self.missing.keys().map(|flag| format!("{flag}=VALUE")).collect();
            let text = format!("the file leaves values to be given at launch; pass {}", flags.join(" "));
            if !self.options.check_only {
                return Err(Problem::new(first, text));
            }
            notes.push(text);
        }
        let with_replica = |(line, service)| {
            let mut service = ServiceSpec { replica: self.spec.clone(), ..service };
            if service.kind == ServiceKind::Pool && self.spec.tasks.iter().any(|task| task.run.is_some()) {
                service.replica = service.replica.each_task(|task| task.run = None);
                notes.push("a pool's workers leave out `run`; to run it, submit this file with --pool NAME".into());
            }
            // A flag can still bring the number of replicas down to what a fixed port allows.
            ServiceSpec { fixed_port: None, ..service.clone() }
                .validate()
                .map_err(|error| Problem::new(line, error))?;
            Ok(service)
        };
        let service = self.service.map(with_replica).transpose()?;
        Ok(TaskFile { service, spec: self.spec, notes })
    }
}
