//! What the user is told about how a copy differs from its source.

use std::fs;
use std::path::{Path, PathBuf};

use crate::model::text::{printable, some_of};

#[derive(Default)]
pub struct Notes {
    /// Each by its name in its source, with the place that it would have had.
    ignored: Vec<(PathBuf, PathBuf)>,
    unreadable: Vec<PathBuf>,
    others: Vec<String>,
}

impl Notes {
    pub fn ignored(&mut self, name: &Path, place: PathBuf) {
        // Tools make these again by themselves.
        let is_cache = name.iter().map(|part| part.to_string_lossy()).any(|part| {
            ["__pycache__", ".DS_Store", ".ipynb_checkpoints"].contains(&&*part)
                || part.ends_with(".pyc")
                || (part.starts_with('.') && part.ends_with("_cache"))
        });
        if !is_cache {
            self.ignored.push((name.into(), place));
        }
    }

    pub fn unreadable(&mut self, path: PathBuf) {
        self.unreadable.push(path);
    }

    pub fn part_of_repository(&mut self, top: &Path) {
        self.others.push(format!(
            "the copy is of one folder of {}; if the job needs git or the other folders, copy the whole repository",
            top.display()
        ));
    }

    pub fn tracked_unknown(&mut self, directory: &Path, why: &str) {
        self.others.push(format!(
            "git cannot list the files of {} ({why}), so even a tracked file is left out if .gitignore matches it",
            directory.display()
        ));
    }

    /// Called once everything is in place, since a mount may bring what was ignored.
    pub fn into_lines(mut self) -> Vec<String> {
        let is_filled = |place: &Path| place.is_file() || fs::read_dir(place).is_ok_and(|mut all| all.next().is_some());
        self.ignored.retain(|(_, place)| !is_filled(place));
        self.ignored.sort_by_cached_key(|(name, _)| (name.components().count(), name.clone()));
        if !self.ignored.is_empty() {
            self.others.push(format!(
                "the copy leaves out what git ignores: {}; if the job needs any of it, use its full path, a mount \
                 or a .skyignore",
                some_of(self.ignored.iter().map(|(name, _)| name.display()))
            ));
        }
        if !self.unreadable.is_empty() {
            let paths = some_of(self.unreadable.iter().map(|path| path.display()));
            self.others.push(format!("the copy leaves out what you may not read: {paths}"));
        }
        self.others.iter().map(|line| printable(line).into()).collect()
    }
}
