//! A forced cancel: sharing out the few seconds within which the task must be over, whatever hangs.

use std::time::{Duration, Instant};

/// The promise is 15 s, and the rest is for KILL and the agent.
const BUDGET: Duration = Duration::from_secs(12);
/// What is kept for each step that is still to come, and what one has in all that was running already.
pub const SHARE: Duration = Duration::from_secs(3);
/// For a step whose time the kernel has used up.
const LEAST: Duration = Duration::from_secs(2);
/// For the KILL of a step that has used up the budget.
const TIME_TO_DIE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
pub struct Forced {
    pub at: Instant,
}

impl Forced {
    /// For a step that starts now, with that many after it.
    pub fn time_for_step(self, later_steps: usize, now: Instant) -> Duration {
        BUDGET.saturating_sub(now - self.at).saturating_sub(SHARE * later_steps as u32).max(LEAST)
    }

    /// Whether the agent must hear now of what outlives KILL. It would soon take the worker for stuck, kill it, and run
    /// the clean-ups again.
    pub fn is_overdue(self) -> bool {
        self.at.elapsed() > BUDGET + TIME_TO_DIE
    }

    /// For the last of the task's `--output`, once its steps are over.
    pub fn end_of_copy(self, steps_ended: Instant) -> Instant {
        (self.at + SHARE).max(steps_ended + LEAST / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_that_all_hang_keep_within_the_budget_and_a_quick_one_leaves_its_time_to_the_next() {
        let forced = Forced { at: Instant::now() };
        for steps in 1..=5 {
            let mut now = forced.at + LEAST;
            for later in (0..steps).rev() {
                now += forced.time_for_step(later, now);
            }
            assert!(now <= forced.at + BUDGET + LEAST / 2, "{steps} steps");
        }
        assert_eq!(forced.time_for_step(1, forced.at), BUDGET - SHARE);
        assert_eq!(forced.time_for_step(0, forced.at + 10 * BUDGET), LEAST);
    }
}
