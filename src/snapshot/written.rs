//! Keeps what a run that succeeded wrote in the user's own directory, before a rerun writes there.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::copy::{Copier, is_unreadable};
use crate::model::error::{Doing, Error, Result};
use crate::model::sequel::PastRuns;
use crate::model::text::{counted, printable};
use crate::model::time::Timestamp;
use crate::model::units::format_size;

/// The directory may be a whole home folder.
const MOST_ENTRIES: usize = 500_000;
const MOST_TIME: Duration = Duration::from_secs(10);
const MOST_BYTES: u64 = 20 << 30;
/// No job's results are in these.
const SKIPPED: [&str; 6] = [".git", ".cache", "__pycache__", "node_modules", "site-packages", "headlet-snapshots"];
const OF_THE_KERNEL: [&str; 3] = ["/proc", "/sys", "/dev"];

/// The files that were last changed during some runs.
#[derive(Default)]
pub struct Written {
    /// Each with its path within the copy.
    files: Vec<(PathBuf, PathBuf, Metadata)>,
    /// A directory that was too large to look through.
    unfinished: Option<PathBuf>,
}

impl Written {
    /// `root` is where the copy will be. It is an error if there are some, and they cannot all be kept.
    pub fn find(runs: &PastRuns, root: &Path) -> Result<Self> {
        let free = root.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        let free = free.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        let state = root.ancestors().nth(2).and_then(|state| state.canonicalize().ok());
        Self::search(runs, state.as_deref(), MOST_ENTRIES).within(MOST_BYTES.min(free / 2))
    }

    /// The top levels come first, since that is where outputs mostly are.
    fn search(runs: &PastRuns, state: Option<&Path>, mut entries_left: usize) -> Self {
        let place = |at: usize| match runs.directories.len() {
            1 => PathBuf::from("outputs"),
            _ => format!("outputs-{at}").into(),
        };
        let tops = runs.directories.iter().enumerate();
        let mut waiting =
            VecDeque::from_iter(tops.filter_map(|(at, top)| Some((top.as_path().canonicalize().ok()?, place(at), at))));
        let tops: HashSet<PathBuf> = waiting.iter().map(|(top, ..)| top.clone()).collect();
        let (mut written, started) = (Self::default(), Instant::now());
        while let Some((directory, copy, top)) = waiting.pop_front() {
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                if entries_left == 0 || started.elapsed() > MOST_TIME {
                    return Self { unfinished: Some(runs.directories[top].as_path().into()), ..written };
                }
                entries_left -= 1;
                let (path, Ok(found)) = (entry.path(), entry.metadata()) else { continue };
                if found.is_dir() {
                    if Some(path.as_path()) != state && !tops.contains(&path) && may_hold_results(&path) {
                        waiting.push_back((path, copy.join(entry.file_name()), top));
                    }
                } else if is_from(runs, &found) && !is_unreadable(&path, &found) {
                    written.files.push((path, copy.join(entry.file_name()), found));
                }
            }
        }
        written
    }

    fn within(self, most_bytes: u64) -> Result<Self> {
        let Some((first, ..)) = self.files.first() else { return Ok(self) };
        let bytes = self.files.iter().fold(0u64, |sum, (.., found)| sum.saturating_add(found.len()));
        let cause = match &self.unfinished {
            Some(directory) => format!("{directory:?} has too many files to find the rest"),
            None if bytes > most_bytes => format!("{} is too much to keep a copy of", format_size(bytes)),
            None => return Ok(self),
        };
        Err(Error::invalid(format_args!(
            "the rerun could overwrite what a run that succeeded wrote, such as {first:?}, and {cause}; add --snapshot \
             to run it in a copy, or submit the command anew"
        )))
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// What the user should know, once the files are in `root`.
    pub fn note(&self, root: &Path) -> Option<String> {
        if let Some(directory) = &self.unfinished {
            return Some(format!("{directory:?} has too many files to look through; no earlier outputs were copied"));
        }
        let (_, first, _) = self.files.first()?;
        let is_in_one = self.files.iter().all(|(_, copy, _)| copy.iter().next() == first.iter().next());
        let place = PathBuf::from_iter(root.iter().chain(first.iter().take(is_in_one.into())));
        Some(format!(
            "it runs where an earlier run succeeded; a copy of what that wrote ({}) is in {}",
            counted(self.files.len(), "file"),
            printable(&place.to_string_lossy())
        ))
    }

    pub fn copy(&self, root: &Path, copier: &mut Copier<'_>) -> Result<()> {
        for (source, copy, found) in &self.files {
            let target = root.join(copy);
            copier.make_parents(&target)?;
            match copier.entry(source, &target, found) {
                Err(error) if error.kind() == ErrorKind::NotFound && !source.exists() => {}
                copied => copied.doing(format_args!("keep a copy of {source:?}"))?,
            }
        }
        Ok(())
    }
}

fn may_hold_results(directory: &Path) -> bool {
    let is_environment = || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| directory.join(mark).exists());
    !SKIPPED.iter().any(|name| directory.ends_with(name))
        && !OF_THE_KERNEL.iter().any(|path| directory == Path::new(path))
        && !is_environment()
}

fn is_from(runs: &PastRuns, found: &Metadata) -> bool {
    // Files are stamped by a coarser clock, and on some file systems in whole seconds.
    let lag = Duration::from_millis(if found.mtime_nsec() == 0 { 2000 } else { 20 });
    let is_during =
        |changed| runs.times.iter().any(|&(start, end)| (start.minus(lag)..=end.plus(lag)).contains(&changed));
    (found.is_file() || found.is_symlink()) && found.modified().map(Timestamp::from).is_ok_and(is_during)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_much_is_refused_only_if_outputs_were_found() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a", "b", "c"] {
            fs::write(folder.path().join(name), "1234").unwrap();
        }
        let until = |end| PastRuns {
            directories: vec![folder.path().into()],
            times: vec![(Timestamp::default(), Timestamp::from_micros(end))],
        };
        let verdict = |end, entries, bytes| Written::search(&until(end), None, entries).within(bytes);
        assert_eq!(verdict(u64::MAX, 3, 12).unwrap().files.len(), 3);
        for (entries, bytes, cause) in [(2, 12, "too many files"), (3, 11, "too much")] {
            let error = verdict(u64::MAX, entries, bytes).err().unwrap().to_string();
            assert!(error.contains(cause) && error.contains("--snapshot"), "{error}");
        }
        assert!(verdict(1, 2, 0).unwrap().is_empty());
    }
}
