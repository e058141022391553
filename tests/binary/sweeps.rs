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
    assert_eq!(sandbox.log("2"), "start\n--lr=1e-4 2\n");
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    assert_contains(&on_terminal(&sandbox, "headlet logs 1").finish().ok(), "--- job 1.3 lr=1e-4 seed=1 ---");
}

#[test]
fn no_value_is_ever_read_by_a_shell() {
    let sandbox = Sandbox::new();
    sandbox.write("items", "\u{feff}$(touch made)\r\n\r\na b; touch made\r\n");
    let ran = sandbox.headlet(&["run", "--each-line", "items", "-c", r#"echo "$HEADLET_ITEM" {HEADLET_ITEM}"#]);
    assert_contains(&ran.stderr, "only in exact arguments");
    assert_eq!(ran.ok(), "$(touch made) {HEADLET_ITEM}\na b; touch made {HEADLET_ITEM}\n");
    let script = "echo {HEADLET_ITEM} ${HEADLET_ITEM}";
    let ran = sandbox.headlet(&["run", "--each-line", "items", "--", "env", "bash", "-ec", script]);
    assert_contains(&ran.stderr, "only in exact arguments");
    assert_contains(&ran.ok(), "{HEADLET_ITEM} $(touch made)\n");
    assert!(!sandbox.exists("made"));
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
    let many = format!("={}", "1,".repeat(1500));
    for (options, part) in [
        (&["--each", "a=1", "--each", "a=2"][..], "two values named"),
        (&["--each-row", "names.csv"], "names.csv: it has no values"),
        (&["--each-row", "paths.csv"], "PATH"),
        (&["--each-line", "/dev/zero"], "its size"),
        (&["--each", &format!("a{many}"), "--each", &format!("b{many}")], "elements"),
        (&["--each", "a=1,2", "--each", "b=1,2", "--output", "{a}.log"], "several elements"),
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
