//! An acknowledged job is never lost and never runs twice, whatever happens to the agent.

use std::time::SystemTime;

use headlet::internal::model::plan::Row;

use crate::harness::*;

in_every_setting!(a_running_job_is_adopted_and_can_be_cancelled);

fn a_running_job_is_adopted_and_can_be_cancelled(sandbox: &Sandbox) {
    let id = sandbox.submit(&["--grace", "1h", "-c", "(setsid fixture linger child &); fixture linger main"]);
    let tree = ["child", "main"].map(|name| sandbox.process(name));
    for _ in 0..2 {
        sandbox.kill_agent();
        assert_eq!(sandbox.state_of(&id), "running");
        assert!(tree.iter().all(|process| process.is_alive()));
    }
    sandbox.headlet(&["cancel", &id]).ok();
    tree.into_iter().for_each(Process::assert_gone);
    assert_eq!(sandbox.state_of(&id), "cancelled");
}

#[test]
fn a_job_that_ended_meanwhile_has_its_true_code_end_time_and_log() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "echo before; touch up; fixture await go; echo after; exit 7"]);
    sandbox.await_file("up");
    let worker = sandbox.worker_of(&id);
    sandbox.kill_agent();
    sandbox.release("go");
    worker.await_end();
    let restarted = SystemTime::now();

    let job = sandbox.wait(&id);

    assert_ended(&job, "failed", 7);
    assert!((time(&job["started_at"])..restarted).contains(&time(&job["ended_at"])), "{job}");
    assert_eq!(sandbox.log(&id), "before\nafter\n");
}

#[test]
fn a_new_agent_carries_on_without_being_asked() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    sandbox.submit(&["-c", "echo first >> runs; fixture await go"]);
    sandbox.submit(&["-c", "echo second >> runs"]);
    sandbox.await_file("runs");
    sandbox.kill_agent();
    sandbox.release("go");
    sandbox.keep(sandbox.start(&["agent"]));
    sandbox.await_text("runs", "first\nsecond\n");
}

#[test]
fn an_adopted_job_keeps_what_it_reserved() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "a,b");
    let first = sandbox.submit(&["--gpus", "1", "--", "fixture", "linger", "main"]);
    sandbox.process("main");
    sandbox.kill_agent();
    let [second, third] = [(); 2].map(|()| sandbox.submit(&["--gpus", "1", "--", "fixture", "await", "go"]));
    assert_ne!(sandbox.await_state(&second, "running")["gpus"], sandbox.status(&first)["gpus"]);
    assert_eq!(sandbox.state_of(&third), "pending");
}

#[test]
fn every_job_runs_exactly_once_though_the_agent_is_killed_again_and_again() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--array", "1-300", "-c", "echo a$HEADLET_ARRAY_INDEX >> runs"]);
    let mut expected: Vec<_> = (1..=300).map(|index| format!("a{index}")).collect();
    for _ in 0..10 {
        let agent = sandbox.agent();
        expected.push(sandbox.submit(&["--priority", "1", "-c", "echo $HEADLET_JOB_ID >> runs"]));
        sandbox.kill(agent);
        sandbox.ensure_agent();
    }
    sandbox.headlet(&["wait", "--all"]).ok();
    let mut runs: Vec<_> = sandbox.read("runs").lines().map(String::from).collect();
    runs.sort();
    expected.sort();
    assert_eq!(runs, expected);
}

#[test]
fn a_cancel_in_progress_outlives_the_agent() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--retries", "3", "--grace", "1h", "-c", "trap '' TERM; fixture linger main"]);
    let main = sandbox.process("main");
    let cancel = sandbox.start(&["cancel", &id]);
    sandbox.await_state(&id, "cancelling");
    drop(cancel);
    sandbox.kill_agent();
    assert_eq!(sandbox.state_of(&id), "cancelling");
    sandbox.kill(main);
    assert_eq!(sandbox.wait(&id)["state"], "cancelled");
}

#[test]
fn clients_ride_through_a_restart_and_repeat_no_bytes() {
    let sandbox = Sandbox::new();
    let script = "echo one; fixture await down; echo two; touch wrote; fixture await up; echo three; exit 5";
    let run = sandbox.start(&["run", "-c", script]);
    run.await_output("one\n");
    let (waiter, follower) = (sandbox.start(&["wait", "1"]), sandbox.start(&["logs", "1", "--follow"]));
    follower.await_output("one\n");

    sandbox.kill_agent();
    sandbox.release("down");
    sandbox.await_file("wrote");
    sandbox.ensure_agent();
    follower.await_output("one\ntwo\n");
    sandbox.release("up");

    assert_eq!(run.finish().exits(5).text(), "one\ntwo\nthree\n");
    assert_eq!(follower.finish().ok(), "one\ntwo\nthree\n");
    waiter.finish().exits(5);
}

#[test]
fn a_waiting_client_replaces_a_crashed_agent() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "-c", "echo one; fixture await go; echo two"]);
    run.await_output("one\n");
    sandbox.kill_agent();
    sandbox.release("go");
    assert_eq!(run.finish().ok(), "one\ntwo\n");
}

#[test]
fn a_time_limit_is_enforced_while_the_agent_is_down() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let agent = sandbox.agent();
    let script = format!("kill -KILL {}; setsid fixture linger child & wait", agent.pid);
    let id = sandbox.submit(&["--timeout", "2s", "--setup", "fixture await go", "-c", &script]);
    sandbox.release("go");
    agent.await_end();

    sandbox.process("child").await_end();

    sandbox.headlet(&["info"]).exits(1);
    assert_eq!(sandbox.wait(&id)["state"], "timed_out");
}

#[test]
fn after_a_reboot_running_jobs_are_lost_and_the_queue_goes_on() {
    let mut sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    let running = sandbox.submit(&["-c", "echo ran >> runs; fixture linger main"]);
    let queued = sandbox.submit(&["--", "true"]);
    sandbox.process("main");
    sandbox.reboot();
    let job = sandbox.wait(&running);
    assert_eq!(job["state"], "lost");
    assert_reason(&job, "rebooted");
    assert_ended(&sandbox.wait(&queued), "succeeded", 0);
    assert_eq!(sandbox.read("runs"), "ran\n");
}

#[test]
fn a_job_with_retries_runs_again_after_a_reboot() {
    let mut sandbox = Sandbox::new();
    let script = "echo $HEADLET_ATTEMPT; [ $HEADLET_ATTEMPT = 2 ] || fixture linger main";
    let id = sandbox.submit(&["--retries", "1", "--retry-delay", "0", "-c", script]);
    sandbox.process("main");
    sandbox.reboot();
    assert_eq!(column(&sandbox.wait(&id)["attempts"], "state"), ["lost", "succeeded"]);
    sandbox.await_log(&id, "1\n2\n");
}

#[test]
fn a_stranger_that_reuses_a_recorded_pid_is_left_alone() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.process("main");
    let agent = sandbox.agent();
    sandbox.cut_power();
    agent.await_end();
    let _shell = sandbox.start_shell("setsid fixture linger stranger");
    let stranger = sandbox.process("stranger");

    let database = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    let stored: Vec<u8> = database.query_row("SELECT row FROM jobs", [], |found| found.get(0)).unwrap();
    let mut row: Row = rmp_serde::from_slice(&stored).unwrap();
    let worker = &mut row.run.as_mut().unwrap().worker.as_mut().unwrap().process;
    (worker.pid, worker.start_ticks) = (stranger.pid, worker.start_ticks.min(stranger.start_ticks - 1));
    (row.job.pid, row.job.worker_pid) = (Some(stranger.pid), Some(stranger.pid));
    database.execute("UPDATE jobs SET row = ?", [rmp_serde::to_vec_named(&row).unwrap()]).unwrap();
    drop(database);

    let job = sandbox.wait(&id);
    sandbox.headlet(&["cancel", &id, "--force"]);

    assert!(stranger.is_alive());
    assert_eq!(job["state"], "lost", "{job}");
    sandbox.kill(stranger);
}

#[test]
fn a_frozen_agent_starts_no_second_attempt_when_it_thaws() {
    let sandbox = Sandbox::new();
    let script = "echo ran >> runs; fixture await frozen; sleep 2; touch slept; fixture await go";
    let id = sandbox.submit(&["--retries", "3", "--retry-delay", "0", "-c", script]);
    sandbox.await_file("runs");
    let agent = sandbox.agent();
    sandbox.signal(agent, Signal::SIGSTOP);
    let waiter = sandbox.start(&["wait", &id]);
    sandbox.release("frozen");
    sandbox.await_file("slept");
    sandbox.signal(agent, Signal::SIGCONT);
    sandbox.release("go");
    waiter.finish().ok();
    assert_eq!(sandbox.agent(), agent);
    assert_eq!(sandbox.read("runs"), "ran\n");
}
