//! SkyPilot task files and pipelines.

use crate::harness::*;

fn with_task(yaml: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", yaml);
    sandbox
}

#[test]
fn a_task_runs_with_what_skypilot_scripts_expect() {
    let sandbox = with_task(
        r#"
name: train
resources: {cpus: 2+, memory: 1GB, accelerators: 'T4:1'}
envs: {RATE: 3.10}
setup: echo 'export FROM_SETUP=yes' >> ~/.bashrc
run: |
  false
  echo $RATE $FROM_SETUP $SKYPILOT_NODE_RANK $SKYPILOT_NUM_NODES $SKYPILOT_NUM_GPUS_PER_NODE $CUDA_VISIBLE_DEVICES
"#,
    )
    .with("HEADLET_GPUS", "7=T4");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "3.10 yes 0 1 1 7\n");
    let job = sandbox.status("1");
    assert!(job["name"] == "train" && job["resources"]["cpus"] == 2 && job["resources"]["memory"] == 1 << 30, "{job}");
}

#[test]
fn a_tasks_id_is_unique_across_machines_and_ranks_count_an_arrays_elements_even_in_a_rerun() {
    let ids = [(); 2].map(|()| {
        let sandbox = with_task("run: echo $SKYPILOT_TASK_ID; [ $HEADLET_ATTEMPT = 2 ]\n");
        let log = sandbox.headlet(&["run", "--retries", "1", "--retry-delay", "0s", "task.yaml"]).ok();
        let ids: Vec<String> = log.lines().filter(|line| line.ends_with("_1-0")).map(Into::into).collect();
        assert!(ids.len() == 2 && ids[0] == ids[1], "{log}");
        ids
    });
    assert_ne!(ids[0], ids[1]);

    let script = "echo $SKYPILOT_JOB_RANK/$SKYPILOT_NUM_JOBS $SKYPILOT_USER $SKYPILOT_CLUSTER_INFO";
    let sandbox = with_task(&format!("run: {script}; [ $HEADLET_ARRAY_INDEX != 7 ]\n"));
    let (alone, user) = (sandbox.headlet(&["run", "task.yaml"]).text(), sandbox.status("1")["user"].clone());
    assert_contains(&alone, &format!("0/1 {} {{", user.as_str().unwrap()));
    assert_contains(&alone, r#""cluster_name":"headlet""#);
    sandbox.wait(&sandbox.submit(&["--array", "1,5-9:2", "task.yaml"]));
    sandbox.headlet(&["rerun", "2", "--failed"]).ok();
    sandbox.wait("3");
    assert!(["2.7", "3.7"].iter().all(|element| sandbox.log(element).starts_with("2/4 ")), "{}", sandbox.log("3.7"));
}

#[test]
fn bashrc_changes_neither_the_gpus_nor_the_directory_nor_the_envs() {
    let sandbox = with_task(
        "resources: {accelerators: 'T4:1'}\nenvs: {A: \"it's\"}\nrun: echo $CUDA_VISIBLE_DEVICES $A $B *.yaml\n",
    )
    .with("HEADLET_GPUS", "7=T4");
    std::fs::write(sandbox.home().join(".bashrc"), "export CUDA_VISIBLE_DEVICES=0 A=other B=kept; cd /\n").unwrap();
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "7 it's kept task.yaml\n");
}

#[test]
fn check_hides_a_token_in_a_git_address() {
    let sandbox =
        with_task("secrets: {TOKEN: hunter2}\nworkdir: {url: 'https://me:$TOKEN@git.example/repo'}\nrun: ls\n");
    assert_contains(&sandbox.headlet(&["check", "task.yaml"]).ok(), "https://git.example/repo");
}

#[test]
fn flags_override_the_file() {
    let sandbox = with_task("name: filed\nresources: {cpus: 64}\nenvs: {A: filed}\nrun: echo $A\n");
    assert_eq!(
        sandbox.headlet(&["run", "--name", "flagged", "--cpus", "1", "--env", "A=flagged", "task.yaml"]).ok(),
        "flagged\n"
    );
    assert_eq!(sandbox.status("1")["name"], "flagged");
}

#[test]
fn a_failed_setup_is_its_own_state_and_a_setup_alone_is_a_task() {
    let sandbox = with_task("setup: exit 4\nrun: echo ran\n");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).exits(4).text(), "");
    assert_ended(&sandbox.status("1"), "failed_setup", 4);
    sandbox.write("task.yaml", "setup: echo prepared\n");
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "prepared\n");
}

#[test]
fn a_null_variable_is_named_and_awkward_values_arrive_exactly() {
    let sandbox = with_task("envs:\n  P: \"a\\\"b\\n\"\n  TOKEN:\nrun: printf '%s|%s' \"$P\" \"$TOKEN\"\n");
    sandbox.headlet(&["run", "task.yaml"]).refused(&["TOKEN"]);
    assert_eq!(sandbox.headlet(&["run", "--env", "TOKEN=t", "task.yaml"]).ok(), "a\"b\n|t");
}

#[test]
fn check_needs_no_agent_paths_or_hardware() {
    let sandbox =
        with_task("name: big\nworkdir: /no/such/directory\nresources: {accelerators: 'H100:8'}\nrun: train\n");
    assert_contains(&sandbox.headlet(&["check", "task.yaml"]).ok(), "H100");
    sandbox.headlet(&["check", "task.yaml", "--json"]).json();
    assert_eq!(sandbox.processes(), []);
}

#[test]
fn a_job_that_does_not_start_in_time_is_cancelled_and_one_that_has_started_is_not() {
    let sandbox = with_task("job: {wait_for_scheduling_timeout: 2}\nrun: fixture await go\n").with("HEADLET_CPUS", "1");
    sandbox.write("array.yaml", "job: {wait_for_scheduling_timeout: 3s}\nrun: 'true'\n");
    let started = sandbox.submit(&["task.yaml"]);
    let late = sandbox.submit(&["task.yaml"]);
    let array = sandbox.submit(&["--array", "0-2", "array.yaml"]);
    // The next agent keeps the limit.
    sandbox.headlet(&["shutdown"]).ok();
    assert_reason(&sandbox.wait(&late), "did not start within 2s");
    assert_eq!([&sandbox.wait(&late)["state"], &sandbox.wait(&array)["state"]], ["cancelled"; 2]);
    sandbox.release("go");
    assert_ended(&sandbox.wait(&started), "succeeded", 0);
}

#[test]
fn cloud_fields_get_one_note() {
    let sandbox = with_task("resources: {cloud: aws, use_spot: true, disk_size: 100}\nrun: echo ran\n");
    let run = sandbox.headlet(&["run", "task.yaml"]).exits(0);
    let notes: Vec<_> =
        run.stderr.lines().filter(|line| line.contains("use_spot") || line.contains("disk_size")).collect();
    assert_eq!(notes.len(), 1, "{run}");
    assert_eq!(run.text(), "ran\n");
}

#[test]
fn what_cannot_be_honoured_or_understood_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let cases: [(&str, &[&str]); 8] = [
        ("file_mounts: {/b: {source: 's3://b'}, /b/key: key}\nrun: x\n", &["would be uploaded"]),
        ("job: {wait_for_scheduling: 1m}\nrun: x\n", &["wait_for_scheduling_timeout"]),
        ("run: x\n---\njob: {wait_for_scheduling_timeout: 1m}\nrun: y\n", &["but the first"]),
        ("resources: {image_id: 'docker:--privileged'}\nrun: x\n", &["cannot name an image"]),
        ("file_mounts: {/data: {name: a, mode: RCLONE}}\nrun: x\n", &["MOUNT_CACHED"]),
        ("volumes: {/data: {name: a, sub_path: ../b}}\nrun: x\n", &["leads out"]),
        ("name: a\nrun: x\nresorces: {cpus: 1}\n", &["resorces", "resources", "3"]),
        ("run: [unclosed\n", &["task.yaml"]),
    ];
    for (yaml, parts) in cases {
        sandbox.write("task.yaml", yaml);
        sandbox.headlet(&["check", "task.yaml"]).refused(parts);
    }
    sandbox.headlet(&["submit", "missing.yaml"]).refused(&["missing.yaml"]);
}

#[test]
fn line_endings_and_encodings_change_nothing() {
    let clean = "name: same\nrun: |\n  echo é\n  echo two\n";
    let sandbox = with_task(clean);
    let expected = sandbox.headlet(&["check", "task.yaml", "--json"]).json();
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for bytes in
        [clean.replace('\n', "\r\n").into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        sandbox.write("task.yaml", bytes);
        assert_eq!(sandbox.headlet(&["check", "task.yaml", "--json"]).json(), expected);
    }
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "é\ntwo\n");
}

#[test]
fn a_finished_tasks_log_is_complete_while_the_next_task_runs() {
    let sandbox = with_task(
        "name: steps\n---\nrun: echo one\n---\nrun: echo two; fixture linger ~/../work/main\n---\nrun: echo three\n",
    );
    let id = sandbox.submit(&["--grace", "1h", "task.yaml"]);
    let main = sandbox.process("main");
    assert_eq!(sandbox.headlet(&["logs", "1.0", "--follow"]).ok(), "one\n");
    sandbox.await_log(&id, "one\ntwo\n");

    sandbox.kill_agent();
    sandbox.headlet(&["cancel", &id]).ok();

    main.assert_gone();
    assert_eq!(column(&sandbox.members(&id), "state"), ["succeeded", "cancelled", "cancelled"]);
}

#[test]
fn a_pipeline_recovers_each_task_and_stops_at_a_lasting_failure() {
    let sandbox = with_task(
        "name: steps
---
resources: {job_recovery: {max_restarts_on_errors: 1}}
run: echo first $HEADLET_ATTEMPT; [ $HEADLET_ATTEMPT = 2 ]
---
run: echo second; exit 6
---
run: echo third
",
    );
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).exits(6).text(), "first 1\nfirst 2\nsecond\n");
    assert_eq!(column(&sandbox.members("1"), "state"), ["succeeded", "failed", "skipped"]);
}

#[test]
fn parallel_tasks_run_together_and_one_cancel_ends_them() {
    let task = |name| format!("---\nname: {name}\nrun: fixture linger ~/../work/{name}\n");
    let sandbox = with_task(&format!("name: pair\nexecution: parallel\n{}{}", task("left"), task("right")));
    let id = sandbox.submit(&["task.yaml"]);
    let both = ["left", "right"].map(|name| sandbox.process(name));
    sandbox.headlet(&["cancel", &id]).ok();
    both.into_iter().for_each(Process::assert_gone);
    assert_eq!(sandbox.state_of(&id), "cancelled");
}

#[test]
fn a_restart_repeats_no_callback() {
    let sandbox = with_task("event_callback: echo $JOB_STATUS >> ~/../work/events\nrun: fixture linger main\n");
    let id = sandbox.submit(&["task.yaml"]);
    sandbox.await_text("events", "STARTING\nSTARTED\n");
    sandbox.shut_down();
    sandbox.await_job(&id, |job| job["pid"].is_number());
    sandbox.headlet(&["cancel", &id]).ok();
    sandbox.await_text("events", "STARTING\nSTARTED\nCANCELLING\nCANCELLED\n");
}

#[test]
fn the_event_callback_hears_each_change_in_order() {
    let sandbox = with_task("event_callback: echo $JOB_ID $JOB_STATUS >> ~/../work/events\nrun: 'true'\n");
    sandbox.headlet(&["run", "task.yaml"]).ok();
    sandbox.await_text("events", "1 STARTING\n1 STARTED\n1 SUCCEEDED\n");
}
