//! What must happen for the keepers' jobs to match the rows of `jobs.db`.

use super::job::{SkyJob, Status, Times};

/// How the job that keeps a row stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    Absent,
    Held,
    /// Released, but not started: the queue is paused, or it is about to be.
    Waiting,
    Running,
    Cancelling,
    Cancelled,
    /// It ended in another way, or the admin policy refused it.
    Gone,
}

/// Who would hand a job its GPUs. headlet and Ray know nothing of each other's, so they take turns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuUse {
    None,
    Native,
    Ray,
}

/// A row that is unfinished, or whose keeper is.
#[derive(Debug)]
pub struct Case {
    pub job: SkyJob,
    pub keeper: Keeper,
    pub driver_lives: bool,
    pub gpus: GpuUse,
}

/// What a job that is still pending must wait for.
pub struct Turn {
    /// Jobs start in order, each once the one before it has its resources.
    head: Option<i64>,
    native_has_gpus: bool,
    ray_has_gpus: bool,
}

impl Turn {
    pub fn of(cases: &[Case]) -> Self {
        let is_under_way = |case: &&Case| {
            matches!(case.keeper, Keeper::Waiting | Keeper::Running | Keeper::Cancelling)
                || matches!(case.job.status, Status::SettingUp | Status::Running)
        };
        let has_gpus = |side| cases.iter().filter(is_under_way).any(|case| case.gpus == side);
        Self {
            head: cases.iter().find(|case| case.job.status == Status::Pending).map(|case| case.job.id),
            native_has_gpus: has_gpus(GpuUse::Native),
            ray_has_gpus: has_gpus(GpuUse::Ray),
        }
    }

    /// Why the job's keeper may not start yet.
    pub fn hold(&self, job: &SkyJob, gpus: GpuUse) -> Option<&'static str> {
        match gpus {
            _ if job.status != Status::Pending => None,
            _ if job.awaits_launch() && self.head != Some(job.id) => {
                Some("waiting for an earlier SkyPilot job to get its resources")
            }
            GpuUse::Native if self.ray_has_gpus => Some("waiting for the jobs on Ray to give up their GPUs"),
            GpuUse::Ray if self.native_has_gpus => Some("waiting for the native jobs to give up their GPUs"),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Submit,
    Release,
    CancelKeeper,
    /// No keeper is there to pass a cancel on.
    EndDriver,
    MarkCancelled,
    /// Fails the row if it is still abandoned under its lock.
    Sweep,
    /// Fails the row if it still awaits a launch that will never come.
    GiveUp,
}

/// `cases` are in order of id. Only a `thorough` look gives up on clients that have not queued.
pub fn decide(cases: &[Case], times: Times, thorough: bool) -> Vec<(i64, Action)> {
    let turn = Turn::of(cases);
    let action = |Case { job, keeper, driver_lives, gpus }: &Case| {
        let is_launched = job.pid > 0;
        let cancelled = job.status == Status::Cancelled;
        Some(match keeper {
            Keeper::Held | Keeper::Waiting if job.status.is_final() && !is_launched => Action::CancelKeeper,
            Keeper::Running if cancelled => Action::CancelKeeper,
            Keeper::Absent | Keeper::Waiting | Keeper::Gone if cancelled && *driver_lives => Action::EndDriver,
            Keeper::Held if job.status.is_final() => Action::Release,
            _ if job.status.is_final() || (job.status == Status::Init && !thorough) => return None,
            Keeper::Cancelling | Keeper::Cancelled => Action::MarkCancelled,
            _ if job.is_abandoned(*driver_lives, times) => Action::Sweep,
            Keeper::Absent if job.status != Status::Init => Action::Submit,
            Keeper::Held if turn.hold(job, *gpus).is_none() => Action::Release,
            Keeper::Gone if job.awaits_launch() => Action::GiveUp,
            _ => return None,
        })
    };
    cases.iter().filter_map(|case| Some((case.job.id, action(case)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::super::job::PARKED;
    use super::super::job::tests::{TIMES, job};
    use super::*;

    fn actions(cases: Vec<(SkyJob, Keeper, bool)>) -> Vec<(i64, Action)> {
        let cases =
            cases.into_iter().map(|(job, keeper, driver_lives)| Case { job, keeper, driver_lives, gpus: GpuUse::None });
        decide(&cases.collect::<Vec<_>>(), TIMES, false)
    }

    fn parked(id: i64) -> SkyJob {
        job(id, Status::Pending, 0, Some(PARKED))
    }

    #[test]
    fn one_driver_at_a_time_is_pending() {
        assert_eq!(actions(vec![(parked(1), Keeper::Absent, false)]), [(1, Action::Submit)]);
        assert_eq!(
            actions(vec![(parked(1), Keeper::Held, false), (parked(2), Keeper::Held, false)]),
            [(1, Action::Release)]
        );
        let behind = |status| {
            actions(vec![(job(1, status, 7, Some(1991)), Keeper::Running, true), (parked(2), Keeper::Held, false)])
        };
        assert_eq!(behind(Status::Pending), []);
        assert_eq!(behind(Status::Running), [(2, Action::Release)]);
    }

    #[test]
    fn headlet_and_ray_take_turns_at_the_gpus() {
        let starts = |first: (Status, Keeper, GpuUse), second| {
            let first = Case { job: job(1, first.0, 7, None), keeper: first.1, driver_lives: true, gpus: first.2 };
            let second = Case { job: parked(2), keeper: Keeper::Held, driver_lives: false, gpus: second };
            decide(&[first, second], TIMES, false).contains(&(2, Action::Release))
        };
        for (one, other) in [(GpuUse::Native, GpuUse::Ray), (GpuUse::Ray, GpuUse::Native)] {
            assert!(!starts((Status::Running, Keeper::Running, one), other));
            assert!(!starts((Status::Running, Keeper::Gone, one), other));
            // Its processes outlast its row.
            assert!(!starts((Status::Cancelled, Keeper::Cancelling, one), other));
            assert!(starts((Status::Cancelled, Keeper::Cancelled, one), other));
            assert!(starts((Status::Running, Keeper::Running, one), one));
            assert!(starts((Status::Running, Keeper::Running, one), GpuUse::None));
            assert!(starts((Status::Running, Keeper::Running, GpuUse::None), one));
        }
    }

    #[test]
    fn a_driver_that_python_launched_is_kept_out_of_turn() {
        let launched = job(2, Status::Pending, 7, Some(1991));
        assert_eq!(
            actions(vec![(parked(1), Keeper::Waiting, false), (launched, Keeper::Held, true)]),
            [(2, Action::Release)]
        );
    }

    #[test]
    fn a_cancel_on_either_side_reaches_the_other() {
        let only = |job, keeper, lives| actions(vec![(job, keeper, lives)])[0].1;
        assert_eq!(only(job(1, Status::Cancelled, 0, None), Keeper::Held, false), Action::CancelKeeper);
        assert_eq!(only(job(1, Status::Cancelled, 7, None), Keeper::Running, true), Action::CancelKeeper);
        assert_eq!(only(job(1, Status::Cancelled, 7, None), Keeper::Waiting, true), Action::EndDriver);
        assert_eq!(only(parked(1), Keeper::Cancelled, false), Action::MarkCancelled);
        assert_eq!(only(job(1, Status::Running, 7, None), Keeper::Cancelling, false), Action::MarkCancelled);
    }

    #[test]
    fn a_keeper_that_is_gone_is_never_replaced() {
        assert_eq!(actions(vec![(parked(1), Keeper::Gone, false)]), [(1, Action::GiveUp)]);
        assert_eq!(actions(vec![(job(1, Status::Running, 7, None), Keeper::Gone, true)]), []);
        assert_eq!(actions(vec![(job(1, Status::Running, 7, None), Keeper::Gone, false)]), [(1, Action::Sweep)]);
    }
}
