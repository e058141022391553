//! The order in which waiting jobs start: their users' standing, then priority, then age, with backfill and bounded passing.
//!
//! A user's jobs of the same shape stand in one line, and only the fronts of a bounded number of lines are
//! looked at. So a decision costs the same with ten jobs waiting as with a million.
//!
//! A job that does not fit is *protected*. A later job may start if each protected one would still
//! fit beside it once the older jobs end, or if it ends before they do. A few of the same user and priority
//! may start even otherwise, so that a large job does not idle the machine the moment it arrives.

mod lines;

use std::cell::{LazyCell, OnceCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use self::lines::Lines;
use super::ids::JobId;
use super::ledger::{Grant, Ledger};
use super::resources::{Gpu, Resources};
use super::shares::{Capped, Shares, Standing};
use super::time::Timestamp;
use super::user::Owner;

/// How many jobs may take what a protected job is waiting for.
pub const PASSES: u32 = 8;
/// A decision looks at this many of the first lines, and as many of the smallest. Users divide them.
const LINES_CONSIDERED: usize = 128;
const FEWEST_LINES_OF_A_USER: usize = 2;

/// A place among one user's jobs: smaller starts sooner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Reverse<i32>,
    pub job: JobId,
    owner: Owner,
    /// It is a pipeline with auxiliary tasks, and has yet to begin.
    pub needs_turn: bool,
}

impl QueuePosition {
    const FIRST: Self = Self { priority: Reverse(i32::MAX), job: JobId(0), owner: None, needs_turn: false };

    /// Without an owner, it is ahead of all that have one, and no cap applies.
    pub fn new(priority: i32, job: JobId, owner: Owner, needs_turn: bool) -> Self {
        Self { priority: Reverse(priority), job, owner, needs_turn }
    }
}

/// A place among all jobs, for one decision.
type Place = (Standing, QueuePosition);

/// What a job asks for, and for how long at most.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub wants: Resources,
    pub longest: Option<Duration>,
    /// Such jobs have lines of their own, so that all those whose turn is later are passed as one.
    pub needs_turn: bool,
}

/// Thousandths of GPUs, thousandths of CPUs, and memory.
type Size = (u64, u64, u64);

impl Shape {
    fn size(&self) -> Size {
        let gpus = self.wants.wanted_gpus().map_or(0, |request| request.count().millis());
        (gpus, self.wants.cpus.millis(), self.wants.memory)
    }
}

/// A running attempt.
pub struct Holder<'a> {
    pub grant: &'a Grant,
    /// `None` if no job may count on its end.
    pub position: Option<QueuePosition>,
    /// Until its time limit.
    pub time_left: Option<Duration>,
}

/// The same, for one decision.
struct Placed<'a> {
    grant: &'a Grant,
    place: Option<Place>,
    time_left: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct Queue {
    is_preemptible: bool,
    by_owner: BTreeMap<Owner, Lines>,
    /// What the endless jobs held at the last decision.
    endless: Ledger,
    passed: HashMap<JobId, u32>,
    protected: Option<JobId>,
    first: Option<JobId>,
}

impl Queue {
    pub fn of_preemptible_jobs() -> Self {
        Self { is_preemptible: true, ..Self::default() }
    }

    pub fn insert(&mut self, position: QueuePosition, shape: &Shape) {
        self.by_owner.entry(position.owner).or_default().change(shape, &self.endless, |line| line.insert(position));
    }

    pub fn remove(&mut self, position: QueuePosition, shape: &Shape) {
        self.passed.remove(&position.job);
        let lines = self.by_owner.entry(position.owner).or_default();
        lines.change(shape, &self.endless, |line| line.remove(&position));
        if lines.is_empty() {
            self.by_owner.remove(&position.owner);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_owner.is_empty()
    }

    pub fn wants_gpus(&self) -> bool {
        self.by_owner.values().flat_map(Lines::shapes).any(|shape| shape.wants.wanted_gpus().is_some())
    }

    /// What some of each user's lines want, if no cap holds them back. Those that endless jobs keep out are among them.
    pub fn wanted<'a>(&'a self, shares: &'a Shares) -> impl Iterator<Item = (Owner, &'a Resources)> {
        self.by_owner.iter().flat_map(move |(&owner, lines)| {
            let holding = shares.holding(owner);
            let may_start = move |wants: &&Resources| {
                holding.is_none_or(|has| shares.caps.against_starting(&has, wants, self.is_preemptible).is_none())
            };
            lines
                .shapes()
                .take(LINES_CONSIDERED)
                .map(|shape| &shape.wants)
                .filter(may_start)
                .map(move |wants| (owner, wants))
        })
    }

    /// The job that room was being kept for, as of the last decision.
    pub fn protected(&self) -> Option<JobId> {
        self.protected
    }

    /// The first job that did not fit, as of the last decision.
    pub fn first(&self) -> Option<JobId> {
        self.first
    }

    /// Picks the next job to start. `endless` is the part of `ledger` that will not be given back.
    /// No job that needs a turn starts if it is behind `next_turn`.
    pub fn decide<'a>(
        &mut self,
        ledger: &Ledger,
        endless: &Ledger,
        (shares, now): (&Shares, Timestamp),
        next_turn: Option<QueuePosition>,
        holders: impl FnOnce() -> Vec<Holder<'a>>,
    ) -> Option<(JobId, Grant)> {
        if *endless != self.endless {
            self.endless = endless.clone();
            for lines in self.by_owner.values_mut() {
                lines.reconsider(endless);
            }
        }
        let is_preemptible = self.is_preemptible;
        let standing = |owner| shares.standing(owner, is_preemptible, now);
        let holders = LazyCell::new(|| {
            let placed = |Holder { grant, position, time_left }| Placed {
                grant,
                place: position.map(|position: QueuePosition| (standing(position.owner), position)),
                time_left,
            };
            holders().into_iter().map(placed).collect::<Vec<_>>()
        });
        let mut users: Vec<_> = self.by_owner.iter().map(|(&owner, lines)| (standing(owner), owner, lines)).collect();
        users.sort_unstable_by_key(|(standing, ..)| *standing);
        let each = (LINES_CONSIDERED / users.len().max(1)).max(FEWEST_LINES_OF_A_USER);
        let candidates = users.into_iter().flat_map(|(standing, owner, lines)| {
            let may_begin = move |(position, _): &(QueuePosition, &Shape)| {
                !position.needs_turn || next_turn.is_none_or(|next| *position <= next)
            };
            within_caps(lines.fronts(each).filter(may_begin), shares, owner, is_preemptible)
                .map(move |(position, shape)| ((standing, position), shape))
        });

        let mut protected: Vec<Protected> = Vec::new();
        let mut is_in_the_way = None;
        let mut chosen = None;
        for (place @ (_, position), shape) in candidates {
            let useless_to_all = |gpu: &Gpu| !protected.iter().any(|other| other.could_use(gpu));
            let Some(grant) = ledger.offer(&shape.wants, |_| true) else {
                protected.push(Protected::new(place, &shape.wants));
                continue;
            };
            let grant = ledger.offer(&shape.wants, useless_to_all).unwrap_or(grant);
            let is_delayed = |other: &&Protected| other.is_delayed_by(&grant, shape.longest, ledger, &holders);
            let delayed: Vec<QueuePosition> = protected.iter().filter(is_delayed).map(|other| other.place.1).collect();
            let may_not_pass = |other: &&QueuePosition| {
                (other.owner, other.priority) != (position.owner, position.priority)
                    || self.passed.get(&other.job).is_some_and(|&times| times >= PASSES)
            };
            if let Some(other) = delayed.iter().find(may_not_pass) {
                is_in_the_way.get_or_insert(other.job);
                let later = held_by(holders.iter().filter(|holder| holder.place > Some(place)));
                if protected.iter().all(|other| other.fits_beside(&grant, later, ledger, &holders)) {
                    // Only later jobs keep it from starting, so no more of them may.
                    protected.push(Protected { spare: (0, 0).into(), ..Protected::new(place, &shape.wants) });
                }
                continue;
            }
            for other in delayed {
                *self.passed.entry(other.job).or_default() += 1;
            }
            chosen = Some((position.job, grant));
            break;
        }
        self.first = protected.first().map(|first| first.place.1.job);
        self.protected = is_in_the_way.filter(|_| chosen.is_none()).or(self.first);
        chosen
    }
}

/// Those of one user's lines that no cap holds back.
fn within_caps<'a>(
    fronts: impl Iterator<Item = (QueuePosition, &'a Shape)>,
    shares: &Shares,
    owner: Owner,
    is_preemptible: bool,
) -> impl Iterator<Item = (QueuePosition, &'a Shape)> {
    let (caps, holding) = (shares.caps, shares.holding(owner));
    let mut waits_for_gpus = false;
    fronts.filter(move |(_, Shape { wants, .. })| {
        let capped = holding.and_then(|has| caps.against_starting(&has, wants, is_preemptible));
        // Otherwise the user's small jobs could keep a large one from ever fitting under the cap.
        let is_behind = waits_for_gpus && wants.wanted_gpus().is_some();
        waits_for_gpus |=
            matches!((capped, wants.wanted_gpus()), (Some(Capped::Gpus(most)), Some(wanted)) if wanted.count() <= most);
        capped.is_none() && !is_behind
    })
}

/// Their CPUs (in thousandths) and memory.
fn held_by<'a>(holders: impl Iterator<Item = &'a Placed<'a>>) -> (u64, u64) {
    holders.fold((0, 0), |(cpus, memory), held| (cpus + held.grant.cpus.millis(), memory + held.grant.memory))
}

/// A job that cannot start now, with what one decision has worked out about it.
struct Protected<'a> {
    place: Place,
    wants: &'a Resources,
    spare: OnceCell<(u64, u64)>,
    starts_within: OnceCell<Option<Duration>>,
}

impl<'a> Protected<'a> {
    fn new(place: Place, wants: &'a Resources) -> Self {
        Self { place, wants, spare: OnceCell::new(), starts_within: OnceCell::new() }
    }

    fn could_use(&self, gpu: &Gpu) -> bool {
        self.wants.wanted_gpus().is_some_and(|request| request.accepts(gpu))
    }

    fn is_delayed_by(&self, grant: &Grant, longest: Option<Duration>, ledger: &Ledger, holders: &[Placed]) -> bool {
        let ends_in_time = |longest| Some(longest) <= *self.starts_within.get_or_init(|| self.start(ledger, holders));
        !self.fits_beside(grant, (0, 0), ledger, holders) && !longest.is_some_and(ends_in_time)
    }

    /// Whether it could run beside `grant`, with `freed` more CPUs and memory than now.
    fn fits_beside(&self, grant: &Grant, freed: (u64, u64), ledger: &Ledger, holders: &[Placed]) -> bool {
        let &(cpus, memory) = self.spare.get_or_init(|| self.spare(ledger, holders));
        let takes_gpu = ledger.capacity().gpus.iter().any(|gpu| grant.gpus.contains(&gpu.id) && self.could_use(gpu));
        grant.cpus.millis() <= cpus + freed.0 && grant.memory <= memory + freed.1 && !takes_gpu
    }

    /// The CPUs (in thousandths) and memory that are left once it runs.
    fn spare(&self, ledger: &Ledger, holders: &[Placed]) -> (u64, u64) {
        let is_earlier = |holder: &Placed| holder.place.is_some_and(|other| other <= self.place);
        let mut without_later = ledger.clone();
        for holder in holders.iter().filter(|holder| holder.place.is_some() && !is_earlier(holder)) {
            without_later.release(holder.grant);
        }
        // The earlier jobs may run for days, so their end is counted on only if it must wait for that anyway.
        let waits_for_earlier = without_later.offer(self.wants, |_| true).is_none();
        let (cpus, memory) = held_by(holders.iter().filter(|holder| !(waits_for_earlier && is_earlier(holder))));
        let capacity = ledger.capacity();
        let spare_cpus = capacity.cpus.millis().saturating_sub(self.wants.cpus.millis() + cpus);
        (spare_cpus, capacity.memory.saturating_sub(self.wants.memory + memory))
    }

    /// How long until time limits have made room for it, if they alone do.
    fn start(&self, ledger: &Ledger, holders: &[Placed]) -> Option<Duration> {
        let mut ending: Vec<_> = holders.iter().filter_map(|holder| Some((holder.time_left?, holder.grant))).collect();
        ending.sort_by_key(|(time_left, _)| *time_left);
        let mut then = ledger.clone();
        for (time_left, grant) in ending {
            then.release(grant);
            if then.offer(self.wants, |_| true).is_some() {
                return Some(time_left);
            }
        }
        None
    }
}
