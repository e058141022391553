//! The settings file, the environment and flags.

use crate::harness::*;

#[test]
fn the_environment_overrides_the_file_and_flags_override_both() {
    let sandbox = Sandbox::new().without("HEADLET_GPUS").with("HEADLET_MEMORY", "2GB").with("HEADLET_CPUS", "2");
    sandbox.write("../state/config.toml", "cpus = 1\nmemory = '1GB'\ngpus = 'filed'\n");
    sandbox.start_agent(&["--cpus", "3"]);
    let capacity = &sandbox.info()["capacity"];
    assert!(capacity["cpus"] == 3 && capacity["memory"] == 2u64 << 30, "{capacity}");
    assert_eq!(column(&capacity["gpus"], "id"), ["filed"]);
}

#[test]
fn another_file_can_be_named() {
    let sandbox = Sandbox::new().without("HEADLET_CPUS");
    sandbox.headlet(&["agent", "--config", "other.toml"]).refused(&["other.toml"]);
    sandbox.write("other.toml", "cpus = 7.5\n");
    sandbox.start_agent(&["--config", "other.toml"]);
    assert_eq!(sandbox.info()["capacity"]["cpus"], 7.5);
}

#[test]
fn an_unknown_key_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/config.toml", "cpsu = 1\n");
    sandbox.headlet(&["agent"]).refused(&["cpsu"]);
    sandbox.headlet(&["queue"]).refused(&["cpsu"]);
}

#[test]
fn a_bad_value_in_the_environment_is_named() {
    let refusal = Sandbox::new().with("HEADLET_CPUS", "plenty").headlet(&["queue"]);
    refusal.refused(&["plenty"]);
}

#[test]
fn a_background_agent_repeats_the_flags_of_the_last_foreground_one() {
    let sandbox = Sandbox::new().without("HEADLET_CPUS").without("HEADLET_GPUS");
    sandbox.start_agent(&["--cpus", "13", "--gpus", "a,b"]);
    let before = sandbox.info();
    sandbox.kill_agent();
    sandbox.ensure_agent();
    assert_eq!(sandbox.info()["capacity"], before["capacity"]);
}
