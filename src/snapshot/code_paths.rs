//! Finds where a task names the project's code by a path that would lead past its snapshot.
//!
//! Other paths stay as they are: they may name data that was left out, or where an output should go.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::environment::Environment;
use crate::model::redirects::{self, Redirects, SEARCH_PATHS};
use crate::model::sweep::script::{self, Quoting};
use crate::model::task_spec::{Command, TaskSpec};
use crate::model::text::OsText;

/// The folder of a snapshot that holds its `sitecustomize`.
pub const PYTHON_HOOK: &str = "python";
const CODE_SUFFIXES: [&str; 14] =
    ["py", "sh", "bash", "zsh", "R", "r", "jl", "js", "mjs", "ts", "rb", "pl", "lua", "jar"];
/// In a script, each of these ends a path that is not in quotes.
const SEPARATORS: &[u8] = b" \t\n\"'`;&|()<>=:";

/// `sources` pairs each directory that was copied with its copy's name in `root`.
pub fn write_python_hook(root: &Path, sources: &[(OsText, OsText)]) -> io::Result<()> {
    let folder = root.join(PYTHON_HOOK);
    let names: Vec<&[u8]> = sources.iter().flat_map(|(source, copy)| [source.as_bytes(), copy.as_bytes()]).collect();
    fs::create_dir(&folder)?;
    fs::write(folder.join("sources"), names.join(&0))?;
    fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))
}

/// What one task names, to be looked up with its user's rights.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodePaths {
    source: OsText,
    copy: OsText,
    home: Option<OsText>,
    folders: Vec<OsText>,
    /// Each with whether a shell reads it.
    texts: Vec<(OsText, bool)>,
    /// The first text is the program to run.
    has_program: bool,
}

impl CodePaths {
    pub fn of(task: &TaskSpec, inherited: &Environment, source: OsText, copy: OsText) -> Self {
        let values = SEARCH_PATHS.into_iter().flat_map(|name| [inherited.get(name), task.env.get(name)]).flatten();
        let folders: BTreeSet<&[u8]> = values.flat_map(redirects::entries).collect();
        let argv = if let Some(Command::Argv(argv)) = &task.run { &argv[..] } else { &[] };
        let script = script::among(argv).map(|(at, _)| at);
        let is_script = (0..).map(|at| at >= argv.len() || Some(at) == script);
        Self {
            source,
            copy,
            home: inherited.get("HOME").map(Into::into),
            folders: folders.into_iter().map(|folder| OsText::from_bytes(folder.into())).collect(),
            texts: redirects::texts_of(&mut task.clone()).map(|text| text.clone()).zip(is_script).collect(),
            has_program: !argv.is_empty(),
        }
    }

    /// Python's hook, and then a replacement for each folder and each text. This blocks.
    pub fn look_up(&self) -> Vec<Option<OsText>> {
        let hook = Some(self.copy.as_path().with_file_name(PYTHON_HOOK)).filter(|hook| hook.exists());
        let folders = self.folders.iter().map(|folder| self.copy_of(folder.as_path()));
        let texts = self.texts.iter().enumerate().map(|(at, (text, is_script))| match is_script {
            true => self.script(text.as_bytes()),
            false if at == 0 && self.has_program => self.program(text.as_path()).map(Into::into),
            false => self.argument(text.as_bytes()),
        });
        [hook].into_iter().chain(folders).map(|path| path.map(Into::into)).chain(texts).collect()
    }

    /// Puts the answers of [`look_up`](Self::look_up) beside what they replace.
    pub fn redirects(self, answers: &mut impl Iterator<Item = Option<OsText>>) -> Redirects {
        let python_hook = answers.next().flatten();
        let mut paired = |original| Some((original, answers.next()??));
        let folders = self.folders.into_iter().filter_map(&mut paired).collect();
        let texts = self.texts.into_iter().filter_map(|(text, _)| paired(text)).collect();
        Redirects { folders, texts, python_hook }
    }

    /// The copy of what an absolute path names. An environment is used where it is, since it cannot be moved.
    fn copy_of(&self, path: &Path) -> Option<PathBuf> {
        let source = self.source.as_path().canonicalize().ok().filter(|_| path.is_absolute())?;
        // A link in the project keeps its name, and one from outside counts if it leads into it.
        let by_name = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let real = by_name().into_iter().chain(path.canonicalize()).find(|real| real.starts_with(&source))?;
        let is_environment = |folder: &Path| folder.join("pyvenv.cfg").exists() || folder.join("conda-meta").exists();
        if real.ancestors().take_while(|folder| *folder != source).any(is_environment) {
            return None;
        }
        let copy: PathBuf = self.copy.as_path().iter().chain(real.strip_prefix(&source).ok()?).collect();
        copy.exists().then_some(copy)
    }

    /// A program that was left out, such as `.venv/bin/python`, is run from where it is.
    fn program(&self, path: &Path) -> Option<PathBuf> {
        if path.is_absolute() {
            return self.copy_of(path);
        }
        let original = self.source.as_path().join(path);
        let is_left_out = path.iter().count() > 1 && !self.copy.as_path().join(path).exists() && original.exists();
        is_left_out.then_some(original)
    }

    /// A path to code, alone or after `--option=`, or a search path after its name, as `env` takes it.
    fn argument(&self, word: &[u8]) -> Option<OsText> {
        let value =
            word.iter().position(|&byte| byte == b'=').filter(|_| !word.starts_with(b"/")).map_or(0, |at| at + 1);
        let (name, value) = word.split_at(value);
        let copy = |path| {
            self.code(path, sets_search_path(name)).map(|(copy, open)| [copy.as_os_str().as_bytes(), open].concat())
        };
        let paths = value.split(|&byte| byte == b':' && sets_search_path(name));
        let replaced: Vec<_> = paths.map(|path| copy(path).unwrap_or_else(|| path.into())).collect();
        Some(OsText::from_bytes([name, &replaced.join(&b':')].concat())).filter(|new| new.as_bytes() != word)
    }

    /// The script with each path to code replaced that it spells out, if there is one.
    fn script(&self, script: &[u8]) -> Option<OsText> {
        let mut replaced = Vec::new();
        let quoting = script::quoting(script, true);
        let (mut at, mut word) = (0, 0);
        while let Some(&byte) = script.get(at) {
            let is_searched = sets_search_path(&script[word..at]);
            // Elsewhere than in a list, a path after a colon is another machine's.
            let may_begin_path =
                script[..at].last().is_none_or(|&last| SEPARATORS.contains(&last) && (last != b':' || is_searched));
            let found = may_begin_path.then(|| self.path_at(&script[at..], quoting[at], is_searched));
            if let Some((length, copy)) = found.flatten() {
                replaced.extend(copy);
                at += length;
                continue;
            }
            if b" \t\n;(".contains(&byte) {
                word = at + 1;
            }
            replaced.push(byte);
            at += 1;
        }
        (replaced != script).then(|| OsText::from_bytes(replaced))
    }

    /// The length of the path that `rest` begins with and what replaces it, if it leads to code that was copied.
    fn path_at(&self, rest: &[u8], quoting: Quoting, is_searched: bool) -> Option<(usize, Vec<u8>)> {
        let homes = [&b"~/"[..], b"$HOME/", b"${HOME}/"];
        let home = homes.into_iter().find(|home| rest.starts_with(home)).zip(self.home.as_ref());
        home.map(drop).or(rest.starts_with(b"/").then_some(()))?;
        let bare = rest.iter().position(|byte| SEPARATORS.contains(byte)).unwrap_or(rest.len());
        let quoted = mark_of(quoting).and_then(|quote| rest.iter().position(|&byte| byte == quote || byte == b':'));
        quoted.into_iter().chain([bare]).find_map(|length| {
            let path = match home {
                Some((spelling, home)) => [home.as_bytes(), b"/", &rest[spelling.len()..length]].concat(),
                None => rest[..length].into(),
            };
            let (copy, open) = self.code(&path, is_searched)?;
            Some((length, [&within_quotes(copy.as_os_str().as_bytes(), quoting)?[..], open].concat()))
        })
    }

    /// The copy of a path to code. Of one such as `/project/{model}.py`, it is the folder's, with the open part.
    fn code<'a>(&self, path: &'a [u8], is_searched: bool) -> Option<(PathBuf, &'a [u8])> {
        let as_path = |bytes| Path::new(OsStr::from_bytes(bytes));
        let Some(variable) = path.iter().position(|byte| b"{$".contains(byte)) else {
            return Some((self.copy_of(as_path(path)).filter(|copy| is_searched || is_code(copy))?, &[]));
        };
        let (folder, open) = path.split_at(path[..variable].iter().rposition(|&byte| byte == b'/')?);
        let is_one_script = has_code_suffix(as_path(open)) && !open.contains(&b' ');
        Some((self.copy_of(as_path(folder)).filter(|_| is_one_script)?, open))
    }
}

fn sets_search_path(word: &[u8]) -> bool {
    SEARCH_PATHS.iter().any(|name| word.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"=")))
}

fn has_code_suffix(file: &Path) -> bool {
    file.extension().is_some_and(|suffix| CODE_SUFFIXES.iter().any(|code| suffix == *code))
}

fn is_code(file: &Path) -> bool {
    let mut start = [0; 4];
    let mut is_program = || {
        File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && (start.starts_with(b"#!") || start == *b"\x7fELF")
    };
    file.is_file() && (has_code_suffix(file) || is_program())
}

fn mark_of(quoting: Quoting) -> Option<u8> {
    match quoting {
        Quoting::Single => Some(b'\''),
        Quoting::Double => Some(b'"'),
        _ => None,
    }
}

/// The path as it must be written at such a place in a script, if it can be.
fn within_quotes(path: &[u8], quoting: Quoting) -> Option<Vec<u8>> {
    if str::from_utf8(path).is_ok_and(script::is_inert) {
        return Some(path.into());
    }
    let mark = mark_of(quoting);
    let escaped = path.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
    (mark.is_some() || quoting == Quoting::Bare)
        .then(|| [mark.as_slice(), b"'", &escaped, b"'", mark.as_slice()].concat())
}
