//! The order in which waiting jobs start: priority, then age, with bounded passing.
//!
//! Jobs that ask for the same resources stand in one line, and only the front of each line is
//! looked at. So a decision costs the same with ten jobs waiting as with a million.
//!
//! The first job that does not fit is *protected*. A later job may start if the protected one
//! would still fit beside it once the older jobs end. A few of equal priority may start even
//! when it would not, so that a large job does not idle the machine the moment it arrives.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::ids::JobId;
use super::ledger::{Grant, Ledger};
use super::resources::{Gpu, Resources};

/// How many jobs may take what the protected job is waiting for.
pub const PASSES: u32 = 8;
/// How many lines one decision looks at.
const LINES_CONSIDERED: usize = 128;

/// A place in the queue: smaller starts sooner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Reverse<i32>,
    pub job: JobId,
}

impl QueuePosition {
    pub fn new(priority: i32, job: JobId) -> Self {
        Self { priority: Reverse(priority), job }
    }
}

#[derive(Debug, Default)]
pub struct Queue {
    lines: HashMap<Resources, BTreeSet<QueuePosition>>,
    fronts: BTreeMap<QueuePosition, Resources>,
    passed: HashMap<JobId, u32>,
    protected: Option<JobId>,
}

impl Queue {
    pub fn insert(&mut self, position: QueuePosition, wanted: &Resources) {
        let line = self.lines.entry(wanted.clone()).or_default();
        let front = line.first().copied();
        line.insert(position);
        if front.is_none_or(|front| position < front) {
            front.and_then(|front| self.fronts.remove(&front));
            self.fronts.insert(position, wanted.clone());
        }
    }

    pub fn remove(&mut self, position: QueuePosition, wanted: &Resources) {
        let Some(line) = self.lines.get_mut(wanted) else { return };
        line.remove(&position);
        self.passed.remove(&position.job);
        let Some(wanted) = self.fronts.remove(&position) else { return };
        match line.first() {
            Some(&next) => drop(self.fronts.insert(next, wanted)),
            None => drop(self.lines.remove(&wanted)),
        }
    }

    /// The job that room was being kept for, as of the last decision.
    pub fn protected(&self) -> Option<JobId> {
        self.protected
    }

    /// Picks the next job to start. `held_after` gives the CPUs (in thousandths) and memory held
    /// by running jobs that come after the one given, or that will not end. `endless` has only the
    /// latter: no room is kept for a job that does not fit beside them.
    pub fn decide(
        &mut self,
        ledger: &Ledger,
        endless: &Ledger,
        held_after: impl Fn(QueuePosition) -> (u64, u64),
    ) -> Option<(JobId, Grant)> {
        let has_hope = |(_, wants): &(&QueuePosition, &Resources)| endless.offer(wants, |_| true).is_some();
        let mut fronts = self.fronts.iter().take(LINES_CONSIDERED).filter(has_hope);
        self.protected = None;
        let (&first, first_wants) = fronts.next()?;
        if let Some(grant) = ledger.offer(first_wants, |_| true) {
            return Some((first.job, grant));
        }
        self.protected = Some(first.job);

        let useless_to_first = |gpu: &Gpu| first_wants.wanted_gpus().is_none_or(|request| !request.accepts(gpu));
        let mut spare = None;
        for (position, wants) in fronts {
            let Some(grant) = ledger.offer(wants, |_| true) else { continue };
            let (spare_cpus, spare_memory) = *spare.get_or_insert_with(|| {
                let capacity = ledger.capacity();
                let (cpus, memory) = held_after(first);
                (
                    capacity.cpus.millis().saturating_sub(first_wants.cpus.millis() + cpus),
                    capacity.memory.saturating_sub(first_wants.memory + memory),
                )
            });
            if wants.cpus.millis() <= spare_cpus
                && wants.memory <= spare_memory
                && let Some(harmless) = ledger.offer(wants, useless_to_first)
            {
                return Some((position.job, harmless));
            }
            let passed = self.passed.entry(first.job).or_default();
            if position.priority == first.priority && *passed < PASSES {
                *passed += 1;
                return Some((position.job, grant));
            }
        }
        None
    }
}
