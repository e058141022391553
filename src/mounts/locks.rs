//! Lock files that the last of their users removes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::process::patience::Patience;

/// Whoever has such a lock alone is at most removing a folder of files.
pub const TIDYING: Patience = Patience::seconds(600, "a job that is tidying the same files");

/// Makes the file if need be, and shares its lock.
pub fn share(path: &Path) -> io::Result<File> {
    loop {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = match File::options().read(true).append(true).create(true).open(path) {
            // Its folder went with the last file in it.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened?,
        };
        TIDYING.lock_by(|| file.try_lock_shared())?;
        if is_at(&file, path) {
            return Ok(file);
        }
    }
}

/// The lock, if nobody else has it. The file may then be removed.
pub fn try_alone(path: &Path) -> Option<File> {
    File::options().append(true).open(path).ok().filter(|file| file.try_lock().is_ok() && is_at(file, path))
}

/// Not so if it was removed while this process waited for its lock.
pub fn is_at(file: &File, path: &Path) -> bool {
    file.metadata().is_ok_and(|held| fs::metadata(path).is_ok_and(|there| there.ino() == held.ino()))
}
