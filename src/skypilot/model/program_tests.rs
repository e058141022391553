//! The real programs are tried by the interop suite. This one has only the lines that hold values.

use super::*;

fn sample(id: i64, script: &str, bundle: &str, options: &str, gpus: u32) -> String {
    format!(
        "job_lib.set_status({id}, PENDING)\n\
         def make_task_bash_script(codegen):\n{PRELUDE_INDENT}#!/bin/bash\n\
         {PRELUDE_INDENT}{{getattr(constants, 'LATER', '')}}\n{PRELUDE_INDENT}cd {{constants.WORK_DIR}}\"\"\"),\n\
         pg = ray_util.placement_group([{bundle}], 'STRICT_SPREAD')\n\
         cluster_ips_to_node_id = {{ip: i for i, ip in enumerate(['10.0.0.{id}'])}}\n\
         sky_env_vars_dict['SKYPILOT_NUM_NODES'] {BEFORE_VARIABLES}sky_env_vars_dict['KEY'] = 'secret {id}'\n\
         script = {script}\n    sky_env_vars_dict['SKYPILOT_NUM_GPUS_PER_NODE'] = {gpus}\n    \
         name_str = 'train,' if 'train' != None else 'task,'\n    .options(name=name_str, {options}{STRATEGY}\n"
    )
}

fn plain(id: i64) -> String {
    sample(id, "'true'", r#"{"CPU": 0.5}"#, "num_cpus=0.5", 0)
}

fn shape(source: &str, id: i64) -> Result<String, String> {
    read(source, id).map(|(shape, _)| shape)
}

#[test]
fn values_are_read_and_leave_the_shape_as_it_is() {
    let options = r#"num_cpus=2, resources={"T4": 0.5}, num_gpus=0.5"#;
    let script = r"'unset RAY_RAYLET_PID; echo \'a\'\nscript = None\n__skypilot_user_exit_code=$?\nflush'";
    let (found, program) = read(&sample(12, script, r#"{"CPU": 2, "T4": 0.5, "GPU": 0.5}"#, options, 1), 12).unwrap();
    assert_eq!(Ok(found), shape(&plain(1), 1));
    assert_eq!((program.cpus.millis(), program.gpus.millis()), (2000, 500));
    assert_eq!(program.users_command(), "echo 'a'\nscript = None");
    assert_eq!(program.variables, [("KEY".into(), "secret 12".into())]);
    assert_eq!((program.name.as_deref(), &*program.address), (Some("train"), "10.0.0.12"));
}

#[test]
fn any_other_change_alters_the_shape_or_is_refused() {
    let edits = [
        ("set_status(7,", "set_status(71,"),
        ("script = 'true'", "script = 'true'; import os"),
        ("script = 'true'", "script = 'true'\nsky_env_vars_dict['A'] = 'b'"),
        ("script = 'true'", " script = 'true'"),
        ("'secret 7'", "os.environ['A']"),
        ("num_cpus=0.5", "num_cpus=1"),
        ("num_cpus=0.5", r#"num_cpus=0.5, resources={"T4": 1}, num_gpus=1"#),
        ("PER_NODE'] = 0", "PER_NODE'] = 1"),
        ("'train,'", "'other,'"),
        ("\"CPU\": 0.5", "\"CPU\": 0.5001"),
        ("set_status(7,", "set_status(\0,"),
    ];
    for (old, new) in edits {
        assert_ne!(shape(&plain(7).replace(old, new), 7), shape(&plain(7), 7), "{new}");
    }
    assert!(recognise(&plain(7), 7).is_err());
}

#[test]
fn what_only_ray_can_run_is_named() {
    let reason = |old, new| shape(&plain(7).replace(old, new), 7).unwrap_err();
    assert_eq!(reason("0.5}]", "0.5}, {\"CPU\": 0.5}]"), "it has several nodes");
    assert_eq!(reason("0.7']", "0.7', '10.0.0.8']"), "the cluster has several nodes");
    assert_eq!(reason("0.5}]", "0.5, \"tpu-v2-8\": 1}]"), "it asks for an accelerator that is not a GPU");
}

#[test]
fn the_prelude_takes_the_nodes_constants() {
    let (_, program) = read(&plain(1), 1).unwrap();
    assert_eq!(program.prelude(&[("WORK_DIR".into(), "${HOME}/w".into())].into()).unwrap(), "\ncd ${HOME}/w");
    assert!(program.prelude(&BTreeMap::new()).unwrap_err().contains("WORK_DIR"));
}
