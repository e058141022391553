//! Workdirs that come from a git repository.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::error::{Doing, Error, Result};
use crate::model::text::{printable, shorten};

/// Clones into `target`, at a branch, tag or commit if one is given.
pub fn clone(url: &str, reference: Option<&str>, target: &Path) -> Result<()> {
    if let Some(odd) = reference.filter(|name| name.is_empty() || name.starts_with('-')) {
        return Err(Error::invalid(format_args!("{odd:?} is not a git ref; name a branch, tag or commit")));
    }
    let credentials = credentials(url);
    let hide = |text: &str| credentials.map_or_else(|| text.into(), |secret| text.replace(secret, ""));
    let run = |command: &mut Command| {
        let output = command.output().doing("run git for the workdir")?;
        if output.status.success() {
            return Ok(());
        }
        let said = hide(&String::from_utf8_lossy(&output.stderr)).split_whitespace().collect::<Vec<_>>().join(" ");
        let (url, said) = (hide(url), shorten(&said, 400));
        Err(Error::invalid(printable(&format!("cannot get the workdir from {url} ({said}); check its url and ref"))))
    };
    run(git().args(["clone", "--quiet"]).args(reference.map(|_| "--no-checkout")).args(["--", url]).arg(target))?;
    if let Some(reference) = reference {
        run(git().current_dir(target).args(["checkout", "--quiet", reference, "--"]))?;
    }
    if credentials.is_some() {
        // The copy outlives the job, and its secrets must not.
        run(git().current_dir(target).args(["remote", "set-url", "origin", &hide(url)]))?;
    }
    Ok(())
}

/// The `user:token@` of a web address.
pub fn credentials(url: &str) -> Option<&str> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    rest.get(..=rest.split('/').next()?.rfind('@')?)
}

/// Nobody is there to answer a prompt.
fn git() -> Command {
    let mut command = Command::new("git");
    command.stdin(Stdio::null());
    command.envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_ASKPASS", ""), ("GCM_INTERACTIVE", "never")]);
    if env::var_os("GIT_SSH_COMMAND").is_none() && env::var_os("GIT_SSH").is_none() {
        command.env("GIT_SSH_COMMAND", "ssh -o BatchMode=yes");
    }
    // An agent that was started from a git hook inherits that repository's whereabouts.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(name);
    }
    command
}
