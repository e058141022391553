//! Reading what Python's `repr` writes for text, and for a dictionary of it.

/// The text that `source` begins with, and what follows it.
pub fn text(source: &str) -> Option<(String, &str)> {
    let mut rest = source.chars();
    let quote = rest.next().filter(|quote| matches!(quote, '\'' | '"'))?;
    let mut text = String::new();
    loop {
        match rest.next()? {
            '\\' => text.push(escaped(&mut rest)?),
            end if end == quote => return Some((text, rest.as_str())),
            plain => text.push(plain),
        }
    }
}

fn escaped(rest: &mut std::str::Chars<'_>) -> Option<char> {
    let digits = match rest.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        same @ ('\\' | '\'') => return Some(same),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    char::from_u32((0..digits).try_fold(0u32, |code, _| Some(code * 16 + rest.next()?.to_digit(16)?))?)
}

/// The text that is all of `source`.
pub fn only_text(source: &str) -> Option<String> {
    text(source).filter(|(_, rest)| rest.is_empty()).map(|(text, _)| text)
}

/// `None` if it is neither text nor Python's `None`.
pub fn text_or_none(source: &str) -> Option<Option<String>> {
    if source == "None" { Some(None) } else { only_text(source).map(Some) }
}

/// The entries of a dictionary that is all of `source`, in order.
pub fn dictionary(source: &str) -> Option<Vec<(String, String)>> {
    let mut rest = source.strip_prefix('{')?;
    let mut entries = Vec::new();
    while rest != "}" {
        let (key, after_key) = text(if entries.is_empty() { rest } else { rest.strip_prefix(", ")? })?;
        let (value, after_value) = text(after_key.strip_prefix(": ")?)?;
        entries.push((key, value));
        rest = after_value;
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_undone() {
        let written = r#"'a\'"\\\n\r\t\x1b\u2028\U000e0001é', 1"#;
        assert_eq!(text(written), Some(("a'\"\\\n\r\t\x1b\u{2028}\u{e0001}é".into(), ", 1")));
        assert_eq!(only_text(r#""it's""#).unwrap(), "it's");
    }

    #[test]
    fn what_repr_would_not_write_is_refused() {
        for source in ["'open", r"'\q'", r"'\x1'", r"'\x+1'", r"'\udc80'", "'a' + 'b'", "'''a'''", "f'a'", ""] {
            assert_eq!(only_text(source), None, "{source}");
        }
    }

    #[test]
    fn a_dictionary_holds_only_text() {
        let entries = vec![("A".into(), "', 'B': '".into()), ("C".into(), String::new())];
        assert_eq!(dictionary(r#"{'A': "', 'B': '", 'C': ''}"#), Some(entries));
        assert_eq!(dictionary("{}"), Some(Vec::new()));
        assert_eq!([dictionary("{'A': 1}"), dictionary("{'A': 'b'} | other"), dictionary("{")], [None, None, None]);
    }
}
