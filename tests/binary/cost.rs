//! Work on a part of a job costs that part. These count the bytes that the agent reads and writes, and its rows.

use crate::harness::*;

const ROWS: usize = 20_000;
/// The sweep's values take 2 MB, and SQLite's cache holds a quarter of that.
const FAR_LESS_THAN_THE_SWEEP: u64 = 400_000;

fn value(row: usize) -> String {
    format!("{row:0100}")
}

/// Job 1 is a large sweep, and the queue is paused.
fn with_sweep(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("lines", (0..ROWS).map(|row| value(row) + "\n").collect::<String>());
    sandbox.headlet(&["pause"]).ok();
    sandbox.submit(&[&["--each-line", "lines"], options, &["-c", "echo $HEADLET_ITEM"]].concat());
    sandbox
}

fn bytes_moved(agent: Process) -> u64 {
    let io = procfs::process::Process::new(agent.pid).unwrap().io().unwrap();
    io.rchar + io.wchar
}

#[track_caller]
fn assert_cheap(sandbox: &Sandbox, commands: &[&str]) {
    for command in commands {
        // A new agent has nothing cached, and no large write left to fold into the database.
        sandbox.shut_down();
        sandbox.ensure_agent();
        let agent = sandbox.agent();
        let before = bytes_moved(agent);
        sandbox.shell(command).ok();
        let moved = bytes_moved(agent) - before;
        assert!(moved < FAR_LESS_THAN_THE_SWEEP, "`{command}` had the agent read and write {moved} bytes");
    }
}

fn rows_in(sandbox: &Sandbox, table: &str) -> u64 {
    let database = rusqlite::Connection::open(sandbox.state().join("headlet.db")).unwrap();
    database.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[test]
fn one_element_of_a_waiting_sweep_is_reached_without_the_rest() {
    let sandbox = with_sweep(&[]);
    assert_cheap(
        &sandbox,
        &[
            "headlet status 1.15000 && headlet logs 1.15000",
            "headlet cancel 1.7 1.9000-9002 && ! headlet wait 1.7 1.9000-9002",
            "headlet submit --after-any 1.7 --after 1.19999 -- true",
            "headlet hold 1 && headlet release 1",
            "headlet edit 1 --max-running 1 --timeout 1h",
            "headlet queue && headlet queue --json && headlet queue 1 --limit 5",
        ],
    );
    assert_eq!(sandbox.status("1.15000")["values"]["HEADLET_ITEM"], value(15_000));
    sandbox.headlet(&["cancel", "1.0-19998"]).ok();
    sandbox.headlet(&["resume"]).ok();
    assert_ended(&sandbox.wait("2"), "succeeded", 0);
    assert_eq!(sandbox.log("1.19999"), value(19_999) + "\n");
}

#[test]
fn one_element_of_a_finished_sweep_is_reached_and_rerun_without_the_rest() {
    let sandbox = with_sweep(&["--cleanup", "echo $HEADLET_ITEM >cleaned"]);
    sandbox.shell("headlet cancel 1 && headlet resume").ok();
    let pieces = rows_in(&sandbox, "sweep_pieces");
    assert_cheap(
        &sandbox,
        &[
            "headlet status 1.15000 && headlet logs --follow 1.15000 && ! headlet wait 1.15000",
            "headlet rerun 1.12345 && headlet wait 2.12345",
            "headlet queue --all && headlet queue --all --json",
        ],
    );
    assert_eq!([sandbox.log("2.12345"), sandbox.read("cleaned")], [value(12_345) + "\n", value(12_345) + "\n"]);
    assert_eq!(sandbox.status("2.40")["values"]["HEADLET_ITEM"], value(40));
    assert_eq!(rows_in(&sandbox, "sweep_pieces"), pieces);
}

#[test]
fn a_scattered_rerun_of_a_rerun_runs_just_what_is_left() {
    let sandbox = Sandbox::new();
    let script = "echo {n}; [ $((n % 2)) = 0 ] || [ $n -lt ${FIXED:-0} ]";
    sandbox.shell(&format!("headlet run --each n=$(seq -s, 0 69) -c '{script}'")).exits(1);
    for (fixed, id, failed) in [("FIXED=60", "2", 5), ("FIXED=70", "3", 0)] {
        sandbox.shell(&format!("headlet pause && headlet rerun 1 --failed --env {fixed}")).ok();
        sandbox.shut_down();
        sandbox.headlet(&["resume"]).ok();
        assert_eq!(sandbox.wait(id)["members"]["failed"], failed);
    }
    assert_eq!(["3.68", "3.33", "3.69"].map(|member| sandbox.status(member)["id"].clone()), [1, 2, 3]);
    assert_eq!(sandbox.log("3"), (0..70).map(|n| format!("{n}\n")).collect::<String>());
}

#[test]
fn a_log_goes_on_across_pages_of_members() {
    let sandbox = Sandbox::new();
    sandbox.shell("headlet pause && headlet submit --array 0-2500 -c 'echo $HEADLET_ARRAY_INDEX'").ok();
    let follower = sandbox.start(&["logs", "--follow", "--tail", "5", "1"]);
    sandbox.headlet(&["cancel", "1.1-998", "1.1001-2499"]).ok();
    sandbox.headlet(&["resume"]).ok();
    assert_eq!([follower.finish().ok(), sandbox.log("1")], ["0\n999\n1000\n2500\n"; 2]);
    assert_eq!(sandbox.headlet(&["logs", "--tail", "3", "1"]).ok(), "999\n1000\n2500\n");
    assert_eq!(sandbox.headlet(&["logs", "--last-line", "1"]).ok().lines().last(), Some("1.2500\t2500"));
}

#[test]
fn each_hook_of_an_element_has_its_values() {
    let sandbox = Sandbox::new();
    sandbox.write("task.yaml", "run: 'true'\nevent_callback: touch $JOB_STATUS-{n}\n");
    sandbox
        .shell("headlet pause && headlet submit --each n=a,b task.yaml && headlet cancel 1.1-1 && headlet resume")
        .ok();
    for name in ["STARTED-a", "SUCCEEDED-a", "CANCELLED-b"] {
        sandbox.await_file(name);
    }
}

#[test]
fn a_sweep_is_kept_until_the_last_job_that_has_it_is_pruned() {
    let sandbox = Sandbox::new();
    sandbox.shell("headlet pause && headlet submit --each n=$(seq -s, 100) -- echo {n} && headlet cancel 1").ok();
    sandbox.shell("headlet rerun 1 && headlet prune --yes 1").ok();
    sandbox.shut_down();
    sandbox.shell("headlet cancel 2.0-98 && headlet resume && headlet wait 2.99").ok();
    assert_eq!(sandbox.log("2.99"), "100\n");
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_eq!([rows_in(&sandbox, "sweep_pieces"), rows_in(&sandbox, "swept_jobs")], [0, 0]);
}

#[test]
fn a_large_range_is_cancelled_without_a_row_for_each_and_stays_so_across_a_restart() {
    let sandbox = Sandbox::new();
    let script = "[ $HEADLET_ARRAY_INDEX != 0 ] || fixture linger first";
    sandbox.submit(&["--array", "0-999999%1", "-c", script]);
    let first = sandbox.process("first");
    let [needs, follows] = ["--after", "--after-any"].map(|flag| sandbox.submit(&[flag, "1.600000", "--", "true"]));
    let waiting = [sandbox.start(&["wait", "1.600001"]), sandbox.start(&["wait", "1.599000-601000"])];
    sandbox.shell("headlet hold 1 && headlet cancel 1.4000 1.5000-7000").ok();
    // It overlaps what is cancelled already, and has an element that runs.
    sandbox.headlet(&["cancel", "1.0-499999", "1.500001-999998"]).ok();
    first.assert_gone();
    let [one, many] = waiting.map(|command| command.finish().exits(1).stderr);
    assert_contains(&one, "job 1.600001 cancelled before it started");
    assert_contains(&many, "and 1981 more of 1.599000-601000 did not succeed");
    assert_eq!([&sandbox.wait(&needs)["state"], &sandbox.wait(&follows)["state"]], ["skipped", "succeeded"]);
    assert_eq!(rows_in(&sandbox, "members"), 2);

    sandbox.kill_agent();
    let counts = &sandbox.status("1")["members"];
    assert_eq!([&counts["cancelled"], &counts["pending"]], [999_998, 2]);
    sandbox.headlet(&["release", "1"]).ok();
    let whole = sandbox.wait("1");
    assert_eq!([&whole["members"]["cancelled"], &whole["members"]["succeeded"]], [999_998, 2]);
    assert_eq!(whole["state"], "cancelled");
    let states = ["1.1", "1.6000", "1.500000", "1.999998", "1.999999"].map(|member| sandbox.state_of(member));
    assert_eq!(states, ["cancelled", "cancelled", "succeeded", "cancelled", "succeeded"]);
}

#[test]
fn a_range_past_the_limit_of_dependencies_is_refused_before_it_is_listed_whole() {
    let sandbox = Sandbox::new();
    sandbox.shell("headlet pause && headlet submit --array 0-999999 -- true").ok();
    let before = bytes_moved(sandbox.agent());
    sandbox.headlet(&["submit", "--after", "1.0-999999", "--", "true"]).refused(&["10000", "the whole job, 1"]);
    assert!(bytes_moved(sandbox.agent()) - before < 4_000_000);
}

#[test]
fn a_mistake_beside_a_range_cancels_nothing() {
    let sandbox = Sandbox::new();
    sandbox.shell("headlet pause && headlet submit --array 0-9 -- true").ok();
    for (mistake, part) in [("9", "9"), ("1.20-30", "no members from 20 to 30"), ("1.5-2", "no members from 5 to 2")] {
        sandbox.headlet(&["cancel", "1.0-3", mistake]).refused(&[part]);
        sandbox.headlet(&["wait", "1.0-3", mistake]).refused(&[part]);
    }
    sandbox.headlet(&["logs", "1.2-3"]).refused(&["take a range", "as in 1.2,"]);
    assert_eq!(sandbox.status("1")["members"]["pending"], 10);
}

#[test]
fn a_policy_sees_each_member_of_a_range_and_each_value_of_a_rerun() {
    let sandbox = Sandbox::new();
    let policy = sandbox.write_program("policy", &format!("tee {} | sed 's/,\"1.2\"//'", sandbox.quoted("seen")));
    let sandbox = sandbox.with("HEADLET_POLICY", policy);
    sandbox.shell("headlet pause && headlet submit --each n=a,b,c,d -- echo {n} && headlet cancel 1.1-3").ok();
    assert_eq!(column(&sandbox.members("1"), "state"), ["pending", "cancelled", "pending", "cancelled"]);
    sandbox.shell("headlet cancel 1 && headlet resume && headlet rerun 1.3").ok();
    assert_contains(&sandbox.read("seen"), r#"["a","b","c","d"]"#);
    sandbox.wait("2.3");
    assert_eq!(sandbox.log("2.3"), "d\n");
}
