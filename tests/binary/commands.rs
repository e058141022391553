//! Running one job: what it is given, and what comes back.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::*;

#[test]
fn run_starts_an_agent_and_prints_only_the_jobs_output() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.headlet(&["run", "-c", "echo hello; echo world >&2"]).ok(), "hello\nworld\n");
}

#[test]
fn run_and_wait_exit_with_the_jobs_code() {
    let sandbox = Sandbox::new();
    let cases = [("false", 1, "code 1"), ("exit 42", 42, "code 42"), ("ulimit -c 0; kill -SEGV $$", 139, "SIGSEGV")];
    for (id, (script, code, reason)) in ["1", "2", "3"].into_iter().zip(cases) {
        sandbox.headlet(&["run", "-c", script]).exits(code);
        sandbox.headlet(&["wait", id]).exits(code);
        let job = sandbox.status(id);
        assert_ended(&job, "failed", code);
        assert_reason(&job, reason);
    }
}

#[test]
fn waiting_for_several_jobs_succeeds_only_if_all_did() {
    let sandbox = Sandbox::new();
    let [first, second] = [(); 2].map(|()| sandbox.submit(&["--", "true"]));
    sandbox.headlet(&["wait", &first, &second]).ok();
    sandbox.headlet(&["wait", "--all"]).ok();
    let failing = sandbox.submit(&["--", "false"]);
    sandbox.headlet(&["wait", &failing, &first]).exits(1);
    sandbox.headlet(&["wait", "--all"]).exits(1);
}

#[test]
fn arguments_are_exact_and_a_script_goes_to_the_shell() {
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox.headlet(&["run", "--", "printf", "[%s]", "a 'b'", "", "$X", "--name"]).ok(),
        "[a 'b'][][$X][--name]"
    );
    sandbox.headlet(&["run", "-c", "echo hi > f"]).ok();
    assert_eq!(sandbox.read("f"), "hi\n");
}

#[test]
fn arguments_directories_and_variables_need_not_be_utf8() {
    let sandbox = Sandbox::new();
    let odd = OsStr::from_bytes(b"a\xff\nb");
    let directory = sandbox.path("").join(odd);
    std::fs::create_dir(&directory).unwrap();
    let mut command = sandbox.command("headlet");
    command.args(["run", "--", "bash", "-c", r#"printf '%s|' "$0" "$ODD" "${PWD##*/}""#]).arg(odd);
    let run = sandbox.spawn(command.env("ODD", odd).current_dir(directory)).finish().exits(0);
    assert_eq!(run.stdout, b"a\xff\nb|".repeat(3));
    assert_eq!(sandbox.state_of("1"), "succeeded");
    sandbox.headlet(&["status", "1"]).ok();
}

#[test]
fn a_job_gets_its_callers_surroundings_and_not_the_agents() {
    let sandbox = Sandbox::new();
    sandbox.shell("AGENTS=1 headlet queue").ok();
    let report = "echo ${AGENTS-unset} $CALLERS $GIVEN ${PWD##*/} $(umask) $HEADLET_JOB_ID $HEADLET_ATTEMPT; cat";
    let script =
        format!("mkdir sub; cd sub; umask 027; echo input | CALLERS=a headlet run --env GIVEN=b=c -c '{report}'");
    assert_eq!(sandbox.shell(&script).ok(), "unset a b=c sub 0027 1 1\n");
    assert_eq!(sandbox.headlet(&["run", "--cwd", "sub", "-c", "basename $PWD"]).ok(), "sub\n");
}

#[test]
fn a_job_inherits_no_descriptors_and_no_blocked_or_ignored_signals() {
    let sandbox = Sandbox::new();
    sandbox.shell("trap '' HUP INT; headlet queue 7</dev/null").ok();
    assert_eq!(sandbox.headlet(&["run", "-c", "ls /proc/$$/fd; :"]).ok(), "0\n1\n2\n");
    let masks = sandbox.headlet(&["run", "--", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).ok();
    // The C library keeps the first real-time signals for itself.
    let standard = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap() & 0x7fff_ffff;
    assert_eq!(masks.lines().map(standard).collect::<Vec<_>>(), [0, 0], "{masks}");
}

#[test]
fn a_failing_line_ends_a_script_only_when_strict() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.headlet(&["run", "-c", "false; echo ok"]).ok(), "ok\n");
    assert_eq!(sandbox.headlet(&["run", "--strict", "-c", "false; echo ok"]).exits(1).text(), "");
}

#[test]
fn a_missing_program_fails_the_job_and_is_named() {
    let sandbox = Sandbox::new();
    let run = sandbox.headlet(&["run", "--", "no-such-program"]).exits(127);
    assert_contains(&(run.text() + &run.stderr), "no-such-program");
    let job = sandbox.status("1");
    assert_ended(&job, "failed", 127);
    assert_reason(&job, "no-such-program");
}

#[test]
fn a_directory_that_has_gone_fails_the_job_with_the_cause() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("fleeting")).unwrap();
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--cwd", "fleeting", "--", "true"]);
    std::fs::remove_dir(sandbox.path("fleeting")).unwrap();
    sandbox.headlet(&["resume"]).ok();
    let job = sandbox.wait(&id);
    assert_eq!(job["state"], "failed");
    assert_reason(&job, "fleeting");
    assert_reason(&job, "No such file or directory");
}

#[test]
fn an_unknown_id_is_a_one_line_error() {
    let sandbox = Sandbox::new();
    for command in ["status", "logs", "wait", "cancel", "rerun"] {
        sandbox.headlet(&[command, "41"]).refused(&["no job 41"]);
    }
}

#[test]
fn bad_usage_exits_with_two_and_submits_nothing() {
    let sandbox = Sandbox::new();
    for option in [["--timeout", "5"], ["--cpus", "many"], ["--gpus", "1.5"], ["--array", "9-1"], ["--kill-mode", "x"]]
    {
        let refusal = sandbox.headlet(&["submit", option[0], option[1], "--", "true"]).exits(2);
        assert_contains(&refusal.stderr, option[1]);
    }
    sandbox.headlet(&["submit"]).exits(2);
    sandbox.headlet(&["cancel"]).exits(2);
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn the_queue_lists_unfinished_jobs_unless_asked_for_all() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--name", "finished-one", "--", "true"]).ok();
    sandbox.submit(&["--name", "ongoing-one", "--", "fixture", "linger", "main"]);
    assert_eq!(column(&sandbox.headlet(&["queue", "--json"]).json(), "name"), ["ongoing-one"]);
    assert_eq!(column(&sandbox.jobs(), "name"), ["finished-one", "ongoing-one"]);
    let table = sandbox.headlet(&["queue"]).ok();
    assert!(table.contains("ongoing-one") && !table.contains("finished-one"), "{table}");
}

#[test]
fn a_repeated_key_makes_no_second_job_even_across_a_restart() {
    let sandbox = Sandbox::new();
    let job = ["submit", "--key", "once", "-c", "echo ran >> runs"];
    let racing: Vec<_> = (0..8).map(|_| sandbox.start(&job)).collect();
    racing.into_iter().for_each(|submit| assert_eq!(submit.finish().ok(), "1\n"));
    sandbox.wait("1");
    sandbox.kill_agent();
    assert_eq!(sandbox.headlet(&job).ok(), "1\n");
    assert_eq!(list(&sandbox.jobs()).len(), 1);
    assert_eq!(sandbox.read("runs"), "ran\n");
}

#[test]
fn a_job_records_its_cpu_time_and_peak_memory() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "fixture burn 200; fixture touch-memory 64; :"]);
    let usage = &sandbox.wait(&id)["usage"];
    assert!(usage["cpu_seconds"].as_f64() >= Some(0.19) && usage["peak_memory"].as_u64() >= Some(64 << 20), "{usage}");
    let next = sandbox.submit(&["--", "true"]);
    let usage = &sandbox.wait(&next)["usage"];
    assert!(usage["peak_memory"].as_u64() < Some(64 << 20), "the worker's last job is counted: {usage}");
}

#[test]
fn a_program_without_the_dashes_gets_a_hint() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "python", "train.py"]).refused(&["put `--` before it"]);
}

#[test]
fn a_key_gives_the_first_id_to_a_repeat_and_is_refused_for_another_job() {
    let sandbox = Sandbox::new();
    sandbox.write("sub/file", "");
    for (id, copy) in [("1", ""), ("2", "--snapshot")] {
        let submit =
            |shell: &str, flags: &str| sandbox.shell(&format!("{shell} headlet submit --key k{id} {copy} {flags}"));
        let first = submit("TOKEN=old", "--secret TOKEN --env A=1 --env B=2 -- true").ok();
        sandbox.wait(first.trim());
        sandbox.shut_down();
        let repeat =
            submit("umask 077; ulimit -n 200; TOKEN=new OTHER=1", "--secret TOKEN --env B=2 --env A=1 -- true");
        assert_eq!(repeat.ok(), first);
        for (part, shell, flags) in [
            ("command", "", "--env B=2 -- false"),
            ("variables", "", "--env B=3 -- true"),
            ("directory", "cd sub;", "--env B=2 -- true"),
            ("array", "", "--env B=2 --array 1-2 -- true"),
            ("resources", "", "--env B=2 --cpus 0.5 -- true"),
        ] {
            submit(shell, &format!("--secret TOKEN=x --env A=1 {flags}")).refused(&["another key", part]);
        }
    }
    assert_eq!(list(&sandbox.jobs()).len(), 2);
}
