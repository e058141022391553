//! The ways a job is ended, and what happens to what it leaves running.

pub mod hangs;

use crate::harness::*;

const DEAF: &str = "trap '' TERM; fixture linger main";

#[test]
fn term_comes_first_so_that_a_job_can_save_its_work() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--grace", "1h", "-c", "trap 'echo saved; exit 0' TERM; fixture linger main & wait"]);
    sandbox.process("main");
    sandbox.headlet(&["cancel", &id]).ok();
    assert_eq!(sandbox.log(&id), "saved\n");
    assert_eq!(sandbox.state_of(&id), "cancelled");
    sandbox.headlet(&["wait", &id]).exits(1);
}

#[test]
fn force_skips_the_grace() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--grace", "1h", "-c", DEAF]);
    let main = sandbox.process("main");
    sandbox.headlet(&["cancel", &id, "--force"]).ok();
    main.assert_gone();
}

#[test]
fn a_cancelled_job_keeps_its_gpu_until_its_last_process_is_gone() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let script = "(trap '' TERM; setsid fixture linger holder &); fixture linger main";
    let id = sandbox.submit(&["--gpus", "1", "--grace", "1h", "-c", script]);
    let (holder, main) = (sandbox.process("holder"), sandbox.process("main"));
    let next = sandbox.submit(&["--gpus", "1", "-c", &format!("! kill -0 {}", holder.pid)]);

    let cancel = sandbox.start(&["cancel", &id]);
    main.await_end();
    sandbox.await_state(&id, "cancelling");
    assert_eq!(sandbox.state_of(&next), "pending");

    sandbox.kill(holder);
    cancel.finish().ok();
    assert_ended(&sandbox.wait(&next), "succeeded", 0);
}

#[test]
fn a_group_kill_sends_term_to_the_group_only_and_kill_to_the_whole_tree() {
    let sandbox = Sandbox::new();
    let script = "setsid fixture linger outside & fixture linger inside & wait";
    let id = sandbox.submit(&["--kill-mode", "group", "--grace", "1h", "-c", script]);
    let (outside, inside) = (sandbox.process("outside"), sandbox.process("inside"));

    let patient = sandbox.start(&["cancel", &id]);
    inside.await_end();
    sandbox.await_state(&id, "cancelling");
    assert!(outside.is_alive());

    sandbox.headlet(&["cancel", &id, "--force"]).ok();
    outside.assert_gone();
    patient.finish().ok();
}

#[test]
fn cancel_all_ends_running_jobs_and_starts_no_queued_one() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.submit(&["--", "touch", "ran"]);
    let main = sandbox.process("main");
    sandbox.headlet(&["cancel", "--all"]).ok();
    main.assert_gone();
    assert_eq!(column(&sandbox.jobs(), "state"), ["cancelled", "cancelled"]);
    assert!(!sandbox.exists("ran"));
}

#[test]
fn cancelling_a_finished_job_leaves_it_and_its_workers_next_job_alone() {
    let sandbox = Sandbox::new();
    let first = sandbox.submit(&["--", "true"]);
    sandbox.wait(&first);
    let second = sandbox.submit(&["--", "fixture", "await", "go"]);
    sandbox.worker_of(&second);
    sandbox.headlet(&["cancel", &first, "--force"]);
    sandbox.release("go");
    assert_ended(&sandbox.wait(&second), "succeeded", 0);
    assert_ended(&sandbox.status(&first), "succeeded", 0);
}

#[test]
fn an_interrupt_cancels_a_run() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "-c", "echo up; fixture linger main"]);
    run.await_output("up\n");
    let main = sandbox.process("main");
    run.signal_group(Signal::SIGINT);
    assert!(!run.finish().status.success());
    main.assert_gone();
    // `info` starts no agent, so the one that `run` started has survived the interrupt.
    sandbox.info();
    assert_eq!(sandbox.state_of("1"), "cancelled");
}

#[test]
fn a_second_interrupt_kills_at_once() {
    let sandbox = Sandbox::new();
    let run = sandbox.start(&["run", "--grace", "1h", "-c", &format!("echo up; {DEAF}")]);
    run.await_output("up\n");
    let main = sandbox.process("main");
    run.signal(Signal::SIGINT);
    sandbox.await_state("1", "cancelling");
    run.signal(Signal::SIGINT);
    assert!(!run.finish().status.success());
    main.assert_gone();
}

#[test]
fn interrupting_a_follower_leaves_the_job_running() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "echo up; fixture await go"]);
    // Tests that a script runs in the background inherit an ignored INT.
    let follower = sandbox.start_shell(&format!("exec env --default-signal=INT headlet logs {id} --follow"));
    follower.await_output("up\n");
    follower.signal(Signal::SIGINT);
    follower.finish();
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
}

#[test]
fn cleanup_reaches_work_that_was_handed_to_another_daemon() {
    let sandbox = Sandbox::new();
    let daemon =
        sandbox.start_shell("fixture await start; fixture linger container & fixture await stop; kill $!; wait");
    let cleanup = "kill -0 $(cat client.pid) 2>/dev/null || touch stop";
    let id = sandbox.submit(&["--cleanup", cleanup, "-c", "touch start; fixture linger client"]);
    let (container, _) = (sandbox.process("container"), sandbox.process("client"));

    sandbox.headlet(&["cancel", &id]).ok();

    assert!(sandbox.exists("stop"), "the cleanup runs once the tree is empty, and before cancel returns");
    daemon.finish();
    container.assert_gone();
}

#[test]
fn what_setup_starts_lives_until_the_job_ends_and_hangs_nothing() {
    let sandbox = Sandbox::new();
    let [setup, run] = ["setup", "run"].map(|phase| format!("nohup fixture linger {phase} & echo {phase} done"));
    let id = sandbox.submit(&["--grace", "1h", "--setup", &setup, "-c", &format!("{run}; fixture await go")]);
    let left = ["setup", "run"].map(|name| sandbox.process(name));
    assert!(left.iter().all(|process| process.is_alive()));

    sandbox.release("go");

    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    left.into_iter().for_each(Process::assert_gone);
    assert_eq!(sandbox.log(&id), "setup done\nrun done\n");
}

#[test]
fn leftovers_can_be_waited_for() {
    let sandbox = Sandbox::new();
    let script = "(fixture await go; echo late) & echo $$ > main.pid; exit 3";
    let id = sandbox.submit(&["--leftovers", "wait", "-c", script]);
    sandbox.process("main").await_end();
    assert_eq!(sandbox.state_of(&id), "running");
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "failed", 3);
    assert_eq!(sandbox.log(&id), "late\n");
}

#[test]
fn the_log_shows_a_cancel_going_down_the_cascade_and_back() {
    let sandbox = Sandbox::new().with("RUST_LOG", "headlet=debug");
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.process("main");
    sandbox.headlet(&["cancel", &id]).ok();
    sandbox.shut_down();
    let log = sandbox.agent_log();
    let places = [": Cancel", "Terminate", "TreeEmpty", ": Finished"].map(|message| log.find(message));
    assert!(places[0].is_some() && places.is_sorted(), "{places:?}");
}
