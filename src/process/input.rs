//! A task's stdin, in its worker. Pieces come over a socket of their own, so they pass through no actor, and the task
//! keeps its pipe or terminal while there is no agent.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::poll::PollFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use super::protocol;
use crate::model::ids::TaskId;
use crate::model::input::{Delivery, WindowSize};
use crate::store::home;

/// An agent that is stopped in the middle of a piece must not stop the worker.
const TIME_TO_SEND: Duration = Duration::from_secs(5);
const CTRL_D: u8 = 4;

/// Returns the worker's end and the task's.
pub fn open_terminal(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    // Otherwise a backspace erases half of a character.
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    resize(ours.as_fd(), size)?;
    Ok((ours, theirs))
}

fn resize(terminal: BorrowedFd<'_>, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

pub struct Feed {
    path: PathBuf,
    listener: UnixListener,
    /// The task's end.
    pub theirs: OwnedFd,
    /// `None` once a pipe has been closed.
    ours: Option<File>,
    pub is_terminal: bool,
    last_number: u64,
    current: Option<Piece>,
}

struct Piece {
    sender: UnixStream,
    data: Vec<u8>,
    written: usize,
    closes: bool,
}

impl Feed {
    pub fn new(path: &Path, ours: OwnedFd, theirs: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&ours, true)?;
        let is_terminal = termios::isatty(&theirs);
        let listener = home::listen(path)?;
        Ok(Self {
            path: path.into(),
            listener,
            theirs,
            ours: Some(ours.into()),
            is_terminal,
            last_number: 0,
            current: None,
        })
    }

    /// What [`advance`](Self::advance) waits for. Until the task has taken one piece, the next waits in the socket.
    pub fn awaited(&self) -> (BorrowedFd<'_>, PollFlags) {
        match self.ours.as_ref().filter(|_| self.current.is_some()) {
            Some(ours) => (ours.as_fd(), PollFlags::POLLOUT),
            None => (self.listener.as_fd(), PollFlags::POLLIN),
        }
    }

    pub fn advance(&mut self, task: TaskId) {
        let Some(mut piece) = self.current.take().or_else(|| self.receive(task)) else { return };
        while let Some(ours) = self.ours.as_mut().filter(|_| piece.written < piece.data.len()) {
            match ours.write(&piece.data[piece.written..]) {
                Ok(count) => piece.written += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.current = Some(piece),
                Err(_) => break,
            }
        }
        self.ours.take_if(|_| piece.closes);
        let _ = piece.sender.write(&[0]);
    }

    fn receive(&mut self, task: TaskId) -> Option<Piece> {
        let (sender, _) = self.listener.accept().ok()?;
        let peer = rustix::net::sockopt::socket_peercred(&sender).ok()?;
        home::may_connect(peer.uid.as_raw()).then_some(())?;
        sender.set_read_timeout(Some(TIME_TO_SEND)).ok()?;
        let input = protocol::receive::<Delivery>(&sender).ok().filter(|delivery| delivery.task == task)?.input;
        if let Some(size) = input.size.filter(|_| self.is_terminal) {
            let _ = resize(self.theirs.as_fd(), size);
        }
        let mut data = input.data.into_bytes();
        data.extend((input.is_last && self.is_terminal).then_some(CTRL_D));
        if input.number != 0 && std::mem::replace(&mut self.last_number, input.number) == input.number {
            data.clear();
        }
        Some(Piece { sender, data, written: 0, closes: input.is_last && !self.is_terminal })
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
