//! Telling the repeat of a submit from another job that has the same key.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::ids::JobId;
use super::spec::JobSpec;
use super::task_spec::TaskSpec;
use super::text::OsText;

/// A checksum for each of [`PARTS`], as the caller sent it: before the policy, a snapshot or this machine changed it.
///
/// What varies between two shells is left out: their variables, their limits, and the values of secrets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(Vec<u32>);

type Part = (&'static str, fn(&JobSpec) -> u32);

/// Fingerprints are stored, so parts are only ever added at the end.
const PARTS: [Part; 9] = [
    ("command", |spec| of_tasks(spec, |task| (&task.setup, &task.run))),
    ("name", |spec| checksum(&spec.name)),
    ("directory", |spec| checksum(&spec.cwd)),
    ("array or sweep", |spec| checksum(&(&spec.layout, &spec.sweep))),
    ("variables", |spec| of_tasks(spec, variables)),
    ("files or image", |spec| {
        of_tasks(spec, |task| (&task.cwd, &task.workdir, &task.mounts, &task.storage, &task.image))
    }),
    ("resources", |spec| of_tasks(spec, |task| (&task.resources, &task.fallbacks, task.nodes, &spec.pool))),
    ("dependencies", |spec| checksum(&(BTreeSet::from_iter(&spec.after), BTreeSet::from_iter(&spec.after_any)))),
    ("options", |spec| {
        let tasks =
            of_tasks(spec, |task| (task.timeout, &task.retry, task.strict, &task.cleanup, &task.event_callback));
        checksum(&(tasks, spec.priority, spec.preemptible, &spec.labels, &spec.on_end, &spec.output))
    }),
];
/// Admission leaves the first so many as they are, so they can be read from a job that was stored without a fingerprint.
const STORED_AS_SENT: usize = 5;

fn checksum(value: &impl Serialize) -> u32 {
    crc32fast::hash(&rmp_serde::to_vec_named(value).unwrap_or_default())
}

fn of_tasks<'a, T: Serialize>(spec: &'a JobSpec, part: impl Fn(&'a TaskSpec) -> T) -> u32 {
    checksum(&spec.tasks.iter().map(part).collect::<Vec<_>>())
}

/// In any order. A secret has no value here.
fn variables(task: &TaskSpec) -> BTreeMap<&[u8], Option<OsText>> {
    let plain = task.env.iter().map(|(name, value)| (name.as_encoded_bytes(), Some(value.into())));
    plain.chain(task.secrets.iter().map(|(name, _)| (name.as_encoded_bytes(), None))).collect()
}

impl Fingerprint {
    pub fn of(spec: &JobSpec) -> Self {
        if spec.tasks.iter().all(|task| task.secrets.is_empty()) {
            return Self::of_parts(spec, &PARTS);
        }
        let mut without_values = spec.clone();
        super::secrets::take_out(&mut without_values, None);
        Self::of_parts(&without_values, &PARTS)
    }

    fn of_parts(spec: &JobSpec, parts: &[Part]) -> Self {
        Self(parts.iter().map(|(_, checksum)| checksum(spec)).collect())
    }
}

/// The answer to a submit whose key the job `id` has already. A controller's has no fingerprint, and is taken on trust.
pub fn check_repeat(again: &JobSpec, id: JobId, first: &JobSpec) -> Result<JobId> {
    let as_stored = |spec| Fingerprint::of_parts(spec, &PARTS[..STORED_AS_SENT]);
    let (Fingerprint(again), Fingerprint(first)) = match (&again.fingerprint, &first.fingerprint) {
        (None, _) => return Ok(id),
        (Some(again), Some(first)) => (again.clone(), first.clone()),
        (Some(_), None) => (as_stored(again), as_stored(first)),
    };
    match PARTS.iter().zip(again.iter().zip(&first)).find(|(_, (again, first))| again != first) {
        None => Ok(id),
        Some(((part, _), _)) => Err(Error::WrongState {
            job: id.into(),
            problem: format!("has that key already, and differs in its {part}; give this job another key"),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_without_a_fingerprint_is_compared_by_what_admission_leaves_alone() {
        let sent = |spec: JobSpec| JobSpec { fingerprint: Some(Fingerprint::of(&spec)), ..spec };
        let stored = JobSpec::shell("train").secret("TOKEN", "").cpus(4u32);
        let repeat = sent(JobSpec::shell("train").secret("TOKEN", "value"));
        assert_eq!(check_repeat(&repeat, JobId(7), &stored), Ok(JobId(7)));
        let refusal = check_repeat(&sent(JobSpec::shell("test")), JobId(7), &stored).unwrap_err();
        assert!(refusal.to_string().contains("differs in its command"), "{refusal}");
    }
}
