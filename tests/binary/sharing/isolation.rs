//! What a user cannot reach, or have root reach for them.

use super::Lab;
use crate::harness::assert_contains;

#[test]
fn a_job_reaches_neither_a_worker_nor_anothers_job() {
    let lab = require!(Lab::new());
    let id = lab.alice.submit(&["--secret", "KEY=hunter2", "--", "fixture", "linger", "job"]);
    let (job, state) = (lab.root.process("job").pid, lab.root.state());
    for attempt in [
        "kill -STOP $PPID".into(),
        "cat /proc/$PPID/environ".into(),
        format!("kill {job}"),
        format!("cat /proc/{job}/environ"),
        format!("echo forged >/proc/{job}/fd/1"),
        format!("ls {}/workers", state.display()),
    ] {
        let tried = lab.bob.headlet(&["run", "-c", &attempt]);
        let said = tried.text();
        assert!(!tried.status.success() && (said.contains("denied") || said.contains("not permitted")), "{tried}");
    }
    assert_eq!(lab.bob.headlet(&["run", "-c", "ls /proc/$$/fd; true"]).ok(), "0\n1\n2\n");
    assert!(!lab.bob.status(&id).to_string().contains("hunter2"));
    assert_eq!(lab.alice.state_of(&id), "running");
}

#[test]
fn root_reads_and_writes_nothing_on_a_users_word() {
    let lab = require!(Lab::new());
    lab.alice.shell("cd; mkdir work; echo private >work/secret; git init -q repo").ok();
    lab.bob.shell("cd; ln -s ../alice/work link; touch mine").ok();
    let alices = lab.root.home().join("alice").display().to_string();
    for fields in [
        "workdir: link".into(),
        format!("workdir: {{url: \"file://{alices}/repo\"}}"),
        "file_mounts: {~/copy: link/secret}".into(),
    ] {
        let tried =
            lab.bob.shell(&format!("cd; printf '%s\\n' '{fields}' 'run: \"true\"' >t.yaml; headlet run t.yaml"));
        assert!(!tried.status.success(), "{tried}");
    }
    // Only his own job sees it there, and nothing of hers.
    let task = format!("'file_mounts: {{{alices}/work/planted: mine}}' 'run: ls {alices}/work'");
    assert_eq!(lab.bob.shell(&format!("cd; printf '%s\\n' {task} >t.yaml; headlet run t.yaml")).ok(), "planted\n");
    lab.bob.shell(&format!("cd; TMPDIR={alices}/work/tmp headlet run -- true")).ok();
    // Neither is a link followed in place of the folder of snapshots.
    lab.bob.shell("cd; mkdir -p .local/state/headlet-snapshots; cd $_; rm -rf ./*; ln -s ~/link $(uname -n)").ok();
    lab.bob.headlet(&["prune", "--snapshots", "--yes"]).ok();

    assert_eq!(lab.alice.shell("ls ~/work").ok(), "secret\n");
    lab.bob.shell("grep -rs private ~").exits(1);
}

#[test]
fn nothing_outlives_a_job_by_posing_as_an_agent() {
    let lab = require!(Lab::new());
    let script = "HEADLET_HOME=~/own headlet submit -- fixture linger inner; fixture await inner.pid";
    lab.alice.headlet(&["run", "--grace", "1s", "-c", script]).ok();
    lab.root.process("inner").assert_gone();
}

#[test]
fn what_cannot_be_made_safe_is_refused_with_the_reason() {
    let lab = require!(Lab::new());
    lab.alice.headlet(&["submit", "--nodes", "2", "--", "true"]).refused(&["Ray's user"]);
    lab.alice.headlet(&["submit", "--grace", "1h", "--", "true"]).refused(&["--grace is at most"]);
    lab.root.write("stop.yaml", "resources: {autostop: 1}\nrun: 'true'");
    lab.alice.headlet(&["submit", "stop.yaml"]).refused(&["only an admin"]);
    lab.root.write("web.yaml", "service: {readiness_probe: /}\nrun: 'true'");
    lab.alice.headlet(&["serve", "up", "web.yaml", "--name", "w", "--listen", "127.0.0.1:80"]).refused(&["below 1024"]);
    lab.carol.headlet(&["shutdown", "--cancel"]).refused(&["only root"]);
}

#[test]
fn a_job_that_reads_its_own_output_cannot_hang_its_worker() {
    let lab = require!(Lab::new());
    let script = "cat /dev/fd/3 3>&1 >/dev/null & for line in {1..20000}; do echo x; done";
    lab.alice.headlet(&["run", "-c", script]).ok();
}

#[test]
fn an_id_that_is_no_users_gets_no_share() {
    let lab = require!(Lab::new());
    lab.root.shell("env -u HEADLET_HOME fixture become 100000 headlet queue").refused(&["no user with the id 100000"]);
}

#[test]
fn an_admin_who_reruns_a_job_hands_over_no_variable() {
    let lab = require!(Lab::new());
    lab.alice.shell("TOKEN=of-alice headlet run -c 'echo ${TOKEN-unset}'").ok();
    assert_contains(&lab.carol.shell("TOKEN=of-carol headlet rerun 1").exits(0).stderr, "without TOKEN,");
    lab.alice.shell("TOKEN=renewed headlet rerun 1").ok();
    assert_eq!(["2", "3"].map(|id| lab.alice.headlet(&["logs", id, "--follow"]).ok()), ["unset\n", "renewed\n"]);
}

#[test]
fn the_outputs_that_a_rerun_would_overwrite_are_copied_as_their_owner() {
    let lab = require!(Lab::new());
    lab.alice.shell("cd; headlet run --env LR=1 -c 'echo $LR >model'; headlet wait $(headlet rerun 1 --env LR=2)").ok();
    let copies = lab.alice.shell("cd; find .local/state -name model -user $(id -u) -exec cat {} model ';'").ok();
    assert_eq!(copies, "1\n2\n");
}
