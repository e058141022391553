//! The writes in an rclone cache that have yet to reach the bucket.
//!
//! rclone keeps each file in `vfs/`, and a note on it at the same path in `vfsMeta/`. Both outlast the process.

use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Note {
    dirty: bool,
    size: u64,
    /// The parts that are on the disk.
    rs: Option<Vec<Range>>,
    /// Of the bucket's file, if there is one.
    fingerprint: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Range {
    pos: u64,
    size: u64,
}

impl Note {
    /// A change to part of a file is whole only once rclone has fetched the rest.
    fn is_whole(&self) -> bool {
        let covers_all = |range: &Range| range.pos == 0 && range.size >= self.size;
        self.fingerprint.is_empty() || self.size == 0 || self.rs.iter().flatten().any(covers_all)
    }
}

#[derive(Debug)]
pub struct Unsent {
    pub file: PathBuf,
    /// Its path below the mount.
    pub name: PathBuf,
    pub is_whole: bool,
}

/// `root` is the path that was mounted, within its backend.
pub fn unsent(cache: &Path, root: &str) -> io::Result<Vec<Unsent>> {
    let notes = cache.join("vfsMeta");
    if !notes.try_exists()? {
        return Ok(Vec::new());
    }
    // The first folder is the backend's.
    let depth = 1 + root.split('/').filter(|part| !part.is_empty()).count();
    let mut found = Vec::new();
    // A running rclone renames and removes files meanwhile.
    let is_gone = |error: &ignore::Error| error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
    for entry in ignore::WalkBuilder::new(&notes).standard_filters(false).build() {
        let entry = match entry {
            Err(error) if is_gone(&error) => continue,
            entry => entry.map_err(io::Error::other)?,
        };
        let Ok(path) = entry.path().strip_prefix(&notes) else { continue };
        let file = cache.join("vfs").join(path);
        if !file.is_file() {
            continue;
        }
        // A note that is cut off, as by a full disk, says nothing of its file.
        let note = std::fs::read(entry.path()).ok().and_then(|json| serde_json::from_slice::<Note>(&json).ok());
        if note.as_ref().is_none_or(|note| note.dirty) {
            let is_whole = note.is_some_and(|note| note.is_whole());
            found.push(Unsent { file, name: path.components().skip(depth).collect(), is_whole });
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_gaps_is_never_taken_for_whole() {
        let cache = tempfile::tempdir().unwrap();
        for (name, note) in [
            ("appended", r#"{"Size":9,"Rs":[{"Pos":5,"Size":4}],"Fingerprint":"5,x","Dirty":true}"#),
            ("cut-off", r#"{"Size":9,"#),
            ("fetched", r#"{"Size":9,"Rs":[{"Pos":0,"Size":9}],"Fingerprint":"5,x","Dirty":true}"#),
            ("new", r#"{"Size":0,"Rs":null,"Fingerprint":"","Dirty":true}"#),
            ("sent", r#"{"Size":9,"Rs":[{"Pos":0,"Size":9}],"Fingerprint":"9,x","Dirty":false}"#),
        ] {
            for (kind, text) in [("vfs", "data"), ("vfsMeta", note)] {
                let folder = cache.path().join(kind).join(":s3{x}/bucket/path/in");
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(folder.join(name), text).unwrap();
            }
        }
        let found = unsent(cache.path(), "bucket/path").unwrap();
        let mut found: Vec<_> = found.iter().map(|file| (file.name.to_str().unwrap(), file.is_whole)).collect();
        found.sort();
        assert_eq!(found, [("in/appended", false), ("in/cut-off", false), ("in/fetched", true), ("in/new", true)]);
    }
}
