//! One answer for each question that a job asks its terminal, however many terminals are attached.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::escapes::{ControlSequence, Span, Splitter};

/// Some keys look like answers, so nothing is left out this long after the last question of its kind.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Topic {
    Cursor,
    Health,
    Model,
    Firmware,
    Version,
    Mode,
    Keyboard,
    Window,
    Colour,
    Setting,
}

/// For each topic, how many answers are owed, and when it was last asked about.
#[derive(Default)]
pub struct Answers(HashMap<Topic, (usize, Instant)>);

impl Answers {
    pub fn note_output(&mut self, sequence: &[u8], now: impl FnOnce() -> Instant) {
        if let Some(topic) = asked_by(sequence) {
            let count = if topic == Topic::Colour { sequence.iter().filter(|&&byte| byte == b'?').count() } else { 1 };
            let now = now();
            let owed = self.0.get(&topic).filter(|(_, asked)| now < *asked + PATIENCE).map_or(0, |(owed, _)| *owed);
            self.0.insert(topic, (owed + count, now));
        }
    }

    /// The input without the answers that another terminal has given already.
    pub fn without_repeats(&mut self, input: &[u8], now: Instant) -> Vec<u8> {
        let (mut splitter, mut kept) = (Splitter::default(), Vec::with_capacity(input.len()));
        splitter.split(input, |span| {
            if let Span::Sequence(sequence) = span
                && let Some((owed, asked)) = answered_by(sequence).and_then(|topic| self.0.get_mut(&topic))
            {
                if *owed == 0 && now < *asked + PATIENCE {
                    return;
                }
                *owed = owed.saturating_sub(1);
            }
            kept.extend(span.bytes());
        });
        kept.extend(splitter.unfinished());
        kept
    }
}

fn asked_by(sequence: &[u8]) -> Option<Topic> {
    let Some(control) = ControlSequence::of(sequence) else {
        return match &sequence[1..] {
            [b'P', b'$', b'q', ..] => Some(Topic::Setting),
            command => (is_about_colour(command) && command.contains(&b'?')).then_some(Topic::Colour),
        };
    };
    match (&control.name[..], control.numbers().next()?) {
        (b"n" | b"?n", 6) => Some(Topic::Cursor),
        (b"n", 5) => Some(Topic::Health),
        (b"c", _) => Some(Topic::Model),
        (b">c", _) => Some(Topic::Firmware),
        (b">q", _) => Some(Topic::Version),
        (b"$p" | b"?$p", _) => Some(Topic::Mode),
        (b"?u", _) => Some(Topic::Keyboard),
        (b"t", 11..=19) => Some(Topic::Window),
        _ => None,
    }
}

fn answered_by(sequence: &[u8]) -> Option<Topic> {
    let Some(control) = ControlSequence::of(sequence) else {
        return match &sequence[1..] {
            [b'P', _, b'$', b'r', ..] => Some(Topic::Setting),
            [b'P', b'>', b'|', ..] => Some(Topic::Version),
            command => is_about_colour(command).then_some(Topic::Colour),
        };
    };
    match &control.name[..] {
        b"R" | b"?R" => Some(Topic::Cursor),
        b"n" => Some(Topic::Health),
        b"?c" => Some(Topic::Model),
        b">c" => Some(Topic::Firmware),
        b"$y" | b"?$y" => Some(Topic::Mode),
        b"?u" => Some(Topic::Keyboard),
        // The report of a new size comes unasked.
        b"t" if control.numbers().next() != Some(48) => Some(Topic::Window),
        _ => None,
    }
}

fn is_about_colour(command: &[u8]) -> bool {
    matches!(command, [b']', b'4', b';', ..] | [b']', b'1', b'0'..=b'9', b';', ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_question_gets_one_answer_and_keys_pass() {
        let pairs = [("[6n", "[1;2R"), ("[c", "[?62;4c"), ("]11;?\x07", "]11;rgb:0/0/0\x1b\\"), ("[>q", "P>|x\x1b\\")];
        let (mut answers, now) = (Answers::default(), Instant::now());
        for (question, answer) in pairs {
            answers.note_output(format!("\x1b{question}").as_bytes(), || now);
            let input = format!("a\x1b{answer}\x1b[A\x1b").into_bytes();
            assert_eq!(answers.without_repeats(&input, now), input);
            assert_eq!(answers.without_repeats(&input, now), b"a\x1b[A\x1b");
            assert_eq!(answers.without_repeats(&input, now + PATIENCE), input);
        }
    }
}
