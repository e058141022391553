//! Whom things run as, and whose they are.

use super::Lab;
use crate::cancel::hangs;
use crate::harness::*;
use crate::interactive::{SHELL, Terminal};

#[test]
fn a_job_has_its_callers_user_and_groups_whatever_the_caller_says() {
    let lab = require!(Lab::with(&[("ROOTS_SECRET", "x")]));
    let script =
        "id -un; id -Gn; echo ${ROOTS_SECRET-none}; grep CapEff /proc/self/status; echo out >/dev/stdout; touch made";
    let printed = lab.alice.shell(&format!("USER=root LOGNAME=root headlet run -c '{script}'; stat -c %U made")).ok();
    assert_eq!(printed, "alice\nalice data\nnone\nCapEff:\t0000000000000000\nout\nalice\n");
    assert_eq!(lab.bob.status("1")["user"], "alice");
    let queue = lab.bob.headlet(&["queue", "--all"]).ok();
    assert!(queue.contains("USER") && queue.contains("alice"), "{queue}");
    assert_eq!(lab.bob.headlet(&["queue", "--all", "--user", "bob", "--json"]).json(), json!([]));
}

#[test]
fn every_step_and_every_copy_is_the_users() {
    let lab = require!(Lab::new());
    let task = "workdir: src\nfile_mounts: {~/mounted: data}\nsetup: id -un >~/setup\nrun: touch made; stat -c %U . made code ~/mounted\nevent_callback: id -un >~/callback";
    lab.alice.shell(&format!("cd; mkdir src; touch src/code data; echo '{task}' >task.yaml")).ok();
    assert_eq!(lab.alice.shell("cd; headlet run task.yaml --cleanup 'id -un >~/cleanup'").ok(), "alice\n".repeat(4));
    for step in ["setup", "cleanup", "callback"] {
        lab.root.await_text(&format!("../home/alice/{step}"), "alice\n");
    }
    let snapshot = lab.alice.status("1")["snapshot"].as_str().unwrap().to_owned();
    lab.bob.shell(&format!("ls {snapshot}")).exits(2);
    lab.alice.shell(&format!("headlet prune --snapshots --yes && ! test -e {snapshot}")).ok();
}

#[test]
fn a_program_that_cannot_start_says_why() {
    let lab = require!(Lab::new());
    assert_contains(&lab.alice.headlet(&["run", "--", "no-such-program"]).exits(127).stderr, "no-such-program");
    lab.root.write_program("../home/bob/tool", "true");
    let tool = lab.root.home().join("bob/tool");
    assert_contains(&lab.alice.headlet(&["run", "--", tool.to_str().unwrap()]).exits(126).stderr, "Permission denied");
}

#[test]
fn keys_names_and_all_are_each_users_own() {
    let lab = require!(Lab::new());
    let job = |user: &Sandbox, name| user.submit(&["--name", "train", "--key", "k", "--", "fixture", "linger", name]);
    assert_eq!([job(&lab.alice, "a"), job(&lab.bob, "b"), job(&lab.alice, "a")], ["1", "2", "1"]);
    assert_eq!([&lab.alice.status("train")["id"], &lab.bob.status("train")["id"]], [1, 2]);

    lab.carol.shell("headlet cancel --all && headlet wait --all").ok();
    lab.bob.shell("headlet cancel --all && headlet prune --yes && headlet wait --all").ok();
    assert_eq!(column(&lab.bob.jobs(), "user"), ["alice"]);
    lab.alice.await_state("1", "running");
    lab.alice.headlet(&["cancel", "train"]).ok();
    lab.bob.headlet(&["prune", "--yes"]).ok();
    assert_eq!(column(&lab.bob.jobs(), "user"), ["alice"]);
}

#[test]
fn pools_are_each_users_own() {
    let lab = require!(Lab::new());
    lab.root.write("pool.yaml", "pool: {workers: 1}\nsetup: id -un");
    for (user, name) in [(&lab.alice, "alice\n"), (&lab.bob, "bob\n")] {
        user.headlet(&["pool", "apply", "pool.yaml", "--name", "p"]).ok();
        assert_eq!(user.headlet(&["run", "--pool", "p", "--", "id", "-un"]).ok(), name);
    }
    lab.bob.headlet(&["submit", "--pool", "alice/p", "--", "true"]).refused(&["another user's"]);
    lab.bob.headlet(&["pool", "down", "alice/p"]).refused(&["belongs to alice"]);
    lab.bob.headlet(&["pool", "down", "p"]).ok();
    assert_eq!(column(&lab.bob.headlet(&["pool", "status", "--json"]).json(), "name"), ["alice/p"]);
}

#[test]
fn the_policy_is_told_who_asks_and_cannot_lose_the_owner() {
    let outside = Sandbox::new();
    let policy = outside.write_program("policy", &format!("tee -a {}", outside.quoted("seen")));
    let lab = require!(Lab::with(&[("HEADLET_POLICY", policy.to_str().unwrap())]));
    assert_eq!(lab.alice.headlet(&["run", "--", "id", "-un"]).ok(), "alice\n");
    let seen: Value = serde_json::from_str(&outside.read("seen")).unwrap();
    assert_eq!([&seen["user"], &seen["uid"], &seen["is_admin"]], [&json!("alice"), &json!(2001), &json!(false)]);
}

#[test]
fn owners_outlast_the_agent_and_no_command_starts_a_personal_one_meanwhile() {
    let lab = require!(Lab::new());
    let running = lab.alice.submit(&["--cpus", "4", "--", "fixture", "await", "go"]);
    let queued = lab.bob.submit(&["--", "id", "-un"]);
    lab.alice.await_state(&running, "running");
    lab.root.kill_agent();
    lab.alice.headlet(&["submit", "--", "true"]).refused(&["shared agent is not running"]);
    lab.root.headlet(&["agent"]).refused(&["--shared"]);
    lab.alice.headlet(&["agent", "--shared"]).refused(&["sudo"]);

    lab.root.start_agent(&["--shared"]);

    lab.bob.headlet(&["cancel", &running]).refused(&["belongs to alice"]);
    lab.root.release("go");
    assert_eq!(lab.bob.headlet(&["logs", "--follow", &queued]).ok(), "bob\n");
    assert_eq!(lab.root.headlet(&["rerun", &queued]).ok(), "3\n");
    assert_eq!(lab.bob.headlet(&["logs", "--follow", "3"]).ok(), "bob\n");
}

#[test]
fn doctor_points_to_a_personal_agent_that_commands_no_longer_reach() {
    let lab = require!(Lab::new());
    let own = "HEADLET_HOME=~/.local/state/headlet headlet";
    let said = lab.alice.shell(&format!("{own} queue; headlet doctor; {own} shutdown")).ok();
    assert!(said.contains("an agent of your own") && !said.contains("`headlet agent"), "{said}");
}

#[test]
fn a_terminal_a_logs_copy_and_an_on_end_are_the_users() {
    let lab = require!(Lab::new());
    let run = format!("headlet run --tty --output ~/logs/copy --on-end 'id -un >~/end' {SHELL}");
    let mut terminal = Terminal::running(&lab.alice, &run);
    terminal.expect("ready> ");
    terminal.press("stat -c %U $(tty) ~/logs ~/logs/copy | xargs >/dev/tty; exit\r");
    terminal.expect("alice alice alice");
    assert_eq!(terminal.finish(), 0);
    lab.root.await_text("../home/alice/end", "alice\n");

    for path in ["../home/alice/planted", "../passwd", "/proc/self/oom_score_adj"] {
        assert_contains(&lab.bob.headlet(&["run", "--output", path, "--", "echo"]).exits(1).stderr, "--output");
    }
}

/// Returns its server.
fn mount_far_for_alice(lab: &Lab) -> Process {
    let mount = format!("mkdir far && exec {} far 2001", hangs::FILE_SYSTEM.display());
    let server = lab.root.keep(lab.root.start_shell(&mount));
    lab.root.await_file("written");
    server
}

#[test]
fn a_submit_whose_path_hangs_is_refused_though_the_kernel_keeps_the_process_that_looked() {
    require!(std::fs::File::open("/dev/fuse").map_err(|_| "/dev/fuse"));
    let lab = require!(Lab::new());
    let server = mount_far_for_alice(&lab);
    hangs::assert_a_hung_path_refuses_only_its_submit(&lab.alice, &lab.bob);
    lab.root.kill(server);
}

#[test]
fn a_logs_copy_reaches_a_mount_that_lets_in_only_its_user() {
    require!(std::fs::File::open("/dev/fuse").map_err(|_| "/dev/fuse"));
    let lab = require!(Lab::new());
    let server = mount_far_for_alice(&lab);
    lab.alice.headlet(&["run", "--output", "far/log", "--", "echo", "hers"]).ok();
    lab.bob.headlet(&["run", "--output", "far/log", "--", "echo", "his"]).exits(1);
    assert_eq!(lab.root.read("written"), "hers\n");
    lab.root.kill(server);
}
