//! Reading a log file in bounded pieces, without blocking the runtime.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use tokio::task::spawn_blocking;

use super::trim;
use crate::model::error::Error;

/// The most that is read at once.
pub const PIECE: u64 = 256 * 1024;
pub const HEAD: u64 = 64;

/// A log that may not exist yet, and reads as empty until it does.
pub struct LogFile {
    path: PathBuf,
    file: Option<Arc<File>>,
    /// Its size and its first bytes, when it was last checked for truncation.
    seen: (u64, Bytes),
}

impl LogFile {
    pub fn at(path: PathBuf) -> Self {
        Self { path, file: None, seen: (0, Bytes::new()) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&mut self) -> io::Result<u64> {
        if self.file.is_none() {
            self.file = match File::open(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
                opened => Some(Arc::new(opened?)),
            };
        }
        self.file.as_ref().map_or(Ok(0), |file| Ok(file.metadata()?.len()))
    }

    /// See [`trim::kept_from`].
    pub fn kept_from(&self) -> u64 {
        self.file.as_deref().map_or(0, trim::kept_from)
    }

    /// Whether all that it holds is new since the last call, as when another program opens it to write.
    /// It may have grown past its old size again, and then only its first bytes tell.
    pub async fn was_truncated(&mut self) -> io::Result<bool> {
        let size = self.size()?;
        let head = if size == 0 { Bytes::new() } else { self.read(0, size.min(HEAD)).await? };
        let (old_size, old_head) = std::mem::replace(&mut self.seen, (size, head));
        Ok(size < old_size || !self.seen.1.starts_with(&old_head))
    }

    pub fn unreadable(&self, error: &io::Error) -> Error {
        unreadable(self.path.display(), error)
    }

    /// The first piece of the bytes from `start` to `end`. Empty if the file has shrunk.
    pub async fn read(&self, start: u64, end: u64) -> io::Result<Bytes> {
        let Some(file) = self.file.clone() else { return Ok(Bytes::new()) };
        let mut piece = vec![0; end.saturating_sub(start).min(PIECE) as usize];
        // What was just written is in the page cache; only a read from the disk needs a thread.
        if let Ok(read @ 1..) = preadv2(&file, &mut [IoSliceMut::new(&mut piece)], start, ReadWriteFlags::NOWAIT) {
            piece.truncate(read);
            return Ok(piece.into());
        }
        let read = move || file.read_at(&mut piece, start).map(|read| Bytes::from(piece).slice(..read));
        spawn_blocking(read).await.map_err(io::Error::other)?
    }
}

/// A reader that is told `Unavailable` hangs up and asks again. One that waited here would keep descriptors of its own.
pub fn unreadable(log: impl Display, error: &io::Error) -> Error {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE) => {
            Error::Unavailable { problem: format!("cannot read {log} for now: {error}") }
        }
        _ => Error::System { action: format!("read {log}"), cause: error.to_string() },
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LineEnds {
    Newline,
    /// So each frame of a progress bar is a line.
    NewlineOrReturn,
}

/// Where the last `lines` lines between `start` and `end` begin, or how many are still wanted if
/// there are fewer. It reads backwards, so it costs what those lines do.
pub fn find_tail(path: &Path, start: u64, end: u64, mut lines: u64, ends: LineEnds) -> io::Result<Result<u64, u64>> {
    if lines == 0 {
        return Ok(Ok(end));
    }
    if end <= start {
        return Ok(Err(lines));
    }
    // A final newline ends the last line, and begins no other.
    let file = File::open(path)?;
    let mut block = vec![0; 64 * 1024];
    let mut position = end - 1;
    let start = start.max(trim::kept_from(&file));
    while position > start {
        let length = (position - start).min(block.len() as u64 - 1) as usize;
        position -= length as u64;
        // One byte more shows whether a return is the first half of a line's end.
        file.read_exact_at(&mut block[..=length], position)?;
        let other = if ends == LineEnds::NewlineOrReturn { b'\r' } else { b'\n' };
        let found = memchr::memrchr2_iter(b'\n', other, &block[..length]);
        for index in found.filter(|&index| !block[index..].starts_with(b"\r\n")) {
            lines -= 1;
            if lines == 0 {
                return Ok(Ok(position + index as u64 + 1));
            }
        }
    }
    Ok(if lines == 1 { Ok(start) } else { Err(lines - 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_counts_lines_as_tail_does() {
        let tail = |text: &str, lines| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            find_tail(file.path(), 0, text.len() as u64, lines, LineEnds::Newline).unwrap()
        };
        assert_eq!(
            [tail("a\nb\nc\n", 2), tail("a\nb\nc", 1), tail("a\nb\n", 2), tail("a\n", 0)],
            [Ok(2), Ok(4), Ok(0), Ok(2)]
        );
        assert_eq!([tail("a\nb\n", 5), tail("", 3)], [Err(3), Err(3)]);
        assert_eq!(tail(&format!("a\n{}\n", "x".repeat(200_000)), 1), Ok(2));
    }
}
