//! TERM and `--warn` reach the user's programs once each, and nothing around or below them until they have ended.

use crate::harness::*;

/// The grace period is far longer than a test may take, so no ending here comes from KILL.
fn submit(sandbox: &Sandbox, job: &[&str]) -> String {
    sandbox.submit(&[&["--grace", "1h"], job].concat())
}

fn submit_in_main_mode(sandbox: &Sandbox, job: &[&str]) -> String {
    submit(sandbox, &[&["--kill-mode", "main"], job].concat())
}

fn a_trainer_saves_however_it_was_started(sandbox: &Sandbox) {
    sandbox.write("task.yaml", "setup: fixture linger daemon &\nrun: |\n  cd .\n  fixture train t 2>&1 | tee t.log\n");
    sandbox.write_program("train.sh", "trap 'echo tidied' EXIT; fixture train t; touch over");
    let stack = "fixture launch collect timeout 100 fixture launch forward fixture launch wait ./train.sh | tee t.log";
    let ways: [&[&str]; 21] = [
        &["-c", "fixture launch wait fixture train t; touch over"],
        &["-c", "fixture launch collect fixture train t; touch over"],
        &["-c", "fixture launch forward fixture train t; touch over"],
        &["-c", "fixture launch note fixture train t; touch over"],
        &["-c", "trap 'kill 0' TERM; fixture train t & wait"],
        &["-c", "for seed in 1 2; do fixture train t; done; touch over"],
        &["-c", "echo 1 2 | xargs -n 1 fixture train t"],
        &["-c", stack],
        &["--kill-mode", "main", "-c", "fixture train t | tee t.log"],
        &["--", "fixture", "train", "t"],
        &["-c", "fixture train t; touch over"],
        &["-c", "fixture train t | tee t.log | sort"],
        &["-c", "yes | fixture train t | while read line; do echo $line; done"],
        &["-c", "seq 100000000 | fixture train t"],
        &["-c", "exec > >(tee t.log); fixture train t; touch over"],
        &["-c", "trap 'echo tidied' EXIT; fixture train t & wait"],
        &["-c", "fixture linger helper & fixture train t; touch over"],
        &["-c", "fixture train t & sleep 100"],
        &["--", "timeout", "100", "fixture", "train", "t"],
        &["--", "./train.sh"],
        &["task.yaml"],
    ];
    for job in ways {
        sandbox.shell("rm -f t.pid t.saved").ok();
        let id = submit(sandbox, job);
        let trainer = sandbox.process("t");
        sandbox.headlet(&["cancel", &id]).ok();
        trainer.assert_gone();
        assert_eq!(sandbox.read("t.saved"), "saved\n", "{job:?}: {}", sandbox.log(&id));
        assert!(sandbox.log(&id).starts_with("saving on 15\n"), "{job:?}: {}", sandbox.log(&id));
        assert!(!sandbox.exists("over"), "{job:?}");
    }
}

in_every_setting!(a_trainer_saves_however_it_was_started);

#[test]
fn a_driver_does_not_go_on_and_a_scripts_traps_run_after_the_save() {
    let sandbox = Sandbox::new();
    for script in [
        "trap 'cp t.saved copy; exit' TERM; bash -c 'fixture train t; touch went-on'",
        "trap 'cp t.saved copy; exit' TERM; (fixture train t; touch went-on) & wait",
        "trap 'echo saved >copy; exit' TERM; bash -c 'fixture linger t; touch went-on'",
        "trap 'cp t.saved copy' EXIT; fixture drive wait",
        "trap 'cp t.saved copy; exit' TERM; output=$(fixture train t); touch went-on",
        "trap 'cp t.saved copy; exit' TERM; fixture drive collect",
    ] {
        sandbox.shell("rm -f t.* copy").ok();
        let id = submit(&sandbox, &["-c", script]);
        sandbox.process("t");
        sandbox.headlet(&["cancel", &id]).ok();
        assert_eq!(sandbox.read("copy"), "saved\n", "{script}");
        assert!(!sandbox.exists("went-on"), "{script}");
    }
}

#[test]
fn a_trap_that_waits_for_its_command_is_not_left_to_kill() {
    let sandbox = Sandbox::new();
    let script = "trap 'wait; touch saved' TERM; sh -c 'echo $$ >p; mv p t.pid; exec sleep 600' & wait";
    let id = sandbox.submit(&["--grace", "6s", "-c", script]);
    sandbox.process("t");
    sandbox.headlet(&["cancel", &id]).ok();
    assert!(sandbox.exists("saved"));
}

#[test]
fn a_trainer_gets_one_term_whatever_its_parent_does_with_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write("t.slow", "");
    let id = submit(&sandbox, &["--", "fixture", "drive", "leave"]);
    let [parent, _] = ["leave", "t"].map(|name| sandbox.process(name));
    let cancel = sandbox.start(&["cancel", &id]);
    parent.await_end();
    eventually("the save to begin", || sandbox.exists("t.saving"));
    sandbox.shell("rm t.slow").ok();
    cancel.finish().ok();
    assert!(sandbox.exists("t.saved"), "{}", sandbox.log(&id));

    sandbox.shell("rm t.*").ok();
    let id = submit(&sandbox, &["--", "fixture", "drive", "note"]);
    sandbox.process("t");
    sandbox.headlet(&["cancel", &id, "--grace", "6s"]).ok();
    assert!(sandbox.exists("t.saved"), "{}", sandbox.log(&id));
}

#[test]
fn programs_side_by_side_get_term_while_another_still_saves() {
    let sandbox = Sandbox::new();
    sandbox.write("a.slow", "");
    let id = submit(&sandbox, &["-c", "fixture train a & fixture linger plain & fixture train b; touch over"]);
    let [_, b, plain] = ["a", "b", "plain"].map(|name| sandbox.process(name));
    let cancel = sandbox.start(&["cancel", &id]);
    b.await_end();
    plain.await_end();
    sandbox.shell("rm a.slow").ok();
    cancel.finish().ok();
    assert!(sandbox.exists("a.saved") && sandbox.exists("b.saved") && !sandbox.exists("over"));
}

#[test]
fn work_that_a_script_only_starts_is_waited_for_and_gives_the_result() {
    let sandbox = Sandbox::new();
    sandbox.write_program("launch.sh", "nohup sh -c 'fixture await go; touch model' >train.log 2>&1 &\necho started");
    sandbox.write("task.yaml", "setup: fixture linger daemon &\nrun: ./launch.sh");
    for job in [&["--", "./launch.sh"][..], &["task.yaml"], &["-c", "(fixture await go && touch model) & disown"]] {
        sandbox.shell("rm -f go model").ok();
        let id = submit(&sandbox, job);
        eventually("the wait", || {
            sandbox.status(&id)["reason"].as_str().is_some_and(|reason| reason.contains("with &"))
        });
        sandbox.release("go");
        assert_eq!(sandbox.wait(&id)["state"], "succeeded", "{job:?}");
        assert!(sandbox.exists("model"), "{job:?}");
    }
    sandbox.headlet(&["run", "-c", "(while [ -e /proc/$$ ]; do :; done; exit 3) & true &"]).exits(3);

    let id = submit(&sandbox, &["-c", "fixture train t &"]);
    sandbox.process("t");
    sandbox.headlet(&["cancel", &id]).ok();
    assert!(sandbox.exists("t.saved"));
}

#[test]
fn a_helper_beside_the_command_is_ended_and_named() {
    let sandbox = Sandbox::new();
    let id = submit(&sandbox, &["-c", "fixture linger helper & fixture await helper.pid; echo done"]);
    let job = sandbox.wait(&id);
    assert_eq!(job["state"], "succeeded");
    assert_reason(&job, "left running was ended: fixture");
    let run = sandbox.headlet(&["run", "-c", "fixture linger other & fixture await other.pid; true"]).exits(0);
    assert!(run.stderr.contains("left running was ended"), "{}", run.stderr);
    sandbox.headlet(&["run", "--leftovers", "kill", "-c", "fixture linger work &"]).ok();
}

#[test]
fn in_main_mode_the_script_goes_on_and_its_next_program_is_asked_only_if_it_handles_term() {
    let sandbox = Sandbox::new();
    let script = "(fixture train a & fixture train b & wait); fixture await go && touch copied; fixture train next";
    let id = submit_in_main_mode(&sandbox, &["-c", script]);
    let _ = (sandbox.process("a"), sandbox.process("b"));
    let cancel = sandbox.start(&["cancel", &id]);
    eventually("the copy", || sandbox.processes().iter().any(|it| it.command_line().starts_with("fixture await")));
    sandbox.release("go");
    cancel.finish().ok();
    assert!(["a.saved", "b.saved", "copied"].iter().all(|name| sandbox.exists(name)));
}

#[test]
fn a_launcher_cannot_end_a_rank_that_is_still_saving_when_another_has_failed() {
    let sandbox = Sandbox::new();
    for is_warned in [false, true] {
        sandbox.shell("rm -f *.pid *.saved; touch 1.slow").ok();
        let id = submit(
            &sandbox,
            &["--timeout", "9h", "--warn", "USR1@1h", "--", "fixture", "launch", "ranks", "fixture", "rank"],
        );
        let [launcher, ..] = ["ranks", "0", "1"].map(|name| sandbox.process(name));

        let order = if is_warned { &["edit", &id, "--timeout", "1h1ms"][..] } else { &["cancel", &id] };
        let order = sandbox.start(order);

        eventually("the launcher to be stopped", || launcher.is_stopped());
        sandbox.shell("rm 1.slow").ok();
        order.finish().ok();
        sandbox.wait(&id);
        assert!(sandbox.exists("0.saved") && sandbox.exists("1.saved"), "{}", sandbox.log(&id));
    }
}

#[test]
fn kill_still_covers_the_tree() {
    let sandbox = Sandbox::new();
    let id = submit(&sandbox, &["-c", "trap '' TERM; setsid fixture linger child & fixture linger main; :"]);
    let processes = [sandbox.process("child"), sandbox.process("main")];
    sandbox.headlet(&["cancel", &id, "--grace", "100ms"]).ok();
    for process in processes {
        process.assert_gone();
    }
    assert_reason(&sandbox.status(&id), "KILL");
}

#[test]
fn the_setting_is_the_default_and_the_flag_beats_it() {
    let sandbox = Sandbox::new().with("HEADLET_KILL_MODE", "tree");
    for (name, flags, saves) in [("a", &[][..], false), ("b", &["--kill-mode", "auto"], true)] {
        let mut id = sandbox.submit(&[flags, &["--", "fixture", "train", name]].concat());
        for _ in 0..2 {
            sandbox.process(name);
            sandbox.headlet(&["cancel", &id]).ok();
            assert_eq!(sandbox.exists(&format!("{name}.saved")), saves);
            sandbox.shell(&format!("rm -f {name}.*")).ok();
            id = sandbox.headlet(&["rerun", &id]).ok().trim().into();
        }
    }
}

#[test]
fn a_warning_reaches_the_program_or_the_script_that_traps_it() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "run: fixture train d | tee d.log");
    sandbox.write("trap.yaml", "run: trap 'echo saving on 10; exit' USR1; while :; do sleep 0.01; done");
    let ways: [&[&str]; 7] = [
        &["--", "fixture", "launch", "collect", "fixture", "launch", "forward", "fixture", "train", "e"],
        &["--", "fixture", "train", "a"],
        &["-c", "fixture linger helper & fixture train b | tee b.log; kill $!"],
        &["-c", "trap 'kill -USR1 $!; wait; exit 0' USR1; fixture train c & wait; exit 1"],
        &["-c", "trap 'echo saving on 10; exit' USR1; while :; do sleep 0.01; done"],
        &["task.yaml"],
        &["trap.yaml"],
    ];
    let warned = ["--cpus", "0", "--timeout", "1h3s", "--warn", "USR1@1h"];
    for (id, job) in ways.map(|job| (sandbox.submit(&[&warned, job].concat()), job)) {
        assert_eq!(sandbox.wait(&id)["state"], "succeeded", "{job:?}: {}", sandbox.log(&id));
        assert_eq!(sandbox.log(&id), "saving on 10\n", "{job:?}");
    }
}

#[test]
fn a_warning_needs_a_longer_time_limit_and_is_named_if_it_kills() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["submit", "--warn", "USR1@1m", "--", "true"]).refused(&["--timeout"]);
    sandbox.headlet(&["submit", "--warn", "USR1@1m", "--timeout", "1m", "--", "true"]).refused(&["more than 1m"]);
    let id = sandbox.submit(&["--warn", "USR1@1h", "--timeout", "1h10ms", "--", "sleep", "100"]);
    assert_reason(&sandbox.wait(&id), "SIGUSR1; it had been warned");
}

#[test]
fn only_a_time_limit_is_retried_if_so_asked_whatever_the_exit_code() {
    let sandbox = Sandbox::new();
    let script = "trap 'exit 0' TERM; [ $HEADLET_ATTEMPT = 1 ] || exit 143; sleep 100 & wait";
    let retried = ["--retries", "5", "--retry-delay", "0", "--retry-on", "timeout", "--timeout", "2s", "-c", script];
    assert_eq!(column(&sandbox.wait(&sandbox.submit(&retried))["attempts"], "state"), ["timed_out", "failed"]);
}
