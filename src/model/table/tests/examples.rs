use super::*;
use crate::model::job::JobState::*;
use crate::model::queue::PASSES;
use crate::model::task::{Phase, Progress, Survivor};
use crate::model::time::Timestamp;

#[test]
fn a_job_that_survives_kill_keeps_its_gpu() {
    let mut world = World::new(4, "0");
    let [stuck, next] = [(); 2].map(|()| world.submit(on_gpus("1")));
    world.cancel(stuck);
    world.table.stall(world.flights[&stuck.into()].attempt, &[Survivor { pid: 7, name: "python".into() }]);
    world.submit(job());
    assert_eq!((world.state(stuck), world.running().as_str()), (Cancelling, "1 3"));
    assert!(world.reason(stuck).contains("pid 7 (python)"));
    world.exit(stuck, 137);
    assert_eq!((world.state(stuck), world.state(next)), (Cancelled, Running));
}

#[test]
fn the_wall_clock_does_not_move_a_backoff() {
    let mut world = World::new(1, "");
    let hour = Duration::from_secs(3600);
    let noon = Timestamp::default().plus(12 * hour);
    world.now.wall = noon;
    let id = world.submit(job().retries(2));
    world.exit(id, 1);
    for wall in [noon.minus(hour), noon.plus(24 * hour)] {
        world.now.wall = wall;
        world.advance();
        assert_eq!((world.state(id), world.table.next_timer()), (Pending, Some(Duration::from_secs(1))));
    }
    world.wait(1);
    world.exit(id, 1);
    world.now.wall = noon;
    world.restart();
    world.wait(2);
    assert_eq!(world.state(id), Running);
}

#[test]
fn shares_pack_onto_gpus_exactly() {
    let mut world = World::new(16, "0,1");
    let halves = [(); 5].map(|()| world.submit(on_gpus("0.5")));
    assert_eq!(world.gpus(), ["0", "0", "1", "1"]);
    assert_eq!(world.reason(halves[4]), "waiting for 0.5 GPUs");
    let mut world = World::new(16, "0,1");
    world.submit(on_gpus("0.1").array("0-9".parse().unwrap()));
    assert_eq!(world.gpus(), ["0"; 10]);
}

#[test]
fn gpu_ids_are_opaque() {
    for ids in ["MIG-aa,MIG-bb", "2,5"] {
        let mut world = World::new(4, ids);
        world.submit(on_gpus("1").array("0-2".parse().unwrap()));
        assert_eq!(world.gpus().join(","), ids);
    }
}

#[test]
fn cpu_jobs_do_not_wait_for_gpus() {
    let mut world = World::new(4, "0");
    let [first, ..] = [(); 3].map(|()| world.submit(on_gpus("1")));
    for _ in 0..3 * PASSES {
        let small = world.submit(job());
        world.exit(small, 0);
    }
    world.exit(first, 0);
    assert_eq!(world.running(), "2");
}

#[test]
fn priority_comes_before_age() {
    let mut world = World::new(1, "");
    world.pause(true);
    let [a, b, c, d] = [0, 0, 5, 0].map(|priority| world.submit(job().priority(priority)));
    assert!(world.reason(a).contains("paused"));
    world.operate(Operation::SetPriority { job: d, priority: 9 });
    world.pause(false);
    for id in [d, c, a, b] {
        assert_eq!(world.running(), id.to_string());
        world.exit(id, 0);
    }
}

#[test]
fn passing_is_bounded() {
    let mut world = World::new(8, "0,1");
    let [holder, large] = ["1", "2"].map(|gpus| world.submit(on_gpus(gpus)));
    let lowly = world.submit(on_gpus("0.5").priority(-1));
    assert_eq!(world.state(lowly), Pending);
    let sweep = world.submit(on_gpus("1").array("0-99".parse().unwrap()));
    for index in 0..PASSES {
        world.exit(sweep.member(index), 0);
    }
    assert_eq!(world.running(), "1");
    assert!(world.reason(sweep.member(PASSES)).contains("kept for job 2"));
    world.exit(holder, 0);
    assert_eq!(world.running(), large.to_string());
}

#[test]
fn an_array_keeps_to_its_cap() {
    let mut world = World::new(8, "");
    let id = world.submit(array("0-3%2"));
    assert_eq!(world.running(), "1.0 1.1");
    assert!(world.reason(id.member(2)).contains("at most 2"));
    world.exit(id.member(1), 3);
    world.launch(id.member(2));
    world.restart();
    assert_eq!(world.running(), "1.0 1.2");
    for index in [0, 2, 3].into_iter() {
        world.exit(id.member(index), 0);
    }
    let whole = world.job(id);
    assert_eq!((whole.state, whole.exit_code, whole.members.unwrap().succeeded), (Failed, Some(3), 3));
}

#[test]
fn a_large_array_is_cancelled_without_a_row_for_each_element() {
    let mut world = World::new(1, "");
    let id = world.submit(array("0-99999"));
    world.cancel(id);
    world.cancel(id.member(5));
    world.exit(id.member(0), 143);
    assert_eq!((world.state(id), world.job(id).members.unwrap().cancelled), (Cancelled, 100_000));
    assert!(world.stored.len() <= 3);
}

#[test]
fn skips_travel_down_a_chain() {
    let mut world = World::new(4, "");
    let first = world.submit(job());
    let second = world.submit(array("0-1").after(first));
    let third = world.submit(job().after(second.member(1)));
    let tidy = world.submit(job().after_any(first).after_any(third));
    assert_eq!(world.reason(tidy), "waiting for job 1, 3");
    world.exit(first, 1);
    let late = world.submit(job().after(first));
    assert_eq!([second, third, late, tidy].map(|id| world.state(id)), [Skipped, Skipped, Skipped, Running]);
    assert!(world.reason(second).contains("job 1 to succeed"));
}

#[test]
fn one_element_can_be_waited_for() {
    let mut world = World::new(4, "");
    let sweep = world.submit(array("0-1"));
    let [one, last, all] = [sweep.member(0), sweep.member(1), sweep.into()].map(|on| world.submit(job().after(on)));
    world.exit(sweep.member(0), 0);
    assert_eq!([one, last, all].map(|id| world.state(id)), [Running, Pending, Pending]);
    world.exit(sweep.member(1), 0);
    assert_eq!(world.running(), "2 3 4");
}

#[test]
fn retries_back_off_and_run_out() {
    let mut world = World::new(1, "");
    let id = world.submit(job().retries(2).each_task(|task| task.event_callback = Some("true".into())));
    world.end(id, End::Rebooted);
    world.wait(1);
    world.exit(id, 1);
    world.wait(1);
    assert_eq!(world.state(id), Pending);
    world.wait(1);
    world.exit(id, 2);
    let states: Vec<_> = world.job(id).attempts.iter().map(|attempt| attempt.state).collect();
    assert_eq!((world.job(id).exit_code, states), (Some(2), vec![Lost, Failed, Failed]));
    assert_eq!(world.callbacks, ["STARTING", "RECOVERING", "RECOVERING", "FAILED"]);
}

#[test]
fn a_serial_pipeline_retries_a_task_and_stops_at_a_failure() {
    let mut world = World::new(4, "");
    let id = world.submit(pipeline(Layout::Serial, 3).retries(1));
    world.exit(id.member(0), 0);
    world.exit(id.member(1), 1);
    assert_eq!(world.reason(id.member(2)), "waiting for an earlier task");
    world.wait(1);
    world.exit(id.member(1), 4);
    assert_eq!((world.state(id), world.job(id).exit_code, world.state(id.member(2))), (Failed, Some(4), Skipped));
}

#[test]
fn a_serial_pipeline_stops_at_its_earliest_cancelled_task() {
    let mut world = World::new(4, "");
    let id = world.submit(pipeline(Layout::Serial, 4));
    world.cancel(id.member(3));
    world.exit(id.member(0), 0);
    world.cancel(id.member(1));
    world.exit(id.member(1), 143);
    assert_eq!((world.state(id), world.state(id.member(2))), (Cancelled, Cancelled));
}

#[test]
fn auxiliary_tasks_end_after_the_primary_ones() {
    let mut world = World::new(4, "");
    let mut spec = pipeline(Layout::Parallel, 2);
    spec.tasks[0].auxiliary = Some(Duration::from_secs(5));
    let id = world.submit(spec);
    world.exit(id.member(1), 0);
    world.wait(4);
    assert_eq!(world.state(id.member(0)), Running);
    world.wait(1);
    world.exit(id.member(0), 143);
    assert_eq!((world.state(id), world.state(id.member(0))), (Succeeded, Cancelled));
}

#[test]
fn two_pipelines_with_auxiliaries_do_not_block_each_other() {
    let mut world = World::new(3, "");
    let busy = world.submit(job());
    let mut spec = pipeline(Layout::Parallel, 2);
    spec.tasks[0].auxiliary = Some(Duration::ZERO);
    spec.tasks[1].resources.cpus = 2.into();
    let [first, second] = [0, 5].map(|priority| world.submit(spec.clone().priority(priority)));
    world.exit(busy, 0);
    assert_eq!((world.state(first.member(1)), world.state(second)), (Running, Pending));
}

#[test]
fn pipelines_whose_turn_is_later_stay_in_their_line_and_begin_in_order() {
    let mut world = World::new(3, "");
    let mut spec = pipeline(Layout::Parallel, 2);
    spec.tasks[0].auxiliary = Some(Duration::ZERO);
    spec.tasks[1].resources.cpus = 2.into();
    let ids = Vec::from_iter((0..20).map(|_| world.submit(spec.clone())));
    for id in ids {
        assert_eq!(world.running(), format!("{id}.0 {id}.1"));
        world.exit(id.member(1), 0);
        // Each that is out of its line has to be put back at the next end.
        assert!(world.table.jobs.values().filter(|live| live.queued.is_none()).count() <= 2);
        world.wait(1);
        world.exit(id.member(0), 143);
    }
}

#[test]
fn members_that_wait_for_a_retry_do_not_count_against_the_cap() {
    let mut world = World::new(8, "");
    let id = world.submit(array("0-3%2").retries(1));
    for (index, then) in [(0, "1.1 1.2"), (1, "1.2 1.3"), (2, "1.3"), (3, "")] {
        world.exit(id.member(index), 1);
        assert_eq!(world.running(), then);
    }
    assert!(world.reason(id).starts_with("element 1.0: attempt 1"), "{}", world.reason(id));
}

#[test]
fn nothing_starts_while_the_disk_lacks_room() {
    let mut world = World::new(1, "");
    let [first, second] = [job(), job()].map(|spec| world.submit(spec));
    world.table.set_lacks_disk(true);
    world.exit(first, 0);
    assert!(world.reason(second).contains("disk is full"));
    world.table.set_lacks_disk(false);
    world.advance();
    assert_eq!(world.running(), "2");
}

#[test]
fn news_of_an_old_attempt_is_ignored() {
    let mut world = World::new(1, "");
    let id = world.submit(job().retries(1));
    let old = world.flights[&id.into()].attempt;
    world.exit(id, 1);
    for _ in 0..2 {
        world.table.progress(old, Progress { phase: Phase::Run, pid: 9, log_offset: 0, peak_memory: None }, world.now);
        world.table.stall(old, &[]);
        world.table.finish(old, &Outcome::new(End::Exited(0), world.now.wall), world.now);
        assert_eq!(world.table.advance(world.now), []);
        world.wait(1);
    }
    assert_eq!(world.state(id), Running);
}

#[test]
fn a_withdrawn_job_gives_back_its_place() {
    let mut world = World::new(1, "");
    let [started, queued, _] = [array("0-1"), job(), job()].map(|spec| world.submit(spec));
    world.table.withdraw(queued, world.now);
    world.table.withdraw(started, world.now);
    world.flights.clear();
    world.advance();
    assert_eq!((world.running().as_str(), world.table.unfinished().len()), ("3", 1));
}

#[test]
fn a_job_too_large_for_a_new_agent_holds_up_nothing() {
    let mut world = World::new(4, "");
    world.pause(true);
    let [large, small] = [4, 1].map(|cpus| world.submit(job().cpus(cpus)));
    world.capacity.cpus = 2.into();
    world.restart();
    assert!(world.reason(large).contains("more than this agent has"));
    assert_eq!(world.state(small), Running);
}

#[test]
fn a_hold_is_stored_as_its_sentence() {
    let sentence = "the database lost its last changes, so this job may have run; cancel it, or `headlet resume`";
    for (text, hold) in [(sentence, Hold::MayHaveRun), ("wait", Hold::ByController("wait".into()))] {
        let stored = rmp_serde::to_vec_named(text).unwrap();
        assert_eq!(rmp_serde::to_vec_named(&hold).unwrap(), stored);
        assert_eq!((hold.to_string().as_str(), rmp_serde::from_slice::<Hold>(&stored).unwrap()), (text, hold));
    }
}

#[test]
fn with_no_caps_an_idle_host_is_in_another_users_way_after_ten_minutes_and_never_in_its_owners() {
    let mut world = World::new(4, "0");
    let mut worker = of(1, on_gpus("1"));
    worker.controller.is_endless = true;
    let host = world.submit(worker);
    world.launch(host);
    world.operate(Operation::Host { job: host, pool: "pool".into(), variables: Environment::default(), open: true });
    let is_in_the_way = |world: &World| world.table.queue_state().hosts_in_the_way.contains(&host);
    world.submit(of(1, on_gpus("1")));
    let others = world.submit(of(2, on_gpus("1")));

    world.wait(599);
    assert!(!is_in_the_way(&world));
    world.wait(1);
    assert!(is_in_the_way(&world));
    world.cancel(others);
    assert!(!is_in_the_way(&world));
}

#[test]
fn cpu_time_counts_once_and_only_beyond_what_is_reserved() {
    let mut world = World::new(4, "");
    let jobs = [1, 2, 3].map(|uid| world.submit(of(uid, job())));
    for id in jobs {
        world.launch(id);
    }
    for minute in 1..=2 {
        world.wait(60);
        let reading = |(id, seconds): (JobId, u64)| {
            (world.flights[&JobRef::from(id)].attempt, Duration::from_secs(seconds * minute))
        };
        let readings = Vec::from_iter(jobs.into_iter().zip([0, 60, 180]).map(reading));
        world.table.read_meters(&readings, world.now);
    }
    let user = |uid| of(uid, job()).owner.map(|owner| owner.key());
    let used = |uid| world.table.shares.standing(user(uid), false, world.now.wall).unwrap().0 as f64;
    assert!((used(2) / used(1) - 1.0).abs() < 0.001, "{} and {}", used(2), used(1));
    assert!((used(3) / used(1) - 3.0).abs() < 0.05, "{} and {}", used(3), used(1));
}
