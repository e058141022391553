//! Looking back: filters, usage, the disk, and pruning with care.

use crate::harness::*;
use crate::interactive::Terminal;

fn ids(sandbox: &Sandbox, filters: &str) -> Vec<u64> {
    let table = sandbox.shell(&format!("headlet queue {filters} | tail -n +2 | cut -d' ' -f1")).ok();
    let json = sandbox.shell(&format!("headlet queue {filters} --json")).json();
    let ids: Vec<u64> = list(&json).iter().map(|job| job["id"].as_u64().unwrap()).collect();
    assert_eq!(table.lines().map(|id| id.parse().unwrap()).collect::<Vec<u64>>(), ids, "{filters}");
    ids
}

#[test]
fn filters_combine() {
    let sandbox = Sandbox::new();
    sandbox.shell("for name in a b; do for code in 0 1 1; do headlet run --name $name -c \"exit $code\"; done; done");
    sandbox.submit(&["--name", "a", "--", "fixture", "linger", "job"]);
    sandbox.process("job");
    assert_eq!(ids(&sandbox, "--state failed"), [2, 3, 5, 6]);
    assert_eq!(ids(&sandbox, "--state succeeded,running --name a"), [1, 7]);
    assert_eq!(ids(&sandbox, "--state failed --last 3 --user $(id -un)"), [3, 5, 6]);
    assert_eq!(ids(&sandbox, "--state failed --limit 1"), [2]);
    assert_eq!(ids(&sandbox, "--since 1h --last 20").len(), 7);
    assert_eq!([ids(&sandbox, "--since 0s"), ids(&sandbox, "--all --user nobody-at-all")], [[0; 0]; 2]);
}

#[test]
fn wait_all_can_leave_old_failures_out() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "false"]).exits(1);
    sandbox.headlet(&["wait", "--all", "--since", "1h"]).exits(1);
    eventually("it to be old", || sandbox.headlet(&["wait", "--all", "--since", "50ms"]).status.success());
}

#[test]
fn wait_all_tells_of_each_failure_once_though_it_came_before_the_wait() {
    let sandbox = Sandbox::new();
    for batch in ["first", "second"] {
        let failed = sandbox.submit(&["--name", batch, "--", "false"]);
        sandbox.await_state(&failed, "failed");
        sandbox.submit(&["--", "true"]);
        let told = sandbox.headlet(&["wait", "--all"]).exits(1).stderr;
        assert_eq!(told, format!("headlet: job {failed} failed: exited with code 1\n"));
        sandbox.shut_down();
        sandbox.submit(&["--", "true"]);
        sandbox.headlet(&["wait", "--all"]).ok();
    }
    sandbox.headlet(&["wait", "--all", "--since", "1h"]).exits(1);
}

#[test]
fn a_job_that_is_named_twice_counts_once() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--name", "train", "-c", "exit 7"]);
    assert_eq!(sandbox.headlet(&["wait", &id, &id, "train"]).exits(7).stderr.lines().count(), 1);
    assert_eq!(sandbox.headlet(&["cancel", &id, "train"]).exits(0).stderr.lines().count(), 1);
}

#[test]
fn a_running_job_shows_the_cpu_time_of_its_living_and_its_ended_processes() {
    let sandbox = Sandbox::new();
    let burn = "until read -ra stat </proc/$BASHPID/stat; ((stat[13] + stat[14] >= 10)); do :; done";
    let id = sandbox.submit(&["-c", &format!("({burn}); {burn}; fixture linger job")]);
    sandbox.process("job");
    sandbox.await_job(&id, |job| job["usage"]["cpu_seconds"].as_f64() >= Some(0.19));
}

#[test]
fn usage_is_what_was_reserved_times_how_long() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    sandbox.headlet(&["run", "--name", "train", "--array", "1-2", "--cpus", "2", "--gpus", "0.5", "--", "true"]).ok();
    sandbox.headlet(&["run", "--", "true"]).ok();
    let seconds = |job: &Value| time(&job["ended_at"]).duration_since(time(&job["started_at"])).unwrap().as_secs_f64();
    let held: f64 = list(&sandbox.members("1")).iter().map(seconds).sum();

    let train = &sandbox.headlet(&["usage", "--json"]).json()[1];

    assert_eq!([&train["name"], &train["jobs"]], [&json!("train"), &json!(1)]);
    for (field, amount) in [("cpu_seconds", 2.0), ("gpu_seconds", 0.5)] {
        assert!((train[field].as_f64().unwrap() - held * amount).abs() < 0.005, "{train} for {held}");
    }
    assert_contains(&sandbox.headlet(&["usage"]).ok(), "(all)");
    assert_eq!(sandbox.headlet(&["usage", "--since", "0s", "--json"]).json(), json!([]));
}

#[test]
fn usage_has_running_jobs_and_outlasts_a_prune_and_the_agent() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1");
    let usage = || sandbox.headlet(&["usage", "--json"]).json();
    let id = sandbox.submit(&["--gpus", "1", "--array", "1-2", "-c", "echo up; fixture await go"]);
    sandbox.await_job(&format!("{id}.2"), |job| job["pid"].is_number());
    let running = usage();
    assert!(running[0]["jobs"] == 1 && running[0]["gpu_seconds"].as_f64() > Some(0.0), "{running}");
    sandbox.release("go");
    sandbox.wait(&id);
    let ended = usage();
    assert!(ended[0]["jobs"] == 1 && ended[0]["gpu_seconds"].as_f64() > running[0]["gpu_seconds"].as_f64(), "{ended}");

    sandbox.headlet(&["prune", "--yes"]).ok();
    sandbox.kill_agent();
    sandbox.ensure_agent();

    assert_eq!(usage(), ended);
}

#[test]
fn a_prune_of_some_jobs_leaves_the_rest_and_a_snapshot_names_its_job() {
    let sandbox = Sandbox::new();
    sandbox.write("data", vec![1; 1 << 20]);
    sandbox.shell("for name in a b c; do headlet run --name $name --snapshot -- cat data >/dev/null; done").ok();
    let snapshot = sandbox.status("1")["snapshot"].as_str().unwrap().to_owned();
    let mebibytes = || ["logs", "snapshots"].map(|part| sandbox.info()["disk"][part].as_u64().map(|bytes| bytes >> 20));
    eventually("the count", || mebibytes() == [Some(3); 2]);
    let prune = |options: &[&str]| sandbox.headlet(&[&["prune"], options].concat()).exits(0).stderr;

    assert_contains(&prune(&["--snapshots", "--dry-run"]), "would remove 3 jobs and 3 snapshots");
    sandbox.headlet(&["prune", "1", "99"]).refused(&["99"]);
    assert_contains(&prune(&["a"]), "removed 1 job and 0 snapshots");
    assert_contains(&prune(&["2", "--snapshots"]), "removed 1 job and 1 snapshot");

    assert_eq!(column(&sandbox.jobs(), "name"), ["c"]);
    eventually("the count", || mebibytes() == [Some(1), Some(2)]);
    let label = sandbox.shell(&format!("cat {snapshot}/job.json")).json();
    assert_eq!([&label["id"], &label["name"]], [&json!(1), &json!("a")]);
}

#[test]
fn on_a_terminal_a_prune_of_everything_asks() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    for (answer, code, left) in [("\r", 1, 1), ("y\r", 0, 0)] {
        let mut terminal = Terminal::running(&sandbox, "headlet prune");
        terminal.expect("1 job and 0 snapshots. Go on?");
        terminal.press(answer);
        assert_eq!((terminal.finish(), list(&sandbox.jobs()).len()), (code, left));
    }
}

#[test]
fn without_a_terminal_a_prune_of_everything_needs_yes() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["prune"]).ok();
    sandbox.headlet(&["run", "--", "echo", "result"]).ok();
    sandbox.headlet(&["prune"]).refused(&["1 job", "--yes"]);
    sandbox.shell("yes | headlet prune --snapshots").refused(&["--yes"]);
    assert_eq!(sandbox.log("1"), "result\n");
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn a_client_on_another_machine_is_warned_and_can_leave_its_environment_out() {
    let sandbox = Sandbox::new().with("WHOSE", "agents");
    sandbox.start_agent(&["--listen", "127.0.0.1:0"]);
    let remote = format!("WHOSE=clients HEADLET_URL={} HEADLET_TOKEN_FILE=../state/token", sandbox.info()["api_url"]);
    let run = |machine, options| sandbox.shell(&format!("{machine} {remote} headlet run {options} -c 'echo $WHOSE'"));
    let (near, far) = (run("", "--snapshot"), run("HEADLET_BOOT_ID=another", "--snapshot --clean-env"));
    assert_eq!([&near, &far].map(|ran| ran.stderr.contains("on the agent's machine")), [false, true]);
    assert_eq!([near.ok(), far.ok()], ["clients\n", "agents\n"]);
}
