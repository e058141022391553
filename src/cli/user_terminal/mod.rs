//! The terminal that this command runs on, while a job's output drives it. [`restore`] leaves it as it was.

mod questions;

use std::io::{self, IsTerminal};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use futures::future::{FutureExt, select_all};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use self::questions::QuestionFilter;
use super::output::{self, Failure};
use crate::model::error::{Doing, Result};
use crate::process::terminal::escapes::{Span, Splitter};
use crate::process::terminal::modes::Modes;

/// A process has one terminal, and any way out of the command must find what was done to it.
static CHANGES: LazyLock<Mutex<Changes>> = LazyLock::new(Mutex::default);
static IS_STDOUT: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

#[derive(Default)]
struct Changes {
    before_raw: Option<Termios>,
    /// It holds back half a sequence, which would swallow what comes next.
    splitter: Splitter,
    filter: QuestionFilter,
    modes: Modes,
    /// After a broken sequence, as in a binary file, a terminal may swallow all until a string's end.
    may_await_end: bool,
}

fn changes() -> MutexGuard<'static, Changes> {
    CHANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_stdout() -> bool {
    *IS_STDOUT
}

/// From now on every key is read as it is typed, Ctrl-C too. Says whether stdin is a terminal.
pub fn enter_raw_mode() -> bool {
    let Ok(before) = termios::tcgetattr(io::stdin()) else { return false };
    let mut raw = before.clone();
    raw.make_raw();
    changes().before_raw = Some(before);
    termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw).is_ok()
}

/// A newline then goes down, and not back.
pub fn is_raw() -> bool {
    changes().before_raw.is_some()
}

/// Writes a job's output to stdout. A terminal gets only what draws, since its answers would reach the user's shell.
pub fn show_log(output: &[u8]) -> Result<(), Failure> {
    if is_stdout() { show_without_questions(output) } else { output::write(output) }
}

pub fn show_without_questions(output: &[u8]) -> Result<(), Failure> {
    show(output, QuestionFilter::pass)
}

/// For a job that gets this terminal's input, and so its answers.
pub fn show_all(output: &[u8]) -> Result<(), Failure> {
    show(output, |_, span, shown| {
        shown.extend(span.bytes());
        true
    })
}

fn show(output: &[u8], pass: impl Fn(&mut QuestionFilter, Span<'_>, &mut Vec<u8>) -> bool) -> Result<(), Failure> {
    let mut shown = Vec::with_capacity(output.len());
    let Changes { splitter, filter, modes, may_await_end, .. } = &mut *changes();
    splitter.split(output, |span| match (pass(filter, span, &mut shown), span) {
        (true, Span::Text(text)) => modes.note_text(text),
        (true, Span::Sequence(sequence)) => modes.note_sequence(sequence),
        (true, Span::Broken(_)) => *may_await_end = true,
        (false, _) => {}
    });
    output::write(&shown)
}

/// It does nothing if nothing was changed.
pub fn restore() {
    let Changes { before_raw, modes, may_await_end, .. } = std::mem::take(&mut *changes());
    if let Some(before) = before_raw {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &before);
    }
    let end = if may_await_end { "\x1b\\" } else { "" };
    let _ = output::write(format!("{end}{}", modes.undo()).as_bytes());
}

/// Restores the terminal when it is dropped.
pub struct Loan;

impl Drop for Loan {
    fn drop(&mut self) {
        restore();
    }
}

/// Keeps TERM, HUP, QUIT and these from ending the command at once. Yields the exit code for the first that comes.
pub fn catch_signals(others: &[SignalKind]) -> Result<impl Future<Output = u8> + use<>> {
    // One that the caller had ignored, as `nohup` does, must stay so.
    let ignored = crate::process::identity::stat(std::process::id() as i32).map_or(0, |stat| stat.sigignore);
    let mut arrivals = vec![std::future::pending().boxed_local()];
    for kind in [SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()].iter().chain(others) {
        let number = kind.as_raw_value();
        if (ignored >> (number - 1)) & 1 == 0 {
            let mut arrival = signal(*kind).doing("handle signals")?;
            arrivals.push(async move { arrival.recv().map(|_| 128 + number as u8).await }.boxed_local());
        }
    }
    Ok(select_all(arrivals).map(|(code, ..)| code))
}
