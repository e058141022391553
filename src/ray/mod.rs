//! Ray, which places gang jobs. headlet speaks to it only through the driver beside this file.

pub mod gang;
mod scheduler;
mod survey;

use std::path::Path;
use std::process::Command;

use self::gang::RayLink;
pub use self::scheduler::Ray;
use self::survey::Survey;
use crate::fit::model::Cluster;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::process::patience::Patience;
use crate::store::home::{Home, create_private, replace};

const DRIVER: &str = include_str!("driver.py");
const SURVEY: Patience = Patience::seconds(60, "Ray");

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

/// Asks the cluster what it has. This blocks for a second or two.
pub fn survey(link: RayLink) -> Result<Cluster> {
    let step = link.survey();
    let mut driver = Command::new(link.python.as_os_str());
    driver.args(step.argv.iter().skip(1).map(|word| word.as_os_str())).env_clear().envs(step.env.iter());
    let said = SURVEY
        .output(&mut driver)
        .doing(format_args!("run {} (ray_python names the Python that has Ray)", link.python))?;
    if !said.status.success() {
        let words = String::from_utf8_lossy(if said.stdout.is_empty() { &said.stderr } else { &said.stdout });
        return Err(Error::invalid(words.trim().lines().last().unwrap_or("Ray's driver ended without a word")));
    }
    let survey: Survey = serde_json::from_slice(&said.stdout).doing("read Ray's answer")?;
    Ok(survey.into_cluster())
}
