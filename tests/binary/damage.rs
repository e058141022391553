//! Files that are damaged or deleted, and a machine that has run out of something.

use crate::harness::*;

#[test]
fn a_torn_write_ahead_log_is_noticed_kept_and_makes_nothing_run_twice() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    let first = sandbox.submit(&["-c", "echo ran >> runs"]);
    // While a job has this environment, there is nothing to erase that would empty the log.
    sandbox.headlet(&["hold", &sandbox.submit(&["--", "true"])]).ok();
    // After its header come pages, each with one of its own, and then zeros.
    let log = std::fs::read(sandbox.state().join("headlet.db-wal")).unwrap();
    let intact = 32 + log[32..].chunks(4120).take_while(|frame| frame[..4] != [0; 4]).map(<[u8]>::len).sum::<usize>();
    sandbox.headlet(&["resume"]).ok();
    sandbox.headlet(&["run", "--after", &first, "--", "true"]).ok();
    sandbox.kill_agent();
    sandbox
        .shell(&format!("truncate -s {} $HEADLET_HOME/headlet.db-wal; rm $HEADLET_HOME/headlet.db-shm", intact + 100))
        .ok();

    assert_contains(&sandbox.headlet(&["queue"]).exits(0).stderr, "has lost its last");
    assert_reason(&sandbox.status(&first), "may have run");
    sandbox.shell("test -s $HEADLET_HOME/damaged-*.db-wal").ok();
    assert_eq!((sandbox.submit(&["--", "true"]), sandbox.read("runs")), ("4".into(), "ran\n".into()));
    sandbox.kill_agent();
    assert_eq!(sandbox.headlet(&["queue"]).exits(0).stderr, "");
    sandbox.headlet(&["resume"]).ok();
    assert_ended(&sandbox.wait(&first), "succeeded", 0);
}

/// Each is a backup and its restore.
const RESTORES: [(&str, &str); 6] = [
    ("tar -cf backup -C $HEADLET_HOME .", "rm -r $HEADLET_HOME; mkdir $HEADLET_HOME; tar -xf backup -C $HEADLET_HOME"),
    ("tar -cf backup -C $HEADLET_HOME .", "tar -xf backup -C $HEADLET_HOME"),
    ("cp -a $HEADLET_HOME backup", "rm -r $HEADLET_HOME; mv backup $HEADLET_HOME"),
    ("cp -a $HEADLET_HOME backup", "cp -a backup/. $HEADLET_HOME"),
    ("cp -r $HEADLET_HOME backup", "cp -r backup/. $HEADLET_HOME"),
    // As rsync does, this leaves alone what has not changed.
    ("cp -a $HEADLET_HOME backup", "cp -a backup/commits backup/headlet.db $HEADLET_HOME"),
];

#[test]
fn however_a_backup_is_restored_its_queue_is_held_and_no_job_inherits_a_log() {
    for (backup, restore) in RESTORES {
        let sandbox = Sandbox::new();
        sandbox.headlet(&["run", "--", "true"]).ok();
        let first = sandbox.submit(&["--", "fixture", "await", "go"]);
        let queued = sandbox.submit(&["--after-any", &first, "-c", "echo ran >> runs"]);
        sandbox.shut_down();
        sandbox.shell(backup).ok();
        sandbox.release("go");
        sandbox.headlet(&["run", "--after", &queued, "--", "echo", "old"]).ok();
        sandbox.shut_down();
        sandbox.shell(restore).ok();

        assert_contains(&sandbox.headlet(&["queue"]).exits(0).stderr, "was restored");
        sandbox.headlet(&["cancel", &first]).ok();
        assert_eq!(sandbox.headlet(&["run", "--", "echo", "new"]).ok(), "new\n", "{restore}");
        sandbox.shut_down();
        assert_eq!(sandbox.headlet(&["queue"]).exits(0).stderr, "", "{restore}");
        assert_reason(&sandbox.status(&queued), "may have run");
        assert_eq!(sandbox.read("runs"), "ran\n");
        sandbox.headlet(&["release", &queued]).ok();
        assert_ended(&sandbox.wait(&queued), "succeeded", 0);
    }
}

#[test]
fn a_restore_repeats_no_retry_and_no_hook() {
    let mut sandbox = Sandbox::new();
    let hooks = ["--on-end", "echo end >> runs", "--cleanup", "echo cleanup >> runs"];
    let running = sandbox.submit(&[&hooks[..], &["--", "fixture", "linger", "running"]].concat());
    let retried = sandbox.submit(&["--retries", "1", "--retry-delay", "0", "--", "fixture", "linger", "retried"]);
    sandbox.submit(&["--cpus", "0", "--on-end", "echo told >> runs; fixture linger hook", "--", "true"]);
    for name in ["running", "retried", "hook"] {
        sandbox.process(name);
    }
    sandbox.cut_power();
    sandbox.set("HEADLET_BOOT_ID", "next");
    sandbox.shell("cp -a $HEADLET_HOME backup; rm -r $HEADLET_HOME; mv backup $HEADLET_HOME").ok();

    assert_eq!(sandbox.wait(&running)["state"], "lost");
    sandbox.await_job(&retried, |job| job["reason"].as_str().is_some_and(|reason| reason.contains("may have run")));
    sandbox.headlet(&["cancel", &retried]).ok();
    sandbox.shut_down();
    sandbox.headlet(&["run", "--on-end", "echo new >> runs", "--", "true"]).ok();
    sandbox.await_text("runs", "told\nnew\n");
}

#[test]
fn a_move_or_a_power_cut_holds_nothing() {
    let mut sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    let id = sandbox.submit(&["--", "true"]);
    sandbox.reboot();
    assert_eq!(sandbox.info()["notices"], json!([]));
    sandbox.shut_down();
    let moved = "mv $HEADLET_HOME moved; export HEADLET_HOME=$PWD/moved; headlet queue; headlet shutdown";
    assert_eq!(sandbox.shell(moved).exits(0).stderr, "");
    sandbox.shell("mv moved $HEADLET_HOME").ok();
    assert_reason(&sandbox.status(&id), "paused");
}

#[test]
fn a_truncated_result_makes_its_job_lost_and_not_run_again() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "echo ran | tee -a runs; fixture await go"]);
    let worker = sandbox.worker_of(&id);
    sandbox.await_file("runs");
    sandbox.kill_agent();
    sandbox.release("go");
    worker.await_end();
    sandbox.shell("truncate -s 20 $HEADLET_HOME/workers/*").ok();
    let job = sandbox.wait(&id);
    assert_reason(&job, "its record is of no use");
    assert_eq!(
        (job["state"].as_str(), sandbox.read("runs"), sandbox.log(&id)),
        (Some("lost"), "ran\n".into(), "ran\n".into())
    );
}

#[test]
fn deleted_sockets_are_made_again_and_a_deleted_log_is_named() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["-c", "echo up; fixture linger job"]);
    let (job, agent) = (sandbox.process("job"), sandbox.agent());
    sandbox.await_job(&id, |job| job["pid"].is_number());
    sandbox.shell("cd $HEADLET_HOME; rm agent.sock workers/*.sock logs/0/1.log").ok();
    sandbox.headlet(&["logs", &id]).refused(&["1.log was deleted"]);
    assert_eq!(sandbox.agent(), agent);
    sandbox.kill_agent();
    sandbox.headlet(&["cancel", &id]).ok();
    job.assert_gone();
}

fn limit(sandbox: &Sandbox, process: Process, limit: &str) {
    sandbox.shell(&format!("prlimit --pid {} --{limit}:", process.pid)).ok();
}

#[test]
fn an_agent_that_is_out_of_descriptors_loses_nothing_and_recovers() {
    let sandbox = Sandbox::new();
    sandbox.ensure_agent();
    let agent = sandbox.agent();
    limit(&sandbox, agent, &format!("nofile={}", agent.open_files() + 6));
    let id = sandbox.submit(&["--cpus", "0", "--array", "1-30", "-c", "echo >> runs; fixture await go"]);
    // Whatever finds the last descriptor taken is the first to know.
    let asker = sandbox
        .start_shell(&format!("until headlet queue {id} | grep -q 'Too many open files'; do :; done; touch short"));
    eventually("the shortage", || sandbox.exists("short") || sandbox.agent_log().contains("Too many open files"));
    drop(asker);
    limit(&sandbox, agent, "nofile=1024");
    sandbox.await_text("runs", &"\n".repeat(30));
    sandbox.release("go");
    assert_ended(&sandbox.wait(&id), "succeeded", 0);
    assert_eq!((sandbox.agent(), sandbox.read("runs").len()), (agent, 30));
}

#[test]
fn an_agent_that_is_out_of_processes_still_answers_and_cancels_and_recovers() {
    let sandbox = Sandbox::new().unprivileged();
    let running = sandbox.submit(&["-c", "echo up; exec fixture linger job"]);
    let (job, agent) = (sandbox.process("job"), sandbox.agent());
    let starved = [agent, sandbox.worker_of(&running), sandbox.worker_of(&running).parent()];
    starved.into_iter().for_each(|process| limit(&sandbox, process, "nproc=1"));
    let queued = sandbox.submit(&["-c", "echo ran >> runs"]);
    sandbox.await_job(&queued, |job| job["reason"].as_str().is_some_and(|reason| reason.contains("trying again")));
    sandbox.await_log(&running, "up\n");
    assert_eq!(sandbox.headlet(&["logs", &running, "--tail", "1"]).ok(), "up\n");
    sandbox.headlet(&["cancel", &running]).ok();
    job.assert_gone();
    for process in starved.into_iter().filter(|process| process.is_alive()) {
        sandbox.shell(&format!("prlimit --pid {} --nproc=$(ulimit -Hu):", process.pid));
    }
    assert_ended(&sandbox.wait(&queued), "succeeded", 0);
    assert_eq!((sandbox.agent(), sandbox.read("runs")), (agent, "ran\n".into()));
}

#[test]
fn cleanup_runs_even_if_the_worker_is_killed() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--cleanup", "echo cleaned >> runs", "--", "fixture", "linger", "job"]);
    sandbox.process("job");
    sandbox.kill(sandbox.worker_of(&id));
    assert_eq!((sandbox.wait(&id)["state"].as_str(), sandbox.read("runs").as_str()), (Some("failed"), "cleaned\n"));
}
