//! A file that is given back to the disk as a last resort: where the database cannot hold room of its own, or a file
//! must be made. Another program may be quicker to take it.

use std::fs;
use std::io::{self, ErrorKind};

use crate::store::home::Home;

const NAME: &str = "reserve";
const BYTES: usize = 256 * 1024;
const PROBE_BYTES: usize = 16 * 1024;

/// Makes it if it is missing. It succeeds only if the disk takes a small file besides.
pub fn refill(home: &Home) -> io::Result<()> {
    let path = home.path().join(NAME);
    if !path.metadata().is_ok_and(|file| file.len() == BYTES as u64) {
        fs::write(&path, vec![0; BYTES])?;
    }
    let probe = path.with_extension("probe");
    fs::write(&probe, [0; PROBE_BYTES]).and(fs::remove_file(&probe))
}

/// Says whether there was one.
pub fn give_up(home: &Home) -> bool {
    fs::remove_file(home.path().join(NAME)).is_ok()
}

/// Tries again with the reserve's room if `create` finds none.
pub fn drawn_on<T>(home: &Home, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    create().or_else(|error| if is_lack_of_room(&error) && give_up(home) { create() } else { Err(error) })
}

pub fn is_lack_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
