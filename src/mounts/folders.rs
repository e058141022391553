//! Lasting folders: where they are, and listing and deleting them.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::plan::work_folders;
use crate::model::error::{Doing, Error, Result};
use crate::model::storage::check_folder_name;
use crate::model::text::OsText;
use crate::model::time::Timestamp;
use crate::model::user::Account;
use crate::store::home::Home;

#[derive(Debug, Clone)]
pub struct Folders {
    setting: Option<PathBuf>,
    default: PathBuf,
}

impl Folders {
    pub fn new(setting: Option<PathBuf>, home: &Home) -> Self {
        Self { setting, default: home.path().join("storage") }
    }

    /// Where this user's are.
    pub fn of(&self, owner: Option<&Account>) -> PathBuf {
        match (&self.setting, owner) {
            (Some(chosen), Some(owner)) => chosen.join(&owner.name),
            (Some(chosen), None) => chosen.clone(),
            (None, Some(owner)) => owner.home.as_path().join(".local/state/headlet-storage"),
            (None, None) => self.default.clone(),
        }
    }

    pub(super) fn is_public(&self, owner: Option<&Account>) -> bool {
        self.setting.is_some() && owner.is_some()
    }
}

/// A word for a folder that stands for this path, and for no other.
pub fn name_after(path: &Path) -> String {
    let last = path.file_name().unwrap_or_default().to_string_lossy();
    let word: String = last.chars().filter(|c| c.is_alphanumeric() || "_-".contains(*c)).take(40).collect();
    format!("{word}-{:08x}", crc32fast::hash(path.as_os_str().as_encoded_bytes()))
}

#[derive(Debug, Serialize)]
pub struct Folder {
    pub name: String,
    pub path: OsText,
    pub bytes: u64,
    pub changed_at: Timestamp,
    pub in_use: bool,
    /// It holds writes that did not reach their bucket.
    pub unsent: bool,
}

/// Reads every file's size, so it can take long.
pub fn list(root: &Path) -> Result<Vec<Folder>> {
    let mut folders = Vec::new();
    for (parent, unsent) in [(root.to_owned(), false), (work_folders(root), true)] {
        let entries = match fs::read_dir(&parent) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            entries => entries.doing(format_args!("read {}", parent.display()))?,
        };
        for entry in entries.flatten() {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if check_folder_name(&name).is_ok() && path.is_dir() && (!unsent || is_kept(&path)) {
                let (bytes, changed_at) = measure(&path);
                let in_use = lock(&path).is_ok_and(|lock| lock.is_none());
                folders.push(Folder { name, path: path.into(), bytes, changed_at, in_use, unsent });
            }
        }
    }
    folders.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(folders)
}

/// The folder of this name, with a lock that keeps jobs from it until it is deleted.
pub fn take(root: &Path, name: &str) -> Result<(PathBuf, File)> {
    check_folder_name(name)?;
    let kept = Some(work_folders(root).join(name)).filter(|work| is_kept(work));
    let path = kept.or_else(|| Some(root.join(name)).filter(|path| path.is_dir()));
    let path = path
        .ok_or_else(|| Error::invalid(format_args!("there is no storage {name:?}; `headlet storage` lists it all")))?;
    let in_use = || Error::invalid(format_args!("a running job uses {name}; wait for that job, or cancel it"));
    let lock = lock(&path).doing(format_args!("open {}", path.display()))?.ok_or_else(in_use)?;
    Ok((path, lock))
}

/// Whether an attempt's work folder was left because its upload failed.
fn is_kept(work: &Path) -> bool {
    work.join(super::close::INSTRUCTIONS).exists()
}

/// `None` if a job holds it. A file system that has no such locks cannot say.
fn lock(folder: &Path) -> std::io::Result<Option<File>> {
    let folder = File::open(folder)?;
    Ok((!matches!(folder.try_lock(), Err(TryLockError::WouldBlock))).then_some(folder))
}

fn measure(folder: &Path) -> (u64, Timestamp) {
    let entries = ignore::WalkBuilder::new(folder).standard_filters(false).same_file_system(true).build().flatten();
    let (mut bytes, mut changed) = (0, 0);
    for about in entries.filter_map(|entry| entry.metadata().ok()) {
        bytes += if about.is_file() { about.len() } else { 0 };
        changed = changed.max(about.mtime());
    }
    (bytes, Timestamp::from_micros((changed as u64).saturating_mul(1_000_000)))
}
