//! What a program has left set on its terminal: to be set on the next one too, and undone when it is left.

use super::escapes::ControlSequence;

/// Private modes that are off until a program sets them: cursor keys, reversal, origin, the mouse in its many forms,
/// the keypad, margins, focus, bracketed paste, held drawing, and reports of the theme and the size.
const OFF_AT_FIRST: [u16; 22] =
    [1, 5, 6, 9, 12, 66, 69, 1000, 1001, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2026, 2031, 2048, 7727, 9001];
/// Wrapping, and the cursor.
const ON_AT_FIRST: [u16; 2] = [7, 25];
const OTHER_SCREEN: [u16; 3] = [47, 1047, 1049];
/// A terminal sends a report as soon as one of these is set.
const ANSWERED: [u16; 3] = [1004, 2031, 2048];

const PLAIN_TEXT: &str = "\x1b[m";
/// A change of the region moves the cursor, so that is saved first.
const WHOLE_REGION: &str = "\x1b7\x1b[r\x1b8";
const POP_KEYBOARD: &str = "\x1b[<u";
/// With the most that each may take, they bound what a program can make its worker keep.
const MOST_SETTINGS: usize = 512;
const LONGEST_SETTING: usize = 256;

#[derive(Debug, Default)]
pub struct Modes {
    /// The oldest is first.
    settings: Vec<Setting>,
}

#[derive(Debug)]
struct Setting {
    /// It is the setting's name too.
    undo: String,
    /// Empty if it is not for another terminal.
    redo: Vec<u8>,
}

impl Modes {
    pub fn note_text(&mut self, text: &[u8]) {
        const SHIFT_OUT: u8 = 0x0e;
        const SHIFT_IN: u8 = 0x0f;
        if let Some(last) = memchr::memrchr2(SHIFT_OUT, SHIFT_IN, text) {
            self.put(text[last] == SHIFT_OUT, "\x0f", &[SHIFT_OUT]);
        }
    }

    pub fn note_sequence(&mut self, sequence: &[u8]) {
        if let Some(control) = ControlSequence::of(sequence) {
            return self.note_control(&control, sequence);
        }
        match &sequence[1..] {
            b"c" => self.settings.clear(),
            [keypad @ (b'=' | b'>')] => self.put(*keypad == b'=', "\x1b>", sequence),
            [b'(', characters] => self.put(*characters != b'B', "\x1b(B", sequence),
            [b')', characters] => self.put(*characters != b'B', "\x1b)B", sequence),
            [b']', command @ ..] => self.note_command(command, sequence),
            _ => {}
        }
    }

    fn note_control(&mut self, control: &ControlSequence<'_>, sequence: &[u8]) {
        let mut numbers = control.numbers();
        let [first, second] = [(); 2].map(|()| numbers.next().unwrap_or(0));
        match &control.name[..] {
            [b'?', letter @ (b'h' | b'l')] => {
                for mode in control.numbers() {
                    self.note_private_mode(mode, *letter == b'h');
                }
            }
            // Insertion, and a return with each newline.
            [letter @ (b'h' | b'l')] => {
                for mode in control.numbers().filter(|mode| [4, 20].contains(mode)) {
                    self.put(*letter == b'h', &format!("\x1b[{mode}l"), format!("\x1b[{mode}h").as_bytes());
                }
            }
            b"m" => self.put(control.numbers().any(|number| number != 0), PLAIN_TEXT, b""),
            b"r" => self.put(first > 1 || second > 0, WHOLE_REGION, sequence),
            b" q" => self.put(first != 0, "\x1b[0 q", sequence),
            // xterm's way to tell more keys apart, and kitty's.
            b">m" if first == 4 => self.put(second != 0, "\x1b[>4m", sequence),
            b"=u" => self.put(first != 0, "\x1b[=0u", sequence),
            b">u" => self.push(POP_KEYBOARD, sequence),
            b"<u" => {
                for _ in 0..usize::from(first).clamp(1, self.settings.len().max(1)) {
                    self.forget(POP_KEYBOARD);
                }
            }
            _ => {}
        }
    }

    fn note_private_mode(&mut self, mode: u16, is_on: bool) {
        let sequence = |mode: u16, is_on: bool| format!("\x1b[?{mode}{}", if is_on { 'h' } else { 'l' });
        if OTHER_SCREEN.contains(&mode) {
            // Leaving it brings back the colours from before.
            let undo = |mode| sequence(mode, false) + PLAIN_TEXT;
            for any in OTHER_SCREEN.into_iter().filter(|_| !is_on) {
                self.forget(&undo(any));
            }
            self.put(is_on, &undo(mode), b"");
        } else if OFF_AT_FIRST.contains(&mode) || ON_AT_FIRST.contains(&mode) {
            let at_first = ON_AT_FIRST.contains(&mode);
            let redo = if ANSWERED.contains(&mode) { String::new() } else { sequence(mode, is_on) };
            self.put(is_on != at_first, &sequence(mode, at_first), redo.as_bytes());
        }
    }

    /// The palette, the colours of the text, the background and the cursor, and links.
    fn note_command(&mut self, command: &[u8], sequence: &[u8]) {
        let mut fields = command.split(|byte| b";\x07\x1b".contains(byte));
        let [name, first, second] = [(); 3].map(|()| fields.next().unwrap_or_default());
        let text = String::from_utf8_lossy;
        match name {
            b"8" => self.put(!second.is_empty(), "\x1b]8;;\x07", b""),
            _ if command.contains(&b'?') || sequence.len() > LONGEST_SETTING => {}
            b"4" => self.put(true, &format!("\x1b]104;{}\x07", text(first)), sequence),
            b"104" => self.settings.retain(|setting| {
                let colour = setting.undo.strip_prefix("\x1b]104;").map(|rest| rest.trim_end_matches('\x07'));
                colour.is_none_or(|colour| !first.is_empty() && colour.as_bytes() != first)
            }),
            b"10" | b"11" | b"12" => self.put(true, &format!("\x1b]1{}\x07", text(name)), sequence),
            b"110" | b"111" | b"112" => self.forget(&format!("\x1b]{}\x07", text(name))),
            _ => {}
        }
    }

    fn put(&mut self, is_set: bool, undo: &str, redo: &[u8]) {
        self.forget(undo);
        if is_set {
            self.push(undo, redo);
        }
    }

    fn push(&mut self, undo: &str, redo: &[u8]) {
        if self.settings.len() < MOST_SETTINGS && redo.len() <= LONGEST_SETTING {
            self.settings.push(Setting { undo: undo.into(), redo: redo.into() });
        }
    }

    fn forget(&mut self, undo: &str) {
        if let Some(position) = self.settings.iter().rposition(|setting| setting.undo == undo) {
            self.settings.remove(position);
        }
    }

    /// A terminal does so when its size changes.
    pub fn forget_region(&mut self) {
        self.forget(WHOLE_REGION);
    }

    pub fn has_region(&self) -> bool {
        self.settings.iter().any(|setting| setting.undo == WHOLE_REGION)
    }

    /// Sets another terminal up in the same way, but for its screen and its text's colours. It may move the cursor.
    pub fn redo(&self) -> impl Iterator<Item = u8> {
        self.settings.iter().flat_map(|setting| setting.redo.iter().copied())
    }

    /// Empty if nothing is set.
    #[cfg(any(feature = "cli", test))]
    pub fn undo(&self) -> String {
        self.settings.iter().rev().map(|setting| setting.undo.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(sequences: &str) -> Modes {
        let mut modes = Modes::default();
        for sequence in sequences.split('|') {
            modes.note_sequence(format!("\x1b{sequence}").as_bytes());
        }
        modes
    }

    #[test]
    fn what_is_left_set_is_undone_last_first() {
        let modes = after("[?1049h|[?1002;1006h|[?25l|=|[>1u|[2;9r|[31m|]11;#000\x07");
        assert_eq!(modes.undo().replace('\x1b', "|"), "|]111\x07|[m|7|[r|8|[<u|>|[?25h|[?1006l|[?1002l|[?1049l|[m");
    }

    #[test]
    fn what_a_program_undid_itself_is_left_alone() {
        let set = "[?47h|[?2004h|[?7l|=|[>1u|[>3u|[>4;2m|[2;9r|[1m|[4h|[5 q|(0|]4;1;red\x07|]12;red\x07|]8;;a\x07";
        let unset = "[?1049l|[?2004l|[?7h|>|[<2u|[>4;m|[r|[0m|[4l|[0 q|(B|]104\x07|]112\x07|]8;;\x07";
        assert_eq!(after(set).settings.len(), 15);
        assert_eq!(after(&format!("{set}|{unset}")).undo(), "");
        assert_eq!(after(&format!("{set}|c")).undo(), "");
    }

    #[test]
    fn nothing_that_a_terminal_answers_is_set_again() {
        let modes = after("[?1004;1000;2048h|]11;?\x07|]4;1;?\x07|[?4m|[?u");
        assert_eq!(Vec::from_iter(modes.redo()), b"\x1b[?1000h");
    }
}
