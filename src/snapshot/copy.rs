//! Copies files and trees, keeping modes, times and links.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

use super::ignore::Ignore;
use super::progress::Progress;
use crate::error::{Doing, Error, Result};

/// Large files go in pieces, so that progress moves.
const PIECE_BYTES: u64 = 32 * 1024 * 1024;

pub struct Copier<'a> {
    root: &'a Path,
    progress: &'a Progress,
    /// The device and inode of the copy and of the state directory, which a source may contain.
    off_limits: Vec<(u64, u64)>,
    /// Their modes and times are set last: writing into them needs the one and changes the other.
    directories: Vec<(PathBuf, Metadata)>,
}

impl<'a> Copier<'a> {
    pub fn new(root: &'a Path, progress: &'a Progress) -> Self {
        let ours = root.ancestors().step_by(2).take(2).filter_map(|path| fs::metadata(path).ok());
        Self { root, progress, off_limits: ours.map(|found| identity(&found)).collect(), directories: Vec::new() }
    }

    pub fn workdir(&mut self, source: &Path, target: &Path) -> Result<()> {
        let found = inspect(source, "the workdir")?;
        if !found.is_dir() {
            let problem = format!("the workdir {source:?} is not a directory; name the directory that holds it");
            return Err(Error::invalid(problem));
        }
        self.tree(source, target, found)
    }

    pub fn mount(&mut self, source: &Path, target: &Path) -> Result<()> {
        let found = inspect(source, "the mount's source")?;
        if !found.is_dir() && !found.is_file() {
            return Err(Error::invalid(format_args!("{source:?} cannot be copied; mount a file or a directory")));
        }
        self.make_parents(target)?;
        if found.is_dir() {
            self.tree(source, target, found)
        } else if fs::symlink_metadata(target).is_ok_and(|there| there.is_dir()) {
            Err(Error::invalid(format_args!(
                "the file {source:?} would replace a directory; mount it at a file's path"
            )))
        } else {
            self.leaf(source, target, &found).doing(format_args!("copy {source:?}"))
        }
    }

    pub fn finish(self) -> Result<()> {
        let mut innermost_first = self.directories.iter().rev();
        innermost_first.try_for_each(|(path, like)| stamp(path, like).doing(format_args!("set the mode of {path:?}")))
    }

    /// A link on the way may lead back to the user's own files, which a submit must not change.
    fn make_parents(&self, target: &Path) -> Result<()> {
        let parents: Vec<_> = target.ancestors().skip(1).take_while(|parent| *parent != self.root).collect();
        for parent in parents.into_iter().rev() {
            match fs::symlink_metadata(parent) {
                Ok(there) if there.is_dir() => {}
                Ok(_) => {
                    let name = parent.file_name().unwrap_or_default();
                    let problem = format!("a mount goes under {name:?}, which is a file or a link; mount it elsewhere");
                    return Err(Error::invalid(problem));
                }
                Err(_) => fs::create_dir(parent).doing(format_args!("create {parent:?}"))?,
            }
        }
        Ok(())
    }

    fn tree(&mut self, source: &Path, target: &Path, found: Metadata) -> Result<()> {
        let mut waiting = vec![(PathBuf::new(), found, Ignore::at_top(source)?)];
        while let Some((directory, found, ignore)) = waiting.pop() {
            let (from, to) = (source.join(&directory), target.components().chain(directory.components()).collect());
            self.directory(to, found).doing(format_args!("copy {from:?}"))?;
            let ignore = ignore.entering(source, &directory)?;
            for entry in fs::read_dir(&from).doing(format_args!("read {from:?}"))? {
                let entry = entry.doing(format_args!("read {from:?}"))?;
                let path = directory.join(entry.file_name());
                let copied = entry.metadata().and_then(|found| {
                    if ignore.excludes(path.as_os_str().as_bytes(), found.is_dir()) {
                        return Ok(());
                    }
                    if found.is_file() || found.is_symlink() {
                        return self.leaf(&entry.path(), &target.join(&path), &found);
                    }
                    if found.is_dir() && !self.off_limits.contains(&identity(&found)) {
                        waiting.push((path, found, ignore.clone()));
                    }
                    Ok(())
                });
                match copied {
                    // Editors and running jobs remove temporary files all the time.
                    Err(error) if error.kind() == ErrorKind::NotFound && entry.metadata().is_err() => {}
                    copied => copied.doing(format_args!("copy {:?}", entry.path()))?,
                }
            }
        }
        Ok(())
    }

    fn directory(&mut self, target: PathBuf, like: Metadata) -> io::Result<()> {
        if !fs::symlink_metadata(&target).is_ok_and(|there| there.is_dir()) {
            replacing(&target, || fs::create_dir(&target))?;
            self.directories.push((target, like));
        }
        Ok(())
    }

    fn leaf(&self, source: &Path, target: &Path, found: &Metadata) -> io::Result<()> {
        if found.is_symlink() {
            let link = fs::read_link(source)?;
            replacing(target, || symlink(&link, target))?;
        } else {
            // The size is fixed now, or a log that is still being written might never end.
            let mut from = File::open(source)?.take(found.len());
            let mut to = replacing(target, || File::options().write(true).create_new(true).mode(0o600).open(target))?;
            while let bytes @ 1.. = io::copy(&mut from.by_ref().take(PIECE_BYTES), &mut to)? {
                self.progress.add_bytes(bytes);
            }
        }
        self.progress.add_file();
        stamp(target, found)
    }
}

/// Looks at a path that the user named, following it if it is a link.
fn inspect(source: &Path, what: &str) -> Result<Metadata> {
    if source.is_relative() {
        return Err(Error::invalid(format_args!("{what} {source:?} is relative; give an absolute path")));
    }
    match fs::metadata(source) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Err(Error::invalid(format_args!("{what} {source:?} does not exist; create it, or correct the path")))
        }
        found => found.doing(format_args!("read {source:?}")),
    }
}

fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

/// Removes a file or link that is in the way, rather than writing through it.
fn replacing<T>(target: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::remove_file(target).and_then(|()| create()),
        created => created,
    }
}

fn stamp(target: &Path, like: &Metadata) -> io::Result<()> {
    if !like.is_symlink() {
        // The copy has a new owner, whose rights a set-id bit would lend out.
        fs::set_permissions(target, Permissions::from_mode(like.mode() & 0o1777))?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: like.atime(), tv_nsec: like.atime_nsec() as _ },
        last_modification: Timespec { tv_sec: like.mtime(), tv_nsec: like.mtime_nsec() as _ },
    };
    Ok(utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
