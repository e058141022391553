//! Whatever can run does run: no deadlock, no starvation, and no job hidden by others.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::admission::choose_resources;

fn for_at_most(seconds: u64) -> JobSpec {
    job().timeout(Duration::from_secs(seconds)).grace(Duration::ZERO)
}

fn with_auxiliaries() -> impl Strategy<Value = JobSpec> {
    (vec((0..=2u32, 0..=1u32, any::<bool>()), 2..5), -1..=1).prop_map(|(tasks, priority)| {
        let task = |(cpus, gpus, is_auxiliary): (u32, u32, bool)| {
            let mut task = on_gpus(&gpus.to_string()).cpus(cpus).retries(2).tasks.remove(0);
            task.auxiliary = is_auxiliary.then_some(Duration::ZERO);
            task
        };
        JobSpec { tasks: tasks.into_iter().map(task).collect(), layout: Layout::Parallel, priority, ..job() }
    })
}

impl World {
    /// The attempts that end without being told to, or have been told.
    fn ending(&self) -> Vec<JobRef> {
        let is_primary =
            |job: &JobRef| self.specs[job.id.0 as usize - 1].task_of(job.member).unwrap().auxiliary.is_none();
        self.flights.iter().filter(|(job, flight)| flight.terminated || is_primary(job)).map(|(job, _)| *job).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pipelines_never_block_one_another(
        steps in vec((prop::option::of(with_auxiliaries()), any::<Index>(), 0..2, 0..10), 1..30),
    ) {
        let mut world = World::new(4, "0,1");
        for (spec, which, code, dice) in steps {
            let has_primary = |spec: &JobSpec| spec.tasks.iter().any(|task| task.auxiliary.is_none());
            if let Some(mut spec) = spec.filter(has_primary) && choose_resources(&mut spec, &world.capacity).is_ok() {
                world.submit(spec);
            }
            let ending = world.ending();
            match dice {
                0 => world.restart(),
                1 | 2 => world.wait(5),
                3..7 if !ending.is_empty() => world.exit(*which.get(&ending), code),
                _ => {}
            }
        }
        while !world.ending().is_empty() || world.table.next_timer().is_some() {
            match world.ending().first() {
                Some(&target) => world.exit(target, 0),
                None => world.wait(300),
            }
        }
        prop_assert_eq!(world.table.unfinished().len(), 0, "stuck beside {}", world.running());
    }

    #[test]
    fn no_job_starves_behind_later_ones(
        cpus in 1..=6u32,
        priority in 0..=1,
        stream in vec((1..=3u32, -1..=0, prop::option::of(1..20u64)), 1..4),
    ) {
        let mut world = World::new(8, "0");
        // The first in line waits for a GPU that never comes back.
        world.submit(on_gpus("1"));
        world.submit(on_gpus("1").priority(5));
        for (cpus, priority, limit) in stream {
            world.submit(limit.map_or(job(), for_at_most).cpus(cpus).priority(priority - 1).array("0-999".parse().unwrap()));
        }
        let large = world.submit(job().cpus(cpus).priority(priority));
        for _ in 0..30 {
            let of_stream = world.flights.keys().filter(|job| job.member.is_some());
            let Some(&oldest) = of_stream.min_by_key(|job| world.job(**job).started_at) else { break };
            world.wait(1);
            world.exit(oldest, 0);
        }
        prop_assert_eq!(world.state(large), JobState::Running);
    }
}

#[test]
fn jobs_that_cannot_fit_hide_none_that_can() {
    for is_endless in [true, false] {
        let mut world = World::new(4, "0");
        let mut holder = on_gpus("1");
        holder.controller.is_endless = is_endless;
        let holder = world.submit(holder);
        for memory in 1..=200 {
            world.submit(on_gpus("1").memory(memory));
        }
        let small = world.submit(job());
        assert_eq!(world.state(small), JobState::Running);
        world.exit(holder, 0);
        assert_eq!(world.running(), format!("2 {small}"));
    }
}

#[test]
fn a_job_that_ends_before_the_protected_one_could_start_runs_now() {
    let mut world = World::new(2, "");
    let holder = world.submit(for_at_most(100));
    let large = world.submit(job().cpus(2u32).priority(1));
    world.wait(40);
    let [_unlimited, _too_long, short] = [job(), for_at_most(61), for_at_most(60)].map(|spec| world.submit(spec));
    assert_eq!(world.running(), format!("{holder} {short}"));
    world.exit(holder, 0);
    world.exit(short, 0);
    assert_eq!(world.running(), large.to_string());
}

#[test]
fn starts_are_paced_by_workers_and_by_a_shortage() {
    let mut world = World::new(1, "");
    let id = world.submit(array("0-9999").cpus(0u32));
    assert_eq!(world.flights.len(), 64);
    world.launch(id.member(0));
    assert_eq!(world.flights.len(), 65);
    for index in 1..65 {
        world.end(id.member(index), End::NeverStarted { problem: Some("no processes".into()) });
    }
    world.exit(id.member(0), 0);
    assert_eq!(world.running(), "1.65");
    world.wait(1);
    assert_eq!(world.flights.len(), 64);
}

#[test]
fn later_jobs_do_not_take_every_place_from_one_that_met_a_shortage() {
    let mut world = World::new(1, "");
    world.pause(true);
    let later = world.submit(array("0-9").cpus(0u32));
    world.pause(false);
    let first = world.submit(job().priority(1));
    for job in (3..10).map(|index| later.member(index)).chain([first.into()]) {
        world.end(job, End::NeverStarted { problem: Some("no processes".into()) });
    }
    world.submit(array("0-9").cpus(0u32));
    world.exit(later.member(0), 0);
    assert_eq!(world.flights.len(), 2);
    world.wait(1);
    assert_eq!(world.state(first), JobState::Running);
}

#[test]
fn a_job_is_changed_once_when_its_dependencies_end_together() {
    let mut world = World::new(1, "");
    world.pause(true);
    let first = world.submit(array("0-999"));
    let last = world.submit((0..1000).fold(job(), |spec, index| spec.after_any(first.member(index))));
    world.table.cancel(first.into(), Cancel::default(), world.now);
    let is_about_it = |effect: &&Effect| matches!(effect, Effect::Changed { row, .. } if row.job.id == last);
    assert_eq!(world.table.advance(world.now).iter().filter(is_about_it).count(), 1);
}

fn served_by_auxiliary(primary: JobSpec) -> JobSpec {
    let mut spec = pipeline(Layout::Parallel, 1);
    spec.tasks[0].auxiliary = Some(Duration::ZERO);
    spec.tasks.extend(primary.tasks);
    spec
}

#[test]
fn a_pipeline_that_waits_for_an_endless_job_holds_up_no_other() {
    let mut world = World::new(8, "0");
    let mut endless = on_gpus("1");
    endless.controller.is_endless = true;
    let endless = world.submit(endless);
    let [first, second, on_cpus] =
        [on_gpus("1"), on_gpus("1"), job()].map(|spec| world.submit(served_by_auxiliary(spec)));
    assert_eq!(world.state(on_cpus.member(1)), JobState::Running);
    world.exit(endless, 0);
    assert_eq!([first.member(1), second.member(0)].map(|task| world.state(task)), [JobState::Running; 2]);
}

#[test]
fn no_room_is_kept_for_a_task_that_cannot_fit_beside_its_auxiliary_and_an_endless_job() {
    let mut world = World::new(4, "");
    let mut endless = job();
    endless.controller.is_endless = true;
    let endless = world.submit(endless);
    let pipeline = world.submit(served_by_auxiliary(job().cpus(3u32)));
    let small = world.submit(job());
    assert_eq!(world.state(small), JobState::Running);
    world.exit(small, 0);
    world.exit(endless, 0);
    assert_eq!(world.state(pipeline.member(1)), JobState::Running);
}

#[test]
fn a_pipeline_that_is_cancelled_or_demoted_gives_up_its_turn() {
    for is_cancelled in [true, false] {
        let mut world = World::new(8, "");
        let [_begun, large, small] = [1u32, 7, 1].map(|cpus| world.submit(served_by_auxiliary(job().cpus(cpus))));
        assert_eq!(world.state(small), JobState::Pending);
        match is_cancelled {
            true => world.cancel(large),
            false => world.operate(Operation::SetPriority { job: large, priority: -1 }),
        }
        assert_eq!(world.state(small.member(1)), JobState::Running);
    }
}
