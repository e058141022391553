//! Who gets in: other users on this machine, and remote clients.

use crate::harness::*;

/// A command that knows the agent only by its URL.
fn remote(sandbox: &Sandbox, url: &str, variables: &str, arguments: &str) -> Finished {
    sandbox.shell(&format!("HEADLET_URL={url} {variables} HEADLET_HOME=$PWD/elsewhere headlet {arguments}"))
}

#[test]
fn another_user_can_neither_act_nor_read_nor_reach_a_worker() {
    require!(root());
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--secret", "KEY=hunter2", "-c", "echo private; fixture linger job"]);
    let (job, worker) = (sandbox.process("job"), sandbox.worker_of(&id));
    sandbox
        .shell(
            "cp $(readlink ../bin/headlet) copy && cp $(readlink ../bin/fixture) helper && chmod 755 .. . copy helper",
        )
        .ok();
    let as_other = |script: &str| {
        sandbox
            .spawn(sandbox.command("fixture").args(["become", &NOBODY.to_string(), "/bin/bash", "-c", script]))
            .finish()
    };
    for command in ["submit -- true", "cancel 1", "logs 1", "status 1", "shutdown --cancel"] {
        as_other(&format!("./copy {command}")).refused(&["Permission denied"]);
    }
    for file in
        ["$HEADLET_HOME/headlet.db".into(), "$HEADLET_HOME/logs/0/1.log".into(), format!("/proc/{}/environ", job.pid)]
    {
        assert_contains(&as_other(&format!("cat {file}")).exits(1).stderr, "Permission denied");
    }
    // Even with every door left open, a worker and the agent look at who is calling.
    sandbox.shell("chmod -R a+rwX $HEADLET_HOME").ok();
    let greetings = "for socket in $HEADLET_HOME/{agent,workers/*}.sock; do ./helper listen-to $socket; done";
    assert_eq!(as_other(greetings).ok(), "0\n0\n");
    assert_ne!(sandbox.shell("./helper listen-to $HEADLET_HOME/agent.sock").ok(), "0\n");
    assert!(worker.is_alive() && sandbox.state_of(&id) == "running" && list(&sandbox.jobs()).len() == 1);
}

#[test]
fn a_remote_client_needs_the_token_and_no_job_or_log_gets_it() {
    let sandbox = Sandbox::new().with("RUST_LOG", "trace");
    let agent = sandbox.start(&["agent", "--listen", "127.0.0.1:0"]);
    eventually("the agent", || sandbox.headlet(&["info"]).status.success());
    let url = sandbox.info()["api_url"].as_str().unwrap().to_owned();
    let token = std::fs::read_to_string(sandbox.state().join("token")).unwrap().trim().to_owned();
    remote(&sandbox, &url, "", "queue").refused(&["HEADLET_TOKEN"]);
    remote(&sandbox, &url, &format!("HEADLET_TOKEN={token}x"), "submit -- true").refused(&["token"]);
    let printed = remote(&sandbox, &url, &format!("HEADLET_TOKEN={token}"), "run -- env").ok();
    assert!(printed.contains("HEADLET_JOB_ID=1\n") && !printed.contains(&token) && !agent.stderr().contains(&token));
    remote(&sandbox, &url, "HEADLET_TOKEN_FILE=../state/token", "status 1").ok();
    assert_eq!(sandbox.shell(&format!("cd ../state; grep -rl {token} .; stat -c %a token")).ok(), "./token\n600\n");
    assert!(!sandbox.exists("elsewhere"));
    sandbox.keep(agent);
}

#[test]
fn nothing_leaves_loopback_without_tls() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["agent", "--listen", "0.0.0.0:0"]).refused(&["TLS", "--tls-cert"]);
    // An address set aside for documentation. The refusal comes before any connection.
    remote(&sandbox, "http://192.0.2.1:7070", "HEADLET_TOKEN=t", "queue").refused(&["in the clear"]);
}

#[cfg(feature = "tls")]
#[test]
fn a_client_verifies_the_agents_certificate() {
    let sandbox = Sandbox::new();
    let make = "for name in agent other; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $name.key \
        -out $name.pem -subj /CN=$name -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE || exit; done";
    require!(sandbox.shell(make).status.success().then_some(()).ok_or("openssl"));
    sandbox.start_agent(&["--listen", "127.0.0.1:0", "--tls-cert", "agent.pem", "--tls-key", "agent.key"]);
    let url = sandbox.info()["api_url"].as_str().unwrap().to_owned();
    let trusting = |name| format!("HEADLET_TOKEN_FILE=../state/token HEADLET_TLS_CA={name}.pem");
    assert_eq!(remote(&sandbox, &url, &trusting("agent"), "run -- echo sealed").ok(), "sealed\n");
    remote(&sandbox, &url, &trusting("other"), "queue").refused(&["cannot verify"]);
    remote(&sandbox, &url.replace("https", "http"), &trusting("agent"), "queue").exits(1);
}
