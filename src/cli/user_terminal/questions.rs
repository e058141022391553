//! Keeping a log from asking the terminal anything.

use crate::process::terminal::escapes::{ControlSequence, Span};

/// Private modes that say how things are drawn: reversed, origin, wrapping, the cursor, and the other screen.
const DRAWING_MODES: [u16; 10] = [5, 6, 7, 12, 25, 47, 1047, 1048, 1049, 2026];
/// Links, notices and progress, and iTerm's pictures.
const DRAWING_COMMANDS: [&[u8]; 4] = [b"8;", b"9;", b"777;notify;", b"1337;File="];

/// Whether it is known to make no terminal send anything, at once or later. Terminals keep gaining new questions, so
/// this lists the rest.
fn only_draws(sequence: &[u8]) -> bool {
    if let Some(control) = ControlSequence::of(sequence) {
        return match &control.name[..] {
            b"?h" | b"?l" => control.numbers().all(|mode| DRAWING_MODES.contains(&mode)),
            b"h" | b"l" => control.numbers().all(|mode| mode == 4),
            b"?J" | b"?K" | b" q" => true,
            [letter] => b"@ABCDEFGHIJKLMPSTXZ`abdefmrsu".contains(letter),
            _ => false,
        };
    }
    match &sequence[1..] {
        [b']', command @ ..] => DRAWING_COMMANDS.iter().any(|start| command.starts_with(start)),
        // A sixel picture.
        [b'P', string @ ..] => string.iter().find(|byte| !(b'0'..=b';').contains(byte)) == Some(&b'q'),
        [b'(' | b')' | b'#', _] | [b'7' | b'8' | b'D' | b'E' | b'M'] => true,
        _ => false,
    }
}

/// Makes output safe to show where nobody waits for the terminal's answers, which would arrive as if typed.
#[derive(Debug, Default)]
pub struct QuestionFilter {
    /// The last byte may be the first half of a control character.
    holds_lead: bool,
}

impl QuestionFilter {
    /// Adds what may be shown of it to `shown`, and says whether there was any.
    pub fn pass(&mut self, span: Span<'_>, shown: &mut Vec<u8>) -> bool {
        /// It asks for the terminal's name.
        const ENQUIRY: u8 = 0x05;
        /// In UTF-8 it leads U+0080 to U+009F, which are short for ESC and a letter.
        const LEAD: u8 = 0xc2;
        let bytes = match span {
            Span::Text(text) => text,
            Span::Sequence(sequence) if only_draws(sequence) => sequence,
            _ => return false,
        };
        for &byte in bytes {
            match (std::mem::replace(&mut self.holds_lead, byte == LEAD), byte) {
                (true, 0x80..=0x9f) | (_, ENQUIRY | LEAD) => {}
                (true, _) => shown.extend([LEAD, byte]),
                (false, _) => shown.push(byte),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::terminal::escapes::Splitter;

    fn filtered(output: &[u8], piece: usize) -> Vec<u8> {
        let (mut splitter, mut filter, mut shown) = (Splitter::default(), QuestionFilter::default(), Vec::new());
        for piece in output.chunks(piece) {
            splitter.split(piece, |span| _ = filter.pass(span, &mut shown));
        }
        shown
    }

    #[test]
    fn no_question_passes_wherever_the_output_is_cut() {
        let questions = "\x1b[6n \x1b[?6n \x1b[c \x1b[>c \x1b[=c \x1bZ \x05 \x1b[>q \x1b[?u \x1b[18t \x1b[21t \x1b[x \
            \x1b[?2026$p \x1b[?4m \x1b[?1;1S \x1b]11;?\x07 \x1b]4;1;?\x1b\\ \x1b]52;c;?\x07 \x1bP$qm\x1b\\ \
            \x1bP+q544e\x1b\\ \x1b_Ga=q;\x1b\\ \x1b[?1004h \x1b[?25;2048h \x1b[?1000h \u{9a} \x1b\x1b[6n \
            \x1b]8;;cut\x1b[6n \x1bPtmux;\x1b\x1b[c\x1b\\";
        for question in questions.split(' ') {
            for piece in 1..=question.len() {
                assert_eq!(filtered(format!("a{question}b").as_bytes(), piece), b"ab", "{question:?}");
            }
        }
    }

    #[test]
    fn what_draws_passes_unchanged() {
        let drawn = "\x1b[1;38:5:9m£é界\x1b[m\r\n\x1b[2A\x1b[K\x1b[?25l\x1b(0q\x1b]8;;file:a\x1b\\a\x1bP0;1q#0~\x1b\\";
        for piece in 1..drawn.len() {
            assert_eq!(filtered(drawn.as_bytes(), piece), drawn.as_bytes());
        }
        assert_eq!(filtered(b"a\x1b]never ended\nb", 3), b"a\nb");
    }
}
