use super::http::{Connection, get};
use super::*;

#[test]
fn round_robin_takes_turns_and_least_load_avoids_the_busy() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2, load_balancing_policy: round_robin");
    let mut held = Connection::to(&address);
    held.ask("GET", "/hold/one");
    sandbox.await_file("one.held");
    let four = || [(); 4].map(|()| get(&address, "/").body);
    let turns = four();
    assert!(turns[0] != turns[1] && turns[..2] == turns[2..], "{turns:?}");
    sandbox.release("one");

    sandbox.headlet(&["serve", "update", "s", &write_service(&sandbox, "b", "replicas: 2")]).ok();
    held.ask("GET", "/hold/two");
    let busy = awaited("the request", || sandbox.read("two.held").strip_suffix('\n').map(|id| format!("b {id}")));
    assert!(four().iter().all(|answer| *answer != busy));
    sandbox.release("two");
}

#[test]
fn bodies_stream_both_ways_and_upgrades_are_tunnelled() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let mut stream = Connection::to(&address);
    stream.send("POST /echo HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(stream.answer().status, 200);
    // Each piece comes back before the next is sent, so neither direction can be buffered.
    let (balancer, piece) = (balancer(&sandbox), "x".repeat(32 * 1024));
    let before = balancer.peak_memory();
    for _ in 0..2048 {
        stream.send(format!("{:x}\r\n{piece}\r\n", piece.len()));
        assert_eq!(stream.chunks(piece.len()).len(), piece.len());
    }
    assert!(balancer.peak_memory() - before < 16 << 20);

    let mut socket = Connection::to(&address);
    socket.send("GET /upgrade HTTP/1.1\r\nHost: test\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n");
    assert_contains(&socket.answer().head, "upgrade: websocket");
    socket.send("ping\n");
    assert_eq!(socket.line(), "a ping\n");
}

#[test]
fn headers_that_concern_one_connection_go_no_further() {
    let sandbox = Sandbox::new();
    let mut connection = Connection::to(&up(&sandbox, "a", "replicas: 1"));
    connection.send(
        "GET /head HTTP/1.1\r\nHost: test\r\nConnection: X-Mine\r\nX-Mine: 1\r\nKeep-Alive: 5\r\nX-Kept: 1\r\n\
         Proxy-Authorization: p\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n",
    );
    let answer = connection.answer();
    let mut seen: Vec<_> = answer.body.lines().skip(1).collect();
    seen.sort();
    assert_eq!(seen, ["host: test", "x-forwarded-for: 192.0.2.1, 127.0.0.1", "x-forwarded-proto: http", "x-kept: 1"]);
    assert!(!answer.head.contains("private"), "{}", answer.head);
}

#[test]
fn a_killed_replica_fails_only_what_cannot_be_sent_again_and_is_replaced() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    let [mut post, mut other, mut fetch] = [(); 3].map(|()| Connection::to(&address));
    let hold = |connection: &mut Connection, method, name: &str| -> u64 {
        connection.ask(method, &format!("/hold/{name}"));
        awaited("the request", || sandbox.read(&format!("{name}.held")).strip_suffix('\n')?.parse().ok())
    };
    let first = hold(&mut post, "POST", "post");
    assert_ne!(hold(&mut other, "POST", "other"), first);
    let victim = hold(&mut fetch, "GET", "fetch");
    let (mut lost, mut spared, name) = if victim == first { (post, other, "post") } else { (other, post, "other") };

    let helper = sandbox.process(&format!("helper-{victim}"));
    sandbox.kill(server(&sandbox, victim));
    assert_eq!(lost.answer().status, 502);
    for _ in 0..20 {
        lost.ask("POST", "/");
        assert_eq!(lost.answer().status, 200);
    }
    ["post", "other", "fetch"].into_iter().for_each(|name| sandbox.release(name));
    assert_eq!([spared.answer().status, fetch.answer().status], [200, 200]);
    assert_eq!(sandbox.read(&format!("{name}.held")), format!("{victim}\n"), "a POST was sent twice");

    let status = await_status(&sandbox, "a replacement", |status| replica(status, 3)["state"] == "ready");
    assert_eq!(replica(&status, victim)["state"], "failed");
    helper.assert_gone();
}

#[test]
fn connections_that_are_too_old_for_a_post_do_not_pile_up() {
    let sandbox = Sandbox::new();
    let mut client = Connection::to(&up(&sandbox, "a", "readiness_probe: /health"));
    let threads = format!("/proc/{}/task", server(&sandbox, 1).pid);
    for pause in [0, 1100] {
        std::thread::sleep(std::time::Duration::from_millis(pause));
        client.ask("POST", "/");
        assert_eq!(client.answer().status, 200);
    }
    eventually("one thread that listens and one that serves", || std::fs::read_dir(&threads).unwrap().count() == 2);
}

#[test]
fn idle_clients_leave_the_agent_and_the_balancer_their_descriptors() {
    let sandbox = Sandbox::new();
    sandbox.keep(sandbox.start_shell("ulimit -n 128; exec headlet agent"));
    eventually("the agent", || sandbox.state().join("agent.sock").exists());
    let address = up(&sandbox, "web", "replicas: 1");
    let idle: Vec<_> = (0..128).map(|_| std::net::TcpStream::connect(&address).unwrap()).collect();
    sandbox.headlet(&["run", "--cpus", "0", "--", "true"]).ok();
    assert!(sandbox.agent().open_files() < 100 && balancer(&sandbox).open_files() < 100);
    drop(idle);
    assert_eq!(get(&address, "/").status, 200);
}
