//! The balancer's process, through the agent's end and its own.

use std::net::TcpStream;

use super::http::{Connection, get, under_load};
use super::*;

#[test]
fn a_restart_a_kill_and_an_upgrade_of_the_agent_lose_no_request_and_cut_no_stream() {
    let sandbox = Sandbox::new();
    let install = format!("cp {} ../bin/next && mv ../bin/next ../bin/headlet", env!("CARGO_BIN_EXE_headlet"));
    sandbox.shell(&install).ok();
    let address = up(&sandbox, "a", "replicas: 2");
    let first = balancer(&sandbox);
    let [mut stream, mut tunnel, mut slow] = [(); 3].map(|()| Connection::to(&address));
    stream.send("POST /echo HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n");
    tunnel.send("GET /upgrade HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    slow.ask("POST", "/hold/slow");
    assert_eq!([stream.answer().status, tunnel.answer().status], [200, 101]);
    let mut all_goes_on = || {
        stream.send("4\r\nmore\r\n");
        tunnel.send("ping\n");
        assert_eq!((stream.chunks(4), tunnel.line()), (b"more".into(), "a ping\n".into()));
        assert_eq!(get(&address, "/").status, 200);
    };
    let upgrade = || {
        sandbox.shell(&install).ok();
        sandbox.shut_down();
    };
    let answers = under_load(&address, || {
        for end_agent in [&(|| sandbox.shut_down()) as &dyn Fn(), &|| sandbox.kill_agent(), &upgrade] {
            end_agent();
            all_goes_on();
            assert_eq!(balancer(&sandbox), first);
            all_goes_on();
        }
    });
    assert!(answers.iter().flatten().all(|answer| answer.status == 200));
    sandbox.release("slow");
    assert_eq!(slow.answer().status, 200);
    assert_eq!((list(&sandbox.jobs()).len(), &sandbox.info()["load"]["free_cpus"]), (2, &json!(2)));
}

#[test]
fn an_update_loses_no_request_however_often_the_agent_is_killed() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 2");
    let mut slow = Connection::to(&address);
    slow.ask("POST", "/hold/slow");
    let busy: u64 = awaited("the request", || sandbox.read("slow.held").strip_suffix('\n')?.parse().ok());
    let file = write_service(&sandbox, "b", "replicas: 2");
    let kill_until = |what: &str, holds: &dyn Fn(&Value) -> bool| {
        // An agent may need a moment longer than each of these leaves it.
        for _ in 0..10 {
            sandbox.kill_agent();
            if holds(&status(&sandbox)) {
                return;
            }
        }
        await_status(&sandbox, what, holds);
    };
    let answers = under_load(&address, || {
        sandbox.headlet(&["serve", "update", "s", &file, "--no-wait"]).ok();
        kill_until("the drain", &|status| replica(status, busy)["state"] == "draining");
        sandbox.kill_agent();
        balancer(&sandbox);
        sandbox.release("slow");
        assert_eq!(slow.answer().body, format!("a {busy}"));
        kill_until("the update's end", &|status| status["settled"] == true);
    });
    assert_eq!(answers.iter().flatten().find(|answer| answer.status != 200).map(|answer| &answer.body), None);
}

#[test]
fn a_killed_balancer_is_replaced_and_its_port_stays_open_meanwhile() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    // The next agent has the port only from the balancer.
    sandbox.kill_agent();
    sandbox.kill(balancer(&sandbox));
    assert_eq!(get(&address, "/").body, "a 1");

    let second = balancer(&sandbox);
    sandbox.kill_agent();
    sandbox.kill(second);
    assert_ne!(balancer(&sandbox), second);
    assert_eq!(get(&address, "/").body, "a 1");
}

#[test]
fn what_a_command_has_answered_holds_without_the_agent() {
    let sandbox = Sandbox::new();
    let [first, second] = ["a", "b"].map(|name| write_service(&sandbox, name, "replicas: 1"));
    let then_kill = |command: &str| {
        sandbox.ensure_agent();
        let agent = sandbox.agent();
        let printed = sandbox.shell(&format!("headlet serve {command} && kill -KILL {}", agent.pid)).ok();
        agent.await_end();
        get(printed.trim_end().trim_start_matches("http://"), "/")
    };
    assert_eq!(then_kill(&format!("up {first} --name s")).body, "a 1");
    assert_eq!(then_kill(&format!("update s {second}")).body, "b 2");
    assert_eq!(then_kill("scale s 0 --no-wait").status, 503);
    let none = write_service(&sandbox, "c", "replicas: 0");
    assert_eq!(then_kill(&format!("up {none} --name t --no-wait")).status, 503);
}

#[test]
fn a_stopped_balancer_is_owned_up_to_and_replaced() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let stopped = balancer(&sandbox);
    sandbox.signal(stopped, Signal::SIGSTOP);
    let mut waiting = Connection::to(&address);
    waiting.ask("GET", "/");
    let mute = await_status(&sandbox, "the truth", |status| status["state"] != "ready");
    assert_reason(&mute, "load balancer does not answer");
    assert_eq!(mute["settled"], false);
    assert_eq!(waiting.answer().body, "a 1");
    stopped.assert_gone();
    await_status(&sandbox, "the recovery", |status| status["state"] == "ready" && status["reason"].is_null());
}

#[test]
fn an_update_outlasts_a_stopped_balancer() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let stopped = balancer(&sandbox);
    sandbox.signal(stopped, Signal::SIGSTOP);
    sandbox.headlet(&["serve", "update", "s", &write_service(&sandbox, "b", "replicas: 1")]).ok();
    stopped.assert_gone();
    assert_eq!(get(&address, "/").body, "b 2");
}

#[test]
fn a_balancer_without_its_socket_is_replaced() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    for has_agent in [true, false] {
        let cut_off = balancer(&sandbox);
        if !has_agent {
            sandbox.shut_down();
            // It would otherwise leave by itself.
            sandbox.signal(cut_off, Signal::SIGSTOP);
        }
        sandbox.shell("rm -r $HEADLET_HOME/balancers").ok();
        sandbox.ensure_agent();
        cut_off.await_end();
        await_status(&sandbox, "the next", |status| status["settled"] == true);
        assert_eq!(get(&address, "/").body, "a 1");
    }
}

#[test]
fn a_stopped_balancer_without_its_socket_is_ended_without_an_agent() {
    for how in ["--cancel", "--interrupt"] {
        let sandbox = Sandbox::new();
        up(&sandbox, "a", "replicas: 0");
        let cut_off = balancer(&sandbox);
        sandbox.shut_down();
        sandbox.signal(cut_off, Signal::SIGSTOP);
        sandbox.shell("rm $HEADLET_HOME/balancers/*").ok();
        sandbox.headlet(&["shutdown", how]).ok();
        cut_off.assert_gone();
    }
}

#[test]
fn no_way_of_ending_a_service_leaves_its_balancer() {
    let sandbox = Sandbox::new();
    for command in [&["serve", "down", "s"][..], &["shutdown", "--cancel"], &["shutdown", "--interrupt"]] {
        let address = up(&sandbox, "a", "replicas: 0");
        let stopped = balancer(&sandbox);
        sandbox.signal(stopped, Signal::SIGSTOP);
        sandbox.headlet(command).ok();
        stopped.assert_gone();
        assert!(TcpStream::connect(&address).is_err(), "{command:?}");
        assert_eq!(sandbox.shell("ls -A $HEADLET_HOME/balancers").ok(), "");
    }
    balancer(&sandbox);
}

#[test]
fn a_balancer_whose_service_is_lost_does_not_stay() {
    let sandbox = Sandbox::new();
    for loss in ["rm $HEADLET_HOME/{headlet.db*,commits}; headlet queue", "rm -r $HEADLET_HOME"] {
        up(&sandbox, "a", "replicas: 0");
        let orphan = balancer(&sandbox);
        sandbox.shut_down();
        sandbox.shell(loss).ok();
        orphan.await_end();
    }
}

#[test]
fn without_an_agent_a_replica_that_has_ended_leaves_the_rotation() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let only = server(&sandbox, 1);
    sandbox.kill_agent();
    sandbox.kill(only);
    eventually("the refusal", || get(&address, "/").body.contains("no agent is running"));
    await_status(&sandbox, "a replacement", |status| replica(status, 2)["state"] == "ready");
}

#[test]
fn a_request_that_finds_the_only_replica_dead_waits_for_the_next() {
    let sandbox = Sandbox::new();
    let address = up(&sandbox, "a", "replicas: 1");
    let (only, agent) = (server(&sandbox, 1), sandbox.agent());
    let job = replica(&status(&sandbox), 1)["job"].to_string();
    let worker = sandbox.worker_of(&job);
    // So the agent has not heard of it yet.
    sandbox.signal(agent, Signal::SIGSTOP);
    sandbox.kill(only);
    eventually("its shells have gone", || worker.children().is_empty());
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| get(&address, "/").body);
        sandbox.signal(agent, Signal::SIGCONT);
        assert_eq!(answer.join().unwrap(), "a 2");
    });
}

#[test]
fn with_no_agent_a_shutdown_still_takes_services_down() {
    let sandbox = Sandbox::new();
    up(&sandbox, "a", "replicas: 1");
    let left = [balancer(&sandbox), server(&sandbox, 1)];
    sandbox.kill_agent();
    sandbox.headlet(&["shutdown", "--cancel"]).ok();
    left.into_iter().for_each(Process::assert_gone);
}
