//! Noticing that the database was deleted or replaced. SQLite would go on writing to files that no one can open again.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::home::Home;

/// Each path with its inode, which cannot be reused while the database is open.
#[derive(Clone, Default)]
pub struct OpenFiles(Vec<(PathBuf, u64)>);

impl OpenFiles {
    pub fn of(home: &Home) -> Self {
        let paths = [home.database(), home.database_log()];
        Self(paths.into_iter().filter_map(|path| Some((path.clone(), path.metadata().ok()?.ino()))).collect())
    }

    /// Being unable to look proves nothing.
    pub fn are_gone(&self) -> bool {
        self.0.iter().any(|(path, inode)| match path.metadata() {
            Ok(found) => found.ino() != *inode,
            Err(error) => error.kind() == ErrorKind::NotFound,
        })
    }
}
