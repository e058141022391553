//! `headlet fit`, with scripts for `kubectl` and `gcloud`. `tests/cluster` has a real API server.

use crate::harness::*;

#[track_caller]
fn verdict(sandbox: &Sandbox, arguments: &[&str], code: i32) -> Value {
    serde_json::from_slice(&sandbox.headlet(&[&["fit", "--json"], arguments].concat()).exits(code).stdout).unwrap()
}

#[test]
fn this_machine_is_judged_without_starting_an_agent() {
    let sandbox = Sandbox::new().with("HEADLET_GPUS", "0=V100");
    assert_eq!(verdict(&sandbox, &["4CPU--8GB--V100:1"], 0)["verdict"], "fits_now");
    assert_reason(&verdict(&sandbox, &["--gpus", "A100"], 1)["places"][0], "V100");
    assert_reason(&verdict(&sandbox, &["--nodes", "2"], 1), "--ray");
    sandbox.write("task.yaml", "resources: {accelerators: [H100, V100]}");
    assert_eq!(verdict(&sandbox, &["task.yaml"], 0)["wanted"]["gpus"], "V100:1");
    sandbox.headlet(&["fit", "4CPUs"]).refused(&["4CPU--16GB"]);
    sandbox.headlet(&["info"]).exits(1);
}

#[test]
fn gke_is_asked_about_the_cluster_that_the_context_names() {
    let sandbox = Sandbox::new();
    let sandbox = {
        let only_ours = format!("{}:{}", sandbox.path("tools").display(), sandbox.path("../bin").display());
        sandbox.write("tools/.keep", "");
        sandbox.write_program("tools/kubectl", r#"echo '{"kind": "List", "items": []}'"#);
        sandbox.write_program(
            "tools/later",
            r#"echo "$@" > asked; echo "[{\"name\": \"big\", \"autoscaling\": {\"enabled\": true}}]""#,
        );
        sandbox.with("PATH", only_ours)
    };
    let ask = |context, code| verdict(&sandbox, &["1CPU--1GB", "--autoscaler", "gke", "--context", context], code);
    assert_reason(&ask("kind-kind", 3), "gke_PROJECT_LOCATION_CLUSTER");
    assert_reason(&ask("gke_p_l_c", 3), "gcloud cannot be run");
    std::fs::rename(sandbox.path("tools/later"), sandbox.path("tools/gcloud")).unwrap();
    assert_reason(&ask("gke_p_l_c", 0), "the pool big");
    assert_contains(&sandbox.read("asked"), "--project p --location l --cluster c");
    assert_reason(&verdict(&sandbox, &["--autoscaler", "karpenter"], 0), "optimistic");
    sandbox.headlet(&["fit", "--nodes-file", "asked"]).refused(&["kubectl get nodes"]);
}
