//! How each part of a shell script is quoted, so that a value can be put there as text.

use super::format_strings::is_format_string;
use crate::model::shell::SHELLS;
use crate::model::text::OsText;

/// These neither set nor read variables as `sh` does.
const OTHER_SHELLS: [&str; 3] = ["csh", "tcsh", "fish"];
/// Each runs the code that follows its `-c` or `-e`, or that it reads from a here-document.
const INTERPRETERS: [&str; 6] = ["perl", "ruby", "node", "julia", "Rscript", "su"];
/// Each has a shell read its arguments once more.
const EVALUATORS: [&str; 6] = ["eval", "ssh", "trap", "let", "watch", "parallel"];
/// Each takes a program of its own, which is nearly always in single quotes.
pub const FILTERS: [&str; 6] = ["awk", "gawk", "mawk", "sed", "jq", "yq"];
const BEFORE_COMMAND: [&str; 16] = [
    "if", "then", "elif", "else", "do", "while", "until", "!", "{", "time", "sudo", "exec", "env", "nice", "nohup",
    "timeout",
];
/// How far around a placeholder its line is searched.
pub(super) const NEARBY: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    Bare,
    Single,
    Double,
    /// A here-document in which variables are expanded.
    Document,
    /// What another interpreter reads, arithmetic, or where no variable is expanded. No quoting keeps a value text.
    Code,
    /// A comment, what follows a backslash, or a Python format string.
    Kept,
}

/// Whether no shell would take any of it for syntax, and no language's string would end within it.
pub fn is_inert(value: &str) -> bool {
    value.chars().all(|c| c.is_alphanumeric() || "-_./=:,@%+".contains(c))
}

/// Which argument is a script, as in `bash -lc SCRIPT`, and whether its shell is of the `sh` family.
pub fn among(argv: &[OsText]) -> Option<(usize, bool)> {
    let shell = argv.iter().position(|word| is_one_of(word.as_bytes(), SHELLS))?;
    let (mut script, mut asks_for_script) = (shell + 1, false);
    // Its options end at the first other word. A `-c` after a script's file is that script's own.
    while let option @ [b'-' | b'+', ..] = argv.get(script)?.as_bytes() {
        asks_for_script |= flags_in(option).contains(&b'c') || option == b"--command";
        let is_short = !option.starts_with(b"--");
        let has_value =
            matches!(option, b"--rcfile" | b"--init-file") || (is_short && matches!(option, [.., b'o' | b'O']));
        script += 1 + usize::from(has_value);
    }
    asks_for_script.then(|| (script, !is_one_of(argv[shell].as_bytes(), &OTHER_SHELLS)))
}

fn flags_in(word: &[u8]) -> &[u8] {
    word.strip_prefix(b"-").filter(|flags| flags.iter().all(u8::is_ascii_alphabetic)).unwrap_or_default()
}

fn program_name(word: &[u8]) -> &[u8] {
    word.rsplit(|&byte| byte == b'/').next().unwrap_or(word)
}

pub fn is_one_of(word: &[u8], programs: &[&str]) -> bool {
    programs.iter().any(|program| program.as_bytes() == program_name(word))
}

pub(super) fn line_after(text: &[u8], at: usize) -> &[u8] {
    text[at..text.len().min(at + NEARBY)].split(|&byte| byte == b'\n').next().unwrap_or_default()
}

/// Whether the placeholder is an end of a range such as `{1..{n}}`, which a shell expands before any variable.
fn is_in_range(script: &[u8], at: usize) -> bool {
    let before = &script[..at];
    let after = line_after(script, at).splitn(2, |&byte| byte == b'}').nth(1).unwrap_or_default();
    (before.ends_with(b"{") || before.ends_with(b"..")) && (after.starts_with(b"..") || after.starts_with(b"}"))
}

/// The length of the expansion that the text begins with, if that has arithmetic: `${a[i]}`, `${s:1:2}` or `$[1+2]`.
fn arithmetic_expansion(text: &[u8]) -> Option<usize> {
    let (open, close) = match text {
        [b'$', b'[', ..] => (b'[', b']'),
        [b'$', b'{', inside @ ..] => {
            let name = inside.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"_#!@*".contains(byte)).count();
            match &inside[name..] {
                [b':', b'-' | b'=' | b'+' | b'?', ..] | [b'[', b'@' | b'*', b']', b'}', ..] => return None,
                [b'[' | b':', ..] => (b'{', b'}'),
                _ => return None,
            }
        }
        _ => return None,
    };
    let mut depth = 0;
    let closes = |&byte: &u8| {
        depth += i32::from(byte == open) - i32::from(byte == close);
        depth == 0
    };
    Some(text[1..].iter().position(closes).map_or(text.len(), |last| last + 2))
}

/// `all` is what [`quoting`] gave.
pub fn quoting_at(script: &[u8], all: &[Quoting], at: usize) -> Quoting {
    match all[at] {
        Quoting::Code | Quoting::Document if is_format_string(script, at) => Quoting::Kept,
        Quoting::Bare if is_in_range(script, at) => Quoting::Code,
        quoting => quoting,
    }
}

/// That of each byte.
pub fn quoting(script: &[u8], is_for_posix_shell: bool) -> Vec<Quoting> {
    if !is_for_posix_shell {
        return vec![Quoting::Code; script.len()];
    }
    let mut reader = ScriptReader { script, found: Vec::new(), level: Level::default(), outer: Vec::new() };
    while let Some(&byte) = script.get(reader.found.len()) {
        reader.read(byte);
    }
    reader.found
}

/// What the command that is being read does with its further words.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expecting {
    #[default]
    Program,
    Text,
    InterpretersFlags,
    OneWordOfCode,
    QuotedCode,
    OnlyCode,
}

/// The script itself, a here-document, or what is within one `$(…)`, pair of backticks or pair of parentheses.
#[derive(Default)]
struct Level {
    closer: Option<u8>,
    /// It is arithmetic, or its output goes into code.
    is_code: bool,
    is_arithmetic: bool,
    in_double_quotes: bool,
    /// Until its `esac`, a `)` ends a pattern.
    open_cases: usize,
    /// If it is a here-document: the word that ends it, and how it is read.
    document: Option<(Vec<u8>, Quoting)>,
    word: Vec<u8>,
    expecting: Expecting,
    /// Those that begin after this line: the word that ends each, and how it is read.
    documents: Vec<(Vec<u8>, Quoting)>,
}

struct ScriptReader<'a> {
    script: &'a [u8],
    found: Vec<Quoting>,
    level: Level,
    outer: Vec<Level>,
}

impl<'a> ScriptReader<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.script[self.found.len()..]
    }

    fn take(&mut self, count: usize, quoting: Quoting) {
        self.found.resize(self.script.len().min(self.found.len() + count), quoting);
    }

    fn is_code(&self) -> bool {
        self.level.is_code || matches!(self.level.expecting, Expecting::OneWordOfCode | Expecting::OnlyCode)
    }

    fn take_into_word(&mut self, count: usize, quoting: Quoting) {
        self.level.word.extend(self.rest().iter().take(count));
        self.take(count, if self.is_code() && quoting != Quoting::Kept { Quoting::Code } else { quoting });
    }

    fn read(&mut self, byte: u8) {
        let rest = self.rest();
        if self.level.document.is_some() {
            return self.read_document(byte);
        }
        if let Some(length) = arithmetic_expansion(rest) {
            return self.take_into_word(length, Quoting::Code);
        }
        let length_to = |end: u8, from: usize| memchr::memchr(end, &rest[from..]).map_or(rest.len(), |at| from + at);
        match byte {
            b'\\' if rest.starts_with(b"\\\n") => self.take(2, Quoting::Kept),
            b'\\' => self.take_into_word(2, Quoting::Kept),
            b'"' => {
                self.level.in_double_quotes ^= true;
                self.take_into_word(1, Quoting::Double);
            }
            b'`' if self.level.closer == Some(b'`') => self.leave(),
            b'`' => self.enter(1, b'`'),
            b'$' if rest.starts_with(b"$(") => self.enter(2, b')'),
            _ if self.level.in_double_quotes => self.take_into_word(1, Quoting::Double),
            b'$' if rest.starts_with(b"$'") => {
                let mut end = 2;
                while rest.get(end).is_some_and(|&byte| byte != b'\'') {
                    end += if rest[end] == b'\\' { 2 } else { 1 };
                }
                self.take_into_word(end + 1, Quoting::Code);
            }
            b'\'' => {
                let is_program = self.level.expecting == Expecting::QuotedCode;
                self.take_into_word(length_to(b'\'', 1) + 1, if is_program { Quoting::Code } else { Quoting::Single });
            }
            b'(' => self.enter(1, b')'),
            b')' if self.level.closer == Some(b')') && self.level.open_cases == 0 => self.leave(),
            _ if self.level.is_arithmetic => self.take(1, Quoting::Code),
            b'#' if self.level.word.is_empty() => self.take(length_to(b'\n', 1), Quoting::Kept),
            b'<' if rest.starts_with(b"<<") => self.begin_document(),
            b' ' | b'\t' | b'<' | b'>' => {
                self.end_word();
                self.take(1, Quoting::Bare);
            }
            b';' | b'&' | b'|' | b')' | b'\n' => self.end_command(byte),
            _ => {
                self.count_cases();
                self.take_into_word(1, Quoting::Bare);
            }
        }
    }

    fn count_cases(&mut self) {
        if self.level.word.is_empty() && self.level.expecting == Expecting::Program {
            match self.rest().split(|byte| b" \t\n;)".contains(byte)).next() {
                Some(b"case") => self.level.open_cases += 1,
                Some(b"esac") => self.level.open_cases = self.level.open_cases.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// Quotes mean nothing there, but a command within it is read as any other.
    fn read_document(&mut self, byte: u8) {
        let Some((end, quoting)) = &self.level.document else { return };
        let rest = self.rest();
        let line = || rest.split_inclusive(|&byte| byte == b'\n').next().unwrap_or(rest);
        if self.script[..self.found.len()].ends_with(b"\n") && line().trim_ascii() == end {
            self.take(line().len(), Quoting::Kept);
            self.level = self.outer.pop().unwrap_or_default();
            return;
        }
        match byte {
            _ if *quoting == Quoting::Code => self.take(line().len(), Quoting::Code),
            b'\\' => self.take(2, Quoting::Kept),
            b'`' => self.enter(1, b'`'),
            b'$' if rest.starts_with(b"$(") => self.enter(2, b')'),
            _ => match arithmetic_expansion(rest) {
                Some(length) => self.take(length, Quoting::Code),
                None => self.take(1, Quoting::Document),
            },
        }
    }

    fn enter(&mut self, opener: usize, closer: u8) {
        let is_arithmetic = self.level.is_arithmetic || self.rest()[opener - 1..].starts_with(b"((");
        let is_code = is_arithmetic || self.is_code();
        self.take(opener, Quoting::Bare);
        let inner = Level { closer: Some(closer), is_code, is_arithmetic, ..Level::default() };
        self.outer.push(std::mem::replace(&mut self.level, inner));
    }

    fn leave(&mut self) {
        self.level = self.outer.pop().unwrap_or_default();
        self.take_into_word(1, Quoting::Bare);
    }

    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.level.word);
        if word.is_empty() {
            return;
        }
        let is_interpreter = is_one_of(&word, SHELLS)
            || is_one_of(&word, &INTERPRETERS)
            || program_name(&word).starts_with(b"python")
            || word.ends_with(b"PYTHON");
        let compares_numbers = || {
            let mut words = line_after(self.script, self.found.len()).split(|&byte| byte == b' ');
            words.any(|word| is_one_of(word, &["-eq", "-ne", "-lt", "-le", "-gt", "-ge"]))
        };
        self.level.expecting = match self.level.expecting {
            kept @ (Expecting::OnlyCode | Expecting::QuotedCode) => kept,
            Expecting::OneWordOfCode if word.starts_with(b"-") || word == b"pipefail" => Expecting::OneWordOfCode,
            Expecting::OneWordOfCode => Expecting::Text,
            Expecting::InterpretersFlags if matches!(flags_in(&word), [.., b'c' | b'e']) => Expecting::OneWordOfCode,
            Expecting::InterpretersFlags if word == b"-m" || word.contains(&b'.') => Expecting::Text,
            Expecting::InterpretersFlags => Expecting::InterpretersFlags,
            _ if is_interpreter => Expecting::InterpretersFlags,
            Expecting::Program if is_one_of(&word, &EVALUATORS) => Expecting::OnlyCode,
            Expecting::Program if word == b"[[" && compares_numbers() => Expecting::OnlyCode,
            Expecting::Program if is_one_of(&word, &FILTERS) => Expecting::QuotedCode,
            Expecting::Program if is_one_of(&word, &BEFORE_COMMAND) || word.contains(&b'=') => Expecting::Program,
            // As in `timeout -k 5 60 ssh`.
            Expecting::Program if matches!(word[0], b'-' | b'0'..=b'9') => Expecting::Program,
            Expecting::Program | Expecting::Text => Expecting::Text,
        };
    }

    fn begin_document(&mut self) {
        self.end_word();
        let rest = self.rest();
        let is_program = self.is_code() || self.level.expecting == Expecting::InterpretersFlags;
        if rest.starts_with(b"<<<") {
            if self.level.expecting == Expecting::InterpretersFlags {
                self.level.expecting = Expecting::OneWordOfCode;
            }
            return self.take(3, Quoting::Bare);
        }
        let start = 2 + rest[2..].iter().take_while(|byte| b"- \t".contains(byte)).count();
        let written = rest[start..].split(|byte| b" \t\n;&|<>()".contains(byte)).next().unwrap_or_default();
        let end: Vec<u8> = written.iter().copied().filter(|byte| !b"'\"\\".contains(byte)).collect();
        let quoting = if is_program || end != written { Quoting::Code } else { Quoting::Document };
        self.level.documents.push((end, quoting));
        self.take(start + written.len(), Quoting::Kept);
    }

    fn end_command(&mut self, separator: u8) {
        self.level.word.clear();
        self.level.expecting = Expecting::Program;
        self.take(1, Quoting::Bare);
        if separator != b'\n' {
            return;
        }
        // The first is read first.
        for document in std::mem::take(&mut self.level.documents).into_iter().rev() {
            let inner = Level { document: Some(document), ..Level::default() };
            self.outer.push(std::mem::replace(&mut self.level, inner));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Quoting::*;
    use super::*;

    #[test]
    fn each_placeholder_is_known_by_what_will_read_it() {
        for (script, expected) in [
            (
                r#"a {x} "{x} $(b {x} '{x}') it's {x}" \{x} # {x}"#,
                &[Bare, Double, Bare, Single, Double, Kept, Kept][..],
            ),
            ("python train.py -c {x} --mode eval {x}; python -m a -e {x}", &[Bare, Bare, Bare]),
            (r#"sudo bash -ec "a {x}" {x}; eval {x}; ssh h 'a {x}' | b {x}"#, &[Code, Bare, Code, Code, Bare]),
            ("a $(( (1 << 2) + {x} )) {x}; [[ {x} -gt 1 ]]\n[[ -f {x} ]]", &[Code, Bare, Code, Bare]),
            ("awk '{x}' {x}; python3 -c 'print(f\"{x}\")'", &[Code, Bare, Kept]),
            (
                "cat <<A >{x}\n'{x}\nA\ncat <<-'B'\n{x}\n\tB\npython <<C\n{x}\nC\na {x}",
                &[Bare, Document, Code, Code, Bare],
            ),
            ("a ${b[{x}]} \"${b:{x}:1}\" $[{x}] ${b:-{x}} ${b[@]} {x}", &[Code, Code, Code, Bare, Bare]),
            ("a {1..{x}} {{x}..9} {x}..{x} {a,{x}}", &[Code, Code, Bare, Bare, Bare]),
            (
                "a <<A <<'B'\n$(b {x}) $(({x})) \\{x} \"{x}\nA\n$(b {x})\nB\na {x}",
                &[Bare, Code, Kept, Document, Code, Bare],
            ),
            (r#"a "$(case b in b) c {x};; esac) {x}" {x}"#, &[Bare, Double, Bare]),
            ("timeout 9 ssh h {x}; perl -ne '{x}' {x}; bash -e -o pipefail -c '{x}'", &[Code, Code, Bare, Code]),
            ("a $'\\'{x}' `b {x}` '{x}", &[Code, Bare, Single]),
        ] {
            let all = quoting(script.as_bytes(), true);
            let found = script.match_indices("{x}").map(|(at, _)| quoting_at(script.as_bytes(), &all, at));
            assert_eq!(Vec::from_iter(found), expected, "{script}");
        }
    }

    #[test]
    fn a_shells_script_is_the_first_word_after_its_options() {
        for (argv, expected) in [
            ("env bash -l -euo pipefail -c script", Some(6)),
            ("bash -c -o pipefail script", Some(4)),
            ("bash --rcfile file -ic script name", Some(4)),
            ("bash -e train -c config", None),
            ("sh -c", None),
        ] {
            let words = Vec::from_iter(argv.split(' ').map(OsText::from));
            assert_eq!(among(&words).map(|(at, _)| at), expected, "{argv}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_script_is_read_to_its_end(script in r#"[a'"`$(){}\[:<\\#\n -]{0,30}"#) {
            assert_eq!(quoting(script.as_bytes(), true).len(), script.len());
        }
    }
}
