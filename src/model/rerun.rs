//! A new job from an old one.

use std::path::PathBuf;
use std::time::Duration;

use super::array::ArraySpec;
use super::edit::Edit;
use super::environment::Environment;
use super::error::Error;
use super::ids::JobRef;
use super::input::Stdin;
use super::job::{Job, JobState};
use super::lasting_env;
use super::redirects::Redirects;
use super::sequel::{Part, PastRuns, Rest, Sequel};
use super::spec::JobSpec;
use super::sweep;
use super::task_spec::{TaskSpec, Workdir};
use super::text::OsText;

/// How to run a finished job again.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rerun {
    /// Runs only the members that did not succeed, and then the jobs that were skipped for their failure.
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
    /// Copies its files as they are now, instead of running them as they were submitted, or in place.
    pub fresh_snapshot: bool,
}

/// The job that a rerun repeats.
pub struct Earlier {
    pub whole: Job,
    /// The newest job that has carried its work on, or else the job itself.
    pub latest: Job,
    /// A job that may have succeeded went on from that one.
    pub was_taken_over: bool,
    /// The members to run, in order and each with how it ended. `None` is the whole job.
    pub chosen: Option<Vec<(u32, JobState)>>,
}

impl Earlier {
    /// How the rerun follows on from it, and what its user should know. `spec` is changed to match.
    pub fn follow(&self, spec: &mut JobSpec, has_fresh_files: bool) -> Result<(Sequel, Vec<String>), Error> {
        let Self { whole, latest, chosen, .. } = self;
        // While other members run, there are no results yet to put this one's among.
        let stands_alone = chosen.is_some() && !latest.state.is_final();
        let part = self.part(spec, stands_alone)?;
        let has_rest = part.as_ref().is_some_and(|part| part.rest.is_some());
        let is_in_place = self.may_resume();
        let is_run = |position: usize| chosen.iter().flatten().any(|&(index, _)| index as usize == position);
        let keeps_id = |position| is_in_place || (part.is_some() && spec.layout.is_pipeline() && !is_run(position));
        let stem = |position| keeps_id(position).then(|| spec.id_stem(whole.id, position));
        let sequel = Sequel {
            continues: (is_in_place || has_rest).then_some(latest.id),
            is_in_place: is_in_place && !has_fresh_files,
            has_fresh_files,
            has_outputs: is_in_place || has_rest || stands_alone,
            id_stems: (0..spec.tasks.len()).map(stem).collect(),
            part,
            spares: None,
        };
        let mut notes = Vec::new();
        if stands_alone {
            spec.name = None;
            notes
                .push(format!("job {} is not over, so this run stands alone, and is not among its results", latest.id));
        }
        if !is_in_place && let Some(output) = self.other_output(spec) {
            notes.push(format!("its log goes to {output}, to keep it apart from the earlier run's"));
            spec.output = Some(output);
        }
        Ok((sequel, notes))
    }

    /// The user's own directories, as opposed to snapshots, in which the rerun would repeat what has succeeded.
    pub fn directories_at_risk(&self, spec: &JobSpec, how: &Rerun) -> Vec<OsText> {
        let snapshot = self.whole.snapshot.as_ref();
        if !self.repeats_success() || how.failed_only || (how.fresh_snapshot && snapshot.is_none()) {
            return Vec::new();
        }
        let mut directories = Vec::new();
        for cwd in spec.tasks.iter().filter_map(|task| task.cwd.as_ref().or(spec.cwd.as_ref())) {
            // Each element of a sweep may fill in another one.
            let is_settled =
                |part: &&std::ffi::OsStr| spec.sweep.is_empty() || !part.as_encoded_bytes().contains(&b'{');
            let top = OsText::from(PathBuf::from_iter(cwd.as_path().iter().take_while(is_settled)));
            if !snapshot.is_some_and(|root| top.as_path().starts_with(root.as_path())) && !directories.contains(&top) {
                directories.push(top);
            }
        }
        directories
    }

    /// Whether it may go on where the last run stopped: that is over, and none of what runs again has succeeded.
    fn may_resume(&self) -> bool {
        let Self { whole, latest, .. } = self;
        !self.repeats_success() && latest.state.is_final() && !self.was_taken_over && latest.snapshot == whole.snapshot
    }

    fn repeats_success(&self) -> bool {
        match &self.chosen {
            Some(chosen) => chosen.iter().any(|&(_, state)| state == JobState::Succeeded),
            None => has_success(&self.whole) || has_success(&self.latest),
        }
    }

    fn part(&self, spec: &JobSpec, stands_alone: bool) -> Result<Option<Part>, Error> {
        let mut counts = self.whole.members.unwrap_or_default();
        let is_primary =
            |&(index, _): &(u32, _)| spec.task_of(Some(index)).is_some_and(|task| task.auxiliary.is_none());
        if self.chosen.as_ref().is_some_and(|chosen| !chosen.iter().any(is_primary)) {
            let problem = "would run none but auxiliary tasks; rerun a primary one, or all of it".into();
            return Err(Error::WrongState { job: self.whole.id.into(), problem });
        }
        let Some(chosen) = self.chosen.as_ref().filter(|chosen| (chosen.len() as u64) < counts.total()) else {
            // One that stood alone is repeated as it was.
            return Ok(spec.part().filter(|part| part.rest.is_none()).cloned());
        };
        for &(_, state) in chosen {
            counts.remove(state);
        }
        let rest = (!stands_alone).then_some(Rest { job: self.whole.id, counts });
        Ok(ArraySpec::of(chosen.iter().map(|&(index, _)| index), None).map(|own| Part { own, rest }))
    }

    /// A path for `--output` with the new id in it, if the old one would name the earlier run's file.
    fn other_output(&self, spec: &JobSpec) -> Option<OsText> {
        let path = spec.output.as_ref()?;
        let is_in_snapshot = |task: &TaskSpec| {
            task.cwd
                .as_ref()
                .zip(self.whole.snapshot.as_ref())
                .is_some_and(|(cwd, root)| cwd.as_path().starts_with(root.as_path()))
        };
        let is_own =
            sweep::mentions(path, "id") || (path.as_path().is_relative() && spec.tasks.iter().all(is_in_snapshot));
        (!is_own).then(|| OsText::from_bytes([path.as_bytes(), b".{id}"].concat()))
    }
}

fn has_success(job: &Job) -> bool {
    job.state == JobState::Succeeded || job.members.is_some_and(|all| all.succeeded > 0)
}

/// Those of these jobs in which something succeeded.
pub fn past_runs(directories: Vec<OsText>, jobs: &[Job]) -> PastRuns {
    let times = jobs.iter().filter(|job| has_success(job)).filter_map(|job| job.started_at.zip(job.ended_at));
    PastRuns { directories, times: times.collect() }
}

/// The spec that repeats `job`, with the changes asked for.
pub fn respec(mut spec: JobSpec, job: JobRef, how: &Rerun) -> Result<JobSpec, Error> {
    if !spec.controller.is_unused() {
        let problem = "was submitted on behalf of something else, which alone can run it again".into();
        return Err(Error::WrongState { job, problem });
    }
    if spec.stdin == Some(Stdin::Pipe) {
        return Err(Error::WrongState { job, problem: "read input that was not kept; run its command again".into() });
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
        task.redirects = Redirects::default();
    }
    for task in spec.tasks.iter_mut().filter(|_| !had_snapshot) {
        task.workdir = task.cwd.clone().or_else(|| spec.cwd.clone()).map(Workdir::Path);
    }
    Ok(())
}
