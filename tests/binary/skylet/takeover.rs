use std::io::{ErrorKind, Read, Write};

use super::node::Node;
use crate::harness::*;

fn submit_column(node: &Node, id: i64) -> i64 {
    node.database().query_row("SELECT submit FROM pending_jobs WHERE job_id = ?", [id], |row| row.get(0)).unwrap()
}

#[test]
fn it_replaces_a_skylet_and_a_plain_agent_and_passes_for_a_skylet() {
    let node = Node::prepared(Sandbox::new());
    let job = node.submit(&["--", "fixture", "linger", "job"]);
    let python = node.start_shell("exec bash -c 'echo up; kill -STOP $$' python -m sky.skylet.skylet");
    python.await_output("up\n");
    node.take_over();
    assert!(!python.finish().status.success());
    assert_eq!(node.state_of(&job), "running");
    assert_eq!(std::fs::read_to_string(node.sky("skylet_pid")).unwrap(), node.agent().pid.to_string());
    assert_contains(&node.agent().command_line(), " -m sky.skylet.skylet");
    node.headlet(&["skylet"]).refused(&["already"]);
}

#[test]
fn a_crash_loses_no_job_and_repeats_none() {
    let node = Node::taken_over(Sandbox::new());
    let [first, second] = ["a", "b"].map(|name| node.launch(&format!("echo {name} >> runs; fixture await {name}")));
    node.await_text("runs", "a\n");
    node.kill_agent();
    node.write_status(first, "RUNNING");
    node.take_over();
    node.await_text("runs", "a\nb\n");
    for (id, name) in [(first, "a"), (second, "b")] {
        node.write_status(id, "SUCCEEDED");
        node.release(name);
        assert_ended(&node.wait(&node.native(id)), "succeeded", 0);
    }
    assert_eq!(list(&node.jobs()).len(), 2);
}

#[test]
fn giving_back_leaves_queued_jobs_to_python() {
    let node = Node::taken_over(Sandbox::new());
    let [first, second] = ["a", "b"].map(|name| node.launch(&format!("exec fixture linger {name}")));
    let driver = node.process("a");
    assert_eq!(submit_column(&node, second), -1);
    node.headlet(&["skylet", "--give-back"]).ok();
    // The first one's driver waits, and will start the next, so Python is not asked to.
    assert_eq!(node.read("calls"), "-m\n");
    assert_eq!((submit_column(&node, second), node.row_status(second)), (0, "PENDING".into()));
    assert!(driver.is_alive() && std::net::TcpStream::connect(("127.0.0.1", node.port())).is_err());

    node.take_over();
    node.write_status(first, "RUNNING");
    node.process("b");
}

#[test]
fn giving_back_leaves_the_queue_paused_only_if_it_was() {
    let node = Node::taken_over(Sandbox::new());
    node.submit(&["--", "fixture", "linger", "own"]);
    node.process("own");
    for (command, is_paused) in [("resume", false), ("pause", true)] {
        node.headlet(&[command]).ok();
        node.headlet(&["skylet", "--give-back"]).ok();
        assert_eq!(node.headlet(&["info", "--json"]).json()["load"]["paused"], is_paused);
    }
}

#[test]
fn a_node_that_becomes_a_controller_is_kept_and_a_live_managed_job_keeps_it_awake() {
    let node = Node::taken_over(Sandbox::new());
    node.headlet(&["autostop", "--idle", "1h", "--wait-for", "jobs"]).ok();
    let managed = rusqlite::Connection::open(node.sky("spot_jobs.db")).unwrap();
    managed.execute_batch("PRAGMA journal_mode = wal; CREATE TABLE job_info (schedule_state)").unwrap();
    let is_busy = || !node.headlet(&["info", "--json"]).json()["autostop"]["kept_awake_by"].is_null();
    managed.execute("INSERT INTO job_info VALUES ('ALIVE')", []).unwrap();
    eventually("the managed job to count", is_busy);
    managed.execute("UPDATE job_info SET schedule_state = 'DONE'", []).unwrap();
    eventually("the node to be idle", || !is_busy());
}

#[test]
fn a_connection_that_it_ends_is_reset_so_that_the_port_is_free_for_a_give_back() {
    let node = Node::taken_over(Sandbox::new());
    let mut caller = std::net::TcpStream::connect(("127.0.0.1", node.port())).unwrap();
    let (settings, go_away) = (b"\0\0\0\x04\0\0\0\0\0", b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0");
    caller.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], settings, go_away].concat()).unwrap();
    caller.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(caller.read_to_end(&mut Vec::new()).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

#[test]
fn another_user_is_hung_up_on() {
    require!(root());
    let node = Node::taken_over(Sandbox::new());
    // The server speaks first, so whoever is let in hears something.
    let listen = format!("exec 3<>/dev/tcp/127.0.0.1/{}; head -c 9 <&3 2>/dev/null | wc -c", node.port());
    let heard = |user: u32| {
        node.spawn(node.command("fixture").args(["become", &user.to_string(), "/bin/bash", "-c", &listen]))
            .finish()
            .ok()
    };
    assert_eq!([heard(0), heard(NOBODY)], ["9\n", "0\n"]);
}
