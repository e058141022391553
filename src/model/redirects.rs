//! What a task names by its full path and has a copy of in its snapshot. It starts with the copies in their place.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::task_spec::{Command, TaskSpec};
use super::text::OsText;

/// The variables that list folders in which to look for code.
pub const SEARCH_PATHS: [&str; 11] = [
    "PATH",
    PYTHON_PATH,
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NODE_PATH",
    "CLASSPATH",
    "PERL5LIB",
    "RUBYLIB",
    "R_LIBS",
    "JULIA_LOAD_PATH",
    "MATLABPATH",
];
const PYTHON_PATH: &str = "PYTHONPATH";
/// What goes before `PATH` and `PYTHONPATH` again once `~/.bashrc` has been read.
const COPIED_PATH: &str = "HEADLET_COPIED_PATH";
const PYTHON_HOOK: &str = "HEADLET_PYTHON_HOOK";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Redirects {
    /// Entries of search paths, each with its copy.
    pub folders: Vec<(OsText, OsText)>,
    /// Arguments and scripts, each with what replaces it.
    pub texts: Vec<(OsText, OsText)>,
    /// A folder whose `sitecustomize` does the same for editable installs.
    pub python_hook: Option<OsText>,
}

impl Redirects {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The caller's environment, as the task gets it.
    pub fn inherited(&self, mut env: Environment) -> Environment {
        if self.python_hook.is_some() && env.get(PYTHON_PATH).is_none() {
            env.set(PYTHON_PATH, "");
        }
        self.environment(&env)
    }

    /// What [`after_bashrc`](super::shell::after_bashrc) needs, since that file may name the originals.
    pub fn kept_from_bashrc(&self, env: &Environment) -> Environment {
        let path = env.get("PATH").unwrap_or_default();
        let copies: Vec<&[u8]> = entries(path).filter_map(|entry| self.copy_of(entry)).collect();
        let copies = (!copies.is_empty()).then(|| (COPIED_PATH, OsText::from_bytes(copies.join(&b':'))));
        let both: Vec<_> = copies.into_iter().chain(self.python_hook.clone().map(|hook| (PYTHON_HOOK, hook))).collect();
        env.overlaid(&both.iter().map(|(name, value)| (name, value.as_os_str())).collect())
    }

    /// Each original stays behind its copy, for what the snapshot left out.
    fn environment(&self, env: &Environment) -> Environment {
        let mut env = env.clone();
        for name in SEARCH_PATHS.into_iter().filter(|_| !self.folders.is_empty() || self.python_hook.is_some()) {
            let Some(value) = env.get(name) else { continue };
            let hook = self.python_hook.iter().filter(|_| name == PYTHON_PATH).map(OsText::as_bytes);
            // A library that is named twice would be loaded twice.
            let original = |entry, copy: Option<_>| (name != "LD_PRELOAD" || copy.is_none()).then_some(entry);
            let listed = entries(value).flat_map(|entry| [self.copy_of(entry), original(entry, self.copy_of(entry))]);
            let value = hook.chain(listed.flatten()).collect::<Vec<_>>().join(&b':');
            env.set(name, OsStr::from_bytes(&value));
        }
        env
    }

    fn copy_of(&self, folder: &[u8]) -> Option<&[u8]> {
        self.folders.iter().find(|(original, _)| original.as_bytes() == folder).map(|(_, copy)| copy.as_bytes())
    }

    /// All that may name the snapshot.
    pub fn copies_mut(&mut self) -> impl Iterator<Item = &mut OsText> {
        self.folders.iter_mut().chain(&mut self.texts).map(|(_, copy)| copy).chain(&mut self.python_hook)
    }
}

pub fn entries(search_path: &OsStr) -> impl Iterator<Item = &[u8]> {
    search_path.as_bytes().split(|&byte| byte == b':').filter(move |_| !search_path.is_empty())
}

/// A task's arguments and scripts.
pub fn texts_of(task: &mut TaskSpec) -> impl Iterator<Item = &mut OsText> {
    let run = match &mut task.run {
        Some(Command::Argv(argv)) => argv.as_mut_slice(),
        Some(Command::Shell(script)) => std::slice::from_mut(script),
        None => &mut [],
    };
    run.iter_mut().chain(&mut task.setup).chain(&mut task.cleanup)
}

pub fn applied(mut task: Cow<'_, TaskSpec>) -> Cow<'_, TaskSpec> {
    if !task.redirects.is_empty() {
        let task = task.to_mut();
        let redirects = task.redirects.clone();
        task.env = redirects.environment(&task.env);
        for text in texts_of(task) {
            if let Some((_, replacement)) = redirects.texts.iter().find(|(original, _)| original == text) {
                *text = replacement.clone();
            }
        }
    }
    task
}
