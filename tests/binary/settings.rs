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

#[test]
fn a_count_of_gpus_in_the_file_is_refused_and_a_range_is_understood() {
    let sandbox = Sandbox::new().without("HEADLET_GPUS");
    sandbox.write("../state/config.toml", "gpus = 4\n");
    sandbox.headlet(&["queue"]).refused(&["config.toml", "gpus", "0-3", "[4]"]);
    sandbox.write("../state/config.toml", "gpus = '0-3'\n");
    assert_eq!(sandbox.headlet(&["run", "--gpus", "4", "-c", "echo $CUDA_VISIBLE_DEVICES"]).ok(), "0,1,2,3\n");
}

#[test]
fn a_lone_number_in_the_flag_is_an_id_and_the_agent_says_so() {
    let sandbox = Sandbox::new();
    let agent = sandbox.start(&["agent", "--gpus", "4"]);
    eventually("the remark", || agent.stderr().contains("the one GPU whose id is 4"));
    sandbox.keep(agent);
    assert_eq!(sandbox.headlet(&["run", "--gpus", "1", "-c", "echo $CUDA_VISIBLE_DEVICES"]).ok(), "4\n");
    sandbox.headlet(&["submit", "--gpus", "4", "--", "true"]).refused(&["1 GPU (whose id is 4)"]);
}

#[test]
fn a_remembered_flag_that_is_refused_is_traced_to_its_file() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/agent.flags", r#"{"gpus":"A100:4"}"#);
    sandbox.headlet(&["queue"]).refused(&["A100:4", "agent.flags"]);
}

#[test]
fn a_path_may_begin_at_home_but_not_at_a_directory_that_the_agent_lacks() {
    let sandbox = Sandbox::new();
    sandbox.write("../state/config.toml", "listen = 0\ntoken_file = 'missing/token'\n");
    sandbox.headlet(&["queue"]).refused(&["token_file", "full path"]);
    sandbox.write("../state/config.toml", "listen = 0\ntoken_file = '~/token'\n");
    sandbox.ensure_agent();
    assert!(sandbox.home().join("token").exists());
}

#[test]
fn a_bare_size_that_was_meant_as_megabytes_is_remarked_on() {
    let sandbox = Sandbox::new().with("HEADLET_MEMORY", "64000000");
    sandbox.ensure_agent();
    assert_contains(&sandbox.agent_log(), "a bare number is GB");
}

#[test]
fn an_agent_keeps_what_the_last_was_given_to_hand_out_and_names_the_flags_that_it_drops() {
    let sandbox = Sandbox::new().without("HEADLET_GPUS");
    sandbox.start_agent(&["--gpus", "2,3", "--no-cgroups"]);
    sandbox.shut_down();
    let agent = sandbox.start(&["agent", "--enforce"]);
    eventually("its log", || {
        ["--gpus is kept", "--no-cgroups is dropped"].iter().all(|remark| agent.stderr().contains(remark))
    });
    sandbox.keep(agent);
    assert_eq!(column(&sandbox.info()["capacity"]["gpus"], "id"), ["2", "3"]);
    sandbox.shut_down();
    sandbox.start_agent(&["--gpus", "1"]);
    assert_eq!(column(&sandbox.info()["capacity"]["gpus"], "id"), ["1"]);
}
