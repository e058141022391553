//! A job's stdin.

use serde::{Deserialize, Serialize};

use super::ids::TaskId;
use super::text::OsText;

/// What a job reads from, in place of `/dev/null`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stdin {
    /// A pipe, which passes every byte on as it is.
    Pipe,
    /// A terminal that begins with this size. It is the job's output too.
    Terminal(WindowSize),
}

/// A terminal's size, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Default for WindowSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

/// One piece of a job's input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Input {
    /// The bytes.
    pub data: OsText,
    /// Whether they are the last. Whatever reads a terminal then gets Ctrl-D, until more bytes are sent.
    pub is_last: bool,
    /// A new size for the terminal.
    pub size: Option<WindowSize>,
    /// Unless this is 0, a piece with the same number as the one before is left out. So a send is safe to repeat.
    pub number: u64,
}

impl Input {
    /// These bytes, with a number of their own.
    pub fn of(data: impl Into<Vec<u8>>) -> Self {
        Self { data: OsText::from_bytes(data.into()), number: fastrand::u64(1..), ..Self::default() }
    }

    /// The end of the input.
    pub fn end() -> Self {
        Self { is_last: true, ..Self::of([]) }
    }

    /// A change of the terminal's size.
    pub fn resize(size: WindowSize) -> Self {
        Self { size: Some(size), ..Self::default() }
    }
}

/// What a job's terminal shows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Screen {
    /// Makes a terminal of the same size show the same, with the lines that last scrolled away.
    pub drawing: OsText,
    /// Where in the job's log the output after that begins.
    pub log_offset: u64,
}

/// What a worker reads from its input socket. It answers with one byte once the task's stdin has taken it all.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub task: TaskId,
    pub input: Input,
    /// A [`Screen`] then follows the answer, if the worker has one.
    #[serde(default)]
    pub wants_screen: bool,
}
