//! Renames of files that are in the bucket already. rclone does those there at once, past the courier, and tells of them
//! only in its log.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

const INFO: &str = " INFO  : ";
const RENAMED: [&str; 2] = [": Copied (server-side copy) to: ", ": Moved (server-side) to: "];
/// Begins a line of headlet's own, which tells a later reader that a rename has been dealt with.
const CHECKED: &str = "checked the rename to ";
/// rclone adds a line each second. A log of this size is cut down to its last complaints.
const LONGEST: u64 = 1 << 20;
const COMPLAINTS: usize = 100;

/// A closed file in the cache that has not been sent.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Waiting {
    Due,
    /// A file that was not cached took its name at this time. rclone overlooks that, and would send the old one over it.
    Replaced(SystemTime),
    /// The job has opened the name since, and was given the old file.
    Reopened,
}

pub struct RenameLog {
    file: File,
    read_to: u64,
    waiting: HashMap<String, Waiting>,
    /// New names that have yet to be compared with what other jobs have sent, and whether this mount's own upload of
    /// an older file ended after the rename.
    unchecked: HashMap<String, bool>,
    complaints: VecDeque<String>,
}

/// Makes it log what is read here, whatever the user's variables say.
pub fn have_logged(rclone: &mut Command) {
    for name in ["QUIET", "VERBOSE", "LOG_FILE", "SYSLOG", "LOG_SYSTEMD", "USE_JSON_LOG"] {
        rclone.env_remove(format!("RCLONE_{name}"));
    }
    rclone.env("RCLONE_LOG_LEVEL", "INFO").env("RCLONE_LOG_FORMAT", "date,time,microseconds,UTC");
}

impl RenameLog {
    pub fn open(log: &Path) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(log)?;
        Ok(Self { file, read_to: 0, waiting: HashMap::new(), unchecked: HashMap::new(), complaints: VecDeque::new() })
    }

    pub fn catch_up(&mut self) -> io::Result<()> {
        let (mut reader, mut line) = (BufReader::new(self.file.try_clone()?), Vec::new());
        reader.seek(SeekFrom::Start(self.read_to))?;
        while reader.read_until(b'\n', &mut line)? > 0 && line.pop() == Some(b'\n') {
            self.read_to += line.len() as u64 + 1;
            self.hear(&String::from_utf8_lossy(&line));
            line.clear();
        }
        let is_settled = self.waiting.is_empty() && self.unchecked.is_empty();
        if is_settled && self.read_to > LONGEST && self.file.metadata()?.len() == self.read_to {
            self.file.set_len(0)?;
            self.read_to = 0;
            let _ = self.file.write_all(String::from_iter(self.complaints.drain(..)).as_bytes());
        }
        Ok(())
    }

    fn hear(&mut self, line: &str) {
        if let Some(name) = line.strip_prefix(CHECKED) {
            self.unchecked.remove(name);
        } else if let Some((time, news)) = line.split_once(INFO) {
            self.hear_news(time, news);
        } else {
            self.complaints.push_back(format!("{line}\n"));
            self.complaints.drain(..self.complaints.len().saturating_sub(COMPLAINTS));
        }
    }

    fn hear_news(&mut self, time: &str, news: &str) {
        if let Some((_, new)) = RENAMED.iter().find_map(|words| news.split_once(words)) {
            self.unchecked.entry(new.into()).or_default();
            if let Some(old) = self.waiting.get_mut(new) {
                let time = humantime::parse_rfc3339_weak(&time.replace('/', "-"));
                *old = time.map_or(Waiting::Reopened, Waiting::Replaced);
            }
        }
        let Some((name, news)) = news.split_once(": vfs cache: ") else { return };
        if news.starts_with("queuing for upload") {
            let is_due = self.waiting.get(name).is_none_or(|known| *known == Waiting::Due);
            self.waiting.insert(name.into(), if is_due { Waiting::Due } else { Waiting::Reopened });
        } else if news.starts_with("upload succeeded") {
            if self.waiting.remove(name).is_some_and(|known| known != Waiting::Due) {
                self.unchecked.insert(name.into(), true);
            }
        } else if news.starts_with("removed cache file") {
            self.waiting.remove(name);
        } else if let Some(quoted) = news.strip_prefix("renamed in cache to ") {
            let moved = self.waiting.remove(name);
            // Go quotes a name as JSON does, but for some characters that cannot be printed.
            let Ok(new) = serde_json::from_str::<String>(quoted) else { return };
            self.waiting.remove(&new);
            self.waiting.extend(moved.map(|moved| (new, moved)));
        }
    }

    /// Whether sending the cache's file of this name would undo a rename.
    pub fn is_overtaken(&self, name: &str) -> bool {
        self.waiting.get(name).is_some_and(|known| *known != Waiting::Due)
    }

    /// Whether a disk would no longer have it, and the job has not touched it since.
    pub fn is_obsolete(&self, name: &str, file: &Path) -> bool {
        let Some(&Waiting::Replaced(at)) = self.waiting.get(name) else { return false };
        // A full disk may have cost the log a line.
        file.metadata().is_ok_and(|about| {
            SystemTime::UNIX_EPOCH + Duration::new(about.ctime().unsigned_abs(), about.ctime_nsec() as u32) <= at
        })
    }

    pub fn unchecked(&self) -> HashMap<String, bool> {
        self.unchecked.clone()
    }

    pub fn note_checked(&mut self, name: &str) {
        self.unchecked.remove(name);
        let _ = self.file.write_all(format!("{CHECKED}{name}\n").as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_is_cut_down_to_its_complaints_once_no_file_waits() {
        let path = tempfile::NamedTempFile::new().unwrap();
        let mut log = RenameLog::open(path.path()).unwrap();
        let mut add = |text: String| {
            log.file.write_all(text.as_bytes()).unwrap();
            log.catch_up().unwrap();
            std::fs::read_to_string(path.path()).unwrap()
        };
        add(format!("ERROR : full\n{INFO}a: vfs cache: queuing for upload in 1s\n"));
        assert!(add(format!("{INFO}vfs cache: cleaned\n").repeat(50_000)).len() as u64 > LONGEST);
        assert_eq!(add(format!("{INFO}a: vfs cache: upload succeeded try #1\n")), "ERROR : full\n");
    }
}
