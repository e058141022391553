//! Dropping the oldest part of a log, while every byte that is left keeps its offset.
//!
//! The dropped part becomes a hole in the file, and a mark near the start says where the log now
//! begins. So followers go on as they were, and attempts' offsets stay true.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::file::HEAD;

/// The mark comes after the bytes by which followers tell that a log was truncated.
const MARK_AT: u64 = HEAD;
const MARK_START: &str = "\nheadlet: the log limit has dropped all before byte ";
const DIGITS: usize = 20;
const MARK_BYTES: usize = MARK_START.len() + DIGITS + " (00000000)\n".len();
/// How far a cut may move to reach the start of a line.
const LONGEST_LINE: usize = 512;

/// The checksum tells a mark that is read while it is being replaced.
fn mark(kept_from: u64) -> String {
    format!("{MARK_START}{kept_from:0DIGITS$} ({:08x})\n", crc32fast::hash(&kept_from.to_le_bytes()))
}

/// The first byte that the log still has. Ask after reading: the mark moves before the bytes go.
pub fn kept_from(log: &File) -> u64 {
    let mut found = [0; MARK_BYTES];
    let number = log
        .read_exact_at(&mut found, MARK_AT)
        .ok()
        .and_then(|()| str::from_utf8(found.strip_prefix(MARK_START.as_bytes())?.get(..DIGITS)?).ok()?.parse().ok());
    number.filter(|&number| mark(number).as_bytes() == found).unwrap_or(0)
}

/// Drops all before `cut`, with the rest of the line that it falls in. Returns the first byte kept.
pub fn drop_before(log: &File, cut: u64) -> io::Result<u64> {
    let after_mark = MARK_AT + MARK_BYTES as u64;
    let cut = cut.max(after_mark + 1);
    let mut line = [0; LONGEST_LINE];
    let read = log.read_at(&mut line, cut - 1)?;
    let cut = cut + memchr::memchr(b'\n', &line[..read]).unwrap_or(0) as u64;
    log.write_all_at(mark(cut).as_bytes(), MARK_AT)?;
    // Where a file system has no holes, readers still keep to the limit.
    let _ = fallocate(log, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, after_mark, cut - after_mark);
    Ok(cut)
}
