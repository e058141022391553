//! How many workers the pool may have, and which one a task gets.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::named_enum;
use super::units::{Amount, GIB, MIB};

named_enum! {
    /// Each lane has workers of its own, so quick work never waits behind slow work.
    Lane, "a lane" {
        /// For work that takes seconds or more.
        Long = "long",
        /// For work that someone is waiting on.
        Short = "short",
    }
}

named_enum! {
    /// How the pool is sized.
    #[derive(Default)]
    Profile, "a pool profile" {
        /// Few warm workers, bursting up to 1,024 in each lane.
        #[default]
        Local = "local",
        /// As many warm workers as the machine bears, and no bursting.
        Deploy = "deploy",
    }
}

/// How long a worker beyond the warm ones waits for another job, when jobs come in a stream.
pub const SPARE_WORKER_LINGER: Duration = Duration::from_millis(500);

/// The limits of one lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneSize {
    /// Workers that are started when first needed, and kept warm.
    pub guaranteed: usize,
    /// Further workers, which exit after one task.
    pub burst: usize,
    /// Tasks that may wait for a worker.
    pub queue: usize,
}

/// The limits of the whole pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolSize {
    pub long: LaneSize,
    pub short: LaneSize,
    /// Workers kept warm for jobs. The scheduler alone limits how many jobs run.
    pub warm_for_jobs: usize,
}

impl PoolSize {
    pub fn for_machine(profile: Profile, cpus: Amount, free_memory: u64) -> Self {
        // What a handler is assumed to need; an idle worker needs far less.
        const LONG_TASK_MEMORY: u64 = 400 * MIB;
        const SHORT_TASK_MEMORY: u64 = 300 * MIB;
        let cpus = cpus.millis().div_ceil(1000).max(1) as usize;
        let long = (2 * cpus).min((free_memory / 10 * 6 / LONG_TASK_MEMORY) as usize).max(1);
        let short = (4 * cpus).min((free_memory / 10 * 4 / SHORT_TASK_MEMORY) as usize).max(2);
        let short_of_memory = free_memory < 2 * GIB;
        let lane = |workers: usize, local_most: usize| {
            let (guaranteed, burst) = match (profile, short_of_memory) {
                (Profile::Local, false) => (workers.min(local_most), 1024),
                (Profile::Local, true) => (0, 1024),
                (Profile::Deploy, false) => (workers, 0),
                (Profile::Deploy, true) => (0, workers),
            };
            LaneSize { guaranteed, burst, queue: 1024 }
        };
        Self { long: lane(long, 4), short: lane(short, 8), warm_for_jobs: if short_of_memory { 0 } else { 2 } }
    }
}

/// How one lane is being used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneUse {
    /// Guaranteed workers that are warm and free.
    pub idle: usize,
    /// Guaranteed workers that have a task.
    pub busy: usize,
    /// Burst workers.
    pub bursting: usize,
    /// Tasks that wait for a worker.
    pub waiting: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkerChoice {
    Idle,
    NewGuaranteed,
    NewBurst,
    Wait,
}

impl LaneUse {
    pub(crate) fn place(&self, size: &LaneSize) -> WorkerChoice {
        if self.idle > 0 {
            WorkerChoice::Idle
        } else if self.busy < size.guaranteed {
            WorkerChoice::NewGuaranteed
        } else if self.bursting < size.burst {
            WorkerChoice::NewBurst
        } else {
            WorkerChoice::Wait
        }
    }
}

impl LaneSize {
    /// How many unfinished tasks the lane takes before it is full.
    pub(crate) fn room(&self) -> usize {
        self.guaranteed.saturating_add(self.burst).saturating_add(self.queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_follow_the_machine() {
        let local = PoolSize::for_machine(Profile::Local, 64.into(), 256 * GIB);
        assert_eq!((local.long.guaranteed, local.long.burst), (4, 1024));
        let deploy = PoolSize::for_machine(Profile::Deploy, 64.into(), 256 * GIB);
        assert_eq!((deploy.long.guaranteed, deploy.long.burst), (128, 0));
        assert_eq!(PoolSize::for_machine(Profile::Deploy, 64.into(), 4 * GIB).long.guaranteed, 6);
    }

    #[test]
    fn with_little_memory_nothing_stays_warm_but_work_still_runs() {
        for &profile in Profile::ALL {
            let size = PoolSize::for_machine(profile, 8.into(), GIB);
            assert_eq!((size.long.guaranteed, size.short.guaranteed, size.warm_for_jobs), (0, 0, 0));
            assert_eq!(LaneUse::default().place(&size.long), WorkerChoice::NewBurst);
        }
    }

    #[test]
    fn a_task_takes_a_warm_worker_then_a_burst_one_then_waits() {
        let size = LaneSize { guaranteed: 2, burst: 1, queue: 1 };
        let place = |idle, busy, bursting| LaneUse { idle, busy, bursting, waiting: 0 }.place(&size);
        assert_eq!(
            [place(1, 1, 0), place(0, 1, 0), place(0, 2, 0), place(0, 2, 1)],
            [WorkerChoice::Idle, WorkerChoice::NewGuaranteed, WorkerChoice::NewBurst, WorkerChoice::Wait]
        );
    }
}
