use headlet::internal::skypilot::autostop::*;

use super::node::Node;
use crate::harness::*;

fn set(node: &Node, idle_minutes: i32, down: bool) {
    let hook = Hook { run: "echo hook $SKYPILOT_HOOK_EVENT | tee -a ../work/calls".into(), ..Default::default() };
    let (wait_for, hooks) = (AutostopWaitFor::Jobs.into(), vec![hook]);
    let request = SetAutostopRequest { idle_minutes, down, wait_for, hooks, ..Default::default() };
    node.call(node.autostop_service().set_autostop(request));
    let is_in_force = || node.info()["autostop"]["rule"]["idle_seconds"].as_f64() == Some(f64::from(idle_minutes * 60));
    eventually("the rule", is_in_force);
}

fn is_stopping(node: &Node) -> bool {
    node.call(node.autostop_service().is_autostopping(IsAutostoppingRequest {})).is_autostopping
}

#[test]
fn a_job_that_is_only_added_keeps_the_machine_up_and_then_hooks_precede_the_stop() {
    let node = Node::taken_over(Sandbox::new());
    let id = node.add();
    node.call(node.jobs_service().update_status(headlet::internal::skypilot::jobs::UpdateStatusRequest {}));
    set(&node, 0, true);
    assert_eq!(node.info()["autostop"]["kept_awake_by"], "1 unfinished job");
    assert!(!is_stopping(&node));
    node.write_status(id, "SUCCEEDED");
    node.await_text("calls", "hook down\nstop down\n");
    assert!(is_stopping(&node));
    assert_eq!(std::fs::read_to_string(node.sky("hooks/down.log")).unwrap(), "hook down\n");
}

#[test]
fn the_rule_is_skypilots_to_keep_and_the_users_to_overrule() {
    let node = Node::taken_over(Sandbox::new());
    set(&node, 10, false);
    node.shut_down();
    node.ensure_agent();
    assert!(node.info()["autostop"]["rule"].is_null(), "a plain agent cannot see SkyPilot's jobs");
    node.take_over();
    eventually("the rule", || node.info()["autostop"]["rule"].is_object());

    let stored = || -> Vec<u8> {
        let config = rusqlite::Connection::open(node.sky("skylet_config.db")).unwrap();
        config.query_row("SELECT value FROM config WHERE key = 'autostop_config'", [], |row| row.get(0)).unwrap()
    };
    let on = stored();
    node.headlet(&["autostop", "--off"]).ok();
    eventually("SkyPilot's setting to follow", || stored() != on);
    assert!(node.info()["autostop"]["rule"].is_null());
}

#[test]
fn term_runs_the_preemption_hooks_on_kubernetes_only() {
    for (variable, expected) in [("KUBERNETES_SERVICE_HOST", "hook preemption\n"), ("ELSEWHERE", "")] {
        let node = Node::taken_over(Sandbox::new().with(variable, "unused.invalid"));
        set(&node, 10, false);
        let agent = node.agent();
        node.signal(agent, Signal::SIGTERM);
        agent.await_end();
        assert_eq!(node.read("calls"), expected);
    }
}
