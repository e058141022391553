//! What is kept of a caller's environment once its job is over, and how a rerun completes that.
//!
//! No name tells that a variable is a token, so a value is kept only if it plainly is none.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::environment::Environment;
use super::plain_words::is_plain_words;
use super::secrets;
use super::text::some_of;

/// These say which programs a job finds, and who runs it. In each list, a `*` stands for any ending.
const KEPT: &str = "PATH PYTHONPATH LD_LIBRARY_PATH LD_PRELOAD VIRTUAL_ENV VIRTUAL_ENV_PROMPT CONDA_PREFIX CONDA_DEFAULT_ENV \
    CONDA_PROMPT_MODIFIER PYENV_VERSION LOADEDMODULES HOME PWD USER LOGNAME SHELL LANG LANGUAGE LC_ALL LC_CTYPE \
    LC_NUMERIC TZ TERM CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER AWS_PROFILE AWS_REGION AWS_DEFAULT_REGION \
    HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL HEADLET_JOB_ID";
/// These describe one login or one terminal, so nobody misses them in another.
const OF_A_SESSION: &str = "SSH_* TMUX* TERM_* VSCODE_* XDG_SESSION_* DBUS_* LESS* LS_COLORS COLORTERM DISPLAY \
    XAUTHORITY WINDOWID STY KRB5CCNAME OLDPWD PS1 _ HEADLET_WORKER INVOCATION_ID JOURNAL_STREAM";
/// Under such a name, even a short number may be a credential.
const TELLING_WORDS: [&str; 5] = ["TOKEN", "SECRET", "PASS", "KEY", "PIN"];
/// Under these, a word may be one too.
const TELLING_OF_WORDS: &str = "AUTH CRED PW PSK SALT COOKIE BEARER PRIVATE LOGIN SESSION LICENSE OTP SIGNATURE HOOK JWT \
    HMAC ACCESS _PAT_ _TOK_ _SK_ _DSN_ _API_";

/// Whether a list of names, with spaces between them, has this one.
pub fn is_among(name: &OsStr, list: &str) -> bool {
    let name = name.as_bytes();
    let matches =
        |entry: &str| entry.strip_suffix('*').map_or(name == entry.as_bytes(), |it| name.starts_with(it.as_bytes()));
    list.split(' ').any(matches)
}

/// Every name, with only the values that may stay. `top_folders` is what `/` holds.
pub fn kept(whole: &Environment, secrets: &Environment, top_folders: &HashSet<OsString>) -> Environment {
    let mut block = Vec::new();
    for (name, value) in whole.iter() {
        let is_harmless = |text: &str| {
            let is_telling = || has_any(&name.to_string_lossy(), TELLING_WORDS);
            let is_setting = || {
                is_plain_words(text)
                    && !is_telling()
                    && !has_any(&name.to_string_lossy(), TELLING_OF_WORDS.split(' '))
                    && !has_any(text, ["TOKEN", "SECRET", "PASSW"])
            };
            text.is_empty()
                || (is_switch_or_short_number(text) && !is_telling())
                || ((is_paths(text, top_folders) || is_setting())
                    && (secrets.is_empty() || secrets::masked(text, secrets) == text))
        };
        block.extend(name.as_bytes());
        if (value.to_str().is_some_and(is_harmless) && !is_among(name, OF_A_SESSION)) || is_among(name, KEPT) {
            block.push(b'=');
            block.extend(value.as_bytes());
        }
        block.push(0);
    }
    Environment::from_block(&block)
}

/// In any case of letters. A `_` also matches either end of the text.
fn has_any<'a>(text: &str, words: impl IntoIterator<Item = &'a str>) -> bool {
    let text = format!("_{}_", text.to_uppercase()).replace("TOKENIZER", "");
    words.into_iter().any(|word| text.contains(word))
}

/// Such as `true`, `42` or `0.0001`.
fn is_switch_or_short_number(text: &str) -> bool {
    let digits = text.trim_start_matches(['-', '0', '.']).trim_end_matches('0');
    ["true", "false", "yes", "no", "on", "off"].iter().any(|word| text.eq_ignore_ascii_case(word))
        || (text.len() <= 8 && digits.len() <= 4 && text.parse::<f64>().is_ok())
}

/// One path of this machine, or several as in `PATH`. A key in base64 may begin with a slash too.
fn is_paths(text: &str, top_folders: &HashSet<OsString>) -> bool {
    let is_path = |path: &str| {
        let top = path.strip_prefix('/').and_then(|rest| rest.split('/').next());
        top.is_some_and(|top| top_folders.contains(OsStr::new(top)))
    };
    !text.contains(['?', '=', '@', ' ', '\n']) && text.split(':').all(|path| path.is_empty() || is_path(path))
}

/// What [`kept`] left, with the other values from `caller`, and the names that they have no value for.
pub fn completed(kept: &Environment, caller: &Environment) -> (Environment, Vec<OsString>) {
    let given = caller.by_name();
    let (mut block, mut missing) = (Vec::new(), Vec::new());
    for entry in kept.entries() {
        let name = OsStr::from_bytes(&entry[..entry.len() - 1]);
        match given.get(name) {
            _ if entry.contains(&b'=') => block.extend(entry),
            Some(value) => block.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat()),
            None if is_among(name, OF_A_SESSION) => {}
            None => missing.push(name.into()),
        }
    }
    (Environment::from_block(&block), missing)
}

/// For whoever reruns a job without these variables.
pub fn note_on(missing: &[OsString]) -> Option<String> {
    let names = some_of(missing.iter().map(|name| name.display()));
    (!missing.is_empty()).then(|| {
        format!("it runs without {names}, which its first run had and which were not kept; set them in the shell that reruns it")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_kept(name: &str, value: &str) -> bool {
        let secrets = Environment::from_iter([("S", "hidden-place")]);
        kept(&Environment::from_iter([(name, value)]), &secrets, &["data".into()].into()).get(name).is_some()
    }

    #[test]
    fn only_what_is_plainly_no_token_is_kept() {
        for (name, value) in [("PATH", "bin:/x"), ("D", "/data/a:/data/b:"), ("LR", "0.0001"), ("X", "True"), ("E", "")]
        {
            assert!(is_kept(name, value), "{name}");
        }
        for value in [
            "hf-51c2e",
            "hidden-place",
            "my-secret",
            "482913",
            "/K7MDENG/bPx",
            "/data/db?pw=x",
            "https://u:p@h",
            "/data/hidden-place",
        ] {
            assert!(!is_kept("X", value), "{value}");
        }
        assert!(!is_kept("door_pin", "1234") && !is_kept("SSH_AUTH_SOCK", "/data/agent"));
    }

    #[test]
    fn a_word_is_kept_unless_its_name_sounds_like_a_credentials() {
        for name in ["MODEL", "MODEL_PATH", "TOKENIZER"] {
            assert!(is_kept(name, "vit_large"), "{name}");
        }
        for name in ["PGPASSWORD", "MYSQL_PWD", "GH_PAT", "basic_auth", "TOKENIZER_TOKEN"] {
            assert!(!is_kept(name, "hunter2"), "{name}");
        }
    }

    #[test]
    fn a_rerun_takes_from_its_caller_only_what_was_dropped() {
        let first = Environment::from_iter([("A", "old a"), ("PATH", "/old"), ("B", "old b"), ("TMUX", "t")]);
        let caller = Environment::from_iter([("A", "new-a"), ("PATH", "/new"), ("C", "new-c")]);
        let (env, missing) = completed(&kept(&first, &Environment::default(), &HashSet::new()), &caller);
        assert_eq!(env, Environment::from_iter([("A", "new-a"), ("PATH", "/old")]));
        assert_eq!(missing, ["B"]);
    }
}
