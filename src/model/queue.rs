//! The order in which waiting jobs start: priority, then age, with backfill and bounded passing.
//!
//! Jobs of the same shape stand in one line, and only the fronts of a bounded number of lines are
//! looked at. So a decision costs the same with ten jobs waiting as with a million.
//!
//! A job that does not fit is *protected*. A later job may start if each protected one would still
//! fit beside it once the older jobs end, or if it ends before they do. A few of equal priority may
//! start even otherwise, so that a large job does not idle the machine the moment it arrives.

use std::cell::{LazyCell, OnceCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::ids::JobId;
use super::ledger::{Grant, Ledger};
use super::resources::{Gpu, Resources};

/// How many jobs may take what a protected job is waiting for.
pub const PASSES: u32 = 8;
/// A decision looks at this many of the first lines, and as many of the smallest.
const LINES_CONSIDERED: usize = 128;

/// A place in the queue: smaller starts sooner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Reverse<i32>,
    pub job: JobId,
}

impl QueuePosition {
    const FIRST: Self = Self { priority: Reverse(i32::MAX), job: JobId(0) };

    pub fn new(priority: i32, job: JobId) -> Self {
        Self { priority: Reverse(priority), job }
    }
}

/// What a job asks for, and for how long at most.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub wants: Resources,
    pub longest: Option<Duration>,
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

#[derive(Debug, Default)]
pub struct Queue {
    lines: HashMap<Shape, BTreeSet<QueuePosition>>,
    /// Of the lines that fit beside the endless jobs. No room is kept for the others.
    fronts: BTreeMap<QueuePosition, Shape>,
    fronts_by_size: BTreeSet<(Size, QueuePosition)>,
    /// What the endless jobs held at the last decision.
    endless: Ledger,
    passed: HashMap<JobId, u32>,
    protected: Option<JobId>,
}

impl Queue {
    pub fn insert(&mut self, position: QueuePosition, shape: &Shape) {
        self.change_line(shape, |line| line.insert(position));
    }

    pub fn remove(&mut self, position: QueuePosition, shape: &Shape) {
        self.passed.remove(&position.job);
        self.change_line(shape, |line| line.remove(&position));
    }

    fn change_line(&mut self, shape: &Shape, change: impl FnOnce(&mut BTreeSet<QueuePosition>) -> bool) {
        let line = self.lines.entry(shape.clone()).or_default();
        if let Some(&front) = line.first() {
            self.fronts.remove(&front);
            self.fronts_by_size.remove(&(shape.size(), front));
        }
        change(line);
        match line.first() {
            None => _ = self.lines.remove(shape),
            Some(&front) if self.endless.offer(&shape.wants, |_| true).is_some() => {
                self.fronts.insert(front, shape.clone());
                self.fronts_by_size.insert((shape.size(), front));
            }
            Some(_) => {}
        }
    }

    /// The job that room was being kept for, as of the last decision.
    pub fn protected(&self) -> Option<JobId> {
        self.protected
    }

    /// Picks the next job to start. `endless` is the part of `ledger` that will not be given back.
    pub fn decide<'a>(
        &mut self,
        ledger: &Ledger,
        endless: &Ledger,
        holders: impl FnOnce() -> Vec<Holder<'a>>,
    ) -> Option<(JobId, Grant)> {
        if *endless != self.endless {
            self.endless = endless.clone();
            for shape in Vec::from_iter(self.lines.keys().cloned()) {
                self.change_line(&shape, |_| false);
            }
        }
        let holders = LazyCell::new(holders);
        let mut protected: Vec<Protected> = Vec::new();
        let mut is_in_the_way = None;
        let first_lines = self.fronts.iter().take(LINES_CONSIDERED);
        let small_lines = std::iter::once_with(|| smallest_of_the_rest(&self.fronts, &self.fronts_by_size)).flatten();
        for (&position, shape) in first_lines.chain(small_lines) {
            let useless_to_all = |gpu: &Gpu| !protected.iter().any(|other| other.could_use(gpu));
            let Some(grant) = ledger.offer(&shape.wants, |_| true) else {
                protected.push(Protected::new(position, &shape.wants));
                continue;
            };
            let grant = ledger.offer(&shape.wants, useless_to_all).unwrap_or(grant);
            let is_delayed = |other: &&Protected| other.is_delayed_by(&grant, shape.longest, ledger, &holders);
            let delayed: Vec<QueuePosition> = protected.iter().filter(is_delayed).map(|other| other.position).collect();
            let may_not_pass = |other: &&QueuePosition| {
                other.priority != position.priority || self.passed.get(&other.job).is_some_and(|&times| times >= PASSES)
            };
            if let Some(other) = delayed.iter().find(may_not_pass) {
                is_in_the_way.get_or_insert(other.job);
                let later = held_by(holders.iter().filter(|holder| holder.position > Some(position)));
                if protected.iter().all(|other| other.fits_beside(&grant, later, ledger, &holders)) {
                    // Only later jobs keep it from starting, so no more of them may.
                    protected.push(Protected { spare: (0, 0).into(), ..Protected::new(position, &shape.wants) });
                }
                continue;
            }
            for other in delayed {
                *self.passed.entry(other.job).or_default() += 1;
            }
            self.protected = protected.first().map(|first| first.position.job);
            return Some((position.job, grant));
        }
        self.protected = is_in_the_way.or(protected.first().map(|first| first.position.job));
        None
    }
}

/// Beyond the first lines: for each number of GPUs and CPUs, the line that wants the least memory. In queue order.
fn smallest_of_the_rest<'a>(
    fronts: &'a BTreeMap<QueuePosition, Shape>,
    by_size: &BTreeSet<(Size, QueuePosition)>,
) -> BTreeMap<&'a QueuePosition, &'a Shape> {
    let Some(first_of_the_rest) = fronts.keys().nth(LINES_CONSIDERED) else { return BTreeMap::new() };
    let with_more_cpus = |&&((gpus, cpus, _), _): &&(Size, QueuePosition)| {
        by_size.range(((gpus, cpus + 1, 0), QueuePosition::FIRST)..).next()
    };
    let smallest = std::iter::successors(by_size.first(), with_more_cpus).take(LINES_CONSIDERED);
    let later = smallest.filter(|(_, position)| position >= first_of_the_rest);
    later.filter_map(|(_, position)| fronts.get_key_value(position)).collect()
}

/// Their CPUs (in thousandths) and memory.
fn held_by<'a>(holders: impl Iterator<Item = &'a Holder<'a>>) -> (u64, u64) {
    holders.fold((0, 0), |(cpus, memory), held| (cpus + held.grant.cpus.millis(), memory + held.grant.memory))
}

/// A job that cannot start now, with what one decision has worked out about it.
struct Protected<'a> {
    position: QueuePosition,
    wants: &'a Resources,
    spare: OnceCell<(u64, u64)>,
    starts_within: OnceCell<Option<Duration>>,
}

impl<'a> Protected<'a> {
    fn new(position: QueuePosition, wants: &'a Resources) -> Self {
        Self { position, wants, spare: OnceCell::new(), starts_within: OnceCell::new() }
    }

    fn could_use(&self, gpu: &Gpu) -> bool {
        self.wants.wanted_gpus().is_some_and(|request| request.accepts(gpu))
    }

    fn is_delayed_by(&self, grant: &Grant, longest: Option<Duration>, ledger: &Ledger, holders: &[Holder]) -> bool {
        let ends_in_time = |longest| Some(longest) <= *self.starts_within.get_or_init(|| self.start(ledger, holders));
        !self.fits_beside(grant, (0, 0), ledger, holders) && !longest.is_some_and(ends_in_time)
    }

    /// Whether it could run beside `grant`, with `freed` more CPUs and memory than now.
    fn fits_beside(&self, grant: &Grant, freed: (u64, u64), ledger: &Ledger, holders: &[Holder]) -> bool {
        let &(cpus, memory) = self.spare.get_or_init(|| self.spare(ledger, holders));
        let takes_gpu = ledger.capacity().gpus.iter().any(|gpu| grant.gpus.contains(&gpu.id) && self.could_use(gpu));
        grant.cpus.millis() <= cpus + freed.0 && grant.memory <= memory + freed.1 && !takes_gpu
    }

    /// The CPUs (in thousandths) and memory that are left once it runs.
    fn spare(&self, ledger: &Ledger, holders: &[Holder]) -> (u64, u64) {
        let is_earlier = |holder: &Holder| holder.position.is_some_and(|other| other <= self.position);
        let mut without_later = ledger.clone();
        for holder in holders.iter().filter(|holder| holder.position.is_some() && !is_earlier(holder)) {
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
    fn start(&self, ledger: &Ledger, holders: &[Holder]) -> Option<Duration> {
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
