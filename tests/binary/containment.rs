//! A finished job has left nothing behind, whatever its children did.

use crate::harness::*;

in_every_setting!(
    cancel_ends_children_that_heed_term_without_sitting_out_the_grace,
    cancel_kills_children_that_resist_term,
    a_job_that_exits_takes_its_children_with_it,
    a_killed_worker_fails_only_its_own_job,
    a_worker_killed_while_the_agent_is_down_is_cleaned_up_after,
    info_names_the_containment,
);

const ESCAPES: &str = r#"
    fixture linger background &
    setsid fixture linger session &
    (setsid fixture linger double-fork &)
    bash -c 'bash -c "fixture linger nested; :"; :' &
    nohup fixture linger nohup >/dev/null 2>&1 &
    fixture linger stopped &
"#;
const ESCAPED: [&str; 6] = ["background", "session", "double-fork", "nested", "nohup", "stopped"];

/// Without a cgroup, only a living worker can trace this one.
const ANONYMOUS: &str = r#"(env -i setsid "$(type -P fixture)" linger anonymous &)"#;

fn escaped(sandbox: &Sandbox) -> Vec<Process> {
    let stopped = sandbox.process("stopped");
    sandbox.signal(stopped, Signal::SIGSTOP);
    eventually("the child to stop", || stopped.is_stopped());
    ESCAPED.iter().map(|name| sandbox.process(name)).collect()
}

fn cancel_ends_children_that_heed_term_without_sitting_out_the_grace(sandbox: &Sandbox) {
    let id = sandbox.submit(&["--grace", "1h", "-c", &format!("{ESCAPES}{ANONYMOUS}; fixture linger main")]);
    let mut tree = escaped(sandbox);
    tree.extend(["anonymous", "main"].map(|name| sandbox.process(name)));

    sandbox.headlet(&["cancel", &id]).ok();

    tree.into_iter().for_each(Process::assert_gone);
    let job = sandbox.status(&id);
    assert_eq!([&job["state"], &job["reason"]], ["cancelled", "cancelled"]);
}

fn cancel_kills_children_that_resist_term(sandbox: &Sandbox) {
    let script = r#"
        (trap '' TERM; setsid fixture linger deaf & fixture chain chain)
        trap 'trap "" TERM; setsid fixture linger late & fixture await late.pid; exit' TERM
        fixture linger main & wait
    "#;
    let id = sandbox.submit(&["--grace", "1h", "-c", script]);
    let mut tree = ["deaf", "main"].map(|name| sandbox.process(name)).to_vec();
    sandbox.await_file("chain.pid");
    let patient = sandbox.start(&["cancel", &id]);
    tree.push(sandbox.process("late"));
    sandbox.await_state(&id, "cancelling");
    assert!(sandbox.chain_is_alive("chain"));

    sandbox.headlet(&["cancel", &id, "--grace", "50ms"]).ok();

    assert!(!sandbox.chain_is_alive("chain"));
    tree.into_iter().for_each(Process::assert_gone);
    assert_reason(&sandbox.status(&id), "it took KILL");
    patient.finish().ok();
}

fn a_job_that_exits_takes_its_children_with_it(sandbox: &Sandbox) {
    let resisting = "(trap '' TERM; setsid fixture linger deaf & fixture chain chain)";
    let id =
        sandbox.submit(&["--grace", "100ms", "-c", &format!("{ESCAPES}{ANONYMOUS}; {resisting}; fixture await go")]);
    let mut tree = escaped(sandbox);
    tree.extend(["anonymous", "deaf"].map(|name| sandbox.process(name)));
    sandbox.await_file("chain.pid");

    sandbox.release("go");
    sandbox.headlet(&["wait", &id]).ok();

    assert!(!sandbox.chain_is_alive("chain"));
    tree.into_iter().for_each(Process::assert_gone);
}

fn a_killed_worker_fails_only_its_own_job(sandbox: &Sandbox) {
    let neighbour = sandbox.submit(&["--", "fixture", "await", "go"]);
    let untraceable = if sandbox.has_cgroup() { ANONYMOUS } else { "fixture linger anonymous &" };
    let id = sandbox.submit(&["-c", &format!("{ESCAPES}{untraceable}\nfixture linger main")]);
    let mut tree = escaped(sandbox);
    tree.extend(["anonymous", "main"].map(|name| sandbox.process(name)));

    sandbox.kill(sandbox.worker_of(&id));

    sandbox.headlet(&["wait", &id]).exits(1);
    tree.into_iter().for_each(Process::assert_gone);
    let job = sandbox.status(&id);
    assert_eq!(job["state"], "failed");
    assert_reason(&job, "worker");
    sandbox.release("go");
    assert_ended(&sandbox.wait(&neighbour), "succeeded", 0);
    assert_eq!(sandbox.headlet(&["run", "--", "echo", "next"]).ok(), "next\n");
}

fn a_worker_killed_while_the_agent_is_down_is_cleaned_up_after(sandbox: &Sandbox) {
    let id = sandbox.submit(&["-c", &format!("{ESCAPES}fixture linger main")]);
    let mut tree = escaped(sandbox);
    tree.push(sandbox.process("main"));
    let worker = sandbox.worker_of(&id);
    sandbox.kill_agent();
    sandbox.kill(worker);

    let job = sandbox.wait(&id);

    tree.into_iter().for_each(Process::assert_gone);
    assert!(job["state"] == "failed" || job["state"] == "lost", "{job}");
    assert_reason(&job, "worker");
}

fn info_names_the_containment(sandbox: &Sandbox) {
    sandbox.ensure_agent();
    assert_eq!(sandbox.info()["containment"], if sandbox.has_cgroup() { "cgroup" } else { "subreaper" });
}

#[test]
fn cgroups_can_be_declined() {
    let sandbox = require!(Sandbox::new().with_cgroups());
    sandbox.start_agent(&["--no-cgroups"]);
    assert_eq!(sandbox.info()["containment"], "subreaper");
}

/// Submits a job whose process turns into another user's, as under sudo.
fn submit_as_another_user(sandbox: &Sandbox) -> Result<(String, Process), String> {
    let install = format!("cp ../bin/fixture other && chown {} other && chmod 4755 other", NOBODY - 1);
    sandbox.spawn(std::process::Command::new("sh").args(["-c", &install]).current_dir(sandbox.path(""))).finish().ok();
    let id = sandbox.submit(&["--gpus", "1", "-c", "./other linger-as-owner > other.pid & wait"]);
    let other = sandbox.process("other");
    let owner = procfs::process::Process::new(other.pid).unwrap().status().unwrap().ruid;
    if owner == NOBODY { Err("a temporary directory that honours set-uid".into()) } else { Ok((id, other)) }
}

#[test]
fn a_process_that_cannot_be_killed_is_named_keeps_its_gpu_and_blocks_nothing_else() {
    require!(root());
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0").unprivileged();
    let (id, other) = require!(submit_as_another_user(&sandbox));
    let next = sandbox.submit(&["--gpus", "1", "--", "true"]);

    let cancel = sandbox.headlet(&["cancel", &id, "--force"]).exits(1);

    assert_contains(&cancel.stderr, &other.pid.to_string());
    let job = sandbox.await_job(&id, |job| job["survivors"][0].is_number());
    assert_eq!([&job["state"], &job["survivors"]], [&json!("cancelling"), &json!([other.pid])]);
    assert_eq!(sandbox.headlet(&["run", "--gpus", "0", "--", "echo", "alive"]).ok(), "alive\n");
    assert_eq!(sandbox.state_of(&next), "pending");

    sandbox.kill(other);
    assert_eq!(sandbox.wait(&id)["state"], "cancelled");
    assert_ended(&sandbox.wait(&next), "succeeded", 0);
}

#[test]
fn a_process_that_proc_hides_is_named_too() {
    let hide = "mount -t proc -o hidepid=2 proc /proc";
    let sandbox = require!(Sandbox::new().with("HEADLET_GPUS", "0").with_mounts(hide)).unprivileged();
    let (id, other) = require!(submit_as_another_user(&sandbox));
    sandbox.shell(&format!("test -e /proc/{}", other.pid)).exits(1);

    let cancel = sandbox.headlet(&["cancel", &id, "--force"]).exits(1);

    assert_contains(&cancel.stderr, &other.pid.to_string());
    sandbox.kill(other);
    assert_eq!(sandbox.wait(&id)["state"], "cancelled");
}

#[test]
fn a_cgroup_ends_a_process_that_became_another_users() {
    require!(root());
    let sandbox = require!(Sandbox::new().with("HEADLET_GPUS", "0").with_cgroups()).unprivileged();
    let (id, other) = require!(submit_as_another_user(&sandbox));

    sandbox.headlet(&["cancel", &id, "--force"]).ok();

    other.assert_gone();
    assert_eq!(sandbox.state_of(&id), "cancelled");
}

#[test]
fn an_agent_that_is_pid_one_leaves_no_zombies() {
    let flags = ["--pid", "--fork", "--mount-proc", "--kill-child"];
    require!(namespaces(&flags));
    let mut sandbox = Sandbox::new().with("HEADLET_CPUS", "16");
    let unshare = sandbox.keep(sandbox.spawn(sandbox.command("unshare").args(flags).args(["headlet", "agent"])));
    let agent = awaited("the namespace's first process", || {
        unshare.children().into_iter().find(|child| child.command_line().starts_with("headlet agent"))
    });
    sandbox.wrap(["nsenter", "--target", &agent.pid.to_string(), "--pid", "--mount", "--wd"]);
    eventually("the agent", || sandbox.headlet(&["info"]).status.success());

    sandbox.headlet(&["run", "--array", "1-500", "-c", "(sleep 0.1 &)"]).ok();
    // A worker's death hands its children to pid 1.
    sandbox.headlet(&["run", "-c", "sleep 100 & kill -KILL $PPID; wait"]).exits(1);

    eventually("all zombies to be reaped", || {
        sandbox.shell("grep -qs '^State:.Z' /proc/[0-9]*/status && echo some").stdout.is_empty()
    });
}

#[test]
fn a_job_killed_for_memory_says_so_and_the_agent_carries_on() {
    let sandbox = require!(Sandbox::new().with_memory_limit(128 << 20));
    let id = sandbox.submit(&["--", "fixture", "touch-memory", "512"]);
    let job = sandbox.wait(&id);
    assert_ended(&job, "failed", 137);
    assert_reason(&job, "OOM");
    assert_eq!(sandbox.headlet(&["run", "--", "echo", "alive"]).ok(), "alive\n");
}

#[test]
fn a_worker_is_outside_the_sessions_and_groups_of_its_job_and_its_agent() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    let worker = sandbox.worker_of(&id).stat().unwrap();
    let [job, agent] = [sandbox.process("main"), sandbox.agent()].map(|process| process.stat().unwrap());
    assert!(![job.pgrp, agent.pgrp].contains(&worker.pgrp));
    assert!(![job.session, agent.session].contains(&worker.session));
    assert_ne!(worker.ppid, agent.pid);
}

#[test]
fn a_job_that_kills_its_own_group_harms_nothing_else() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "kill -KILL 0"]);
    assert_ended(&sandbox.wait(&id), "failed", 137);
}
