//! Something else on a replica's port.

use std::io::Read;
use std::net::TcpListener;

use super::*;

/// Takes the port of replica 1, once it is free.
fn squat(sandbox: &Sandbox) -> TcpListener {
    let port =
        awaited("the port", || sandbox.exists("port").then(|| sandbox.read("port").trim().parse::<u16>().ok())?);
    awaited("the port to be free", || TcpListener::bind(("127.0.0.1", port)).ok())
}

#[track_caller]
fn assert_told_nothing(neighbour: &TcpListener) {
    let (mut connection, _) = neighbour.accept().unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(connection.read(&mut [0; 64]).unwrap(), 0);
}

fn start(sandbox: &Sandbox, interval: &str, run: &str, flags: &[&str]) -> String {
    let probe = format!("{{path: /, endpoint_probe_interval_seconds: {interval}}}");
    sandbox.write("s.yaml", format!("service: {{readiness_probe: {probe}}}\nrun: echo $HEADLET_PORT >port; {run}"));
    sandbox.headlet(&[&["serve", "up", "s.yaml", "--name", "s"], flags].concat()).ok().trim().replace("http://", "")
}

#[test]
fn what_takes_the_port_of_a_loading_replica_is_not_probed() {
    let sandbox = Sandbox::new();
    start(&sandbox, "0.1", &format!("fixture await go; exec {} a", SERVER.display()), &["--no-wait"]);
    let neighbour = squat(&sandbox);
    let says_so = |status: &Value| replica(status, 1)["reason"].as_str().is_some_and(|why| why.contains("is taken"));
    assert_eq!(await_status(&sandbox, "the neighbour to be named", says_so)["ready"], 0);
    assert_told_nothing(&neighbour);

    drop(neighbour);
    sandbox.release("go");
    await_status(&sandbox, "the replica", |status| status["ready"] == 1);
}

#[test]
fn what_takes_the_port_of_a_ready_replica_gets_no_request() {
    let sandbox = Sandbox::new();
    let address = start(&sandbox, "600", &format!("{} a; fixture linger rest", SERVER.display()), &[]);
    assert_eq!(http::get(&address, "/").body, "a 1");
    sandbox.kill(server(&sandbox, 1));
    let neighbour = squat(&sandbox);

    let answer = http::get(&address, "/?private");
    assert_eq!(answer.status, 503, "{answer:?}");
    assert_told_nothing(&neighbour);
}
