//! Telling a setting that a person wrote, such as `vit_large`, from a token that a machine made up.

/// Whether the text is short, and made of words, short numbers and mixes such as `resnet18` or `8b`.
pub fn is_plain_words(text: &str) -> bool {
    // As in `cuda:0`. What else follows a colon may be a password.
    let text = text.rsplit_once(':').filter(|(_, end)| end.parse::<u8>().is_ok()).map_or(text, |(start, _)| start);
    if text.len() > 64 || text.bytes().filter(u8::is_ascii_digit).count() > 8 {
        return false;
    }
    let parts: Vec<&str> = text.split(['_', '-', '.', '/', ',']).collect();
    // As in `abcd-efgh-ijkl-mnop`.
    let is_code = parts.len() > 3 && parts.iter().all(|part| part.len() == parts[0].len() && part.len() > 3);
    !is_code && text.contains(char::is_alphabetic) && parts.iter().all(|part| is_plain_part(part))
}

fn is_plain_part(part: &str) -> bool {
    let runs = Vec::from_iter(part.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit()));
    let is_number = |run: &[u8]| run.len() <= 4 && run.iter().all(u8::is_ascii_digit);
    let is_unit = |run: &[u8]| run.len() <= 2 && run.iter().all(u8::is_ascii_alphabetic);
    match runs[..] {
        [] => true,
        [only] => is_number(only) || is_words(only),
        [first, second] => (is_words(first) && is_number(second)) || (is_number(first) && is_unit(second)),
        // As in `imagenet21k` and `wav2vec`.
        [word, number, end] if word.len() > 2 => is_words(word) && is_number(number) && is_words(end) && end.len() <= 3,
        [count, b"x", size, unit] => is_number(count) && is_number(size) && is_unit(unit),
        _ => false,
    }
}

/// One word, or a few that are joined as in `TinyLlama`.
fn is_words(letters: &[u8]) -> bool {
    let words = Vec::from_iter(letters.chunk_by(|one, next| !(one.is_ascii_lowercase() && next.is_ascii_uppercase())));
    let is_long_enough = |word: &&[u8]| words.len() == 1 || word.len() > 2 || word.iter().all(u8::is_ascii_uppercase);
    letters.len() <= 16 && words.len() <= 3 && words.iter().all(|word| is_word(word) && is_long_enough(word))
}

/// It is in one case after its first letter, and is an abbreviation or can be spoken.
fn is_word(word: &[u8]) -> bool {
    let is_in_one_case = word.iter().all(u8::is_ascii_uppercase) || word.iter().skip(1).all(u8::is_ascii_lowercase);
    let clusters = || word.split(|letter| b"aeiouy".contains(&letter.to_ascii_lowercase()));
    let (vowels, longest) = (clusters().count() - 1, clusters().map(<[u8]>::len).max().unwrap_or(0));
    let can_be_spoken = match word.len() {
        ..=4 => true,
        5..=8 => vowels > 0 && longest <= 5,
        length => vowels * 4 >= length && longest <= 4,
    };
    word.iter().all(u8::is_ascii_alphabetic) && is_in_one_case && can_be_spoken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_people_write_are_plain() {
        let names = "vit_large resnet18 llama-3-8b meta/Llama-2 Qwen/Qwen2.5-7B-Instruct Mixtral-8x7B all-MiniLM-L6-v2 \
            imagenet21k efficientnet_b0 rmsprop lstm INFO bf16 cuda:0 ./configs/base.yaml train,val gpt-4o";
        for name in names.split(' ') {
            assert!(is_plain_words(name), "{name}");
        }
    }

    #[test]
    fn what_machines_make_up_is_not() {
        let tokens = "hf-51c2e aws-77d0b hf_QxTbLmZrKd xkqjzvbwpt 9f86d081884c 550e8400-e29b-41d4 AKIAIOSFODNN7EXAMPLE \
            abed-efgh-ijol-mnop me:hunter 4111-1111 id-482913 dGVzdA== aB3xK9 pässwort";
        for token in tokens.split(' ') {
            assert!(!is_plain_words(token), "{token}");
        }
    }
}
