//! Jobs that give way.

use crate::harness::*;

const SAVING: &str = "[ -e t.saved ] && exec echo resumed; exec fixture train t";

#[test]
fn a_preemptible_job_saves_gives_way_and_runs_again_without_a_retry() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let soaking = sandbox.submit(&["--preemptible", "--gpus", "1", "--kill-mode", "main", "-c", SAVING]);
    sandbox.process("t");

    assert_eq!(sandbox.headlet(&["run", "--gpus", "1", "--", "cat", "t.saved"]).ok(), "saved\n");

    let job = sandbox.wait(&soaking);
    assert_ended(&job, "succeeded", 0);
    assert_reason(&job["attempts"][0], "preempted");
    assert_eq!(sandbox.log(&soaking), "saving on 15\nresumed\n");
}

#[test]
fn it_is_queued_again_though_the_agent_dies_in_its_grace_period_and_a_cancel_there_is_final() {
    for is_cancelled in [false, true] {
        let sandbox = Sandbox::new();
        let slow = "[ -e told ] && exit; trap 'touch told; fixture await go; exit 3' TERM; fixture linger job & wait";
        let soaking = sandbox.submit(&["--preemptible", "--cpus", "4", "--grace", "5m", "-c", slow]);
        sandbox.process("job");
        let urgent = sandbox.submit(&["--", "true"]);
        sandbox.await_file("told");
        sandbox.kill_agent();
        sandbox.ensure_agent();
        match is_cancelled {
            true => drop(sandbox.headlet(&["cancel", "--force", &soaking]).ok()),
            false => sandbox.release("go"),
        }

        assert_ended(&sandbox.wait(&urgent), "succeeded", 0);
        let job = sandbox.wait(&soaking);
        let expected = if is_cancelled { ("cancelled", 1) } else { ("succeeded", 2) };
        assert_eq!((job["state"].as_str().unwrap(), list(&job["attempts"]).len()), expected, "{job}");
    }
}
