//! Cutting a script into its commands. Nothing is expanded, and a script that is malformed still gives some.

/// One simple command, or a word of the grammar such as `done`, `{` or `(`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Command {
    /// Without their quotes.
    pub words: Vec<Vec<u8>>,
    /// The scripts in its `$(…)` and backquotes.
    pub substitutions: Vec<Vec<u8>>,
    /// An `&` follows it.
    pub is_in_background: bool,
    /// A `|` comes before it.
    pub is_piped_into: bool,
}

/// Another command may follow each of these on the same line, with nothing between.
const KEYWORDS: [&[u8]; 9] = [b"if", b"then", b"elif", b"else", b"while", b"until", b"do", b"{", b"!"];

#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    commands: Vec<Command>,
    current: Command,
    /// The lines that end the here-documents which begin on the next line.
    documents: Vec<Vec<u8>>,
}

pub fn of(script: &[u8]) -> Vec<Command> {
    let mut reader = Reader { rest: script, ..Reader::default() };
    while !reader.rest.is_empty() {
        reader.read_next();
    }
    reader.end_command();
    reader.commands
}

impl Reader<'_> {
    fn read_next(&mut self) {
        match self.rest {
            [b' ' | b'\t' | b'\r', rest @ ..] | [b'\\', b'\n', rest @ ..] => self.rest = rest,
            [b'#', ..] => self.rest = &self.rest[memchr::memchr(b'\n', self.rest).unwrap_or(self.rest.len())..],
            [b'<', b'<', b'<', rest @ ..] => self.rest = rest,
            [b'<', b'<', b'-', rest @ ..] | [b'<', b'<', rest @ ..] => {
                self.rest = rest.trim_ascii_start();
                let last_line = self.word();
                self.documents.push(last_line);
            }
            [b'<' | b'>', b'(', ..] => {
                self.rest = &self.rest[1..];
                self.skip_brackets();
            }
            [b'&', b'>', b'>', rest @ ..]
            | [b'&', b'>', rest @ ..]
            | [b'0'..=b'9', b'<' | b'>', b'&' | b'>' | b'|', rest @ ..]
            | [b'0'..=b'9', b'<' | b'>', rest @ ..]
            | [b'<' | b'>', b'&' | b'>' | b'|', rest @ ..]
            | [b'<' | b'>', rest @ ..] => {
                self.rest = rest.trim_ascii_start();
                self.word();
            }
            [b'&', b'&', rest @ ..] | [b'|', b'|', rest @ ..] | [b';', rest @ ..] => {
                self.rest = rest;
                self.end_command();
            }
            [b'|', b'&', rest @ ..] | [b'|', rest @ ..] => {
                self.rest = rest;
                self.end_command();
                self.current.is_piped_into = true;
            }
            [b'&', rest @ ..] => {
                self.rest = rest;
                self.end_command();
                if let Some(last) = self.commands.last_mut() {
                    last.is_in_background = true;
                }
            }
            [b'\n', rest @ ..] => {
                self.rest = rest;
                self.end_command();
                self.skip_documents();
            }
            [b'(', b'(', ..] => self.skip_brackets(),
            [bracket @ (b'(' | b')'), rest @ ..] => {
                self.rest = rest;
                self.end_command();
                self.current.words.push(vec![*bracket]);
                self.end_command();
            }
            _ => self.read_word(),
        }
    }

    fn read_word(&mut self) {
        let word = self.word();
        if word == b"{" && self.current.words.first().is_some_and(|first| first == b"function") {
            self.end_command();
        }
        let is_keyword = self.current.words.is_empty() && KEYWORDS.contains(&&word[..]);
        self.current.words.push(word);
        if is_keyword {
            self.end_command();
        }
    }

    fn end_command(&mut self) {
        if !self.current.words.is_empty() {
            self.commands.push(std::mem::take(&mut self.current));
        }
    }

    /// What a substitution would give is not known, so only its `$` is kept.
    fn word(&mut self) -> Vec<u8> {
        let mut word = Vec::new();
        let mut quote = None;
        while let Some((&byte, rest)) = self.rest.split_first() {
            if quote.is_none() && b" \t\r\n;&|<>()".contains(&byte) {
                break;
            }
            self.rest = rest;
            match (byte, quote) {
                (_, Some(open)) if byte == open => quote = None,
                (_, Some(b'\'')) => word.push(byte),
                (b'\'' | b'"', None) => quote = Some(byte),
                (b'`', _) => {
                    let script = &rest[..memchr::memchr(b'`', rest).unwrap_or(rest.len())];
                    self.rest = rest.get(script.len() + 1..).unwrap_or_default();
                    self.current.substitutions.push(script.into());
                    word.push(b'$');
                }
                (b'\\', _) => word.extend(self.rest.split_off_first()),
                (b'$' | b'=', _) if rest.starts_with(b"(") && (byte == b'$' || quote.is_none()) => {
                    word.push(byte);
                    self.skip_brackets();
                    if byte == b'$' {
                        self.current.substitutions.push(rest[..rest.len() - self.rest.len()].into());
                    }
                }
                _ => word.push(byte),
            }
        }
        word
    }

    fn skip_brackets(&mut self) {
        let mut depth = 0;
        while let Some(&byte) = self.rest.split_off_first() {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            if depth == 0 {
                return;
            }
        }
    }

    fn skip_documents(&mut self) {
        for last_line in std::mem::take(&mut self.documents) {
            while let Some(line) = self.rest.split_inclusive(|&byte| byte == b'\n').next() {
                self.rest = &self.rest[line.len()..];
                if line.trim_ascii() == last_line {
                    break;
                }
            }
        }
    }
}
