//! Rows in aligned columns.

use std::fmt::{Display, Write};
use std::io;

use super::output::{self, Outcome};
use crate::model::text::{printable, shorten};

const GAP: usize = 2;

/// All cells share one buffer, since a table may have a million rows.
pub struct Table<const N: usize> {
    text: String,
    /// Where each cell ends in the text, and how wide it is.
    cells: Vec<(usize, usize)>,
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    pub fn new(header: [&str; N]) -> Self {
        let mut table = Self { text: String::new(), cells: Vec::new(), widths: [0; N] };
        table.row(header.each_ref().map(|name| name as &dyn Display));
        table
    }

    /// An empty cell shows as a dash, unless it is the last.
    pub fn row(&mut self, cells: [&dyn Display; N]) {
        for (column, cell) in cells.into_iter().enumerate() {
            let start = self.text.len();
            let _ = write!(self.text, "{cell}");
            if self.text.len() == start && column < N - 1 {
                self.text.push('-');
            }
            let mut width = self.text.len() - start;
            if !self.text[start..].bytes().all(|byte| matches!(byte, b' '..=b'~')) {
                let raw = self.text.split_off(start);
                self.text.push_str(&printable(&raw));
                width = self.text[start..].chars().count();
            }
            self.cells.push((self.text.len(), width));
            self.widths[column] = self.widths[column].max(width);
        }
    }

    /// On a terminal, the last column is cut to fit the window.
    pub fn print(self) -> Outcome {
        let window = rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| usize::from(size.ws_col));
        let taken: usize = self.widths[..N - 1].iter().map(|width| width + GAP).sum();
        let room = window.filter(|&width| width > 0).map_or(usize::MAX, |window| window.saturating_sub(taken).max(20));
        let (mut out, mut start) = (Vec::with_capacity(self.text.len() + taken * self.cells.len() / N), 0);
        for (&(end, width), column) in self.cells.iter().zip((0..N).cycle()) {
            let cell = &self.text[std::mem::replace(&mut start, end)..end];
            if column < N - 1 {
                out.extend_from_slice(cell.as_bytes());
                out.resize(out.len() + self.widths[column] + GAP - width, b' ');
                continue;
            }
            out.extend_from_slice(if width > room { shorten(cell, room) } else { cell.into() }.as_bytes());
            out.truncate(out.trim_ascii_end().len());
            out.push(b'\n');
        }
        output::write(&out).map(|()| 0)
    }
}
