//! The job table: every unfinished job, the queue and the ledger, as one state machine.
//!
//! Each event is a method. What must happen outside comes back as [`Effect`]s.

mod attempts;
mod auxiliaries;
mod bars;
mod clearance;
mod dependencies;
mod edits;
mod hosts;
mod idle_hosts;
mod leases;
mod live;
mod metering;
mod oversight;
mod pace;
mod planned_pause;
mod ranges;
mod sites;
mod start_limits;
#[cfg(test)]
mod tests;
mod vacancies;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use self::auxiliaries::Turns;
use self::clearance::Clearance;
pub use self::edits::PlanEdit;
use self::idle_hosts::IdleHosts;
use self::leases::Leases;
pub use self::live::StoredJob;
use self::live::{LiveJob, Member};
use self::metering::Meters;
use self::pace::Pace;
use self::planned_pause::PlannedPause;
use self::sites::Sites;
use self::vacancies::Vacancies;
use super::bar::Bar;
use super::explain::QueueState;
use super::ids::{AttemptId, JobId, JobRef, WorkerId};
use super::job::{Job, JobState};
use super::launch::Placement;
use super::ledger::{Grant, Ledger};
use super::plan::{Cancel, Hold, Plan, Row};
use super::queue::QueuePosition;
use super::resources::Capacity;
use super::shares::{Capped, RecentUse, Shares};
use super::site::ClusterScheduler;
use super::time::{Now, Timestamp};
use super::user::{Owner, UserKey};

/// Users' recent use is stored when an attempt ends, but no more often than this.
const STORE_USE_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// A row changed. It must be stored, unless the next agent could do without the change.
    Changed {
        row: Arc<Row>,
        store: bool,
    },
    StorePaused(bool),
    StorePlannedPause(Option<Timestamp>),
    StoreUse(BTreeMap<UserKey, RecentUse>),
    /// Find this attempt a worker.
    Start(AttemptId),
    /// Take over an attempt that an earlier agent started.
    Adopt(AttemptId, WorkerId),
    Terminate(AttemptId, Cancel),
    /// Take back the followers of this attempt that have not started.
    Recall(AttemptId),
    SetTimeLimit(AttemptId, Option<Duration>),
    /// Run the job's `on_end`.
    TellEnd(JobId),
    /// Run the task's `event_callback` with this status.
    Callback(AttemptId, &'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Retry(JobId, u32),
    EndAuxiliary(JobId, u32),
    EndShortage,
    StartLimit(JobId),
    PlannedPause,
    IdleHost(JobId),
}

#[derive(Debug)]
pub struct Table {
    jobs: BTreeMap<JobId, Box<LiveJob>>,
    sites: Sites,
    turns: Turns,
    pace: Pace,
    ledger: Ledger,
    /// The part of it that endless jobs hold.
    endless_ledger: Ledger,
    endless_jobs: usize,
    vacancies: Vacancies,
    /// The part that preemptible jobs hold.
    preemptible_ledger: Ledger,
    clearance: Clearance,
    shares: Shares,
    bars: Arc<BTreeMap<UserKey, Bar>>,
    meters: Meters,
    idle_hosts: IdleHosts,
    use_stored_at: Option<Duration>,
    grants: HashMap<JobRef, Grant>,
    leases: Leases,
    /// Who waits for whom.
    dependents: BTreeMap<JobRef, Vec<JobId>>,
    /// Jobs and members that have ended, and whose dependents do not know yet.
    ended: Vec<(JobRef, JobState)>,
    timers: BTreeSet<(Duration, Timer)>,
    paused: bool,
    planned_pause: PlannedPause,
    effects: Vec<Effect>,
    /// Jobs whose members have changed, and whether their own rows must be stored. Each is reported once for many.
    changed_totals: BTreeMap<JobId, bool>,
}

impl Table {
    pub fn new(capacity: Capacity, cluster: Arc<dyn ClusterScheduler>, shares: Shares) -> Self {
        Self {
            jobs: BTreeMap::new(),
            sites: Sites::new(cluster),
            turns: Turns::default(),
            pace: Pace::default(),
            endless_ledger: Ledger::new(capacity.clone()),
            endless_jobs: 0,
            vacancies: Vacancies::default(),
            preemptible_ledger: Ledger::new(capacity.clone()),
            clearance: Clearance::default(),
            shares,
            bars: Arc::default(),
            meters: Meters::new(),
            idle_hosts: IdleHosts::default(),
            use_stored_at: None,
            ledger: Ledger::new(capacity),
            grants: HashMap::new(),
            leases: Leases::new(),
            dependents: BTreeMap::new(),
            ended: Vec::new(),
            timers: BTreeSet::new(),
            paused: false,
            planned_pause: PlannedPause::default(),
            effects: Vec::new(),
            changed_totals: BTreeMap::new(),
        }
    }

    pub fn recover(&mut self, StoredJob(live): StoredJob, now: Now) {
        let id = live.whole.job.id;
        self.watch_dependencies(&live.whole, &BTreeMap::new());
        self.count_in(&live.plan, live.whole.job.usage.disk_bytes);
        let unfinished: Vec<u32> = live.members.keys().copied().collect();
        self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store: false });
        self.jobs.insert(id, live);
        for index in unfinished {
            self.resume(id, index, now);
        }
        self.end_auxiliaries(id, now);
        self.set_start_timer(id, now);
        self.refresh(id, now);
    }

    /// Takes in a new job. `ended` gives the state of each dependency that is over already.
    pub fn submit(&mut self, whole: Row, ended: &BTreeMap<JobRef, JobState>, now: Now) {
        let Some(plan) = whole.plan.clone() else { return };
        let id = whole.job.id;
        self.watch_dependencies(&whole, ended);
        self.count_in(&plan, plan.stored_bytes);
        self.jobs.insert(id, Box::new(LiveJob::new(whole, plan)));
        self.set_start_timer(id, now);
        self.settle(id, ended, true, now);
    }

    /// Forgets a job that could not be stored. It was never acknowledged, and nothing of it ran.
    pub fn withdraw(&mut self, id: JobId, now: Now) {
        self.requeue(id, None);
        let Some(live) = self.jobs.remove(&id) else { return };
        self.count_out(&live.plan);
        self.sites.hosts.forget(id);
        for host in live.members.values().filter_map(|member| member.run.as_ref()?.host) {
            self.vacate(host, now);
        }
        for &index in live.members.keys() {
            self.give_back(live.reference(index), &live.plan, now);
        }
        self.free_disk(live.plan.owner, live.plan.stored_bytes);
        self.ended.push((id.into(), JobState::Cancelled));
    }

    fn count_in(&mut self, plan: &Plan, disk_bytes: u64) {
        self.endless_jobs += usize::from(plan.is_endless);
        self.shares.change(plan.owner, |has| {
            has.unfinished += 1;
            has.unfinished_bytes += plan.stored_bytes;
            has.disk += disk_bytes;
        });
    }

    fn count_out(&mut self, plan: &Plan) {
        self.endless_jobs -= usize::from(plan.is_endless);
        self.shares.change(plan.owner, |has| {
            has.unfinished -= 1;
            has.unfinished_bytes -= plan.stored_bytes;
        });
    }

    /// The cap that keeps this user from submitting, if one does.
    pub fn refuses_more_from(&self, owner: Owner) -> Option<Capped> {
        self.shares.caps.against_submitting(&self.shares.holding(owner)?)
    }

    /// Some of this user's jobs have been removed from the store.
    pub fn free_disk(&mut self, owner: Owner, bytes: u64) {
        self.shares.change(owner, |has| has.disk = has.disk.saturating_sub(bytes));
    }

    /// Ends a job or one member. What is running is asked to stop; the rest ends at once.
    pub fn cancel(&mut self, target: JobRef, cancel: Cancel, now: Now) {
        let Some(live) = self.jobs.get_mut(&target.id) else { return };
        let indexes: Vec<u32> = match (target.member, live.is_single()) {
            (None, true) => vec![0],
            (Some(_), true) => return,
            (Some(index), false) => vec![index],
            (None, false) => {
                live.whole_mut().job.state = JobState::Cancelling;
                self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store: true });
                live.members.keys().copied().collect()
            }
        };
        for index in indexes {
            self.cancel_member(target.id, index, cancel, None, now);
        }
        self.refresh(target.id, now);
    }

    /// Changes an unfinished job's own row, stores it, and acts on the change.
    pub fn edit(&mut self, id: JobId, now: Now, change: impl FnOnce(&mut Row)) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        change(live.whole_mut());
        for member in live.members.values_mut() {
            member.job.priority = live.whole.job.priority;
        }
        self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store: true });
        // It may have been held back, or have changed places with any other.
        self.recall_leases(|_, _| true);
        self.reconsider_turns(id, now);
        self.refresh(id, now);
    }

    /// Holds every job that is not held already, endless ones aside. What is running goes on.
    pub fn hold_all(&mut self, hold: &Hold, now: Now) {
        for id in Vec::from_iter(self.finite()) {
            self.edit(id, now, |row| _ = row.hold.get_or_insert_with(|| hold.clone()));
        }
    }

    pub fn release_all(&mut self, hold: &Hold, now: Now) {
        let held = self.jobs.iter().filter(|(_, live)| live.whole.hold.as_ref() == Some(hold));
        for id in Vec::from_iter(held.map(|(id, _)| *id)) {
            self.edit(id, now, |row| row.hold = None);
        }
    }

    /// `store` says whether it holds for the next agent too.
    pub fn set_paused(&mut self, paused: bool, store: bool) {
        self.paused = paused;
        self.recall_leases(|_, _| paused);
        if store {
            self.effects.push(Effect::StorePaused(paused));
        }
    }

    /// Follows through on everything that has happened, and starts whatever can start.
    pub fn advance(&mut self, now: Now) -> Vec<Effect> {
        self.approach_pause(now);
        while let Some(&(due, timer)) = self.timers.first().filter(|(due, _)| *due <= now.uptime) {
            self.timers.remove(&(due, timer));
            match timer {
                Timer::Retry(id, index) => self.retry_now(id, index, now),
                Timer::EndAuxiliary(id, index) => self.cancel(id.member(index), Cancel::default(), now),
                Timer::IdleHost(id) => self.note_long_idle(id),
                Timer::PlannedPause => self.keep_watching_pause(now),
                Timer::EndShortage => self.pace.end_shortage(),
                Timer::StartLimit(id) => self.give_up_unless_started(id, now),
            }
        }
        loop {
            while !self.ended.is_empty() {
                self.tell_dependents(now);
            }
            if self.paused {
                break;
            }
            while self.pace.allows_another(self.running()) && self.start_next(now) {}
            // Last, since a new attempt may have found its room at once, in the place of one that had not started either.
            self.clear_attempts(now);
            if self.ended.is_empty() {
                break;
            }
        }
        for (id, store) in std::mem::take(&mut self.changed_totals) {
            self.effects.extend(self.jobs.get(&id).map(|live| Effect::Changed { row: Arc::clone(&live.whole), store }));
        }
        std::mem::take(&mut self.effects)
    }

    /// When `advance` next has something to do by itself.
    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Whether this job or member exists and is not final.
    pub fn is_unfinished(&self, target: JobRef) -> bool {
        self.jobs.get(&target.id).is_some_and(|live| live.has_unfinished(target.member))
    }

    pub fn unfinished(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    /// The unfinished jobs that will end by themselves.
    pub fn finite(&self) -> impl Iterator<Item = JobId> {
        self.jobs.iter().filter(|(_, live)| !live.plan.is_endless).map(|(id, _)| *id)
    }

    /// Those of one user.
    pub fn finite_of(&self, user: UserKey) -> impl Iterator<Item = JobId> {
        self.jobs
            .iter()
            .filter(move |(_, live)| !live.plan.is_endless && live.plan.owner == Some(user))
            .map(|(id, _)| *id)
    }

    /// Whether no job is left that will end by itself.
    pub fn is_idle(&self) -> bool {
        self.jobs.len() == self.endless_jobs
    }

    /// How many jobs and members have yet to start.
    pub fn waiting(&self) -> u64 {
        let of = |job: &Job| job.members.map_or((job.state == JobState::Pending).into(), |counts| counts.pending);
        self.jobs.values().map(|live| of(&live.whole.job)).sum()
    }

    /// How many attempts hold resources.
    pub fn running(&self) -> usize {
        self.grants.len()
    }

    /// Where a running attempt was put.
    pub fn placement(&self, job: JobRef) -> Placement<'_> {
        let member = self.member(job.id, job.member.unwrap_or(0));
        let host = member.and_then(|member| member.run.as_ref()?.host);
        let holding = self.jobs.get(&job.id).and_then(|live| self.shares.holding(live.plan.owner));
        Placement {
            edited: member
                .filter(|_| self.jobs.get(&job.id).is_some_and(|live| live.plan.is_edited))
                .map(|member| &member.job),
            most_log: holding.and_then(|has| self.shares.caps.log_limit(&has)),
            gpus: member.map_or(&[], |member| &member.job.gpus),
            machines_gpus: &self.ledger.capacity().gpus,
            snapshot: member.and_then(|member| member.job.snapshot.as_ref()),
            values: member.map(|member| &member.job.values),
            host: host.and_then(|host| self.jobs.get(&host)).map(|host| &host.whole.job),
            host_variables: host.and_then(|host| self.sites.hosts.variables.get(&host)),
            pool_variables: self.jobs.get(&job.id).and_then(|live| self.pool_variables(live.plan.pool.as_deref()?)),
        }
    }

    pub fn queue_state(&self) -> QueueState {
        let first = self.sites.queue.first().and_then(|first| self.jobs.get(&first));
        QueueState {
            ledger: self.ledger.clone(),
            preemptible: self.preemptible_ledger.clone(),
            paused: self.paused,
            pause_at: self.planned_pause.at,
            protected: self.sites.queue.protected(),
            first_user: first.and_then(|live| live.plan.owner.zip(live.whole.job.user.clone())),
            caps: self.shares.caps,
            bars: Arc::clone(&self.bars),
            holdings: self.shares.holdings(),
            withheld: Arc::clone(&self.clearance.withheld),
            wanted_gpu_check: self.clearance.wanted_check(),
            waits_for_withheld: !self.ledger.withheld.is_empty() && self.wants_gpus(),
            cluster_wait: self.sites.cluster.why_queued(),
            pool_queues: self.pool_queues(),
            tenants: self.sites.hosts.tenants.clone(),
            hosts_in_the_way: self.hosts_in_the_way(),
            vacated: Arc::clone(&self.vacancies.controllers),
            lacks_disk: self.lacks_disk(),
        }
    }

    /// Applies a change to one member, and reports it.
    fn change(&mut self, id: JobId, index: u32, store: bool, apply: impl FnOnce(&mut Member)) {
        let Some(live) = self.jobs.get_mut(&id) else { return };
        let whole_before = live.whole.job.state;
        let Some(member) = live.touch(index) else { return };
        let before = member.job.state;
        apply(member);
        let Some(row) = live.absorb(index, before) else { return };
        let target = row.job.reference();
        let state = row.job.state;
        if live.is_single() {
            // A final row is reported once, when the job is concluded.
            if !state.is_final() {
                self.effects.push(Effect::Changed { row: Arc::clone(&live.whole), store });
            }
            return;
        }
        self.effects.push(Effect::Changed { row: Arc::new(row), store });
        *self.changed_totals.entry(id).or_default() |= live.whole.job.state != whole_before;
        if state.is_final() {
            self.ended.push((target, state));
        }
    }

    /// Moves a job to this place in its site's line, or out of it.
    fn requeue(&mut self, id: JobId, place: Option<(QueuePosition, u32)>) {
        let Some(live) = self.jobs.get_mut(&id).filter(|live| live.queued != place) else { return };
        if let Some((position, index)) = std::mem::replace(&mut live.queued, place) {
            self.sites.leave_line(&live.plan, index, position);
        }
        if let Some((position, index)) = place {
            self.sites.join_line(&live.plan, index, position);
        }
    }

    fn reserve(&mut self, job: JobRef, grant: Grant, plan: &Plan, since: Timestamp) {
        self.ledger.hold(&grant);
        if plan.is_endless {
            self.endless_ledger.hold(&grant);
        }
        if plan.is_preemptible {
            self.preemptible_ledger.hold(&grant);
        }
        self.shares.hold(plan.owner, &grant, plan.counted(), self.ledger.capacity(), since);
        self.grants.insert(job, grant);
    }

    /// Returns what has become free.
    fn give_back(&mut self, job: JobRef, plan: &Plan, now: Now) -> Option<Grant> {
        self.sites.stop_placing(job);
        self.pace.stop_waiting(job);
        self.clearance.forget(job);
        self.meters.remove(&job);
        self.stop_idle_clock(job.id);
        let grant = self.grants.remove(&job)?;
        if plan.is_endless {
            self.endless_ledger.release(&grant);
        }
        if plan.is_preemptible {
            self.preemptible_ledger.release(&grant);
        }
        let left = self.pass_on(job, grant);
        let freed = left.clone().unwrap_or_default();
        self.ledger.release(&freed);
        self.shares.release(plan.owner, &freed, plan.counted(), self.ledger.capacity(), now.wall);
        if plan.owner.is_some() && self.use_stored_at.is_none_or(|last| now.uptime >= last + STORE_USE_EVERY) {
            self.use_stored_at = Some(now.uptime);
            self.effects.push(Effect::StoreUse(self.shares.recent_use(now.wall)));
        }
        left
    }

    /// Brings the job's place in the queue up to date, and concludes it if it is over.
    fn refresh(&mut self, id: JobId, now: Now) {
        let is_too_late = self.waits_for_pause(id, now);
        let is_barred = self.is_barred(id);
        let Some(live) = self.jobs.get_mut(&id) else { return };
        let over = live.conclude(now.wall);
        let fits =
            |index: &u32| !over && !is_too_late && Sites::could_ever_start(&live.plan, *index, self.ledger.capacity());
        let place = live.candidate().filter(|_| !is_barred).filter(fits).map(|index| (live.position(), index));
        let stalled_at = live.stalled_at(self.sites.placing);
        if live.whole.stalled_at != stalled_at {
            live.whole_mut().stalled_at = stalled_at;
            self.changed_totals.entry(id).or_default();
        }
        if live.must_finish() {
            self.turns.begin(id);
        }
        self.requeue(id, place);
        if over && let Some(mut live) = self.jobs.remove(&id) {
            self.count_out(&live.plan);
            self.sites.hosts.forget(id);
            if live.whole.job.state != JobState::Skipped {
                live.whole_mut().blocked_by.clear();
            }
            self.effects.extend((live.plan.has_on_end && !live.may_have_ended()).then_some(Effect::TellEnd(id)));
            self.ended.push((id.into(), live.whole.job.state));
            self.effects.push(Effect::Changed { row: live.whole, store: true });
        }
    }
}
