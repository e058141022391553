//! A terminal's escape sequences: where each begins and ends.

const ESC: u8 = 0x1b;
const BELL: u8 = 0x07;
/// A picture is one sequence.
const LONGEST_SEQUENCE: usize = 4 << 20;

/// A stretch of a program's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Span<'a> {
    /// It holds no ESC.
    Text(&'a [u8]),
    Sequence(&'a [u8]),
    /// The start of a sequence that something else has cut short.
    Broken(&'a [u8]),
}

impl<'a> Span<'a> {
    pub fn bytes(self) -> &'a [u8] {
        let (Self::Text(bytes) | Self::Sequence(bytes) | Self::Broken(bytes)) = self;
        bytes
    }
}

/// Cuts output into spans, however it arrives. Unlike an emulator's parser, it keeps each one's bytes.
#[derive(Debug, Default)]
pub struct Splitter {
    unfinished: Vec<u8>,
}

/// What a byte is to the sequence before it.
enum Role {
    Continues,
    Ends,
    Breaks,
}

impl Splitter {
    pub fn split(&mut self, mut bytes: &[u8], mut take: impl FnMut(Span<'_>)) {
        while let Some(&byte) = bytes.first() {
            if self.unfinished.is_empty() && byte != ESC {
                let (text, rest) = bytes.split_at(memchr::memchr(ESC, bytes).unwrap_or(bytes.len()));
                take(Span::Text(text));
                bytes = rest;
                continue;
            }
            match role_of(byte, &self.unfinished) {
                Role::Continues => self.unfinished.push(byte),
                Role::Ends => {
                    self.unfinished.push(byte);
                    take(Span::Sequence(&self.unfinished));
                    self.unfinished.clear();
                }
                Role::Breaks => {
                    // A string's last ESC was not its end, so it begins the next sequence.
                    let kept = usize::from(matches!(self.unfinished[..], [_, .., ESC]));
                    let length = self.unfinished.len() - kept;
                    take(Span::Broken(&self.unfinished[..length]));
                    self.unfinished.drain(..length);
                    continue;
                }
            }
            bytes = &bytes[1..];
        }
    }

    /// The start of a sequence whose end has yet to come.
    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }
}

fn role_of(byte: u8, before: &[u8]) -> Role {
    match (before, byte) {
        ([], _) | ([_], b'[' | b']' | b'P' | b'X' | b'^' | b'_') => Role::Continues,
        _ if before.len() >= LONGEST_SEQUENCE => Role::Breaks,
        ([_, b'[', ..], 0x20..=0x3f) => Role::Continues,
        ([_, b'[', ..], 0x40..=0x7e) | ([_, b']', ..], BELL) | ([_, .., ESC], b'\\') => Role::Ends,
        // A stray start of a string must not hide the rest of a log.
        ([_, .., ESC], _) | (_, b'\n') => Role::Breaks,
        ([_, b']' | b'P' | b'X' | b'^' | b'_', ..], _) | (_, 0x20..=0x2f) => Role::Continues,
        (_, 0x30..=0x7e) => Role::Ends,
        _ => Role::Breaks,
    }
}

/// A sequence that begins with `ESC [`.
pub struct ControlSequence<'a> {
    /// What is not a number: `?h` for `ESC [ ? 1 ; 25 h`.
    pub name: Vec<u8>,
    body: &'a [u8],
}

impl<'a> ControlSequence<'a> {
    pub fn of(sequence: &'a [u8]) -> Option<Self> {
        let body = sequence.strip_prefix(b"\x1b[")?;
        Some(Self { name: body.iter().copied().filter(|byte| !(b'0'..=b';').contains(byte)).collect(), body })
    }

    /// At least one. One that is left out is 0.
    pub fn numbers(&self) -> impl Iterator<Item = u16> + use<'a> {
        self.body.split(|&byte| byte == b';').map(|field| {
            let digits = field.iter().take_while(|&&byte| byte != b':').filter(|byte| byte.is_ascii_digit());
            digits.fold(0_u16, |number, digit| number.saturating_mul(10).saturating_add((digit - b'0').into()))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_spans_are_the_output(output in "[\x1b\x07\n\\[\\]\\\\P0;m ]{0,40}", piece in 1..9_usize) {
            let (mut splitter, mut joined) = (Splitter::default(), Vec::<u8>::new());
            for piece in output.as_bytes().chunks(piece) {
                splitter.split(piece, |span| joined.extend(span.bytes()));
            }
            joined.extend(splitter.unfinished());
            prop_assert_eq!(joined, output.as_bytes());
        }
    }
}
