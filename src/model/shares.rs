//! What each user holds and has used lately, and the most that one may have.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ledger::Grant;
use super::resources::{Capacity, Resources};
use super::text::counted;
use super::time::Timestamp;
use super::units::{Amount, MIB, format_size};
use super::user::{Owner, UserKey};

/// Use counts half as much after this long.
pub const HALF_LIFE: Duration = Duration::from_secs(24 * 3600);
/// Users are compared as they will stand this much later, so that equals take turns within one instant.
const LOOK_AHEAD: Duration = Duration::from_secs(1);
/// The whole machine, as a rate of use.
const WHOLE: u64 = 1_000_000;
/// Jobs that reserve nothing take workers all the same.
const MOST_RUNNING: u64 = 1024;
/// Unfinished jobs are in the agent's memory too.
const MOST_UNFINISHED_BYTES: u64 = 1024 * MIB;
/// So many of a user's logs, written at once, have the full size.
const FULL_LOGS: u64 = 16;

/// The most that each user may have.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Caps {
    pub gpus: Option<Amount>,
    pub jobs: Option<u64>,
    pub timeout: Option<Duration>,
    pub unfinished: Option<u64>,
    /// Bytes of logs and records.
    pub disk: Option<u64>,
}

/// What one user has now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holding {
    /// In thousandths. Preemptible jobs count neither here nor in `jobs`.
    pub gpus: u64,
    pub jobs: u64,
    /// Attempts of every kind.
    pub running: u64,
    pub unfinished: u64,
    pub unfinished_bytes: u64,
    pub disk: u64,
}

/// The cap that keeps a job from starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Capped {
    Gpus(Amount),
    Jobs(u64),
    Running,
    Unfinished(u64),
    UnfinishedBytes,
    Disk(u64),
}

impl Caps {
    pub fn against_starting(&self, has: &Holding, wants: &Resources, is_preemptible: bool) -> Option<Capped> {
        let gpus = wants.wanted_gpus().map(|request| has.gpus + request.count().millis());
        let gpus = self.gpus.filter(|most| gpus > Some(most.millis())).map(Capped::Gpus);
        let jobs = self.jobs.filter(|&most| has.jobs >= most).map(Capped::Jobs);
        self.against_any_start(has).or(jobs.or(gpus).filter(|_| !is_preemptible))
    }

    /// These protect the agent itself, so they hold for every kind of job.
    pub fn against_any_start(&self, has: &Holding) -> Option<Capped> {
        self.against_storing(has).or((has.running >= MOST_RUNNING).then_some(Capped::Running))
    }

    pub fn against_submitting(&self, has: &Holding) -> Option<Capped> {
        let count = self.unfinished.filter(|&most| has.unfinished >= most).map(Capped::Unfinished);
        let size = (has.unfinished_bytes >= MOST_UNFINISHED_BYTES).then_some(Capped::UnfinishedBytes);
        self.against_storing(has).or(count).or(size)
    }

    fn against_storing(&self, has: &Holding) -> Option<Capped> {
        self.disk.filter(|&most| has.disk >= most).map(Capped::Disk)
    }

    /// The limit for the log of an attempt that has just started. It falls with the square of the number that run,
    /// so that however many there are, their logs add up to less than twice the cap, beside the least size of each.
    pub fn log_limit(&self, has: &Holding) -> Option<u64> {
        let running = has.running.max(FULL_LOGS);
        self.disk.map(|most| (most / running * FULL_LOGS / running).max(MIB / 16))
    }
}

impl Capped {
    /// What to add to it, for a job that could or could not be made preemptible.
    pub fn way_around(self, could_give_way: bool) -> &'static str {
        if could_give_way && matches!(self, Self::Gpus(_) | Self::Jobs(_)) {
            "; --preemptible goes beyond it"
        } else {
            ""
        }
    }
}

impl fmt::Display for Capped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Gpus(most) => {
                write!(f, "the cap is {} for each user", counted(most, "GPU"))
            }
            Self::Jobs(most) => {
                write!(f, "the cap is {} for each user", counted(most, "running job"))
            }
            Self::Running => write!(f, "the cap is {MOST_RUNNING} running jobs of any kind for each user"),
            Self::Unfinished(most) => write!(
                f,
                "the cap is {} for each user; wait for some, or use an array",
                counted(most, "unfinished job")
            ),
            Self::UnfinishedBytes => write!(
                f,
                "the cap is {} of unfinished jobs' descriptions for each user; wait for some",
                format_size(MOST_UNFINISHED_BYTES)
            ),
            Self::Disk(most) => write!(
                f,
                "the cap is {} of logs and records for each user; `headlet prune` frees those of jobs that have ended as a whole, and an admin can raise user_disk",
                format_size(most)
            ),
        }
    }
}

/// Millionths of the machine times seconds, with older use counting less.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RecentUse {
    amount: f64,
    at: Timestamp,
}

impl RecentUse {
    /// As it stands after this much has been held until then.
    fn until(self, then: Timestamp, rate: u64) -> Self {
        let lifetime = HALF_LIFE.as_secs_f64() / std::f64::consts::LN_2;
        let faded = -libm::expm1(-then.since(self.at).as_secs_f64() / lifetime);
        Self { amount: self.amount + (rate as f64 * lifetime - self.amount) * faded, at: then }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Share {
    holding: Holding,
    recent: RecentUse,
    /// How much of the machine its jobs hold, and how much more its preemptible ones do.
    rate: u64,
    preemptible_rate: u64,
}

/// What an attempt counts as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counted {
    AsJob,
    AsPreemptible,
    /// Its host is the job that counts.
    AsTenant,
}

/// A user's place among the others: smaller goes first.
pub type Standing = Option<(u64, UserKey)>;

/// What an agent starts from.
#[derive(Debug, Default)]
pub struct PastUse {
    pub recent: BTreeMap<UserKey, RecentUse>,
    /// Of finished jobs.
    pub disk: BTreeMap<UserKey, u64>,
}

#[derive(Debug, Default)]
pub struct Shares {
    pub caps: Caps,
    by_user: BTreeMap<UserKey, Share>,
}

impl Shares {
    pub fn new(caps: Caps, past: PastUse) -> Self {
        let mut by_user: BTreeMap<UserKey, Share> = BTreeMap::new();
        for (user, recent) in past.recent {
            by_user.entry(user).or_default().recent = recent;
        }
        for (user, disk) in past.disk {
            by_user.entry(user).or_default().holding.disk = disk;
        }
        Self { caps, by_user }
    }

    /// `None` for a job that has no owner, and so no cap.
    pub fn holding(&self, owner: Owner) -> Option<Holding> {
        owner.map(|user| self.by_user.get(&user).map(|share| share.holding).unwrap_or_default())
    }

    pub fn holdings(&self) -> BTreeMap<UserKey, Holding> {
        self.by_user
            .iter()
            .filter(|(_, share)| share.holding.unfinished > 0)
            .map(|(&user, share)| (user, share.holding))
            .collect()
    }

    pub fn change(&mut self, owner: Owner, change: impl FnOnce(&mut Holding)) {
        if let Some(user) = owner {
            change(&mut self.by_user.entry(user).or_default().holding);
        }
    }

    /// `since` is earlier than now for an attempt that was adopted.
    pub fn hold(&mut self, owner: Owner, grant: &Grant, counted: Counted, capacity: &Capacity, since: Timestamp) {
        self.adjust(owner, grant, counted, capacity, since, u64::saturating_add);
    }

    pub fn release(&mut self, owner: Owner, grant: &Grant, counted: Counted, capacity: &Capacity, now: Timestamp) {
        self.adjust(owner, grant, counted, capacity, now, u64::saturating_sub);
    }

    fn adjust(
        &mut self,
        owner: Owner,
        grant: &Grant,
        counted: Counted,
        capacity: &Capacity,
        at: Timestamp,
        apply: fn(u64, u64) -> u64,
    ) {
        let Some(user) = owner else { return };
        let share = self.by_user.entry(user).or_default();
        share.recent = share.recent.until(at.max(share.recent.at), share.rate);
        share.holding.running = apply(share.holding.running, 1);
        let rate = part_of_machine(grant, capacity);
        if counted == Counted::AsPreemptible {
            share.preemptible_rate = apply(share.preemptible_rate, rate);
            return;
        }
        share.rate = apply(share.rate, rate);
        share.holding.gpus = apply(share.holding.gpus, grant.gpu_millis());
        share.holding.jobs = apply(share.holding.jobs, (counted == Counted::AsJob).into());
    }

    /// Adds what an attempt `used` beyond what is `reserved` for it, in the `span` before `at`. Says whether it had.
    pub fn charge_excess(
        &mut self,
        user: UserKey,
        used: &Grant,
        reserved: &Grant,
        capacity: &Capacity,
        (at, span): (Timestamp, Duration),
    ) -> bool {
        let excess = part_of_machine(used, capacity).saturating_sub(part_of_machine(reserved, capacity));
        let share = self.by_user.entry(user).or_default();
        share.recent = share.recent.until(at.max(share.recent.at), share.rate);
        share.recent.amount += excess as f64 * span.as_secs_f64();
        excess > 0
    }

    /// Preemptible jobs take only what nobody wanted, so they add nothing to a user's use. Among them, whoever
    /// holds the least that way goes first.
    pub fn standing(&self, owner: Owner, is_preemptible: bool, now: Timestamp) -> Standing {
        let user = owner?;
        let share = self.by_user.get(&user).copied().unwrap_or_default();
        let used = share.recent.until(now.plus(LOOK_AHEAD), share.rate).amount as u64;
        Some((if is_preemptible { share.preemptible_rate } else { used }, user))
    }

    pub fn recent_use(&self, now: Timestamp) -> BTreeMap<UserKey, RecentUse> {
        let all = self.by_user.iter().map(|(&user, share)| (user, share.recent.until(now, share.rate)));
        all.filter(|(_, recent)| recent.amount >= 1.0).collect()
    }
}

/// By the resource of which it takes the most.
fn part_of_machine(grant: &Grant, capacity: &Capacity) -> u64 {
    let parts = [
        (grant.cpus.millis(), capacity.cpus.millis()),
        (grant.memory, capacity.memory),
        (grant.gpu_millis(), capacity.gpus.len() as u64 * 1000),
    ];
    let part = |(held, all): (u64, u64)| (u128::from(held) * u128::from(WHOLE)).checked_div(all.into());
    parts.into_iter().filter_map(part).max().map_or(0, |part| part.min(WHOLE.into()) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::units::GIB;

    #[test]
    fn use_fades_by_half_and_does_not_depend_on_how_often_it_is_settled() {
        let at = |hours: u64| Timestamp::default().plus(Duration::from_secs(hours * 3600));
        let once = RecentUse::default().until(at(2), WHOLE);
        let twice = RecentUse::default().until(at(1), WHOLE).until(at(2), WHOLE);
        assert!((once.amount / twice.amount - 1.0).abs() < 1e-9);
        assert!((once.until(at(26), 0).amount / once.amount - 0.5).abs() < 1e-9);
    }

    #[test]
    fn the_logs_of_all_that_run_stay_within_twice_the_cap() {
        let caps = Caps { disk: Some(50 * GIB), ..Caps::default() };
        let limit = |running| caps.log_limit(&Holding { running, ..Holding::default() }).unwrap();
        assert_eq!(limit(1), 50 * GIB / FULL_LOGS);
        assert!((1..=MOST_RUNNING).map(limit).sum::<u64>() < 100 * GIB);
    }
}
