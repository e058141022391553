//! Tells the user that a slow copy is still going, and gives up one that stands still.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::model::text::counted;
use crate::model::units::format_size;
use crate::process::patience::Patience;
use crate::process::{handlers, tree};

const THREAD: &str = "headlet-copy";

#[derive(Default)]
pub struct CopyProgress {
    files: AtomicU64,
    bytes: AtomicU64,
    is_syncing: AtomicBool,
}

impl CopyProgress {
    pub fn add_file(&self) {
        self.files.fetch_add(1, Relaxed);
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// A sync shows no progress, however well it goes.
    pub fn begin_sync(&self) {
        self.is_syncing.store(true, Relaxed);
    }

    fn so_far(&self) -> String {
        match (self.files.load(Relaxed), self.bytes.load(Relaxed)) {
            (0, 0) => String::new(),
            (files, bytes) => format!(": {}, {}", counted(files, "file"), format_size(bytes)),
        }
    }
}

/// Does `work` on a thread, and writes a line for each second that it takes.
///
/// If it stands still it is given up, and this process ends with its call, so that it cannot go on later.
pub fn reporting<T: Send + 'static>(
    mut out: impl Write,
    patience: Patience,
    work: impl FnOnce(&CopyProgress) -> T + Send + 'static,
) -> io::Result<T> {
    let progress = Arc::new(CopyProgress::default());
    let shared = Arc::clone(&progress);
    let (answer, answered) = mpsc::channel();
    let worker = std::thread::Builder::new().name(THREAD.into());
    let worker = worker.spawn(move || drop(answer.send(work(&shared))))?;
    let (started, mut movement) = (Instant::now(), patience.progress());
    loop {
        match answered.recv_timeout(Duration::from_secs(1)) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            // The answer is missing only after a panic.
            ended => {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                return ended.map_err(io::Error::other);
            }
        }
        // The copy matters more than its report, so a closed pipe does not stop it.
        let _ = writeln!(out, "copying the job's files{} ({}s)", progress.so_far(), started.elapsed().as_secs());
        if !progress.is_syncing.load(Relaxed) {
            movement
                .note((progress.bytes.load(Relaxed), signs_of_life()))
                .inspect_err(|_| handlers::retire_process())?;
        }
    }
}

/// It changes whenever the copy's thread runs, or git reads or writes. git wakes up often while it waits.
fn signs_of_life() -> u64 {
    let threads = Process::myself().and_then(|me| me.tasks()).into_iter().flatten().flatten();
    let copiers = threads.filter_map(|thread| thread.status().ok()).filter(|status| status.name == THREAD);
    let turns = copiers.flat_map(|status| [status.voluntary_ctxt_switches, status.nonvoluntary_ctxt_switches]);
    let programs = tree::traffic(std::process::id() as i32).skip(1).flatten();
    turns.flatten().chain(programs.map(|io| io.rchar + io.wchar)).sum()
}
