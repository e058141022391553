//! The ticker's events.

use crate::harness::*;

fn with_heartbeat(script: &str) -> Sandbox {
    let sandbox = Sandbox::new().with("HEADLET_HEARTBEAT_INTERVAL", "100ms");
    let command = format!("cd {}; {script}", sandbox.quoted(""));
    sandbox.with("HEADLET_HEARTBEAT_COMMAND", command)
}

fn heartbeat(sandbox: &Sandbox) -> Value {
    list(&sandbox.info()["events"]).iter().find(|event| event["name"] == "heartbeat").expect("a heartbeat").clone()
}

#[test]
fn the_heartbeat_command_gets_json_again_and_again() {
    let sandbox = with_heartbeat(r#"echo "$HEADLET_HEARTBEAT" >> beats"#);
    sandbox.ensure_agent();
    eventually("two beats", || heartbeat(&sandbox)["runs"].as_u64() >= Some(2));
    let first: Value = serde_json::Deserializer::from_str(&sandbox.read("beats")).into_iter().next().unwrap().unwrap();
    assert!(first.is_object());
}

#[test]
fn info_shows_an_events_failure() {
    let sandbox = with_heartbeat("exit 3");
    sandbox.ensure_agent();
    let error = awaited("a failed beat", || heartbeat(&sandbox)["last_error"].as_str().map(String::from));
    assert_contains(&error, "3");
    assert_contains(&sandbox.headlet(&["info"]).ok(), &error);
}

#[test]
fn a_hanging_event_never_overlaps_itself_and_delays_nothing() {
    let sandbox = with_heartbeat("echo beat >> beats; fixture await go");
    sandbox.ensure_agent();
    sandbox.await_file("beats");
    let stop = format!("touch {}", sandbox.quoted("stopped"));
    sandbox.headlet(&["autostop", "--idle", "500ms", "--wait-for", "jobs", "--stop-command", &stop]).ok();
    sandbox.await_file("stopped");
    assert_eq!(sandbox.read("beats"), "beat\n");
    sandbox.release("go");
}

#[test]
fn old_jobs_are_removed_when_retention_runs() {
    let mut sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.shut_down();
    sandbox.set("HEADLET_KEEP_FINISHED", "1ms");
    eventually("the job to be removed", || sandbox.jobs() == json!([]));
}
