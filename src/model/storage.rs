//! Files that a task expects at a path, and that outlast it.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use super::error::{Result, at_most, require};
use super::text::OsText;
use super::{limits, named_enum};

/// A bucket, or a folder of this machine that lasts from job to job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Storage {
    /// A URL such as `s3://bucket/path`, or a lasting folder's name, perhaps with a path within it.
    /// If empty, a new folder for this job.
    pub source: String,
    /// Where the task expects it: an absolute path, or one within the task's directory.
    pub destination: OsText,
    /// How it gets there.
    pub mode: StorageMode,
    /// Whether writes are refused.
    pub read_only: bool,
    /// Options of `rclone mount`, by names such as `vfs_cache_max_size`.
    pub tuning: BTreeMap<String, String>,
}

named_enum! {
    /// How storage reaches a task.
    #[derive(Default)]
    StorageMode, "a storage mode" {
        /// The task gets a copy, and its writes stay in that.
        Copy = "copy",
        /// Reads go to the source, and each file that is written goes there once it is closed.
        #[default]
        Mount = "mount",
        /// As `Mount`, and what is read is kept on the disk for the next time.
        MountCached = "mount_cached",
    }
}

impl Storage {
    /// Puts `source` at `destination`.
    pub fn new(source: impl Into<String>, destination: impl Into<OsText>, mode: StorageMode) -> Self {
        Self { source: source.into(), destination: destination.into(), mode, ..Self::default() }
    }

    pub(crate) fn is_remote(&self) -> bool {
        is_url(&self.source)
    }

    /// Whether a file that is put at this path goes into the storage.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        (self.mode != StorageMode::Copy || !self.is_remote()) && path.starts_with(self.destination.as_path())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { source, destination, tuning, .. } = self;
        at_most("the number of a mount's options", tuning.len(), 32)?;
        let options = tuning.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        for text in [source.as_bytes(), destination.as_bytes()].into_iter().chain(options) {
            at_most("the length of a path", text.len(), 4096)?;
            require(!text.contains(&0), || "a mount holds a NUL byte, which no path can".into())?;
        }
        let is_within = |path: &Path| matches!(path.components().next_back(), Some(Component::Normal(_)));
        require(self.mode == StorageMode::Copy || is_within(destination.as_path()), || {
            format!("storage cannot be mounted over {destination:?}; name a folder within it")
        })?;
        if let Some((_, path)) = source.split_once("://").filter(|_| self.is_remote()) {
            return require(!path.trim_matches('/').is_empty(), || format!("{source} names no bucket; add its name"));
        }
        let Some(name) = source.split('/').next().filter(|_| !source.is_empty()) else { return Ok(()) };
        require(!name.is_empty(), || {
            format!("{source:?} is a path, and storage has a name; the setting `buckets` can map a name to that folder")
        })?;
        check_folder_name(name)?;
        require(source.split('/').all(|part| part != ".."), || {
            format!("{source:?} leads out of its folder; leave out the ..")
        })
    }
}

pub fn check_folder_name(name: &str) -> Result<()> {
    let is_usable = !name.is_empty() && !name.starts_with('.') && name.len() < limits::NAME_BYTES;
    require(is_usable && !name.contains(|c: char| c == '/' || c.is_control()), || {
        format!("{name:?} cannot name storage; use one word without a slash or a leading dot, such as checkpoints")
    })
}

pub fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, _)| !scheme.is_empty() && !scheme.contains('/'))
}
