//! The variables that scripts written for SkyPilot expect.

use crate::model::ids::JobRef;
use crate::model::spec::JobSpec;
use crate::model::task_spec::TaskSpec;

/// For a task from a task file, and for any gang.
pub fn script_variables(spec: &JobSpec, task: &TaskSpec, job: JobRef, gpu_count: usize) -> Vec<(&'static str, String)> {
    if !task.skypilot && task.nodes == 1 {
        return Vec::new();
    }
    let task_id = |index: usize| format!("headlet_{}-{index}", job.id);
    vec![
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
    ]
}
