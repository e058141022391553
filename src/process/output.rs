//! A task's output, on its way from a pipe to its log.
//!
//! The task never has the log open, so it cannot truncate it, and a full disk is the worker's
//! concern alone.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use super::log_copy::LogCopy;
use super::terminal::{self, screen::Emulator};
use crate::model::input::Screen;
use crate::model::task::Outcome;
use crate::model::text::OsText;
use crate::model::units::format_size;
use crate::store::logs::trim;
use crate::store::room::floor;

/// A pipe that is found full grows to this, so that a fast writer wakes the worker less often. A
/// user's pipes share one allowance, so quiet ones stay small.
const LARGE_PIPE: u64 = 1 << 20;
const SMALL_PIPE: u64 = 64 << 10;
/// Drawing can be slow, and the worker has deadlines to keep. So it takes small pieces, for this long at a time.
const TIME_TO_DRAW: Duration = Duration::from_millis(5);
const PIECE_TO_DRAW: u64 = 4096;

/// `append` is for a log that several processes write. It rules out `splice`.
pub fn open_log(path: &Path, append: bool) -> io::Result<File> {
    let open = || File::options().read(true).write(true).append(append).create(true).mode(0o600).open(path);
    open().or_else(|error| match (error.kind(), path.parent()) {
        (io::ErrorKind::NotFound, Some(folder)) => crate::store::home::create_private(folder).and_then(|()| open()),
        _ => Err(error),
    })
}

/// Where a task's processes write.
pub enum Output {
    /// The worker's own stdout and stderr.
    Inherited,
    /// A log that other programs own and write too.
    Direct(File),
    Piped(Relay),
}

impl Output {
    /// Makes `link` lead to `target`, which is created if need be.
    pub fn linked(link: &Path, target: &Path) -> io::Result<Self> {
        let log = open_log(target, true)?;
        link.parent().map(crate::store::home::create_private).transpose()?;
        let _ = std::fs::remove_file(link);
        std::os::unix::fs::symlink(target, link).map(|()| Self::Direct(log))
    }

    /// `channel` is the end that the worker reads and the one that the task writes, of a pipe or of a terminal.
    pub fn relayed(path: &Path, limit: Option<u64>, (reader, writer): (OwnedFd, OwnedFd)) -> io::Result<Self> {
        let log = BoundedLog::new(open_log(path, false)?, limit);
        // A job can open the pipe for reading too, and take what was just counted.
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Self::Piped(Relay { reader: reader.into(), writer, log, copy: None, is_terminal: false, emulator: None }))
    }

    pub fn for_task(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Inherited => None,
            Self::Direct(log) => Some(log.as_fd()),
            Self::Piped(relay) => {
                // An earlier step may have set it, and then this one's writes would fail on a full pipe.
                let _ = rustix::io::ioctl_fionbio(&relay.writer, false);
                Some(relay.writer.as_fd())
            }
        }
    }

    pub fn log_size(&self) -> Option<u64> {
        match self {
            Self::Inherited => None,
            Self::Direct(log) | Self::Piped(Relay { log: BoundedLog { file: log, .. }, .. }) => {
                (&*log).seek(SeekFrom::End(0)).ok()
            }
        }
    }

    /// Less than its size, once a limit has dropped its start.
    pub fn disk_taken(&self) -> u64 {
        let Self::Piped(relay) = self else { return 0 };
        relay.log.file.metadata().map_or(0, |log| log.blocks() * 512)
    }

    pub fn relay(&mut self) -> Option<&mut Relay> {
        if let Self::Piped(relay) = self { Some(relay) } else { None }
    }

    pub fn copy(&self) -> Option<&LogCopy> {
        if let Self::Piped(relay) = self { relay.copy.as_ref() } else { None }
    }

    /// Adds a line of headlet's own to the log.
    pub fn note(&mut self, note: &str) {
        if let Self::Piped(relay) = self {
            let line = format!("\nheadlet: {note}\n");
            relay.log.append(line.as_bytes(), line.len() as u64);
        }
    }

    /// Readable when there is something for [`Relay::pass_on`]. A copy that is far behind holds the task up.
    pub fn waiting(&self) -> Option<BorrowedFd<'_>> {
        let Self::Piped(relay) = self else { return None };
        (!relay.copy.as_ref().is_some_and(LogCopy::is_full)).then(|| relay.reader.as_fd())
    }
}

pub struct Relay {
    reader: PipeReader,
    /// Kept for later steps. An empty tree ends a task, and the pipe's closing never does.
    writer: OwnedFd,
    log: BoundedLog,
    pub copy: Option<LogCopy>,
    is_terminal: bool,
    emulator: Option<Box<Emulator>>,
}

impl Relay {
    pub fn log(&self) -> &File {
        &self.log.file
    }

    pub fn read_as_terminal(&mut self) {
        self.is_terminal = true;
        self.emulator = Emulator::new(terminal::size_of(&self.reader).unwrap_or_default()).map(Box::new);
    }

    pub fn screen(&mut self) -> Option<Screen> {
        let drawing = OsText::from_bytes(self.emulate(|emulator| emulator.drawing())?);
        Some(Screen { drawing, log_offset: self.log.file.seek(SeekFrom::End(0)).ok()? })
    }

    /// A panic on odd output costs the screen, and not the job.
    pub fn emulate<T>(&mut self, work: impl FnOnce(&mut Emulator) -> T) -> Option<T> {
        let mut emulator = self.emulator.take()?;
        let size = terminal::size_of(&self.reader).unwrap_or_default();
        let done = catch_unwind(AssertUnwindSafe(|| {
            emulator.resize(size);
            work(&mut emulator)
        }));
        self.emulator = done.is_ok().then_some(emulator);
        done.ok()
    }

    /// Moves what is in the pipe now. It never waits for more.
    pub fn pass_on(&mut self) {
        if self.emulator.is_some() {
            let began = Instant::now();
            while self.copy_through(PIECE_TO_DRAW) == PIECE_TO_DRAW && began.elapsed() < TIME_TO_DRAW {}
            return;
        }
        // A terminal does not count what is still on its way.
        let waiting = if self.is_terminal { LARGE_PIPE } else { rustix::io::ioctl_fionread(&self.reader).unwrap_or(0) };
        if (SMALL_PIPE / 2..=SMALL_PIPE).contains(&waiting) {
            let _ = rustix::pipe::fcntl_setpipe_size(&self.reader, LARGE_PIPE as usize);
        }
        if !self.is_terminal && self.copy.is_none() {
            return self.log.append(&self.reader, waiting);
        }
        self.copy_through(waiting);
    }

    /// For output that has more readers than the log. Returns how many bytes there were.
    fn copy_through(&mut self, most: u64) -> u64 {
        let mut bytes = Vec::with_capacity(most.min(PIECE_TO_DRAW) as usize);
        let _ = (&self.reader).take(most).read_to_end(&mut bytes);
        let count = bytes.len() as u64;
        self.emulate(|emulator| emulator.print(&bytes));
        if let Some(copy) = &mut self.copy {
            copy.write(&bytes);
        }
        self.log.append(&bytes[..], bytes.len() as u64);
        count
    }

    /// Takes the last of the output, and has the copy closed.
    pub fn take_the_rest(&mut self) {
        self.emulator = None;
        self.pass_on();
        if let Some(copy) = &mut self.copy {
            copy.close();
        }
    }

    /// Says in the outcome where all of the output went.
    pub fn finish(&mut self, outcome: &mut Outcome) {
        self.log.close_gap();
        outcome.logged_output = self.log.written;
        outcome.dropped_output = self.log.dropped;
        outcome.uncopied_output = self.copy.as_ref().map_or(0, LogCopy::missing);
    }
}

/// A log that keeps to its limit, and drops output rather than fill the disk.
pub struct BoundedLog {
    file: File,
    limit: Option<u64>,
    /// The limit has dropped all that came before this byte.
    kept_from: u64,
    /// Bytes dropped for want of room since the last one that was written.
    gap: u64,
    dropped: u64,
    written: u64,
}

impl BoundedLog {
    pub fn new(file: File, limit: Option<u64>) -> Self {
        let kept_from = if limit.is_some() { trim::kept_from(&file) } else { 0 };
        Self { file, limit, kept_from, gap: 0, dropped: 0, written: 0 }
    }

    /// Takes that many bytes from `source`, whether or not there is room for them.
    pub fn append(&mut self, source: impl Read, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let mut source = source.take(bytes);
        let size = self.file.seek(SeekFrom::End(0)).unwrap_or(0);
        if !has_room(&self.file, size - self.kept_from.min(size), bytes, self.gap > 0) {
            return self.drop_output(source, bytes);
        }
        self.close_gap();
        if io::copy(&mut source, &mut self.file).is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            // What was read and then not written is lost too.
            let written = self.file.stream_position().unwrap_or(size).saturating_sub(size);
            return self.drop_output(source, bytes.saturating_sub(written).max(1));
        }
        self.written += bytes - source.limit();
        if let Some(limit) = self.limit
            && size + bytes > self.kept_from.saturating_add(limit)
        {
            // An eighth goes at once, so that this is rare.
            let cut = size + bytes - (limit - limit / 8);
            self.kept_from = trim::drop_before(&self.file, cut).unwrap_or(self.kept_from);
        }
    }

    fn drop_output(&mut self, mut source: impl Read, dropped: u64) {
        if self.gap == 0 {
            let _ = self.file.write_all(b"\nheadlet: the disk is nearly full, so output is dropped from here\n");
        }
        let _ = io::copy(&mut source, &mut io::sink());
        self.gap += dropped;
        self.dropped += dropped;
    }

    pub fn close_gap(&mut self) {
        if self.gap > 0 {
            let mark = format!("headlet: {} of output was dropped here\n", format_size(self.gap));
            let _ = self.file.write_all(mark.as_bytes());
            self.gap = 0;
        }
    }
}

pub(super) fn disk_size(file: &File) -> Option<u64> {
    rustix::fs::fstatvfs(file).ok().map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize))
}

/// Whether a log of this size may grow by that many bytes.
pub(super) fn has_room(log: &File, log_size: u64, bytes: u64, is_dropping: bool) -> bool {
    let Ok(disk) = rustix::fs::fstatvfs(log) else { return true };
    let total = disk.f_blocks.saturating_mul(disk.f_frsize);
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    // Some file systems have no size.
    total == 0 || free >= bytes + floor::room_for_log_to_keep(total, log_size + bytes, is_dropping)
}
