//! How much memory a task's processes hold together. The kernel keeps only the peak of each.
//!
//! Pages of files are left out, since the kernel can drop them, and a page that several share counts once.

use std::time::{Duration, Instant};

use super::tree::Tree;

/// A shorter task is never looked at.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// While nothing else keeps the task to its limit.
const LONGEST_PAUSE_ON_GUARD: Duration = Duration::from_millis(250);
/// A pause is at least this many times as long as the look before it.
const THRIFT: u32 = 50;

pub struct MemoryWatch {
    began: Instant,
    pub due: Instant,
    pub peak: u64,
    /// The limit that is this watch's to keep.
    pub limit: Option<u64>,
}

impl MemoryWatch {
    pub fn begin(limit: Option<u64>) -> Self {
        let began = Instant::now();
        Self { began, due: began + SHORTEST_PAUSE, peak: 0, limit }
    }

    /// Brings the peak up to date with the processes below this one.
    pub fn look(&mut self) {
        let start = Instant::now();
        let tree = Tree::now().descendants(std::process::id() as i32);
        let resident: Vec<(i32, u64)> = tree.iter().map(|process| (process.pid, resident(process.pid))).collect();
        let mut held: u64 = resident.iter().map(|(_, bytes)| bytes).sum();
        // Dividing the shared pages walks every page table, so it is done only if it can matter.
        if held > self.peak && resident.len() > 1 {
            held = resident.iter().map(|&(pid, bytes)| proportional(pid, bytes)).sum();
        }
        self.peak = self.peak.max(held);
        let longest = if self.limit.is_some() { LONGEST_PAUSE_ON_GUARD } else { LONGEST_PAUSE };
        let pause = (self.began.elapsed() / 8).clamp(SHORTEST_PAUSE, longest);
        self.due = Instant::now() + pause.max((start.elapsed() * THRIFT).min(LONGEST_PAUSE));
    }
}

fn resident(pid: i32) -> u64 {
    sum_of(&format!("/proc/{pid}/status"), ["RssAnon:", "RssShmem:"]).unwrap_or(0)
}

/// Another user's process does not tell, and nor do kernels before 5.3.
fn proportional(pid: i32, resident_before: u64) -> u64 {
    let shares = sum_of(&format!("/proc/{pid}/smaps_rollup"), ["Pss_Anon:", "Pss_Shmem:"]);
    // If it has ended meanwhile, its share has passed to the others.
    shares.unwrap_or_else(|| resident_before.min(resident(pid)))
}

/// In bytes, from lines such as `RssAnon:  120 kB`.
fn sum_of(path: &str, names: [&str; 2]) -> Option<u64> {
    let bytes = std::fs::read(path).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let kibibytes =
        |name| text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    names.into_iter().map(|name| Some(kibibytes(name)? * 1024)).sum()
}
