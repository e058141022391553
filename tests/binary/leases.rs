//! Very short elements of an array, which a worker is given several of at a time.

use std::collections::HashSet;

use nix::sys::signal::Signal;

use crate::harness::*;

const ELEMENTS: usize = 600;
/// Each element notes its index.
const NOTE: &str = "echo $HEADLET_ARRAY_INDEX >> ran";

fn sandbox() -> Sandbox {
    Sandbox::new().with("HEADLET_CPUS", "2")
}

fn submit(sandbox: &Sandbox, script: &str) -> String {
    sandbox.submit(&["--array", &format!("1-{ELEMENTS}"), "--", "sh", "-c", script])
}

fn ran(sandbox: &Sandbox) -> Vec<usize> {
    std::fs::read_to_string(sandbox.path("ran")).unwrap_or_default().lines().flat_map(str::parse).collect()
}

fn await_runs(sandbox: &Sandbox, count: usize) {
    eventually(format_args!("{count} elements have run"), || ran(sandbox).len() >= count);
}

/// Returns the elements that ran.
fn assert_none_ran_twice(sandbox: &Sandbox) -> HashSet<usize> {
    let all = ran(sandbox);
    let distinct = HashSet::from_iter(all.iter().copied());
    assert_eq!(all.len(), distinct.len(), "{all:?}");
    distinct
}

fn states(sandbox: &Sandbox, id: &str) -> Vec<String> {
    column(&sandbox.members(id), "state")
}

#[test]
fn each_element_has_its_own_variables_log_outcome_and_times() {
    let sandbox = sandbox().with("CALLERS", "kept");
    let id = submit(&sandbox, "echo $CALLERS $HEADLET_ARRAY_INDEX; exit $((HEADLET_ARRAY_INDEX % 2))");
    sandbox.wait(&id);
    for (element, index) in list(&sandbox.members(&id)).iter().zip(1..) {
        assert_eq!(element["exit_code"], index % 2, "{element}");
        assert!(list(&element["attempts"]).len() == 1 && time(&element["started_at"]) <= time(&element["ended_at"]));
    }
    for index in [1, 77, 400, ELEMENTS] {
        assert_eq!(sandbox.log(&format!("{id}.{index}")), format!("kept {index}\n"));
    }
}

#[test]
fn an_element_that_turns_out_long_holds_no_other_back() {
    let sandbox = sandbox();
    let id = submit(&sandbox, &format!("{NOTE}; [ $HEADLET_ARRAY_INDEX != 100 ] || fixture await go"));
    await_runs(&sandbox, ELEMENTS);
    sandbox.await_state(&format!("{id}.100"), "running");
    sandbox.release("go");
    assert_eq!(sandbox.wait(&id)["state"], "succeeded");
    assert_none_ran_twice(&sandbox);
}

/// One at a time, until element 100 waits for `go`.
fn submit_with_a_long_element(sandbox: &Sandbox) -> String {
    let script = format!("{NOTE}; [ $HEADLET_ARRAY_INDEX != 100 ] || fixture await go");
    let id = sandbox.submit(&["--array", &format!("1-{ELEMENTS}"), "--max-running", "1", "--", "sh", "-c", &script]);
    await_runs(sandbox, 100);
    sandbox.await_state(&format!("{id}.100"), "running");
    id
}

#[test]
fn the_cap_of_an_array_holds_beside_an_element_that_turns_out_long() {
    let sandbox = sandbox();
    let id = submit_with_a_long_element(&sandbox);
    sandbox.await_job(&format!("{id}.101"), |element| element["worker_pid"].is_null());
    assert_eq!(ran(&sandbox), Vec::from_iter(1..=100));
    sandbox.release("go");
}

#[test]
fn an_element_that_turns_out_long_keeps_its_start_through_a_restart() {
    let sandbox = sandbox();
    let element = format!("{}.100", submit_with_a_long_element(&sandbox));
    let started_at = sandbox.status(&element)["started_at"].clone();
    sandbox.kill_agent();
    sandbox.ensure_agent();
    sandbox.release("go");
    assert_eq!(sandbox.wait(&element)["started_at"], started_at);
}

#[test]
fn an_edit_reaches_the_elements_that_it_takes_back() {
    let sandbox = sandbox();
    let id = submit(&sandbox, NOTE);
    await_runs(&sandbox, 100);
    sandbox.headlet(&["edit", &id, "--memory", "8MB"]).ok();
    let edited_at = std::time::SystemTime::now();
    let memory = sandbox.wait(&id)["resources"]["memory"].clone();
    let members = sandbox.members(&id);
    let is_stale = |element: &&serde_json::Value| element["resources"]["memory"] != memory;
    let late = list(&members).iter().filter(is_stale).filter(|element| time(&element["started_at"]) > edited_at);
    // Each slot may have been starting one, and have gone on to another before it heard.
    assert!(memory != 0 && late.count() <= 4, "{members}");
}

#[test]
fn a_pause_and_a_cancel_take_back_what_has_not_started() {
    let sandbox = sandbox();
    let id = submit(&sandbox, NOTE);
    await_runs(&sandbox, 50);
    sandbox.headlet(&["pause"]).ok();
    eventually("nothing runs", || sandbox.info()["load"]["running"] == 0);
    let before = ran(&sandbox).len();
    assert_eq!(states(&sandbox, &id).iter().filter(|state| *state == "succeeded").count(), before);
    sandbox.headlet(&["resume"]).ok();
    await_runs(&sandbox, ELEMENTS.min(before + 20));
    sandbox.headlet(&["cancel", &id]);
    let have_run = assert_none_ran_twice(&sandbox);
    for (element, index) in list(&sandbox.members(&id)).iter().zip(1..) {
        assert!(!have_run.contains(&index) || list(&element["attempts"]).len() == 1, "{element}");
        assert!(have_run.contains(&index) || element["state"] == "cancelled", "{element}");
    }
}

#[test]
fn nothing_is_lost_or_runs_twice_while_agents_and_workers_are_killed() {
    let sandbox = sandbox();
    let id = submit(&sandbox, NOTE);
    let mut killed_workers = 0;
    for round in 1..=8 {
        await_runs(&sandbox, round * 50);
        if round % 2 == 0 {
            let busy = sandbox.members(&id);
            let busy: HashSet<i64> = list(&busy).iter().filter_map(|element| element["worker_pid"].as_i64()).collect();
            for worker in sandbox.processes().into_iter().filter(|process| busy.contains(&process.pid.into())) {
                worker.signal(Signal::SIGKILL);
                killed_workers += 1;
            }
        }
        if round % 4 != 2 {
            sandbox.kill_agent();
            sandbox.ensure_agent();
        }
    }
    sandbox.wait(&id);
    let have_run = assert_none_ran_twice(&sandbox);
    let states = states(&sandbox, &id);
    assert!(states.iter().zip(1..).all(|(state, index)| state != "succeeded" || have_run.contains(&index)));
    // A killed worker takes only its current task with it.
    assert!(states.iter().filter(|state| *state != "succeeded").count() <= killed_workers, "{states:?}");
}
