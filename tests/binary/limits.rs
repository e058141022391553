//! Past each limit comes a refusal that names it, and the agent goes on.

use crate::harness::*;

#[test]
fn oversized_jobs_are_refused() {
    let sandbox = Sandbox::new();
    let bomb: String =
        (1..12).map(|level| format!("_a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9))).collect();
    sandbox.write("aliases.yaml", format!("_a0: &a0 [x]\n{bomb}run: x\n"));
    sandbox.write("deep.yaml", format!("run: {}", "[".repeat(100_000)));
    sandbox.write("large.yaml", format!("run: x\n#{}", " ".repeat(2 << 20)));
    for file in ["aliases.yaml", "deep.yaml", "large.yaml"] {
        sandbox.headlet(&["submit", file]).refused(&[file]);
    }
    sandbox.headlet(&["submit", "--name", &"n".repeat(300), "--", "true"]).refused(&["limit is 256"]);
    assert_contains(&sandbox.headlet(&["submit", "--array", "0-1000000", "--", "true"]).exits(2).stderr, "1,000,000");
    sandbox
        .shell("for i in {1..11}; do export V$i=$(printf %0100000d 0); done; headlet submit -- true")
        .refused(&["environment"]);
    assert_eq!(sandbox.jobs(), json!([]));
}

#[test]
fn followers_and_connections_are_bounded_and_term_stops_an_agent_that_has_both() {
    for (setting, most) in [("MAX_FOLLOWERS", "2"), ("MAX_CONNECTIONS", "2")] {
        let sandbox = Sandbox::new().with(&format!("HEADLET_{setting}"), most);
        // An array's log has no one file, so it stays with the agent.
        let id = sandbox.submit(&["--array", "1", "-c", "echo up; fixture linger job"]);
        let (job, agent) = (sandbox.process("job"), sandbox.agent());
        let follow = || {
            let follower = sandbox.start_shell(&format!("until headlet logs {id} --follow 2>/dev/null; do :; done"));
            follower.await_output("up\n");
            follower
        };
        let followers = [follow(), follow()];
        sandbox.headlet(&["logs", &id]).refused(&[&setting.to_lowercase()]);
        sandbox.signal(agent, Signal::SIGTERM);
        agent.await_end();
        followers.iter().for_each(|follower| follower.signal_group(Signal::SIGKILL));
        assert!(job.is_alive());
        sandbox.ensure_agent();
    }
}

#[test]
fn commands_ride_through_an_agent_that_has_no_descriptor_left() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    // An array's log has no one file, so each element's is opened by the agent.
    let script = "echo $HEADLET_ARRAY_INDEX; fixture await go-$HEADLET_ARRAY_INDEX";
    let run = sandbox.start(&["run", "--tied", "--array", "1-2", "-c", script]);
    eventually("the job", || !list(&sandbox.jobs()).is_empty());
    sandbox.headlet(&["resume"]).ok();
    let follow = sandbox.start(&["logs", "1", "--follow"]);
    run.await_output("1\n");
    follow.await_output("1\n");
    sandbox.await_state("1.2", "running");

    let agent = sandbox.agent();
    let limit = |count: &str| sandbox.shell(&format!("prlimit --pid {} --nofile={count}:", agent.pid)).ok();
    limit("3");
    let wait = sandbox.start(&["wait", "1"]);
    let refusals = || sandbox.agent_log().matches("cannot accept").count();
    sandbox.release("go-1");
    let before = refusals();
    eventually("the shortage to last", || refusals() > before + 5);
    limit("1024");
    sandbox.release("go-2");
    assert_eq!([run, follow, wait].map(|command| command.finish().ok()), ["1\n2\n", "1\n2\n", ""]);
}

#[test]
fn more_commands_than_the_agent_has_descriptors_for_take_turns() {
    let sandbox = Sandbox::new();
    sandbox.shell("ulimit -n 64; headlet queue").ok();
    let runs = [(); 40].map(|()| sandbox.start_shell("ulimit -n 64; headlet run --tied --cpus 0 -- echo shown"));
    for run in runs {
        assert_eq!(run.finish().ok(), "shown\n");
    }
}

/// `HEADLET_LEAK_JOBS=100000` runs it at full size.
#[test]
fn many_jobs_leave_memory_descriptors_and_threads_where_a_thousand_did() {
    let (sandbox, jobs) = (Sandbox::new(), setting("HEADLET_LEAK_JOBS", 4000));
    let after = |jobs: u64| {
        for _ in 0..jobs / 1000 {
            sandbox.shell("for i in {1..100}; do headlet submit -- true; done; headlet run --array 1-900 -- true").ok();
        }
        sandbox.headlet(&["wait", "--all"]).ok();
        let status = || procfs::process::Process::new(sandbox.agent().pid).unwrap().status().unwrap();
        eventually("spare workers to retire", || sandbox.info()["executor"]["idle_job_workers"].as_u64() <= Some(4));
        (status().rssanon.unwrap(), sandbox.agent().open_files(), status().threads)
    };
    let (before, then) = (after(1000), after(jobs - 1000));
    eprintln!("KiB, descriptors and threads after 1,000 jobs: {before:?}; after {jobs}: {then:?}");
    // SQLite's page cache fills up to 512 KiB, and a client or a thread may be on its way out.
    assert!(
        then.0 <= before.0 + 1536 && then.1 <= before.1 + 2 && then.2 <= before.2 + 1,
        "{before:?} became {then:?}"
    );
}
