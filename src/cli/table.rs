//! Rows in aligned columns.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::io;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::output::{self, CommandResult};
use crate::model::text::printable;
use crate::store::home::env_path;

const GAP: usize = 2;

/// All cells share one buffer, since a table may have a million rows.
pub struct TextTable<const N: usize> {
    text: String,
    /// Where each cell ends in the text, and how wide it is.
    cells: Vec<(usize, usize)>,
    widths: [usize; N],
    /// The column that holds states.
    states: Option<usize>,
    /// A column that is not shown. It is not the last.
    pub hidden: Option<usize>,
}

impl<const N: usize> TextTable<N> {
    pub fn new(header: [&str; N]) -> Self {
        let mut table = Self {
            text: String::new(),
            cells: Vec::new(),
            widths: [0; N],
            hidden: None,
            states: header.iter().position(|name| *name == "STATE"),
        };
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
                width = self.text[start..].width();
            }
            self.cells.push((self.text.len(), width));
            self.widths[column] = self.widths[column].max(width);
        }
    }

    pub fn column(&self, column: usize) -> Vec<String> {
        let starts = std::iter::once(0).chain(self.cells.iter().map(|(end, _)| *end));
        starts.zip(&self.cells).skip(column).step_by(N).map(|(start, (end, _))| self.text[start..*end].into()).collect()
    }

    pub fn print(self) -> CommandResult {
        output::write(&self.render()).map(|()| 0)
    }

    /// In a pipe it is whole and plain. On a terminal it fits the window, and states have colours.
    pub fn render(&self) -> Vec<u8> {
        let window = window();
        let widths: [usize; N] =
            std::array::from_fn(|column| if self.hidden == Some(column) { 0 } else { self.widths[column] });
        let widths = window.map_or(widths, |(columns, _)| fitted(widths, columns + self.hidden.map_or(0, |_| GAP)));
        let has_colour =
            window.is_some() && env_path("NO_COLOR").is_none() && env_path("TERM").is_none_or(|term| term != *"dumb");
        let mut out = Vec::with_capacity(2 * self.text.len());
        let mut start = 0;
        for (position, &(end, width)) in self.cells.iter().enumerate() {
            let cell = &self.text[std::mem::replace(&mut start, end)..end];
            let column = position % N;
            if self.hidden == Some(column) {
                continue;
            }
            let style = match has_colour {
                true if position < N => Some("1"),
                true if Some(column) == self.states => colour(cell),
                _ => None,
            };
            let (cell, width) = if width > widths[column] { cut(cell, widths[column]) } else { (cell.into(), width) };
            match style {
                Some(style) => out.extend(format!("\x1b[{style}m{cell}\x1b[0m").bytes()),
                None => out.extend_from_slice(cell.as_bytes()),
            }
            if column < N - 1 {
                out.resize(out.len() + widths[column].saturating_sub(width) + GAP, b' ');
            } else {
                out.truncate(out.trim_ascii_end().len());
                out.push(b'\n');
            }
        }
        out
    }
}

/// The start of the cell that fits in so many columns with a mark for the cut, and how many it takes.
fn cut(cell: &str, columns: usize) -> (Cow<'_, str>, usize) {
    let mut kept = String::new();
    for character in cell.chars() {
        if kept.width() + character.width().unwrap_or(0) >= columns {
            break;
        }
        kept.push(character);
    }
    kept.push('…');
    let width = kept.width();
    (kept.into(), width)
}

/// The columns and rows of stdout, if it is a terminal.
pub fn window() -> Option<(usize, usize)> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    Some(if size.ws_col == 0 { (80, 24) } else { (size.ws_col.into(), size.ws_row.into()) })
}

/// Takes from the widest column until they fit.
fn fitted<const N: usize>(widths: [usize; N], window: usize) -> [usize; N] {
    let room = window.saturating_sub(GAP * (N - 1));
    let widest =
        (1..=room).rev().find(|most| widths.iter().map(|width| width.min(most)).sum::<usize>() <= room).unwrap_or(1);
    widths.map(|width| width.min(widest))
}

fn colour(state: &str) -> Option<&'static str> {
    match state {
        "succeeded" | "ready" => Some("32"),
        "running" | "setting_up" | "starting" => Some("36"),
        "failed" | "failed_setup" | "timed_out" | "lost" | "not_ready" => Some("31"),
        "cancelling" | "draining" | "stopping" => Some("33"),
        "cancelled" | "skipped" => Some("2"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_take_two_columns() {
        let mut table = TextTable::new(["NAME", "ID"]);
        table.row([&"訓練用", &1]);
        assert_eq!(table.widths, [6, 2]);
        assert_eq!(cut("訓練用", 4), ("訓…".into(), 3));
    }
}
