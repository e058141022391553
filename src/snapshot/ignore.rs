//! Which files stay behind. SkyPilot hands ignore files to rsync, so they do not mean what they
//! mean to git: `!` brings nothing back, and `a/b` matches at any depth.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use super::pattern::Pattern;
use crate::error::{Doing, Result};

/// The rules in force in one directory.
#[derive(Clone)]
pub struct Ignore {
    file_name: &'static str,
    /// The patterns of each file from the top down, with the length of its directory's path.
    levels: Vec<(usize, Rc<[Pattern]>)>,
}

impl Ignore {
    /// A `.skyignore` at the top replaces all of git's files.
    pub fn at_top(source: &Path) -> Result<Self> {
        if source.join(".skyignore").exists() {
            return Ok(Self { file_name: ".skyignore", levels: Vec::new() });
        }
        Ok(Self { file_name: ".gitignore", levels: vec![(0, read(&source.join(".git/info/exclude"))?)] })
    }

    /// Adds the rules of `directory`, which is relative to `source`.
    pub fn entering(mut self, source: &Path, directory: &Path) -> Result<Self> {
        let patterns = read(&source.join(directory).join(self.file_name))?;
        if !patterns.is_empty() {
            let length = directory.as_os_str().as_bytes().len();
            self.levels.push((length + usize::from(length > 0), patterns));
        }
        Ok(self)
    }

    /// `path` is relative to the source.
    pub fn excludes(&self, path: &[u8], is_directory: bool) -> bool {
        (self.levels.iter()).any(|(base, patterns)| patterns.iter().any(|one| one.matches(path, *base, is_directory)))
    }
}

fn read(file: &Path) -> Result<Rc<[Pattern]>> {
    if !file.is_file() {
        return Ok(Rc::default());
    }
    let text = fs::read(file).doing(format_args!("read {file:?}"))?;
    let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).split(|byte| b"\r\n".contains(byte));
    Ok(lines.filter(|line| !matches!(line, [] | [b'#' | b';', ..])).filter_map(Pattern::new).collect())
}
