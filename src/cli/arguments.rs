//! Taking the values of `--secret` and `--env` out of this process's arguments, which every user can read.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use crate::process::sys::{self, SingleThreaded};

/// A task file can make a secret of either.
const FLAGS: [&str; 2] = ["--secret", "--env"];

static TO_SHOW: OnceLock<Vec<OsString>> = OnceLock::new();

/// The arguments as they were given. From here on, `ps` shows only the names of variables.
pub fn take() -> Vec<OsString> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let public = without_values(&words, &FLAGS);
    if public != words {
        TO_SHOW.get_or_init(|| without_values(&words, &FLAGS[..1]));
        if let Ok(alone) = SingleThreaded::check() {
            sys::shorten_arguments(alone, &public);
        }
    }
    words
}

/// The arguments after the program's name, for a message.
pub fn without_secrets() -> Vec<OsString> {
    TO_SHOW.get().cloned().unwrap_or_else(|| std::env::args_os().collect()).into_iter().skip(1).collect()
}

/// Cuts `NAME=value` down to `NAME` after each of these flags. What follows `--` is the job's.
fn without_values(words: &[OsString], flags: &[&str]) -> Vec<OsString> {
    let mut cut = words.to_vec();
    for (position, word) in words.iter().enumerate().take_while(|(_, word)| *word != "--") {
        let bytes = word.as_bytes();
        let mut equals = (0..bytes.len()).filter(|&at| bytes[at] == b'=');
        let Some(first) = equals.next() else { continue };
        let end = if position > 0 && flags.iter().any(|flag| words[position - 1] == *flag) {
            Some(first)
        } else {
            equals.next().filter(|_| flags.iter().any(|flag| flag.as_bytes() == &bytes[..first]))
        };
        if let Some(end) = end {
            cut[position] = std::ffi::OsStr::from_bytes(&bytes[..end]).into();
        }
    }
    cut
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_go_in_both_spellings_and_the_jobs_own_words_stay() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        let given = words("h run --secret A=b=c --secret=D=e --secret=F --env G=h --each i=j -- p --secret K=l");
        let public = words("h run --secret A --secret=D --secret=F --env G --each i=j -- p --secret K=l");
        assert_eq!(without_values(&given, &FLAGS), public);
    }
}
