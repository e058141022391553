//! However the state directory's disk fills, there is a way out.

use crate::harness::*;

const TAKE_BYTES: &str = "cat /dev/zero >>$HEADLET_HOME/other/filler";
const TAKE_INODES: &str = "while mktemp -p $HEADLET_HOME/other >/dev/null; do :; done";

/// Fills the disk, and then takes whatever is freed until [`make_room`].
fn keep_full(sandbox: &Sandbox, take: &str) -> Running {
    let script = format!("mkdir $HEADLET_HOME/other; until [ -e enough ]; do {take}; touch full; sleep 0.01; done");
    let stranger = sandbox.start_shell(&format!("exec 2>/dev/null; {script}; rm -r $HEADLET_HOME/other"));
    sandbox.await_file("full");
    stranger
}

fn make_room(sandbox: &Sandbox, stranger: Running) {
    sandbox.release("enough");
    stranger.finish().ok();
    assert_eq!(sandbox.headlet(&["run", "--", "echo", "again"]).ok(), "again\n");
}

#[test]
fn an_array_waits_before_its_logs_are_lost_and_goes_on_when_there_is_room() {
    let sandbox = require!(Sandbox::new().with_small_disk("12m"));
    sandbox.headlet(&["run", "-c", "head -c 4M /dev/zero"]).ok();
    let agent = sandbox.agent();
    let id = sandbox.submit(&["--array", "1-400%1", "-c", "head -c 32K /dev/zero; sleep 0.02"]);
    let await_halt = |done: u64| {
        let is_halted = |job: &Value| job["reason"].as_str().is_some_and(|reason| reason.contains("disk is full"));
        let job = sandbox.await_job(&id, |job| is_halted(job) && job["members"]["succeeded"].as_u64() > Some(done));
        assert!(job["output_bytes"]["dropped"].as_u64().unwrap_or(0) == 0, "{job}");
        job["members"]["succeeded"].as_u64().unwrap()
    };
    let done = await_halt(0);
    sandbox.headlet(&["submit", "--", "true"]).refused(&["full", "MiB of logs (`headlet prune"]);
    assert_contains(&sandbox.headlet(&["doctor"]).ok(), "MiB of logs");

    sandbox.headlet(&["prune", "1"]).ok();
    await_halt(done + 50);

    sandbox.headlet(&["cancel", &id]).ok();
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_eq!(sandbox.headlet(&["run", "--", "echo", "again"]).ok(), "again\n");
    assert_eq!(sandbox.agent(), agent);
}

#[test]
fn every_way_out_works_while_another_program_takes_whatever_is_freed() {
    for take in [TAKE_BYTES, TAKE_INODES] {
        let sandbox = require!(Sandbox::new().with_small_disk("8m,nr_inodes=200"));
        sandbox.shell("mkdir -p $HEADLET_HOME/storage/kept; echo data >$HEADLET_HOME/storage/kept/file").ok();
        // One in the foreground leaves no log for the next.
        sandbox.start_agent(&["--cpus", "8"]);
        let service = crate::serve::write_service(&sandbox, "s", "replicas: 1");
        sandbox.headlet(&["serve", "up", &service, "--name", "s"]).ok();
        let running = sandbox.submit(&["--secret", "TOKEN=pike-perch", "--", "fixture", "linger", "main"]);
        let ending = sandbox.submit(&["-c", "echo ran >>runs; fixture await go"]);
        let queued = sandbox.submit(&["--after", &ending, "-c", "echo queued >>runs"]);
        let main = sandbox.process("main");
        sandbox.await_file("runs");
        let stranger = keep_full(&sandbox, take);

        sandbox.kill_agent();
        sandbox.release("go");
        assert_ended(&sandbox.wait(&ending), "succeeded", 0);
        sandbox.headlet(&["submit", "--", "true"]).refused(&["full", "other files"]);
        for way_out in [&["cancel", &running][..], &["serve", "down", "s"], &["storage", "delete", "kept"]] {
            sandbox.shut_down();
            sandbox.headlet(way_out).ok();
        }
        main.assert_gone();
        sandbox.shut_down();
        sandbox.shell(&format!("exec 2>/dev/null; {take}"));
        sandbox.shell("grep -r pike-perch $HEADLET_HOME").exits(1);
        sandbox.headlet(&["prune", "--yes"]).ok();
        for command in ["queue", "info", "doctor"] {
            assert_contains(&sandbox.headlet(&[command]).ok(), "is full");
        }
        assert_reason(&sandbox.status(&queued), "disk is full");

        make_room(&sandbox, stranger);
        assert_ended(&sandbox.wait(&queued), "succeeded", 0);
        assert_eq!(sandbox.read("runs"), "ran\nqueued\n");
        eventually("the socket", || sandbox.shell("test -S $HEADLET_HOME/agent.sock").status.success());
    }
}

#[test]
fn an_agent_starts_on_a_full_disk_whose_blocks_are_smaller_than_a_page() {
    require!(root());
    let image = "truncate -s 16M ../image && mkfs.ext4 -q -b 1024 -m 0 ../image && mkdir $HEADLET_HOME";
    let sandbox = require!(Sandbox::new().with_mounts(":"));
    let mounted = sandbox.shell(&format!("{image} && mount -o loop ../image $HEADLET_HOME"));
    require!(mounted.status.success().then_some(()).ok_or("mkfs.ext4 and a loop device"));
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    let main = sandbox.process("main");
    sandbox.shut_down();
    let stranger = keep_full(&sandbox, TAKE_BYTES);
    // What an earlier agent's index of the log took is gone too, but for a few blocks.
    sandbox.shell(&format!("truncate -s 12K $HEADLET_HOME/headlet.db-shm; {TAKE_BYTES}")).exits(1);

    sandbox.headlet(&["cancel", &id]).ok();
    main.assert_gone();
    make_room(&sandbox, stranger);
}

#[test]
fn the_policy_is_asked_on_a_disk_that_has_no_room_for_a_workers_files() {
    let sandbox = require!(Sandbox::new().with_small_disk("8m,nr_inodes=200"));
    let policy = sandbox.write_program("policy", &format!("cat >>{}", sandbox.quoted("seen")));
    let sandbox = sandbox.with("HEADLET_POLICY", policy);
    let id = sandbox.submit(&["--", "fixture", "linger", "main"]);
    sandbox.process("main");
    let stranger = keep_full(&sandbox, TAKE_INODES);
    sandbox.shut_down();
    sandbox.shell(TAKE_INODES);

    sandbox.headlet(&["cancel", &id]).ok();
    sandbox.headlet(&["prune", "--yes"]).ok();
    assert_contains(&sandbox.read("seen"), "jobs.prune");
    make_room(&sandbox, stranger);
}

#[test]
fn a_queue_larger_than_the_room_that_is_held_is_cancelled_and_pruned_on_a_full_disk() {
    let sandbox = require!(Sandbox::new().with_small_disk("32m"));
    // Each element's row repeats the command, so that a few hundred take megabytes.
    let script = format!("exit 1 # {}", "x".repeat(900));
    let id = sandbox.submit(&["--array", "1-600", "--retries", "1", "--retry-delay", "1h", "-c", &script]);
    let dependent = sandbox.submit(&["--after", &id, "--on-end", "true", "--", "touch", "ran"]);
    sandbox.await_job(&format!("{id}.600"), |job| !job["retry_at"].is_null());
    sandbox.await_job(&id, |job| job["members"]["running"] == 0);
    sandbox.shut_down();
    sandbox.ensure_agent();
    let size = || sandbox.shell("stat -c %s $HEADLET_HOME/headlet.db").ok().trim().parse::<u64>().unwrap();
    let (before, stranger) = (size(), keep_full(&sandbox, TAKE_BYTES));

    sandbox.headlet(&["cancel", &id]).ok();
    sandbox.kill_agent();
    assert_eq!(column(&sandbox.members(&id), "state"), ["cancelled"; 600]);
    assert_eq!(sandbox.state_of(&dependent), "skipped");
    sandbox.headlet(&["prune", "--yes"]).ok();

    assert!(before > 2 << 20 && size() < 1 << 20, "from {before} to {}", size());
    make_room(&sandbox, stranger);
    assert!(!sandbox.exists("ran"));
}

#[test]
fn a_refusal_names_the_command_that_frees_the_room() {
    let sandbox = require!(Sandbox::new().with_small_disk("8m"));
    sandbox.write("code/main", "");
    sandbox.write("task.yaml", "workdir: code\nrun: cat /dev/zero >output");
    sandbox.headlet(&["run", "task.yaml"]).exits(1);
    for job in [&["task.yaml"][..], &["--", "true"]] {
        sandbox.headlet(&[&["submit"], job].concat()).refused(&["of snapshots (`headlet prune --yes --snapshots`)"]);
    }
    sandbox.headlet(&["prune", "--yes", "--snapshots"]).ok();

    let fill = "mkdir -p $HEADLET_HOME/storage/kept; cat /dev/zero >$HEADLET_HOME/storage/kept/file";
    let submit = || sandbox.submit(&["--key", "once", "-c", fill]);
    let id = submit();
    sandbox.wait(&id);
    sandbox.headlet(&["submit", "--", "true"]).refused(&["of lasting folders", "`headlet storage delete`"]);
    assert_eq!(submit(), id);
    sandbox.headlet(&["storage", "delete", "kept"]).ok();
    sandbox.headlet(&["run", "--", "true"]).ok();
}
