//! Writing to the terminal. Users' text is always made printable first; logs are the exception.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use crate::model::error::Error;
use crate::model::job::{Counts, Job, JobState};
use crate::model::text::{is_control, printable};
use crate::model::time::{Timestamp, brief};
use crate::process::clock;

/// The exit code, or why there is none.
pub type CommandResult = Result<u8, Failure>;

#[derive(Debug)]
pub enum Failure {
    Error(Error),
    /// Stdout was closed, as by `| head`. That is no one's mistake, so nothing is said.
    ReaderLeft,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub fn note(message: impl Display) {
    let end = if super::user_terminal::is_raw() && io::stderr().is_terminal() { "\r\n" } else { "\n" };
    let _ = io::stderr().write_all(format!("headlet: {}{end}", printable(&message.to_string())).as_bytes());
}

/// Writes straight to stdout, with no buffer to hold back a progress bar's frame.
pub fn write(mut bytes: &[u8]) -> Result<(), Failure> {
    while !bytes.is_empty() {
        match rustix::io::write(io::stdout(), bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(rustix::io::Errno::INTR) => {}
            // Whoever shares the descriptor has made it non-blocking.
            Err(rustix::io::Errno::AGAIN) => {
                let stdout = io::stdout();
                let mut writable =
                    [nix::poll::PollFd::new(std::os::fd::AsFd::as_fd(&stdout), nix::poll::PollFlags::POLLOUT)];
                let _ = nix::poll::poll(&mut writable, nix::poll::PollTimeout::NONE);
            }
            Err(rustix::io::Errno::PIPE) => return Err(Failure::ReaderLeft),
            Err(error) => {
                return Err(Error::System { action: "write to stdout".into(), cause: error.to_string() }.into());
            }
        }
    }
    Ok(())
}

pub fn line(text: impl Display) -> CommandResult {
    write(format!("{text}\n").as_bytes()).map(|()| 0)
}

pub fn json(value: &impl Serialize) -> CommandResult {
    line(without_controls(&serde_json::to_string_pretty(value).map_err(Error::invalid)?))
}

/// JSON requires escapes only below the space, and it is often read on a terminal too.
pub fn without_controls(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && is_control(c) { shown += &format!("\\u{:04x}", c as u32) } else { shown.push(c) }
    }
    shown
}

/// Lines of `name  value`.
#[derive(Default)]
pub struct Fields(String);

impl Fields {
    pub fn add(&mut self, name: &str, value: impl Display) {
        self.0 += &format!("{:<12} {}\n", printable(name), printable(&value.to_string()));
    }

    pub fn maybe(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.add(name, value);
        }
    }

    /// Leaves the line out if there are no items.
    pub fn list(&mut self, name: &str, items: impl IntoIterator<Item = impl Display>) {
        self.maybe(name, items.into_iter().map(|item| item.to_string()).reduce(|list, item| format!("{list}, {item}")));
    }

    pub fn print(self) -> CommandResult {
        write(self.0.as_bytes()).map(|()| 0)
    }
}

pub fn when(time: Timestamp) -> String {
    format!("{time} ({} ago)", brief(clock::wall().since(time)))
}

pub fn planned_pause(at: Timestamp) -> String {
    format!("{at} (in {}); jobs that could run past that wait", brief(at.since(clock::wall())))
}

/// How long ago, in its largest unit.
pub struct Ago(pub std::time::Duration);

impl Display for Ago {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let seconds = self.0.as_secs();
        let (size, unit) =
            [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, 's'));
        write!(f, "{}{unit} ago", seconds / size)
    }
}

/// How long something has run, or ran.
pub fn elapsed(started: Option<Timestamp>, ended: Option<Timestamp>) -> Option<String> {
    started.map(|started| brief(ended.unwrap_or_else(clock::wall).since(started)))
}

pub fn progress(counts: &Counts) -> String {
    let Counts { pending, running, succeeded, failed, cancelled, skipped } = *counts;
    let all = [
        (succeeded, "succeeded"),
        (failed, "failed"),
        (cancelled, "cancelled"),
        (skipped, "skipped"),
        (running, "running"),
        (pending, "pending"),
    ];
    all.iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, state)| format!("{count} {state}"))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Says how a job ended, unless it succeeded.
pub fn note_failure(job: &Job) {
    match (job.state, &job.reason) {
        (JobState::Succeeded, _) => {}
        (state, Some(reason)) if reason.starts_with(state.as_str()) => {
            note(format_args!("job {} {reason}", job.reference()))
        }
        (state, reason) => {
            note(format_args!("job {} {state}: {}", job.reference(), reason.as_deref().unwrap_or_default()))
        }
    }
}
