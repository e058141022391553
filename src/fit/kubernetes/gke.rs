//! GKE's NodePool resources. Its API leaves out whatever is zero or false.

use serde_json::Value;

use super::{gpus, number};
use crate::fit::model::{Growth, Machine, Tpu, machine_type};

/// The project, location and cluster. None of them can hold an underscore.
pub fn parts_of(context: &str) -> Option<[&str; 3]> {
    let parts: Vec<&str> = context.strip_prefix("gke_")?.split('_').collect();
    parts.try_into().ok().filter(|parts: &[&str; 3]| parts.iter().all(|part| part.starts_with(char::is_alphanumeric)))
}

/// From what `node-pools list` prints, or from a whole Cluster.
pub fn pools(document: &Value) -> Option<&[Value]> {
    match document.as_array().or(document["nodePools"].as_array()) {
        Some(pools) => pools.iter().all(Value::is_object).then_some(pools),
        None => {
            document.as_object().filter(|cluster| cluster.is_empty() || cluster.contains_key("name")).map(|_| &[][..])
        }
    }
}

pub fn growth(document: &Value, nodes: &[Value]) -> Growth {
    if document["autopilot"]["enabled"] == true || document["autoscaling"]["enableNodeAutoprovisioning"] == true {
        return Growth::Opaque("GKE's provisioning of new pools".into());
    }
    match pools(document) {
        Some(pools) if pools.iter().any(|pool| pool["autoscaling"]["autoprovisioned"] == true) => {
            Growth::Opaque("GKE's provisioning of new pools".into())
        }
        Some(pools) => Growth::Pools { pools: pools.iter().map(|pool| machine(pool, nodes)).collect(), cap: None },
        None => Growth::Unknown("gcloud printed no list of node pools".into()),
    }
}

fn machine(pool: &Value, nodes: &[Value]) -> Machine {
    let config = &pool["config"];
    let scaling = &pool["autoscaling"];
    let kind = config["machineType"].as_str().unwrap_or("e2-medium");
    let mut machine = Machine { name: pool["name"].as_str().unwrap_or("unnamed").into(), ..machine_type(kind) };
    if let Some(listed) = config["accelerators"].as_array().filter(|listed| !listed.is_empty()) {
        machine.gpus = listed.iter().flat_map(gpus::of_gke_pool).collect();
    }
    if let Some(tpu) = &mut machine.tpu {
        *tpu = Tpu::named(kind, tpu.chips, pool["placementPolicy"]["tpuTopology"].as_str());
        tpu.is_multi_host |= config["resourceLabels"]["goog-gke-tpu-node-pool-type"] == "multi-host";
    }
    // The one limit is for each zone, and the other for all of them.
    let zones = pool["locations"].as_array().map_or(1, Vec::len).max(1) as f64;
    let most = number(&scaling["totalMaxNodeCount"])
        .filter(|most| *most > 0.0)
        .or(number(&scaling["maxNodeCount"]).map(|most| most * zones));
    let is_member =
        |node: &&Value| node["metadata"]["labels"]["cloud.google.com/gke-nodepool"] == machine.name.as_str();
    let count = most.map_or(u32::MAX, |most| most as u32).saturating_sub(nodes.iter().filter(is_member).count() as u32);
    let excluded = match () {
        () if scaling["enabled"] != true => Some("does not autoscale"),
        () if machine.tpu.as_ref().is_some_and(|tpu| tpu.is_multi_host) => Some("is a multi-host TPU slice"),
        () if count == 0 => Some("is at its largest size"),
        () => None,
    };
    Machine { count, excluded: excluded.map(Into::into), ..machine }
}
