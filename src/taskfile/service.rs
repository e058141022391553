//! `service` and `pool`.

use std::time::Duration;

use serde_json::Value as Json;

use super::node::{Parsed, YamlNode, YamlValue};
use super::reader::TaskReader;
use super::variables::{Values, substitute, values};
use crate::model::environment::Environment;
use crate::model::task_spec::TaskSpec;
use crate::serve::model::{MOST_REPLICAS, Probe, Scaling, ServiceKind, ServiceSpec};

const SERVICE: &[&str] = &[
    "readiness_probe",
    "replicas",
    "replica_policy",
    "ports",
    "load_balancing_policy",
    "load_balancer",
    "tls",
    "pool",
    "workers",
];
const DELAYS: [&str; 2] = ["upscale_delay_seconds", "downscale_delay_seconds"];
const POLICY: &[&str] = &["min_replicas", "max_replicas", "num_overprovision", "target_qps_per_replica"];
const CLOUD_ONLY: &[&str] = &["spot_placer", "dynamic_ondemand_fallback", "base_ondemand_fallback_replicas"];
const POOL: &[&str] = &["workers", "min_workers", "max_workers", "queue_length_threshold"];
const PROBE: &[&str] = &[
    "path",
    "initial_delay_seconds",
    "timeout_seconds",
    "endpoint_probe_interval_seconds",
    "consecutive_failure_threshold_timeout",
    "post_data",
    "headers",
];

impl TaskReader<'_> {
    /// Its replica is filled in once the whole file has been read.
    pub fn service(&mut self, document: &YamlNode, task: &TaskSpec) -> Parsed<()> {
        let (node, spec) = match (document.get("service"), document.get("pool")) {
            (None, None) => return Ok(()),
            (Some(_), Some(pool)) => return Err(pool.problem("`service` and `pool` are both given; keep one")),
            (None, Some(node)) => (node, pool(&filled(node, &values(&task.env, &task.secrets))?)?),
            (Some(node), None) => {
                (node, self.served(&filled(node, &values(&task.env, &task.secrets))?, document, task)?)
            }
        };
        self.service = Some((node.line, spec));
        Ok(())
    }

    fn served(&mut self, service: &YamlNode, document: &YamlNode, task: &TaskSpec) -> Parsed<ServiceSpec> {
        service.only(SERVICE)?;
        if let Some(nested) = service.get("pool").filter(|nested| nested.is_map()) {
            return pool(nested);
        }
        self.refuse_any(service, &["tls"]);
        self.ignored.remove("ports");
        let mut spec = ServiceSpec { fixed_port: fixed_port(service, document, task)?, ..ServiceSpec::default() };
        match (service.get("replicas").or(service.get("workers")), service.get("replica_policy")) {
            (Some(_), Some(policy)) => {
                return Err(policy.problem("`replicas` and `replica_policy` are both given; keep one"));
            }
            (Some(replicas), None) => spec = spec.replicas(count(replicas)?),
            (None, Some(policy)) => spec.scaling = self.policy(policy)?,
            (None, None) => {}
        }
        if let Some(node) = service.get("readiness_probe") {
            spec.probe = probe(node)?;
        }
        let as_written = document.get("service").and_then(|service| service.get("readiness_probe"));
        if let Some(node) = as_written.filter(|_| self.options.check_only) {
            // What is only checked may be shown, so its secrets stay as their names.
            let without_secrets = filled(node, &values(&task.env, &Environment::default()))?;
            let is_rooted = spec.probe.path.starts_with('/');
            spec.probe = with_request(&without_secrets, spec.probe)?;
            if is_rooted && !spec.probe.path.starts_with('/') {
                spec.probe.path.insert(0, '/');
            }
        }
        if let Some(node) = service.get("load_balancing_policy") {
            // On one machine, every replica of a version has the same hardware.
            spec.balancing = node.parse(node.text()?.to_ascii_lowercase().trim_start_matches("instance_aware_"))?;
        }
        if let Some(balancer) = service.get("load_balancer") {
            balancer.only(&["stream_timeout_seconds", "start_wait_seconds"])?;
            spec.start_wait = seconds(balancer, "start_wait_seconds")?.unwrap_or(spec.start_wait);
            spec.drain = seconds(balancer, "stream_timeout_seconds")?.unwrap_or(spec.drain);
        }
        Ok(spec)
    }

    fn policy(&mut self, policy: &YamlNode) -> Parsed<Scaling> {
        policy.only(&[POLICY, &DELAYS, CLOUD_ONLY].concat())?;
        self.ignore(policy, CLOUD_ONLY);
        let min =
            count(policy.get("min_replicas").ok_or_else(|| policy.problem("`replica_policy` needs `min_replicas`"))?)?;
        // Given by GPU model, the lowest is the one that overloads none.
        let rates = policy.get("target_qps_per_replica").map_or(&[][..], |node| node.entries().unwrap_or(node.items()));
        Ok(Scaling {
            min,
            max: policy.get("max_replicas").map_or(Ok(min), count)?,
            spare: policy.get("num_overprovision").map_or(Ok(0), count)?,
            target_per_replica: rates.iter().map(positive).collect::<Parsed<Vec<_>>>()?.into_iter().reduce(f64::min),
            ..delays(policy)?
        })
    }
}

fn pool(pool: &YamlNode) -> Parsed<ServiceSpec> {
    pool.only(&[POOL, &DELAYS].concat())?;
    let [usual, min, max] = ["workers", "min_workers", "max_workers"].map(|key| pool.get(key).map(count).transpose());
    let usual = usual?;
    let max = max?;
    let min = min?.or(usual).unwrap_or(1);
    let target_per_replica = pool.get("queue_length_threshold").map(positive).transpose()?;
    let scaling = Scaling { min, max: max.or(usual).unwrap_or(min), target_per_replica, ..delays(pool)? };
    Ok(ServiceSpec { kind: ServiceKind::Pool, scaling, ..ServiceSpec::default() })
}

fn delays(map: &YamlNode) -> Parsed<Scaling> {
    let usual = Scaling::default();
    let [up, down] = DELAYS.map(|key| seconds(map, key));
    Ok(Scaling {
        upscale_delay: up?.unwrap_or(usual.upscale_delay),
        downscale_delay: down?.unwrap_or(usual.downscale_delay),
        ..usual
    })
}

fn probe(node: &YamlNode) -> Parsed<Probe> {
    let usual = Probe::default();
    if !node.is_map() {
        return with_request(node, usual);
    }
    node.only(PROBE)?;
    let timed = Probe {
        initial_delay: seconds(node, "initial_delay_seconds")?.unwrap_or(usual.initial_delay),
        timeout: seconds(node, "timeout_seconds")?.unwrap_or(usual.timeout),
        interval: seconds(node, "endpoint_probe_interval_seconds")?.unwrap_or(usual.interval),
        patience: seconds(node, "consecutive_failure_threshold_timeout")?,
        ..usual
    };
    with_request(node, timed)
}

/// The probe, with the path, body and headers that the node gives.
fn with_request(node: &YamlNode, probe: Probe) -> Parsed<Probe> {
    if !node.is_map() {
        return Ok(Probe { path: node.text()?.into(), ..probe });
    }
    let headers = node.get("headers").map_or(Ok(&[][..]), YamlNode::entries)?;
    let body = |data: &YamlNode| data.text().map_or_else(|_| json(data).to_string(), Into::into);
    Ok(Probe {
        path: node.get("path").map_or(Ok("/"), YamlNode::text)?.into(),
        body: node.get("post_data").map(body),
        headers: headers.iter().map(|header| Ok((header.key.clone(), header.text()?.into()))).collect::<Parsed<_>>()?,
        ..probe
    })
}

/// A file that names a port is taken to listen there, unless it speaks of `HEADLET_PORT`.
fn fixed_port(service: &YamlNode, document: &YamlNode, task: &TaskSpec) -> Parsed<Option<u16>> {
    let scripts = task.run.iter().map(ToString::to_string).chain(task.setup.iter().map(ToString::to_string));
    if scripts.into_iter().any(|script| script.contains("HEADLET_PORT")) {
        return Ok(None);
    }
    let ports = service.get("ports").or_else(|| document.get("resources")?.get("ports"));
    match ports.map_or(&[][..], YamlNode::items) {
        [] => Ok(None),
        [port] => port.number(1, u16::MAX).map(Some),
        [_, second, ..] => Err(second.problem("a service has one port; say which with `ports` under `service`")),
    }
}

fn count(node: &YamlNode) -> Parsed<u32> {
    node.number(0, MOST_REPLICAS as u32)
}

fn positive(node: &YamlNode) -> Parsed<f64> {
    let number = node.text()?.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| node.expected("a number above 0"))
}

fn seconds(map: &YamlNode, key: &str) -> Parsed<Option<Duration>> {
    let read = |node: &YamlNode| {
        let fraction = node.text()?.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        fraction.map_or_else(|| node.duration("s"), Ok)
    };
    map.get(key).map(read).transpose()
}

/// The node with the task's variables filled into its text.
fn filled(node: &YamlNode, values: &Values) -> Parsed<YamlNode> {
    let each = |nodes: &[YamlNode]| nodes.iter().map(|node| filled(node, values)).collect::<Parsed<_>>();
    let value = match &node.value {
        YamlValue::Null => YamlValue::Null,
        YamlValue::Scalar { text, plain } => {
            let with_values = substitute(node, text, values)?.to_string_lossy().into_owned();
            YamlValue::Scalar { plain: *plain && with_values == *text, text: with_values }
        }
        YamlValue::List(items) => YamlValue::List(each(items)?),
        YamlValue::Map(entries) => YamlValue::Map(each(entries)?),
    };
    Ok(YamlNode { key: node.key.clone(), line: node.line, value })
}

fn json(node: &YamlNode) -> Json {
    match &node.value {
        YamlValue::Null => Json::Null,
        YamlValue::Scalar { text, plain: true } => node
            .boolean()
            .map(Json::Bool)
            .or_else(|_| text.parse().map(Json::Number))
            .unwrap_or_else(|_| text.as_str().into()),
        YamlValue::Scalar { text, .. } => text.as_str().into(),
        YamlValue::List(items) => items.iter().map(json).collect(),
        YamlValue::Map(entries) => entries.iter().map(|entry| (entry.key.clone(), json(entry))).collect(),
    }
}
