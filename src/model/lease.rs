//! Several very short elements of one array, which one commit gives to one worker to run in turn.
//!
//! These cross between versions of the binary, so fields are only ever added.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::ids::TaskId;
use super::task::{End, Outcome, Step, Task, Work};

/// The most tasks in a lease, and so the most that a power cut can mark `lost` on one worker.
pub const MOST_TASKS: usize = 64;
/// How long a lease is meant to take.
const PLANNED: Duration = Duration::from_millis(100);
/// After this its worker starts no more of it, so a task that turns out long holds none back.
pub const LONGEST: Duration = Duration::from_millis(200);
/// A slower task gains too little.
const LONGEST_TASK: Duration = Duration::from_millis(20);
/// So many of an array's elements must have ended before it counts as short.
const EVIDENCE: u8 = 4;
const MOST_BYTES: usize = 1 << 20;

/// How long an array's elements have taken lately.
#[derive(Debug, Clone, Copy, Default)]
pub struct Brevity {
    micros: u32,
    seen: u8,
}

impl Brevity {
    pub fn note(&mut self, took: Duration) {
        // A very long one must not count against the array for hundreds more.
        let took = took.min(PLANNED).as_micros() as u32;
        self.micros = if self.seen == 0 { took } else { (self.micros * 7 + took) / 8 };
        self.seen = self.seen.saturating_add(1);
    }

    /// How many may follow a task on its worker. It is few at first, so that a lease that is often recalled wastes little,
    /// and few near the end, so that all slots finish together.
    pub fn followers(self, waiting: u64, slots: usize) -> usize {
        if self.seen < EVIDENCE || u128::from(self.micros) > LONGEST_TASK.as_micros() {
            return 0;
        }
        let in_time = PLANNED.as_micros() as usize / (self.micros as usize).max(1);
        (in_time.min(MOST_TASKS) - 1).min(self.seen.into()).min(waiting as usize / (2 * slots.max(1)))
    }
}

/// The tasks that follow a worker's first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Followers {
    /// The variables that every step begins with, and that are left out of each.
    shared: Environment,
    tasks: VecDeque<Task>,
}

fn steps(task: &mut Task) -> &mut [Step] {
    if let Work::Programs(programs) = &mut task.work { &mut programs.steps } else { &mut [] }
}

impl Followers {
    /// Takes as many as are worth one message.
    pub fn new(tasks: impl Iterator<Item = Task>) -> Self {
        let (mut followers, mut bytes) = (Self::default(), 0);
        for mut task in tasks {
            let environments = steps(&mut task).iter().map(|step| &step.env);
            let shared = match followers.tasks.is_empty() {
                // The caller's variables come first, and headlet's own, which differ, after them.
                true => environments.map(|env| env.before("PWD")).min_by_key(|env| env.block().len()),
                false => None,
            };
            followers.shared = shared.unwrap_or(followers.shared);
            for step in steps(&mut task) {
                let Some(rest) = step.env.block().strip_prefix(followers.shared.block()) else { return followers };
                bytes += rest.len() + step.argv.iter().map(|word| word.as_bytes().len()).sum::<usize>();
                step.env = Environment::from_block(rest);
            }
            if bytes > MOST_BYTES {
                break;
            }
            followers.tasks.push_back(task);
        }
        followers
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = TaskId> {
        self.tasks.iter().map(|task| task.id)
    }

    /// The next task, unless the way that the last one ended must reach the agent first.
    pub fn next_after(&mut self, last: &Outcome) -> Option<Task> {
        let is_ordinary = !last.has_guests && !matches!(last.end, End::NeverStarted { .. });
        let mut task = self.tasks.pop_front().filter(|_| is_ordinary)?;
        for step in steps(&mut task) {
            step.env = Environment::from_block(&[self.shared.block(), step.env.block()].concat());
        }
        Some(task)
    }
}

/// A worker has gone on to a later task of its lease.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MovedOn {
    pub ended: Vec<(TaskId, Outcome)>,
    pub current: TaskId,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(millis: &[u64]) -> Brevity {
        let mut brevity = Brevity::default();
        for &took in millis {
            brevity.note(Duration::from_millis(took));
        }
        brevity
    }

    #[test]
    fn a_lease_is_sized_by_time_and_by_what_is_left() {
        assert_eq!(after(&[1; 3]).followers(5000, 2), 0);
        assert_eq!(after(&[1; 4]).followers(5000, 2), 4);
        assert_eq!(after(&[1; 99]).followers(5000, 2), MOST_TASKS - 1);
        assert_eq!(after(&[10; 99]).followers(5000, 2), 9);
        assert_eq!(after(&[21; 4]).followers(5000, 2), 0);
        assert_eq!(after(&[1; 99]).followers(20, 2), 5);
        assert_eq!(after(&[1, 1, 1, 1, 60_000, 60_000]).followers(5000, 2), 0);
    }
}
