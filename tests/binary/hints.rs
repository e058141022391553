//! A slip on the command line gets help that fits what was meant.

use crate::harness::*;

#[test]
fn a_program_without_its_two_dashes_is_answered_with_the_right_command() {
    let sandbox = Sandbox::new();
    sandbox.write_program("../bin/python", "true");
    sandbox.write_program("train", "true");
    sandbox.write("train.py", "import torch\nprint(1)\n");
    for (given, meant) in [
        ("submit train.py", "submit -- python train.py"),
        ("run python train.py", "run -- python train.py"),
        ("run --gpus 1 --strict python train.py --steps 3", "run --gpus 1 --strict -- python train.py --steps 3"),
        ("run python train.py -- --steps 3", "run -- python train.py --steps 3"),
        ("run python -c 'print(1)'", "run -- python -c 'print(1)'"),
        ("run --name=x train", "run --name=x -- ./train"),
        ("run 'python train.py'", "run -c 'python train.py'"),
    ] {
        let refusal = sandbox.shell(&format!("headlet {given}"));
        assert!(!refusal.status.success() && refusal.stderr.ends_with(&format!(": headlet {meant}\n")), "{refusal}");
    }
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn a_mistake_about_a_task_file_keeps_its_own_message() {
    let sandbox = Sandbox::new();
    sandbox.write("task", "rn: x");
    sandbox.headlet(&["run", "task"]).refused(&["rn"]);
    sandbox.headlet(&["run", "missing.yaml"]).refused(&["missing.yaml", "No such file"]);
    assert_contains(&sandbox.headlet(&["run", "a.yaml", "--gpu", "1"]).exits(2).stderr, "--gpus");
    assert_contains(&sandbox.headlet(&["run", "--timeout", "1:00:00", "--", "true"]).exits(2).stderr, "write 1h");
}

#[test]
fn a_program_that_is_not_found_says_what_may_have_been_meant() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "");
    assert_contains(&sandbox.headlet(&["run", "--", "train.py"]).exits(127).stderr, "its interpreter");
    assert_contains(&sandbox.headlet(&["run", "--", "python train.py"]).exits(127).stderr, "use -c");
}

#[test]
fn a_name_that_reads_as_an_id_is_warned_about() {
    let sandbox = Sandbox::new();
    for (name, is_warned_about) in [("42", true), ("0.1", true), ("lr0.1", false)] {
        let submit = sandbox.headlet(&["submit", "--name", name, "--", "true"]).exits(0);
        assert_eq!(submit.stderr.contains("reads as a job id"), is_warned_about, "{submit}");
    }
}

#[test]
fn ctrl_c_during_the_copy_stops_it_and_queues_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write_program("../bin/git", &format!("cd {}; exec fixture linger git", sandbox.quoted("")));
    sandbox.write("task.yaml", "workdir: {url: 'https://git.example/repo'}\nrun: 'true'");
    for command in ["run", "submit"] {
        let submit = sandbox.start(&[command, "task.yaml"]);
        let git = sandbox.process("git");
        submit.signal(Signal::SIGINT);
        assert_contains(&submit.finish().exits(130).stderr, "no job was queued");
        git.assert_gone();
        assert_eq!(sandbox.shell("rm git.pid; ls $HEADLET_HOME/snapshots").ok(), "");
    }
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn ctrl_c_too_late_to_stop_a_submit_says_what_became_of_the_job() {
    let mut sandbox = Sandbox::new();
    let policy =
        format!("grep -q jobs.launch || exit 0; cd {}; touch asked; fixture await go; rm go", sandbox.quoted(""));
    sandbox.set("HEADLET_POLICY", sandbox.write_program("policy", &policy));
    for (command, id, said, state) in
        [("run", "1", "cancelling job 1", "cancelled"), ("submit", "2", "job 2 was queued", "running")]
    {
        let submit = sandbox.start(&[command, "--", "sleep", "100"]);
        sandbox.await_file("asked");
        submit.signal(Signal::SIGINT);
        eventually("the note", || submit.stderr().contains("stopping the submit"));
        sandbox.shell("rm asked; touch go").ok();
        assert_contains(&submit.finish().stderr, said);
        sandbox.await_state(id, state);
    }
}
