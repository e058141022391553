//! Starting and stopping the agent, and where it keeps its state.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn info_and_shutdown_start_no_agent() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["info"]).refused(&["agent"]);
    sandbox.headlet(&["shutdown"]);
    sandbox.headlet(&["shutdown", "--interrupt"]).ok();
    assert_eq!(sandbox.processes(), []);
}

#[test]
fn a_command_says_that_its_agent_is_stopped_and_goes_on_when_it_is_continued() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let agent = sandbox.agent();
    sandbox.signal(agent, Signal::SIGSTOP);
    let run = sandbox.start(&["run", "--", "echo", "ran"]);
    eventually("the note", || run.stderr().contains(&format!("kill -CONT {}", agent.pid)));
    sandbox.signal(agent, Signal::SIGCONT);
    assert_eq!(run.finish().ok(), "ran\n");
}

#[test]
fn fifty_racing_clients_end_up_with_one_agent() {
    let sandbox = Sandbox::new();
    let clients: Vec<_> = (0..50).map(|_| sandbox.start(&["submit", "--", "true"])).collect();
    let ids: BTreeSet<_> = clients.into_iter().map(|client| client.finish().ok()).collect();
    assert_eq!(ids.len(), 50);
    sandbox.headlet(&["wait", "--all"]).ok();
    sandbox.shut_down();
    eventually("every agent and worker to be gone", || sandbox.processes().is_empty());
}

#[test]
fn many_clients_submit_follow_and_cancel_at_once() {
    let sandbox = Sandbox::new();
    let rounds = r#"set -e; for round in 1 2 3 4; do
        id=$(headlet submit -c 'echo $HEADLET_JOB_ID >> runs; fixture linger main')
        headlet logs $id --follow & headlet cancel $id --force >&2; wait $!; echo $id
    done"#;
    let clients: Vec<_> = (0..64).map(|_| sandbox.start_shell(rounds)).collect();
    let printed: String = clients.into_iter().map(|client| client.finish().ok()).collect();
    assert_eq!(printed.lines().collect::<BTreeSet<_>>().len(), 256);
    assert_eq!(column(&sandbox.jobs(), "state"), ["cancelled"; 256]);
    let runs = sandbox.read("runs");
    assert_eq!(runs.lines().collect::<BTreeSet<_>>().len(), runs.lines().count(), "a job ran twice");
}

#[test]
fn a_background_agent_holds_none_of_its_starters_pipes() {
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox.shell("id=$(headlet submit -- fixture linger main 2>&1 3>&1); echo \"${id##*$'\\n'}\"").ok(),
        "1\n"
    );
}

#[test]
fn a_second_agent_in_one_directory_is_refused() {
    let sandbox = Sandbox::new();
    let first = sandbox.start_agent(&[]);
    sandbox.headlet(&["agent"]).refused(&["already running"]);
    assert_eq!(sandbox.agent(), first);
}

#[test]
fn shutdown_leaves_jobs_running_unless_told() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    let main = sandbox.process("main");
    sandbox.shut_down();
    assert!(main.is_alive());
    assert_eq!(sandbox.state_of(&id), "running");

    sandbox.headlet(&["shutdown", "--cancel"]).ok();
    main.assert_gone();
    assert_eq!(sandbox.state_of(&id), "cancelled");
}

/// On TERM it says so, and saves once it is allowed to.
const SAVER: &str = "trap 'touch told$HEADLET_JOB_ID; fixture await allowed; echo saved; exit' TERM
    [ $HEADLET_ATTEMPT = 2 ] || { fixture linger job$HEADLET_JOB_ID & wait; }";

#[test]
fn an_interrupt_lets_jobs_save_and_keeps_the_queue() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "2");
    let once = sandbox.submit(&["-c", SAVER]);
    let retried = sandbox.submit(&["--retries", "1", "--retry-delay", "1ms", "-c", SAVER]);
    let queued = sandbox.submit(&["-c", "echo ran >> queued"]);
    let jobs = ["job1", "job2"].map(|name| sandbox.process(name));

    let shutdown = sandbox.start(&["shutdown", "--interrupt"]);
    // Both have TERM while neither has ended.
    sandbox.await_file("told1");
    sandbox.await_file("told2");
    sandbox.headlet(&["agent"]).refused(&["already running"]);
    assert!(shutdown.process().is_alive());
    sandbox.release("allowed");
    shutdown.finish().ok();
    for job in jobs {
        job.assert_gone();
    }
    eventually("every process of headlet's to be gone", || sandbox.processes().is_empty());
    assert!(!sandbox.exists("queued"));

    let sandbox = sandbox.with("HEADLET_BOOT_ID", "another-boot");
    let job = sandbox.wait(&once);
    assert_eq!(job["state"], "lost");
    assert_reason(&job, "shutdown");
    assert_eq!(sandbox.log(&once), "saved\n");
    assert_eq!(column(&sandbox.wait(&retried)["attempts"], "state"), ["lost", "succeeded"]);
    assert_ended(&sandbox.wait(&queued), "succeeded", 0);
    assert_eq!(sandbox.read("queued"), "ran\n");
}

#[test]
fn an_interrupt_needs_no_agent_and_kills_after_the_grace_period() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--grace", "100ms", "-c", "trap '' TERM; fixture linger main"]);
    let main = sandbox.process("main");
    sandbox.kill_agent();
    sandbox.headlet(&["shutdown", "--interrupt"]).ok();
    main.assert_gone();
    sandbox.headlet(&["info"]).refused(&["agent"]);
    assert_ended(&sandbox.wait(&id), "lost", 137);
}

#[test]
fn an_interrupt_spares_a_pid_that_was_recorded_in_another_boot() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "await", "go"]);
    sandbox.worker_of(&id);
    sandbox.shell("HEADLET_BOOT_ID=another-boot headlet shutdown --interrupt").ok();
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
}

#[test]
fn an_interrupt_of_a_remote_agent_is_refused() {
    let sandbox = Sandbox::new();
    let interrupt =
        "HEADLET_URL=http://127.0.0.1:1 HEADLET_TOKEN=0123456789abcdef0123456789abcdef headlet shutdown --interrupt";
    sandbox.shell(interrupt).refused(&["HEADLET_URL"]);
}

#[test]
fn signalling_a_foreground_agents_group_leaves_jobs_running() {
    let sandbox = Sandbox::new();
    for (round, signal) in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL].into_iter().enumerate() {
        let agent = sandbox.start(&["agent"]);
        eventually("the agent", || sandbox.headlet(&["info"]).status.success());
        let id = sandbox.submit(&["--", "fixture", "await", &format!("go{round}")]);
        sandbox.await_job(&id, |job| job["pid"].is_number());
        agent.signal_group(signal);
        assert_eq!(agent.finish().status.success(), signal != Signal::SIGKILL);
        sandbox.release(&format!("go{round}"));
    }
    sandbox.headlet(&["wait", "--all"]).ok();
}

#[test]
fn idle_workers_exit_when_their_agent_is_killed() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["run", "--", "true"]).ok();
    sandbox.kill_agent();
    eventually("the workers to exit", || sandbox.processes().is_empty());
}

#[test]
fn an_idle_agent_gives_memory_back_and_still_works() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        sandbox.headlet(&["run", "--", "true"]).ok();
        let mapped = |process: &Process| procfs::process::Process::new(process.pid).ok()?.status().ok()?.rssfile;
        let peak = sandbox.agent().peak_memory() / 1024;
        eventually("all have rested", || sandbox.processes().iter().filter_map(mapped).all(|kib| kib < peak / 2));
    }
}

#[test]
fn workers_are_reused() {
    let sandbox = Sandbox::new().with("HEADLET_CPUS", "1");
    let parents = sandbox.headlet(&["run", "--array", "1-20", "-c", "echo $PPID"]).ok();
    assert!(parents.lines().collect::<BTreeSet<_>>().len() < 10, "{parents}");
}

#[test]
fn jobs_run_on_after_the_parent_of_the_workers_is_killed() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "await", "go"]);
    sandbox.kill(sandbox.worker_of(&id).parent());
    sandbox.headlet(&["run", "--array", "1-6", "--", "true"]).ok();
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
}

#[test]
fn the_state_directory_is_private_and_defaults_to_the_home() {
    let sandbox = Sandbox::new().without("HEADLET_HOME");
    sandbox.ensure_agent();
    let state = fs::metadata(sandbox.home().join(".local/state/headlet")).unwrap();
    assert_eq!(state.permissions().mode() & 0o777, 0o700);
}

#[test]
fn the_state_directory_follows_xdg() {
    let mut sandbox = Sandbox::new().without("HEADLET_HOME");
    sandbox.set("XDG_STATE_HOME", sandbox.path("xdg"));
    sandbox.ensure_agent();
    assert!(sandbox.exists("xdg/headlet/headlet.db"));
}

#[test]
fn another_user_cannot_use_the_agent() {
    require!(root());
    let sandbox = Sandbox::new().unprivileged();
    sandbox.ensure_agent();
    for opened in [sandbox.path(".."), sandbox.state(), sandbox.state().join("agent.sock")] {
        fs::set_permissions(opened, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let submit_as = |user: u32| {
        use std::os::unix::process::CommandExt;
        let mut command = std::process::Command::new(sandbox.path("../bin/headlet"));
        command.args(["submit", "--", "true"]).env_clear().env("HEADLET_HOME", sandbox.state());
        sandbox.spawn(command.current_dir(sandbox.path("")).uid(user).gid(user)).finish()
    };
    submit_as(NOBODY - 1).refused(&["another user's"]);
    assert_eq!(sandbox.jobs(), json!([]));
    submit_as(0).ok();
}

#[test]
fn a_state_directory_that_cannot_be_written_is_a_one_line_error() {
    let mut sandbox = Sandbox::new().unprivileged();
    sandbox.shell("mkdir -m 555 closed").ok();
    sandbox.set("HEADLET_HOME", sandbox.path("closed/state"));
    sandbox.headlet(&["run", "--", "true"]).refused(&["closed/state", "Permission denied"]);
    sandbox.headlet(&["agent"]).refused(&["closed/state", "Permission denied"]);
}

#[test]
fn a_state_directory_too_long_for_a_socket_address_works() {
    let mut sandbox = Sandbox::new();
    sandbox.set("HEADLET_HOME", sandbox.path(&"long".repeat(50)));
    let id = sandbox.submit(&["-c", "echo up; fixture linger main"]);
    let main = sandbox.process("main");
    sandbox.kill_agent();
    sandbox.headlet(&["cancel", &id]).ok();
    main.assert_gone();
    assert_eq!(sandbox.log(&id), "up\n");
}
