//! Services in a simulated machine, where every step is carried out at the next tick.

use proptest::prelude::*;

use super::*;
use crate::model::job::{Job, JobState};
use crate::model::spec::JobSpec;

const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Machine {
    slots: usize,
    running: Vec<JobId>,
    requests: u64,
    has_waiting: bool,
}

impl World for Machine {
    fn room(&self, _: &ServiceSpec, instead_of: &[JobId]) -> Room {
        match (self.running.len() + 1).saturating_sub(self.slots) {
            0 => Room::Now,
            lacking if lacking <= instead_of.len() => Room::InPlace,
            _ => Room::Later,
        }
    }

    fn is_waiting(&self, job: JobId) -> bool {
        !self.running.contains(&job)
    }

    fn demand(&self) -> u64 {
        self.requests
    }

    fn has_waiting_requests(&self) -> bool {
        self.has_waiting
    }

    fn vacated(&self) -> Vec<JobId> {
        Vec::new()
    }

    fn is_in_the_way(&self, _: JobId) -> bool {
        false
    }

    fn is_busy(&self, _: JobId) -> bool {
        false
    }
}

struct Trial {
    service: Service,
    machine: Machine,
    now: Now,
    steps: Vec<ServiceStep>,
    /// Who was serving after each tick, by version.
    history: Vec<Vec<u32>>,
}

/// A version whose probe's path says whether it works.
fn version(replicas: u32, works: bool) -> Version {
    let mut spec = ServiceSpec::service(JobSpec::shell("serve")).replicas(replicas);
    spec.probe.path = format!("/{works}");
    spec.probe.initial_delay = Duration::from_secs(1);
    Version { spec: spec.into(), snapshot: None, own_scaling: None }
}

impl Trial {
    fn of(first: Version, slots: usize) -> Self {
        let now = Now { wall: Timestamp::from_micros(1 << 50), uptime: Duration::ZERO, slept: Duration::ZERO };
        let service = Service::new("s".into(), "i".into(), None, first, now);
        let machine = Machine { slots, ..Machine::default() };
        let mut trial = Self { service, machine, now, steps: Vec::new(), history: Vec::new() };
        trial.run(30);
        trial.history.clear();
        trial
    }

    fn report(&mut self, id: u32, state: JobState) {
        let job = Job { id: JobId(id.into()), state, ..Job::default() };
        self.machine.running.retain(|running| *running != job.id);
        self.machine.running.extend((state == JobState::Running).then_some(job.id));
        self.service.learn(id, ReplicaEvent::Job(job.into()), self.now);
    }

    fn tick(&mut self) {
        self.now.uptime += TICK;
        self.now.wall = self.now.wall.plus(TICK);
        for step in std::mem::take(&mut self.steps) {
            match step {
                ServiceStep::Launch(id) if self.machine.running.contains(&JobId(id.into())) => {}
                ServiceStep::Launch(id) => self.report(id, JobState::Pending),
                ServiceStep::Probe(id) => {
                    let works = self.service.replica(id).is_some_and(|one| one.probe.as_ref().unwrap().path == "/true");
                    self.service.learn(id, ReplicaEvent::Probed(works.then_some(()).ok_or("503".into())), self.now);
                }
                ServiceStep::Drain(id, _) => self.service.learn(id, ReplicaEvent::Drained, self.now),
                ServiceStep::Cancel(job) => self.report(job.0 as u32, JobState::Cancelled),
                ServiceStep::HandOver(_) => panic!("nothing is vacated"),
                ServiceStep::Open(_) | ServiceStep::Close(_) => panic!("{step:?} is for pools"),
            }
        }
        for replica in self.service.replicas.clone() {
            // The news of a start comes a tick late, and so after that of the end which made room for it.
            let job = JobId(replica.id.into());
            match replica.state {
                ReplicaState::Pending if self.machine.running.contains(&job) => {
                    self.report(replica.id, JobState::Running)
                }
                ReplicaState::Pending if self.machine.running.len() < self.machine.slots => {
                    self.machine.running.push(job)
                }
                _ => {}
            }
        }
        self.steps = self.service.advance(&self.machine, self.now);
        assert!(self.service.next_due().is_none_or(|due| due > self.now.uptime), "a timer that is due would spin");
        self.history.push(self.service.serving().map(|replica| replica.version).collect());
    }

    fn run(&mut self, seconds: u32) -> ServiceStatus {
        for _ in 0..seconds * 10 {
            self.tick();
        }
        self.service.status(|_| None)
    }

    fn restart_agent(&mut self) {
        self.service = rmp_serde::from_slice(&rmp_serde::to_vec_named(&self.service).unwrap()).unwrap();
        self.steps.clear();
    }

    fn fewest_serving(&self) -> usize {
        self.history.iter().map(Vec::len).min().unwrap()
    }

    fn mixed_versions(&self) -> bool {
        self.history.iter().any(|versions| versions.iter().any(|version| *version != versions[0]))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), ..Default::default() })]

    /// Whatever the sizes, the room and the moment at which the agent dies.
    #[test]
    fn an_update_ends_with_a_version_that_works_and_costs_a_replica_only_for_want_of_room(
        (before, after, extra) in (1..5u32, 1..5u32, 0..6usize), works: bool, at_once: bool, crash_at in 0..40u32,
    ) {
        let slots = before.max(after) as usize + extra;
        let mut trial = Trial::of(version(before, true), slots);
        trial.service.update(2, version(after, works), if at_once { UpdateMode::BlueGreen } else { UpdateMode::Rolling });
        for _ in 0..crash_at { trial.tick(); }
        trial.restart_agent();
        let status = trial.run(60);

        let (version, count) = if works { (2, after) } else { (1, before) };
        prop_assert!(status.settled, "{status:?}");
        prop_assert_eq!((status.version, status.ready, status.reason.is_some()), (version, count, !works));
        let has_room = slots >= (before + if at_once { after } else { 1 }) as usize;
        prop_assert!(trial.fewest_serving() + usize::from(!has_room) >= before.min(after) as usize, "{:?}", trial.history);
        prop_assert!(!(at_once && has_room && trial.mixed_versions()));
    }
}

#[test]
fn a_service_that_keeps_failing_gives_up_until_it_is_updated() {
    let mut trial = Trial::of(version(2, false), 4);
    let status = trial.run(60);
    assert_eq!((status.state, trial.service.launched, trial.service.is_live()), (ServiceState::Failed, 8, false));
    assert!(status.reason.unwrap().contains("was not ready within 1s: 503"));
    trial.service.update(2, version(2, true), UpdateMode::Rolling);
    assert!(trial.run(5).settled);
}

#[test]
fn deaths_that_are_far_apart_never_add_up() {
    let mut trial = Trial::of(version(1, true), 1);
    for _ in 0..20 {
        trial.report(trial.service.launched, JobState::Failed);
        assert!(trial.run(65).settled);
    }
}

#[test]
fn the_size_follows_the_rate_after_each_delay() {
    let mut spec = ServiceSpec::clone(&version(1, true).spec);
    let upscale_delay = Duration::from_secs(10);
    let downscale_delay = Duration::from_secs(40);
    spec.scaling = Scaling { min: 0, max: 3, spare: 0, target_per_replica: Some(10.0), upscale_delay, downscale_delay };
    let mut trial = Trial::of(Version { spec: spec.into(), snapshot: None, own_scaling: None }, 8);
    let mut after = |seconds, each_tick| {
        for _ in 0..seconds * 10 {
            trial.machine.requests += each_tick;
            trial.tick();
        }
        trial.service.target()
    };
    assert_eq!([after(5, 0), after(2, 1), after(8, 9), after(10, 9), after(35, 0), after(20, 0)], [0, 1, 1, 3, 3, 0]);
}

#[test]
fn a_failing_update_costs_one_replica_even_if_other_jobs_take_its_room() {
    let mut trial = Trial::of(version(3, true), 3);
    trial.service.update(2, version(3, false), UpdateMode::Rolling);
    for _ in 0..300 {
        trial.tick();
        // What no replica is waiting for goes to a long job.
        if trial.service.replicas.iter().all(|replica| replica.state != ReplicaState::Pending) {
            trial.machine.slots = trial.machine.running.len();
        }
    }
    assert_eq!(trial.fewest_serving(), 2);
    trial.machine.slots = 3;
    let status = trial.run(30);
    assert_eq!((status.version, status.settled), (1, true));
}

#[test]
fn a_blue_green_version_that_is_overtaken_never_serves() {
    let mut trial = Trial::of(version(2, true), 6);
    trial.service.update(2, version(2, true), UpdateMode::BlueGreen);
    trial.tick();
    trial.report(3, JobState::Running);
    trial.service.learn(3, ReplicaEvent::Probed(Ok(())), trial.now);
    trial.steps.retain(|step| *step != ServiceStep::Launch(3));
    trial.service.update(3, version(2, true), UpdateMode::BlueGreen);
    assert!(trial.run(10).settled);
    assert!(!trial.history.concat().contains(&2), "{:?}", trial.history);
}

#[test]
fn the_last_replica_that_serves_waits_for_other_jobs_rather_than_make_way() {
    let mut trial = Trial::of(version(2, true), 2);
    trial.service.update(2, version(2, true), UpdateMode::Rolling);
    while !trial.service.in_place {
        trial.tick();
    }
    // Another service's replica is first to the room that was made.
    trial.machine.slots = 1;
    assert!(!trial.run(30).settled);
    trial.machine.slots = 2;
    assert!(trial.run(30).settled);
    assert_eq!(trial.fewest_serving(), 1);
}

#[test]
fn an_update_has_no_gap_with_spare_replicas_or_when_more_are_called_for_than_fit() {
    let scaled = |max, spare| {
        let mut spec = ServiceSpec::clone(&version(1, true).spec);
        let upscale_delay = Duration::ZERO;
        spec.scaling = Scaling { max, spare, target_per_replica: Some(1.0), upscale_delay, ..spec.scaling };
        Version { spec: spec.into(), snapshot: None, own_scaling: None }
    };
    for (max, spare) in [(1, 1), (5, 0), (5, 1)] {
        for &mode in UpdateMode::ALL {
            let mut trial = Trial::of(scaled(max, spare), 2);
            for tick in 0..300 {
                if tick == 100 {
                    trial.service.update(2, scaled(max, spare), mode);
                }
                trial.machine.requests += 9;
                trial.tick();
            }
            assert_eq!((trial.fewest_serving(), trial.history.last()), (1, Some(&vec![2, 2])), "{max} {spare} {mode}");
        }
    }
}

#[test]
fn a_replica_that_is_lost_again_and_again_is_replaced_each_time_after_a_pause() {
    let mut trial = Trial::of(version(1, true), 1);
    for id in 1..20 {
        trial.report(id, JobState::Lost);
        trial.tick();
        assert_eq!(trial.service.replicas, []);
        assert_eq!(trial.run(2).ready, 1);
    }
}

#[test]
fn a_request_that_waits_keeps_its_replica_however_short_the_delay() {
    let mut spec = ServiceSpec::clone(&version(1, true).spec);
    spec.scaling = Scaling { min: 0, target_per_replica: Some(1.0), downscale_delay: Duration::ZERO, ..spec.scaling };
    let mut trial = Trial::of(Version { spec: spec.into(), snapshot: None, own_scaling: None }, 0);
    trial.machine.requests = 1;
    trial.machine.has_waiting = true;
    assert_eq!((trial.run(30).target, trial.service.launched), (1, 1));
    trial.machine.has_waiting = false;
    assert_eq!(trial.run(5).target, 0);
}

#[test]
fn a_scale_during_an_update_that_fails_holds_for_the_version_that_goes_on() {
    let mut trial = Trial::of(version(1, true), 4);
    trial.service.update(2, version(1, false), UpdateMode::Rolling);
    trial.service.scale(&version(1, false), Some(3)).unwrap();
    let status = trial.run(60);
    assert_eq!((status.version, status.ready, status.scaled_to), (1, 3, Some(3)));
}
