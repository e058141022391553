//! Tells the user that a slow copy is still going.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::model::text::counted;
use crate::model::units::format_size;

#[derive(Default)]
pub struct CopyProgress {
    files: AtomicU64,
    bytes: AtomicU64,
}

impl CopyProgress {
    pub fn add_file(&self) {
        self.files.fetch_add(1, Relaxed);
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }
}

/// Writes a line for each second that `work` takes. A thread does it, since git and the sync block.
pub fn reporting<T>(mut out: impl Write + Send, work: impl FnOnce(&CopyProgress) -> T) -> T {
    let progress = &CopyProgress::default();
    let started = Instant::now();
    thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        // The copy matters more than its report, so neither a missing thread nor a closed pipe stops it.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let so_far = match (progress.files.load(Relaxed), progress.bytes.load(Relaxed)) {
                    (0, 0) => String::new(),
                    (files, bytes) => format!(": {}, {}", counted(files, "file"), format_size(bytes)),
                };
                let _ = writeln!(out, "copying the job's files{so_far} ({}s)", started.elapsed().as_secs());
            }
        });
        work(progress)
    })
}
