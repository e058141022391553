//! The agent's own slow work, as requests to the pool.

use crate::harness::*;

fn requests(sandbox: &Sandbox) -> Value {
    sandbox.headlet(&["requests", "--all", "--json"]).json()
}

fn await_request(sandbox: &Sandbox, name: &str, state: &str) -> String {
    awaited(format_args!("a request {name} that is {state}"), || {
        let all = requests(sandbox);
        let found = list(&all).iter().find(|request| request["name"] == name && request["state"] == state)?;
        found["id"].as_str().map(String::from)
    })
}

/// Runs a job whose first callback stays.
fn start_lingering_callback(sandbox: &Sandbox, preamble: &str) -> Process {
    let callback =
        format!("[ $JOB_STATUS != STARTING ] || {{ {preamble}; fixture linger {}; }}", sandbox.quoted("callback"));
    sandbox.write("task.yaml", format!("event_callback: |\n  {callback}\nrun: 'true'\n"));
    sandbox.headlet(&["run", "task.yaml"]).ok();
    sandbox.process("callback")
}

#[test]
fn a_snapshot_is_a_request() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--snapshot", "--", "true"]).ok();
    await_request(&sandbox, "jobs.snapshot", "succeeded");
    assert_eq!(sandbox.headlet(&["requests", "--json"]).json(), json!([]));
}

#[test]
fn a_request_can_be_listed_read_and_cancelled() {
    let sandbox = Sandbox::new();
    let callback = start_lingering_callback(&sandbox, "echo working");
    let id = await_request(&sandbox, "jobs.callback", "running");
    assert_contains(&sandbox.headlet(&["requests"]).ok(), &id);
    eventually("its log", || sandbox.headlet(&["requests", "logs", &id]).ok() == "working\n");
    sandbox.headlet(&["requests", "cancel", &id]).ok();
    callback.assert_gone();
    assert_eq!(await_request(&sandbox, "jobs.callback", "cancelled"), id);
}

#[test]
fn shutdown_ends_a_request_that_ignores_term() {
    let sandbox = Sandbox::new();
    let callback = start_lingering_callback(&sandbox, "trap '' TERM");
    sandbox.shut_down();
    callback.assert_gone();
}

#[test]
fn a_request_does_not_outlive_a_killed_agent() {
    let sandbox = Sandbox::new();
    let callback = start_lingering_callback(&sandbox, ":");
    sandbox.kill_agent();
    callback.await_end();
}

#[test]
fn an_unknown_request_is_a_one_line_error() {
    let sandbox = Sandbox::new();
    for command in ["logs", "cancel"] {
        sandbox.headlet(&["requests", command, "0123456789ab"]).refused(&["no request 0123456789ab"]);
    }
}

#[test]
fn the_next_agent_ends_a_request_after_everything_of_ours_was_killed() {
    let sandbox = Sandbox::new();
    let callback = start_lingering_callback(&sandbox, ":");
    let is_worker = |process: &Process| process.stat().unwrap().comm == "headlet-worker";
    let worker = std::iter::successors(Some(callback), |process| Some(process.parent())).find(is_worker).unwrap();
    let ours = [sandbox.agent(), worker.parent(), worker];
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for process in ours {
            sandbox.signal(process, signal);
        }
    }
    ours.into_iter().for_each(Process::await_end);
    sandbox.ensure_agent();
    callback.await_end();
}
