//! Names that do not collide. They are not secrets.

use std::hash::{BuildHasher, RandomState};

/// The hasher's keys come from the kernel; the pid and the time tell apart forks that share them.
pub fn bits() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}

/// A name that sorts by time, so that new ones sit side by side in an index.
pub fn ordered_name() -> String {
    format!("{:013x}{:08x}", crate::process::clock::wall().as_micros(), bits() as u32)
}
