//! `resources`: what to reserve, and the job's settings that SkyPilot keeps there.

use std::collections::HashSet;

use super::node::{Parsed, YamlNode, YamlValue};
use super::reader::TaskReader;
use crate::model::limits;
use crate::model::resources::{GpuRequest, Resources};
use crate::model::task_spec::{RetryPolicy, TaskSpec};
use crate::model::units::{Amount, GIB, parse_size};

const HONOURED: &[&str] = &[
    "cpus",
    "memory",
    "accelerators",
    "gpus",
    "priority",
    "labels",
    "job_recovery",
    "spot_recovery",
    "autostop",
    "image_id",
    "volumes",
];
const CLOUD_ONLY: &[&str] = &[
    "infra",
    "cloud",
    "region",
    "zone",
    "instance_type",
    "use_spot",
    "disk_size",
    "ephemeral_storage",
    "disk_tier",
    "network_tier",
    "local_disk",
    "max_hourly_cost",
    "accelerator_args",
    "priority_class",
    "ports",
];
const CHOICES: usize = 1000;

/// One entry of `any_of` or `ordered`, laid over the fields around the list.
#[derive(Clone, Copy)]
struct Choice<'a> {
    own: &'a YamlNode,
    outer: &'a YamlNode,
}

impl<'a> Choice<'a> {
    /// A null in the entry clears the outer field.
    fn get(self, spellings: &[&str]) -> Option<&'a YamlNode> {
        let mut entries = [self.own, self.outer].into_iter().flat_map(|map| map.entries().unwrap_or_default());
        entries.find(|entry| spellings.contains(&entry.key.as_str())).filter(|entry| !entry.is_null())
    }
}

impl TaskReader<'_> {
    pub fn resources(&mut self, outer: &YamlNode, task: &mut TaskSpec) -> Parsed<()> {
        self.screen(outer, &["any_of", "ordered"])?;
        let listed = match (outer.get("any_of"), outer.get("ordered")) {
            (Some(_), Some(second)) => return Err(second.problem("`any_of` and `ordered` are both given; keep one")),
            (any_of, ordered) => any_of.or(ordered).map_or(&[][..], YamlNode::items),
        };
        listed.iter().try_for_each(|entry| self.screen(entry, &[]))?;
        let entries = if listed.is_empty() { std::slice::from_ref(outer) } else { listed };
        let mut wanted = Vec::new();
        let mut seen = HashSet::new();
        for own in entries {
            // Entries that differ only in cloud or region come to the same thing here.
            wanted.extend(reservations(Choice { own, outer })?.into_iter().filter(|one| seen.insert(one.clone())));
            if wanted.len() > CHOICES {
                return Err(own.problem(format_args!("there are over {CHOICES} choices of resources; list fewer")));
            }
        }
        let mut wanted = wanted.into_iter();
        task.resources = wanted.next().unwrap_or_default();
        task.fallbacks = wanted.collect();
        self.settings(Choice { own: listed.first().unwrap_or(outer), outer }, task)
    }

    /// Sorts out the keys that are unknown, ignored or refused.
    fn screen(&mut self, map: &YamlNode, also: &[&str]) -> Parsed<()> {
        if let Some(hooks) = map.get("hooks") {
            return Err(hooks.problem("`hooks` does not belong in `resources`; move it under `config`"));
        }
        map.only(&[HONOURED, CLOUD_ONLY, also].concat())?;
        if let (Some(alias), Some(_)) = (map.get("gpus"), map.get("accelerators")) {
            return Err(alias.problem("`gpus` is another name for `accelerators`; keep one"));
        }
        self.ignore(map, CLOUD_ONLY);
        if let Some(volumes) = map.get("volumes").filter(|volumes| also.is_empty() && !volumes.is_empty()) {
            self.refuse(volumes, "`volumes` within a choice of resources");
        }
        if container_image(map).is_none() {
            self.ignore(map, &["image_id"]);
            let has_tag = |id: &&str| id.contains(':') && id.matches(':').count() < 3 && !id.starts_with("skypilot:");
            if let Some(id) = map.get("image_id").and_then(|id| id.text().ok()).filter(has_tag) {
                self.notes.push(format!("if {id} is a container's image, write docker: before it"));
            }
        }
        Ok(())
    }

    /// These hold wherever the task is placed, so the first choice speaks for all.
    fn settings(&mut self, choice: Choice<'_>, task: &mut TaskSpec) -> Parsed<()> {
        let names_image =
            |map: &&YamlNode| map.entries().is_ok_and(|all| all.iter().any(|entry| entry.key == "image_id"));
        task.image = [choice.own, choice.outer].into_iter().find(names_image).and_then(container_image).map(Into::into);
        if let Some(priority) = choice.get(&["priority"]) {
            // A pipeline has one place in the queue: that of its most urgent task.
            let priority = priority.number(-1000, 1000)?;
            self.spec.priority = if self.has_priority { priority.max(self.spec.priority) } else { priority };
            self.has_priority = true;
        }
        for labels in [choice.outer, choice.own].into_iter().filter_map(|map| map.get("labels")) {
            for label in labels.entries()? {
                self.spec.labels.insert(label.key.clone(), label.text()?.into());
            }
        }
        if let Some(recovery) = choice.get(&["job_recovery", "spot_recovery"]) {
            task.retry = retry_policy(recovery)?;
        }
        choice.get(&["autostop"]).map_or(Ok(()), |autostop| self.autostop(autostop))
    }
}

/// `image_id` may be a map by region, and may name a machine's image instead. On Kubernetes it is always a container's.
fn container_image(resources: &YamlNode) -> Option<&str> {
    let mut places = ["infra", "cloud"].into_iter().filter_map(|key| resources.get(key)?.text().ok());
    let is_kubernetes =
        places.any(|place| ["kubernetes", "k8s"].contains(&&*place.split('/').next().unwrap_or(place).to_lowercase()));
    let image = resources.get("image_id")?;
    image.entries().unwrap_or(image.items()).iter().find_map(|id| {
        let text = id.text().ok()?;
        let is_container =
            id.key == "docker" || text.starts_with("docker:") || (is_kubernetes && !text.starts_with("skypilot:"));
        is_container.then_some(text)
    })
}

fn reservations(choice: Choice<'_>) -> Parsed<Vec<Resources>> {
    let mut base = Resources::default();
    if let Some(node) = choice.get(&["cpus"]) {
        let cpus = node.text()?.trim_end_matches('+').parse().ok().filter(|cpus| *cpus > Amount::ZERO);
        base.cpus = cpus.ok_or_else(|| node.expected("a number above 0, such as 4, 0.5 or 4+"))?;
    }
    if let Some(node) = choice.get(&["memory"]) {
        let bytes = memory(node.text()?, base.cpus);
        base.memory = bytes.ok_or_else(|| node.expected("a size such as 16, 16+, 512MB or 4x"))?;
    }
    let Some(node) = choice.get(&["accelerators", "gpus"]).filter(|node| !node.is_empty()) else {
        return Ok(vec![base]);
    };
    let mut requests = Vec::new();
    for item in node.items() {
        match &item.value {
            // In a set such as `{L4:1, T4:1}`, the count is part of the key.
            YamlValue::Map(entries) => {
                for entry in entries {
                    let count = if entry.is_null() { String::new() } else { format!(":{}", entry.text()?) };
                    requests.push(accelerator(node, &format!("{}{count}", entry.key))?);
                }
            }
            _ => requests.push(accelerator(item, item.text()?)?),
        }
    }
    Ok(requests.into_iter().map(|gpus| Resources { gpus: Some(gpus), ..base.clone() }).collect())
}

/// `4x` is 4 GiB for each CPU.
fn memory(text: &str, cpus: Amount) -> Option<u64> {
    match text.strip_suffix('x') {
        Some(each) => Some((each.parse::<Amount>().ok()?.as_f64() * cpus.as_f64() * GIB as f64) as u64),
        None => parse_size(text.trim_end_matches('+')).ok(),
    }
}

fn accelerator(at: &YamlNode, text: &str) -> Parsed<GpuRequest> {
    let request: GpuRequest = at.parse(text)?;
    if request.count() > Amount::ZERO { Ok(request) } else { Err(at.expected("a count above 0, or leave it out")) }
}

fn retry_policy(node: &YamlNode) -> Parsed<RetryPolicy> {
    // Strategies only say which region to try next.
    let strategy = if node.is_map() { node.get("strategy") } else { Some(node) };
    if let Some(strategy) = strategy
        && !matches!(strategy.text()?.to_ascii_uppercase().as_str(), "FAILOVER" | "EAGER_NEXT_REGION" | "NONE")
    {
        return Err(strategy.expected("FAILOVER or EAGER_NEXT_REGION"));
    }
    if node.is_map() {
        node.only(&["strategy", "max_restarts_on_errors", "recover_on_exit_codes"])?;
    }
    let codes = node.get("recover_on_exit_codes").map_or(&[][..], YamlNode::items);
    Ok(RetryPolicy {
        retries: node.get("max_restarts_on_errors").map_or(Ok(0), |most| most.number(0, limits::RETRIES))?,
        always_on: codes.iter().map(|code| code.number(0, 255)).collect::<Parsed<_>>()?,
        ..RetryPolicy::default()
    })
}
