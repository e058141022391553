//! The variables that scripts written for SkyPilot expect.

use crate::model::array::ArraySpec;
use crate::model::ids::JobRef;
use crate::model::spec::JobSpec;
use crate::model::task_spec::TaskSpec;
use crate::mounts::hosts;

/// For a task from a task file, and for any gang.
pub fn script_variables(spec: &JobSpec, task: &TaskSpec, job: JobRef, gpu_count: usize) -> Vec<(&'static str, String)> {
    if !task.skypilot && task.nodes == 1 {
        return Vec::new();
    }
    let provenance = spec.provenance.as_deref();
    let task_id = |index: usize| format!("{}-{index}", spec.id_stem(job.id, spec.layout.task_position(index as u32)));
    let array = provenance.and_then(|provenance| provenance.array.as_ref());
    let cluster = serde_json::json!({"cluster_name": "headlet", "cloud": "headlet", "region": null, "zone": null});
    let mut variables = vec![
        ("SKYPILOT_NODE_RANK", "0".into()),
        ("SKYPILOT_NODE_IPS", "127.0.0.1".into()),
        ("SKYPILOT_NUM_NODES", task.nodes.to_string()),
        ("SKYPILOT_NUM_GPUS_PER_NODE", gpu_count.to_string()),
        ("SKYPILOT_SETUP_NODE_RANK", "0".into()),
        ("SKYPILOT_SETUP_NODE_IPS", "127.0.0.1".into()),
        ("SKYPILOT_SETUP_NUM_GPUS_PER_NODE", gpu_count.to_string()),
        ("SKYPILOT_TASK_ID", task_id(job.member.unwrap_or(0) as usize)),
        ("SKYPILOT_TASK_IDS", (0..spec.tasks.len()).map(task_id).collect::<Vec<_>>().join("\n")),
        ("SKYPILOT_INTERNAL_JOB_ID", job.id.to_string()),
        ("SKYPILOT_MANAGED_JOB_ID", job.id.to_string()),
        ("SKYPILOT_CLUSTER_INFO", cluster.to_string()),
        ("SKYPILOT_JOB_RANK", array.map_or(0, |array| array.position_of(job.member.unwrap_or(0))).to_string()),
        ("SKYPILOT_NUM_JOBS", array.map_or(1, ArraySpec::count).to_string()),
    ];
    variables.extend(provenance.map(|provenance| ("SKYPILOT_USER", provenance.user.clone())));
    variables.extend(hosts::group(spec).map(|group| (hosts::GROUP_VARIABLE, group)));
    variables
}
