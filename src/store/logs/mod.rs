//! Logs as streams of bytes. They are read straight from their files, and pass through no mailbox.

mod changes;
mod file;
pub mod trim;

use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;

pub use self::changes::Changes;
#[cfg(feature = "cli")]
pub use self::file::PIECE;
pub use self::file::{LineEnds, LogFile, find_tail, unreadable};
use crate::model::error::{Error, Result};
use crate::model::job::Job;

/// Which bytes of a log to read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogQuery {
    /// Skips this many bytes, as when resuming.
    pub offset: u64,
    /// Starts at the last so many lines instead.
    pub tail: Option<u64>,
    /// Only this attempt, counted from 1.
    pub attempt: Option<u32>,
    /// Goes on until the job is final.
    pub follow: bool,
}

impl LogQuery {
    /// The whole log, until the job is final.
    pub fn following() -> Self {
        Self { follow: true, ..Self::default() }
    }
}

/// One item of a [`Log`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum LogPart {
    /// Bytes as they were written, which may split a line or a character.
    #[non_exhaustive]
    Bytes {
        /// Where they begin in the log. It skips what a log limit has dropped.
        offset: u64,
        /// The bytes.
        data: Bytes,
    },
    /// The last item when a job is followed: how it ended.
    Ended(Box<Job>),
}

/// A stream of [`LogPart`]s. It reads no further ahead than its reader.
pub struct Log(Pin<Box<dyn Stream<Item = Result<LogPart>> + Send>>);

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Log").finish_non_exhaustive()
    }
}

impl Log {
    pub(crate) fn new(parts: impl Stream<Item = Result<LogPart>> + Send + 'static) -> Self {
        Self(Box::pin(parts))
    }

    /// The next part, or `None` at the end.
    pub async fn next(&mut self) -> Option<Result<LogPart>> {
        self.0.next().await
    }

    /// All of the bytes, in memory.
    pub async fn collect_bytes(mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(part) = self.next().await {
            if let LogPart::Bytes { data, .. } = part? {
                all.extend_from_slice(&data);
            }
        }
        Ok(all)
    }
}

impl Stream for Log {
    type Item = Result<LogPart>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.as_mut().poll_next(cx)
    }
}

/// Sends one file after another as one log.
pub struct LogSender {
    pub out: mpsc::Sender<Result<LogPart>>,
    pub changes: Changes,
    /// Where the current file begins in the log.
    pub base: u64,
    /// The next byte to send.
    pub position: u64,
    /// How many logs are being read, this one included.
    pub readers: u64,
}

/// What all readers together read at once. One that stalls holds on to about three of its pieces.
const SHARED_BY_READERS: u64 = 16 * file::PIECE;
const SMALLEST_PIECE: u64 = 32 * 1024;

impl LogSender {
    /// Sends what the file holds now, up to `limit`.
    pub async fn send_file(&mut self, path: PathBuf, limit: Option<u64>) -> Result<()> {
        let size = self.catch_up(&mut LogFile::at(path), limit).await?;
        self.base += size;
        Ok(())
    }

    /// Sends the file as it grows, until `over` says that nothing can write to it any more.
    pub async fn follow_file<T>(&mut self, path: PathBuf, over: impl Future<Output = Result<T>>) -> Result<T> {
        let mut file = LogFile::at(path);
        let mut over = pin!(over);
        // Subscribing before reading leaves no gap in which a write could be missed.
        let mut subscription = self.changes.subscribe(file.path());
        let ended = loop {
            self.keep_up(&mut file).await?;
            tokio::select! {
                biased;
                ended = &mut over => break ended?,
                () = subscription.changed() => {}
            }
            if !subscription.is_watching() {
                subscription = self.changes.subscribe(file.path());
            }
        };
        let size = self.keep_up(&mut file).await?;
        self.base += size;
        Ok(ended)
    }

    async fn keep_up(&mut self, file: &mut LogFile) -> Result<u64> {
        if file.was_truncated().await.map_err(|error| file.unreadable(&error))? {
            self.position = self.base;
        }
        self.catch_up(file, None).await
    }

    /// Returns the size of the file.
    async fn catch_up(&mut self, file: &mut LogFile, limit: Option<u64>) -> Result<u64> {
        let size = file.size().map_err(|error| file.unreadable(&error))?.min(limit.unwrap_or(u64::MAX));
        self.position = self.position.max(self.base);
        while self.position < self.base + size {
            // The piece is read only once there is room for it, so a stalled reader holds just one.
            let room = self.out.reserve().await.map_err(|_| Error::stopped())?;
            let start = self.position - self.base;
            let end = size.min(start + (SHARED_BY_READERS / self.readers).max(SMALLEST_PIECE));
            let data = file.read(start, end).await.map_err(|error| file.unreadable(&error))?;
            let kept_from = self.base + file.kept_from().min(size);
            if self.position < kept_from {
                self.position = kept_from;
                continue;
            }
            let offset = self.position;
            self.position += data.len() as u64;
            if data.is_empty() {
                break;
            }
            room.send(Ok(LogPart::Bytes { offset, data }));
        }
        Ok(size)
    }
}
