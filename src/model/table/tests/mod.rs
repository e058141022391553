//! Drives a table as the supervisor does, checking its invariants after every event.

mod examples;
mod progress;
mod properties;
mod ranges;
mod sharing;

use super::*;
use crate::model::environment::Environment;
use crate::model::error::Result;
use crate::model::explain::with_reason;
use crate::model::ids::{ProcessId, WorkerName};
use crate::model::job::Job;
use crate::model::operation::Operation;
use crate::model::plan::{InFlight, TaskPlan};
use crate::model::resources::{GpuRequest, parse_gpus};
use crate::model::shares::{Caps, PastUse};
use crate::model::site::ClusterLaunch;
use crate::model::spec::{JobSpec, Layout};
use crate::model::task::{End, Outcome, Stop};
use crate::model::text::OsText;
use crate::model::units::GIB;
use crate::model::user::{Account, UserKey};

fn job() -> JobSpec {
    JobSpec::shell("true")
}

fn of(uid: u32, spec: JobSpec) -> JobSpec {
    JobSpec { owner: Some(Account { uid, name: format!("user{uid}"), ..Account::default() }), ..spec }
}

fn on_gpus(request: &str) -> JobSpec {
    job().gpus(request.parse::<GpuRequest>().unwrap())
}

fn array(indexes: &str) -> JobSpec {
    job().array(indexes.parse().unwrap())
}

fn pipeline(layout: Layout, tasks: usize) -> JobSpec {
    JobSpec { layout, tasks: vec![job().tasks.remove(0); tasks], ..job() }
}

/// A scheduler that is connected if the test says so. Only the table asks it anything.
#[derive(Debug)]
struct Scheduler(bool);

impl ClusterScheduler for Scheduler {
    fn is_connected(&self) -> bool {
        self.0
    }

    fn why_queued(&self) -> &'static str {
        "in line"
    }

    fn why_unplaced(&self, _: &TaskPlan) -> String {
        "unplaced".into()
    }

    fn spread(&self, _: ClusterLaunch<'_>, _: Environment, _: Option<&OsText>) -> Result<()> {
        unreachable!()
    }

    fn claim(&self, _: ClusterLaunch<'_>) {}
}

/// An attempt as the machine knows it, whatever the table believes.
struct Flight {
    attempt: AttemptId,
    grant: Grant,
    /// Until it has a worker, it ends with the agent.
    launched: bool,
    terminated: bool,
}

struct World {
    table: Table,
    capacity: Capacity,
    now: Now,
    /// The latest of every row.
    seen: BTreeMap<JobRef, Row>,
    /// What a restart finds.
    stored: BTreeMap<JobRef, Row>,
    stored_use: BTreeMap<UserKey, RecentUse>,
    flights: BTreeMap<JobRef, Flight>,
    launches: BTreeSet<(JobRef, u32)>,
    specs: Vec<JobSpec>,
    callbacks: Vec<&'static str>,
}

impl World {
    fn new(cpus: u32, gpus: &str) -> Self {
        Self::with_cluster(cpus, gpus, false)
    }

    fn with_cluster(cpus: u32, gpus: &str, is_connected: bool) -> Self {
        let capacity =
            Capacity { cpus: cpus.into(), memory: 8 * GIB, gpus: parse_gpus(gpus).unwrap(), ..Capacity::default() };
        let (now, seen, stored, flights, launches, specs, callbacks) = Default::default();
        Self {
            table: Table::new(capacity.clone(), Arc::new(Scheduler(is_connected)), Shares::default()),
            capacity,
            now,
            seen,
            stored,
            stored_use: BTreeMap::new(),
            flights,
            launches,
            specs,
            callbacks,
        }
    }

    fn submit(&mut self, spec: JobSpec) -> JobId {
        let id = JobId(self.specs.len() as u64 + 1);
        let row = Row::accepted(id, &spec, None, self.now.wall);
        let over = row.blocked_by.iter().map(|dependency| dependency.on).filter(|on| !self.table.is_unfinished(*on));
        let ended = over.map(|on| (on, self.state(on))).collect();
        self.specs.push(spec);
        self.table.submit(row, &ended, self.now);
        self.advance();
        id
    }

    fn launch(&mut self, target: impl Into<JobRef>) {
        let flight = self.flights.get_mut(&target.into()).unwrap();
        if !std::mem::replace(&mut flight.launched, true) {
            let attempt = flight.attempt;
            let process = ProcessId { pid: 1, start_ticks: 0 };
            assert!(self.launches.insert((attempt.job, attempt.number)), "{attempt:?} ran twice");
            let name = WorkerName(attempt.job.member.unwrap_or(0).into());
            self.table.assign(attempt, WorkerId { name, boot: String::new(), process, cgroup: None }, self.now);
            self.advance();
        }
    }

    fn end(&mut self, target: impl Into<JobRef>, end: End) {
        let target = target.into();
        let ran = !matches!(end, End::NeverStarted { .. });
        if ran {
            self.launch(target);
        }
        let flight = self.flights.remove(&target).unwrap();
        if !ran {
            self.launches.remove(&(target, flight.attempt.number));
        }
        let stop = (ran && flight.terminated).then_some(Stop::Cancelled);
        self.table.finish(flight.attempt, &Outcome { stop, ..Outcome::new(end, self.now.wall) }, self.now);
        self.advance();
    }

    fn exit(&mut self, target: impl Into<JobRef>, code: i32) {
        self.end(target, End::Exited(code));
    }

    fn cancel(&mut self, target: impl Into<JobRef>) {
        self.table.cancel(target.into(), Cancel::default(), self.now);
        self.advance();
    }

    fn pause(&mut self, paused: bool) {
        self.operate(Operation::Pause { paused, at: None });
    }

    fn operate(&mut self, operation: Operation) {
        let _ = operation.apply(None, &mut self.table, self.now);
        self.advance();
    }

    fn wait(&mut self, seconds: u64) {
        self.now.uptime += Duration::from_secs(seconds);
        self.now.wall = self.now.wall.plus(Duration::from_secs(seconds));
        self.advance();
    }

    fn restart(&mut self) {
        self.flights.retain(|_, flight| flight.launched);
        self.seen = self.stored.clone();
        let shares =
            Shares::new(self.table.shares.caps, PastUse { recent: self.stored_use.clone(), ..PastUse::default() });
        self.table = Table::new(self.capacity.clone(), Arc::clone(&self.table.sites.cluster), shares);
        let mut jobs = Vec::new();
        for whole in self.stored.values().filter(|row| row.job.member.is_none() && !row.job.state.is_final()) {
            let members = self.stored.range(whole.job.id.member(0)..=whole.job.id.member(u32::MAX));
            let mut job = StoredJob::new(whole.clone()).unwrap();
            for (_, row) in members {
                job.add_member(row.clone());
            }
            jobs.push(job);
        }
        StoredJob::drop_met_dependencies(&mut jobs);
        for job in jobs {
            self.table.recover(job, self.now);
        }
        let adopted = self.table.effects.iter().filter(|effect| matches!(effect, Effect::Adopt(..))).count();
        assert_eq!(adopted, self.flights.len());
        self.advance();
    }

    fn advance(&mut self) {
        for effect in self.table.advance(self.now) {
            match effect {
                Effect::Changed { row, store } => self.record(Arc::unwrap_or_clone(row), store),
                Effect::StorePaused(_)
                | Effect::StorePlannedPause(_)
                | Effect::SetTimeLimit(..)
                | Effect::TellEnd(_)
                | Effect::Recall(_) => {}
                Effect::StoreUse(recent) => self.stored_use = recent,
                Effect::Start(attempt) => self.start(attempt),
                Effect::Adopt(attempt, _) => assert_eq!(self.flights[&attempt.job].attempt, attempt),
                Effect::Terminate(attempt, _) => {
                    self.flights.entry(attempt.job).and_modify(|flight| flight.terminated = true);
                }
                Effect::Callback(_, status) => self.callbacks.push(status),
            }
        }
        self.check();
    }

    fn record(&mut self, row: Row, store: bool) {
        let target = row.job.reference();
        if let Some(before) = self.seen.get(&target).filter(|before| before.job.state.is_final()) {
            assert_eq!(before.job.state, row.job.state, "{target} was final");
        }
        if row.job.state.is_final() {
            let is_part = |flight: &JobRef| *flight == target || JobRef::from(flight.id) == target;
            assert!(store && !self.flights.keys().any(is_part), "{target} is final too soon");
            assert!(row.job.members.is_none_or(|counts| counts.finished() == counts.total()));
        }
        // A tenant inherits what its host held.
        if let (Some(flight), Some(run)) = (self.flights.get_mut(&target), &row.run) {
            flight.grant = run.grant.clone();
        }
        if store {
            self.stored.insert(target, row.clone());
        }
        self.seen.insert(target, row);
    }

    fn start(&mut self, attempt: AttemptId) {
        let target = attempt.job;
        let spec = &self.specs[attempt.job.id.0 as usize - 1];
        assert!(!self.table.paused && !self.state(target.id).is_final());
        assert!(spec.after.iter().all(|&on| self.state(on) == JobState::Succeeded), "{target} started early");
        assert!(spec.after_any.iter().all(|&on| self.state(on).is_final()), "{target} started early");
        let siblings = self.flights.keys().filter(|other| other.id == target.id).count() as u32;
        match &spec.layout {
            Layout::Array(array) => assert!(array.cap().is_none_or(|cap| siblings < cap)),
            Layout::Serial => {
                let mut earlier = (0..target.member.unwrap()).map(|index| self.state(target.id.member(index)));
                assert!(earlier.all(|state| state == JobState::Succeeded), "{target} started out of turn");
            }
            _ => {}
        }
        assert_eq!(self.seen[&target.id.into()].hold, None, "{target} was held");
        let InFlight { grant, host, .. } = self.seen[&target].run.clone().unwrap();
        assert_eq!(host.is_some(), spec.pool.is_some());
        if let Some(host) = host {
            let is_tenant = |other: &JobRef| self.seen[other].run.as_ref().is_some_and(|run| run.host == Some(host));
            assert!(
                self.state(host) == JobState::Running && !self.flights.keys().any(is_tenant),
                "{host} was not vacant"
            );
            let (wanted, has) = (&spec.task_of(target.member).unwrap().resources, self.job(host));
            let gpus = wanted.wanted_gpus().map_or(0, GpuRequest::devices);
            assert!(gpus <= has.gpus.len() && wanted.cpus <= has.resources.cpus.max(1.into()), "{host} is too small");
        }
        if self.seen[&target].job.nodes > 1 {
            let is_unplaced = |other: &JobRef| self.job(*other).nodes > 1 && self.state(*other) == JobState::Pending;
            assert!(self.table.sites.cluster.is_connected() && !self.flights.keys().any(is_unplaced));
        }
        let overlapped = self.flights.insert(target, Flight { attempt, grant, launched: false, terminated: false });
        assert!(overlapped.is_none(), "two attempts of {target} overlap");
    }

    fn check(&self) {
        let grants = || self.flights.values().map(|flight| &flight.grant);
        assert!(grants().map(|grant| grant.cpus.millis()).sum::<u64>() <= self.capacity.cpus.millis());
        assert!(grants().map(|grant| grant.memory).sum::<u64>() <= self.capacity.memory);
        for gpu in &self.capacity.gpus {
            let shares = grants().filter(|grant| grant.gpus.contains(&gpu.id)).map(|grant| grant.gpu_share.millis());
            assert!(shares.sum::<u64>() <= 1000, "GPU {} was given twice", gpu.id);
        }
        let mut ledger = Ledger::new(self.capacity.clone());
        let uncleared = &self.table.clearance.waiting;
        for grant in grants().chain(uncleared.keys().map(|attempt| &self.table.grants[&attempt.job])) {
            ledger.hold(grant);
        }
        ledger.withheld.clone_from(&self.table.ledger.withheld);
        assert_eq!((&self.table.ledger, self.table.running()), (&ledger, self.flights.len() + uncleared.len()));
        self.check_sharing();

        for id in self.table.unfinished() {
            let runs = self.flights.keys().any(|flight| flight.id == id);
            assert!(runs || self.job(id).reason.is_some(), "{id} waits, and does not say why");
        }
        for live in self.table.jobs.values() {
            let runs = |member: &Member| member.run.as_ref().is_some_and(|run| !run.is_following);
            assert!(live.members.iter().filter(|(_, member)| runs(member)).map(|(index, _)| index).eq(&live.running));
        }

        if self.flights.is_empty() && !self.table.paused && self.capacity.gpus.iter().all(|gpu| gpu.uuid.is_none()) {
            // An idle machine is right only if each job waits for a timer, or for another job.
            for id in self.table.unfinished() {
                let blocked = self.seen[&id.into()].blocked_by.iter().any(|waits| self.table.is_unfinished(waits.on));
                let backs_off = self.seen.values().any(|row| row.job.id == id && row.job.retry_at.is_some());
                let fits = self.capacity.could_hold(&self.job(id).resources);
                let needs_more = self.specs[id.0 as usize - 1].pool.is_some() || self.seen[&id.into()].hold.is_some();
                let other_has_begun = self.table.jobs.iter().any(|(other, live)| *other != id && live.must_finish());
                let waits_for_turn = self.table.jobs[&id].has_auxiliaries && other_has_begun;
                assert!(
                    blocked
                        || self.table.lacks_disk()
                        || waits_for_turn
                        || needs_more
                        || !fits
                        || (backs_off && self.table.next_timer().is_some()),
                    "{id} could run"
                );
            }
        }
    }

    fn job(&self, target: impl Into<JobRef>) -> Job {
        let target = target.into();
        let whole = &self.seen[&target.id.into()];
        let find = |target| self.seen.get(&target).map(|row| row.job.clone());
        let job = find(target).or_else(|| whole.untouched_member(target.member?)).unwrap();
        with_reason(job, whole, &self.table.queue_state(), find)
    }

    fn state(&self, target: impl Into<JobRef>) -> JobState {
        self.job(target).state
    }

    fn reason(&self, target: impl Into<JobRef>) -> String {
        self.job(target).reason.unwrap()
    }

    /// What is in flight, as in `1 2.0 2.1`.
    fn running(&self) -> String {
        self.flights.keys().map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }

    fn gpus(&self) -> Vec<String> {
        self.flights.values().map(|flight| flight.grant.gpus.join(",")).collect()
    }
}
