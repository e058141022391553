//! The writes in an rclone cache that have yet to reach the bucket.
//!
//! rclone keeps each file in `vfs/`, and a note on it at the same path in `vfsMeta/`. Both outlast the process.

use std::fs::{File, Metadata};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::versions::FileVersion;

const GIB: u64 = 1 << 30;

/// How much a cache may hold, and how much of its disk all caches leave free. Only what has been sent can be dropped.
pub fn limits(free: u64) -> (u64, u64) {
    let most = (free / 4).clamp(1 << 20, 10 * GIB);
    (most, most.max(GIB))
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Note {
    pub dirty: bool,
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
    /// The bucket's file as the mount last saw it.
    pub fn base(&self) -> Option<FileVersion> {
        FileVersion::of_fingerprint(&self.fingerprint)
    }

    /// Whether the file, which has this size, may replace the bucket's.
    ///
    /// The note is brought up to date when the file is closed, and rclone has then fetched the parts that it lacked.
    fn is_whole(&self, size: u64) -> bool {
        let covers_all = |range: &Range| range.pos == 0 && range.size >= size;
        self.fingerprint.is_empty() || (self.size == size && (size == 0 || self.rs.iter().flatten().any(covers_all)))
    }
}

/// rclone rewrites a note in place and moves it with its file, so an open one tells what became of that file.
pub struct OpenNote {
    file: File,
    notes: PathBuf,
    first_path: PathBuf,
}

impl OpenNote {
    pub fn of(cache: &Path, root: &Path, name: &str) -> io::Result<Self> {
        let notes = cache.join("vfsMeta").join(root).canonicalize()?;
        let first_path = notes.join(name);
        Ok(Self { file: File::open(&first_path)?, notes, first_path })
    }

    pub fn read(&self) -> Option<Note> {
        (&self.file).rewind().ok()?;
        serde_json::from_reader(io::BufReader::new(&self.file)).ok()
    }

    /// The job has deleted the file, or the cache has dropped it.
    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() == 0)
    }

    /// The file's last name.
    pub fn name(&self) -> Option<String> {
        let path = std::fs::read_link(format!("/proc/self/fd/{}", self.file.as_raw_fd())).ok()?;
        let name = path.strip_prefix(&self.notes).ok()?.to_str()?;
        Some(name.strip_suffix(" (deleted)").filter(|_| self.is_removed()).unwrap_or(name).into())
    }

    /// Whether the cache has a file, this or another, under its first name.
    pub fn is_name_in_use(&self) -> bool {
        self.first_path.exists()
    }
}

pub fn file(cache: &Path, root: &Path, name: impl AsRef<Path>) -> PathBuf {
    cache.join("vfs").join(root).join(name)
}

#[derive(Debug)]
pub struct Unsent {
    pub file: PathBuf,
    /// Its path below the mount.
    pub name: PathBuf,
    pub is_whole: bool,
    pub base: Option<FileVersion>,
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
        let file = file(cache, root, path);
        let Some(about) = file.metadata().ok().filter(Metadata::is_file) else { continue };
        // A note that is cut off, as by a full disk, says nothing of its file.
        let note = std::fs::read(entry.path()).ok().and_then(|json| serde_json::from_slice::<Note>(&json).ok());
        if note.as_ref().is_none_or(|note| note.dirty) {
            let is_whole = note.as_ref().is_some_and(|note| note.is_whole(about.len()));
            found.push(Unsent { file, name: path.into(), is_whole, base: note.and_then(|note| note.base()) });
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_takes_a_part_of_what_is_free() {
        assert_eq!([limits(1000 * GIB), limits(2 * GIB)], [(10 * GIB, 10 * GIB), (GIB / 2, GIB)]);
        assert_ne!(limits(0).0, 0, "rclone takes 0 for no limit");
    }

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
