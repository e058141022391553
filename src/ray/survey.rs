//! What the driver says of a cluster, as `fit` needs it.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::fit::model::{Cluster, Growth, Machine, gpus_of};
use crate::model::units::Amount;

const GPU_TYPE: &str = "accelerator_type:";

#[derive(Deserialize)]
pub struct Survey {
    nodes: Vec<SurveyedNode>,
    pools: Vec<NodeType>,
    /// The cluster's own `max_workers`.
    cap: Option<u32>,
    has_operator: bool,
    /// Why an autoscaler's node types are not known.
    problem: Option<String>,
}

#[derive(Deserialize)]
struct SurveyedNode {
    name: String,
    resources: BTreeMap<String, f64>,
    pool: Option<String>,
}

#[derive(Deserialize)]
struct NodeType {
    name: String,
    resources: BTreeMap<String, f64>,
    least: u32,
    /// Those that are running count too.
    most: u32,
}

impl Survey {
    pub fn into_cluster(self) -> Cluster {
        let pools: Vec<_> = self.pools.into_iter().map(|kind| kind.into_machine(&self.nodes)).collect();
        let growth = match self.problem {
            Some(why) => Growth::Unknown(why),
            None if !pools.is_empty() => Growth::Pools { pools, cap: self.cap },
            None if self.has_operator => Growth::Opaque("KubeRay's autoscaler".into()),
            None => Growth::Fixed,
        };
        // A live node lists all that it has.
        let node = |node: SurveyedNode| Machine { pool: node.pool, ..machine(node.name, &node.resources, Some(0.0)) };
        Cluster { nodes: self.nodes.into_iter().map(node).collect(), growth }
    }
}

impl NodeType {
    fn into_machine(self, nodes: &[SurveyedNode]) -> Machine {
        let members = nodes.iter().filter(|node| node.pool.as_ref() == Some(&self.name)).count();
        let count = self.most.saturating_sub(members as u32);
        // A type may leave out what Ray will detect.
        let machine = machine(self.name, &self.resources, None);
        let excluded = machine.excluded.or((count == 0).then(|| "is at its largest size".into()));
        Machine { count, least: self.least, excluded, ..machine }
    }
}

fn machine(name: String, resources: &BTreeMap<String, f64>, unlisted: Option<f64>) -> Machine {
    let amount = |key: &str| resources.get(key).copied().or(unlisted);
    // Ray adds one such as `A100` by itself, and admins may add a closer one such as `A100-80G`.
    let gpu_types: Vec<String> =
        resources.keys().filter_map(|key| key.strip_prefix(GPU_TYPE)).map(Into::into).collect();
    let model = (!gpu_types.is_empty()).then(|| gpu_types.join(", "));
    Machine {
        name,
        cpus: amount("CPU").and_then(Amount::from_f64),
        memory: amount("memory").map(|bytes| bytes as u64),
        gpus: gpus_of(model.as_deref(), None, amount("GPU").unwrap_or(0.0) as u64),
        gpu_types,
        // Even a rank that asks for none takes a sliver of a CPU.
        excluded: (amount("CPU") == Some(0.0)).then(|| "offers Ray no CPUs".into()),
        ..Machine::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fit::model::Verdict::{self, *};
    use crate::fit::model::{Fit, parse_shape};
    use crate::model::task_spec::TaskSpec;

    fn fit(mut survey: Value, shape: &str, nodes: u32) -> Fit {
        survey["has_operator"] = survey["has_operator"].as_bool().unwrap_or(false).into();
        let cluster = serde_json::from_value::<Survey>(survey).unwrap().into_cluster();
        cluster.fit(&TaskSpec { resources: parse_shape(shape).unwrap(), nodes, ..TaskSpec::default() })
    }

    fn with_gpus(nodes: &[&str]) -> Value {
        let node = |types: &&str| {
            let types = types.split(' ').map(|name| (format!("{GPU_TYPE}{name}"), 1));
            json!({"name": "n", "resources": Value::from_iter(types.chain([("CPU".into(), 8), ("GPU".into(), 8)]))})
        };
        json!({"nodes": Value::from_iter(nodes.iter().map(node)), "pools": []})
    }

    #[track_caller]
    fn assert_pair(nodes: &[&str], gpus: &str, verdict: Verdict, asked_for: Option<&str>) {
        let fit = fit(with_gpus(nodes), &format!("1CPU--0GB--{gpus}"), 2);
        let gpu_type = fit.gpu_type.as_deref().filter(|_| fit.verdict != CannotFit);
        assert_eq!((fit.verdict, gpu_type), (verdict, asked_for), "{fit:?}");
    }

    #[test]
    fn ray_is_asked_by_the_name_that_it_knows() {
        assert_pair(&["A100", "A100"], "A100-80GB:8", Unknown, Some("A100"));
        assert_pair(&["T4", "A100", "A100"], "40GB+:8", FitsNow, Some("A100"));
        assert_pair(&["A100", "A100"], "8", FitsNow, None);
        assert_pair(&["G", "G"], "RTX3090", Unknown, Some("G"));
    }

    #[test]
    fn a_closer_type_settles_the_size() {
        let mixed = ["A100 A100-80G", "A100 A100-80G", "A100 A100-40G"];
        assert_pair(&mixed, "A100-80GB:8", FitsNow, Some("A100-80G"));
        assert_pair(&mixed, "A100:8", FitsNow, Some("A100"));
        assert_pair(&mixed, "A100-40GB:8", CannotFit, None);
    }

    #[test]
    fn nodes_of_different_types_make_no_gang() {
        assert_pair(&["A100", "L40S"], "40GB+", CannotFit, None);
        assert_pair(&["A100", "L40S", "L40S"], "40GB+", FitsNow, Some("L40S"));
    }

    #[test]
    fn an_operator_is_left_to_bring_a_model_that_no_node_has() {
        let mut survey = with_gpus(&["T4"]);
        survey["has_operator"] = true.into();
        let fit = fit(survey, "1CPU--0GB--H100", 2);
        assert_eq!((fit.verdict, fit.gpu_type), (FitsAfterScaling, None));
    }

    #[test]
    fn a_gang_is_bounded_by_each_types_total_and_by_the_clusters() {
        let largest = |cap: u32, small_kept: u32| {
            let node = |cpus: u32, pool: Option<&str>| json!({"name": "n", "resources": {"CPU": cpus}, "pool": pool});
            let survey = json!({
                "nodes": [node(0, None), node(8, None), node(8, Some("big")), node(1, Some("small"))],
                "pools": [
                    {"name": "big", "resources": {"CPU": 8}, "least": 1, "most": 3},
                    {"name": "small", "resources": {"CPU": 1}, "least": small_kept, "most": 1},
                ],
                "cap": cap,
            });
            ["8CPU--0GB", "0CPU--0GB"]
                .map(|shape| (1..).take_while(|&nodes| fit(survey.clone(), shape, nodes).verdict != CannotFit).count())
        };
        assert_eq!(largest(9, 0), [4, 5]);
        assert_eq!(largest(3, 0), [4, 4]);
        assert_eq!(largest(3, 1), [3, 4]);
    }
}
