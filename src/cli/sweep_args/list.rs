//! `--each NAME=A,B`.

use crate::{Axis, ParseError};

pub fn axis(text: &str) -> Result<Axis, ParseError> {
    let found = text.split_once('=').filter(|(name, values)| !name.trim().is_empty() && !values.is_empty());
    let (name, list) = found.ok_or_else(|| ParseError::new(text, "a name and its values, such as lr=1e-3,1e-4"))?;
    if is_shells_range(list) {
        return Err(ParseError::new(text, "a list of values; for a range, write NAME=1,2,3 or NAME=$(seq -s, 1 100)"));
    }
    let (mut values, mut rest) = (Vec::new(), Some(list));
    while let Some(list) = rest.map(str::trim_start) {
        if list.is_empty() || list.starts_with(',') {
            return Err(ParseError::new(
                text,
                r#"a list with a value on each side of every comma; write an empty one as """#,
            ));
        }
        let (value, after) = quoted(list).or_else(|| bare(list)).ok_or_else(|| {
            ParseError::new(
                text,
                "a list whose brackets are all closed; put double quotes around a value that has such",
            )
        })?;
        values.push(value);
        rest = after.strip_prefix(',');
    }
    Ok(Axis::of(name.trim(), values))
}

/// `{1..3}`, which a shell leaves as it is within quotes.
fn is_shells_range(list: &str) -> bool {
    let inside = list.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    inside.is_some_and(|inside| inside.contains("..") && inside.split("..").all(|end| end.parse::<i64>().is_ok()))
}

/// A value that is wholly in quotes, and what follows it. As in CSV, a quote within it is written twice.
fn quoted(list: &str) -> Option<(String, &str)> {
    let quote = list.chars().next().filter(|first| matches!(first, '"' | '\''))?;
    let (mut value, mut rest) = (String::new(), &list[1..]);
    loop {
        let (piece, after) = rest.split_once(quote)?;
        value += piece;
        let Some(more) = after.strip_prefix(quote) else {
            let after = after.trim_start();
            return (after.is_empty() || after.starts_with(',')).then_some((value, after));
        };
        value.push(quote);
        rest = more;
    }
}

/// A value up to the first comma outside brackets and quotes. `None` if a bracket that is never closed hides a comma.
fn bare(list: &str) -> Option<(String, &str)> {
    let (mut value, mut rest, mut depth, mut hides_comma) = (String::new(), list, 0usize, false);
    while let Some(next) = rest.chars().next().filter(|&next| next != ',' || depth > 0) {
        let mut length = next.len_utf8();
        match next {
            '\\' if rest.starts_with("\\,") => rest = &rest[1..],
            '[' | '{' | '(' => depth += 1,
            ']' | '}' | ')' => depth = depth.saturating_sub(1),
            ',' => hides_comma = true,
            // An apostrophe or an inch mark comes after a letter or a digit, and opens nothing.
            '"' | '\'' if !value.ends_with(char::is_alphanumeric) => {
                length += rest[1..].find(next).map_or(0, |end| end + 1);
            }
            _ => {}
        }
        value += &rest[..length];
        rest = &rest[length..];
    }
    (depth == 0 || !hides_comma).then(|| (value.trim_end().into(), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_within_brackets_or_quotes_is_part_of_its_value() {
        for (list, values) in [
            ("[1,2],[3,[4,5]]", &["[1,2]", "[3,[4,5]]"][..]),
            (r#"{"a":"]","b":2},(0,1]"#, &[r#"{"a":"]","b":2}"#, "(0,1]"]),
            (r#"0.1, 0.2 ,"",é"#, &["0.1", "0.2", "", "é"]),
            (r#""0,1", ' a ',"[""""#, &["0,1", " a ", "[\""]),
            (r#"it's,Bob's,--opt="a,b",a\,b,\d"#, &["it's", "Bob's", r#"--opt="a,b""#, "a,b", r"\d"]),
            (":),:(", &[":)", ":("]),
        ] {
            assert_eq!(axis(&format!("x={list}")).unwrap(), Axis::of("x", values), "{list}");
        }
        for text in ["x=[1,2", "x={1..3}", "x=", "=1", "x=1,2,", "x=1, ,2"] {
            assert!(axis(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_value_can_be_written(values in proptest::collection::vec(r#"[a,'"\\\[({ \n]{0,6}"#, 1..4)) {
            let written = Vec::from_iter(values.iter().map(|value| format!("\"{}\"", value.replace('"', "\"\""))));
            assert_eq!(axis(&format!("x={}", written.join(","))).unwrap().values, values);
        }
    }
}
