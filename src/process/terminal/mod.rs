//! A job's terminal, in its worker: what is typed on it, and what it shows.

mod answers;
pub mod escapes;
pub mod keyboard;
pub mod modes;
pub mod screen;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::poll::PollFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Action, InputModes, OptionalActions, Winsize};

use super::sys;
use crate::model::input::WindowSize;

/// Returns the worker's end and the task's.
pub fn open(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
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

pub fn resize(terminal: BorrowedFd<'_>, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// A terminal that has no size says 0.
pub fn size_of(terminal: impl AsFd) -> Option<WindowSize> {
    let size = termios::tcgetwinsize(terminal).ok()?;
    (size.ws_col > 0 && size.ws_row > 0).then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Undoes a Ctrl-S without typing anything. `theirs` is the task's end.
pub fn restart_output(theirs: BorrowedFd<'_>) {
    if !is_ready(theirs, PollFlags::POLLOUT) {
        // The kernel restarts only what was stopped in the same way.
        let _ = termios::tcflow(theirs, Action::OOff);
        let _ = termios::tcflow(theirs, Action::OOn);
    }
}

fn is_ready(terminal: BorrowedFd<'_>, events: PollFlags) -> bool {
    sys::ready([Some((terminal, events))], Some(std::time::Duration::ZERO)) == [true]
}
