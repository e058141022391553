//! HUP and `headlet reload`.

use nix::sys::signal::Signal;

use crate::harness::*;

fn configure(sandbox: &Sandbox, text: &str) {
    std::fs::create_dir_all(sandbox.state()).unwrap();
    std::fs::write(sandbox.state().join("config.toml"), text).unwrap();
}

fn cpus(sandbox: &Sandbox) -> Option<f64> {
    sandbox.info()["capacity"]["cpus"].as_f64()
}

#[test]
fn new_settings_hold_in_the_same_process_and_jobs_go_on() {
    let sandbox = Sandbox::new().without("HEADLET_CPUS");
    configure(&sandbox, "cpus = 1\nlisten = 0");
    let run = sandbox.start(&["run", "--tied", "-c", "touch began; until [ -e go ]; do sleep 0.02; done; echo done"]);
    sandbox.await_file("began");
    let (agent, waiting) = (sandbox.agent(), sandbox.submit(&["--", "true"]));

    configure(&sandbox, "cpus = 2\nmemory = 1\nlog_json = true");
    let reload = sandbox.headlet(&["reload"]);
    assert_contains(&reload.stderr, "memory in the settings file is overruled");
    reload.ok();
    assert_ended(&sandbox.wait(&waiting), "succeeded", 0);
    assert!(sandbox.info()["api_url"].is_null());
    assert_contains(&sandbox.agent_log(), r#""message":"the agent is running""#);

    configure(&sandbox, "cpus = 3");
    agent.signal(Signal::SIGHUP);
    eventually("the new settings", || sandbox.headlet(&["info"]).text().contains("3 CPUs"));
    sandbox.write("go", "");
    assert_eq!(run.finish().ok(), "done\n");
    assert_eq!(sandbox.agent().pid, agent.pid);
}

#[test]
fn bad_settings_and_a_start_that_fails_leave_the_earlier_ones() {
    let sandbox = Sandbox::new().without("HEADLET_CPUS");
    configure(&sandbox, "cpus = 1");
    sandbox.ensure_agent();
    let (agent, taken) = (sandbox.agent(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let on_a_taken_port = format!("cpus = 2\nlisten = '{}'", taken.local_addr().unwrap());
    for (text, cause) in [("cpus = 2\ncpu = 2", "unknown setting"), (&on_a_taken_port, "listen on")] {
        configure(&sandbox, text);
        sandbox.headlet(&["reload"]).refused(&["not reloaded", cause]);
        assert_contains(&sandbox.info()["notices"].to_string(), cause);
        assert_eq!(cpus(&sandbox), Some(1.0));
    }
    drop(taken);
    // The second start takes the port from the first.
    for _ in 0..2 {
        sandbox.headlet(&["reload"]).ok();
    }
    assert_eq!((cpus(&sandbox), sandbox.agent().pid), (Some(2.0), agent.pid));
    assert!(list(&sandbox.info()["notices"]).is_empty());
}

#[test]
fn a_reload_waits_for_a_hook() {
    let sandbox = Sandbox::new();
    let hook = "echo began >>hook; until [ -e go ]; do sleep 0.02; done; echo ended >>hook";
    sandbox.submit(&["--on-end", hook, "--", "true"]);
    sandbox.await_text("hook", "began\n");
    let reload = sandbox.start(&["reload"]);
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.write("go", "");
    reload.finish().ok();
    assert_eq!(sandbox.read("hook"), "began\nended\n");
}

#[test]
fn submits_during_reloads_each_run_once_on_the_same_agent() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let agent = sandbox.agent();
    let submits = sandbox.start_shell("for n in $(seq 30); do headlet submit -c \"echo $n >>ran\" || exit; done");
    for _ in 0..5 {
        sandbox.headlet(&["reload"]).ok();
    }
    submits.finish().ok();
    sandbox.headlet(&["wait", "--all"]).ok();
    assert_eq!(sandbox.shell("sort -n ran").ok(), sandbox.shell("seq 30").ok());
    assert_eq!(sandbox.agent().pid, agent.pid);
}
