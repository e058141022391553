//! Copies of a job's files, made at submit.

use std::path::PathBuf;

use crate::harness::*;

const LIST_FILES: &str = "find . -type f ! -name '.*' | sort";

#[test]
fn later_edits_do_not_change_a_queued_job() {
    let sandbox = Sandbox::new();
    sandbox.write("project/input", "old\n");
    sandbox.write("extra", "mounted\n");
    sandbox.write("task.yaml", "workdir: project\nfile_mounts: {~/placed: extra}\nrun: cat input ~/placed\n");
    sandbox.headlet(&["pause"]).ok();
    let ids = [sandbox.submit(&["task.yaml"]), sandbox.submit(&["--snapshot", "--", "cat", "project/input"])];
    ["project/input", "extra"].into_iter().for_each(|file| sandbox.write(file, "new\n"));
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "--all"]).ok();
    assert_eq!(ids.map(|id| sandbox.log(&id)), ["old\nmounted\n", "old\n"]);
}

#[test]
fn skyignore_applies_or_else_gitignore() {
    let sandbox = Sandbox::new();
    for (file, contents) in [("a.log", ""), ("b.bin", ""), ("c.txt", ""), (".gitignore", "*.log\n")] {
        sandbox.write(file, contents);
    }
    assert_eq!(sandbox.headlet(&["run", "--snapshot", "-c", LIST_FILES]).ok(), "./b.bin\n./c.txt\n");
    sandbox.write(".skyignore", "*.bin\n");
    assert_eq!(sandbox.headlet(&["run", "--snapshot", "-c", LIST_FILES]).ok(), "./a.log\n./c.txt\n");
}

#[test]
fn a_file_that_is_named_is_copied_even_if_ignored() {
    let sandbox = Sandbox::new();
    sandbox.write(".skyignore", "*.bin\n");
    sandbox.write("model.bin", "weights\n");
    sandbox.write("task.yaml", "workdir: .\nfile_mounts: {~/model: model.bin}\nrun: cat ~/model\n");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "weights\n");
}

#[test]
fn a_workdir_that_is_missing_or_a_file_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("plain-file", "");
    for workdir in ["plain-file", "not-there"] {
        sandbox.write("task.yaml", format!("workdir: {workdir}\nrun: 'true'\n"));
        sandbox.headlet(&["submit", "task.yaml"]).refused(&[workdir]);
    }
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn the_user_is_told_where_outputs_are_and_pruning_keeps_them_unless_asked() {
    let sandbox = Sandbox::new();
    let run = sandbox.headlet(&["run", "--snapshot", "--", "touch", "result"]).exits(0);
    let job = sandbox.status("1");
    assert_contains(&run.stderr, job["snapshot"].as_str().unwrap());
    let result = PathBuf::from(job["cwd"].as_str().unwrap()).join("result");
    assert!(!sandbox.exists("result"));

    sandbox.headlet(&["prune"]).ok();
    assert!(result.exists());
    sandbox.headlet(&["prune", "--snapshots"]).ok();
    assert!(!result.exists());
}
