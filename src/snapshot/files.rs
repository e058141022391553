//! What the agent does with a user's files besides copying them. A shared agent has it done as that user.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::code_paths::CodePaths;
use crate::actors::facade::Core;
use crate::actors::requests::NewRequest;
use crate::model::environment::Environment;
use crate::model::error::{Doing, Result};
use crate::model::lanes::Lane;
use crate::model::operation::OperationName;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::model::user::Account;
use crate::process::patience::Patience;
use crate::process::program::is_on_path;

const LOOK: Patience = Patience::seconds(30, "the file system of its directory, a mount's source or PATH");
const PROGRAM: Patience = Patience::seconds(20, "it");
/// The next prune goes on where this one stopped.
const REMOVAL: Patience = Patience::seconds(3600, "the file system of its snapshot");

/// Where a shared agent's snapshots are: with their user, whose space the outputs then take. Machines may share a home.
pub fn users_folder(home: &Path) -> PathBuf {
    let machine = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    home.join(".local/state/headlet-snapshots").join(machine.trim())
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileWork {
    /// Gives each path without its links, or `None`.
    Resolve(Vec<OsText>),
    List(OsText),
    /// Gives what each has become in the snapshot.
    LookUp(Vec<CodePaths>),
    /// Gives the root, unless it is kept. Its job may be long forgotten, so its age is read from its files.
    Remove {
        root: OsText,
        unchanged_for: Duration,
        dry_run: bool,
    },
    Label {
        root: OsText,
        json: String,
    },
    /// Gives those that are on this `PATH`.
    FindPrograms(Vec<OsText>, Option<OsText>),
    /// Gives what the program prints.
    Ask {
        program: String,
        arguments: Vec<String>,
        env: Environment,
    },
}

impl FileWork {
    /// This blocks.
    pub fn run(self) -> Result<Vec<Option<OsText>>> {
        Ok(match self {
            Self::Resolve(paths) => {
                paths.iter().map(|path| path.as_path().canonicalize().ok().map(Into::into)).collect()
            }
            Self::FindPrograms(names, path) => {
                let is_there = |name: &OsText| is_on_path(name.as_os_str(), path.as_ref().map(OsText::as_os_str));
                names.into_iter().filter(is_there).map(Some).collect()
            }
            Self::Ask { program, arguments, env } => {
                let mut command = Command::new(&program);
                command.args(arguments).env_clear().envs(env.iter()).current_dir("/");
                let said = PROGRAM.output(&mut command).doing(format_args!("run {program}"))?;
                vec![Some(OsText::from_bytes(said.stdout))]
            }
            Self::LookUp(tasks) => tasks.iter().flat_map(CodePaths::look_up).collect(),
            Self::List(folder) => fs::read_dir(folder.as_path())
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| Some(entry.path().into()))
                .collect(),
            Self::Label { root, json } => {
                fs::write(root.as_path().join("job.json"), json).map(|()| Vec::new()).doing("write job.json")?
            }
            Self::Remove { root, unchanged_for, .. } if has_changed_within(root.as_path(), unchanged_for) => Vec::new(),
            Self::Remove { root, dry_run: true, .. } => vec![Some(root)],
            Self::Remove { root, .. } => {
                super::remove(root.as_path()).doing(format_args!("delete {root}"))?;
                vec![Some(root)]
            }
        })
    }

    /// Those of these programs that the job's caller has.
    pub async fn find_programs<'a>(names: &[&'a str], spec: &JobSpec, core: &Core) -> Result<Vec<&'a str>> {
        let path = spec.base_env.as_ref().and_then(|env| env.get("PATH")).map(Into::into);
        let search = Self::FindPrograms(names.iter().copied().map(Into::into).collect(), path);
        let found = search.run_as(spec.owner.as_ref(), core).await?;
        Ok(names.iter().copied().filter(|&name| found.contains(&Some(name.into()))).collect())
    }

    /// What a program of the job's caller prints, with `more` beside their variables.
    pub async fn ask(
        program: &str,
        arguments: &[&str],
        more: &Environment,
        spec: &JobSpec,
        core: &Core,
    ) -> Result<String> {
        let env = spec
            .base_env
            .as_ref()
            .map_or_else(|| std::env::vars_os().collect(), |env| env.iter().collect::<Environment>());
        let arguments = arguments.iter().copied().map(Into::into).collect();
        let question = Self::Ask { program: program.into(), arguments, env: env.overlaid(more) };
        let said = question.run_as(spec.owner.as_ref(), core).await?;
        Ok(said.iter().flatten().map(|text| String::from_utf8_lossy(text.as_bytes())).collect())
    }

    pub async fn run_as(self, owner: Option<&Account>, core: &Core) -> Result<Vec<Option<OsText>>> {
        let patience = if matches!(self, Self::Remove { .. }) { REMOVAL } else { LOOK };
        let action = "use the job's files";
        if owner.is_none() {
            return patience.blocking(|| self.run()).await.doing(action)?;
        }
        let request = NewRequest::calling(OperationName::JobsFiles, Lane::Long, &self)?;
        let request = request.on_behalf_of(owner).within(patience.limit);
        // The request's own limit ends its process, but gives no answer while the kernel keeps that.
        let answer = patience.on(request.run(&core.requests)).await.doing(action)??;
        serde_json::from_str(&answer).doing("read a worker's answer")
    }
}

fn has_changed_within(root: &Path, time: Duration) -> bool {
    let entries = ignore::WalkBuilder::new(root).standard_filters(false).build().flatten();
    let mut changes = entries.filter_map(|entry| entry.metadata().ok()?.modified().ok());
    !time.is_zero() && changes.any(|changed| changed.elapsed().unwrap_or_default() < time)
}
