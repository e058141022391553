//! Whether a script's work is what it starts with `&`.
//!
//! Once a script has ended, `train &` and `tensorboard & train` have both left a process behind, and the kernel cannot
//! tell which was the work. The text can: in the first, nothing of substance comes after the `&`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::commands::{self, Command};
use super::{SHELLS, script_in};
use crate::model::text::OsText;

/// How many scripts and functions that call each other are followed.
const DEEPEST: usize = 8;
/// They only report, keep the shell's own books, or are a part of its grammar.
const IDLE: &[&str] = &[
    "echo", "printf", "date", "disown", "jobs", "ps", "exit", "return", "true", ":", "cd", "popd", "set", "export",
    "local", "trap", "if", "then", "elif", "else", "fi", "[", "[[", "test", "do", "done", "for", "esac", "}", "(", ")",
    "let", "shift", "unset", "declare",
];
/// After a `|` or within `$(…)`, these too only help to report.
const TEXT_TOOLS: &[&str] = &[
    "tee", "cat", "grep", "head", "tail", "wc", "awk", "sed", "cut", "tr", "sort", "expr", "logger", "mail",
    "hostname", "pgrep", "pidof", "pwd", "whoami", "ls", "basename", "dirname", "realpath", "readlink",
];
/// How many of a command's words may name the script that it runs, as the third of `timeout 1h ./launch.sh` does.
const LEADING_WORDS: usize = 16;

/// For a script that runs where no worker sees its processes. It then lasts as long as they do, and fails if one does.
/// It is one line with the script's first, which keeps the numbers of the lines.
const WAIT_AT_EXIT: &str = "disown() { :; }; trap 'code=$?; set +eu; [ $code = 0 ] || exit $code; \
    for job in $(jobs -p) $!; do wait $job || code=$?; done; wait; exit $code' EXIT; ";

/// Gives the text of a file, if it is small enough to be a script.
pub type ReadScript<'a> = &'a dyn Fn(&Path) -> Option<Vec<u8>>;

/// Whether this command runs a script that ends by starting something in the background.
pub fn leaves_its_work(argv: &[OsText], read: ReadScript<'_>) -> bool {
    let search = Search { read, folder: PathBuf::new(), depth: 0 };
    match (0..argv.len()).filter(|&at| argv[at].as_bytes() == b"bash").find_map(|at| script_in(&argv[at..])) {
        Some(script) => search.in_script(&script),
        None => search.in_command(&Vec::from_iter(argv.iter().map(|word| word.as_bytes().to_vec()))),
    }
}

/// The script, made to wait when it ends if it needs to.
pub fn waiting_for_its_work(script: &OsText) -> OsText {
    let leaves_it = Search { read: &|_| None, folder: PathBuf::new(), depth: 0 }.in_script(script.as_bytes());
    if leaves_it { OsText::from_bytes([WAIT_AT_EXIT.as_bytes(), script.as_bytes()].concat()) } else { script.clone() }
}

struct Search<'a> {
    read: ReadScript<'a>,
    /// Where the scripts so far have gone with `cd`.
    folder: PathBuf,
    depth: usize,
}

fn is_among(word: &[u8], words: &[&str]) -> bool {
    words.iter().any(|known| word == known.as_bytes())
}

fn path(word: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(word))
}

fn is_shell(word: &[u8]) -> bool {
    path(word).file_name().is_some_and(|name| is_among(name.as_bytes(), SHELLS))
}

/// Without the variables that are set before it.
fn program_and_arguments(words: &[Vec<u8>]) -> &[Vec<u8>] {
    &words[words.iter().take_while(|word| word.contains(&b'=')).count()..]
}

fn name(command: &Command) -> &[u8] {
    program_and_arguments(&command.words).first().map_or(b":", Vec::as_slice)
}

/// Whether it is among these, and so is all that it substitutes. `acc=$(python eval.py)` does work.
fn only_reports(command: &Command, is_text_tool_idle: bool, depth: usize) -> bool {
    let is_idle = is_among(name(command), IDLE) || (is_text_tool_idle && is_among(name(command), TEXT_TOOLS));
    let mut inner = command.substitutions.iter().flat_map(|script| commands::of(script));
    is_idle && depth < DEEPEST && inner.all(|inner| only_reports(&inner, true, depth + 1))
}

impl Search<'_> {
    fn in_script(&self, script: &[u8]) -> bool {
        let commands = commands::of(script);
        self.in_commands(&commands, &commands)
    }

    /// Goes back from the end to the last command that does something.
    fn in_commands(&self, commands: &[Command], whole: &[Command]) -> bool {
        let (mut is_last_in_loop, mut feeds_work, mut looks_in) = (false, false, false);
        for (at, command) in commands.iter().enumerate().rev() {
            if command.is_in_background {
                let first = commands[..=at].iter().rfind(|earlier| !earlier.is_piped_into);
                return !looks_in || is_last_in_loop || first.is_some_and(|first| name(first) == b"nohup");
            }
            // In `for …; do train & sleep 5; done`, the pause only spaces the starts.
            let is_pause = is_last_in_loop && name(command) == b"sleep";
            if is_last_in_loop && name(command) == b"do" {
                return false;
            }
            is_last_in_loop |= name(command) == b"done";
            // In `nohup train & sleep 5; tail log`, the rest only looks in on work that was meant to outlive it.
            let is_look = !is_pause
                && !command.is_piped_into
                && (name(command) == b"sleep" && at + 1 < commands.len() || is_among(name(command), TEXT_TOOLS));
            looks_in |= is_look;
            let is_idle = is_pause || is_look || only_reports(command, command.is_piped_into, 0);
            // In `echo yes | train`, the work is not the pipeline's first command.
            feeds_work |= command.is_piped_into && !is_idle;
            if command.is_piped_into || (is_idle && !feeds_work) {
                continue;
            }
            let moves = commands[..at].iter().filter(|earlier| name(earlier) == b"cd");
            let targets = moves.filter_map(|earlier| earlier.words.get(1).filter(|target| !target.contains(&b'$')));
            let folder = targets.fold(self.folder.clone(), |folder, target| folder.join(path(target)));
            let inner = Search { read: self.read, folder, depth: self.depth + 1 };
            return inner.depth <= DEEPEST
                && match function(whole, name(command)) {
                    Some(body) => inner.in_commands(body, whole),
                    None => inner.in_command(program_and_arguments(&command.words)),
                };
        }
        false
    }

    fn in_command(&self, words: &[Vec<u8>]) -> bool {
        let read = |file: &[u8]| {
            // What `$HERE/launch.sh` begins with is not known, and is most often the job's directory.
            let rest = file.strip_prefix(b"$").and_then(|rest| Some(&rest[memchr::memchr(b'/', rest)? + 1..]));
            (self.read)(&self.folder.join(path(rest.unwrap_or(file))))
        };
        let script = if let Some(shell) = words.iter().position(|word| is_shell(word)) {
            let arguments = &words[shell + 1..];
            let flags = arguments.iter().take_while(|word| word.starts_with(b"-") || *word == b"pipefail").count();
            let is_inline = arguments[..flags].iter().any(|flag| !flag.starts_with(b"--") && flag.contains(&b'c'));
            arguments.get(flags).and_then(|first| if is_inline { Some(first.clone()) } else { read(first) })
        } else {
            let is_sourced = words.first().is_some_and(|first| is_among(first, &["source", "."]));
            let is_for_a_shell = |text: &Vec<u8>| match text.strip_prefix(b"#!") {
                Some(rest) => rest.split(u8::is_ascii_whitespace).take(4).any(is_shell),
                None => (is_sourced || words.len() == 1) && !text.contains(&0),
            };
            let mut files = words.iter().take(LEADING_WORDS).filter(|word| is_sourced || word.contains(&b'/'));
            files.find_map(|file| read(file).filter(is_for_a_shell))
        };
        script.is_some_and(|script| self.in_script(&script))
    }
}

/// The body of the function with this name.
fn function<'a>(commands: &'a [Command], wanted: &[u8]) -> Option<&'a [Command]> {
    let defines = |pair: &[Command]| match &pair[0].words[..] {
        [only] => only == wanted && name(&pair[1]) == b"(",
        [keyword, named] => keyword == b"function" && named == wanted,
        _ => false,
    };
    let rest = &commands[commands.windows(2).position(defines)?..];
    let rest = &rest[rest.iter().position(|command| name(command) == b"{")? + 1..];
    let mut depth = 1;
    let closes = |command: &Command| {
        depth += i32::from(name(command) == b"{") - i32::from(name(command) == b"}");
        depth == 0
    };
    Some(&rest[..rest.iter().position(closes)?])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::shell::{after_bashrc, plain};

    fn read(file: &Path) -> Option<Vec<u8>> {
        match file.to_str()?.replace("./", "").as_str() {
            "launch.sh" | "sub/inner.sh" => Some(b"#!/usr/bin/env bash\r\nnohup train &\r\n".into()),
            "helped.sh" => Some(b"tensorboard &\ntrain\n".into()),
            "tool.py" => Some(b"#!/usr/bin/python\nx = a &\n".into()),
            "again.sh" => Some(b"./again.sh".into()),
            _ => None,
        }
    }

    #[test]
    fn work_that_is_only_started_is_known() {
        for script in [
            "nohup python train.py >train.log 2>&1 &",
            "mkdir -p logs; a &> a.log & b |& tee b.log & echo \"started $!\" | tee pid; disown -a; exit 0",
            "train & pid=$! # then run `tail -f log`\necho $(date; hostname) 'it & runs' >>pids",
            "for gpu in 0 1; do\n  CUDA_VISIBLE_DEVICES=$gpu train &\n  sleep 5\ndone\n",
            "(train &)",
            "for i in 1 2; do train & done; sleep 1; echo started",
            "timeout 1h uv run ./launch.sh",
            "bash $(dirname $0)/launch.sh",
            "source launch.sh",
            "nohup train 2>&1 | tee log & sleep 5; tail log",
            "for seed in 1 2; do train & ((n++)); gpu=$((n % 2)); done",
            "train & echo \"on `hostname` as $(pgrep -f train | head -1)\"; ps aux | grep train",
            "{ prepare; train; } &",
            "if [ -e data ]; then train & else echo none; fi",
            "python - <<'END' &\nprint('it is')\nEND",
            "start() { train $1 & }\nstart a; start b",
            "function main { prepare; train & }; main \"$@\"",
            "pip install .; bash -eu launch.sh",
            "cd sub && X=1 ./inner.sh",
            "exec sh -c 'train &'",
        ] {
            assert!(leaves_its_work(&plain(&script.into()), &read), "{script}");
            assert!(leaves_its_work(&after_bashrc(&script.into()), &read), "{script}");
        }
        assert!(leaves_its_work(&["./launch.sh".into()], &read));
        assert!(leaves_its_work(&["uv", "run", "bash", "launch.sh"].map(OsText::from), &read));
    }

    #[test]
    fn a_helper_is_not_taken_for_the_work() {
        for script in [
            "tensorboard & python train.py",
            "tensorboard & python train.py 2>&1 | tee log; echo done",
            "tensorboard & train & wait $!",
            "monitor & sleep 60",
            "nohup monitor & sleep 60",
            "(setsid daemon &); sleep 1; echo done",
            "nohup tensorboard & sleep 5; train",
            "server & score=$(python eval.py); echo $score",
            "server & echo \"score: `python eval.py`\"",
            "server & echo yes | python train.py | tee log",
            "server & for i in 1 2; do sleep 1; done",
            "server & until ready; do sleep 1; done",
            "monitor & for seed in 1 2; do train; done",
            "a && b &> log; echo 'x &' # &",
            "monitor & cat <<END\ntrain &\nEND",
            "train() { python t.py; }; helper() { tb & }; helper; train",
            "bash helped.sh",
            "cat launch.sh",
            "./tool.py",
            "./again.sh",
            "echo \"unclosed $( & ",
        ] {
            assert!(!leaves_its_work(&plain(&script.into()), &read), "{script}");
        }
    }
}
