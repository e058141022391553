//! What takes the room on the state directory's disk, and what frees it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::floor::lacks_files;
use crate::model::text::counted;
use crate::model::units::format_size;
use crate::store::home::Home;

/// A folder may have millions of files.
const TIME_TO_COUNT: Duration = Duration::from_millis(400);

#[derive(Debug, Clone, Copy, Default)]
pub struct Taken {
    pub bytes: u64,
    files: u64,
    is_partial: bool,
}

/// Reads the size of every file, or of as many as there is time for.
pub fn taken_by(path: &Path, time: Duration) -> Taken {
    let (mut taken, began) = (Taken::default(), Instant::now());
    let entries = ignore::WalkBuilder::new(path).standard_filters(false).same_file_system(true).build().flatten();
    for found in entries.filter_map(|entry| entry.metadata().ok()) {
        if began.elapsed() > time {
            return Taken { is_partial: true, ..taken };
        }
        taken.files += 1;
        taken.bytes += if found.is_file() { found.blocks() * 512 } else { 0 };
    }
    taken
}

/// The largest first. This blocks. `None` if the directory is not this user's to read.
pub fn describe(home: &Home) -> Option<String> {
    home.path().read_dir().ok()?;
    let disk = rustix::fs::statvfs(home.path()).ok()?;
    let prune = "`headlet prune --yes`, after `headlet cancel` for an unfinished job";
    let parts = [
        ("logs", home.logs(), prune),
        ("job records", home.database(), prune),
        ("Python's calls", home.path().join("calls"), prune),
        ("snapshots", home.snapshots(), "`headlet prune --yes --snapshots`"),
        ("lasting folders", home.path().join("storage"), "`headlet storage` lists them for `headlet storage delete`"),
    ];
    let mut parts = Vec::from(parts.map(|(what, path, remedy)| (what, taken_by(&path, TIME_TO_COUNT), remedy)));
    let mut rest = Taken {
        bytes: disk.f_blocks.saturating_sub(disk.f_bfree).saturating_mul(disk.f_frsize),
        files: disk.f_files.saturating_sub(disk.f_ffree),
        is_partial: false,
    };
    for (_, taken, _) in &parts {
        rest.bytes = rest.bytes.saturating_sub(taken.bytes);
        rest.files = rest.files.saturating_sub(taken.files);
    }
    // What there was no time to count would be among them.
    if parts.iter().all(|(_, taken, _)| !taken.is_partial) {
        parts.push((
            "other files",
            rest,
            "not headlet's to delete, though `headlet cancel` ends a job that writes them",
        ));
    }
    let is_by_files = lacks_files(&disk);
    let free = if is_by_files {
        counted(disk.f_favail, "inode")
    } else {
        format_size(disk.f_bavail.saturating_mul(disk.f_frsize))
    };
    Some(format!("the disk has {free} free, and holds {}", largest(parts, is_by_files)))
}

/// Names three, since under a quota the other files on the disk may not count.
fn largest(mut parts: Vec<(&str, Taken, &str)>, by_files: bool) -> String {
    let measure = |taken: &Taken| if by_files { taken.files } else { taken.bytes };
    parts.sort_by_key(|(_, taken, _)| std::cmp::Reverse(measure(taken)));
    let said = parts.iter().filter(|(_, taken, _)| measure(taken) > 0).take(3).map(|(what, taken, remedy)| {
        let amount = if by_files { counted(taken.files, "inode") } else { format_size(taken.bytes) };
        format!("{}{amount} of {what} ({remedy})", if taken.is_partial { "over " } else { "" })
    });
    Vec::from_iter(said).join("; ")
}
