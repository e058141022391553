//! What jobs have taken, added up.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job::{Attempt, Job, JobState};
use super::resources::GpuRequest;
use super::time::{Timestamp, seconds};

/// What one user's jobs of one name have taken.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UsageTotal {
    /// The user.
    pub user: Option<String>,
    /// The name.
    pub name: Option<String>,
    /// How many jobs. An array counts once.
    pub jobs: u64,
    /// CPUs times how long they were held, or the CPU time that was used if that is more.
    #[serde(with = "seconds", rename = "cpu_seconds")]
    pub cpu_time: Duration,
    /// GPUs times how long they were held.
    #[serde(with = "seconds", rename = "gpu_seconds")]
    pub gpu_time: Duration,
}

/// Whose use an attempt is. Members go by their whole job.
#[derive(Debug, Clone)]
pub struct Payer {
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub name: Option<String>,
    /// It runs on what a pool's worker has reserved.
    is_tenant: bool,
}

impl Payer {
    pub fn of(whole: &Job) -> Self {
        Self { uid: whole.uid, user: whole.user.clone(), name: whole.name.clone(), is_tenant: whole.pool().is_some() }
    }
}

/// Use that is taken to be spread evenly over a stretch of time, and the jobs that count at its end.
#[derive(Debug, Clone, Copy, Default)]
pub struct Spell {
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    pub jobs: u64,
    pub cpu_seconds: f64,
    pub gpu_seconds: f64,
}

impl Spell {
    fn of_attempt(job: &Job, attempt: &Attempt, ended_at: Timestamp, cpu_time: Duration, payer: &Payer) -> Self {
        let held = ended_at.since(attempt.started_at).as_secs_f64() * f64::from(job.nodes.max(1));
        let cpus = held * job.resources.cpus.as_f64();
        let gpus = held * job.resources.wanted_gpus().map(GpuRequest::count).unwrap_or_default().as_f64();
        let excess = (cpu_time.as_secs_f64() - cpus).max(0.0);
        let (cpu_seconds, gpu_seconds) = if payer.is_tenant { (excess, 0.0) } else { (cpus + excess, gpus) };
        Self { started_at: attempt.started_at, ended_at, jobs: 0, cpu_seconds, gpu_seconds }
    }

    fn of_one_job(at: Timestamp) -> Self {
        Self { started_at: at, ended_at: at, jobs: 1, ..Self::default() }
    }

    /// Whether [`Self::ended_since`] can find anything.
    pub fn has_any_ended(job: &Job) -> bool {
        job.started_at.is_some() && (job.state.is_final() || ended_attempts(job).next().is_some())
    }

    /// What has ended in `job` and had not in `earlier`, an older record of it.
    pub fn ended_since(job: &Job, earlier: &Job, payer: &Payer) -> Vec<Self> {
        if !Self::has_any_ended(job) {
            return Vec::new();
        }
        let new = Vec::from_iter(ended_attempts(job).skip(ended_attempts(earlier).count()));
        // A record has only the sum of its attempts' CPU time, so each gets a part by how long it took.
        let length = |&(attempt, end): &(&Attempt, Timestamp)| end.since(attempt.started_at).as_secs_f64();
        let all = new.iter().map(length).sum::<f64>().max(f64::MIN_POSITIVE);
        let cpu_time = job.usage.cpu_time.saturating_sub(earlier.usage.cpu_time);
        let spell = |one: &(&Attempt, Timestamp)| {
            Self::of_attempt(job, one.0, one.1, cpu_time.mul_f64(length(one) / all), payer)
        };
        let has_just_ended = job.member.is_none() && job.state.is_final() && !earlier.state.is_final();
        new.iter().map(spell).chain(job.ended_at.filter(|_| has_just_ended).map(Self::of_one_job)).collect()
    }

    /// The rest: what has begun and not ended. `cpu_time` is the present attempt's.
    pub fn ongoing(job: &Job, cpu_time: Duration, payer: &Payer, now: Timestamp) -> Vec<Self> {
        if job.started_at.is_none() || job.state.is_final() {
            return Vec::new();
        }
        let current = job.attempts.last().filter(|last| last.state != JobState::Pending && last.ended_at.is_none());
        let attempt = current.map(|attempt| Self::of_attempt(job, attempt, now, cpu_time, payer));
        attempt.into_iter().chain(job.member.is_none().then(|| Self::of_one_job(now))).collect()
    }
}

fn ended_attempts(job: &Job) -> impl Iterator<Item = (&Attempt, Timestamp)> {
    job.attempts.iter().filter_map(|attempt| Some((attempt, attempt.ended_at?)))
}

/// A report that is being added up, by user and name.
#[derive(Debug)]
pub struct UsageTotals {
    since: Timestamp,
    totals: BTreeMap<(Option<String>, Option<String>), UsageTotal>,
}

impl UsageTotals {
    pub fn since(since: Timestamp) -> Self {
        Self { since, totals: BTreeMap::new() }
    }

    /// Adds the part of the spell that the report covers.
    pub fn add(&mut self, user: Option<String>, name: Option<String>, spell: &Spell) {
        if spell.ended_at < self.since {
            return;
        }
        let part = match spell.started_at < self.since {
            true => spell.ended_at.since(self.since).div_duration_f64(spell.ended_at.since(spell.started_at)),
            false => 1.0,
        };
        let time = |seconds: f64| Duration::try_from_secs_f64(seconds * part).unwrap_or_default();
        let total = self.totals.entry((user, name)).or_default();
        total.jobs += spell.jobs;
        total.cpu_time = total.cpu_time.saturating_add(time(spell.cpu_seconds));
        total.gpu_time = total.gpu_time.saturating_add(time(spell.gpu_seconds));
    }

    pub fn into_list(self) -> Vec<UsageTotal> {
        self.totals.into_iter().map(|((user, name), total)| UsageTotal { user, name, ..total }).collect()
    }
}

/// The bytes that jobs' files take.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DiskUse {
    /// Of logs. `None` while they are first being counted.
    pub logs: Option<u64>,
    /// Of snapshots, with the outputs in them. A shared agent's are in its users' homes, and are not counted.
    pub snapshots: Option<u64>,
}
