//! A random history: calls, exits, deaths, hangs, store errors and restarts in any order, and then a quiet end.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use headlet::{
    AutostopChange, AutostopRule, Environment, Filter, JobId, JobRef, JobSpec, JobState, Layout, Listing, Result,
    ServiceSpec, UpdateMode, WaitFor,
};
use tokio::sync::oneshot::Receiver;
use tokio::sync::oneshot::error::TryRecvError;

use super::machine::{Hang, Sabotage};
use super::world::World;

const CPUS: u32 = 8;
const STEPS: usize = 50;
const NAMES: [&str; 2] = ["pool", "web"];

pub fn job() -> JobSpec {
    let mut spec = JobSpec::shell("true").cwd("/");
    spec.base_env = Some(Environment::default());
    spec
}

pub fn pool() -> ServiceSpec {
    ServiceSpec::pool(job().each_task(|task| task.run = None))
}

pub fn autostop_after(seconds: u64) -> AutostopChange {
    let mut rule = AutostopRule::after(Duration::from_secs(seconds));
    rule.wait_for = WaitFor::Jobs;
    rule.stop_command = Some("poweroff".into());
    AutostopChange::Set(rule)
}

/// What the agent has acknowledged.
#[derive(Debug)]
enum Acknowledged {
    Job { id: JobId, key: u8 },
    Cancel(JobId),
    Other,
}

struct History {
    world: World,
    random: Rng,
    calls: Vec<Receiver<Result<Acknowledged>>>,
    jobs: BTreeMap<u8, JobId>,
    /// What was first submitted with each key.
    specs: BTreeMap<u8, JobSpec>,
    trace: Vec<String>,
    is_shown: bool,
    /// A second change would let jobs in again, even once the stop command runs.
    autostop_changes: u32,
    faults: usize,
}

pub struct Played {
    /// All that happened.
    pub trace: Vec<String>,
    /// The queries that failed, the workers and agents that were killed, and the hangs.
    pub faults: usize,
    /// The tasks that started as part of a lease.
    pub followers: usize,
}

/// Panics at a broken promise.
pub fn play(seed: u64, sabotage: Option<Sabotage>, is_shown: bool) -> Played {
    // The agent names workers and requests from this.
    fastrand::seed(seed);
    let world = World::new(CPUS);
    world.machine().sabotage = sabotage;
    let (calls, jobs, trace) = Default::default();
    let mut history = History {
        world,
        random: Rng::with_seed(seed),
        calls,
        jobs,
        specs: BTreeMap::new(),
        trace,
        is_shown,
        autostop_changes: 0,
        faults: 0,
    };
    if seed % 8 == 2 {
        history.begin_with_leases();
    }
    for _ in 0..STEPS {
        let step = history.step();
        // Otherwise the next step races with this one.
        if history.random.u8(..4) > 0 {
            history.world.think();
        }
        history.note(step);
        history.check();
    }
    history.end();
    let followers = history.world.machine().followers_started;
    Played { trace: history.trace, faults: history.faults, followers }
}

impl History {
    fn note(&mut self, what: impl std::fmt::Display) {
        let running = Vec::from_iter(self.world.machine().trees().map(|(pid, tree)| format!("{pid}:{}", tree.task.id)));
        let line = format!("{what}  [{}]", running.join(" "));
        if self.is_shown {
            println!("{line}");
        }
        self.trace.push(line);
    }

    fn call<T: 'static>(&mut self, call: impl AsyncFnOnce(headlet::Agent) -> Result<T> + 'static) {
        self.calls.push(self.world.call(async |agent| call(agent).await.map(|_| Acknowledged::Other)));
    }

    fn some_job(&mut self) -> Option<JobId> {
        self.random.choice(self.jobs.values().copied())
    }

    /// Otherwise no array would get far enough to count as short.
    fn begin_with_leases(&mut self) {
        let array = job().cpus(3u32).array("0-29".parse().unwrap()).retries(self.random.u32(0..2));
        let id = self.world.ask(async |agent| agent.submit(array).await).unwrap().id;
        self.jobs.insert(u8::MAX, id);
        for _ in 0..self.random.u8(2..5) {
            self.world.settle();
            let busy = Vec::from_iter(self.world.machine().trees().map(|(pid, _)| pid));
            for pid in busy {
                self.world.exit(pid, 0);
            }
        }
    }

    fn step(&mut self) -> String {
        let worker = self.random.choice(Vec::from_iter(self.world.machine().workers.keys().copied())).unwrap_or(0);
        let busy = self.random.choice(Vec::from_iter(self.world.machine().trees().map(|(pid, _)| pid))).unwrap_or(0);
        match self.random.u8(..106) {
            0..12 => self.submit(),
            12..17 => self.cancel(),
            17..25 => self.ask_something_else(),
            25..37 => {
                self.world.settle();
                "everything is delivered".into()
            }
            37..52 => format!("a query is served: {}", self.world.serve_query()),
            52..57 => {
                let has_failed = self.world.fail_query();
                self.faults += usize::from(has_failed);
                format!("a query fails: {has_failed}")
            }
            57..63 => format!("orders and news are delivered: {}", self.world.deliver()),
            63..68 => format!("{worker} takes an order: {}", self.world.machine().take_order(worker)),
            68 => {
                let gives_back = self.random.bool();
                if let Some(slow) = self.world.machine().workers.get_mut(&busy) {
                    if gives_back { slow.give_back() } else { slow.tell_of_its_task() }
                }
                format!("{busy} is slow; it gives back its lease: {gives_back}")
            }
            69..72 => format!("{worker} is heard: {}", self.world.machine().send_news(worker)),
            72..84 => {
                let code = self.random.i32(0..2);
                self.world.exit(busy, code);
                format!("{busy} exits with {code}")
            }
            84..89 => {
                let has_spawner = self.random.bool();
                self.faults += usize::from(self.world.machine().workers.get(&worker).is_some_and(|it| it.is_alive));
                self.world.machine().kill_worker(worker, has_spawner);
                format!("{worker} is killed; its spawner lives: {has_spawner}")
            }
            89..93 => {
                let time = Duration::from_millis(self.random.u64(..3000));
                self.world.wait(time);
                format!("{time:?} pass")
            }
            93..95 => {
                let mut machine = self.world.machine();
                machine.cannot_fork = self.random.bool();
                machine.probes_fail = self.random.bool();
                machine.has_no_descriptors = self.random.bool();
                let failing = [machine.cannot_fork, machine.probes_fail, machine.has_no_descriptors];
                format!("forks, probes and sockets fail: {failing:?}")
            }
            95..100 => self.restart(busy),
            _ => self.hang(busy),
        }
    }

    fn hang(&mut self, busy: i32) -> String {
        self.faults += 1;
        match self.random.u8(..7) {
            0..3 => {
                let hang = if self.random.bool() { Hang::Stopped } else { Hang::Stuck };
                format!("{busy} is {hang:?}: {}", self.world.machine().hang(busy, hang))
            }
            3 => {
                self.world.machine().stopped_balancers.insert("web".into());
                "the balancer is stopped".into()
            }
            4 | 5 => {
                self.world.machine().cleanups_hang = true;
                "clean-ups never end".into()
            }
            _ => {
                for _ in 0..4 {
                    self.world.deliver();
                    self.world.wait(Duration::from_secs(5));
                }
                "the store is silent for 20 s".into()
            }
        }
    }

    /// Whatever hangs, another job runs meanwhile, and a forced cancel frees what the hung ones hold.
    fn get_out_of_hangs(&mut self) {
        self.world.machine().cleanups_hang = false;
        self.world.settle();
        let hung = self.world.machine().hung_jobs();
        if hung.is_empty() {
            return;
        }
        let other = self.world.ask(async |agent| agent.submit(job().cpus(0u32)).await).unwrap().id;
        self.run_until("a job has run beside those that hang", |world| world.stored(other).state.is_final());
        assert_eq!(self.world.stored(other).state, JobState::Succeeded);

        let jobs = hung.clone();
        self.call(async move |agent| agent.cancel_many(jobs, Some(Duration::ZERO)).await);
        for _ in 0..29 {
            self.world.wait(Duration::from_millis(500));
            self.world.settle();
            self.world.obey();
        }
        self.world.settle();
        self.note(format_args!("{hung:?} were cancelled by force"));
        for id in hung {
            assert!(self.world.stored(id).state.is_final(), "job {id} has outlasted a forced cancel");
        }
    }

    fn submit(&mut self) -> String {
        let key = self.random.u8(..16);
        let mut spec =
            job().cpus(self.random.u32(0..=2)).retries(self.random.u32(0..2)).idempotency_key(key.to_string());
        let shape = self.random.u8(..12);
        match shape {
            0 => spec = spec.array("0-2%2".parse().unwrap()),
            1 | 2 => {
                spec.tasks.push(spec.tasks[0].clone());
                spec.layout = if shape == 1 { Layout::Serial } else { Layout::Parallel };
            }
            3 => spec = spec.gpus(self.random.u32(1..=2)),
            4 => {
                spec.after.extend(self.some_job().map(JobRef::from));
                spec.after_any.extend(self.some_job().map(JobRef::from));
            }
            5 => spec.tasks[0].cleanup = Some("tidy".into()),
            6 => spec.tasks[0].event_callback = Some("tell".into()),
            7..10 => spec = spec.cpus(1u32).pool("pool"),
            _ => {}
        }
        // Most are true repeats, and the rest must be refused.
        if self.random.u8(..4) > 0 {
            spec = self.specs.entry(key).or_insert(spec).clone();
        }
        self.calls
            .push(self.world.call(async move |agent| Ok(Acknowledged::Job { id: agent.submit(spec).await?.id, key })));
        format!("submit with key {key} and shape {shape}")
    }

    fn cancel(&mut self) -> String {
        let Some(id) = self.some_job() else { return "nothing to cancel".into() };
        if self.jobs.get(&u8::MAX) == Some(&id) && self.random.u8(..4) > 0 {
            let element = id.member(self.random.u32(4..24));
            self.call(async move |agent| agent.cancel(element).await);
            return format!("cancel {element}");
        }
        self.calls.push(self.world.call(async move |agent| agent.cancel(id).await.map(|_| Acknowledged::Cancel(id))));
        format!("cancel {id}")
    }

    fn ask_something_else(&mut self) -> String {
        let name = NAMES[self.random.usize(..2)];
        let mut spec = if name == "pool" { pool() } else { ServiceSpec::service(job()) };
        spec.scaling.min = self.random.u32(0..=2);
        spec.scaling.max = 2;
        spec.scaling.target_per_replica = Some(1.0);
        spec.scaling.upscale_delay = Duration::from_secs(1);
        spec.scaling.downscale_delay = Duration::from_secs(2);
        let choice = self.random.u8(..13);
        let count = self.random.choice([None, Some(1), Some(2)]).flatten();
        let flag = self.random.bool();
        match choice {
            0..5 => self.call(async move |agent| agent.serve(name, spec).await),
            5..7 => self.call(async move |agent| agent.update_service(name, spec, UpdateMode::Rolling).await),
            7 => self.call(async move |agent| agent.take_down(name, flag).await),
            8 => self.call(async move |agent| agent.set_paused(flag).await),
            9 => {
                self.autostop_changes += 1;
                self.call(async |agent| agent.set_autostop(autostop_after(1), None).await);
            }
            10 => self.call(async move |agent| agent.scale_service(name, count).await),
            _ => self.call(async |agent| agent.request::<()>("work", &()).await?.await),
        }
        format!("call {choice} about {name} with {flag}")
    }

    /// What was on its way to the store or to a worker may or may not arrive.
    fn restart(&mut self, busy: i32) -> String {
        let [commits, delivers, exits, reboots] = [2, 2, 2, 6].map(|one_in| self.random.u8(..one_in) == 0);
        if commits {
            self.world.serve_query();
        }
        if delivers {
            self.world.deliver();
        }
        self.world.kill_agent();
        self.faults += 1;
        self.check_nothing_is_lost();
        self.check();
        if exits {
            self.world.exit(busy, 0);
        }
        if reboots {
            self.world.machine().reboot();
        }
        self.world.start_agent();
        format!("the agent is killed; commits {commits}, delivers {delivers}, {busy} exits {exits}, reboots {reboots}")
    }

    fn check(&mut self) {
        for mut call in std::mem::take(&mut self.calls) {
            let answer = match call.try_recv() {
                Ok(answer) => answer,
                Err(TryRecvError::Closed) => continue,
                Err(TryRecvError::Empty) => {
                    self.calls.push(call);
                    continue;
                }
            };
            match answer {
                Ok(Acknowledged::Job { id, key }) => {
                    assert_eq!(*self.jobs.entry(key).or_insert(id), id, "one key has made two jobs");
                    assert!(
                        self.world.database.job(id.into()).is_ok(),
                        "job {id} was acknowledged before it was stored"
                    );
                }
                Ok(Acknowledged::Cancel(id)) => {
                    let runs = self.world.machine().trees().any(|(_, tree)| tree.job().is_some_and(|job| job.id == id));
                    assert!(!runs, "the cancel of {id} has returned, and it has processes");
                }
                Ok(Acknowledged::Other) | Err(_) => {}
            }
            self.note(format_args!("  answered: {answer:?}"));
        }
        self.world.check();
        let machine = self.world.machine();
        let is_stopping = self.autostop_changes == 1
            && machine.trees().any(|(_, tree)| tree.variable("HEADLET_HOOK_EVENT").is_some());
        assert!(!is_stopping || machine.trees().all(|(_, tree)| tree.job().is_none()), "a busy machine is stopped");
    }

    fn check_nothing_is_lost(&self) {
        for &id in self.jobs.values() {
            assert!(self.world.database.job(id.into()).is_ok(), "job {id} was acknowledged, and is lost");
        }
    }

    /// Lets tasks end until `is_done`. Replicas end only when they are told to.
    fn run_until(&mut self, what: &str, is_done: impl Fn(&mut World) -> bool) {
        for round in 0..200 {
            self.world.settle();
            self.check();
            let machine = self.world.machine();
            let ending = machine
                .watched_trees()
                .filter(|(pid, tree)| machine.workers[pid].hang.is_none() && (tree.was_forced || !tree.never_ends))
                .filter(|(_, tree)| tree.was_told_to_end || tree.variable("HEADLET_SERVICE").is_none());
            let ending = Vec::from_iter(ending.map(|(pid, _)| pid));
            drop(machine);
            if ending.is_empty() && is_done(&mut self.world) {
                return;
            }
            for &pid in &ending {
                self.world.exit(pid, 0);
            }
            self.world.wait(Duration::from_millis(if ending.is_empty() { 500 + 100 * round } else { 1 }));
            self.note(what);
        }
        let unfinished = self.world.ask(async |agent| agent.list(Listing::of(Filter::Unfinished)).await).unwrap().jobs;
        let unfinished = Vec::from_iter(unfinished.iter().map(|job| (job.id.0, job.state, &job.reason)));
        panic!("never: {what}\n{unfinished:?}\n{:?}", self.world.ask(async |agent| agent.services().await));
    }

    /// Once nothing fails any more, whatever could run does, and nothing is left.
    fn end(&mut self) {
        self.world.machine().cannot_fork = false;
        self.world.machine().probes_fail = false;
        self.world.machine().has_no_descriptors = false;
        self.world.wait(Duration::from_secs(1));
        self.autostop_changes += 1;
        self.world.ask(async |agent| agent.set_autostop(AutostopChange::Off, None).await).unwrap();
        self.call(async |agent| agent.set_paused(false).await);
        self.get_out_of_hangs();
        for (_, tree) in self.world.machine().watched_trees() {
            let is_cancelling = tree.job().is_some_and(|job| self.world.stored(job).state == JobState::Cancelling);
            assert!(!is_cancelling || tree.was_told_to_end, "{} was not told to end", tree.task.id);
        }
        self.run_until("what can run has run", |world| {
            let services = world.ask(async |agent| agent.services().await).unwrap();
            let has_pool = services.iter().any(|service| service.name == "pool" && !service.given_up);
            let unfinished = world.database.jobs(Filter::Unfinished, JobId(0), 100).unwrap();
            let waits_for_pool = !has_pool && unfinished.iter().any(|job| job.pool().is_some());
            services.iter().all(|service| service.settled || service.given_up)
                && (waits_for_pool || unfinished.iter().all(|job| job.service().is_some()))
        });
        for name in NAMES {
            self.call(async move |agent| agent.take_down(name, true).await);
        }
        self.run_until("everything is over", |world| {
            let info = world.ask(async |agent| agent.info().await).unwrap();
            let in_use =
                info.executor.lanes.iter().map(|lane| lane.using.busy + lane.using.bursting + lane.using.waiting);
            info.load.unfinished == 0
                && in_use.sum::<usize>() == 0
                && world.ask(async |agent| agent.services().await).unwrap().is_empty()
        });

        self.check();
        self.check_nothing_is_lost();
        let info = self.world.ask(async |agent| agent.info().await).unwrap();
        assert_eq!((info.load.free_cpus, info.load.free_gpus), (CPUS.into(), 2.into()));
        assert!(self.calls.is_empty(), "a call was never answered");
        assert_eq!(self.world.machine().trees().count(), 0, "processes are left");
        assert!(self.world.machine().balancers.is_empty(), "a balancer is left");
        for whole in self.world.database.jobs(Filter::All, JobId(0), 1000).unwrap() {
            assert!(whole.state.is_final(), "job {} is stored as {}", whole.id, whole.state);
            let members = self.world.database.members(whole.id, 0, 100).unwrap();
            for job in members.iter().chain([&whole]).filter(|job| job.members.is_none()) {
                let has_succeeded = self.world.machine().succeeded.contains(&job.reference());
                let has_run = self.world.machine().started.iter().any(|attempt| attempt.job == job.reference());
                assert!(job.state != JobState::Failed || has_run, "{} failed, and never ran", job.reference());
                assert!(!job.attempts.is_empty() || !has_run, "{} ran, and has no attempt", job.reference());
                assert!(job.state != JobState::Succeeded || has_succeeded, "{} did not succeed", job.reference());
            }
        }
    }
}
