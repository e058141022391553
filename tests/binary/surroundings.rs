//! A job has what its own caller has, and nothing of anyone else's.

use crate::harness::*;

const SHOW: &str =
    "echo $(umask) $(nice) $(nproc) $(ulimit -Sn) $(ulimit -Ss) $(ulimit -St) $(ulimit -Sf) $(ulimit -Sc)";

/// What a shell that has run `prefix` shows, and what its job shows.
fn shell_and_job(sandbox: &Sandbox, prefix: &str) -> [String; 2] {
    ["bash -c", "headlet run -c"].map(|runner| sandbox.shell(&format!("{prefix} {runner} '{SHOW}'")).ok())
}

fn each_job_has_its_own_callers_limits_niceness_and_umask(sandbox: &Sandbox) {
    // The first of these starts the agent, and all of them share its workers.
    for prefix in [
        "umask 177; ulimit -Sn 200 -Ss 4096 -St 900 -Sf 90000; taskset -c $(taskset -cp $$ | grep -o '[0-9]*$')",
        "",
        "umask 027; ulimit -Sn $(ulimit -Hn) -Sc 0; nice -n 3",
        "ulimit -n 300;",
        "",
    ] {
        let [shell, job] = shell_and_job(sandbox, prefix);
        assert_eq!(job, shell, "after {prefix}");
    }
    sandbox.headlet(&["run", "--array", "1-4", "--", "true"]).ok();
}

in_every_setting!(each_job_has_its_own_callers_limits_niceness_and_umask);

#[test]
fn an_agent_sheds_the_state_of_the_command_that_started_it() {
    let sandbox = Sandbox::new().without("HEADLET_CPUS");
    let cpus = sandbox.headlet(&["doctor", "--json"]).json()["resources"]["finding"].clone();
    sandbox.shell("ulimit -St 900 -Sf 90000; taskset -c $(taskset -cp $$ | grep -o '[0-9]*$') headlet queue").ok();
    assert_eq!(sandbox.headlet(&["doctor", "--json"]).json()["resources"]["finding"], cpus);
    let [agent, test] = [sandbox.agent().pid, std::process::id() as i32]
        .map(|pid| procfs::process::Process::new(pid).unwrap().limits().unwrap());
    let soft = |limits: &procfs::process::Limits| format!("{:?}", [limits.max_cpu_time, limits.max_file_size]);
    assert_eq!(soft(&agent), soft(&test));
}

#[test]
fn an_agent_that_cannot_shed_them_makes_way_and_keeps_its_jobs_and_settings() {
    let sandbox = Sandbox::new().unprivileged();
    let limited = "ulimit -n 300 -t 900 -f 90000; HEADLET_CPUS=7 nice -n 1 headlet submit";
    sandbox.shell(&format!("{limited} -c 'echo up; fixture await go; ulimit -Hn'")).ok();
    sandbox.await_log("1", "up\n");
    let show = "echo $(nice) $(ulimit -Hn) $(ulimit -Ht) $(ulimit -Hf)";

    let at_once = sandbox.shell(&format!("for i in 1 2 3; do headlet run -c '{show}' & done; wait")).ok();

    assert_eq!(at_once, sandbox.shell(show).ok().repeat(3));
    assert_eq!(sandbox.info()["capacity"]["cpus"].as_f64(), Some(7.0));
    sandbox.shell(&format!("{limited} -- true")).ok();
    assert_eq!(sandbox.agent_log().matches("agent is running").count(), 2);
    sandbox.release("go");
    assert_ended(&sandbox.wait("1"), "succeeded", 0);
    assert_eq!(sandbox.log("1"), "up\n300\n");
}

#[test]
fn the_next_agent_has_the_same_state_wherever_it_is_started_from() {
    let sandbox = Sandbox::new().unprivileged();
    let relative = r#"cd "${HEADLET_HOME%/*}"; HEADLET_HOME=${HEADLET_HOME##*/}"#;
    sandbox.shell(&format!("ulimit -n 300; {relative} headlet run -- true")).ok();
    sandbox.shell("mkdir elsewhere; cd elsewhere; headlet wait 1").ok();
    assert_eq!(sandbox.agent_log().matches("agent is running").count(), 2);
}

#[test]
fn no_variable_signal_or_descriptor_of_the_first_command_reaches_a_later_job() {
    let sandbox = Sandbox::new();
    let first = "env --ignore-signal=CHLD,USR1,TERM --block-signal=USR2 FIRST=only-first PATH=/only-first:$PATH";
    assert_eq!(sandbox.shell(&format!("{first} headlet run -- echo ran 7>only-first")).ok(), "ran\n");

    let seen = sandbox.headlet(&["run", "--clean-env", "-c", "env; ls -l /proc/self/fd"]).ok();
    assert!(seen.contains("HOME=") && !seen.contains("only-first"), "{seen}");
    let signals = sandbox.headlet(&["run", "--", "grep", "-cE", "^Sig(Blk|Ign):.*0{7}$", "/proc/self/status"]);
    assert_eq!(signals.ok(), "2\n");
    let agents = std::fs::read(format!("/proc/{}/environ", sandbox.agent().pid)).unwrap();
    assert!(!String::from_utf8_lossy(&agents).contains("FIRST="));
}

#[test]
fn what_cannot_be_given_is_said_at_submit() {
    let sandbox = Sandbox::new().unprivileged();
    let niceness: i32 = sandbox.shell("nice").ok().trim().parse().unwrap();
    require!((niceness < 19).then_some(()).ok_or("room to be nicer"));
    sandbox.keep(sandbox.start_shell("ulimit -n 300 -e 0; exec nice -n 1 headlet agent"));
    eventually("the agent", || sandbox.state().join("agent.sock").exists());
    let run = sandbox.shell("ulimit -Sn 400; headlet run -c 'echo $(nice) $(ulimit -Sn)'").exits(0);
    assert_eq!(run.text(), format!("{} 300\n", niceness + 1));
    assert_contains(&run.stderr, &format!("niceness {}, not your {niceness}", niceness + 1));
    assert_contains(&run.stderr, "nofile limit is 300, not your 400");
    assert_eq!(sandbox.shell("ulimit -n 300 -e 0; nice -n 1 headlet run -- true").exits(0).stderr, "");
}

#[test]
fn a_temporary_folder_that_went_while_the_job_waited_is_no_failure() {
    let sandbox = Sandbox::new();
    sandbox.headlet(&["pause"]).ok();
    let submit = "mkdir -p a/tmp b/tmp; for d in a b; do TMPDIR=$PWD/$d/tmp headlet submit -c 'rm $(mktemp) && echo [$TMPDIR]'; done";
    sandbox.shell(&format!("{submit}; rm -r a b; touch b; headlet resume; headlet wait 1 2")).ok();
    assert_eq!(
        [sandbox.log("1"), sandbox.log("2")],
        [format!("[{}]\n", sandbox.path("a/tmp").display()), "[]\n".into()]
    );
}

#[test]
fn gpu_jobs_that_run_together_have_ports_of_their_own_even_across_agents() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0,1,2");
    let script = "echo $HEADLET_PORT $PET_MASTER_PORT; fixture await go";
    let port_of_a_new_job = || {
        let id = sandbox.submit(&["--gpus", "1", "-c", script]);
        let line = awaited("its port", || Some(sandbox.log(&id)).filter(|log| log.ends_with('\n')));
        let (port, for_torchrun) = line.trim().split_once(' ').unwrap();
        assert_eq!(port, for_torchrun);
        port.parse::<u16>().unwrap()
    };
    let mut ports = std::collections::HashSet::from([port_of_a_new_job(), port_of_a_new_job()]);
    sandbox.kill_agent();
    ports.insert(port_of_a_new_job());
    assert_eq!(ports.len(), 3);
    sandbox.release("go");

    let show = "echo ${HEADLET_PORT+own} $PET_MASTER_PORT";
    assert_eq!(sandbox.headlet(&["run", "--gpus", "1", "--env", "PET_MASTER_PORT=7", "-c", show]).ok(), "own 7\n");
    assert_eq!(sandbox.headlet(&["run", "--gpus", "1", "-c", &format!("headlet run --gpus 0 -c '{show}'")]).ok(), "\n");
}

#[test]
fn torchruns_usual_port_is_given_while_nothing_listens_on_it() {
    require!(namespaces(&["--net"]));
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let show = "headlet run --gpus 1 -- printenv PET_MASTER_PORT";
    let listening = format!("{show}; {show}; fixture occupy 29500 {show}; headlet shutdown");
    let seen = sandbox.spawn(sandbox.command("unshare").args(["--net", "bash", "-c", &listening])).finish().ok();
    assert_eq!(seen, "29500\n29500\n18000\n");
}

#[test]
fn a_script_may_be_as_long_as_its_task_file() {
    let sandbox = Sandbox::new();
    let lines = "  : 'é€ a \"b\" %s \\'\n".repeat(22_000);
    let script = format!("|\n{lines}  echo $LINENO $#\n");
    sandbox.write("task.yaml", format!("setup: {script}run: {script}"));
    assert_eq!(sandbox.headlet(&["run", "task.yaml"]).ok(), "22001 0\n22001 0\n");
    sandbox.write("callback.yaml", format!("run: 'true'\nevent_callback: |\n{lines}  echo $LINENO >$JOB_STATUS\n"));
    sandbox.headlet(&["run", "callback.yaml"]).ok();
    sandbox.await_text("SUCCEEDED", "22001\n");
}
