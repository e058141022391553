//! What an outcome means for a job.

use std::time::Duration;

use super::job::{Attempt, JobState};
use super::limits;
use super::task::{End, Outcome, Phase, Stop};
use super::task_spec::RetryPolicy;
use super::time::brief;
use super::units::format_size;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub reason: Option<String>,
}

pub fn judge(outcome: &Outcome) -> Verdict {
    let verdict = judge_work(outcome);
    let Some(failure) = outcome.unclosed.clone() else { return verdict };
    let exit_code = verdict.exit_code.map(|code| code.max(1));
    let reason = Vec::from_iter(verdict.reason.into_iter().chain([failure])).join("; ");
    Verdict { state: JobState::Failed, exit_code, reason: Some(reason), ..verdict }
}

fn judge_work(outcome: &Outcome) -> Verdict {
    let (exit_code, signal) = match outcome.end {
        End::Exited(code) | End::CannotStart { code, .. } => (Some(code), None),
        End::Signaled { signal, .. } => (Some(128 + signal), Some(signal)),
        _ => (None, None),
    };
    let dropped = (outcome.dropped_output > 0)
        .then(|| format!("{} of its output was dropped for want of disk space", format_size(outcome.dropped_output)));
    let report = outcome.report.as_deref();
    let warning = report.and_then(|report| report.warning.clone());
    let uncopied = (outcome.uncopied_output > 0)
        .then(|| format!("{} could not be written to its --output", format_size(outcome.uncopied_output)));
    let dropped = dropped.into_iter().chain(uncopied).reduce(|first, second| format!("{first}; {second}"));
    let (state, reason) = match (outcome.stop, &outcome.end) {
        (Some(Stop::Cancelled), _) if outcome.needed_kill => (JobState::Cancelled, "cancelled; it took KILL".into()),
        (Some(Stop::Cancelled), _) => (JobState::Cancelled, "cancelled".into()),
        (Some(Stop::TimedOut(limit)), _) => (JobState::TimedOut, format!("reached its time limit of {}", brief(limit))),
        (Some(Stop::WorkerStopped), _) => (JobState::Lost, "its worker was told to stop, as at a shutdown".into()),
        (None, _) if let Some(overrun) = outcome.overrun => (JobState::Failed, overrun.to_string()),
        (None, End::Exited(0)) => {
            let reason = [warning, dropped].into_iter().flatten().reduce(|first, second| format!("{first}; {second}"));
            return Verdict { state: JobState::Succeeded, exit_code, signal, reason };
        }
        (None, end @ (End::Rebooted | End::Unknown { .. })) => (JobState::Lost, describe(end)),
        (None, end @ (End::Exited(_) | End::Signaled { .. })) if outcome.phase == Phase::Setup => {
            (JobState::FailedSetup, format!("setup {}", describe(end)))
        }
        (None, end) => (JobState::Failed, describe(end)),
    };
    let failure = report.and_then(|report| report.failure.clone()).filter(|_| outcome.stop.is_none());
    let warned = (outcome.was_warned && outcome.stop.is_none()).then(|| "it had been warned of its time limit".into());
    let parts: Vec<String> = [failure.or(Some(reason)), warning, warned, dropped].into_iter().flatten().collect();
    Verdict { state, exit_code, signal, reason: Some(parts.join("; ")) }
}

pub fn describe(end: &End) -> String {
    match end {
        End::Exited(code) => format!("exited with code {code}"),
        End::Signaled { signal, out_of_memory: false } => format!("killed by {}", signal_name(*signal)),
        End::Signaled { signal, .. } => format!("killed by {}: out of memory (OOM)", signal_name(*signal)),
        End::CannotStart { problem, .. } | End::Unknown { problem } => problem.clone(),
        End::Replied(_) => "its handler returned".into(),
        End::NeverStarted { problem } => problem.clone().unwrap_or_else(|| "it never started".into()),
        End::WorkerDied { pid, signal: Some(signal) } => {
            format!("its worker (pid {pid}) was killed by {}, so its processes were ended", signal_name(*signal))
        }
        End::WorkerDied { pid, signal: None } => format!("its worker (pid {pid}) died, so its processes were ended"),
        End::Rebooted => "the machine rebooted while it ran".into(),
    }
}

pub fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |known| known.to_string())
}

/// The wait before another attempt, if the last of these earns one.
pub fn retry_after(policy: &RetryPolicy, attempts: &[Attempt]) -> Option<Duration> {
    let last = attempts.last().filter(|last| last.state.is_failure())?;
    let is_free = |attempt: &Attempt| attempt.exit_code.is_some_and(|code| policy.always_on.contains(&code));
    // The filter is about how the job failed; a lost attempt says nothing of that.
    let has_filter = !policy.only_on.is_empty() || policy.only_on_timeout;
    let passes_filter = !has_filter
        || last.state == JobState::Lost
        || (last.state == JobState::TimedOut && policy.only_on_timeout)
        || last.exit_code.is_none_or(|code| policy.only_on.contains(&code));
    // Only a preempted attempt is cancelled and yet not the last.
    let tries = || attempts.iter().filter(|attempt| attempt.state != JobState::Cancelled);
    let used = tries().filter(|attempt| !is_free(attempt)).count();
    let earned = is_free(last) || (passes_filter && used <= policy.retries as usize);
    (earned && tries().count() <= limits::RETRIES as usize).then(|| policy.backoff(tries().count()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(codes: &[i32]) -> Vec<Attempt> {
        codes
            .iter()
            .map(|&code| Attempt { state: JobState::Failed, exit_code: Some(code), ..Attempt::default() })
            .collect()
    }

    #[test]
    fn retries_back_off_and_run_out() {
        let policy = RetryPolicy { retries: 3, ..RetryPolicy::default() };
        let waits: Vec<_> = (1..=4).map(|n| retry_after(&policy, &failed(&vec![1; n])).map(|d| d.as_secs())).collect();
        assert_eq!(waits, [Some(1), Some(2), Some(4), None]);
        assert_eq!(policy.backoff(500), Duration::from_secs(300));
    }

    #[test]
    fn exit_codes_filter_and_exempt() {
        let policy = RetryPolicy { retries: 1, only_on: vec![75], always_on: vec![9], ..RetryPolicy::default() };
        assert!(retry_after(&policy, &failed(&[1])).is_none());
        assert!(retry_after(&policy, &failed(&[9, 9, 9, 75])).is_some());
        assert!(retry_after(&policy, &failed(&[75, 75])).is_none());
        assert!(retry_after(&policy, &[Attempt { state: JobState::Lost, ..Attempt::default() }]).is_some());
    }
}
