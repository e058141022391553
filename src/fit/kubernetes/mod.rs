//! Finding out what a Kubernetes cluster has, and could add. The user's own `kubectl` and `gcloud`
//! do the asking, since they hold the credentials.

mod gke;
mod gpus;
mod nodes;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::model::{Cluster, Growth, parse_quantity};
use crate::model::error::{Doing, Result};
use crate::model::named_enum;
use crate::model::text::shorten;
use crate::process::patience::Patience;

const TOOL: Patience = Patience::seconds(60, "it");

named_enum! {
    /// What adds nodes to a cluster.
    Autoscaler, "an autoscaler" {
        Gke = "gke",
        Karpenter = "karpenter",
        Generic = "generic",
        CoreWeave = "coreweave",
        Nebius = "nebius",
    }
}

#[derive(Debug, Default)]
pub struct Kubernetes {
    /// By default, `kubectl`'s current one.
    pub context: Option<String>,
    pub nodes_file: Option<PathBuf>,
    pub autoscaler: Option<Autoscaler>,
    pub pools_file: Option<PathBuf>,
}

impl Kubernetes {
    /// A file that makes no sense is an error. A cluster that cannot be asked gives the reason.
    pub fn survey(&self) -> Result<Result<Cluster, String>> {
        let context = self.context.iter().flat_map(|context| ["--context", context]);
        let arguments: Vec<_> = context.chain(["get", "nodes", "-o", "json", "--request-timeout=20s"]).collect();
        let listed = match &self.nodes_file {
            Some(file) => Ok(saved(file, |document| nodes::nodes(document).is_some(), "`kubectl get nodes -o json`")?),
            None => ask_json("kubectl", &arguments),
        };
        let document = match listed {
            Ok(document) => document,
            Err(why) => return Ok(Err(why)),
        };
        let Some(nodes) = nodes::nodes(&document) else {
            return Ok(Err("kubectl printed no list of nodes".into()));
        };
        let growth = match (self.autoscaler, &self.pools_file) {
            (_, Some(file)) => {
                let pools = saved(
                    file,
                    |pools| gke::pools(pools).is_some(),
                    "`gcloud container node-pools list --format json`",
                )?;
                gke::growth(&pools, nodes)
            }
            (Some(Autoscaler::Gke), None) => {
                self.ask_gke().map_or_else(Growth::Unknown, |pools| gke::growth(&pools, nodes))
            }
            (Some(Autoscaler::Karpenter), None) => Growth::Opaque("Karpenter".into()),
            (Some(Autoscaler::CoreWeave), None) => Growth::Opaque("CoreWeave's autoscaler".into()),
            (Some(Autoscaler::Nebius), None) => Growth::Opaque("Nebius's autoscaler".into()),
            (Some(Autoscaler::Generic), None) => Growth::Opaque("the autoscaler".into()),
            (None, None) => Growth::Fixed,
        };
        Ok(Ok(Cluster { nodes: nodes.iter().map(nodes::machine).collect(), growth }))
    }

    fn ask_gke(&self) -> Result<Value, String> {
        let current =
            || ask("kubectl", &["config", "current-context"]).map(|name| String::from_utf8_lossy(&name).trim().into());
        let context: String = self.context.clone().map_or_else(current, Ok)?;
        let [project, location, cluster] = gke::parts_of(&context).ok_or_else(|| {
            format!(
                "the context {context:?} is not named gke_PROJECT_LOCATION_CLUSTER, so its node pools cannot be found"
            )
        })?;
        let place = ["--project", project, "--location", location, "--cluster", cluster];
        ask_json("gcloud", &[&["container", "node-pools", "list"][..], &place, &["--format", "json"]].concat())
    }
}

fn saved(file: &Path, makes_sense: impl Fn(&Value) -> bool, source: &str) -> Result<Value> {
    let action = format!("read {} (it should be what {source} prints)", file.display());
    let document = serde_json::from_slice(&std::fs::read(file).doing(&action)?).doing(&action)?;
    if makes_sense(&document) { Ok(document) } else { Err("it holds something else").doing(&action) }
}

fn ask(program: &str, arguments: &[&str]) -> Result<Vec<u8>, String> {
    let run = TOOL.output(Command::new(program).args(arguments));
    let said = run.map_err(|error| format!("{program} cannot be run ({error})"))?;
    let complaint = String::from_utf8_lossy(&said.stderr);
    let gist = complaint.lines().find(|line| line.starts_with("ERROR")).or(complaint.trim().lines().last());
    said.status
        .success()
        .then_some(said.stdout)
        .ok_or_else(|| format!("{program} failed: {}", shorten(gist.unwrap_or("it gave no reason"), 400)))
}

fn ask_json(program: &str, arguments: &[&str]) -> Result<Value, String> {
    serde_json::from_slice(&ask(program, arguments)?).map_err(|error| format!("{program} did not print JSON ({error})"))
}

/// Both APIs write some numbers as strings.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| parse_quantity(value.as_str()?))
}
