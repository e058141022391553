//! Noticing that the database has lost commits, while the rest of the state directory has not.
//!
//! SQLite takes a write-ahead log that is damaged or cut short for one that a crash interrupted, and
//! silently drops the rest. So each commit is counted twice: within itself, and afterwards in a file
//! of its own. That file is not synced, so it can lag behind the database, but never be ahead of it.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::model::ids::JobId;

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub commits: u64,
    pub last_id: JobId,
}

#[derive(Default)]
pub struct TallyFile(Option<File>);

impl TallyFile {
    /// The agent can do without it, as on a full disk.
    pub fn open(path: &Path) -> Self {
        Self(File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path).ok())
    }

    pub fn metadata(&self) -> Option<std::fs::Metadata> {
        self.0.as_ref()?.metadata().ok()
    }

    pub fn read(&self) -> Option<Tally> {
        let mut words = [[0; 8]; 3];
        self.0.as_ref()?.read_exact_at(words.as_flattened_mut(), 0).ok()?;
        let [commits, last_id, checksum] = words.map(u64::from_le_bytes);
        (checksum == u64::from(crc32fast::hash(words[..2].as_flattened())))
            .then_some(Tally { commits, last_id: JobId(last_id) })
    }

    pub fn write(&self, Tally { commits, last_id }: Tally) {
        let mut words = [commits, last_id.0, 0].map(u64::to_le_bytes);
        words[2] = u64::from(crc32fast::hash(words[..2].as_flattened())).to_le_bytes();
        let _ = self.0.as_ref().map(|file| file.write_all_at(words.as_flattened(), 0));
    }
}
