//! Undoes what editors and Windows shells do to a text file.

use super::node::{Parsed, Problem};

/// The text, with no byte-order mark and with plain line ends.
pub fn decode(bytes: &[u8]) -> Parsed<String> {
    // YAML in UTF-8 holds no NUL, while in UTF-16 every ASCII character has one.
    let zeros = |offset: usize| bytes.iter().skip(offset).step_by(2).filter(|&&byte| byte == 0).count();
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ if zeros(1) > bytes.len() / 8 && zeros(1) > zeros(0) => utf16(bytes, u16::from_le_bytes)?,
        _ if zeros(0) > bytes.len() / 8 => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.into()).map_err(|error| not_text(&bytes[..error.utf8_error().valid_up_to()]))?,
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    match text.split_once('\0') {
        Some((before, _)) => Err(not_text(before.as_bytes())),
        None => Ok(text),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Parsed<String> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::new();
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(decoded.map_err(|_| not_text(text.as_bytes()))?);
    }
    if odd.is_empty() { Ok(text) } else { Err(not_text(text.as_bytes())) }
}

fn not_text(before: &[u8]) -> Problem {
    let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
    Problem::new(line, "this is not text in UTF-8 or UTF-16; save the file as UTF-8")
}
