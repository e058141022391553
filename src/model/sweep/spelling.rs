//! Telling a misspelt name from the other things that people write in braces.

/// Whether it could be a name, unlike what is in `{}`, `{3}`, `{print $1}`, `{"a": 1}` or `{loss:.2f}`.
pub fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && text.len() <= 64
        && text.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether a slip of the hand could have made `word` of `name`.
pub fn resembles(word: &str, name: &str) -> bool {
    if !is_word(word) || name.len() > 64 {
        return false;
    }
    let (word, name) = (letters(word), letters(name));
    let slips = match name.chars().count() {
        0..2 => 0,
        2..8 => 1,
        _ => 2,
    };
    name.strip_prefix("headlet") == Some(&word) || strsim::damerau_levenshtein(&word, &name) <= slips
}

/// Whether both could be meant side by side, as `{epochs}` and a checkpoint's `{epoch}`, or `{x1}` and `{x2}`.
pub fn are_relatives(word: &str, name: &str) -> bool {
    let stem = |text: &str| text.trim_end_matches(|c: char| c == 's' || c.is_ascii_digit()).to_owned();
    stem(word) == stem(name) || word.len() <= 2 && letters(word).chars().any(|c| !letters(name).contains(c))
}
