//! Copies files and trees, keeping modes, times and links.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Timespec, Timestamps, access, utimensat};

use super::git::{self, GitDirectory};
use super::ignore::Ignore;
use super::links;
use super::notes::Notes;
use super::progress::CopyProgress;
use crate::model::error::{Doing, Error, Result};

/// Large files go in pieces, so that progress moves.
const PIECE_BYTES: u64 = 32 * 1024 * 1024;

pub struct Copier<'a> {
    root: &'a Path,
    progress: &'a CopyProgress,
    /// The device and inode of the copy and of the state directory, which a source may contain.
    off_limits: Vec<(u64, u64)>,
    /// Their modes and times are set last: writing into them needs the one and changes the other.
    directories: Vec<(PathBuf, Metadata)>,
    /// How many repositories have been copied from outside a source.
    repositories: usize,
    notes: Notes,
}

/// A directory, with no link in its path, and the place of its copy.
#[derive(Clone)]
struct TreeCopy {
    source: PathBuf,
    target: PathBuf,
}

impl TreeCopy {
    fn copy_of(&self, path: &Path) -> Option<PathBuf> {
        Some(self.target.components().chain(path.strip_prefix(&self.source).ok()?.components()).collect())
    }
}

/// What may point out of a tree, by its path within it. It is copied last, once it is known what the copy holds.
#[derive(Default)]
struct Pointers {
    links: Vec<(PathBuf, Metadata)>,
    /// Directories whose `.git` only says where the real one is.
    working_trees: Vec<PathBuf>,
}

impl<'a> Copier<'a> {
    pub fn new(root: &'a Path, progress: &'a CopyProgress) -> Self {
        let ours = root.ancestors().step_by(2).take(2).filter_map(|path| fs::metadata(path).ok());
        let off_limits = ours.map(|found| identity(&found)).collect();
        Self { root, progress, off_limits, directories: Vec::new(), repositories: 0, notes: Notes::default() }
    }

    pub fn workdir(&mut self, source: &Path, target: &Path) -> Result<()> {
        let found = inspect(source, "the workdir")?;
        if !found.is_dir() {
            let problem = format!("the workdir {source:?} is not a directory; name the directory that holds it");
            return Err(Error::invalid(problem));
        }
        self.source(source, target, true)
    }

    pub fn mount(&mut self, source: &Path, target: &Path) -> Result<()> {
        let found = inspect(source, "the mount's source")?;
        if !found.is_dir() && !found.is_file() {
            return Err(Error::invalid(format_args!("{source:?} cannot be copied; mount a file or a directory")));
        }
        self.make_parents(target)?;
        if found.is_dir() {
            self.source(source, target, false)
        } else if fs::symlink_metadata(target).is_ok_and(|there| there.is_dir()) {
            Err(Error::invalid(format_args!(
                "the file {source:?} would replace a directory; mount it at a file's path"
            )))
        } else {
            self.file(source, target, &found).doing(format_args!("copy {source:?}"))
        }
    }

    /// Copies one entry of another snapshot to the same place in this one. A link into that one leads into this one.
    pub fn transfer(&mut self, other: &Path, path: &Path, found: &Metadata) -> io::Result<()> {
        let (source, target) = (other.join(path), self.root.join(path));
        let link = found.is_symlink().then(|| fs::read_link(&source)).transpose()?;
        match link.as_ref().and_then(|link| link.strip_prefix(other).ok()) {
            Some(within) => {
                replacing(&target, || symlink(self.root.join(within), &target)).and_then(|()| stamp(&target, found))
            }
            None => self.entry(&source, &target, found),
        }
    }

    /// Copies a file or a link as it is, or a directory without its contents.
    pub fn entry(&mut self, source: &Path, target: &Path, found: &Metadata) -> io::Result<()> {
        if found.is_dir() {
            self.directory(target.into(), found.clone())
        } else if found.is_symlink() {
            let link = fs::read_link(source)?;
            replacing(target, || symlink(&link, target)).and_then(|()| stamp(target, found))
        } else if found.is_file() {
            self.file(source, target, found)
        } else {
            Ok(())
        }
    }

    /// Returns what the user should know about the copies.
    pub fn finish(self) -> Result<Vec<String>> {
        for (path, like) in self.directories.iter().rev() {
            stamp(path, like).doing(format_args!("set the mode of {path:?}"))?;
        }
        Ok(self.notes.into_lines())
    }

    /// A link on the way may lead back to the user's own files, which a submit must not change.
    pub fn make_parents(&self, target: &Path) -> Result<()> {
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

    fn source(&mut self, source: &Path, target: &Path, is_workdir: bool) -> Result<()> {
        let source = source.canonicalize().doing(format_args!("read {source:?}"))?;
        let ignore = Ignore::at_top(&source, is_workdir, &mut self.notes)?;
        self.tree(&TreeCopy { source, target: target.into() }, ignore)
    }

    fn tree(&mut self, tree: &TreeCopy, ignore: Ignore) -> Result<()> {
        let Pointers { links, working_trees } = self.contents(tree, ignore)?;
        for (path, found) in links {
            self.link(tree, &path, &found).doing(format_args!("copy {:?}", tree.source.join(&path)))?;
        }
        let mut copied = vec![tree.clone()];
        for path in working_trees {
            self.working_tree(&tree.source.join(&path), &tree.target.join(&path), &mut copied)?;
        }
        Ok(())
    }

    fn contents(&mut self, TreeCopy { source, target }: &TreeCopy, ignore: Ignore) -> Result<Pointers> {
        let mut pointers = Pointers::default();
        let mut waiting = vec![(PathBuf::new(), inspect(source, "the directory")?, ignore)];
        while let Some((directory, found, ignore)) = waiting.pop() {
            let [from, to] = [source, target].map(|top| PathBuf::from_iter(top.iter().chain(&directory)));
            self.directory(to, found).doing(format_args!("copy {from:?}"))?;
            let ignore = ignore.entering(&from, &mut self.notes)?;
            let mut ignored = Vec::new();
            let mut is_empty = true;
            for entry in fs::read_dir(&from).doing(format_args!("read {from:?}"))? {
                let entry = entry.doing(format_args!("read {from:?}"))?;
                let path = directory.join(entry.file_name());
                let original = entry.path();
                let copied = entry.metadata().and_then(|found| {
                    if ignore.excludes(&original, found.is_dir()) {
                        ignored.push(path);
                        return Ok(());
                    }
                    is_empty = false;
                    if is_unreadable(&original, &found) {
                        self.notes.unreadable(original);
                    } else if path.ends_with(".git") && !found.is_dir() && GitDirectory::of(&from).is_some() {
                        pointers.working_trees.push(directory.clone());
                    } else if found.is_symlink() {
                        pointers.links.push((path, found));
                    } else if found.is_file() {
                        self.file(&original, &target.join(&path), &found)?;
                    } else if found.is_dir() && !self.off_limits.contains(&identity(&found)) {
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
            // A `.skyignore` was written for this copy, so what it leaves out is no surprise.
            if matches!(ignore, Ignore::Git(_)) && !ignored.is_empty() {
                let is_whole = is_empty && !directory.as_os_str().is_empty();
                for path in if is_whole { vec![directory] } else { ignored } {
                    self.notes.ignored(&path, target.join(&path));
                }
            }
        }
        Ok(pointers)
    }

    /// A link to something in the copy stays in the copy, and any other leads where it did.
    fn link(&self, tree: &TreeCopy, path: &Path, found: &Metadata) -> io::Result<()> {
        let directory = path.parent().unwrap_or(path);
        let target = tree.target.join(path);
        let mut link = match fs::read_link(tree.source.join(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            link => link?,
        };
        let original = links::absolute(&tree.source.join(directory), &link);
        let copy = original.canonicalize().ok().and_then(|real| tree.copy_of(&real));
        let was_left_out = copy.as_ref().is_some_and(|copy| !copy.exists());
        if was_left_out {
            link = original;
        } else if !links::stays_inside(&link, directory.iter().count()) {
            link = copy.map_or(original, |copy| links::relative(&tree.target.join(directory), &copy));
        }
        replacing(&target, || symlink(&link, &target))?;
        self.progress.add_file();
        stamp(&target, found)
    }

    /// Points the copy of a worktree or submodule at a copy of its repository, so that git there cannot
    /// change the original's index or branches.
    fn working_tree(&mut self, source: &Path, target: &Path, copied: &mut Vec<TreeCopy>) -> Result<()> {
        let Some(GitDirectory { own, common }) = GitDirectory::of(source) else { return Ok(()) };
        if !copied.iter().any(|tree| own.starts_with(&tree.source)) {
            let place = self.root.join("git").join(self.repositories.to_string());
            let repository = TreeCopy { source: common, target: place };
            self.repositories += 1;
            self.make_parents(&repository.target)?;
            self.tree(&repository, Ignore::Repository)?;
            copied.push(repository);
        }
        let Some(copy) = copied.iter().find_map(|tree| tree.copy_of(&own)) else { return Ok(()) };
        let write = |file: PathBuf, prefix: &str, path: &Path| {
            let line = [prefix.as_bytes(), path.as_os_str().as_bytes(), b"\n"].concat();
            let created = replacing(&file, || File::create_new(&file));
            created.and_then(|mut created| created.write_all(&line)).doing(format_args!("write {file:?}"))
        };
        // A mount is moved to its destination, where only a way within it still holds.
        let is_within = copied.first().is_some_and(|tree| copy.starts_with(&tree.target));
        write(target.join(".git"), "gitdir: ", &if is_within { links::relative(target, &copy) } else { copy.clone() })?;
        if copy.join("commondir").exists() {
            write(copy.join("commondir"), "", Path::new("../.."))?;
            write(copy.join("gitdir"), "", &target.join(".git"))?;
        }
        git::forget_tree(&copy);
        Ok(())
    }

    fn directory(&mut self, target: PathBuf, like: Metadata) -> io::Result<()> {
        if !fs::symlink_metadata(&target).is_ok_and(|there| there.is_dir()) {
            replacing(&target, || fs::create_dir(&target))?;
            self.directories.push((target, like));
        }
        Ok(())
    }

    fn file(&self, source: &Path, target: &Path, found: &Metadata) -> io::Result<()> {
        // The size is fixed now, or a log that is still being written might never end.
        let mut from = File::open(source)?.take(found.len());
        let mut to = replacing(target, || File::options().write(true).create_new(true).mode(0o600).open(target))?;
        while let bytes @ 1.. = io::copy(&mut from.by_ref().take(PIECE_BYTES), &mut to)? {
            self.progress.add_bytes(bytes);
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

/// The job could not have read it either, so it is no reason to refuse the job.
pub fn is_unreadable(path: &Path, found: &Metadata) -> bool {
    let needed = if found.is_dir() { Access::READ_OK | Access::EXEC_OK } else { Access::READ_OK };
    !found.is_symlink() && access(path, needed) == Err(rustix::io::Errno::ACCESS)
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
