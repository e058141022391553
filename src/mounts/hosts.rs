//! The names by which the tasks of a parallel pipeline reach each other, as in SkyPilot's job groups.

use super::plan::scripts;
use crate::model::spec::{JobSpec, Layout};
use crate::model::task_spec::TaskSpec;

pub const GROUP_VARIABLE: &str = "SKYPILOT_JOBGROUP_NAME";

/// The pipeline's name as it stands in a host's, if its tasks run side by side.
pub fn group(spec: &JobSpec) -> Option<String> {
    (spec.layout == Layout::Parallel).then(|| label(spec.name.as_deref().unwrap_or("group")))
}

/// They cost each task a view of its own, so there are none unless a task mentions one.
pub(super) fn of(spec: &JobSpec) -> Vec<String> {
    let Some(group) = group(spec) else { return Vec::new() };
    let ending = format!("-0.{group}");
    let mentions_one = |task: &TaskSpec| {
        let values = task.env.iter().map(|(_, value)| value.display().to_string());
        scripts(task).chain(values).any(|text| text.contains(GROUP_VARIABLE) || text.contains(&ending))
    };
    if !spec.tasks.iter().any(|task| task.skypilot && mentions_one(task)) {
        return Vec::new();
    }
    // A gang's nodes are not known until it is placed.
    let local = spec.tasks.iter().filter(|task| task.nodes == 1);
    local.filter_map(|task| Some(format!("{}{ending}", label(task.name.as_deref()?)))).collect()
}

fn label(name: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' }).collect()
}

/// The machine's `/etc/hosts`, with these names for loopback.
pub(super) fn file_with(names: &[String]) -> Vec<u8> {
    let added: String = names.iter().map(|name| format!("\n127.0.0.1 {name}")).collect();
    [std::fs::read("/etc/hosts").unwrap_or_default(), added.into(), b"\n".into()].concat()
}
