//! Particular orders of events, which real processes produce only under load.

use std::time::Duration;

use futures::FutureExt;
use headlet::internal::serve::balancer::keeper::BalancerNews;
use headlet::internal::serve::balancer::protocol::Traffic;
use headlet::{Error, Filter, JobId, JobState, RequestState, ServiceSpec, UpdateMode};

use super::history::{autostop_after, job, pool};
use super::world::World;

const SECOND: Duration = Duration::from_secs(1);

impl World {
    fn pids(&self) -> Vec<i32> {
        self.machine().trees().map(|(pid, _)| pid).collect()
    }

    fn is_stopping_the_machine(&self) -> bool {
        self.machine().trees().any(|(_, tree)| tree.variable("HEADLET_HOOK_EVENT").is_some())
    }

    /// Lets time pass in short steps, with everything delivered in between.
    fn run_for(&mut self, seconds: u32) {
        for _ in 0..10 * seconds {
            self.obey();
            self.settle();
            self.wait(SECOND / 10);
        }
        self.settle();
    }

    fn fail_for(&mut self, seconds: u32) {
        for _ in 0..10 * seconds {
            self.wait(SECOND / 10);
            self.fail_query();
            self.deliver();
        }
    }

    fn ready(&mut self, name: &'static str) -> u32 {
        self.ask(async move |agent| agent.service(name).await).unwrap().ready
    }
}

#[test]
fn a_cancel_is_answered_only_once_the_tree_is_empty_and_that_is_stored() {
    let mut world = World::new(1);
    let id = world.ask(async |agent| agent.submit(job()).await).unwrap().id;
    let mut cancelled = world.call(async move |agent| agent.cancel(id).await);
    world.think();
    world.deliver();
    assert!(world.machine().trees().all(|(_, tree)| tree.was_told_to_end), "the signal waited for the disk");
    world.settle();
    world.obey();
    world.deliver();
    world.think();
    assert!(cancelled.try_recv().is_err());
    assert_eq!(world.stored(id).state, JobState::Cancelling);
    world.settle();
    assert_eq!(cancelled.try_recv().unwrap().unwrap().state, JobState::Cancelled);
    assert_eq!(world.ask(async |agent| agent.info().await).unwrap().executor.idle_job_workers, 1);
}

#[test]
fn a_caller_that_hangs_up_undoes_neither_a_submit_nor_a_cancel() {
    let mut world = World::new(1);
    drop(world.call(async |agent| agent.submit(job()).now_or_never()));
    world.settle();
    drop(world.call(async |agent| agent.cancel_all(None).now_or_never()));
    world.run_for(1);
    assert_eq!(world.stored(JobId(1)).state, JobState::Cancelled);
}

#[test]
fn a_lane_takes_a_warm_worker_then_a_burst_one_then_queues_then_refuses() {
    let mut world = World::new(1);
    let tickets = [(); 4].map(|()| world.ask(async |agent| agent.request::<()>("work", &()).await.map(|it| it.id())));
    assert!(matches!(tickets[3], Err(Error::PoolFull { .. })));
    let using = world.ask(async |agent| agent.info().await).unwrap().executor.lanes[0].using;
    assert_eq!((using.busy, using.bursting, using.waiting), (1, 1, 1));

    let waiting = tickets[2].clone().unwrap();
    let cancelled = world.ask(async move |agent| agent.cancel_request(waiting).await).unwrap();
    assert_eq!((cancelled.state, cancelled.started_at), (RequestState::Cancelled, None));
    for pid in world.pids() {
        world.exit(pid, 0);
    }
    world.settle();
    assert_eq!(world.machine().workers.len(), 1, "the burst worker stayed");
}

#[test]
fn autostop_hears_of_a_job_that_ended_while_there_was_no_agent() {
    let mut world = World::new(1);
    world.ask(async |agent| agent.submit(job()).await).unwrap();
    world.ask(async |agent| agent.set_autostop(autostop_after(5), None).await).unwrap();
    world.kill_agent();
    world.exit(world.pids()[0], 0);
    world.start_agent();
    world.run_for(4);
    assert!(!world.is_stopping_the_machine());
    world.run_for(2);
    assert!(world.is_stopping_the_machine());
}

#[test]
fn a_submit_that_is_not_yet_stored_keeps_the_machine_up() {
    let mut world = World::new(1);
    world.ask(async |agent| agent.set_autostop(autostop_after(5), None).await).unwrap();
    let mut submitted = world.call(async |agent| agent.submit(job()).await);
    world.wait(20 * SECOND);
    world.settle();
    assert!(submitted.try_recv().unwrap().is_ok() && !world.is_stopping_the_machine());
}

#[test]
fn a_store_that_fails_does_not_keep_an_idle_machine_up() {
    let mut world = World::new(1);
    world.ask(async |agent| agent.set_autostop(autostop_after(5), None).await).unwrap();
    for _ in 0..20 {
        world.wait(SECOND);
        world.fail_query();
        world.deliver();
    }
    assert!(world.is_stopping_the_machine());
}

#[test]
fn a_replica_gets_one_job_wherever_the_agent_is_killed() {
    for queries in 0..8 {
        let mut world = World::new(4);
        drop(world.call(async |agent| agent.serve("web", ServiceSpec::service(job())).await));
        for _ in 0..=queries {
            world.think();
            world.deliver();
            world.serve_query();
        }
        world.kill_agent();
        world.start_agent();
        world.run_for(2);
        assert_eq!(world.ready("web"), 1);
        assert_eq!(world.database.jobs(Filter::All, JobId(0), 10).unwrap().len(), 1, "after {queries} queries");
    }
}

#[test]
fn an_update_on_a_full_machine_keeps_a_replica_whatever_is_heard_first() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(3);
        let spec = || ServiceSpec::service(job()).replicas(3);
        world.ask(async move |agent| agent.serve("web", spec()).await).unwrap();
        world.run_for(1);
        drop(world.call(async move |agent| agent.update_service("web", spec(), UpdateMode::Rolling).await));
        for _ in 0..300 {
            match random.u8(..4) {
                0 => drop(world.serve_query()),
                1 => drop(world.deliver()),
                2 => world.obey(),
                _ => world.wait(SECOND / 10),
            }
            let mut status = world.call(async |agent| agent.service("web").await);
            world.think();
            assert!(status.try_recv().unwrap().unwrap().ready >= 2, "with seed {seed}, two were replaced at once");
        }
        world.run_for(2);
        let status = world.ask(async |agent| agent.service("web").await).unwrap();
        assert!(status.settled && status.version == 2, "{status:?}");
    }
}

#[test]
fn a_job_that_races_with_its_pools_end_never_waits_forever() {
    for (queries, is_killed) in (0..4).flat_map(|queries| [(queries, false), (queries, true)]) {
        let mut world = World::new(2);
        world.ask(async |agent| agent.serve("pool", pool()).await).unwrap();
        drop(world.call(async |agent| agent.take_down("pool", true).await));
        drop(world.call(async |agent| agent.submit(job().pool("pool")).await));
        for _ in 0..queries {
            world.think();
            world.serve_query();
        }
        if is_killed {
            world.kill_agent();
            world.start_agent();
        }
        world.run_for(2);
        if world.ask(async |agent| agent.services().await).unwrap().is_empty() {
            assert_eq!(world.database.jobs(Filter::Unfinished, JobId(0), 10).unwrap(), []);
        } else {
            assert!(is_killed);
        }
    }
}

#[test]
fn a_pool_and_a_service_wake_from_nothing_without_waiting_for_a_timer() {
    let mut world = World::new(2);
    for (name, mut spec) in [("pool", pool()), ("web", ServiceSpec::service(job()))] {
        spec.scaling.min = 0;
        spec.scaling.target_per_replica = Some(1.0);
        world.ask(async move |agent| agent.serve(name, spec).await).unwrap();
    }
    world.wait(3600 * SECOND);
    let id = world.ask(async |agent| agent.submit(job().pool("pool")).await).unwrap().id;
    world.machine().balancers["web"].as_ref().unwrap()(BalancerNews::Traffic(Traffic {
        requests: 1,
        ..Traffic::default()
    }));
    world.settle();
    assert_eq!(world.pids().len(), 3);
    let machine = world.machine();
    let (_, tenant) = machine.trees().find(|(_, tree)| tree.job() == Some(id.into())).unwrap();
    assert_eq!(tenant.variable("HEADLET_REPLICA_ID").unwrap(), "1");
}

#[test]
fn a_pools_worker_that_could_not_be_forked_at_first_takes_jobs_later() {
    for queries in 0..6 {
        let mut world = World::new(1);
        drop(world.call(async |agent| agent.serve("pool", pool()).await));
        for _ in 0..queries {
            world.think();
            world.serve_query();
        }
        // The worker reads as running, and its process dies before it is told to start.
        world.think();
        world.machine().kill_worker(1, true);
        world.machine().cannot_fork = true;
        world.run_for(2);
        world.machine().cannot_fork = false;
        let id = world.ask(async |agent| agent.submit(job().pool("pool")).await).unwrap().id;
        world.run_for(3);
        assert_eq!(world.stored(id).state, JobState::Running, "after {queries} queries");
    }
}

#[test]
fn a_pools_job_waits_for_a_worker_that_is_large_enough_and_hides_no_other() {
    let mut world = World::new(8);
    let sized = |cpus: u32| ServiceSpec::pool(job().cpus(cpus).each_task(|task| task.run = None));
    world.ask(async move |agent| agent.serve("pool", sized(4)).await).unwrap();
    let gate = world.ask(async |agent| agent.submit(job()).await).unwrap().id;
    let [large, small] = [4u32, 1].map(|cpus| {
        let mut spec = job().cpus(cpus).pool("pool");
        spec.after_any.push(gate.into());
        world.ask(async |agent| agent.submit(spec).await).unwrap().id
    });
    world.ask(async move |agent| agent.update_service("pool", sized(2), UpdateMode::Rolling).await).unwrap();
    world.run_for(2);
    drop(world.call(async move |agent| agent.cancel(gate).await));
    world.run_for(2);
    assert_eq!([large, small].map(|id| world.stored(id).state), [JobState::Pending, JobState::Running]);
    let reason = world.ask(async move |agent| agent.job(large).await).unwrap().reason.unwrap();
    assert!(reason.contains("that has 4 CPUs"), "{reason}");

    world.ask(async move |agent| agent.update_service("pool", sized(4), UpdateMode::Rolling).await).unwrap();
    world.run_for(2);
    assert_eq!(world.stored(large).state, JobState::Running);
}

#[test]
fn a_service_does_not_pay_for_the_agents_lack_of_descriptors() {
    let mut world = World::new(4);
    world.machine().has_no_descriptors = true;
    world.ask(async |agent| agent.serve("web", ServiceSpec::service(job())).await).unwrap();
    for _ in 0..2 {
        world.machine().has_no_descriptors = true;
        for _ in 0..1500 {
            world.wait(SECOND);
            world.obey();
            world.settle();
        }
        world.machine().has_no_descriptors = false;
        world.run_for(3);
        assert_eq!(world.ready("web"), 1);
        assert_eq!(world.database.jobs(Filter::All, JobId(0), 10).unwrap().len(), 1);
    }
}

#[test]
fn a_service_does_not_pay_for_a_store_that_fails() {
    for served in 1..6 {
        let mut world = World::new(4);
        drop(world.call(async |agent| agent.serve("web", ServiceSpec::service(job())).await));
        for _ in 0..served {
            world.think();
            world.serve_query();
        }
        world.fail_for(60);
        world.run_for(3);
        let status = world.ask(async |agent| agent.service("web").await).unwrap();
        assert!(status.ready == 1 && status.replicas.len() == 1, "after {served} queries: {status:?}");
    }
}

#[test]
fn a_deployment_that_returned_an_error_has_left_nothing() {
    let mut world = World::new(4);
    let spec = || ServiceSpec::service(job());
    let mut started = world.call(async move |agent| agent.serve("web", spec()).await);
    world.fail_for(3);
    world.run_for(3);
    assert!(started.try_recv().unwrap().is_err());
    assert!(world.pids().is_empty() && world.ask(async |agent| agent.services().await).unwrap().is_empty());

    world.ask(async move |agent| agent.serve("web", spec()).await).unwrap();
    world.run_for(1);
    let replicas = world.pids();
    let mut updated = world.call(async move |agent| agent.update_service("web", spec(), UpdateMode::Rolling).await);
    world.fail_for(3);
    assert!(updated.try_recv().unwrap().is_err());
    for _ in 0..2 {
        world.run_for(3);
        assert_eq!(world.ask(async |agent| agent.service("web").await).unwrap().version, 1);
        assert_eq!(world.pids(), replicas);
        world.kill_agent();
        world.start_agent();
    }
}

#[test]
fn updates_that_cannot_be_stored_cost_no_replica_on_a_full_machine() {
    let mut world = World::new(2);
    let spec = |replicas| ServiceSpec::service(job()).replicas(replicas);
    world.ask(async move |agent| agent.serve("web", spec(2)).await).unwrap();
    world.run_for(1);
    let replicas = world.pids();

    let update = async move |agent: headlet::Agent| agent.update_service("web", spec(1), UpdateMode::Rolling).await;
    let overlapping = [world.call(update), world.call(update)];
    world.fail_for(5);
    world.run_for(3);

    assert!(overlapping.into_iter().all(|mut updated| updated.try_recv().unwrap().is_err()));
    assert_eq!(world.ask(async |agent| agent.service("web").await).unwrap().version, 1);
    assert_eq!(world.pids(), replicas);
}

#[test]
fn a_pools_worker_that_is_to_end_does_not_wait_for_a_job_that_was_refused() {
    let mut world = World::new(1);
    world.ask(async |agent| agent.serve("pool", pool()).await).unwrap();
    world.run_for(1);
    let mut submitted = world.call(async |agent| agent.submit(job().pool("pool")).await);
    world.think();
    drop(world.call(async |agent| agent.end_replica("pool", 1).await));
    world.think();
    world.fail_query();
    world.run_for(3);
    assert!(submitted.try_recv().unwrap().is_err());
    assert_eq!(world.stored(JobId(1)).state, JobState::Cancelled);
}

#[test]
fn a_busy_replica_is_replaced_after_three_minutes_and_no_job_gets_its_room() {
    let mut world = World::new(1);
    world.ask(async |agent| agent.serve("web", ServiceSpec::service(job())).await).unwrap();
    world.run_for(1);
    let queued = world.ask(async |agent| agent.submit(job()).await).unwrap().id;
    world.machine().probes_fail = true;
    for (seconds, state) in [(180, JobState::Running), (20, JobState::Cancelled)] {
        for _ in 0..seconds {
            world.wait(SECOND);
            world.obey();
            world.settle();
        }
        assert_eq!([world.stored(JobId(1)).state, world.stored(queued).state], [state, JobState::Pending]);
    }
}

#[test]
fn room_is_kept_through_every_backoff_and_freed_once_the_service_gives_up() {
    let mut world = World::new(2);
    world.machine().probes_fail = true;
    world.ask(async |agent| agent.serve("web", ServiceSpec::service(job()).replicas(2)).await).unwrap();
    let queued = world.ask(async |agent| agent.submit(job()).await).unwrap().id;
    for _ in 0..4 {
        world.run_for(3);
        assert_eq!((world.pids().len(), world.stored(queued).state), (2, JobState::Pending));
        for pid in world.pids() {
            world.exit(pid, 1);
        }
    }
    world.run_for(1);
    assert_eq!(world.stored(queued).state, JobState::Running);
    assert_eq!(world.ask(async |agent| agent.info().await).unwrap().load.free_cpus, 1.into());
}

#[test]
fn a_lease_is_taken_back_for_a_job_that_ranks_higher_and_not_for_one_that_does_not() {
    let mut world = World::new(1);
    let array = world.ask(async |agent| agent.submit(job().array("0-99".parse().unwrap())).await).unwrap().id;
    let end_one = |world: &mut World| {
        world.exit(world.pids()[0], 0);
        world.settle();
    };
    for _ in 0..4 {
        end_one(&mut world);
    }
    let is_leased = |world: &World| world.stored(array.member(6)).worker_pid.is_some();
    world.ask(async |agent| agent.submit(job()).await).unwrap();
    assert!(is_leased(&world));
    let urgent = world.ask(async |agent| agent.submit(job().priority(1)).await).unwrap().id;
    assert!(!is_leased(&world));
    end_one(&mut world);
    assert_eq!(world.stored(urgent).state, JobState::Running);
}
