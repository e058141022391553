//! Kubernetes' Node objects.

use serde_json::Value;

use super::{gpus, number};
use crate::fit::model::{Machine, Tpu};
use crate::model::units::Amount;

/// Those of a list, or a single one.
pub fn nodes(document: &Value) -> Option<&[Value]> {
    match (&document["items"], document["kind"].as_str()) {
        (Value::Array(items), None | Some("NodeList" | "List")) => {
            items.iter().all(|item| item["kind"].is_null() || item["kind"] == "Node").then_some(items)
        }
        (_, Some("Node")) => Some(std::slice::from_ref(document)),
        (_, Some("NodeList" | "List")) => Some(&[]),
        _ => None,
    }
}

pub fn machine(node: &Value) -> Machine {
    let label = |name: &str| node["metadata"]["labels"][name].as_str().filter(|value| !value.is_empty());
    let has = |resource: &str| number(&node["status"]["allocatable"][resource]).unwrap_or(0.0);
    let tpu = |name| Tpu::named(name, has("google.com/tpu") as u64, label("cloud.google.com/gke-tpu-topology"));
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let excluded = match () {
        () if node["spec"]["unschedulable"] == true => Some("is cordoned"),
        () if conditions.any(|condition| condition["type"] == "Ready" && condition["status"] != "True") => {
            Some("is not ready")
        }
        () => None,
    };
    Machine {
        name: node["metadata"]["name"].as_str().unwrap_or("unnamed").into(),
        cpus: Some(Amount::from_millis((has("cpu") * 1000.0).round() as u64)),
        memory: Some(has("memory") as u64),
        gpus: gpus::of_node(node),
        tpu: label("cloud.google.com/gke-tpu-accelerator").map(tpu),
        excluded: excluded.map(Into::into),
        ..Machine::default()
    }
}
