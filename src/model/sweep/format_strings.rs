//! Telling Python's own braces from placeholders.

use super::script::{NEARBY, line_after};

/// Whether the braces at this place are within a string such as `f"{x}"` or `"{x}".format(x=1)`.
pub fn is_format_string(text: &[u8], at: usize) -> bool {
    let before = text[at.saturating_sub(NEARBY)..at].rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let after = line_after(text, at);
    let opens_one =
        |f: usize| before[..f].last().is_some_and(|byte| b" (=,[+".contains(byte)) && is_still_open(&before[f + 1..]);
    let closes_one = |call: usize| {
        let Some(&quote @ (b'"' | b'\'')) = after[..call].last() else { return false };
        let end = after[..call].iter().rposition(|&byte| byte != quote && byte != b'\\').unwrap_or(0);
        !has_unescaped(&after[..end], quote)
    };
    memchr::memchr_iter(b'f', before).any(opens_one) || memchr::memmem::find(after, b".format(").is_some_and(closes_one)
}

/// Whether the text begins a string, and does not end it. Within a shell's double quotes, it begins with `\"`.
fn is_still_open(text: &[u8]) -> bool {
    match text {
        [b'\\', b'"', rest @ ..] => !rest.contains(&b'"'),
        [quote @ (b'"' | b'\''), rest @ ..] => !has_unescaped(rest.strip_prefix(&[*quote; 2]).unwrap_or(rest), *quote),
        _ => false,
    }
}

fn has_unescaped(text: &[u8], quote: u8) -> bool {
    memchr::memchr_iter(quote, text).any(|at| !text[..at].ends_with(b"\\"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_format_string_itself_keeps_its_braces() {
        for (line, expected) in [
            (r#"print(f"it's \"{x}\"")"#, true),
            (r#"print(f\"a {x}\")"#, true),
            (r#"a = f"""{x}""""#, true),
            (r#"print(\"{x}\".format(x=1))"#, true),
            ("print('''{x} a'''.format(x=1))", true),
            ("print(f'a'); save('{x}')", false),
            (r#"print(f\"a\"); train({x})"#, false),
            ("save('{x}.pt'); print('{}'.format(1))", false),
        ] {
            assert_eq!(is_format_string(line.as_bytes(), line.find("{x}").unwrap()), expected, "{line}");
        }
    }
}
