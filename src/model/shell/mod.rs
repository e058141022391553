//! The command lines that run a script under bash, with or without `~/.bashrc`.

mod background;
mod commands;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub use self::background::{leaves_its_work, waiting_for_its_work};
use super::environment::Environment;
use super::limits;
use super::text::OsText;

pub const SHELLS: &[&str] = &["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "busybox"];
/// A variable's copy has this before its name. [`AFTER_BASHRC`] puts the copy back.
pub const KEPT_PREFIX: &str = "HEADLET_KEPT_";

/// Joins its arguments, and runs them. It is one line, so that bash's line numbers are the script's.
const JOIN_AND_RUN: &str =
    r#"IFS= builtin printf -v headlet_script %s "$@"; builtin eval "set --; unset headlet_script; $headlet_script""#;

/// Starts an interactive bash, since only that reads `~/.bashrc` to its end. It is silenced, or it
/// would chatter about job control. Unless it sends URG, which nothing else does, the script never ran.
const AROUND_BASHRC: &str = r#"trap 'has_begun=1' URG
bash --rcfile /dev/fd/9 -i -c "$2" bash "${@:3}" 9< <(printf %s "$1") 2>/dev/null
code=$?
[ "$has_begun" ] && exit $code
echo "headlet: the script did not run, because ~/.bashrc ended the shell that was to run it" >&2
exit $((code ? code : 1))"#;

/// Reads `~/.bashrc` with `exec` and `exit` disarmed, since it may hand a session to zsh or tmux.
/// Then loads conda's functions, and exports them so that a script which the task starts has them too.
const READ_BASHRC: &str = r#"exec 9<&-
exec() { ((BASH_SUBSHELL == 0)) || builtin exec "$@"; }
exit() { ((BASH_SUBSHELL == 0)) || builtin exit "$@"; }
[ ! -f ~/.bashrc ] || . ~/.bashrc
unset -f exec exit
trap - EXIT
set +euC +o pipefail
if [ "$CONDA_EXE" ] || type conda >/dev/null; then
  headlet_conda=${CONDA_EXE%/*/*}
  set -a; . "${headlet_conda:-$(conda info --base)}/etc/profile.d/conda.sh" >/dev/null; set +a
  unset headlet_conda
fi"#;

/// Runs in a subshell, because an interactive bash ignores TERM. A TERM that came while `.bashrc` was
/// being read ended only the outer shell, and then the `kill` fails. It restores what `.bashrc` may
/// not change: the snapshot's code, the caller's Python environment, each kept variable, and the directory.
const AFTER_BASHRC: [&str; 6] = [
    "builtin kill -URG $PPID 2>/dev/null || exit 143",
    r#"[ -z "$HEADLET_COPIED_PATH" ] || { PATH=$HEADLET_COPIED_PATH:$PATH; unset HEADLET_COPIED_PATH; }"#,
    r#"[ -z "$HEADLET_PYTHON_HOOK" ] || { export PYTHONPATH=$HEADLET_PYTHON_HOOK${PYTHONPATH:+:$PYTHONPATH}; unset HEADLET_PYTHON_HOOK; }"#,
    r#"[ -z "$HEADLET_ACTIVE_PATH" ] || { PATH=$HEADLET_ACTIVE_PATH:$PATH; unset VIRTUAL_ENV HEADLET_ACTIVE_PATH; }"#,
    r#"for kept in ${!HEADLET_KEPT_@}; do export "${kept#HEADLET_KEPT_}=${!kept}"; unset $kept; done; unset kept"#,
    r#"builtin cd -- "$PWD" || exit"#,
];

pub fn plain(script: &OsText) -> Vec<OsText> {
    if script.as_bytes().len() <= limits::ARGUMENT_BYTES {
        return vec!["bash".into(), "-c".into(), script.clone()];
    }
    ["bash", "-c", JOIN_AND_RUN, "bash"].map(OsText::from).into_iter().chain(pieces(script)).collect()
}

/// The environment must have been through [`guarded_from_bashrc`].
pub fn after_bashrc(script: &OsText) -> Vec<OsText> {
    let inner = format!("( {}; {JOIN_AND_RUN} ) 2>&1", AFTER_BASHRC.join("; "));
    let shells = ["bash", "-c", AROUND_BASHRC, "bash", READ_BASHRC, &inner].map(OsText::from);
    shells.into_iter().chain(pieces(script)).collect()
}

/// The script in what [`plain`] or [`after_bashrc`] made.
pub fn script_in(argv: &[OsText]) -> Option<Vec<u8>> {
    let words: Vec<&[u8]> = argv.iter().map(OsText::as_bytes).collect();
    match words[..] {
        [b"bash", b"-c", script] => Some(script.into()),
        [b"bash", b"-c", first, _, ref pieces @ ..] if first == JOIN_AND_RUN.as_bytes() => Some(pieces.concat()),
        [b"bash", b"-c", first, _, _, _, ref pieces @ ..] if first == AROUND_BASHRC.as_bytes() => Some(pieces.concat()),
        _ => None,
    }
}

/// Cuts a script into arguments of a size that Linux takes, and between characters where it is UTF-8.
fn pieces(script: &OsText) -> Vec<OsText> {
    let mut pieces = Vec::new();
    let mut rest = script.as_bytes();
    while rest.len() > limits::ARGUMENT_BYTES {
        let begins_character = |&at: &usize| rest[at] & 0xC0 != 0x80;
        let cut = (0..=limits::ARGUMENT_BYTES).rev().take(4).find(begins_character).unwrap_or(limits::ARGUMENT_BYTES);
        pieces.push(OsText::from_bytes(rest[..cut].into()));
        rest = &rest[cut..];
    }
    pieces.push(OsText::from_bytes(rest.into()));
    pieces
}

/// Adds what puts these variables, and the caller's active Python environment, back after `~/.bashrc`.
pub fn guarded_from_bashrc<'a>(env: &'a Environment, names: impl Iterator<Item = &'a OsStr>) -> Environment {
    let mut names: Vec<&OsStr> = names.collect();
    let mut added = Environment::default();
    if let Some(active) = std::env::join_paths(active_folders(env)).ok().filter(|active| !active.is_empty()) {
        let describes_it = |name: &&OsStr| *name == "VIRTUAL_ENV" || name.as_encoded_bytes().starts_with(b"CONDA_");
        names.extend(env.iter().map(|(name, _)| name).filter(describes_it));
        added.set("HEADLET_ACTIVE_PATH", active);
    }
    let values = env.by_name();
    let copies =
        names.into_iter().filter_map(|name| Some((format!("{KEPT_PREFIX}{}", name.display()), *values.get(name)?)));
    env.overlaid(&added.overlaid(&copies.collect()))
}

/// The folders on the `PATH` that belong to an active venv or conda environment. conda's `base` is
/// active in every shell by default, so it is nobody's choice, and `.bashrc` may choose another.
fn active_folders(env: &Environment) -> Vec<PathBuf> {
    let conda = env.get("CONDA_PREFIX").filter(|_| env.get("CONDA_DEFAULT_ENV").is_none_or(|name| name != "base"));
    let roots = [env.get("VIRTUAL_ENV"), conda].into_iter().flatten();
    let folders: Vec<PathBuf> = roots.map(|root| Path::new(root).join("bin")).collect();
    std::env::split_paths(env.get("PATH").unwrap_or_default()).filter(|folder| folders.contains(folder)).collect()
}
