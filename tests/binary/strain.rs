//! The promises when several things go wrong at once.

use crate::harness::*;

#[test]
fn a_job_without_its_marker_is_ended_after_everything_of_ours_was_killed() {
    let sandbox = Sandbox::new().with("HEADLET_CGROUPS", "off");
    let id = sandbox.submit(&["-c", "exec env -u HEADLET_WORKER fixture linger main"]);
    let main = sandbox.process("main");
    sandbox.await_job(&id, |job| !job["pid"].is_null());
    let worker = sandbox.worker_of(&id);
    let spawner = worker.parent();
    sandbox.kill_agent();
    sandbox.kill(spawner);
    sandbox.kill(worker);
    assert_eq!(sandbox.wait(&id)["state"], "failed");
    main.assert_gone();
}

#[test]
fn a_stopped_worker_does_not_hold_up_a_cancel() {
    for is_adopted in [false, true] {
        let sandbox = Sandbox::new();
        let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
        let main = sandbox.process("main");
        sandbox.signal(sandbox.worker_of(&id), Signal::SIGSTOP);
        if is_adopted {
            sandbox.kill_agent();
        }
        sandbox.headlet(&["cancel", &id]).ok();
        main.assert_gone();
    }
}

#[test]
fn a_stopped_idle_worker_holds_up_no_job() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "await", "go"]);
    let worker = sandbox.worker_of(&id);
    sandbox.release("go");
    sandbox.wait(&id);
    sandbox.signal(worker, Signal::SIGSTOP);
    sandbox.headlet(&["run", "--array", "1-4", "--", "true"]).ok();
}

#[test]
fn a_worker_that_nothing_continues_does_not_outlast_a_forced_cancel() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--cleanup", "touch cleaned", "--", "fixture", "linger", "main"]);
    let main = sandbox.process("main");
    let worker = sandbox.worker_of(&id);
    // Under a debugger, CONT does nothing.
    sandbox.write("hold.c", HOLD);
    let debugger = sandbox.start_shell(&format!("cc hold.c -o hold && exec ./hold {}", worker.pid));
    eventually("the hold", || !debugger.process().is_alive() || worker.stat().is_some_and(|stat| stat.state == 't'));
    require!(debugger.process().is_alive().then_some(()).ok_or("ptrace"));
    sandbox.headlet(&["cancel", "--force", &id]).ok();
    main.assert_gone();
    assert_eq!((sandbox.state_of(&id), sandbox.exists("cleaned")), ("cancelled".into(), true));
    assert_eq!(sandbox.info()["load"]["free_cpus"], 4);
}

/// Stops a process as a debugger does, until it dies.
const HOLD: &str = "
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
int main(int count, char **words) {
    if (ptrace(PTRACE_ATTACH, atoi(words[1]), 0, 0)) return 1;
    while (wait(0) > 0) {}
}
";

#[test]
fn a_stopped_spawner_holds_up_no_job() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.process("main");
    sandbox.signal(sandbox.worker_of(&id).parent(), Signal::SIGSTOP);
    let each_awaits_all = "touch $HEADLET_ARRAY_INDEX; for other in {0..9}; do fixture await $other; done";
    sandbox.headlet(&["run", "--array", "0-9", "--cpus", "0", "-c", each_awaits_all]).ok();
}

#[test]
fn an_agent_starts_on_a_disk_that_filled_while_there_was_none() {
    let sandbox = require!(Sandbox::new().with_small_disk("4m"));
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    let main = sandbox.process("main");
    // By the second time, the first agent has given up the reserve.
    for _ in 0..2 {
        sandbox.shut_down();
        sandbox.shell("head -c 8M /dev/zero >>$HEADLET_HOME/filler").exits(1);
        sandbox.headlet(&["queue"]).ok();
    }
    sandbox.headlet(&["cancel", &id]).ok();
    main.assert_gone();
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn wait_all_sees_a_failure_that_could_not_be_stored_at_once() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "fixture await go; exit 7"]);
    sandbox.await_job(&id, |job| !job["pid"].is_null());
    let outsider = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    outsider.execute_batch("CREATE TRIGGER refuse BEFORE UPDATE ON jobs BEGIN SELECT raise(FAIL, 'no'); END").unwrap();
    let wait = sandbox.start(&["wait", "--all"]);
    eventually("it to wait", || wait.process().open_files() > 6);
    sandbox.release("go");
    eventually("the commit to fail", || sandbox.agent_log().contains("until the store can be written"));
    assert!(wait.process().is_alive());
    outsider.execute_batch("DROP TRIGGER refuse").unwrap();
    wait.finish().exits(1);
}

#[test]
fn an_empty_key_is_no_key() {
    let sandbox = Sandbox::new();
    assert_eq!([(); 2].map(|()| sandbox.submit(&["--key", "", "--", "true"])), ["1", "2"]);
}

#[test]
fn a_task_with_many_variables_runs_or_is_refused_at_once() {
    let sandbox = Sandbox::new();
    let variables = |count: usize, size: usize| {
        let lines = (0..count).map(|index| format!("  A{index}: {}\n", "x".repeat(size)));
        sandbox.write("task.yaml", format!("run: test -n \"$A1\"\nenvs:\n{}", lines.collect::<String>()));
        sandbox.shell("ulimit -s 8192; headlet run task.yaml")
    };
    variables(10, 100_000).ok();
    variables(10, 104_700).refused(&["Linux gives a program", "ulimit -s"]);
}

#[test]
fn callbacks_wait_for_room_in_their_lane() {
    let sandbox = Sandbox::new().with("HEADLET_LONG_WORKERS", "1").with("HEADLET_LONG_BURST", "0");
    let sandbox = sandbox.with("HEADLET_LANE_QUEUE", "1");
    sandbox.write(
        "task.yaml",
        format!("run: 'true'\nevent_callback: cd {}; fixture await go; echo $JOB_STATUS >>told\n", sandbox.quoted("")),
    );
    sandbox.headlet(&["run", "--array", "1-5", "task.yaml"]).ok();
    sandbox.release("go");
    let count = |status| sandbox.read("told").lines().filter(|line| *line == status).count();
    eventually("all to be told", || sandbox.exists("told") && count("SUCCEEDED") == 5);
    assert_eq!(count("STARTING"), 5);
}

#[test]
fn controls_in_a_name_are_shown_as_text() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--name", "a\u{202e}b\u{9b}c", "--", "true"]).ok();
    for command in [["queue", "--all"], ["status", "1"]] {
        assert_contains(&sandbox.headlet(&command).ok(), r"a\u{202e}b\u{9b}c");
    }
    assert_contains(&sandbox.headlet(&["status", "1", "--json"]).ok(), r"a\u202eb\u009bc");
}

#[test]
fn wait_knows_how_a_job_ended_that_was_pruned_while_it_waited_for_another() {
    let sandbox = Sandbox::new();
    let slow = sandbox.submit(&["--", "fixture", "await", "slow"]);
    let quick = sandbox.submit(&["-c", "fixture await quick; exit 3"]);
    let probe = sandbox.submit(&["--", "false"]);
    let wait = sandbox.start(&["wait", &slow, &quick, &probe]);
    // It asks in order, so by then it watches the others.
    eventually("it to wait", || wait.stderr().contains(&format!("job {probe} ")));
    sandbox.release("quick");
    eventually("it to tell of the failure", || wait.stderr().contains(&format!("job {quick} ")));
    sandbox.headlet(&["prune", "--yes"]).ok();
    sandbox.release("slow");
    assert!(!wait.finish().exits(1).stderr.contains("no job"));
}
