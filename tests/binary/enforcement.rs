//! Memory, where the agent has to watch it. `tests/vm` has the kernel's limits.

use crate::harness::*;

const MIB: u64 = 1 << 20;
const FOUR_PROCESSES: &str = "for name in a b c d; do fixture touch-memory 50 $name & done; wait";

fn peak(job: &Value) -> u64 {
    job["usage"]["peak_memory"].as_u64().unwrap() / MIB
}

#[test]
fn a_job_whose_processes_together_pass_its_memory_is_ended_alone() {
    let sandbox = Sandbox::new().unprivileged();
    sandbox.start_agent(&["--enforce"]);
    assert_contains(&sandbox.headlet(&["doctor"]).ok(), "watching");
    let neighbour = sandbox.submit(&["--memory", "120MB", "--", "fixture", "touch-memory", "50", "neighbour"]);
    sandbox.process("neighbour");

    let id = sandbox.submit(&["--memory", "120MB", "--cleanup", "touch cleaned", "-c", FOUR_PROCESSES]);

    let job = sandbox.wait(&id);
    assert_ended(&job, "failed", 137);
    assert_reason(&job, "memory limit of 120 MiB, with ");
    assert!(peak(&job) >= 120 && sandbox.exists("cleaned"), "{job}");
    assert_eq!(sandbox.state_of(&neighbour), "running");
}

#[test]
fn the_limit_holds_while_the_agent_is_down() {
    let sandbox = Sandbox::new().with("HEADLET_ENFORCE", "true");
    let id =
        sandbox.submit(&["--memory", "20MB", "-c", "echo $$ >job.pid; fixture await go; fixture touch-memory 50 a"]);
    let job = sandbox.process("job");
    sandbox.kill_agent();
    sandbox.release("go");
    job.await_end();
    assert_reason(&sandbox.wait(&id), "memory limit of 20 MiB");
}

#[test]
fn without_limits_the_whole_job_is_measured_and_flagged() {
    let sandbox = Sandbox::new();
    let id = sandbox.submit(&["--memory", "120MB", "-c", FOUR_PROCESSES]);
    sandbox.await_job(&id, |job| peak(job) >= 175);
    assert_contains(&sandbox.headlet(&["status", &id]).ok(), "outgrew its reservation");
    sandbox.headlet(&["cancel", &id]).ok();
    assert!((175..230).contains(&peak(&sandbox.status(&id))));
}

#[test]
fn threads_follow_the_cpus_only_under_limits_and_unless_the_job_says() {
    let threads = |sandbox: &Sandbox, options: &[&str]| {
        sandbox.headlet(&[&["run"], options, &["-c", "echo ${OMP_NUM_THREADS-unset}"]].concat()).ok()
    };
    assert_eq!(threads(&Sandbox::new(), &[]), "unset\n");
    let sandbox = Sandbox::new().with("HEADLET_ENFORCE", "true");
    assert_eq!(threads(&sandbox, &["--cpus", "2.5"]), "3\n");
    assert_eq!(threads(&sandbox, &["--env", "OMP_NUM_THREADS=7"]), "7\n");
}
