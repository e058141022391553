//! How a file's documents make a job: an optional header, then one task each.

use std::time::Duration;

use super::node::{Parsed, Problem, YamlNode};
use super::reader::TaskReader;
use super::task;
use crate::model::limits;
use crate::model::spec::Layout;

const HEADER: &[&str] = &["name", "execution", "primary_tasks", "termination_delay", "inter_connection"];

impl TaskReader<'_> {
    pub fn pipeline(&mut self, documents: &[YamlNode]) -> Parsed<()> {
        if let Some(stray) = documents.iter().find(|document| !document.is_map()) {
            return Err(stray.problem("this is not a task; write `key: value` lines such as `run: echo hello`"));
        }
        let (header, tasks) = match documents {
            [] => return Err(Problem::new(1, "the file holds no task; add a line such as `run: echo hello`")),
            [first, rest @ ..] if !rest.is_empty() && is_header(first)? => (Some(first), rest),
            all => (None, all),
        };
        if let Some(extra) = tasks.get(limits::PIPELINE_TASKS) {
            return Err(extra.problem(format_args!("a file holds at most {} tasks; split it", limits::PIPELINE_TASKS)));
        }
        tasks.iter().try_for_each(|document| self.task(document))?;
        match &self.spec.tasks[..] {
            [only] => self.spec.name = only.name.clone(),
            _ => self.spec.layout = Layout::Serial,
        }
        header.map_or(Ok(()), |header| self.header(header))
    }

    fn header(&mut self, header: &YamlNode) -> Parsed<()> {
        header.only(HEADER)?;
        self.ignore(header, &["inter_connection"]);
        self.spec.name = task::name(header)?.or(self.spec.name.take());
        let parallel = match header.get("execution").map(|node| (node, node.text())) {
            None | Some((_, Ok("serial"))) => false,
            Some((_, Ok("parallel"))) => true,
            Some((node, _)) => return Err(node.expected("serial or parallel")),
        };
        if !parallel {
            let stray = header.get("primary_tasks").or(header.get("termination_delay"));
            return stray.map_or(Ok(()), |node| {
                Err(node.problem(format_args!("{} is for parallel tasks; add `execution: parallel`", node.name())))
            });
        }
        if self.spec.tasks.len() > 1 {
            self.spec.layout = Layout::Parallel;
        }
        self.auxiliaries(header)
    }

    fn auxiliaries(&mut self, header: &YamlNode) -> Parsed<()> {
        let primaries = header.get("primary_tasks").map_or(&[][..], YamlNode::items);
        let primaries = primaries.iter().map(|node| self.task_named(node, node.text()?)).collect::<Parsed<Vec<_>>>()?;
        let mut default = Duration::ZERO;
        let mut delays = Vec::new();
        match header.get("termination_delay") {
            Some(map) if map.is_map() => {
                for entry in map.entries()? {
                    match entry.key.as_str() {
                        "default" => default = entry.duration("s")?,
                        name => delays.push((self.task_named(entry, name)?, entry.duration("s")?)),
                    }
                }
            }
            Some(delay) => default = delay.duration("s")?,
            None => {}
        }
        for (position, task) in self.spec.tasks.iter_mut().enumerate() {
            if !primaries.is_empty() && !primaries.contains(&position) {
                let own = delays.iter().find(|(of, _)| *of == position);
                task.auxiliary = Some(own.map_or(default, |(_, delay)| *delay));
            }
        }
        Ok(())
    }

    fn task_named(&self, at: &YamlNode, name: &str) -> Parsed<usize> {
        let mut found = self.spec.tasks.iter().enumerate().filter(|(_, task)| task.name.as_deref() == Some(name));
        match (found.next(), found.next()) {
            (Some((position, _)), None) => Ok(position),
            (None, _) => Err(at.problem(format_args!("no task is named {name:?}; use the `name` of one below"))),
            _ => Err(at.problem(format_args!("several tasks are named {name:?}; give each a name of its own"))),
        }
    }
}

/// Having none of a task's fields is enough, so that a misspelt header is corrected as a header.
fn is_header(document: &YamlNode) -> Parsed<bool> {
    let has = |wanted: fn(&str) -> bool| Ok(document.entries()?.iter().any(|e| e.key != "name" && wanted(&e.key)));
    Ok(has(|key| HEADER.contains(&key))? || !has(task::resembles_field)?)
}
