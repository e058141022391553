//! Which engine runs a task: of those that work, one that has its image, and then one that lacks nothing.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::arguments::Groups;
use super::engine::{Engine, Traits};
use super::images::{self, LocalImage};
use super::{ContainerEngine, ContainerPlan};
use crate::model::error::{Error, Result};
use crate::mounts::plan::{MountPlan, read_json, write_json};

/// In seconds. Another engine gets its turn after the first; the second allows for one that is only busy.
const PATIENCES: [u64; 2] = [15, 300];
/// Asking podman how it is set up would add half to the time of a short job.
const TRAITS_LAST: Duration = Duration::from_secs(600);
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
pub const TOO_OLD_FOR_CDI: &str =
    "podman gives a container NVIDIA's GPUs only since 4.1; upgrade it, or install docker";

pub struct Choice {
    pub engine: Engine,
    pub image: Option<LocalImage>,
}

pub fn choose(plan: &ContainerPlan, mounts: &MountPlan, image: &str, needs_cdi: bool) -> Result<Choice> {
    let installed = Vec::from_iter(plan.engines.iter().copied().filter(|kind| mounts.has_tool(kind.as_str())));
    let rank = |choice: &Choice| (choice.image.is_some(), shortcoming(&choice.engine, needs_cdi).is_none());
    let mut problems = String::new();
    for seconds in PATIENCES {
        let (mut best, mut is_late) = (None, false);
        problems.clear();
        for &kind in &installed {
            match examine(Engine::new(plan.clone(), mounts.clone(), kind), image, seconds) {
                Ok(choice) if rank(&choice) == (true, true) => return Ok(choice),
                Ok(choice) if best.as_ref().is_none_or(|best| rank(&choice) > rank(best)) => best = Some(choice),
                Err(error) if best.is_none() => {
                    is_late |= error.kind() == ErrorKind::TimedOut;
                    problems += &format!("{kind} does not work: {error}; ");
                }
                _ => {}
            }
        }
        match best {
            Some(best) => {
                if !problems.is_empty() {
                    eprintln!("headlet: {problems}using {}", best.engine.kind);
                }
                return Ok(best);
            }
            None if is_late && seconds == PATIENCES[0] => eprintln!("headlet: {problems}trying once more"),
            None => break,
        }
    }
    Err(Error::invalid(format_args!(
        "{problems}the image {image} needs a podman or docker that works. The setting `container_engine` chooses one, and \
         --image none runs the job on this machine itself"
    )))
}

fn examine(mut engine: Engine, image: &str, seconds: u64) -> io::Result<Choice> {
    let image = images::inspect(&engine, image, seconds)?;
    let file = traits_file(&engine);
    let age = fs::metadata(&file).and_then(|about| about.modified()).ok().and_then(|time| time.elapsed().ok());
    // One that has found the image works.
    let is_known =
        image.is_some() && engine.kind == ContainerEngine::Podman && age.is_some_and(|age| age < TRAITS_LAST);
    engine.noted.traits = match is_known.then(|| read_json(&file).ok()).flatten() {
        Some(traits) => traits,
        None => ask_for_traits(&engine, seconds).inspect(|traits| _ = write_json(&file, traits))?,
    };
    Ok(Choice { engine, image })
}

/// Another machine, `PATH` or `TMPDIR` may give other answers.
fn traits_file(engine: &Engine) -> PathBuf {
    let path = engine.mounts.tool_variable("PATH").unwrap_or_default();
    let temporary = engine.mounts.tool_variable("TMPDIR").unwrap_or_default();
    let key = [temporary.as_bytes(), &fs::read("/proc/sys/kernel/hostname").unwrap_or_default()[..], path.as_bytes()]
        .concat();
    images::note_file(&engine.mounts, engine.kind.as_str(), &key)
}

fn ask_for_traits(engine: &Engine, seconds: u64) -> io::Result<Traits> {
    let info = engine.ask(seconds, &mut engine.command(["info", "--format={{json .}}"]))?;
    let info: Value = serde_json::from_str(&info).unwrap_or_default();
    // Docker before 23 succeeds even without its daemon.
    match info["ServerErrors"][0].as_str() {
        Some(error) => Err(io::Error::other(error.to_owned())),
        None => Ok(Traits::of(&info)),
    }
}

pub fn is_too_old_for_cdi(version: &str) -> bool {
    ["2.", "3.", "4.0."].iter().any(|old| version.starts_with(old))
}

/// Why a job may fail in this engine's container, and the cure.
pub fn shortcoming(engine: &Engine, needs_cdi: bool) -> Option<&'static str> {
    let Traits { version, is_rootless, runs_crun, subordinate_uids, .. } = &engine.noted.traits;
    let has_files = |folder: &&str| Path::new(folder).read_dir().is_ok_and(|mut files| files.next().is_some());
    let has_other_groups = || !Groups::of_user().others.is_empty();
    match engine.kind {
        ContainerEngine::Docker => None,
        _ if needs_cdi && is_too_old_for_cdi(version) => Some(TOO_OLD_FOR_CDI),
        _ if needs_cdi && !CDI_FOLDERS.iter().any(has_files) => Some("podman knows no GPUs, since /etc/cdi is empty"),
        _ if *is_rootless && subordinate_uids.is_empty() => {
            Some("podman's containers have no user but root until you are in /etc/subuid and /etc/subgid")
        }
        _ if *is_rootless && !runs_crun && has_other_groups() => {
            Some("podman's containers have your groups only under crun; install it with `sudo apt install crun`")
        }
        _ => None,
    }
}
