//! A task's stdin, in its worker. Pieces come over a socket of their own, so they pass through no actor, and the task
//! keeps its pipe or terminal while there is no agent.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::output::Relay;
use super::terminal::keyboard::{self, Ends, Keyboard};
use super::{protocol, sys, terminal};
use crate::model::ids::TaskId;
use crate::model::input::{Delivery, Input};
use crate::model::text::OsText;
use crate::store::home;

/// An agent that is stopped in the middle of a piece must not stop the worker.
const TIME_TO_SEND: Duration = Duration::from_secs(5);
/// One for each sender. Any more are turned away, and come again.
const MOST_PIECES: usize = 8;

pub struct Feed {
    path: PathBuf,
    listener: UnixListener,
    /// The task's end.
    pub theirs: OwnedFd,
    /// `None` once a pipe has been closed.
    ours: Option<OwnedFd>,
    /// `None` for a pipe.
    pub keyboard: Option<Keyboard>,
    /// That of the last piece that was done with.
    last_number: u64,
    pieces: VecDeque<Piece>,
}

struct Piece {
    sender: UnixStream,
    input: Input,
    written: usize,
}

impl Piece {
    /// One that has begun stays, since its sender may only be waiting for the next agent.
    fn is_given_up(&self) -> bool {
        self.written == 0 && sys::readable([Some(self.sender.as_fd())], Some(Duration::ZERO)) == [true]
    }
}

fn acknowledge(mut sender: &UnixStream) {
    let _ = sender.write(&[0]);
}

impl Feed {
    pub fn new(path: &Path, ours: OwnedFd, theirs: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok(Self {
            path: path.into(),
            listener: home::listen(path)?,
            keyboard: rustix::termios::isatty(&theirs).then(Keyboard::default),
            theirs,
            ours: Some(ours),
            last_number: 0,
            pieces: VecDeque::new(),
        })
    }

    /// Readable when there is something to [`receive`](Self::receive).
    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Writable when [`advance`](Self::advance) can go on.
    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.ours.as_ref().filter(|_| !self.pieces.is_empty()).map(AsFd::as_fd)
    }

    /// When [`advance`](Self::advance) must be called all the same.
    pub fn due(&self) -> Option<Instant> {
        self.keyboard.as_ref().filter(|_| self.pieces.is_empty())?.due()
    }

    /// Only bytes wait for those before them. So input that the task never reads keeps nobody from attaching.
    pub fn receive(&mut self, task: TaskId, output: Option<&mut Relay>) {
        let Some((sender, Delivery { mut input, wants_screen, .. })) = self.accept(task) else { return };
        let theirs = self.theirs.as_fd();
        if self.keyboard.is_some() {
            terminal::restart_output(theirs);
            let _ = input.size.map(|size| terminal::resize(theirs, size));
        }
        let is_repeat_of = |number: u64| input.number != 0 && input.number == number;
        if is_repeat_of(self.last_number) || (input.data.as_bytes().is_empty() && !input.is_last) {
            acknowledge(&sender);
            if wants_screen && let Some(screen) = output.and_then(Relay::screen) {
                let _ = protocol::send(&sender, &screen);
            }
            return;
        }
        if let Some(first_try) = self.pieces.iter_mut().find(|piece| is_repeat_of(piece.input.number)) {
            first_try.sender = sender;
            return;
        }
        if self.keyboard.is_some() && keyboard::is_interrupt(theirs, input.data.as_bytes()) {
            keyboard::drop_unread_input(theirs);
            for overtaken in self.pieces.drain(..) {
                acknowledge(&overtaken.sender);
            }
        }
        self.pieces.retain(|piece| !piece.is_given_up());
        if self.pieces.len() == MOST_PIECES {
            return;
        }
        let typed = input.data.as_bytes();
        let kept = output.and_then(|output| output.emulate(|it| it.answers.without_repeats(typed, Instant::now())));
        input.data = kept.map_or(input.data, OsText::from_bytes);
        self.pieces.push_back(Piece { sender, input, written: 0 });
    }

    fn accept(&self, task: TaskId) -> Option<(UnixStream, Delivery)> {
        let (sender, _) = self.listener.accept().ok()?;
        let peer = rustix::net::sockopt::socket_peercred(&sender).ok()?;
        home::may_connect(peer.uid.as_raw()).then_some(())?;
        sender.set_read_timeout(Some(TIME_TO_SEND)).ok()?;
        sender.set_write_timeout(Some(TIME_TO_SEND)).ok()?;
        let delivery = protocol::receive::<Delivery>(&sender).ok().filter(|delivery| delivery.task == task)?;
        Some((sender, delivery))
    }

    /// Writes as much as the task's stdin takes now.
    pub fn advance(&mut self) {
        while let Some(mut piece) = self.pieces.pop_front() {
            if self.write(&mut piece).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return self.pieces.push_front(piece);
            }
            match &mut self.keyboard {
                _ if !piece.input.is_last => {}
                Some(keyboard) => keyboard.end_input(),
                None => self.ours = None,
            }
            self.last_number = piece.input.number;
            acknowledge(&piece.sender);
        }
        if let (Some(keyboard), Some(ours)) = (&mut self.keyboard, &self.ours) {
            keyboard.repeat_end(Ends { ours: ours.as_fd(), theirs: self.theirs.as_fd() });
        }
    }

    fn write(&mut self, piece: &mut Piece) -> io::Result<()> {
        let data = piece.input.data.as_bytes();
        while let Some(ours) = self.ours.as_ref().filter(|_| piece.written < data.len()) {
            let rest = &data[piece.written..];
            piece.written += match &mut self.keyboard {
                Some(keyboard) => keyboard.press(Ends { ours: ours.as_fd(), theirs: self.theirs.as_fd() }, rest)?,
                None => rustix::io::write(ours, rest)?,
            };
        }
        Ok(())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
