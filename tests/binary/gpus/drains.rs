//! Taking a GPU out of use.

use super::{given, with_driver};
use crate::harness::*;

#[test]
fn a_drained_gpu_goes_to_no_job_until_it_is_resumed() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0");
    let running = sandbox.submit(&["--gpus", "1", "-c", "until [ -e go ]; do sleep 0.02; done"]);
    sandbox.await_state(&running, "running");
    sandbox.headlet(&["gpus", "drain", "7"]).refused(&["no GPU", "has 0"]);
    sandbox.headlet(&["gpus", "drain", "0", "--reason", "ECC errors"]).ok();
    let waiting = sandbox.submit(&["--gpus", "1", "--", "true"]);
    sandbox.write("go", "");
    assert_ended(&sandbox.wait(&running), "succeeded", 0);
    sandbox.shut_down();

    sandbox.headlet(&["run", "--", "true"]).ok();
    assert_reason(&sandbox.status(&waiting), "GPU 0 is drained by");
    assert_contains(&sandbox.headlet(&["info"]).ok(), "(ECC errors)");
    sandbox.headlet(&["gpus", "resume", "0"]).ok();
    assert_ended(&sandbox.wait(&waiting), "succeeded", 0);
}

#[test]
fn the_drivers_other_cards_are_still_handed_out() {
    let sandbox = with_driver();
    let first = given(&sandbox, "1");
    sandbox.headlet(&["gpus", "drain", "0"]).ok();
    assert_ne!(given(&sandbox, "1"), first);
    assert_contains(&sandbox.headlet(&["gpus"]).ok(), "drained by");
    sandbox.headlet(&["gpus", "resume", "0"]).ok();
    assert_eq!(given(&sandbox, "1"), first);
}
