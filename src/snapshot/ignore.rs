//! Which files stay behind: those that `.skyignore` names, or else those that git ignores.

use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::git::{self, GitDirectory};
use super::notes::Notes;
use super::pattern::Pattern;
use crate::model::error::{Doing, Error, Result};

/// The rules in force in one directory. Every path here is absolute, and has no link above its last name.
#[derive(Clone)]
pub enum Ignore {
    /// Inside a git directory, which no pattern applies to. A bare one may hold worktrees, which stay behind.
    Repository,
    Sky(SkyRules),
    Git(GitRules),
}

/// SkyPilot hands these to rsync, so `!` brings nothing back, and `a/b` matches at any depth.
#[derive(Clone)]
pub struct SkyRules {
    top: Rc<Path>,
    /// The patterns of each file from the top down, with the length of its directory's path below `top`.
    levels: Vec<(usize, Rc<[Pattern]>)>,
}

#[derive(Clone, Default)]
pub struct GitRules {
    /// From the top down. The last that speaks of a path decides.
    levels: Vec<Rc<Gitignore>>,
    /// Tracked files and the directories above them, which no pattern leaves out.
    tracked: Rc<HashSet<PathBuf>>,
    /// The directory itself is ignored, and was entered only for its tracked files.
    is_ignored: bool,
}

impl Ignore {
    /// A `.skyignore` at the top replaces all of git's files. Those above `source` count only for a workdir:
    /// a mount is how one brings along what they leave out.
    pub fn at_top(source: &Path, is_workdir: bool, notes: &mut Notes) -> Result<Self> {
        if source.join(".skyignore").exists() {
            return Ok(Self::Sky(SkyRules { top: source.into(), levels: Vec::new() }));
        }
        let top = source.ancestors().find(|directory| GitDirectory::of(directory).is_some());
        let Some(top) = top.filter(|top| *top != source) else { return Ok(Self::Git(GitRules::default())) };
        let mut rules = GitRules::of_repository(top)?;
        let above: Vec<_> = source.ancestors().skip(1).take_while(|directory| directory.starts_with(top)).collect();
        for directory in above.into_iter().rev() {
            rules.enter(directory)?;
        }
        if !is_workdir || rules.ignores(source, true) {
            rules = GitRules::default();
        }
        rules.track(source, notes);
        if is_workdir && !rules.tracked.is_empty() {
            notes.part_of_repository(top);
        }
        Ok(Self::Git(rules))
    }

    /// Adds the rules of `directory`.
    pub fn entering(mut self, directory: &Path, notes: &mut Notes) -> Result<Self> {
        match &mut self {
            Self::Repository => {}
            Self::Sky(rules) => rules.enter(directory)?,
            Self::Git(_) if directory.ends_with(".git") => return Ok(Self::Repository),
            Self::Git(rules) => {
                // A submodule, like any repository, has only its own rules.
                if GitDirectory::of(directory).is_some() {
                    *rules = GitRules::of_repository(directory)?;
                    rules.track(directory, notes);
                }
                rules.enter(directory)?;
            }
        }
        Ok(self)
    }

    pub fn excludes(&self, path: &Path, is_directory: bool) -> bool {
        match self {
            Self::Repository => is_directory && path.join(".git").exists(),
            Self::Sky(rules) => rules.excludes(path, is_directory),
            Self::Git(rules) => {
                !path.ends_with(".git")
                    && !rules.tracked.contains(path)
                    && rules.ignores(path, is_directory)
                    && !is_module(path, is_directory)
            }
        }
    }
}

impl SkyRules {
    fn enter(&mut self, directory: &Path) -> Result<()> {
        let text = read(&directory.join(".skyignore"))?;
        let lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !matches!(line, [] | [b'#' | b';', ..]));
        let patterns: Rc<[Pattern]> = lines.filter_map(Pattern::new).collect();
        if !patterns.is_empty() {
            let length = self.below_top(directory).len();
            self.levels.push((length + usize::from(length > 0), patterns));
        }
        Ok(())
    }

    fn excludes(&self, path: &Path, is_directory: bool) -> bool {
        let path = self.below_top(path);
        (self.levels.iter()).any(|(base, patterns)| patterns.iter().any(|one| one.matches(path, *base, is_directory)))
    }

    fn below_top<'a>(&self, path: &'a Path) -> &'a [u8] {
        path.strip_prefix(&self.top).unwrap_or(path).as_os_str().as_bytes()
    }
}

impl GitRules {
    fn of_repository(top: &Path) -> Result<Self> {
        let mut rules = Self::default();
        if let Some(git) = GitDirectory::of(top) {
            rules.add(top, &git.common.join("info/exclude"))?;
        }
        Ok(rules)
    }

    fn track(&mut self, directory: &Path, notes: &mut Notes) {
        let files = git::tracked(directory).inspect_err(|why| notes.tracked_unknown(directory, why));
        let mut tracked = HashSet::new();
        for file in files.unwrap_or_default() {
            for path in file.ancestors() {
                if !tracked.insert(path.to_owned()) {
                    break;
                }
            }
        }
        self.tracked = tracked.into();
    }

    fn enter(&mut self, directory: &Path) -> Result<()> {
        self.is_ignored = self.ignores(directory, true);
        self.add(directory, &directory.join(".gitignore"))
    }

    fn add(&mut self, directory: &Path, file: &Path) -> Result<()> {
        let mut builder = GitignoreBuilder::new(directory);
        builder.allow_unclosed_class(false);
        for line in String::from_utf8_lossy(&read(file)?).lines() {
            // To git, a malformed pattern matches nothing.
            let _ = builder.add_line(None, &with_literal_braces(line));
        }
        let level = builder.build().map_err(|cause| {
            Error::invalid(format_args!("cannot use {file:?} ({cause}); correct it, or add a .skyignore"))
        })?;
        if !level.is_empty() {
            self.levels.push(level.into());
        }
        Ok(())
    }

    fn ignores(&self, path: &Path, is_directory: bool) -> bool {
        let levels = self.levels.iter().rev().filter(|level| level.path() != path);
        let mut verdicts = levels.map(|level| level.matched(path, is_directory));
        self.is_ignored || verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

/// A build leaves such parts in a Python package, as `_version.py` or an extension, and the copy needs them to import.
fn is_module(path: &Path, is_directory: bool) -> bool {
    let is_package = |folder: &Path| folder.join("__init__.py").exists();
    let is_code = path.extension().is_some_and(|suffix| suffix == "py" || suffix == "so");
    (is_code || is_directory && is_package(path)) && path.parent().is_some_and(is_package)
}

/// The library reads `{a,b}` as a choice, and git does not.
fn with_literal_braces(line: &str) -> String {
    let mut escaped = String::new();
    for character in line.chars() {
        if matches!(character, '{' | '}') && !escaped.ends_with('\\') {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// The file without its byte-order mark, or nothing if there is none.
fn read(file: &Path) -> Result<Vec<u8>> {
    if !file.is_file() {
        return Ok(Vec::new());
    }
    let text = fs::read(file).doing(format_args!("read {file:?}"))?;
    Ok(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).into())
}
