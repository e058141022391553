//! One document, as one task.

use super::node::{Parsed, YamlNode};
use super::reader::TaskReader;
use crate::model::limits;
use crate::model::task_spec::{Command, TaskSpec};
use crate::model::text::{OsText, nearest};
use crate::model::text_file::Lookalike;

const HONOURED: &[&str] = &[
    "name",
    "setup",
    "run",
    "envs",
    "secrets",
    "workdir",
    "file_mounts",
    "volumes",
    "volume_mounts",
    "resources",
    "num_nodes",
    "event_callback",
    "config",
    "job",
    "service",
    "pool",
];
const START_LIMIT: &str = "wait_for_scheduling_timeout";
const CLOUD_ONLY: &[&str] = &["inputs", "outputs", "api_server_access", "file_mounts_mapping"];
const REFUSED: &[&str] = &["managed_secrets"];

impl TaskReader<'_> {
    pub fn task(&mut self, document: &YamlNode) -> Parsed<()> {
        document.only(&fields())?;
        self.ignore(document, CLOUD_ONLY);
        self.refuse_any(document, REFUSED);
        let mut task = TaskSpec {
            name: name(document)?,
            setup: self.script(document, "setup")?,
            run: self.script(document, "run")?.map(Command::Shell),
            event_callback: self.script(document, "event_callback")?,
            nodes: document.get("num_nodes").map_or(Ok(1), |nodes| nodes.number(1, limits::NODES as u32))?,
            skypilot: true,
            ..TaskSpec::default()
        };
        self.variables(document, &mut task)?;
        self.files(document, &mut task)?;
        if let Some(resources) = document.get("resources") {
            self.resources(resources, &mut task)?;
        }
        task.image = self.options.image_instead_of(task.image.as_deref());
        self.sky_workdir(document, &mut task);
        if let Some(config) = document.get("config") {
            self.config(config)?;
        }
        if let Some(job) = document.get("job") {
            self.job(job, &mut task)?;
        }
        self.service(document, &task)?;
        self.spec.tasks.push(task);
        Ok(())
    }

    fn job(&mut self, job: &YamlNode, task: &mut TaskSpec) -> Parsed<()> {
        job.only(&[START_LIMIT])?;
        let Some(limit) = job.get(START_LIMIT) else { return Ok(()) };
        task.start_within = Some(limit.duration("s")?);
        if task.start_within.is_some_and(|limit| limit.is_zero()) {
            return Err(limit.expected("a duration of at least 1s"));
        }
        // SkyPilot would count from that task's own turn, and headlet's limit is the whole job's.
        if !self.spec.tasks.is_empty() {
            self.refuse(limit, format!("{START_LIMIT} on any task but the first"));
        }
        Ok(())
    }

    fn script(&mut self, document: &YamlNode, key: &str) -> Parsed<Option<OsText>> {
        let Some(node) = document.get(key) else { return Ok(None) };
        let script =
            node.text().map_err(|_| node.expected(&format!("a script, on indented lines after `{key}: |`")))?;
        // It may be meant, as in a here-document, so the script stays as it is.
        let odd_indent =
            |line: &str| Lookalike::of(line.trim_ascii_start().chars().next()?).filter(Lookalike::is_blank);
        if let Some((found, number)) = script.lines().zip(1..).find_map(|(line, at)| Some((odd_indent(line)?, at))) {
            self.notes.push(format!("line {number} of `{key}` begins with {}", found.advice()));
        }
        Ok(Some(script.into()))
    }
}

fn fields() -> Vec<&'static str> {
    [HONOURED, CLOUD_ONLY, REFUSED].concat()
}

pub fn resembles_field(key: &str) -> bool {
    nearest(key, fields()).is_some_and(|field| field != "name")
}

pub fn name(document: &YamlNode) -> Parsed<Option<String>> {
    let Some(node) = document.get("name") else { return Ok(None) };
    match node.text()? {
        name if name.len() <= limits::NAME_BYTES => Ok(Some(name.into())),
        _ => Err(node.expected(&format!("at most {} bytes", limits::NAME_BYTES))),
    }
}
