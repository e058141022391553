//! A job whose paths, clean-ups or attendants hang.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::harness::*;

pub static FILE_SYSTEM: LazyLock<PathBuf> = LazyLock::new(|| compiled("cancel/hung_paths.c"));

/// A sandbox that may mount `far`.
fn with_fuse() -> Result<Sandbox, String> {
    std::fs::File::open("/dev/fuse").map_err(|_| "/dev/fuse")?;
    Sandbox::new().with("HEADLET_GPUS", "0").with("SERVER", &*FILE_SYSTEM).with_mounts("mkdir far")
}

/// `far` is mounted for as long as this lasts.
struct Far {
    sandbox: Sandbox,
    server: Process,
}

impl Far {
    fn new() -> Result<Self, String> {
        let sandbox = with_fuse()?;
        let server = sandbox.keep(sandbox.start_shell("exec $SERVER far"));
        sandbox.await_file("written");
        Ok(Self { sandbox, server })
    }

    fn resume(&self, file: &str) {
        std::fs::remove_file(self.sandbox.path(file)).unwrap();
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        self.server.signal(Signal::SIGKILL);
    }
}

/// Its `PATH` is searched for a container engine.
pub fn assert_a_hung_path_refuses_only_its_submit(user: &Sandbox, other: &Sandbox) {
    user.release("hang-lookup");
    let submit = user.start_shell(r#"h=$(command -v headlet); PATH=$PWD/far exec "$h" submit --image x -- true"#);
    user.await_file("hung");
    assert_eq!(other.headlet(&["run", "--", "echo", "fine"]).ok(), "fine\n");
    submit.finish().refused(&["PATH did not answer"]);
}

#[test]
fn a_submit_whose_path_hangs_is_refused_while_others_go_on() {
    let far = require!(Far::new());
    far.sandbox.ensure_agent();
    assert_a_hung_path_refuses_only_its_submit(&far.sandbox, &far.sandbox);
}

#[test]
fn an_output_that_hangs_keeps_no_gpu_and_is_said_to_be_incomplete() {
    for hang in ["hang-write", "hang-flush"] {
        let far = require!(Far::new());
        let sandbox = &far.sandbox;
        sandbox.release(hang);
        let id =
            sandbox.submit(&["--gpus", "1", "--output", "far/log", "-c", "echo said; [ -e hang-flush ] || sleep 600"]);
        sandbox.await_file("hung");
        let next = sandbox.submit(&["--gpus", "1", "--", "true"]);

        sandbox.headlet(&["cancel", "--force", &id]).ok();

        assert_eq!(sandbox.status(&id)["output_bytes"]["uncopied"], 5);
        assert_reason(&sandbox.status(&id), "could not be written to its --output");
        assert_contains(&sandbox.log(&id), "the copy of this log is incomplete");
        assert_ended(&sandbox.wait(&next), "succeeded", 0);
    }
}

#[test]
fn an_output_that_pauses_is_whole_in_the_end_and_one_that_fails_to_close_is_not() {
    let far = require!(Far::new());
    let sandbox = &far.sandbox;
    sandbox.release("hang-write");
    let id =
        sandbox.submit(&["--output", "far/log", "-c", "head -c 4M /dev/zero; touch went-on; head -c 20M /dev/zero"]);
    sandbox.await_file("went-on");
    far.resume("hang-write");
    assert_eq!(sandbox.wait(&id)["reason"], Value::Null);
    assert_eq!(sandbox.read("written").len(), 24 << 20);

    sandbox.release("fail-flush");
    assert_contains(&sandbox.headlet(&["run", "--output", "far/log", "--", "echo"]).exits(1).stderr, "--output");
}

#[test]
fn a_time_limit_holds_while_an_output_cannot_be_opened() {
    let far = require!(Far::new());
    far.sandbox.release("hang-lookup");
    let id = far.sandbox.submit(&["--timeout", "1s", "--output", "far/log", "--", "touch", "ran"]);
    assert_eq!(far.sandbox.wait(&id)["state"], "timed_out");
    assert!(!far.sandbox.exists("ran"));
}

#[test]
fn a_worker_answers_while_a_path_holds_up_its_jobs_start() {
    let far = require!(Far::new());
    let sandbox = &far.sandbox;
    sandbox.headlet(&["pause"]).ok();
    let path = format!("PATH={}:/usr/bin:/bin", sandbox.path("far").display());
    let id = sandbox.submit(&["--env", &path, "--", "touch", "ran"]);
    sandbox.release("hang-lookup");
    sandbox.headlet(&["resume"]).ok();
    sandbox.await_file("hung");

    // Only the kernel keeps the process now, and the worker is free to say so.
    assert_contains(&sandbox.headlet(&["cancel", "--force", &id]).exits(1).stderr, "KILL has not ended");
    far.resume("hang-lookup");
    assert_eq!(sandbox.wait(&id)["state"], "cancelled");
    assert!(!sandbox.exists("ran"));
}

#[test]
fn a_slow_start_that_fails_still_says_why() {
    let far = require!(Far::new());
    let sandbox = &far.sandbox;
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--", "far/file/program"]);
    sandbox.release("hang-lookup");
    sandbox.headlet(&["resume"]).ok();
    sandbox.await_job(&id, |job| job["pid"].is_number());
    far.resume("hang-lookup");
    assert_ended(&sandbox.wait(&id), "failed", 126);
    assert_reason(&sandbox.status(&id), "Not a directory");
}

#[test]
fn a_script_that_cannot_be_read_again_holds_up_no_cancel() {
    let far = require!(Far::new());
    let sandbox = &far.sandbox;
    let script = "fixture linger left & touch hang-lookup; /bin/true far/script";
    let id = sandbox.submit(&["--grace", "1s", "-c", script]);
    sandbox.await_file("hung");
    let left = sandbox.process("left");
    sandbox.headlet(&["cancel", &id]).ok();
    left.assert_gone();
}

#[test]
fn an_output_on_the_states_disk_leaves_room_for_other_jobs() {
    let sandbox = require!(Sandbox::new().with_small_disk("48m"));
    let copy = sandbox.state().join("copy");
    let id = sandbox.submit(&[
        "--log-limit",
        "1MB",
        "--output",
        copy.to_str().unwrap(),
        "--",
        "head",
        "-c",
        "60M",
        "/dev/zero",
    ]);
    assert_reason(&sandbox.wait(&id), "could not be written to its --output");
    assert_eq!(sandbox.headlet(&["run", "--", "echo", "fine"]).ok(), "fine\n");
}

#[test]
fn a_forced_cancel_bounds_a_clean_up_that_hangs_even_after_a_killed_worker() {
    let sandbox = Sandbox::new();
    let submit = |name: &str| {
        let cleanup = format!("trap '' TERM; exec fixture linger cleanup-{name}");
        let id = sandbox.submit(&["--cleanup", &cleanup, "--", "fixture", "linger", name]);
        sandbox.process(name);
        id
    };
    let [running, orphaned] = ["running", "orphaned"].map(submit);
    sandbox.kill(sandbox.worker_of(&orphaned));
    let cleanup = sandbox.process("cleanup-orphaned");

    sandbox.headlet(&["cancel", "--force", &running, &orphaned]).ok();

    cleanup.await_end();
    assert!(sandbox.exists("cleanup-running.pid"));
    assert_reason(&sandbox.status(&running), "cut a clean-up short");
}

#[test]
fn a_clean_up_that_outlives_a_forced_cancels_kill_does_not_run_again() {
    let far = require!(Far::new());
    let sandbox = &far.sandbox;
    let id = sandbox.submit(&["--cleanup", "echo once >>ran; cat far/file", "--", "fixture", "linger", "job"]);
    sandbox.process("job");
    sandbox.release("hang-lookup");

    assert_contains(&sandbox.headlet(&["cancel", "--force", &id]).exits(1).stderr, "KILL has not ended");

    far.resume("hang-lookup");
    assert_reason(&sandbox.wait(&id), "cut a clean-up short");
    assert_eq!(sandbox.read("ran"), "once\n");
}

#[test]
fn a_job_that_a_forced_clean_up_submits_is_in_no_hurry() {
    let sandbox = Sandbox::new();
    let cleanup = "echo $HEADLET_SECONDS_LEFT >left; headlet submit -c 'echo ${HEADLET_SECONDS_LEFT-no} ${HEADLET_FORCED-no}' >next";
    let id = sandbox.submit(&["--cleanup", cleanup, "--", "fixture", "linger", "job"]);
    sandbox.process("job");

    sandbox.headlet(&["cancel", "--force", &id]).ok();

    assert!(sandbox.read("left").trim().parse::<u64>().is_ok());
    let next = sandbox.read("next");
    sandbox.wait(next.trim());
    assert_eq!(sandbox.log(next.trim()), "no no\n");
}

#[test]
fn a_forced_cancel_frees_what_waits_for_an_attendants_mount_and_cuts_the_closing_step_short() {
    let closing =
        r#"cd ~/../work && { [ "$HEADLET_CUT_SHORT" ] || exec fixture linger closing; touch tidied; }; exit 1"#;
    let step = json!({"phase": "Run", "argv": ["sh", "-c", closing], "env": {}});
    let last_steps = json!({"cleanups": [], "closing": {"step": step, "activity": null, "failure": "unsent"}});
    let sandbox = require!(with_fuse()).with("HEADLET_LAST_STEPS", last_steps.to_string());
    let script = "echo $PPID >worker.pid; ln -s /bin/sh headlet-attend; setsid ./headlet-attend -c '$SERVER far; :' &
                  fixture await written; touch hang-lookup; cat far/file";
    let contain = sandbox.start_shell(&format!(
        "HEADLET_UNCLOSED=said exec headlet contain -- sh {}",
        sandbox.write_program("job", script).display()
    ));
    sandbox.await_file("hung");

    sandbox.signal(sandbox.process("worker"), Signal::SIGUSR2);

    contain.finish();
    assert!(sandbox.exists("closing.pid") && sandbox.exists("tidied"));
    assert_eq!(sandbox.read("said"), "unsent");
}
