//! Stopping an idle machine. Here the stop command only writes to a file.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::harness::*;

/// Bash that adds a line to the file `events`.
fn record(sandbox: &Sandbox, words: &str) -> String {
    format!("echo {words} >> {}", sandbox.quoted("events"))
}

/// A sandbox whose stop command records `stop`.
fn stoppable() -> Sandbox {
    let sandbox = Sandbox::new();
    let stop = record(&sandbox, "stop");
    sandbox.with("HEADLET_STOP_COMMAND", stop)
}

/// SSH sessions belong to the whole machine, so only the test of them waits for them.
fn arm(sandbox: &Sandbox, idle: &str, options: &[&str]) {
    sandbox.headlet(&[&["autostop", "--idle", idle, "--wait-for", "jobs"], options].concat()).ok();
}

fn status(sandbox: &Sandbox) -> Value {
    sandbox.headlet(&["autostop", "--json"]).json()
}

fn seconds_left(sandbox: &Sandbox) -> f64 {
    awaited("a countdown", || status(sandbox)["stops_in_seconds"].as_f64())
}

#[test]
fn no_stop_command_is_assumed() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["autostop", "--idle", "1h"]).refused(&["--stop-command"]);
    assert_eq!(status(&sandbox)["rule"], Value::Null);
}

#[test]
fn hooks_run_once_in_order_and_then_the_stop_command_never_early() {
    let sandbox = stoppable();
    let (first, second) = (record(&sandbox, "first $SKYPILOT_HOOK_EVENT") + "; exit 1", record(&sandbox, "second"));
    let start = Instant::now();
    arm(&sandbox, "500ms", &["--hook", &first, "--hook", &second]);
    sandbox.await_file("events");
    assert!(start.elapsed() >= Duration::from_millis(500));
    sandbox.await_text("events", "first stop\nsecond\nstop\n");
    assert_contains(&sandbox.headlet(&["requests", "--all"]).ok(), "autostop.hook");
}

#[test]
fn a_machine_is_not_deleted_until_its_hooks_have_succeeded() {
    let sandbox = stoppable();
    let save = format!("[ -e {} ] || exit 9; {}", sandbox.quoted("mended"), record(&sandbox, "$HEADLET_HOOK_EVENT"));
    arm(&sandbox, "0", &["--down", "--hook", &save]);
    assert_contains(&awaited("a failure", || status(&sandbox)["last_error"].as_str().map(String::from)), "9");
    assert!(!sandbox.exists("events"));
    sandbox.release("mended");
    sandbox.await_text("events", "down\nstop\n");
}

#[test]
fn a_long_setup_keeps_the_machine_awake() {
    let sandbox = stoppable();
    let id =
        sandbox.submit(&["--setup", "fixture await armed; sleep 0.6; touch slept; fixture await go", "--", "true"]);
    arm(&sandbox, "200ms", &[]);
    sandbox.release("armed");
    sandbox.await_file("slept");
    assert_eq!(sandbox.state_of(&id), "setting_up");
    assert_contains(&sandbox.headlet(&["autostop"]).ok(), "1 unfinished job");
    assert!(!sandbox.exists("events"));
    sandbox.release("go");
    sandbox.await_text("events", "stop\n");
}

#[test]
fn waiting_for_nothing_stops_under_a_running_job() {
    let sandbox = stoppable();
    sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.headlet(&["autostop", "--idle", "100ms", "--wait-for", "none"]).ok();
    sandbox.await_text("events", "stop\n");
}

#[test]
fn a_job_that_cannot_start_does_not_keep_the_machine_awake() {
    let sandbox = stoppable();
    sandbox.submit(&["-c", "mkdir fleeting; fixture await go; rmdir fleeting"]);
    sandbox.await_file("fleeting");
    let id = sandbox.submit(&["--after", "1", "--cwd", "fleeting", "--", "true"]);
    arm(&sandbox, "100ms", &[]);
    sandbox.release("go");
    sandbox.await_text("events", "stop\n");
    assert_eq!(sandbox.state_of(&id), "failed");
}

#[test]
fn it_fires_after_a_restart_whatever_a_job_left_in_the_background() {
    let sandbox = stoppable();
    sandbox.submit(&["-c", "nohup fixture linger server >/dev/null 2>&1 & fixture await go"]);
    sandbox.process("server");
    arm(&sandbox, "300ms", &[]);
    sandbox.kill_agent();
    sandbox.release("go");
    sandbox.ensure_agent();
    sandbox.await_text("events", "stop\n");
}

#[test]
fn the_countdown_goes_on_after_a_restart_and_starts_afresh_after_a_reboot() {
    let mut sandbox = stoppable();
    arm(&sandbox, "1h", &[]);
    let before = awaited("a second to pass", || Some(seconds_left(&sandbox)).filter(|&left| left < 3599.0));
    sandbox.kill_agent();
    assert!(seconds_left(&sandbox) <= before);

    let rebooted = Instant::now();
    sandbox.reboot();
    assert!(seconds_left(&sandbox) >= 3599.9 - rebooted.elapsed().as_secs_f64());

    sandbox.headlet(&["autostop", "--off"]).ok();
    sandbox.kill_agent();
    assert_eq!(status(&sandbox)["rule"], Value::Null);
}

#[test]
fn a_submit_during_the_stop_is_clearly_refused() {
    let sandbox = Sandbox::new();
    arm(&sandbox, "0", &["--stop-command", &format!("cd {}; touch stopping; fixture await go", sandbox.quoted(""))]);
    sandbox.await_file("stopping");
    sandbox.headlet(&["submit", "--", "true"]).refused(&["being stopped"]);
    assert_eq!(status(&sandbox)["stopping"], true);
    sandbox.release("go");
    sandbox.headlet(&["autostop", "--off"]).ok();
    sandbox.headlet(&["run", "--", "true"]).ok();
}

#[test]
fn a_failed_stop_is_reported_and_retried_without_repeating_the_hooks() {
    let sandbox = Sandbox::new();
    let stop = format!("[ -e {} ] || exit 9; {}", sandbox.quoted("mended"), record(&sandbox, "stop"));
    arm(&sandbox, "0", &["--hook", &record(&sandbox, "hook"), "--stop-command", &stop]);
    assert_contains(&awaited("a failure", || status(&sandbox)["last_error"].as_str().map(String::from)), "9");
    sandbox.release("mended");
    sandbox.await_text("events", "hook\nstop\n");
}

#[test]
fn a_preemption_runs_the_hooks() {
    let sandbox = stoppable();
    arm(&sandbox, "1h", &["--hook", &record(&sandbox, "$SKYPILOT_HOOK_EVENT")]);
    sandbox.headlet(&["autostop", "--preempted"]).ok();
    sandbox.await_text("events", "preemption\n");
}

#[test]
fn a_task_files_autostop_and_hooks_are_honoured_with_their_time_limits() {
    let sandbox = stoppable();
    let yaml = format!(
        "resources:
  autostop: {{idle_minutes: 0, wait_for: jobs}}
config:
  hooks:
    - {{run: sleep 100, timeout: 1}}
    - {{run: \"{}\", events: [down]}}
    - {{run: \"{}\", events: [stop]}}
run: {}
",
        record(&sandbox, "down-hook"),
        record(&sandbox, "stop-hook"),
        record(&sandbox, "job"),
    );
    sandbox.write("task.yaml", yaml);
    sandbox.submit(&["task.yaml"]);
    sandbox.await_text("events", "job\nstop-hook\nstop\n");
}

/// Starts an sshd on loopback that accepts only the key `client`. Returns it with its port.
fn start_sshd(sandbox: &Sandbox) -> Result<(Running, u16), String> {
    namespaces(&["--mount"])?;
    if !["/usr/sbin/sshd", "/usr/bin/ssh"].iter().all(|program| Path::new(program).exists()) {
        return Err("OpenSSH's server and client".into());
    }
    sandbox.shell("for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done").ok();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    sandbox.write("known_hosts", format!("[127.0.0.1]:{port} {}", sandbox.read("host.pub")));
    let (host_key, client_key, home) = (sandbox.quoted("host"), sandbox.quoted("client.pub"), sandbox.home());
    let config = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {host_key}\nAuthorizedKeysFile {client_key}\nSetEnv HOME={}\n\
         AuthenticationMethods publickey\nStrictModes no\nPermitUserRC no\nPidFile none\n",
        home.display()
    );
    sandbox.write("sshd_config", config);
    // Private mounts give sshd its directory, and keep the login out of the machine's records.
    let script = "mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /var/log && mkdir -m 755 /run/sshd \
                  && exec /usr/sbin/sshd -D -e -f $PWD/sshd_config";
    let sshd = sandbox.spawn(sandbox.command("unshare").args(["--mount", "sh", "-c", script]));
    eventually("sshd", || {
        assert!(sshd.process().is_alive(), "sshd exited: {}", sshd.stderr());
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    Ok((sshd, port))
}

#[test]
fn an_ssh_session_opened_after_the_agent_started_keeps_the_machine_awake() {
    let sandbox = stoppable();
    let (sshd, port) = require!(start_sshd(&sandbox));
    sandbox.headlet(&["autostop", "--idle", "1h"]).ok();
    require!(if status(&sandbox)["kept_awake_by"].is_null() { Ok(()) } else { Err("a machine with no SSH session") });

    let remote = format!(
        "cd {}; touch in; ../bin/fixture await armed; sleep 1.5; touch slept; ../bin/fixture await out",
        sandbox.quoted("")
    );
    let session = sandbox.start_shell(&format!(
        "exec ssh -tt -F none -i client -o IdentitiesOnly=yes -o BatchMode=yes -o UserKnownHostsFile=known_hosts \
         -p {port} root@127.0.0.1 \"{remote}\""
    ));
    eventually("the login", || {
        assert!(session.process().is_alive(), "ssh exited: {}{}", session.stderr(), sshd.stderr());
        sandbox.exists("in")
    });
    sandbox.headlet(&["autostop", "--idle", "500ms"]).ok();
    sandbox.release("armed");
    sandbox.await_file("slept");
    assert_eq!(status(&sandbox)["kept_awake_by"], "1 SSH session");
    assert!(!sandbox.exists("events"));

    sandbox.release("out");
    session.finish().ok();
    sandbox.await_text("events", "stop\n");
}
