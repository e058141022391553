//! A new job from an old one.

use std::time::Duration;

use super::array::ArraySpec;
use super::edit::Edit;
use super::environment::Environment;
use super::error::Error;
use super::ids::JobRef;
use super::input::Stdin;
use super::lasting_env;
use super::spec::{JobSpec, Layout};
use super::task_spec::Workdir;

/// How to run a finished job again.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rerun {
    /// Leaves out the members that succeeded.
    pub failed_only: bool,
    /// The values of the job's secrets, which were erased when it ended.
    pub secrets: Environment,
    /// Where the variables come from that were not kept once the job was over; by default, the caller's.
    pub base_env: Option<Environment>,
    /// Changes to what it reserves and waits for.
    pub edit: Edit,
    /// Another name.
    pub name: Option<String>,
    /// Another priority.
    pub priority: Option<i32>,
    /// Another number of retries.
    pub retries: Option<u32>,
    /// Another time between TERM and KILL.
    pub grace: Option<Duration>,
    /// Variables to add, or to replace.
    pub env: Environment,
    /// Copies its files as they are now, instead of running in its old snapshot or in place.
    pub fresh_snapshot: bool,
}

/// The spec that repeats `job`: all of it, or only the members listed.
pub fn respec(mut spec: JobSpec, job: JobRef, members: Option<Vec<u32>>, how: &Rerun) -> Result<JobSpec, Error> {
    if !spec.controller.is_unused() {
        let problem = "was submitted on behalf of something else, which alone can run it again".into();
        return Err(Error::WrongState { job, problem });
    }
    if spec.stdin == Some(Stdin::Pipe) {
        return Err(Error::WrongState { job, problem: "read input that was not kept; run its command again".into() });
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
            let needed: Vec<bool> = (0..)
                .zip(&spec.tasks)
                .map(|(index, task)| members.contains(&index) || task.auxiliary.is_some())
                .collect();
            keep(&mut spec.tasks, &needed);
            keep(&mut spec.originals, &needed);
        }
    }
    for task in &mut spec.tasks {
        let value_of = |name| {
            let missing = || format!("needs its secret again: pass --secret {}", std::ffi::OsStr::display(name));
            how.secrets
                .get(name)
                .map(|value| (name, value))
                .ok_or_else(|| Error::WrongState { job, problem: missing() })
        };
        task.secrets = task.secrets.iter().map(|(name, _)| value_of(name)).collect::<Result<_, _>>()?;
    }
    super::secrets::put_back(&mut spec);
    if let Some(name) = spec.sweep.iter().flat_map(|axis| &axis.names).find(|name| how.env.get(name).is_some()) {
        return Err(Error::WrongState {
            job,
            problem: format!("sweeps over {name}, so --env cannot set it; submit a new sweep"),
        });
    }
    spec.name = how.name.clone().or(spec.name);
    spec.priority = how.priority.unwrap_or(spec.priority);
    spec = how.retries.into_iter().fold(spec, JobSpec::retries);
    spec = how.grace.into_iter().fold(spec, JobSpec::grace);
    spec = spec.each_task(|task| task.env = task.env.overlaid(&how.env));
    how.edit.apply(spec.without_one_time_parts())
}

/// Gives the job the variables that were not kept, from whoever reruns it. Returns a note on any that they lack.
pub fn complete_environment(spec: &mut JobSpec, how: &Rerun) -> Option<String> {
    let callers = how.base_env.clone().unwrap_or_default();
    let (whole, mut missing) = lasting_env::completed(&spec.base_env.take().unwrap_or_default(), &callers);
    spec.base_env = Some(whole);
    missing.retain(|name| spec.tasks.iter().any(|task| task.env.get(name).or(task.secrets.get(name)).is_none()));
    lasting_env::note_on(&missing)
}

fn keep<T>(items: &mut Vec<T>, needed: &[bool]) {
    let mut needed = needed.iter();
    items.retain(|_| needed.next() == Some(&true));
}

/// Has the job name its files again as it first did. One that had no snapshot gets one of its directory.
pub fn copy_afresh(spec: &mut JobSpec, job: JobRef, had_snapshot: bool) -> Result<(), Error> {
    if had_snapshot && spec.originals.is_empty() {
        let problem = "is from before snapshots remembered their source; submit it again instead".into();
        return Err(Error::WrongState { job, problem });
    }
    for (task, original) in spec.tasks.iter_mut().zip(std::mem::take(&mut spec.originals)) {
        task.workdir = original.workdir;
        task.mounts = original.mounts;
        task.cwd = original.cwd;
    }
    for task in spec.tasks.iter_mut().filter(|_| !had_snapshot) {
        task.workdir = task.cwd.clone().or_else(|| spec.cwd.clone()).map(Workdir::Path);
    }
    Ok(())
}
