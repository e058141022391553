//! Files that are deleted to make room for the few that an agent must create, such as its socket.
//!
//! There are several, since another program may be quicker to take what one leaves.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use crate::store::home::{Home, create_private};

const FILES: usize = 16;
const BYTES: usize = 16 * 1024;

fn folder(home: &Home) -> PathBuf {
    home.path().join("reserve")
}

/// Makes those that are missing. It succeeds only if the disk takes one more besides.
pub fn refill(home: &Home) -> io::Result<()> {
    let folder = folder(home);
    if !folder.is_dir() {
        // A directory that has been deleted must not come back.
        home.path().metadata()?;
        give_one(home);
        create_private(&folder)?;
    }
    for path in (0..FILES).map(|number| folder.join(number.to_string())) {
        if !path.metadata().is_ok_and(|file| file.len() == BYTES as u64) {
            fs::write(path, [0; BYTES])?;
        }
    }
    let probe = folder.join("probe");
    fs::write(&probe, [0; BYTES]).and(fs::remove_file(&probe))
}

/// Says whether there was one left.
pub fn give_one(home: &Home) -> bool {
    match fs::read_dir(folder(home)) {
        Ok(mut files) => files.any(|file| file.is_ok_and(|file| fs::remove_file(file.path()).is_ok())),
        // Earlier versions left one file.
        Err(_) => fs::remove_file(folder(home)).is_ok(),
    }
}

/// Tries again with the reserve's room for as long as `create` finds none.
pub fn drawn_on<T>(home: &Home, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    loop {
        match create() {
            Err(error) if is_lack_of_room(&error) && give_one(home) => {}
            result => return result,
        }
    }
}

pub fn is_lack_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
