//! Files that people write: decoding them, and naming what pasting from a web page or a chat left in them.

use std::fmt::Display;

use super::error::Error;

/// What is wrong, and where.
#[derive(Debug, PartialEq)]
pub struct Problem {
    pub line: usize,
    pub text: String,
}

impl Problem {
    pub fn new(line: usize, text: impl Display) -> Self {
        Self { line, text: text.to_string() }
    }
}

impl From<Problem> for Error {
    fn from(Problem { line, text }: Problem) -> Self {
        Self::invalid(format_args!("line {line}: {text}"))
    }
}

/// Decodes a file and parses it. If something pasted is why that fails, the error names it instead.
///
/// The errors of `parse` must say their line, so that two of one kind can be told apart.
pub fn read<T, E: From<Problem> + PartialEq>(bytes: &[u8], parse: impl Fn(&str) -> Result<T, E>) -> Result<T, E> {
    let text = decode(bytes)?;
    parse(&text).map_err(|error| {
        // Only the parser knows where such text does harm, so a line is blamed if mending it changes the error.
        let lines: Vec<&str> = text.split_inclusive('\n').collect();
        let suspects: Vec<usize> = (0..lines.len()).filter(|&at| diagnosis(lines[at]).is_some()).collect();
        let harmless = suspects.partition_point(|&last| {
            let (before, after) = lines.split_at(last + 1);
            let trial = before.iter().map(|line| mended(line)).collect::<String>() + &after.concat();
            parse(&trial).is_err_and(|again| again == error)
        });
        let pasted = suspects.get(harmless).and_then(|&at| Some(Problem { line: at + 1, text: diagnosis(lines[at])? }));
        pasted.map_or(error, E::from)
    })
}

/// UTF-8, or the UTF-16 that a byte-order mark announces, with plain line ends.
fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.split_once(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some((before, _)) => Err(Problem {
            line: 1 + before.matches('\n').count(),
            text: "this is not text in UTF-8, or in UTF-16 with a byte-order mark; save the file as UTF-8".into(),
        }),
        None => Ok(text),
    }
}

/// A character that cannot be seen, or that passes for another.
pub struct Lookalike {
    character: char,
    name: &'static str,
    /// What was most likely meant.
    plain: &'static str,
}

impl Lookalike {
    pub fn of(character: char) -> Option<Self> {
        let (name, plain) = match character {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a no-break space", " "),
            '\u{2000}'..='\u{200a}' | '\u{205f}' | '\u{3000}' => ("a typographic space", " "),
            '\u{85}' | '\u{2028}' | '\u{2029}' => ("a Unicode line separator", "\n"),
            '\u{200b}' | '\u{2060}' => ("a zero-width space", ""),
            '\u{feff}' => ("a stray byte-order mark", ""),
            '\u{ad}' | '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                ("an invisible character", "")
            }
            '\u{2018}' | '\u{2019}' => ("a curly quote", "'"),
            '\u{201c}'..='\u{201e}' => ("a curly quote", "\""),
            '\u{2010}'..='\u{2015}' | '\u{2212}' => ("a typographic dash", "-"),
            '\u{ff1a}' => ("a full-width colon", ": "),
            '\u{ff1d}' => ("a full-width equals sign", "="),
            _ => return None,
        };
        Some(Self { character, name, plain })
    }

    /// Whether it shows as blank or as nothing. The two joiners do not count: emoji and some scripts need them.
    pub fn is_blank(&self) -> bool {
        self.plain.trim().is_empty() && !matches!(self.character, '\u{200c}' | '\u{200d}')
    }

    /// What it is, and what to do about it.
    pub fn advice(&self) -> String {
        let next = match self.plain {
            "" => "delete it, or type the line again".into(),
            " " => "replace it with an ordinary space".into(),
            "\n" => "replace it with an ordinary line break".into(),
            plain => format!("replace it with `{plain}`"),
        };
        format!("{} (U+{:04X}); {next}", self.name, u32::from(self.character))
    }
}

fn is_fence(line: &str) -> bool {
    ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence))
}

fn diagnosis(line: &str) -> Option<String> {
    if is_fence(line) {
        return Some("this line is a Markdown code fence; keep only what is between the fences".into());
    }
    Some(format!("this line has {}", line.chars().find_map(Lookalike::of)?.advice()))
}

fn mended(line: &str) -> String {
    if is_fence(line) {
        return "\n".into();
    }
    let mut mended = String::with_capacity(line.len());
    for character in line.chars() {
        match Lookalike::of(character) {
            // A new line would move every later error, and so look like its cause.
            Some(Lookalike { plain: "\n", .. }) => mended.push(' '),
            Some(Lookalike { plain, .. }) => mended.push_str(plain),
            None => mended.push(character),
        }
    }
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    fn toml(bytes: impl AsRef<[u8]>) -> Result<toml::Table, String> {
        let parse = |text: &str| {
            text.parse().map_err(|error: toml::de::Error| {
                let line = 1 + text[..error.span().unwrap().start].matches('\n').count();
                Error::from(Problem::new(line, error.message()))
            })
        };
        read(bytes.as_ref(), parse).map_err(|error| error.to_string())
    }

    #[test]
    fn what_breaks_a_file_is_named_and_what_does_not_is_kept() {
        for (text, start) in [
            ("a = '\u{a0}'\nb\u{a0}= 1\nc = '\u{a0}'", "line 2: this line has a no-break space (U+00A0)"),
            ("```toml\na = 1\n```\n", "line 1: this line is a Markdown code fence"),
            ("a = 1\nb = “x”", "line 2: this line has a curly quote"),
            ("a = 1\r\n\0", "line 2: this is not text"),
        ] {
            let message = toml(text).unwrap_err();
            assert!(message.starts_with(start), "{message}");
        }
        assert_eq!(toml("a = '\u{a0}\u{fffd}'").unwrap()["a"].as_str(), Some("\u{a0}\u{fffd}"));
        assert_eq!(toml("a = '\u{a0}' # “x”\nb"), toml("\nb"));
    }
}
