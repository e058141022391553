//! Whether an upload would replace what somebody else has written. A bucket takes whole files, and the last one wins.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::bucket::{LOG, Mounted};
use super::control::RemoteControl;
use super::journal::{self, UploadJournal};
use super::plan::MountPlan;
use super::renames::RenameLog;
use super::versions::{FileVersion, FileVersions};

/// In a mount's folder: each version that it has sent, on a line.
const SENT: &str = "sent";
/// In a mount's folder: each name that a rename took while another version was written to it, on a line.
pub const CLASHED: &str = "clashed";
/// So many questions go to the bucket at a time.
const AT_ONCE: usize = 8;

/// A file that is about to be sent.
pub struct Outgoing {
    /// Its path below the mount.
    pub name: String,
    pub file: PathBuf,
    /// What the job found in the bucket. There is none for a new file, or one that was renamed to this name.
    pub base: Option<FileVersion>,
}

pub struct Referee {
    pub control: RemoteControl,
    /// The bucket, as rclone names it.
    pub target: String,
    pub renames: RenameLog,
    address: String,
    folder: PathBuf,
    mounted_at: u64,
    journal: UploadJournal,
    own: FileVersions,
    own_file: File,
}

impl Referee {
    pub fn new(plan: &MountPlan, folder: &Path, mounted: &Mounted, control: RemoteControl) -> io::Result<Self> {
        let own_file = File::options().append(true).create(true).open(folder.join(SENT))?;
        let mut own = FileVersions::default();
        for line in fs::read_to_string(folder.join(SENT))?.lines() {
            if let Ok(version) = serde_json::from_str(line) {
                own.add(version);
            }
        }
        Ok(Self {
            control,
            target: mounted.remote.target(),
            renames: RenameLog::open(&folder.join(LOG))?,
            address: mounted.remote.address(),
            folder: folder.into(),
            mounted_at: mounted.at,
            journal: UploadJournal::open(plan, folder, mounted.journal_length)?,
            own,
            own_file,
        })
    }

    fn key(&self, name: &str) -> u64 {
        journal::key(format!("{}/{name}", self.address))
    }

    /// A file is judged and sent within one turn.
    pub fn take_turn(&self, name: &str) -> bool {
        self.journal.take_turn(self.key(name))
    }

    pub fn end_turn(&self, name: &str, was_sent: bool) {
        self.journal.end_turn(self.key(name), was_sent);
    }

    pub fn note_own(&mut self, version: &FileVersion) {
        let _ = serde_json::to_string(version).map(|json| self.own_file.write_all(format!("\n{json}").as_bytes()));
        self.own.add(version.clone());
    }

    /// A rename in the bucket cannot be held back, so it is judged afterwards. Returns the names at which it
    /// met another version. Unless this is the last look, a name that is being sent is left for the next.
    pub fn check_renames(&mut self, is_sending: impl Fn(&str) -> bool, is_last: bool) -> io::Result<Vec<String>> {
        self.renames.catch_up()?;
        let mut clashed = Vec::new();
        for (name, was_undone) in self.renames.unchecked().into_iter().filter(|(name, _)| !is_sending(name)) {
            let has_turn = self.take_turn(&name);
            if !has_turn && !is_last {
                continue;
            }
            self.journal.catch_up()?;
            if was_undone || !has_turn || self.journal.is_anothers(self.key(&name)) {
                let mut list = File::options().append(true).create(true).open(self.folder.join(CLASHED))?;
                list.write_all(format!("{name}\n").as_bytes())?;
                clashed.push(name.clone());
            }
            self.end_turn(&name, true);
            self.renames.note_checked(&name);
        }
        Ok(clashed)
    }

    /// Says of each file whether it may be sent. The list ends early, with the group in which an error came.
    pub fn judge(&mut self, files: &[Outgoing]) -> Vec<io::Result<bool>> {
        if let Err(error) = self.journal.catch_up().and_then(|()| self.renames.catch_up()) {
            return vec![Err(error)];
        }
        let (this, mut verdicts) = (&*self, Vec::new());
        for group in files.chunks(AT_ONCE) {
            let answers: Vec<_> = std::thread::scope(|scope| {
                let ask = |file| std::thread::Builder::new().spawn_scoped(scope, move || this.may_send(file));
                let threads: Vec<_> = group.iter().map(ask).collect();
                let panicked = || Err(io::Error::other("the check failed"));
                threads.into_iter().map(|thread| thread?.join().unwrap_or_else(|_| panicked())).collect()
            });
            let has_failed = answers.iter().any(Result::is_err);
            verdicts.extend(answers);
            if has_failed {
                break;
            }
        }
        verdicts
    }

    fn may_send(&self, outgoing: &Outgoing) -> io::Result<bool> {
        if self.renames.is_overtaken(&outgoing.name) {
            return Ok(false);
        }
        let is_replaceable = |stored: &FileVersion| {
            let is_anothers = self.journal.is_anothers(self.key(&outgoing.name));
            let was_found = outgoing.base.as_ref().map_or(stored.time < self.mounted_at, |base| stored.is(base));
            stored.size == 0 || (!is_anothers && (was_found || self.own.has(stored)))
        };
        // A hash can cost far more than a size and a time.
        let look = |with_hash| self.control.version(&self.target, &outgoing.name, with_hash);
        if look(false)?.is_none_or(|stored| is_replaceable(&stored)) {
            return Ok(true);
        }
        match look(true)? {
            Some(stored) if !is_replaceable(&stored) => self.begins_with(&outgoing.file, &stored),
            _ => Ok(true),
        }
    }

    /// Nothing is lost if the file is the same, or only adds to it.
    fn begins_with(&self, file: &Path, stored: &FileVersion) -> io::Result<bool> {
        let size = file.metadata()?.len();
        if stored.hash.is_none() || size < stored.size {
            return Ok(false);
        }
        let name = format!("start-{:x}", fastrand::u64(..));
        let start = self.folder.join(&name);
        if size > stored.size || fs::hard_link(file, &start).is_err() {
            let copied = io::copy(&mut File::open(file)?.take(stored.size), &mut File::create(&start)?);
            copied.inspect_err(|_| _ = fs::remove_file(&start))?;
        }
        let ours = self.control.version(&self.folder.to_string_lossy(), &name, true);
        let _ = fs::remove_file(start);
        Ok(ours?.is_some_and(|ours| ours.hash == stored.hash))
    }
}
