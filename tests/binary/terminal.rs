//! What a person sees, and what an operator's tools do.

use crate::harness::*;

/// Runs a command on a terminal that is 60 columns wide.
pub fn on_terminal(sandbox: &Sandbox, command: &str) -> Running {
    sandbox.spawn(
        sandbox
            .command("script")
            .args(["-qfec", &format!("stty cols 60 rows 20; {command}"), "/dev/null"])
            .env("TERM", "xterm"),
    )
}

#[test]
fn tables_fit_the_window_and_have_colour_only_where_it_is_wanted() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    let name = format!("\x1b]0;title\x07{}", "n".repeat(90));
    sandbox.headlet(&["run", "--name", &name, "--", "true", &"x".repeat(200)]).ok();
    assert_contains(&on_terminal(&sandbox, "headlet queue --all").finish().ok(), "\x1b[32msucceeded");
    let plain = on_terminal(&sandbox, "NO_COLOR=1 headlet queue --all").finish().ok();
    assert!(plain.lines().all(|line| line.trim_end().chars().count() <= 60) && plain.contains("s ago"), "{plain}");
    let piped = sandbox.headlet(&["queue", "--all"]).ok();
    assert!(piped.contains(&"x".repeat(200)) && !(piped + &plain).contains('\x1b'));
}

#[test]
fn attempts_are_told_apart_on_a_terminal_only() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    let job = r#"--retries 2 --retry-delay 0 -c 'printf "try $HEADLET_ATTEMPT"; [ $HEADLET_ATTEMPT = 3 ]'"#;
    let shown = |command: &str| on_terminal(&sandbox, command).finish().ok().replace('\r', "");
    let later = |id: &str| {
        let retry =
            |n: u32| format!("\n--- job {id}, attempt {n} (attempt {}: exited with code 1) ---\ntry {n}", n - 1);
        format!("try 1{}{}", retry(2), retry(3))
    };
    let live = shown(&format!("headlet run {job}"));
    assert!(live.ends_with(&later("1")), "{live}");
    assert_eq!(shown("headlet logs 1"), format!("--- job 1, attempt 1 ---\n{}", later("1")));
    assert_eq!(shown("headlet logs 1 --attempt 2"), "try 2");
    assert_eq!(sandbox.log("1"), "try 1try 2try 3");
    let array = shown(&format!("headlet run --array 4,5 {job}"));
    assert!(array.contains(&later("2.4")) && array.ends_with(&later("2.5")), "{array}");
    assert_eq!(shown("headlet run -- echo once"), "once\n");
}

#[test]
fn a_tail_on_a_terminal_shows_a_progress_bars_last_frame() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    let frames =
        sandbox.headlet(&["run", "-c", r"echo begun; seq -f 'step %g' 200000 | tr '\n' '\r'; printf '\ndone\n'"]).ok();
    for follow in ["", "--follow"] {
        let shown = on_terminal(&sandbox, &format!("headlet logs 1 --tail 5 {follow}")).finish().ok();
        assert_eq!(shown.replace('\r', ""), "begun\nstep 200000\ndone\n");
    }
    assert!(sandbox.headlet(&["logs", "1", "--tail", "5"]).ok() == frames);
}

#[test]
fn a_wait_shows_an_arrays_progress_and_a_watch_each_change() {
    let sandbox = Sandbox::new();
    require!(sandbox.shell("command -v script").status.success().then_some(()).ok_or("script"));
    let id = sandbox.submit(&["--array", "1-4", "-c", "[ $HEADLET_ARRAY_INDEX != 4 ] || fixture await go"]);
    let (waiting, watching) =
        (on_terminal(&sandbox, &format!("headlet wait {id}")), sandbox.start(&["queue", "--all", "--watch"]));
    let shows = |command: &Running, parts: &[&str]| {
        parts.iter().all(|part| String::from_utf8_lossy(&command.stdout()).contains(part))
    };
    eventually("the bar and the table", || shows(&waiting, &["3/4", " left"]) && shows(&watching, &["1 running"]));
    sandbox.release("go");
    waiting.finish().ok();
    eventually("the change", || shows(&watching, &["4 succeeded"]));
}

#[test]
fn a_name_works_wherever_an_id_does_unless_it_is_ambiguous() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--name", "train", "--", "false"]).exits(1);
    let id = sandbox.submit(&[
        "--name",
        "train",
        "--array",
        "1-2",
        "-c",
        "echo $HEADLET_ARRAY_INDEX; fixture linger $HEADLET_ARRAY_INDEX; :",
    ]);
    let child = sandbox.process("2");
    assert_eq!(sandbox.status("train")["id"].to_string(), id);
    sandbox.await_log("train.2", "2\n");
    assert_contains(&sandbox.headlet(&["status", "train.2"]).ok(), &format!("  {} fixture linger 2", child.pid));
    sandbox.headlet(&["priority", "train", "3"]).ok();
    let second = sandbox.submit(&["--name", "train", "--after", "train", "--", "true"]);
    sandbox.headlet(&["cancel", "train"]).refused(&["several", "use an id"]);
    sandbox.headlet(&["cancel", &second]).ok();
    sandbox.headlet(&["cancel", "train"]).ok();
    child.assert_gone();
    sandbox.headlet(&["wait", "tran"]).refused(&["no job"]);
}

#[test]
fn the_manual_completions_and_doctor_need_no_agent() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.headlet(&["man"]).ok(), ".SS headlet serve up");
    let complete = "source <(headlet completions bash); COMP_WORDS=(headlet submit --ret) COMP_CWORD=2; _headlet headlet --ret submit; echo ${COMPREPLY[*]}";
    assert_contains(&sandbox.shell(complete).ok(), "--retries");
    let report = sandbox.headlet(&["doctor"]).ok();
    ["not running", "subreapers", "Delegate=yes", "4 CPUs", "--ray"]
        .iter()
        .for_each(|part| assert_contains(&report, part));
    assert_contains(sandbox.headlet(&["doctor", "--json"]).json()["ray"]["advice"].as_str().unwrap(), "--ray");
    sandbox.headlet(&["info"]).exits(1);
}

#[test]
fn systemd_is_told_when_the_agent_is_ready_and_logs_can_be_json() {
    let sandbox = Sandbox::new();
    let systemd = std::os::unix::net::UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let agent = sandbox
        .spawn(sandbox.command("headlet").args(["agent", "--log-json"]).env("NOTIFY_SOCKET", sandbox.path("notify")));
    let mut message = [0; 7];
    systemd.recv(&mut message).unwrap();
    assert_eq!((&message, sandbox.agent()), (b"READY=1", agent.process()));
    let first: Value = serde_json::from_str(agent.stderr().lines().next().unwrap()).unwrap();
    assert_eq!([&first["level"], &first["message"]], ["INFO", "the agent is running"]);
    sandbox.keep(agent);
}
