//! What the agent tells the steps that mount, and what the first of them tells the rest.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Mounts, hosts};
use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result, require};
use crate::model::limits;
use crate::model::rewriting::Launching;
use crate::model::spec::Layout;
use crate::model::storage::{Storage, StorageMode};
use crate::model::task_spec::{self, Mount, TaskSpec};
use crate::model::text::OsText;

/// A long plan goes on in further variables, which add `_1`, `_2` and so on to this name.
const VARIABLE: &str = "HEADLET_MOUNT_PLAN";
/// Holds what is [`Prepared`].
pub const PREPARED: &str = "prepared.json";
/// What fails in a user namespace, where no file is root's and no program gains a right.
const NEEDS_MACHINES_USERS: [&str; 7] = ["sudo", "ssh", "scp", "sftp", "podman", "apptainer", "singularity"];
/// The cluster's driver points a variable into each node's own copy of the snapshot.
const SNAPSHOT: &str = "HEADLET_SNAPSHOT";
/// A task's values of these are meant for its own programs, perhaps in a container.
const NOT_FOR_TOOLS: [&str; 5] = ["PATH", "HOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "XDG_RUNTIME_DIR"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MountPlan {
    /// Where the user's lasting folders are.
    pub root: OsText,
    /// Whether another user could have made `root`.
    pub is_root_public: bool,
    /// This attempt's own folder. Its name is unique to the attempt.
    pub work: OsText,
    /// The same in every attempt of the job.
    pub job: String,
    pub places: Vec<Place>,
    pub copies: Vec<Mount>,
    /// So many of those, at the start, are its pool's.
    #[serde(default)]
    pub pools_copies: usize,
    /// Its index, in an array.
    #[serde(default)]
    pub element: Option<u32>,
    /// It is one of several jobs that keep running on the same files, or runs on such a one.
    #[serde(default)]
    pub is_standing: bool,
    /// It is one of a job's tasks that run side by side.
    #[serde(default)]
    pub is_in_group: bool,
    /// Names for this machine.
    pub hosts: Vec<String>,
    pub is_for_container: bool,
    /// A program that its scripts name, and that does not work in a user namespace.
    pub needs_machines_users: Option<String>,
    /// Those that may have been filled into its addresses and paths.
    #[serde(default, skip_serializing_if = "Environment::is_empty")]
    pub(super) secrets: Environment,
    /// The caller's values, where the task has others.
    tool_env: Vec<(String, Option<OsText>)>,
    /// For a gang: the snapshot and the home as they are on the head.
    on_head: Option<(Option<OsText>, Option<OsText>)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub source: Source,
    pub destination: OsText,
    pub mode: StorageMode,
    pub read_only: bool,
    pub tuning: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// `within` is made if need be, and so is `top` if it is a lasting folder.
    Folder {
        top: OsText,
        within: String,
        is_lasting: bool,
    },
    Remote(String),
}

/// A file or folder, and where the task is to see it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub source: OsText,
    pub destination: OsText,
    pub read_only: bool,
}

/// What [`prepare`](super::prepare) leaves for the task's steps.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Prepared {
    /// Outer ones first.
    pub binds: Vec<Bind>,
    /// Whether links stand in for the binds.
    pub uses_links: bool,
}

impl MountPlan {
    pub(super) fn of(launching: &mut Launching<'_>, settings: &Mounts) -> Self {
        let Launching { spec, task, id, snapshot, .. } = *launching;
        let root = settings.folders.of(spec.owner.as_ref());
        let unique = spec.provenance.as_ref().map_or("", |provenance| &provenance.unique);
        // The start of it is the time, and its end is random.
        let job = format!("job-{}-{}", id.job.id, &unique[unique.len().saturating_sub(12)..]);
        let member = format!("{job}-{}", id.job.member.unwrap_or(0));
        let place = |storage: &Storage| Place {
            source: source_of(storage, &member, &root, &settings.mapped),
            destination: storage.destination.clone(),
            mode: storage.mode,
            read_only: storage.read_only,
            tuning: storage.tuning.clone(),
        };
        let callers = |name: &str| spec.base_env.as_ref().and_then(|env| env.get(name)).map(OsText::from);
        let overridden = NOT_FOR_TOOLS.into_iter().filter(|name| task.image.is_some() && task.env.get(name).is_some());
        let is_own = |mount: &Mount| snapshot.is_some_and(|root| mount.source.as_path().starts_with(root.as_path()));
        if let Some(snapshot) = snapshot.filter(|_| task.nodes > 1) {
            launching.added_env.set(SNAPSHOT, snapshot.as_os_str());
        }
        let sources = task.storage.iter().map(|storage| format!("{} {} ", storage.source, storage.destination));
        let texts: String = sources.chain(task.mounts.iter().map(|mount| format!("{} ", mount.destination))).collect();
        let is_filled_in = |(_, value): &(&OsStr, &OsStr)| texts.contains(&*value.to_string_lossy());
        Self {
            secrets: task.secrets.iter().chain(spec.pool_secrets.iter()).filter(is_filled_in).collect(),
            is_root_public: settings.folders.is_public(spec.owner.as_ref()),
            work: work_folders(&root).join(format!("{member}-{}", id.number)).into(),
            places: task.storage.iter().map(place).collect(),
            copies: task.mounts.clone(),
            pools_copies: task.mounts.iter().take_while(|mount| spec.pool.is_some() && !is_own(mount)).count(),
            element: id.job.member.filter(|_| !spec.layout.is_pipeline()),
            is_standing: spec.controller.is_endless || spec.pool.is_some(),
            is_in_group: spec.layout == Layout::Parallel,
            hosts: hosts::of(spec),
            is_for_container: task.image.is_some(),
            needs_machines_users: scripts(task).find_map(|script| unfit_for_namespace(&script)).map(Into::into),
            tool_env: overridden.map(|name| (name.into(), callers(name))).collect(),
            on_head: (task.nodes > 1).then(|| (snapshot.cloned(), callers("HOME"))),
            root: root.into(),
            job,
        }
    }

    pub(super) fn write_to(&self, env: &mut Environment) {
        let json = serde_json::to_string(self).unwrap_or_default();
        let mut rest = json.as_str();
        for name in variables() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(limits::ARGUMENT_BYTES / 2));
            if piece.is_empty() {
                break;
            }
            env.set(name, piece);
            rest = after;
        }
    }

    /// In a step.
    pub fn read() -> Result<Self> {
        let json: String = variables().map_while(|name| std::env::var(name).ok()).collect();
        require(!json.is_empty(), || "only a job's worker runs this step".into())?;
        let mut plan: Self = serde_json::from_str(&json).doing("read the step's plan")?;
        let Some((snapshot, home)) = plan.on_head.take() else { return Ok(plan) };
        let here = [(snapshot, SNAPSHOT), (home, "HOME")].map(|(head, name)| head.zip(std::env::var_os(name)));
        let mut paths = vec![&mut plan.root, &mut plan.work];
        for Place { source, destination, .. } in &mut plan.places {
            paths.push(destination);
            paths.extend(if let Source::Folder { top, is_lasting: true, .. } = source { Some(top) } else { None });
        }
        paths.extend(plan.copies.iter_mut().flat_map(|copy| [&mut copy.source, &mut copy.destination]));
        for path in paths {
            let moved = |(head, own): &(OsText, _)| {
                Some(Path::new(own).join(path.as_path().strip_prefix(head.as_path()).ok()?))
            };
            if let Some(moved) = here.iter().flatten().find_map(moved) {
                *path = moved.components().collect::<PathBuf>().into();
            }
        }
        // Nodes may share a disk.
        let rank = std::env::var("SKYPILOT_NODE_RANK").unwrap_or_default();
        plan.work = OsText::from_bytes([plan.work.as_bytes(), b"-", rank.as_bytes()].concat());
        Ok(plan)
    }

    pub fn in_work(&self, name: impl AsRef<Path>) -> PathBuf {
        self.work.as_path().join(name)
    }

    pub fn prepared(&self) -> Result<Prepared> {
        read_json(&self.in_work(PREPARED))
    }

    /// A program that serves the task, with the user's credentials.
    pub fn tool(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).current_dir("/");
        for (name, value) in &self.tool_env {
            match value {
                Some(value) => command.env(name, value.as_os_str()),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// A variable as such a program has it.
    pub fn tool_variable(&self, name: &str) -> Option<OsText> {
        let callers = self.tool_env.iter().find(|(other, _)| other == name).map(|(_, value)| value.clone());
        callers.unwrap_or_else(|| std::env::var_os(name).map(Into::into)).filter(|value| !value.as_bytes().is_empty())
    }

    pub fn mounts_buckets(&self) -> bool {
        let is_bucket = |source: &Source| matches!(source, Source::Remote(url) if !super::remote::is_web_file(url));
        self.places.iter().any(|place| place.mode != StorageMode::Copy && is_bucket(&place.source))
    }

    pub(super) fn written_buckets(&self) -> Option<String> {
        let written = self.places.iter().filter(|place| place.mode != StorageMode::Copy && !place.read_only);
        let urls = written.filter_map(|place| if let Source::Remote(url) = &place.source { Some(url) } else { None });
        let urls: Vec<String> = urls.map(|url| self.masked(super::remote::shown(url))).collect();
        (!urls.is_empty()).then(|| crate::model::text::shorten(&urls.join(", "), 200).into())
    }
}

fn variables() -> impl Iterator<Item = String> {
    [VARIABLE.into()].into_iter().chain((1..).map(|number| format!("{VARIABLE}_{number}")))
}

pub fn work_folders(root: &Path) -> PathBuf {
    root.join(".work")
}

pub fn from_variable<T: DeserializeOwned>(name: &str) -> Result<T> {
    let json = std::env::var_os(name).ok_or_else(|| Error::invalid("only a job's worker runs this step"))?;
    serde_json::from_slice(json.as_encoded_bytes()).doing("read the step's plan")
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let action = format!("read {}", path.display());
    serde_json::from_slice(&std::fs::read(path).doing(&action)?).doing(&action)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let action = format!("write {}", path.display());
    std::fs::write(path, serde_json::to_vec(value).doing(&action)?).doing(&action)
}

/// The task's environment, without what was meant for headlet's steps.
pub fn tasks_environment() -> Environment {
    std::env::vars_os()
        .filter(|(name, _)| !name.as_encoded_bytes().starts_with(VARIABLE.as_bytes()) && name != SNAPSHOT)
        .collect()
}

/// The folder that the longest of these sources stands for, and the rest of the path.
pub(super) fn mapping<'a>(source: &'a str, mapped: &'a [(String, PathBuf)]) -> Option<(&'a Path, &'a str)> {
    let matches = mapped.iter().filter_map(|(from, to)| {
        let rest = source.strip_prefix(from.trim_end_matches('/'))?;
        (rest.is_empty() || rest.starts_with('/')).then_some((to.as_path(), rest.trim_matches('/')))
    });
    matches.min_by_key(|(_, rest)| rest.len())
}

fn source_of(storage: &Storage, member: &str, root: &Path, mapped: &[(String, PathBuf)]) -> Source {
    if let Some((folder, within)) = mapping(&storage.source, mapped) {
        return Source::Folder { top: folder.into(), within: within.into(), is_lasting: false };
    }
    if storage.is_remote() {
        return Source::Remote(storage.source.clone());
    }
    let (name, within) = storage.source.split_once('/').unwrap_or((&storage.source, ""));
    let name = match name {
        "" => format!("{member}-{}", super::folders::name_after(storage.destination.as_path())),
        name => name.into(),
    };
    Source::Folder { top: root.join(name).into(), within: within.trim_matches('/').into(), is_lasting: true }
}

pub(super) fn scripts(task: &TaskSpec) -> impl Iterator<Item = String> {
    let run = task.run.as_ref().map(task_spec::Command::to_string);
    task.setup.iter().map(ToString::to_string).chain(run)
}

fn unfit_for_namespace(script: &str) -> Option<&'static str> {
    let code = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    if code.clone().any(|line| line.contains("git@")) {
        return Some("ssh");
    }
    let mut words = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)));
    words.find_map(|word| NEEDS_MACHINES_USERS.into_iter().find(|&program| program == word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_mapping_of_whole_names_wins() {
        let mapped = [("s3://data/".to_string(), PathBuf::from("/a")), ("s3://data/big".into(), "/b".into())];
        assert_eq!(mapping("s3://data", &mapped), Some((Path::new("/a"), "")));
        assert_eq!(mapping("s3://data/bigger/", &mapped), Some((Path::new("/a"), "bigger")));
        assert_eq!(mapping("s3://data/big/x/y", &mapped), Some((Path::new("/b"), "x/y")));
        assert_eq!(mapping("s3://database", &mapped), None);
    }

    #[test]
    fn a_program_counts_only_as_a_word_of_code() {
        assert_eq!(unfit_for_namespace("cd x && sudo apt install y"), Some("sudo"));
        assert_eq!(unfit_for_namespace("/usr/bin/ssh host"), Some("ssh"));
        assert_eq!(unfit_for_namespace("git clone git@host:code"), Some("ssh"));
        assert_eq!(unfit_for_namespace("  # sudo is not needed\npython sudoku.py --no-sudo"), None);
    }
}
