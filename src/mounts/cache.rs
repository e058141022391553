//! The writes in an rclone cache that have yet to reach the bucket.
//!
//! rclone keeps each file in `vfs/`, and a note on it at the same path in `vfsMeta/`. Both outlast the process.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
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
    /// Whether the file, which has this size, may replace the bucket's.
    ///
    /// The note is brought up to date when the file is closed, and rclone has then fetched the parts that it lacked.
    fn is_whole(&self, size: u64) -> bool {
        let covers_all = |range: &Range| range.pos == 0 && range.size >= size;
        self.fingerprint.is_empty() || (self.size == size && (size == 0 || self.rs.iter().flatten().any(covers_all)))
    }
}

#[derive(Debug)]
pub struct Unsent {
    pub file: PathBuf,
    /// Its path below the mount.
    pub name: PathBuf,
    pub is_whole: bool,
    /// In seconds since 1970.
    pub changed: i64,
}

/// Where in the cache the mount's top is. This holds only until the mount is first used.
pub fn root(cache: &Path) -> io::Result<PathBuf> {
    let mut root = PathBuf::new();
    while let Some(entry) = std::fs::read_dir(cache.join("vfsMeta").join(&root))?.next() {
        root.push(entry?.file_name());
    }
    Ok(root)
}

pub fn unsent(cache: &Path, root: &Path) -> io::Result<Vec<Unsent>> {
    let notes = cache.join("vfsMeta").join(root);
    if !notes.try_exists()? {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    // A running rclone renames and removes files meanwhile.
    let is_gone = |error: &ignore::Error| error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
    for entry in ignore::WalkBuilder::new(&notes).standard_filters(false).build() {
        let entry = match entry {
            Err(error) if is_gone(&error) => continue,
            entry => entry.map_err(io::Error::other)?,
        };
        let Ok(path) = entry.path().strip_prefix(&notes) else { continue };
        let file = cache.join("vfs").join(root).join(path);
        let Some(about) = file.metadata().ok().filter(Metadata::is_file) else { continue };
        // A note that is cut off, as by a full disk, says nothing of its file.
        let note = std::fs::read(entry.path()).ok().and_then(|json| serde_json::from_slice::<Note>(&json).ok());
        if note.as_ref().is_none_or(|note| note.dirty) {
            let is_whole = note.is_some_and(|note| note.is_whole(about.len()));
            found.push(Unsent { file, name: path.into(), is_whole, changed: about.ctime() });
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
            ("open", r#"{"Size":0,"Rs":null,"Fingerprint":"5,x","Dirty":true}"#),
            ("sent", r#"{"Size":9,"Rs":[{"Pos":0,"Size":9}],"Fingerprint":"9,x","Dirty":false}"#),
        ] {
            for (kind, text) in [("vfs", "nine long"), ("vfsMeta", note)] {
                let folder = cache.path().join(kind).join(":s3{x}/bucket/path/in");
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(folder.join(name), text).unwrap();
            }
        }
        let found = unsent(cache.path(), Path::new(":s3{x}/bucket/path")).unwrap();
        let mut found: Vec<_> = found.iter().map(|file| (file.name.to_str().unwrap(), file.is_whole)).collect();
        found.sort();
        assert_eq!(
            found,
            [("in/appended", false), ("in/cut-off", false), ("in/fetched", true), ("in/new", true), ("in/open", false)]
        );
    }
}
