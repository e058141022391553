//! The life of an attempt: start, progress, cancel, end, retry.

use std::sync::Arc;
use std::time::Duration;

use super::clearance::Awaited;
use super::live::Member;
use super::sites::Start;
use super::{Effect, Table, Timer};
use crate::model::ids::{AttemptId, JobId, WorkerId};
use crate::model::job::{Attempt, JobState, OutputBytes, Usage};
use crate::model::plan::{Cancel, InFlight};
use crate::model::task::{End, Outcome, Phase, Progress, StepReport, Stop, Survivor};
use crate::model::text::some_of;
use crate::model::time::{Now, Timestamp, brief};
use crate::model::verdict::{judge, retry_after};

impl Member {
    pub(super) fn attempt_id(&self) -> AttemptId {
        AttemptId { job: self.job.reference(), number: self.job.attempts.len() as u32 }
    }

    pub(super) fn set_state(&mut self, state: JobState) {
        self.job.state = state;
        if let Some(attempt) = self.job.attempts.last_mut().filter(|attempt| !attempt.state.is_final()) {
            attempt.state = state;
        }
    }

    /// A follower has had its turn.
    pub(super) fn note_start(&mut self, at: Timestamp) {
        let Some(run) = self.run.as_mut().filter(|run| run.is_following) else { return };
        run.is_following = false;
        self.job.reason = None;
        self.job.started_at.get_or_insert(at);
        if let Some(current) = self.job.attempts.last_mut() {
            current.started_at = at;
        }
    }

    pub(super) fn take_in(&mut self, report: &StepReport) {
        self.job.gpus = report.gpus.clone().unwrap_or_else(|| self.job.gpus.clone());
        self.job.ranks.clone_from(&report.ranks);
        self.job.reason = report.activity.clone().or(self.job.reason.take());
        if let Some(attempt) = self.job.attempts.last_mut() {
            attempt.ranks = report.ranks.clone();
            attempt.gpus = self.job.gpus.clone();
        }
    }

    fn end_as_cancelled(&mut self, why: Option<&str>, now: Now) {
        let when = if self.job.attempts.is_empty() { "before it started" } else { "while it waited for a retry" };
        self.job.state = JobState::Cancelled;
        self.job.reason = Some(format!("cancelled {}", why.unwrap_or(when)));
        self.job.ended_at = Some(now.wall);
        self.job.retry_at = None;
    }

    fn record(&mut self, outcome: &Outcome) {
        if let Some(report) = &outcome.report {
            self.take_in(report);
        }
        let job = &mut self.job;
        let verdict = judge(outcome);
        if let Some(attempt) = job.attempts.last_mut() {
            attempt.state = verdict.state;
            attempt.exit_code = verdict.exit_code;
            attempt.reason = verdict.reason.clone();
            attempt.ended_at = Some(outcome.ended_at);
            attempt.log_offset = attempt.log_offset.or(outcome.log_offset);
        }
        job.usage.add(outcome.usage);
        job.output_bytes.add(OutputBytes {
            logged: outcome.logged_output,
            dropped: outcome.dropped_output,
            uncopied: outcome.uncopied_output,
        });
        job.state = verdict.state;
        job.reason = verdict.reason;
        job.ended_at = Some(outcome.ended_at);
        job.exit_code = verdict.exit_code;
        job.signal = verdict.signal;
    }

    fn wait_for_retry(&mut self, why: String, delay: Duration, now: Now) {
        let job = &mut self.job;
        job.state = JobState::Pending;
        job.reason = Some(format!("{why}; trying again after {}", brief(delay)));
        job.exit_code = None;
        job.signal = None;
        job.ended_at = None;
        job.retry_at = Some(now.wall.plus(delay));
    }
}

impl Table {
    /// Says whether the queue has changed, so that there may be more to start.
    pub(super) fn start_next(&mut self, now: Now) -> bool {
        let Some(Start { job: id, grant, host }) = self.next_start(now) else { return false };
        if self.waits_for_turn(id) {
            return true;
        }
        let Some(live) = self.jobs.get_mut(&id) else { return false };
        let Some((_, index)) = live.queued else { return false };
        live.ready.remove(&index);
        let job = live.reference(index);
        let plan = Arc::clone(&live.plan);
        let is_committed = live.has_auxiliaries;
        let hosts_job = host.and_then(|host| self.jobs.get(&host)).map(|host| &host.whole.job);
        let gpus = hosts_job.map_or(&grant.gpus, |host| &host.gpus).clone();
        let lent = hosts_job.map(|host| host.resources.clone());
        self.requeue(id, None);
        self.reserve(job, grant.clone(), &plan, now.wall);
        self.sites.occupy(job, &plan, host, false);
        let awaited = self.clearance_for(&grant, &gpus);
        // The row is stored once it names a worker; until then the next agent would just start it.
        self.change(id, index, false, |member| {
            let job = &mut member.job;
            job.attempts.push(Attempt { started_at: now.wall, gpus: gpus.clone(), ..Attempt::default() });
            if is_committed {
                job.started_at.get_or_insert(now.wall);
            }
            job.retry_at = None;
            job.gpus = gpus;
            job.resources = lent.unwrap_or_else(|| plan.task(index).resources.clone());
            job.ranks = Vec::new();
            member.run = Some(InFlight {
                grant,
                worker: None,
                cancel: None,
                host,
                is_announced: false,
                takes_time_limit: true,
                is_following: false,
            });
        });
        if let Some(attempt) = self.member(id, index).map(Member::attempt_id) {
            self.begin(attempt, awaited, now);
        }
        if awaited == Some(Awaited::Room) {
            self.make_room(now);
        }
        true
    }

    /// Asks for a worker for an attempt that has its grant, unless it must wait for something first.
    pub(super) fn begin(&mut self, attempt: AttemptId, awaited: Option<Awaited>, now: Now) {
        let id = attempt.job.id;
        let index = attempt.job.member.unwrap_or(0);
        let Some(plan) = self.jobs.get(&id).map(|live| Arc::clone(&live.plan)) else { return };
        if let Some(awaited) = awaited {
            self.clearance.waiting.insert(attempt, awaited);
            self.change(id, index, false, |member| member.job.reason = Some(awaited.reason()));
            return self.refresh(id, now);
        }
        self.clearance.waiting.remove(&attempt);
        let reason = self.sites.must_first_get(&plan, index);
        let state = match plan.task(index).has_setup {
            _ if reason.is_some() => JobState::Pending,
            true => JobState::SettingUp,
            false => JobState::Running,
        };
        self.pace.wait_for_worker(attempt.job);
        self.change(id, index, false, |member| {
            member.set_state(state);
            member.job.reason = reason;
            member.job.started_at.get_or_insert(now.wall);
            if let Some(current) = member.job.attempts.last_mut() {
                current.started_at = now.wall;
            }
        });
        self.effects.push(Effect::Start(attempt));
        if attempt.number == 1 {
            self.callback(attempt, "STARTING");
        }
        self.refresh(id, now);
    }

    /// Picks up a stored member where the last agent left it.
    pub(super) fn resume(&mut self, id: JobId, index: u32, now: Now) {
        let Some(live) = self.jobs.get(&id) else { return };
        let Some(member) = live.members.get(&index) else { return };
        let attempt = member.attempt_id();
        let Some(run) = member.run.clone() else {
            // The wall clock may have moved, so it can shorten the backoff but never stretch it.
            let longest = live.plan.task(index).retry.backoff(member.job.attempts.len());
            let left = member.job.retry_at.map_or(Duration::ZERO, |due| due.since(now.wall).min(longest));
            self.timers.insert((now.uptime + left, Timer::Retry(id, index)));
            return self.change(id, index, false, |_| {});
        };
        // The last agent may have died before it passed an edit on.
        let time_limit = (live.plan.is_edited && run.takes_time_limit)
            .then(|| Effect::SetTimeLimit(attempt, live.plan.task(index).timeout));
        self.sites.occupy(attempt.job, &live.plan, run.host, member.job.state != JobState::Pending);
        let since = member.job.attempts.last().map_or(now.wall, |last| last.started_at);
        let plan = Arc::clone(&live.plan);
        let is_follower = self.rejoin_lease(attempt, now);
        if !is_follower {
            self.reserve(attempt.job, run.grant, &plan, since);
            self.meters.insert(attempt.job, None);
        }
        self.change(id, index, false, |_| {});
        let Some(worker) = run.worker else {
            return self.finish(attempt, &Outcome::new(End::NeverStarted { problem: None }, now.wall), now);
        };
        self.effects.extend((!is_follower).then_some(Effect::Adopt(attempt, worker)));
        self.effects.extend(time_limit);
        self.effects.extend(run.cancel.map(|cancel| Effect::Terminate(attempt, cancel)));
    }

    /// The attempt has a worker. Once this is stored, it may be launched.
    pub fn assign(&mut self, attempt: AttemptId, worker: WorkerId, now: Now) {
        self.pace.stop_waiting(attempt.job);
        let is_current = self.change_attempt(attempt, true, |member| {
            member.job.worker_pid = Some(worker.process.pid);
            if let Some(run) = &mut member.run {
                run.worker = Some(worker);
            }
        });
        if is_current {
            self.open_lease(attempt, now);
        }
    }

    pub fn progress(&mut self, attempt: AttemptId, progress: Progress, now: Now) {
        let id = attempt.job.id;
        let index = attempt.job.member.unwrap_or(0);
        if let Some(live) = self.jobs.get_mut(&id) {
            live.was_seen_running = true;
        }
        let waited = self.member(id, index).is_some_and(|member| member.job.state == JobState::Pending);
        let is_placed = waited && progress.phase != Phase::Place;
        let run = self.member(id, index).and_then(|member| member.run.as_ref());
        let announces =
            progress.phase == Phase::Run && self.has_callback(attempt) && run.is_some_and(|run| !run.is_announced);
        let current = self.change_attempt(attempt, is_placed || announces, |member| {
            member.job.pid = Some(progress.pid);
            member.job.usage.add(Usage { peak_memory: progress.peak_memory.unwrap_or(0), ..Usage::default() });
            if let Some(run) = &mut member.run {
                run.is_announced |= announces;
            }
            if let Some(current) = member.job.attempts.last_mut() {
                current.log_offset = Some(progress.log_offset);
                current.started_at = if is_placed { now.wall } else { current.started_at };
            }
            if is_placed {
                member.job.reason = None;
                member.job.started_at = member.job.attempts.first().map(|first| first.started_at);
                member.set_state(JobState::SettingUp);
            }
            if member.job.state == JobState::SettingUp && progress.phase == Phase::Run {
                member.set_state(JobState::Running);
            }
        });
        if current && is_placed {
            self.sites.stop_placing(attempt.job);
        }
        if current && announces {
            self.callback(attempt, if attempt.number == 1 { "STARTED" } else { "RECOVERED" });
        }
    }

    pub fn report(&mut self, attempt: AttemptId, report: &StepReport) {
        self.change_attempt(attempt, false, |member| member.take_in(report));
    }

    /// KILL has not emptied the tree. The attempt keeps what it holds until it does.
    pub fn stall(&mut self, attempt: AttemptId, survivors: &[Survivor]) {
        self.change_attempt(attempt, false, |member| {
            let named = some_of(survivors.iter());
            member.job.reason =
                Some(format!("KILL has not ended {named}: it is another user's, or stuck in the kernel"));
            member.job.survivors = survivors.iter().map(|survivor| survivor.pid).collect();
            member.set_state(JobState::Cancelling);
        });
    }

    /// The attempt's tree is empty.
    pub fn finish(&mut self, attempt: AttemptId, outcome: &Outcome, now: Now) {
        let id = attempt.job.id;
        let index = attempt.job.member.unwrap_or(0);
        let Some(plan) = self.jobs.get(&id).map(|live| live.plan.clone()) else { return };
        let shortage_left = self.pace.shortage_left(now.uptime);
        let mut retry_in = None;
        let mut state = JobState::Pending;
        let host = self.member(id, index).and_then(|member| member.run.as_ref()?.host);
        let lease = self.lease_key(attempt.job);
        self.meter(attempt, outcome.usage.cpu_time, outcome.ended_at);
        let current = self.change_attempt(attempt, true, |member| {
            if !matches!(outcome.end, End::NeverStarted { .. }) {
                member.note_start(outcome.started_at.unwrap_or(outcome.ended_at));
            }
            let cancelled = member.run.take().is_some_and(|run| run.cancel.is_some());
            member.job.pid = None;
            member.job.worker_pid = None;
            member.job.survivors = Vec::new();
            if let End::NeverStarted { problem } = &outcome.end {
                member.job.attempts.pop();
                member.job.started_at = member.job.attempts.first().map(|first| first.started_at);
                member.job.state = JobState::Pending;
                member.job.gpus = Vec::new();
                match problem {
                    _ if cancelled => member.end_as_cancelled(None, now),
                    Some(problem) => member.wait_for_retry(problem.clone(), *retry_in.insert(shortage_left), now),
                    None => retry_in = Some(Duration::ZERO),
                }
            } else if plan.is_preemptible
                && outcome.stop == Some(Stop::Cancelled)
                && !cancelled
                && outcome.unclosed.is_none()
            {
                // Nothing else ends it without an order in its row, so this holds whichever agent preempted it.
                member.record(outcome);
                if let Some(current) = member.job.attempts.last_mut() {
                    current.reason = Some("preempted".into());
                }
                member.wait_for_retry("preempted".into(), *retry_in.insert(Duration::ZERO), now);
            } else {
                member.record(outcome);
                // Another attempt would hide that this one's writes are missing.
                let may_retry = !cancelled && outcome.unclosed.is_none();
                retry_in = retry_after(&plan.task(index).retry, &member.job.attempts).filter(|_| may_retry);
                if let Some(delay) = retry_in {
                    let why =
                        format!("attempt {}: {}", attempt.number, member.job.reason.as_deref().unwrap_or("failed"));
                    member.wait_for_retry(why, delay, now);
                }
            }
            state = member.job.state;
        });
        if !current {
            return;
        }
        if let Some(lease) = lease {
            self.leave_lease(lease, attempt);
        }
        if let Some((live, started_at)) = self.jobs.get_mut(&id).zip(outcome.started_at) {
            live.brevity.note(outcome.ended_at.since(started_at));
        }
        if let Some(freed) = self.give_back(attempt.job, &plan, now).filter(|_| state.is_final()) {
            self.keep_vacant(id, freed, now);
        }
        self.shares.change(plan.owner, |has| has.disk += outcome.usage.disk_bytes);
        if outcome.end.is_shortage() {
            let ends_at = self.pace.begin_shortage(self.running(), now.uptime);
            self.timers.insert((ends_at, Timer::EndShortage));
        }
        if let Some(host) = host {
            self.vacate(host, now);
        }
        self.timers.extend(retry_in.map(|delay| (now.uptime + delay, Timer::Retry(id, index))));
        match state {
            JobState::Pending if matches!(outcome.end, End::NeverStarted { .. }) => {}
            JobState::Pending => self.callback(attempt, "RECOVERING"),
            JobState::Succeeded => self.callback(attempt, "SUCCEEDED"),
            JobState::Cancelled => self.callback(attempt, "CANCELLED"),
            _ => self.callback(attempt, "FAILED"),
        }
        self.end_auxiliaries(id, now);
        self.refresh(id, now);
        // If this job is a host, its reservation has passed to its tenant, so a closing host can end now.
        self.vacate(id, now);
    }

    /// `why` follows the word "cancelled" in the reason of one that was not running.
    pub(super) fn cancel_member(&mut self, id: JobId, index: u32, cancel: Cancel, why: Option<&str>, now: Now) {
        let mut cancelled = None;
        self.change(id, index, true, |member| {
            let order =
                member.run.as_mut().map(|run| *run.cancel.insert(run.cancel.map_or(cancel, |first| first.and(cancel))));
            cancelled = Some((member.attempt_id(), member.job.state, order));
            match order {
                Some(_) => {
                    member.job.reason.take_if(|_| member.job.state == JobState::Pending);
                    member.set_state(JobState::Cancelling);
                }
                None => member.end_as_cancelled(why, now),
            }
        });
        match cancelled {
            Some((attempt, _, Some(_))) if self.give_up_waiting(attempt, now) => {}
            Some((attempt, before, Some(order))) => {
                self.effects.push(Effect::Terminate(attempt, order));
                if before != JobState::Cancelling {
                    self.callback(attempt, "CANCELLING");
                }
            }
            Some((attempt, _, None)) => {
                self.callback(attempt, "CANCELLED");
                self.end_auxiliaries(id, now);
            }
            None => {}
        }
    }

    pub(super) fn retry_now(&mut self, id: JobId, index: u32, now: Now) {
        if self.member(id, index).is_none_or(|member| member.run.is_some()) {
            return;
        }
        self.change(id, index, false, |member| {
            member.job.reason = None;
            member.job.retry_at = None;
        });
        self.jobs.get_mut(&id).map(|live| live.ready.insert(index));
        self.refresh(id, now);
    }

    /// Once the primary tasks are over, sets the time at which each of the others is ended.
    pub(super) fn end_auxiliaries(&mut self, id: JobId, now: Now) {
        let Some(live) = self.jobs.get(&id).filter(|live| live.primaries_are_done()) else { return };
        for &index in live.members.keys() {
            let linger = live.plan.task(index).auxiliary.unwrap_or_default();
            self.timers.insert((now.uptime + linger, Timer::EndAuxiliary(id, index)));
        }
    }

    pub(super) fn member(&self, id: JobId, index: u32) -> Option<&Member> {
        self.jobs.get(&id)?.members.get(&index).map(Box::as_ref)
    }

    /// Applies the change if this attempt is the one in flight, and says whether it was.
    pub(super) fn change_attempt(&mut self, attempt: AttemptId, store: bool, apply: impl FnOnce(&mut Member)) -> bool {
        let id = attempt.job.id;
        let index = attempt.job.member.unwrap_or(0);
        let current =
            self.member(id, index).is_some_and(|member| member.run.is_some() && member.attempt_id() == attempt);
        if current {
            self.change(id, index, store, apply);
        }
        current
    }

    fn has_callback(&self, AttemptId { job, .. }: AttemptId) -> bool {
        let live = self.jobs.get(&job.id).filter(|live| !live.may_have_ended());
        live.is_some_and(|live| live.plan.task(job.member.unwrap_or(0)).has_callback)
    }

    fn callback(&mut self, attempt: AttemptId, status: &'static str) {
        if self.has_callback(attempt) {
            self.effects.push(Effect::Callback(attempt, status));
        }
    }
}
