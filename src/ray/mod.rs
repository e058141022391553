//! Ray, which places gang jobs. headlet speaks to it only through the driver beside this file.

pub mod gang;
mod scheduler;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;

use self::gang::RayLink;
pub use self::scheduler::Ray;
use crate::fit::model::{Cluster, Growth, Machine, gpus_of};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::units::Amount;
use crate::store::home::{Home, create_private, replace};

const DRIVER: &str = include_str!("driver.py");
const MODEL: &str = "accelerator_type:";

/// How this process reaches the cluster at `address`. The driver is written into the state directory
/// under its checksum, so that a job which outlives an upgrade keeps the one that it began with.
pub fn link(address: &str, python: Option<&Path>, home: &Home) -> Result<RayLink> {
    let folder = home.path().join("drivers");
    let driver = folder.join(format!("gang_{:08x}.py", crc32fast::hash(DRIVER.as_bytes())));
    if !driver.exists() {
        replace(&driver, |fresh| create_private(&folder).and_then(|()| std::fs::write(fresh, DRIVER)))?;
    }
    let quiet = Environment::from_iter([("RAY_USAGE_STATS_ENABLED", "0")]);
    Ok(RayLink {
        address: address.into(),
        python: python.unwrap_or(Path::new("python3")).into(),
        driver: driver.into(),
        // A program that embeds the agent is no use on other nodes.
        program: std::env::current_exe()
            .ok()
            .filter(|own| own.ends_with("headlet"))
            .unwrap_or_else(|| "headlet".into())
            .into(),
        env: quiet.overlaid(&crate::process::machine::environment()),
    })
}

#[derive(Deserialize)]
struct Survey {
    nodes: Vec<Surveyed>,
    pools: Vec<Surveyed>,
    has_operator: bool,
}

#[derive(Deserialize)]
struct Surveyed {
    name: String,
    resources: BTreeMap<String, f64>,
    most: Option<u32>,
}

/// Asks the cluster what it has. This blocks for a second or two.
pub fn survey(link: RayLink) -> Result<Cluster> {
    let step = link.survey();
    let mut driver = Command::new(link.python.as_os_str());
    driver.args(step.argv.iter().skip(1).map(|word| word.as_os_str())).env_clear().envs(step.env.iter());
    let missing = format!("run {} (ray_python names the Python that has Ray)", link.python);
    let said = driver.stdin(Stdio::null()).output().doing(missing)?;
    if !said.status.success() {
        let words = String::from_utf8_lossy(if said.stdout.is_empty() { &said.stderr } else { &said.stdout });
        return Err(Error::invalid(words.trim().lines().last().unwrap_or("Ray's driver ended without a word")));
    }
    let Survey { nodes, pools, has_operator } = serde_json::from_slice(&said.stdout).doing("read Ray's answer")?;
    let growth = match (pools.is_empty(), has_operator) {
        (false, _) => Growth::Pools(pools.into_iter().map(machine).collect()),
        (true, true) => Growth::Opaque("KubeRay's autoscaler".into()),
        (true, false) => Growth::Fixed,
    };
    Ok(Cluster { nodes: nodes.into_iter().map(machine).collect(), growth })
}

fn machine(Surveyed { name, resources, most }: Surveyed) -> Machine {
    // A live node lists all that it has. A kind of node leaves out what Ray will detect.
    let amount = |key: &str| resources.get(key).copied().or(most.is_none().then_some(0.0));
    let model = resources.keys().find_map(|key| key.strip_prefix(MODEL));
    Machine {
        name,
        cpus: amount("CPU").and_then(Amount::from_f64),
        memory: amount("memory").map(|bytes| bytes as u64),
        gpus: gpus_of(model, amount("GPU").unwrap_or(0.0) as u64),
        count: most.unwrap_or(1),
        ..Machine::default()
    }
}
