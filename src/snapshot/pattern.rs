//! One rsync exclude pattern.

pub struct Pattern {
    tokens: Vec<PatternPart>,
    /// It began with a slash, so it starts at its ignore file's directory.
    anchored: bool,
    /// It can match more than a path's last name.
    spans_names: bool,
    directories_only: bool,
    /// It ends in `***`, and so matches the directory as well as its contents.
    with_directory: bool,
}

enum PatternPart {
    Byte(u8),
    OneOf(Box<[bool; 256]>),
    /// `*`, which stops at a slash.
    Name,
    /// `**`.
    Anything,
}

impl Pattern {
    /// `None` if it is malformed, which to rsync means that it matches nothing.
    pub fn new(line: &[u8]) -> Option<Self> {
        let text = line.strip_suffix(b"/").unwrap_or(line);
        let body = text.strip_prefix(b"/").unwrap_or(text);
        // A backslash escapes only in a pattern that has a wildcard.
        let is_wild = body.iter().any(|byte| b"*?[".contains(byte));
        let tokens = if is_wild { tokenize(body)? } else { body.iter().copied().map(PatternPart::Byte).collect() };
        Some(Self {
            anchored: body.len() < text.len(),
            spans_names: tokens.iter().any(|token| matches!(token, PatternPart::Byte(b'/') | PatternPart::Anything)),
            directories_only: text.len() < line.len(),
            with_directory: body.ends_with(b"***"),
            tokens,
        })
    }

    /// The first `base` bytes of `path` name the ignore file's directory.
    pub fn matches(&self, path: &[u8], base: usize, is_directory: bool) -> bool {
        if self.directories_only && !is_directory {
            return false;
        }
        let fits =
            |text: &[u8]| self.fits(text) || (self.with_directory && is_directory && self.fits(&[text, b"/"].concat()));
        let mut tails = (0..path.len()).rev().filter(|&at| at == 0 || path[at - 1] == b'/').map(|at| &path[at..]);
        match self.tokens.first() {
            _ if self.anchored => path.get(base..).is_some_and(fits),
            _ if !self.spans_names => tails.next().is_some_and(fits),
            // So that `**/name` also matches at the top.
            Some(PatternPart::Anything) => fits(&[b"/", path].concat()),
            _ => tails.any(fits),
        }
    }

    /// Tracks every position that the tokens so far can reach, since backtracking can take forever.
    fn fits(&self, text: &[u8]) -> bool {
        let differs =
            |token, byte: Option<&u8>| matches!(token, Some(&PatternPart::Byte(wanted)) if byte != Some(&wanted));
        if differs(self.tokens.first(), text.first()) || differs(self.tokens.last(), text.last()) {
            return false;
        }
        let mut reached = vec![false; text.len() + 1];
        reached[0] = true;
        for token in &self.tokens {
            let accepts = |byte: u8| match token {
                PatternPart::Byte(wanted) => byte == *wanted,
                PatternPart::OneOf(set) => byte != b'/' && set[usize::from(byte)],
                PatternPart::Name => byte != b'/',
                PatternPart::Anything => true,
            };
            if matches!(token, PatternPart::Name | PatternPart::Anything) {
                for at in 0..text.len() {
                    reached[at + 1] |= reached[at] && accepts(text[at]);
                }
            } else {
                for at in (0..text.len()).rev() {
                    reached[at + 1] = reached[at] && accepts(text[at]);
                }
                reached[0] = false;
            }
        }
        reached[text.len()]
    }
}

fn tokenize(mut rest: &[u8]) -> Option<Vec<PatternPart>> {
    let mut tokens = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        let token = match byte {
            b'*' if matches!(tokens.last(), Some(PatternPart::Name | PatternPart::Anything)) => {
                tokens.pop();
                PatternPart::Anything
            }
            b'*' => PatternPart::Name,
            b'?' => PatternPart::OneOf(Box::new([true; 256])),
            b'[' => class(&mut rest)?,
            b'\\' => PatternPart::Byte(*rest.split_off_first()?),
            byte => PatternPart::Byte(byte),
        };
        tokens.push(token);
    }
    Some(tokens)
}

/// Reads what follows a `[`, up to its `]`.
fn class(rest: &mut &[u8]) -> Option<PatternPart> {
    let negated = matches!(rest, [b'!' | b'^', ..]);
    *rest = &rest[usize::from(negated)..];
    let mut set = Box::new([negated; 256]);
    let start = rest.len();
    let member = |rest: &mut &[u8]| match *rest.split_off_first()? {
        b'\\' => rest.split_off_first().copied(),
        byte => Some(byte),
    };
    // A bracket that comes first is a member.
    while *rest.first()? != b']' || rest.len() == start {
        if let Some(named) = rest.strip_prefix(b"[:")
            && let Some(end) = named.windows(2).position(|pair| pair == b":]")
        {
            for byte in (0..=255).filter(named_class(&named[..end])?) {
                set[usize::from(byte)] = !negated;
            }
            *rest = &named[end + 2..];
            continue;
        }
        let low = member(rest)?;
        let mut high = low;
        if matches!(rest, [b'-', next, ..] if *next != b']') {
            *rest = &rest[1..];
            high = member(rest)?.max(low);
        }
        set[usize::from(low)..=usize::from(high)].fill(!negated);
    }
    *rest = &rest[1..];
    Some(PatternPart::OneOf(set))
}

fn named_class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => u8::is_ascii_whitespace,
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}
