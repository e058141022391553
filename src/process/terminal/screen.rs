//! What a job's terminal shows, kept up as the job prints. An attach then costs one screen, however long the log is.

use std::fmt::Write;
use std::time::Instant;

use avt::{Color, Pen, Row, ScreenKind, Terminal};

use super::answers::Answers;
use super::escapes::{ControlSequence, Span, Splitter};
use super::modes::Modes;
use crate::model::input::WindowSize;

/// Rows that have scrolled away.
const HISTORY: usize = 100;
/// A job can claim any size, and each cell takes memory.
const LARGEST: WindowSize = WindowSize { rows: 300, columns: 1000 };

pub struct Emulator {
    terminal: Terminal,
    splitter: Splitter,
    modes: Modes,
    pub answers: Answers,
    /// The first bytes of a character.
    unfinished_text: Vec<u8>,
    /// Whether a program has named rows of the main screen by number, so that they must be drawn in their places.
    counts_rows: bool,
}

fn cells_of(size: WindowSize) -> (usize, usize) {
    (size.columns.clamp(2, LARGEST.columns).into(), size.rows.clamp(1, LARGEST.rows).into())
}

impl Emulator {
    pub fn new(size: WindowSize) -> Option<Self> {
        let (columns, rows) = cells_of(size);
        Some(Self {
            terminal: Terminal::with_scrollback(columns, rows, Some(HISTORY)).ok()?,
            splitter: Splitter::default(),
            modes: Modes::default(),
            answers: Answers::default(),
            unfinished_text: Vec::new(),
            counts_rows: false,
        })
    }

    pub fn resize(&mut self, size: WindowSize) {
        let (columns, rows) = cells_of(size);
        if self.terminal.size() != (columns, rows) {
            self.terminal.resize(columns, rows);
            self.modes.forget_region();
        }
    }

    pub fn print(&mut self, output: &[u8]) {
        let Self { terminal, splitter, modes, answers, unfinished_text, counts_rows } = self;
        splitter.split(output, |span| match span {
            Span::Text(text) => {
                modes.note_text(text);
                unfinished_text.extend(text);
                let rest = unfinished_text.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
                let whole = unfinished_text.len() - rest;
                terminal.feed(&*String::from_utf8_lossy(&unfinished_text[..whole]));
                unfinished_text.drain(..whole);
            }
            Span::Sequence(sequence) => {
                unfinished_text.clear();
                modes.note_sequence(sequence);
                answers.note_output(sequence, Instant::now);
                terminal.feed(&*String::from_utf8_lossy(sequence));
                if !*counts_rows && terminal.active_screen_kind() == ScreenKind::Primary {
                    *counts_rows = is_named(sequence, b"Hfd");
                }
            }
            Span::Broken(_) => unfinished_text.clear(),
        });
    }

    /// Makes a terminal of the same size show the same, ready for the output that follows. It asks that nothing.
    pub fn drawing(&self) -> Vec<u8> {
        let cursor = self.terminal.cursor();
        let (columns, height) = self.terminal.size();
        let is_on_main = self.terminal.active_screen_kind() == ScreenKind::Primary;
        let fills_screen = is_on_main && (self.counts_rows || self.modes.has_region());
        let main: Vec<&Row> = self.terminal.primary_screen().all_rows().collect();
        let cursor_row = main.len() - height + cursor.row;
        let used = main.iter().rposition(|row| used_cells(row) > 0).map_or(0, |last| last + 1);
        // Otherwise what the user's terminal shows already stays in sight.
        let shown = match (fills_screen, is_on_main) {
            (true, _) => main.len(),
            (false, true) => used.max(cursor_row + 1),
            (false, false) => used,
        };
        let mut text = String::from("\r\x1b[J");
        draw_rows(&main[..shown], &mut text);
        if !is_on_main {
            text += if shown > 0 { "\r\n" } else { "" };
            text += "\x1b[?1049h\x1b[H\x1b[J";
            draw_rows(&Vec::from_iter(self.terminal.screen().visible_rows()), &mut text);
        }
        let column = cursor.col.min(columns - 1) + 1;
        let to_cursor = match shown.saturating_sub(cursor_row + 1) {
            _ if fills_screen || !is_on_main => format!("\x1b[{};{column}H", cursor.row + 1),
            // The next character wraps, which it would not after a move.
            0 if cursor.col == columns && used_cells(main[cursor_row]) == columns => String::new(),
            0 => format!("\x1b[{column}G"),
            up => format!("\x1b[{up}A\x1b[{column}G"),
        };
        let mut drawing = text.into_bytes();
        drawing.extend(self.modes.redo().chain(to_cursor.bytes()).chain(self.current_style()));
        drawing.extend(self.unfinished_text.iter().chain(self.splitter.unfinished()));
        drawing
    }

    /// The emulator tells it only in its dump, of which the rest is not for real terminals.
    fn current_style(&self) -> Vec<u8> {
        let mut style = Vec::new();
        Splitter::default().split(self.terminal.dump().as_bytes(), |span| match span {
            Span::Sequence(sequence) if is_named(sequence, b"m") => style = sequence.into(),
            _ => {}
        });
        // Fewer terminals know colons.
        style.into_iter().map(|byte| if byte == b':' { b';' } else { byte }).collect()
    }
}

fn is_named(sequence: &[u8], letters: &[u8]) -> bool {
    ControlSequence::of(sequence).is_some_and(|control| matches!(&control.name[..], [only] if letters.contains(only)))
}

fn used_cells(row: &Row) -> usize {
    let is_used = |cell: &avt::Cell| cell.char() != ' ' || cell.width() != 1 || !cell.pen().is_default();
    row.cells().iter().rposition(is_used).map_or(0, |last| last + 1)
}

/// A line that wrapped is left to wrap again, so that it can be copied as one.
fn draw_rows(rows: &[&Row], text: &mut String) {
    for (position, row) in rows.iter().enumerate() {
        let next = rows.get(position + 1);
        let wraps = row.wraps_to_next() && next.is_some_and(|next| used_cells(next) > 0);
        let cells = if wraps { row.cells() } else { &row.cells()[..used_cells(row)] };
        for alike in cells.chunk_by(|one, other| one.pen() == other.pen()) {
            let characters = alike.iter().filter(|cell| cell.width() > 0).map(avt::Cell::char);
            let characters = characters.map(|character| if character.is_control() { ' ' } else { character });
            let is_styled = !alike[0].pen().is_default();
            if is_styled {
                draw_style(alike[0].pen(), text);
            }
            text.extend(characters);
            text.push_str(if is_styled { "\x1b[m" } else { "" });
        }
        text.push_str(if next.is_some() && !wraps { "\r\n" } else { "" });
    }
}

fn draw_style(pen: &Pen, text: &mut String) {
    text.push_str("\x1b[0");
    let looks = [
        (pen.is_bold(), ";1"),
        (pen.is_faint(), ";2"),
        (pen.is_italic(), ";3"),
        (pen.is_underline(), ";4"),
        (pen.is_blink(), ";5"),
        (pen.is_inverse(), ";7"),
        (pen.is_strikethrough(), ";9"),
    ];
    text.extend(looks.into_iter().filter_map(|(has, code)| has.then_some(code)));
    for (colour, first) in [(pen.foreground(), 30), (pen.background(), 40)] {
        let _ = match colour {
            None => Ok(()),
            Some(Color::Indexed(index @ 0..8)) => write!(text, ";{}", first + index),
            Some(Color::Indexed(bright @ 8..16)) => write!(text, ";{}", first + 52 + bright),
            Some(Color::Indexed(index)) => write!(text, ";{};5;{index}", first + 8),
            Some(Color::RGB(rgb)) => write!(text, ";{};2;{};{};{}", first + 8, rgb.r, rgb.g, rgb.b),
        };
    }
    text.push('m');
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(parts: &[&[u8]]) -> Emulator {
        let mut emulator = Emulator::new(WindowSize { rows: 4, columns: 10 }).unwrap();
        for part in parts {
            emulator.print(part);
        }
        emulator
    }

    fn sight(Emulator { terminal, .. }: &Emulator) -> (Vec<Vec<avt::Cell>>, avt::Cursor, ScreenKind) {
        let rows = terminal.screen().visible_rows().map(|row| row.cells().to_vec());
        (rows.collect(), terminal.cursor(), terminal.active_screen_kind())
    }

    #[test]
    fn a_terminal_that_joins_at_any_byte_shows_the_same_in_the_end() {
        let outputs = [
            "one\r\ntwo that is long enough to wrap\r\n\x1b[1;91mé界\x1b[38;5;200mx\x1b[m\r\n50%\r60%\x1b[Aup",
            "$ edit\r\n\x1b[?1049h\x1b[H\x1b[?25l\x1b(0lqk\x1b(B\x1b[2;3r\x1b[3;1H\x1b[44ma\nb\nc\x1b[4;2Hend",
            "\x1b[H\x1b[2Jtop\x1b[3;4H\x1b[48;2;1;2;3mload\x1b[m\x1b[6n\x1b[H\x1b[4hnew",
        ];
        for output in outputs.map(str::as_bytes) {
            for joined_at in 0..=output.len() {
                let (before, rest) = output.split_at(joined_at);
                let late = after(&[&after(&[before]).drawing(), rest]);
                assert_eq!(sight(&late), sight(&after(&[output])), "{}", before.escape_ascii());
            }
        }
    }

    #[test]
    fn a_few_lines_leave_the_users_own_in_sight() {
        let shown = after(&[b"mine\r\n", &after(&[b"job\r\n$ "]).drawing()]);
        assert_eq!(shown.terminal.screen().text()[..3], ["mine", "job", "$"]);
    }
}
