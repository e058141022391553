//! A rerun goes on with the same piece of work, and spares what succeeded.

use std::path::Path;

use crate::harness::*;

const NEEDS_FIX: &str = r#"[ $lr = 1 ] || [ -e "$HOME/fixed-$lr" ] || exit 3; echo "loss $lr""#;

fn fix(sandbox: &Sandbox, names: &str) {
    sandbox.shell(&format!("cd; for name in {names}; do touch fixed-$name; done")).ok();
}

/// Returns the new job once it is final.
fn rerun(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    sandbox.wait(sandbox.headlet(&[&["rerun"], arguments].concat()).ok().trim())
}

fn output(job: &Value, name: &str) -> String {
    std::fs::read_to_string(Path::new(job["cwd"].as_str().unwrap()).join(name)).unwrap()
}

fn failed_sweep() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--name", "sweep", "--each", "lr=1,2,3", "-c", NEEDS_FIX]).exits(3);
    sandbox
}

#[test]
fn a_sweeps_name_gives_each_runs_latest_result_through_reruns_and_a_restart() {
    let sandbox = failed_sweep();
    fix(&sandbox, "2");
    assert_reason(&rerun(&sandbox, &["sweep", "--failed"]), "1 of 3 elements did not succeed");
    fix(&sandbox, "3");
    sandbox.headlet(&["pause"]).ok();
    // The first id still means this piece of work.
    assert_eq!(sandbox.headlet(&["rerun", "1", "--failed"]).ok(), "3\n");
    sandbox.headlet(&["rerun", "1", "--failed"]).refused(&["rerun as job 3", "not over"]);
    sandbox.submit(&["--after", "sweep,sweep.0", "--", "true"]);
    sandbox.kill_agent();
    assert_eq!(column(&sandbox.members("sweep"), "state"), ["succeeded", "succeeded", "pending"]);
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "sweep", "sweep.0", "4"]).ok();

    assert_eq!(sandbox.status("sweep")["members"]["succeeded"], 3);
    assert_eq!([sandbox.log("sweep"), sandbox.log("sweep.1")], ["loss 1\nloss 2\nloss 3\n", "loss 2\n"]);
    let table = sandbox.headlet(&["logs", "sweep", "--last-line"]).ok();
    assert_eq!(table, "1.0\tlr=1\tloss 1\n2.1\tlr=2\tloss 2\n3.2\tlr=3\tloss 3\n");
    sandbox.headlet(&["rerun", "1", "--failed"]).refused(&["nothing to rerun"]);

    assert_eq!(rerun(&sandbox, &["sweep"])["id"], 5);
    assert!(list(&sandbox.members("sweep")).iter().map(|run| &run["id"]).eq([&json!(5); 3]));
}

#[test]
fn one_members_rerun_hides_no_others_failure() {
    let sandbox = failed_sweep();
    fix(&sandbox, "2 3");
    assert_eq!(rerun(&sandbox, &["sweep.1"])["state"], "failed");
    assert_eq!(column(&sandbox.members("sweep"), "state"), ["succeeded", "succeeded", "failed"]);
    assert_eq!(rerun(&sandbox, &["1.2"])["state"], "succeeded");
    assert_eq!(sandbox.log("sweep"), "loss 1\nloss 2\nloss 3\n");
}

#[test]
fn a_member_of_an_unfinished_sweep_is_rerun_alone_and_leaves_it_its_name() {
    let sandbox = Sandbox::new();
    sandbox.submit(&["--name", "sweep", "--cpus", "0", "--each", "n=0,1", "-c", "[ $n = 0 ] || fixture await go"]);
    sandbox.wait("1.0");
    let alone = rerun(&sandbox, &["sweep.0"]);
    assert!(alone["state"] == "succeeded" && list(&sandbox.members("2")).len() == 1, "{alone}");
    assert_eq!(rerun(&sandbox, &["2"])["members"]["succeeded"], 1);
    sandbox.release("go");
    assert_eq!(sandbox.wait("sweep")["id"], 1);
}

#[test]
fn a_job_whose_results_a_rerun_shows_is_pruned_only_with_it() {
    let sandbox = failed_sweep();
    fix(&sandbox, "2 3");
    sandbox.headlet(&["pause"]).ok();
    sandbox.headlet(&["rerun", "sweep", "--failed"]).ok();
    sandbox.headlet(&["prune", "--yes"]).ok();
    sandbox.headlet(&["resume"]).ok();
    sandbox.wait("sweep");
    sandbox.headlet(&["prune", "1"]).refused(&["results of job 2"]);
    assert_eq!(sandbox.log("sweep"), "loss 1\nloss 2\nloss 3\n");
    sandbox.headlet(&["prune", "1", "2"]).ok();
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn the_last_of_a_chain_of_reruns_keeps_all_before_it_from_a_prune() {
    let sandbox = failed_sweep();
    for _ in 0..3 {
        rerun(&sandbox, &["1.1"]);
    }
    sandbox.headlet(&["prune", "1", "2", "3"]).refused(&["results of job 4"]);
    sandbox.headlet(&["pause"]).ok();
    sandbox.headlet(&["rerun", "1.1"]).ok();
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_eq!(sandbox.status("5")["rerun_of"], "4.1");
    assert_eq!(list(&sandbox.members("5")).len(), 3);
    sandbox.headlet(&["cancel", "5"]).ok();
    assert_contains(&sandbox.headlet(&["prune", "--yes"]).stderr, "removed 5 jobs");
}

#[test]
fn a_skipped_job_that_is_queued_again_names_the_variables_that_it_lacks() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "false"]).exits(1);
    sandbox.shell("REPORT_TOKEN=of-the-first-shell headlet submit --after 1 -- true").ok();
    sandbox.wait("2");
    // Otherwise the rerun may fail again before the skipped job is looked at.
    sandbox.headlet(&["pause"]).ok();
    let notes = sandbox.headlet(&["rerun", "1", "--failed"]).stderr;
    assert!(notes.lines().any(|note| note.contains("job 4: ") && note.contains("REPORT_TOKEN")), "{notes}");
}

#[test]
fn what_a_failure_skipped_runs_once_all_that_it_needs_has_succeeded() {
    let sandbox = failed_sweep();
    sandbox.headlet(&["run", "--name", "other", "--env", "lr=4", "-c", NEEDS_FIX]).exits(3);
    sandbox.submit(&["--name", "summary", "--after", "sweep", "-c", "echo summary $X"]);
    sandbox.submit(&["--name", "report", "--after", "summary,other", "--", "true"]);
    sandbox.submit(&["--name", "secret", "--secret", "S=1", "--after", "sweep", "--", "true"]);

    sandbox.headlet(&["pause"]).ok();
    let again = sandbox.headlet(&["rerun", "sweep", "--failed"]).exits(0);
    sandbox.headlet(&["resume"]).ok();
    assert_contains(&again.stderr, "job 3 was skipped for it, and is queued again as job 7");
    assert_contains(&again.stderr, "job 5 stays skipped");
    assert_eq!(sandbox.wait("summary")["state"], "skipped");

    fix(&sandbox, "2 3 4");
    sandbox.headlet(&["pause"]).ok();
    sandbox.headlet(&["rerun", "sweep", "--failed", "--env", "X=1"]).ok();
    sandbox.headlet(&["rerun", "secret", "--secret", "S=2"]).ok();
    assert_reason(&sandbox.status("secret"), "waiting for job 8");
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["wait", "summary", "secret"]).ok();
    assert_eq!((sandbox.log("summary"), sandbox.status("report")["id"].clone()), ("summary\n".into(), json!(4)));

    rerun(&sandbox, &["other", "--failed"]);
    sandbox.headlet(&["wait", "report"]).ok();
}

#[test]
fn a_pipeline_goes_on_with_fresh_code_from_what_its_earlier_tasks_made() {
    let sandbox = Sandbox::new();
    let first = "echo rows >raw; echo made >>tracked; ln -s $PWD/raw latest; echo $SKYPILOT_TASK_IDS";
    let second = "echo $HEADLET_TASK_INDEX $SKYPILOT_TASK_IDS; bash clean.sh";
    sandbox.write("etl.yaml", format!("name: etl\n---\nworkdir: .\nrun: {first}\n---\nworkdir: .\nrun: {second}\n"));
    for (name, text) in [("clean.sh", "exit 1"), ("tracked", ""), ("obsolete", "")] {
        sandbox.write(name, text);
    }
    sandbox.headlet(&["run", "etl.yaml"]).exits(1);
    sandbox.shell("rm obsolete; echo 'cat raw tracked; echo clean >latest; [ ! -e obsolete ]' >clean.sh").ok();

    let again = rerun(&sandbox, &["etl", "--failed", "--snapshot"]);
    assert_ended(&again, "succeeded", 0);
    assert_eq!(sandbox.log("etl.1"), format!("1 {}rows\nmade\n", sandbox.log("etl.0")));
    assert_eq!([output(&sandbox.status("1"), "raw"), output(&again, "raw")], ["rows\n", "clean\n"]);
}

#[test]
fn a_failed_run_resumes_and_one_that_succeeded_is_neither_resumed_nor_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.write("notes", "submitted\n");
    sandbox.write("train.sh", r#"echo "$LR" | tee -a checkpoint notes; [ "$LR" != bad ]"#);
    let log = sandbox.home().join("train.log");
    let job = ["run", "--snapshot", "--env", "LR=bad", "--output", log.to_str().unwrap(), "--", "sh", "train.sh"];
    sandbox.headlet(&job).exits(1);
    sandbox.write("train.sh", "exit 9");

    let runs = [("1", "LR=a"), ("1", "LR=b"), ("2", "LR=c"), ("4", "LR=d")];
    let jobs = runs.map(|(id, value)| rerun(&sandbox, &[id, "--env", value]));
    assert_eq!(jobs.each_ref().map(|job| output(job, "checkpoint")), ["bad\na\n", "b\n", "c\n", "d\n"]);
    assert_eq!(output(&jobs[3], "notes"), "submitted\nd\n");
    assert_eq!(sandbox.shell("cat ~/train.log ~/train.log.5").ok(), "bad\na\nd\n");

    // That job 2 succeeded there is not forgotten with it.
    sandbox.headlet(&["prune", "2"]).ok();
    rerun(&sandbox, &["1", "--env", "LR=e"]);
    assert_eq!(output(&jobs[0], "checkpoint"), "bad\na\n");
}

#[test]
fn reruns_at_once_share_no_directory() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--snapshot", "-c", r#"echo "$LR" >model; [ "$LR" ]"#]).exits(1);
    sandbox.shell("for lr in 1 2 3; do headlet rerun 1 --env LR=$lr & done; wait").ok();
    let mut models = ["2", "3", "4"].map(|id| output(&sandbox.wait(id), "model"));
    models.sort();
    assert_eq!(models, ["1\n", "2\n", "3\n"]);
}

#[test]
fn a_member_that_succeeded_is_rerun_in_a_copy_with_the_others_outputs() {
    let sandbox = Sandbox::new().unprivileged();
    let script = "mkdir -p out-$n; echo $n$X >out-$n/model; chmod a-w out-$n";
    sandbox.headlet(&["run", "--snapshot", "--each", "n=0,1", "-c", script]).ok();
    let again = rerun(&sandbox, &["1.1", "--env", "X=x"]);
    assert_eq!(output(&sandbox.status("1"), "out-1/model"), "1\n");
    assert_eq!([output(&again, "out-0/model"), output(&again, "out-1/model")], ["0\n", "1x\n"]);
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
}

/// Reruns a job to its end. Returns the place of the copy that a note names.
fn kept_by_rerun(sandbox: &Sandbox, arguments: &[&str]) -> Option<std::path::PathBuf> {
    let again = sandbox.headlet(&[&["rerun"], arguments].concat()).exits(0);
    sandbox.wait(again.text().trim());
    again.stderr.lines().find_map(|note| Some(note.split_once(") is in ")?.1.into()))
}

#[test]
fn what_a_run_wrote_in_the_users_directory_is_copied_before_a_rerun_overwrites_it() {
    let sandbox = Sandbox::new().unprivileged();
    let script = "mkdir -p out .git env; echo $LR | tee out/model .git/index env/pyvenv.cfg";
    sandbox.shell("touch -d yesterday code").ok();
    sandbox.headlet(&["run", "--env", "LR=1", "-c", script]).ok();
    sandbox.shell("touch -d tomorrow notes").ok();

    let copies = ["LR=2", "LR=3"].map(|value| kept_by_rerun(&sandbox, &["1", "--env", value]).unwrap());
    assert_eq!(sandbox.read("out/model"), "3\n");
    sandbox.headlet(&["prune", "--yes"]).ok();
    for (copy, model) in copies.iter().zip(1..) {
        assert_eq!(sandbox.shell(&format!("cd {copy:?}; ls -A; cat out/model")).ok(), format!("out\n{model}\n"));
    }
    sandbox.headlet(&["prune", "--snapshots", "--yes"]).ok();
    assert!(!copies.iter().any(|copy| copy.exists()));
}

#[test]
fn a_sweeps_outputs_are_copied_whichever_job_made_them() {
    let sandbox = Sandbox::new();
    let script = format!("{NEEDS_FIX}; echo $lr$X >model-$lr");
    sandbox.headlet(&["run", "--name", "sweep", "--each", "lr=1,2", "-c", &script]).exits(3);
    fix(&sandbox, "2");
    assert_eq!(kept_by_rerun(&sandbox, &["sweep", "--failed"]), None);
    let copy = kept_by_rerun(&sandbox, &["sweep", "--env", "X=x"]).unwrap();
    assert_eq!(sandbox.shell(&format!("cat {copy:?}/model-* model-*")).ok(), "1\n2\n1x\n2x\n");
}

#[test]
fn a_rerun_says_nothing_if_nothing_was_written_and_is_refused_if_too_much_was() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    assert_eq!(kept_by_rerun(&sandbox, &["1"]), None);
    sandbox.headlet(&["run", "--", "truncate", "-s", "21G", "sparse"]).ok();
    sandbox.headlet(&["rerun", "3"]).refused(&["sparse", "too much", "--snapshot"]);
    assert_eq!(sandbox.shell("find $HEADLET_HOME -path '*/snapshots/*'").ok(), "");
}
