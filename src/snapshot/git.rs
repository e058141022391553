//! Cloning a workdir, and what a copy needs to know of a repository.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::model::environment::Environment;
use crate::model::error::{Doing, Error, Result};
use crate::model::secrets::masked;
use crate::model::text::{printable, shorten};

/// Clones into `target`, at a branch, tag or commit if one is given.
pub fn clone(
    url: &str,
    reference: Option<&str>,
    target: &Path,
    variables: &Environment,
    secrets: &Environment,
) -> Result<()> {
    let git = || {
        let mut git = git_with(variables);
        log_in(&mut git, url);
        git
    };
    if let Some(odd) = reference.filter(|name| name.is_empty() || name.starts_with('-')) {
        return Err(Error::invalid(format_args!("{odd:?} is not a git ref; name a branch, tag or commit")));
    }
    let credentials = credentials(url);
    let hide = |text: &str| credentials.map_or_else(|| text.into(), |secret| text.replace(secret, ""));
    let url = &hide(url);
    let run = |command: &mut Command| {
        let output = command.output().doing("run git for the workdir")?;
        if output.status.success() {
            return Ok(());
        }
        let said = hide(&String::from_utf8_lossy(&output.stderr)).split_whitespace().collect::<Vec<_>>().join(" ");
        let said = masked(&said, secrets);
        let said = shorten(&said, 400);
        Err(Error::invalid(printable(&format!("cannot get the workdir from {url} ({said}); check its url and ref"))))
    };
    run(git().args(["clone", "--quiet"]).args(reference.map(|_| "--no-checkout")).args(["--", url]).arg(target))?;
    if let Some(reference) = reference {
        run(git().current_dir(target).args(["checkout", "--quiet", reference, "--"]))?;
    }
    let to_keep = masked(url, secrets);
    if to_keep != *url {
        // The copy outlives the job, and its secrets must not. Git's log of refs names the address too.
        run(git().current_dir(target).args(["remote", "set-url", "origin", &to_keep]))?;
        let _ = fs::remove_dir_all(target.join(".git/logs"));
    }
    Ok(())
}

/// Gives git the credentials in a web address by way of a variable, since anyone can read its arguments.
fn log_in(git: &mut Command, url: &str) {
    let Some((login, (scheme, rest))) = credentials(url).zip(url.split_once("://")) else { return };
    let host = rest[login.len()..].split(['/', '?']).next().unwrap_or_default();
    let login = login.trim_end_matches('@');
    let no_password = if login.contains(':') { "" } else { ":" };
    git.env("HEADLET_GIT_LOGIN", format!("url={scheme}://{login}{no_password}@{host}"));
    // The empty helper turns off the user's own, which may store what they are told.
    let helper = format!("credential.{scheme}://{host}.helper=!printenv HEADLET_GIT_LOGIN; :");
    git.args(["-c", "credential.helper=", "-c", &helper]);
}

/// The `user:token@` of a web address.
pub fn credentials(url: &str) -> Option<&str> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    rest.get(..=rest.split('/').next()?.rfind('@')?)
}

/// Where git keeps what it knows of a working tree.
pub struct GitDirectory {
    /// Has the index and `HEAD`.
    pub own: PathBuf,
    /// Has the objects and branches. It differs only for a tree made by `git worktree add`.
    pub common: PathBuf,
}

impl GitDirectory {
    /// `None` unless `tree` is the top of a working tree.
    pub fn of(tree: &Path) -> Option<Self> {
        let named_in = |file: &Path, prefix: &str| {
            let text = file.is_file().then(|| fs::read(file).ok())??;
            Some(file.with_file_name(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end())))
        };
        let entry = tree.join(".git");
        let own = named_in(&entry, "gitdir: ").unwrap_or(entry).canonicalize().ok()?;
        let common = named_in(&own.join("commondir"), "").unwrap_or_else(|| own.clone()).canonicalize().ok()?;
        own.join("HEAD").exists().then_some(Self { own, common })
    }
}

/// The files and submodules under `directory` that git tracks, or why git cannot say.
pub fn tracked(directory: &Path) -> Result<Vec<PathBuf>, String> {
    // A monitor would start a daemon, or a program that the repository names.
    let listed = git().current_dir(directory).args(["-c", "core.fsmonitor=", "ls-files", "-z"]).output();
    let output = listed.map_err(|cause| format!("it cannot be run: {cause}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("it failed").into());
    }
    let names = output.stdout.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| directory.join(OsStr::from_bytes(name))).collect())
}

/// Makes a copied git directory serve whichever tree points to it, and not the one that its settings name.
pub fn forget_tree(copy: &Path) {
    for file in ["config", "config.worktree"].map(|name| copy.join(name)).iter().filter(|file| file.is_file()) {
        // It fails if no tree is named, or if there is no git to be misled.
        let _ = git().current_dir("/").args(["config", "--file"]).arg(file).args(["--unset", "core.worktree"]).output();
    }
}

fn git() -> Command {
    git_with(&Environment::default())
}

/// Nobody is there to answer a prompt.
fn git_with(variables: &Environment) -> Command {
    let mut command = Command::new("git");
    command.envs(variables.iter());
    command.stdin(Stdio::null());
    command.envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_ASKPASS", ""), ("GCM_INTERACTIVE", "never")]);
    if ["GIT_SSH_COMMAND", "GIT_SSH"].iter().all(|name| env::var_os(name).is_none() && variables.get(name).is_none()) {
        command.env("GIT_SSH_COMMAND", "ssh -o BatchMode=yes");
    }
    // An agent that was started from a git hook inherits that repository's whereabouts.
    for name in ["GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(name);
    }
    command
}
