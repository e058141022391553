//! Typing on a job's terminal, so that no key stalls the job, no long line is cut, and the input can end.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, LocalModes, QueueSelector, SpecialCodeIndex as Key, Termios};

/// While the kernel edits a line, it drops all but the first 4095 bytes.
const LONGEST_LINE: usize = 4000;
/// How long a Ctrl-D is left for a reader that may not be there.
const OFFER: Duration = Duration::from_millis(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Keyboard {
    /// The bytes of the line that the kernel is editing.
    line_length: usize,
    last_line: LastLine,
    end: Option<EndOfInput>,
    /// Ctrl-Z would stop a program that is saving.
    pub ignores_suspend: bool,
}

/// A prompt that edits its own input takes Ctrl-D for the end only once that is empty.
#[derive(Default)]
struct LastLine {
    is_open: bool,
    /// It is then part of a block, which a blank line ends.
    is_indented: bool,
}

impl LastLine {
    fn note(&mut self, typed: &[u8]) {
        for byte in typed {
            if !self.is_open {
                self.is_indented = b" \t".contains(byte);
            }
            self.is_open = !b"\r\n".contains(byte);
        }
    }

    /// Enter could also answer a question, so there are no more than the input lacks.
    fn take_enter(&mut self) -> bool {
        std::mem::take(&mut self.is_open) || std::mem::take(&mut self.is_indented)
    }
}

/// A terminal cannot be closed, and Ctrl-D ends only one read. So each reader is given one in turn.
struct EndOfInput {
    due: Instant,
    pause: Duration,
    /// Whether the last look found all input read.
    was_read: bool,
    is_on_offer: bool,
}

/// Both ends of a terminal.
#[derive(Clone, Copy)]
pub struct Ends<'a> {
    pub ours: BorrowedFd<'a>,
    pub theirs: BorrowedFd<'a>,
}

impl Keyboard {
    /// Types the first of these keys, and returns how many are done with.
    pub fn press(&mut self, terminal: Ends<'_>, keys: &[u8]) -> io::Result<usize> {
        self.end = None;
        let modes = termios::tcgetattr(terminal.theirs)?;
        // After Ctrl-S the job would block at its next print, though nobody may be there to press Ctrl-Q.
        let stop = key(&modes, Key::VSTOP).filter(|_| modes.input_modes.contains(InputModes::IXON));
        let suspend = signal_key(&modes, Key::VSUSP).filter(|_| self.ignores_suspend);
        let is_left_out = |&byte: &u8| [stop, suspend].contains(&Some(byte));
        if keys.first().is_some_and(is_left_out) {
            return Ok(keys.iter().take_while(|byte| is_left_out(byte)).count());
        }
        let edits_lines = modes.local_modes.contains(LocalModes::ICANON);
        if self.line_length == LONGEST_LINE {
            // Within a line, Ctrl-D hands over what has been typed so far.
            if let Some(end) = key(&modes, Key::VEOF).filter(|_| edits_lines) {
                rustix::io::write(terminal.ours, &[end])?;
            }
            self.line_length = 0;
        }
        let count = keys.iter().take(LONGEST_LINE - self.line_length).take_while(|byte| !is_left_out(byte)).count();
        let typed = &keys[..rustix::io::write(terminal.ours, &keys[..count])?];
        // Any such key may have emptied the line, and a Ctrl-D would then end the input.
        let last_edit = typed.iter().rposition(|byte| byte.is_ascii_control() && !b"\t\x1b".contains(byte));
        self.line_length = match last_edit {
            _ if !edits_lines => 0,
            Some(position) => typed.len() - position - 1,
            None => self.line_length + typed.len(),
        };
        self.last_line.note(typed);
        Ok(typed.len())
    }

    /// It holds until the next key.
    pub fn end_input(&mut self) {
        self.end = Some(EndOfInput { due: Instant::now(), pause: FIRST_PAUSE, was_read: false, is_on_offer: false });
    }

    /// When [`repeat_end`](Self::repeat_end) has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.end.as_ref().map(|end| end.due)
    }

    pub fn repeat_end(&mut self, terminal: Ends<'_>) {
        let Some(end) = self.end.as_mut().filter(|end| end.due <= Instant::now()) else { return };
        if std::mem::take(&mut end.is_on_offer) && rustix::io::ioctl_fionread(terminal.theirs) == Ok(0) {
            drop_unread_input(terminal.theirs);
            end.due = Instant::now() + end.pause;
            return;
        }
        let was_read = std::mem::replace(&mut end.was_read, !has_unread_input(terminal.theirs));
        // A shell that has just read a line has yet to set the terminal up for that line's command.
        if end.was_read && !was_read {
            end.due = Instant::now() + FIRST_PAUSE;
            return;
        }
        end.pause = (end.pause * 3 / 2).min(LONGEST_PAUSE);
        end.due = Instant::now() + end.pause;
        let Some(modes) = termios::tcgetattr(terminal.theirs).ok().filter(|_| end.was_read) else { return };
        let edits_lines = modes.local_modes.contains(LocalModes::ICANON);
        // A Ctrl-D that is still unread when a prompt takes the editing over reaches it as a NUL. But a reader that
        // polls cannot be seen, so it is offered one now and then.
        if edits_lines && !has_blocked_reader(terminal.ours) {
            if end.pause < LONGEST_PAUSE {
                return;
            }
            end.is_on_offer = true;
            end.due = Instant::now() + OFFER;
        }
        let next = if !edits_lines && self.last_line.take_enter() { Some(b'\r') } else { key(&modes, Key::VEOF) };
        let _ = rustix::io::write(terminal.ours, next.as_slice());
        end.was_read = false;
        self.line_length = 0;
    }
}

/// Readers take turns, so even a read of nothing would have to wait for one.
fn has_blocked_reader(ours: BorrowedFd<'_>) -> bool {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let read = pty::ioctl_tiocgptpeer(ours, flags).and_then(|theirs| {
        rustix::io::ioctl_fionbio(&theirs, true)?;
        rustix::io::read(&theirs, &mut [0_u8; 0])
    });
    read == Err(rustix::io::Errno::AGAIN)
}

/// Whether these keys are one that sends a signal, as Ctrl-C does. The kernel then drops the input before it.
pub fn is_interrupt(theirs: BorrowedFd<'_>, keys: &[u8]) -> bool {
    let (&[only], Ok(modes)) = (keys, termios::tcgetattr(theirs)) else { return false };
    [Key::VINTR, Key::VQUIT, Key::VSUSP].into_iter().any(|name| signal_key(&modes, name) == Some(only))
}

/// A terminal that is full looks at no further key.
pub fn drop_unread_input(theirs: BorrowedFd<'_>) {
    if has_unread_input(theirs) {
        let _ = termios::tcflush(theirs, QueueSelector::IFlush);
    }
}

fn has_unread_input(theirs: BorrowedFd<'_>) -> bool {
    // Only the first sees a Ctrl-D, and only the second fewer bytes than a reader has asked for.
    super::is_ready(theirs, PollFlags::POLLIN) || rustix::io::ioctl_fionread(theirs).is_ok_and(|count| count > 0)
}

fn key(modes: &Termios, name: Key) -> Option<u8> {
    Some(modes.special_codes[name]).filter(|&byte| byte != libc::_POSIX_VDISABLE)
}

fn signal_key(modes: &Termios, name: Key) -> Option<u8> {
    key(modes, name).filter(|_| modes.local_modes.contains(LocalModes::ISIG))
}
