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

    sandbox.headlet(&["prune", "--yes"]).ok();
    assert!(result.exists());
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
    assert!(!result.exists());
}

#[test]
fn without_git_gitignore_still_applies_and_the_user_is_told_what_is_missing() {
    let sandbox = Sandbox::new();
    for (file, contents) in [("a.log", ""), ("b.log", ""), (".gitignore", "*.log\n!b.log"), (".git/HEAD", "")] {
        sandbox.write(file, contents);
    }
    let run = sandbox.shell("PATH=$(dirname $(command -v headlet)) headlet run --snapshot -- /bin/ls").exits(0);
    assert_eq!(run.text(), "b.log\n");
    assert_contains(&run.stderr, "git cannot list the files");
    assert_contains(&run.stderr, "what git ignores: a.log;");
}

#[test]
fn a_mount_under_sky_workdir_is_in_the_jobs_directory() {
    let sandbox = Sandbox::new();
    sandbox.write("model", "weights\n");
    sandbox.write("task.yaml", "workdir: .\nfile_mounts: {~/sky_workdir/in/m: model}\nrun: cat in/m\n");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "weights\n");
    assert!(!sandbox.home().join("sky_workdir").exists() && !sandbox.exists("in"));
}

#[test]
fn read_only_files_are_copied_placed_again_and_pruned_without_root() {
    let sandbox = Sandbox::new();
    sandbox.write("data/deep/.in/file", "one\n");
    sandbox.write("key", "key\n");
    sandbox.write("closed/file", "");
    let mounts = "{~/data: data, ~/key: key}";
    sandbox.write(
        "task.yaml",
        format!("workdir: .\nfile_mounts: {mounts}\nrun: cat ~/data/link ~/key; chmod -R a-w ~/data"),
    );
    let sandbox = sandbox.unprivileged();
    sandbox.shell("ln -s deep/.in/file data/link && chmod -R a-w data key && chmod 0 closed").ok();

    let first = sandbox.headlet(&["run", "task.yaml"]).exits(0);
    assert_contains(&first.stderr, "you may not read");
    sandbox.shell("chmod -R u+rwX . && echo two > data/deep/.in/file && chmod -R a-w data key").ok();
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "two\nkey\n");
    assert_eq!(sandbox.wait(sandbox.headlet(&["rerun", "1"]).ok().trim())["state"], "succeeded");
    assert_eq!(sandbox.log("3"), "one\nkey\n");

    // The copy is made before the agent finds that there is no such job to wait for.
    sandbox.headlet(&["submit", "--after", "99", "task.yaml"]).refused(&["99"]);
    let snapshots = || std::fs::read_dir(sandbox.state().join("snapshots")).unwrap().count();
    assert_eq!(snapshots(), 3);
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
    assert_eq!(snapshots(), 0);
    sandbox.shell("chmod -R u+w . ~").ok();
}

#[test]
fn a_mount_replaces_a_link_or_a_running_program_and_spares_its_own_source() {
    let sandbox = Sandbox::new();
    for file in ["config", "precious", "data/file"] {
        sandbox.write(file, format!("{file}\n"));
    }
    sandbox.shell("cp /bin/sh tool; cp tool ~/tool; ln -s $PWD/precious ~/config; ln -s $PWD/data ~/data").ok();
    let busy = sandbox.start_shell("~/tool -c 'touch started; fixture await done; :'");
    sandbox.await_file("started");
    sandbox
        .write("task.yaml", "file_mounts: {~/tool: tool, ~/config: config, ~/data: data}\nrun: cat ~/config ~/data/*");
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["task.yaml"]);
    sandbox.write("data/file", "edited\n");
    sandbox.headlet(&["resume"]).ok();
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    assert_eq!([sandbox.log(&id), sandbox.read("precious")], ["config\nedited\n", "precious\n"]);
    sandbox.release("done");
    busy.finish().ok();
}

#[test]
fn elements_that_place_one_mount_at_once_all_see_whole_files() {
    let sandbox = Sandbox::new();
    for number in 0..40 {
        sandbox.write(&format!("data/{}/{number}", number % 4), [b'x'; 10_000]);
    }
    sandbox.write("task.yaml", "file_mounts: {~/data: data}\nrun: find ~/data -type f -exec cat {} + | wc -c");
    let sandbox = sandbox.unprivileged();
    sandbox.shell("chmod -R a-w data").ok();
    let id = sandbox.submit(&["--array", "1-12", "task.yaml"]);
    assert_eq!((sandbox.wait(&id)["state"].as_str(), sandbox.log(&id)), (Some("succeeded"), "400000\n".repeat(12)));
    sandbox.shell("chmod -R u+w data").ok();
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
}

#[test]
fn a_recent_output_is_not_pruned_as_old_once_its_job_is_forgotten() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--snapshot", "-c", "echo result >out"]).ok();
    sandbox.headlet(&["prune", "--yes"]).ok();
    let prune = || sandbox.headlet(&["prune", "--snapshots", "--older-than", "7d"]).exits(0).stderr;

    sandbox.shell("find ../state/snapshots ! -name out -exec touch -d '8 days ago' {} +").ok();
    assert_contains(&prune(), "and 0 snapshots");
    sandbox.shell("find ../state/snapshots -exec touch -d '8 days ago' {} +").ok();
    assert_contains(&prune(), "and 1 snapshot");
}
