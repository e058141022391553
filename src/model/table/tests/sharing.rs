//! Fair shares, caps, preemption, and GPUs that others use.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::table::clearance::Awaited;

impl World {
    pub(super) fn capped(mut self, gpus: u32, jobs: u64) -> Self {
        self.table.shares.caps = Caps { gpus: Some(gpus.into()), jobs: Some(jobs), ..Caps::default() };
        self
    }

    /// As if the driver listed its GPUs.
    fn with_driver(mut self) -> Self {
        for gpu in &mut self.capacity.gpus {
            gpu.uuid = Some(gpu.id.clone());
        }
        self.restart();
        self
    }

    fn answer_check(&mut self, withheld: &[&str]) {
        let check = self.table.clearance.wanted_check().unwrap_or(0);
        let withheld = withheld.iter().map(|&id| (id.into(), "used by pid 7".into())).collect();
        self.table.withhold_gpus(check, withheld, self.now);
        self.advance();
        self.advance();
    }

    fn spec_of(&self, job: JobRef) -> &JobSpec {
        &self.specs[job.id.0 as usize - 1]
    }

    fn told_to_end(&self) -> Vec<u64> {
        self.flights.iter().filter(|(_, flight)| flight.terminated).map(|(job, _)| job.id.0).collect()
    }

    /// These hold after every event of every history.
    pub(super) fn check_sharing(&self) {
        let caps = self.table.shares.caps;
        for (user, has) in self.table.shares.holdings() {
            let own = || {
                self.table
                    .grants
                    .iter()
                    .filter(move |(job, _)| self.spec_of(**job).owner.as_ref().is_some_and(|owner| owner.key() == user))
            };
            let firm = || own().filter(|(job, _)| !self.spec_of(**job).preemptible);
            let gpus: u64 = firm().map(|(_, grant)| grant.gpu_millis()).sum();
            let jobs = firm().filter(|(job, _)| self.spec_of(**job).pool.is_none()).count() as u64;
            assert_eq!((has.gpus, has.jobs, has.running), (gpus, jobs, own().count() as u64));
            assert!(caps.gpus.is_none_or(|most| gpus <= most.millis()) && caps.jobs.is_none_or(|most| jobs <= most));
        }
        for (job, _) in
            self.flights.iter().filter(|(job, flight)| flight.terminated && !self.spec_of(**job).preemptible)
        {
            assert!(self.seen[job].run.as_ref().unwrap().cancel.is_some(), "{job} was preempted");
        }
        if !self.table.paused && self.table.clearance.waiting.values().any(|awaited| *awaited == Awaited::Room) {
            assert!(!self.told_to_end().is_empty(), "an attempt waits for room that nobody is making");
        }
    }
}

#[test]
fn one_job_does_not_wait_behind_a_colleagues_forty_whatever_their_priority() {
    let mut world = World::new(2, "");
    for _ in 0..40 {
        world.submit(of(1, job().priority(i32::MAX)));
    }
    world.wait(10);
    let late = world.submit(of(2, job().cpus(2).priority(-5)));
    assert!(world.reason(JobId(3)).ends_with("by fair share user2 goes first, having used less lately"));

    world.exit(JobId(1), 0);
    assert_eq!(world.running(), "2");
    world.exit(JobId(2), 0);
    assert_eq!(world.running(), late.to_string());
}

#[test]
fn use_is_remembered_by_the_next_agent_and_fades() {
    let mut world = World::new(1, "");
    let first = world.submit(of(1, job()));
    world.wait(1000);
    world.exit(first, 0);
    world.restart();
    let turn = |world: &mut World, seconds| {
        world.pause(true);
        let ids = [1, 2].map(|uid| world.submit(of(uid, job())));
        world.pause(false);
        let winner = ids.iter().position(|id| world.running() == id.to_string()).unwrap();
        world.cancel(ids[1 - winner]);
        world.wait(seconds);
        world.exit(ids[winner], 0);
        winner + 1
    };
    assert_eq!(turn(&mut world, 1), 2);
    world.wait(10 * 24 * 3600);
    assert_eq!([turn(&mut world, 100), turn(&mut world, 1)], [2, 1]);
}

#[test]
fn a_cap_holds_back_only_its_user_and_no_preemptible_job() {
    let mut world = World::new(8, "0-3").capped(2, 3);
    world.submit(of(1, on_gpus("1")));
    let large = world.submit(of(1, on_gpus("2")));
    world.submit(of(1, on_gpus("1")));
    world.submit(of(2, on_gpus("1")));
    world.submit(of(1, on_gpus("2").preemptible()));
    assert_eq!(world.running(), "1 4 5");
    assert!(world.reason(large).contains("the cap is 2 GPUs for each user"));

    world.submit(of(2, array("0-9")));
    assert_eq!(world.running(), "1 4 5 6.0 6.1");
    assert!(world.reason(JobId(6).member(2)).contains("the cap is 3 running jobs"));
}

#[test]
fn only_as_many_give_way_as_must_and_they_use_no_retry() {
    let mut world = World::new(8, "0-3");
    let soakers = [(); 3].map(|()| world.submit(on_gpus("1").preemptible().retries(1)));
    let fits = world.submit(on_gpus("1"));
    assert_eq!((world.job(fits).gpus, world.told_to_end()), (vec!["3".into()], vec![]));

    let needs_room = world.submit(on_gpus("2"));
    assert_eq!(world.told_to_end(), [1, 2]);
    assert_eq!(world.reason(needs_room), "waiting for preemptible jobs to give way");
    let beside = world.submit(job());
    assert_eq!(world.state(beside), JobState::Running);

    // What the first one frees is not for a preemptible job to take again.
    world.exit(soakers[0], 0);
    assert_eq!(world.running(), "2 3 4 6");
    world.exit(soakers[1], 143);
    assert_eq!(world.running(), "3 4 5 6");

    world.exit(needs_room, 0);
    world.exit(soakers[0], 1);
    world.wait(1);
    assert_eq!((world.state(soakers[0]), world.job(soakers[0]).attempts.len()), (JobState::Running, 3));
    world.exit(soakers[0], 1);
    assert_eq!(world.state(soakers[0]), JobState::Failed);
}

#[test]
fn a_job_that_the_last_agent_preempted_is_queued_again_and_a_cancelled_one_is_not() {
    let mut world = World::new(2, "");
    let [preempted, cancelled] = [(); 2].map(|()| world.submit(job().preemptible()));
    world.launch(preempted);
    world.launch(cancelled);
    let large = world.submit(job().cpus(2));
    world.cancel(cancelled);
    world.cancel(large);
    world.restart();
    world.exit(preempted, 143);
    world.exit(cancelled, 143);
    assert_eq!(
        [preempted, cancelled, large].map(|id| world.state(id)),
        [JobState::Running, JobState::Cancelled, JobState::Cancelled]
    );
}

#[test]
fn a_gpu_is_checked_before_it_is_handed_out_and_no_room_is_kept_for_a_strangers() {
    let mut world = World::new(4, "0,1").with_driver();
    let first = world.submit(on_gpus("1"));
    assert_eq!((world.running(), world.job(first).started_at), (String::new(), None));
    world.answer_check(&["0"]);
    world.answer_check(&["0"]);
    assert_eq!((world.gpus(), world.job(first).attempts.len()), (vec!["1".into()], 1));

    let both = world.submit(on_gpus("2").priority(1));
    assert_eq!(world.reason(both), "waiting for 2 GPUs; GPU 0 is used by pid 7");
    let small = world.submit(on_gpus("1"));
    world.exit(first, 0);
    world.answer_check(&["0"]);
    assert_eq!(world.running(), small.to_string());
    world.exit(small, 0);
    assert!(world.table.queue_state().waits_for_withheld);
    world.answer_check(&[]);
    world.answer_check(&[]);
    assert_eq!(world.running(), both.to_string());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    /// The use is added up here second by second, without the table's help.
    #[test]
    fn the_user_with_the_least_recent_use_goes_next(
        jobs in vec((0..6u32, -3..3), 10..60),
        ends in vec((any::<Index>(), 1..40u64), 60),
    ) {
        let mut world = World::new(3, "");
        for &(uid, priority) in &jobs {
            world.submit(of(uid, job().priority(priority)));
        }
        let uid_of = |id: JobId| jobs[id.0 as usize - 1].0 as usize;
        let mut used = [0.0; 6];
        for (which, minutes) in ends {
            let before: Vec<JobRef> = world.flights.keys().copied().collect();
            let waiting: Vec<JobId> = world.table.unfinished().filter(|id| !before.contains(&(*id).into())).collect();
            if waiting.is_empty() {
                break;
            }
            for _ in 0..minutes {
                used = used.map(|amount| amount * 0.5f64.powf(1.0 / (24.0 * 60.0)));
                for job in &before {
                    used[uid_of(job.id)] += 60.0;
                }
            }
            world.wait(minutes * 60);
            world.exit(*which.get(&before), 0);
            let next = world.flights.keys().find(|job| !before.contains(job)).unwrap().id;
            for other in waiting {
                prop_assert!(used[uid_of(next)] <= used[uid_of(other)] + 3.0);
                let order = |id: JobId| (-jobs[id.0 as usize - 1].1, id);
                prop_assert!(uid_of(other) != uid_of(next) || order(next) <= order(other));
            }
        }
    }

    /// Whatever preemptible jobs there are, the others start in the same order as without them.
    #[test]
    fn preemptible_jobs_delay_no_other_beyond_their_grace(
        jobs in vec((any::<bool>(), 1..=4u32, 0..=2u32), 1..40),
        ends in vec(any::<Index>(), 40),
    ) {
        let mut worlds = [World::new(4, "0,1"), World::new(4, "0,1")];
        let firm = |world: &mut World| {
            while let Some(&id) = world.told_to_end().first() {
                world.exit(JobId(id), 143);
            }
            Vec::from_iter(world.flights.keys().copied().filter(|job| !world.spec_of(*job).preemptible))
        };
        for (&(is_preemptible, cpus, gpus), end) in jobs.iter().zip(ends) {
            let spec = JobSpec { preemptible: is_preemptible, ..job().cpus(cpus).gpus(gpus) };
            worlds[0].submit(spec.clone());
            let mut absent = spec;
            absent.controller.hold = is_preemptible.then(|| "absent".into());
            worlds[1].submit(absent);
            let [with, without] = worlds.each_mut().map(firm);
            prop_assert_eq!(&with, &without);
            if let Some(&ended) = with.get(end.index(3)) {
                for world in &mut worlds {
                    world.exit(ended, 0);
                }
            }
        }
    }
}
