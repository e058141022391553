//! Where a link must point in a copy, to mean what it meant in the source.

use std::path::{Component, Path, PathBuf};

/// Whether `link`, in a directory that is `depth` below the top, never climbs above the top.
pub fn stays_inside(link: &Path, mut depth: usize) -> bool {
    for part in link.components() {
        match part {
            Component::Normal(_) => depth += 1,
            Component::CurDir => {}
            Component::ParentDir if depth > 0 => depth -= 1,
            _ => return false,
        }
    }
    true
}

/// `link` as an absolute path. `directory` holds it and has no links in it, so a leading `..` is its parent.
pub fn absolute(directory: &Path, link: &Path) -> PathBuf {
    let mut directory = directory;
    let mut rest = link.strip_prefix(".").unwrap_or(link);
    while let Ok(shorter) = rest.strip_prefix("..") {
        directory = directory.parent().unwrap_or(directory);
        rest = shorter;
    }
    directory.join(rest)
}

/// The way from one directory of a snapshot to a path in it. It still holds when a gang moves the snapshot.
pub fn relative(directory: &Path, to: &Path) -> PathBuf {
    let shared = directory.components().zip(to.components()).take_while(|(one, other)| one == other).count();
    let up = directory.components().skip(shared).map(|_| Component::ParentDir);
    let way: PathBuf = up.chain(to.components().skip(shared)).collect();
    if way.as_os_str().is_empty() { ".".into() } else { way }
}
