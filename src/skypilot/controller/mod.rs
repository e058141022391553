//! Controller nodes, where SkyPilot's own Python watches over managed jobs and services.
//!
//! Their records are Python's, so Python is run to answer for them and to tend them. It runs beside
//! the agent and under no worker, since the controllers that it starts must outlive it.

pub mod relay;
pub mod signs;

use super::node::Node;
use crate::model::error::{Doing, Result};

const EVENTS: &str = include_str!("events.py");
/// On Kubernetes, controllers learn the pod's size from these files, which skylet fills from its variables.
const POD_LIMITS: [(&str, &str); 2] = [
    ("SKYPILOT_POD_CPU_CORE_LIMIT", "_internal_k8s_pod_cpu"),
    ("SKYPILOT_POD_MEMORY_GB_LIMIT", "_internal_k8s_pod_memory"),
];

pub fn save_pod_limits(node: &Node) -> Result<()> {
    for (variable, file) in POD_LIMITS {
        let written = std::env::var(variable).ok().map(|limit| std::fs::write(node.fixed(file), limit));
        written.transpose().doing(format_args!("save {variable}"))?;
    }
    Ok(())
}

/// Fails the jobs and services whose controller has died, and starts controllers. This blocks.
pub fn run_events(node: &Node) -> Result<()> {
    if signs::sign(node).is_none() {
        return Ok(());
    }
    node.run_logged(node.python(&["-c", EVENTS])).doing("run SkyPilot's controller events")
}
