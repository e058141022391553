//! Arrays over values.

use crate::harness::*;
use crate::terminal::on_terminal;

#[test]
fn a_grid_gives_its_values_as_variables_and_exact_arguments_and_shows_which_failed() {
    let sandbox = Sandbox::new();
    let grid = ["run", "--each", "lr=1e-3,1e-4", "--each", "seed=1,2,3", "--max-running", "2", "--"];
    let script = r#"echo start; echo "$1 $seed"; [ "$1$seed" != --lr=1e-42 ]"#;
    let ran = sandbox.headlet(&[&grid[..], &["sh", "-c", script, "sh", "--lr={lr}"]].concat()).exits(1);
    assert_eq!(ran.text().replace("start\n", "").replace("--lr=1e-", ""), "3 1\n3 2\n3 3\n4 1\n4 2\n4 3\n");
    assert_eq!(sandbox.status("1.4")["values"], json!({"lr": "1e-4", "seed": "2"}));
    let failed = sandbox.headlet(&["queue", "1", "--state", "failed"]).ok();
    assert!(failed.lines().count() == 2 && failed.contains("lr=1e-4 seed=2  [exited with code 1]"), "{failed}");
    assert_contains(&sandbox.headlet(&["logs", "1", "--last-line"]).ok(), "\n1.5\tlr=1e-4 seed=3\t--lr=1e-4 3\n");

    sandbox.headlet(&["rerun", "1", "--failed"]).ok();
    sandbox.wait("2");
    assert_eq!(sandbox.log("2.4"), "start\n--lr=1e-4 2\n");
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    assert_contains(&on_terminal(&sandbox, "headlet logs 1").finish().ok(), "--- job 1.3 lr=1e-4 seed=1 ---");
}

#[test]
fn a_value_is_text_wherever_a_script_has_its_placeholder() {
    let sandbox = Sandbox::new();
    let items = ["$(touch made) `touch made`", "a  b'; touch made; \" * \\"];
    sandbox.write("items", format!("\u{feff}{}\r\n\r\n{}\r\n", items[0], items[1]));
    let script = "printf '%s\\n' {HEADLET_ITEM} \"{HEADLET_ITEM}\" '{HEADLET_ITEM}' \"$HEADLET_ITEM\"\n\
                  cat <<END\n{HEADLET_ITEM}\n$(printf %s {HEADLET_ITEM})\nEND";
    for command in [&["-c", script][..], &["--", "env", "-u", "HOME", "sh", "-ec", script]] {
        let ran = sandbox.headlet(&[&["run", "--each-line", "items"], command].concat());
        assert_eq!(ran.ok(), items.map(|item| format!("{item}\n").repeat(6)).concat());
    }
    for script in [
        "eval echo {HEADLET_ITEM}",
        "sh -c 'echo {HEADLET_ITEM}'",
        "echo $(({HEADLET_ITEM}))",
        "echo ${a[{HEADLET_ITEM}]}",
    ] {
        sandbox.headlet(&["run", "--each-line", "items", "-c", script]).refused(&["read as code", "touch made"]);
    }
    assert!(!sandbox.exists("made"));
    let script = "sh -c 'echo {n}' && echo $(({n} + 1)) {{n}} | awk '{print}'";
    assert_eq!(sandbox.headlet(&["run", "--each", "n=1", "-c", script]).ok(), "1\n2 {n}\n");
    assert_eq!(sandbox.headlet(&["run", "--each", "n=3", "--", "bash", "-c", "echo {1..{n}}"]).ok(), "1 2 3\n");
    sandbox.write("train", "echo \"$@\"");
    assert_eq!(sandbox.headlet(&["run", "--each", "n=a b", "--", "sh", "train", "-c", "{n}"]).ok(), "-c a b\n");
}

#[test]
fn each_element_runs_in_the_image_that_its_value_names() {
    let mut sandbox = Sandbox::new();
    // An engine that only notes what it is asked.
    sandbox.write("docker", format!("#!/bin/sh\nprintf '%s\\n' \"$@\" >> {}", sandbox.path("asked").display()));
    let path = sandbox.shell("chmod +x docker; printf %s \"$PWD:$PATH\"").ok();
    sandbox.set("PATH", path);
    sandbox.set("HEADLET_CONTAINER_ENGINE", "docker");
    let sweep = ["--image", "example.test/python:{v}", "--", "true"];
    sandbox.wait(&sandbox.submit(&[&["--each", "v=3.11,3.12"], &sweep[..]].concat()));
    let images = sandbox.shell("grep example.test asked | sort -u").ok();
    assert_eq!(images, "example.test/python:3.11\nexample.test/python:3.12\n");
    sandbox.headlet(&[&["submit", "--each", "v=--privileged"], &sweep[..]].concat()).refused(&["an image's name"]);
}

#[test]
fn a_name_is_filled_into_variables_the_directory_and_each_step() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir '[1,2]' 'a b'").ok();
    let steps = "--setup 'echo {x} >seen' --cleanup 'echo {x} >>seen' -c 'echo \"$OUT\" >>seen'";
    sandbox.shell(&format!("headlet run --each 'x=[1,2], a b' --cwd {{x}} --env OUT=out/{{x}} {steps}")).ok();
    for value in ["[1,2]", "a b"] {
        assert_eq!(sandbox.read(&format!("{value}/seen")), format!("{value}\nout/{value}\n{value}\n"));
    }
    assert_eq!(sandbox.status("1.1")["cwd"], sandbox.path("a b").to_str().unwrap());

    sandbox.write("task.yaml", "envs: {OUT: 'out/{lr}'}\nrun: echo {lr} $OUT");
    assert_eq!(sandbox.headlet(&["run", "--each", "lr=1,2", "task.yaml"]).ok(), "1 out/1\n2 out/2\n");
    // Its default would have been mounted for every run.
    sandbox.write("task.yaml", "envs: {lr: 9}\nfile_mounts: {~/config: $lr.yaml}\nrun: cat ~/config");
    sandbox.headlet(&["run", "--each", "lr=1,2", "task.yaml"]).refused(&["{lr}", "copied once"]);
}

#[test]
fn a_file_whose_first_row_is_not_the_names_is_refused_unless_that_is_plainly_a_title() {
    let sandbox = Sandbox::new();
    let run = |rows: &str| {
        sandbox.write("runs.csv", rows);
        sandbox.headlet(&["run", "--each-row", "runs.csv", "--", "echo", "{model}/"])
    };
    assert_eq!(run("Runs for May\n\nlr, model\n1, bert \n2, \"a, b\"\n").ok(), "bert/\na, b/\n");
    run("bert,cifar\ngpt,mnist\n").refused(&["runs.csv", "{model}", "first row must have the names"]);
    run("Models to try\nmodel\nbert\n").refused(&["runs.csv", "title"]);
    run("May, second try\nlr,model\n1,bert\n").refused(&["runs.csv", "title"]);
}

#[test]
fn a_list_that_the_shell_took_apart_is_shown_as_one_word() {
    let sandbox = Sandbox::new();
    for rest in [&["s=1", "s=2", "s=3", "--", "true"][..], &["s=1,", "2,", "3", "-c", ":"], &["s=1,2", "s=3", "t.yaml"]]
    {
        assert_contains(&sandbox.headlet(&[&["run", "--each"], rest].concat()).stderr, "write --each s=1,2,3");
    }
}

#[test]
fn rows_reach_a_task_file_past_its_own_defaults_and_outlast_the_agent() {
    let sandbox = Sandbox::new();
    sandbox.write("runs.csv", "lr;note\r\n0,1;\"a;b\"\r\n0,2;\r\n");
    sandbox.write("task.yaml", "envs: {lr: 9}\nrun: echo \"$lr/$note\"");
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--each-row", "runs.csv", "task.yaml"]);
    sandbox.kill_agent();
    sandbox.headlet(&["resume"]).ok();
    assert_eq!(sandbox.headlet(&["logs", "--follow", &id]).ok(), "0,1/a;b\n0,2/\n");
}

#[test]
fn a_sweep_that_makes_no_sense_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("names.csv", "lr,seed\n");
    sandbox.write("paths.csv", "PATH\n/data\n");
    let many = format!("={}1", "1,".repeat(1500));
    for (options, part) in [
        (&["--each", "a=1", "--each", "a=2"][..], "two values named"),
        (&["--each-row", "names.csv"], "names.csv: it has no values"),
        (&["--each-row", "paths.csv"], "PATH"),
        (&["--each-line", "/dev/zero"], "its size"),
        (&["--each", &format!("a{many}"), "--each", &format!("b{many}")], "elements"),
        (&["--each", "a=1,2", "--each", "b=1,2", "--output", "{a}.log"], "several elements"),
        (&["--each", "lr=1,2", "--env", "OUT={lrr}"], "did you mean {lr}"),
        (&["--each", "lr=1,2", "--output", "{rate}.log"], "{rate}"),
        (&["--each", "lr=1,2", "--on-end", "echo {lr}"], "runs once"),
        (&["--max-running", "2"], "for an array"),
    ] {
        sandbox.headlet(&[&["submit"], options, &["--", "true"]].concat()).refused(&[part]);
    }
}

#[test]
fn a_range_names_the_elements_that_there_are() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    sandbox.submit(&["--name", "s", "--array", "0-12:2", "--", "true"]);
    sandbox.headlet(&["cancel", "1.1-5", "s.12-99"]).ok();
    let [waits, ended] = ["pending", "cancelled"];
    assert_eq!(column(&sandbox.members("1"), "state"), [waits, ended, ended, waits, waits, waits, ended]);
    sandbox.headlet(&["cancel", "1.20-30"]).refused(&["no members from 20 to 30"]);
}

#[test]
fn a_name_with_a_format_stays_with_a_note() {
    let run = Sandbox::new().headlet(&["run", "--each", "lr=1", "--", "echo", "{lr}", "{lr:.2f}"]).exits(0);
    assert_contains(&run.stderr, "{lr:.2f} stays as it is");
    assert_eq!(run.text(), "1 {lr:.2f}\n");
}

#[test]
fn the_queue_of_a_job_without_members_is_that_job() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--name", "alone", "--", "true"]).ok();
    assert_contains(&sandbox.headlet(&["queue", "alone"]).ok(), "succeeded");
    assert!(!sandbox.headlet(&["queue", "alone", "--state", "failed"]).ok().contains("alone"));
}

#[test]
fn an_empty_value_must_be_written_in_quotes() {
    let sandbox = Sandbox::new();
    let slip = sandbox.headlet(&["run", "--each", "lr=1,2,", "--", "true"]).exits(2);
    assert_contains(&slip.stderr, r#"an empty one as """#);
    assert_eq!(sandbox.headlet(&["run", "--each", r#"lr="""#, "--", "echo", "<{lr}>"]).ok(), "<>\n");
}
