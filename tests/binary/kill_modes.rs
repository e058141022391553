//! `--kill-mode main` and `--warn` reach the user's program, and nothing around or below it.

use crate::harness::*;

/// The grace period is far longer than a test may take, so no ending here comes from KILL.
fn submit_in_main_mode(sandbox: &Sandbox, job: &[&str]) -> String {
    sandbox.submit(&[&["--kill-mode", "main", "--grace", "1h"], job].concat())
}

fn a_trainer_saves_however_it_was_started(sandbox: &Sandbox) {
    sandbox.write("task.yaml", "setup: fixture linger daemon &\nrun: |\n  cd .\n  fixture train t 2>&1 | tee t.log\n");
    sandbox.write_program("train.sh", "trap 'echo tidied' EXIT; fixture train t; echo over");
    let ways: [&[&str]; 12] = [
        &["--", "fixture", "train", "t"],
        &["-c", "fixture train t; echo over"],
        &["-c", "fixture train t | tee t.log | sort"],
        &["-c", "yes | fixture train t | while read line; do echo $line; done"],
        &["-c", "seq 100000000 | fixture train t"],
        &["-c", "exec > >(tee t.log); fixture train t; echo over"],
        &["-c", "trap 'echo tidied' EXIT; fixture train t & wait"],
        &["-c", "fixture linger helper & fixture train t; echo over"],
        &["-c", "fixture train t & sleep 100"],
        &["--", "timeout", "100", "fixture", "train", "t"],
        &["--", "./train.sh"],
        &["task.yaml"],
    ];
    for job in ways {
        sandbox.shell("rm -f t.pid t.saved").ok();
        let id = submit_in_main_mode(sandbox, job);
        let trainer = sandbox.process("t");
        sandbox.headlet(&["cancel", &id]).ok();
        trainer.assert_gone();
        assert_eq!(sandbox.read("t.saved"), "saved\n", "{job:?}: {}", sandbox.log(&id));
        assert!(sandbox.log(&id).starts_with("saving on 15\n"), "{job:?}: {}", sandbox.log(&id));
    }
}

in_every_setting!(a_trainer_saves_however_it_was_started);

#[test]
fn trainers_side_by_side_all_save_and_the_next_program_is_asked_only_if_it_handles_term() {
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
fn torchruns_ranks_are_asked_first_and_it_cannot_end_one_that_is_still_saving() {
    let sandbox = Sandbox::new();
    // One rank saves and succeeds, one dies of the signal, and one takes its time.
    let ranks = "fixture train quick & fixture linger failing & ./rank &";
    let launcher = &format!("trap 'touch asked; exit' TERM; echo $$ > launcher.pid; {ranks} wait; sleep 100 & wait");
    sandbox.write_program("torchrun", launcher);
    sandbox.write_program("rank", "trap '' TERM; exec fixture linger slow");
    let id = submit_in_main_mode(&sandbox, &["--", "./torchrun"]);
    let [launcher, quick, _, slow] = ["launcher", "quick", "failing", "slow"].map(|name| sandbox.process(name));

    let cancel = sandbox.start(&["cancel", &id]);

    quick.await_end();
    eventually("the launcher to be stopped", || launcher.is_stopped());
    assert!(sandbox.exists("quick.saved") && !sandbox.exists("asked"));
    sandbox.kill(slow);
    cancel.finish().ok();
    assert!(sandbox.exists("asked"));
}

#[test]
fn kill_still_covers_the_tree() {
    let sandbox = Sandbox::new();
    let id =
        submit_in_main_mode(&sandbox, &["-c", "trap '' TERM; setsid fixture linger child & fixture linger main; :"]);
    let processes = [sandbox.process("child"), sandbox.process("main")];
    sandbox.headlet(&["cancel", &id, "--grace", "100ms"]).ok();
    for process in processes {
        process.assert_gone();
    }
    assert_reason(&sandbox.status(&id), "KILL");
}

#[test]
fn the_setting_is_the_default_and_the_flag_beats_it() {
    let sandbox = Sandbox::new().with("HEADLET_KILL_MODE", "main");
    for (name, flags, saves) in [("a", &[][..], true), ("b", &["--kill-mode", "tree"], false)] {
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
    let ways: [&[&str]; 6] = [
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
