//! A new job from an old one.

use super::array::ArraySpec;
use super::environment::Environment;
use super::error::Error;
use super::ids::JobRef;
use super::spec::{JobSpec, Layout};

/// How to run a finished job again.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rerun {
    /// Leaves out the members that succeeded.
    pub failed_only: bool,
    /// The values of the job's secrets, which were erased when it ended.
    pub secrets: Environment,
}

/// The spec that repeats `job`: all of it, or only the members listed.
pub fn respec(
    mut spec: JobSpec,
    job: JobRef,
    members: Option<Vec<u32>>,
    secrets: &Environment,
) -> Result<JobSpec, Error> {
    if !spec.controller.is_unused() {
        let problem = "was submitted on behalf of something else, which alone can run it again".into();
        return Err(Error::WrongState { job, problem });
    }
    let nothing =
        || Error::WrongState { job, problem: "succeeded, so there is nothing to rerun; leave out --failed".into() };
    match (members, &spec.layout) {
        (None, _) => {}
        (Some(members), _) if members.is_empty() => return Err(nothing()),
        (Some(_), Layout::Single) => {}
        (Some(members), Layout::Array(array)) => {
            spec.layout = Layout::Array(ArraySpec::of(members, array.cap()).ok_or_else(nothing)?);
        }
        (Some(members), _) => {
            // A task that serves the others is needed again, however it ended.
            let tasks = (0..).zip(std::mem::take(&mut spec.tasks));
            spec.tasks = tasks
                .filter(|(index, task)| members.contains(index) || task.auxiliary.is_some())
                .map(|(_, task)| task)
                .collect();
        }
    }
    for task in &mut spec.tasks {
        let value_of = |name| {
            let missing = || format!("needs its secret again: pass --secret {}", std::ffi::OsStr::display(name));
            secrets.get(name).map(|value| (name, value)).ok_or_else(|| Error::WrongState { job, problem: missing() })
        };
        task.secrets = task.secrets.iter().map(|(name, _)| value_of(name)).collect::<Result<_, _>>()?;
    }
    Ok(spec.without_one_time_parts())
}
