//! The copy of a log that `--output` asks for. Its path is the user's, so a [helper](super::helpers) opens and writes it.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use super::helpers::Helpers;
use super::output::{disk_size, has_room};
use super::patience::Patience;
use super::sys::SingleThreaded;
use super::{program, protocol};
use crate::model::task::{End, Programs};
use crate::model::text::OsText;

/// A task goes on while its file system pauses, until this much has piled up.
const MOST_UNSENT: usize = 16 << 20;
const PIECE: usize = 256 << 10;

/// What the helper tells its worker.
#[derive(Serialize, Deserialize)]
enum CopyNews {
    Opened,
    Wrote(u64),
    Closed,
    /// With the system's error number, if there was one.
    Failed(Option<i32>, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyStage {
    Opening,
    Copying,
    Closing,
}

pub struct LogCopy {
    /// Until the copy is whole, or has failed.
    helper: Option<UnixStream>,
    stage: CopyStage,
    unsent: VecDeque<u8>,
    given: u64,
    written: u64,
    /// When the helper last answered, or something began to wait for it.
    awaited_since: Instant,
}

pub fn cannot_open(path: &OsText, programs: &Programs, error: &io::Error) -> End {
    program::cannot(&format!("write --output {path} in {}", programs.cwd), error, 1)
}

impl LogCopy {
    /// `log` is on the state's disk.
    pub fn start(
        helpers: &mut Helpers,
        alone: SingleThreaded,
        (path, mask): (&Path, Mode),
        programs: &Programs,
        log: &File,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let states_disk = disk_size(log);
        helpers.start(alone, programs.account.as_ref(), Some(theirs.as_fd()), || {
            umask(mask);
            let last = match open(programs.cwd.as_path(), path).and_then(|file| copy(&theirs, file, states_disk)) {
                Ok(()) => CopyNews::Closed,
                Err(error) => CopyNews::Failed(error.raw_os_error(), error.to_string()),
            };
            i32::from(protocol::send(&theirs, &last).is_err())
        })?;
        let (unsent, awaited_since) = (VecDeque::new(), Instant::now());
        Ok(Self { helper: Some(ours), stage: CopyStage::Opening, unsent, given: 0, written: 0, awaited_since })
    }

    pub fn is_opening(&self) -> bool {
        self.helper.is_some() && self.stage == CopyStage::Opening
    }

    pub fn is_closing(&self) -> bool {
        self.helper.is_some() && self.stage == CopyStage::Closing
    }

    pub fn is_full(&self) -> bool {
        self.unsent.len() >= MOST_UNSENT
    }

    /// The bytes that are not known to be in the file.
    pub fn missing(&self) -> u64 {
        self.given.saturating_sub(self.written)
    }

    /// Readable when there is news for [`Self::advance`].
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.helper.as_ref().map(AsFd::as_fd)
    }

    /// When the helper is late, if the task is waiting for it.
    pub fn due(&self, patience: Patience) -> Option<Instant> {
        (self.is_opening() || self.is_closing() || self.is_full()).then(|| self.awaited_since + patience.limit)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.given += bytes.len() as u64;
        if !self.is_full() {
            self.awaited_since = Instant::now();
        }
        if self.helper.is_some() {
            self.unsent.extend(bytes);
            self.send();
        }
    }

    /// No more will come.
    pub fn close(&mut self) {
        if std::mem::replace(&mut self.stage, CopyStage::Closing) != CopyStage::Closing {
            self.awaited_since = Instant::now();
            self.send();
        }
    }

    /// Takes in the helper's news, and sends it more. An error is the end of the copy.
    pub fn advance(&mut self, patience: Patience) -> io::Result<()> {
        let result = self.listen().and_then(|()| match self.due(patience) {
            Some(due) if due <= Instant::now() => Err(patience.ran_out()),
            _ => Ok(()),
        });
        self.send();
        result.inspect_err(|_| self.give_up())
    }

    pub fn give_up(&mut self) {
        // A file system may keep its bad news for the close, and then nothing is known to have arrived.
        if self.is_closing() && self.missing() == 0 {
            self.written = 0;
        }
        self.helper = None;
        self.unsent = VecDeque::new();
    }

    fn listen(&mut self) -> io::Result<()> {
        while let Some(helper) = &self.helper {
            match protocol::receive(helper) {
                Ok(CopyNews::Opened) => self.stage = CopyStage::Copying,
                Ok(CopyNews::Wrote(bytes)) => self.written += bytes,
                Ok(CopyNews::Closed) => self.helper = None,
                Ok(CopyNews::Failed(Some(number), _)) => return Err(io::Error::from_raw_os_error(number)),
                Ok(CopyNews::Failed(None, problem)) => return Err(io::Error::other(problem)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return Err(io::Error::other("the process that writes it has ended")),
            }
            self.awaited_since = Instant::now();
        }
        Ok(())
    }

    /// What the socket does not take now goes with the helper's next news.
    fn send(&mut self) {
        let Some(mut helper) = self.helper.as_ref() else { return };
        while !self.unsent.is_empty() {
            let Ok(sent) = helper.write(self.unsent.as_slices().0) else { return };
            self.unsent.drain(..sent);
        }
        if self.stage == CopyStage::Closing {
            let _ = helper.shutdown(Shutdown::Write);
        }
    }
}

/// It appends, so that a mistaken path destroys nothing.
fn open(cwd: &Path, path: &Path) -> io::Result<File> {
    // A mistyped directory must not be made here.
    fs::metadata(cwd)?;
    let path = cwd.join(path);
    path.parent().map(fs::create_dir_all).transpose()?;
    let not_plain = || io::Error::other("it is not a plain file");
    if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
        return Err(not_plain());
    }
    // A named pipe may have been put there since, and opening one would wait for its reader.
    let file = File::options().append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    // In /proc, a process may write to its own files whoever it is.
    match file.metadata()?.is_file() && rustix::fs::fstatfs(&file)?.f_type != rustix::fs::PROC_SUPER_MAGIC {
        true => Ok(file),
        false => Err(not_plain()),
    }
}

fn copy(mut worker: &UnixStream, mut file: File, states_disk: Option<u64>) -> io::Result<()> {
    // Device numbers would not tell, since each subvolume of one disk has its own.
    let shares_the_states_disk = disk_size(&file) == states_disk;
    let mut size = file.metadata()?.len();
    protocol::send(worker, &CopyNews::Opened)?;
    let mut piece = vec![0; PIECE];
    while let count @ 1.. = worker.read(&mut piece)? {
        if shares_the_states_disk && !has_room(&file, size, count as u64, false) {
            return Err(io::Error::other("the disk, which also holds headlet's state, is nearly full"));
        }
        file.write_all(&piece[..count])?;
        size += count as u64;
        protocol::send(worker, &CopyNews::Wrote(count as u64))?;
    }
    Ok(nix::unistd::close(file)?)
}
