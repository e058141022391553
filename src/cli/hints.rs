//! Help for a command line that leaves out the `--` before its program or the `--tty` for its shell, or splits a list.

use std::ffi::OsString;
use std::path::Path;

use clap::CommandFactory;
use clap::error::ErrorKind;
use nix::unistd::{AccessFlags, access};

use super::Cli;
use super::output::note;
use crate::model::text::shell_word;
use crate::{Command, JobSpec};

/// clap takes a program's own flags for headlet's, and its advice for those would mislead.
pub fn with_likely_meaning(error: clap::Error) -> clap::Error {
    match error.use_stderr().then(meant_a_program).flatten() {
        Some(hint) => clap::Error::raw(ErrorKind::UnknownArgument, hint + "\n"),
        None => error,
    }
}

/// For a `run` or a `submit` that was refused: the command to give, if its file looks like a program.
pub fn meant_a_program() -> Option<String> {
    let words = super::arguments::without_secrets();
    let (ours, program) = words.split_at(first_operand(&words)?);
    if let Some(advice) = meant_more_values(ours, program) {
        return Some(advice);
    }
    let name = Path::new(program.first()?);
    let way_to_run = match name.extension().and_then(|extension| extension.to_str()) {
        Some("yaml" | "yml") => return None,
        _ if program.len() == 1 && !name.exists() && name.to_string_lossy().contains(' ') => "-c ",
        _ if is_on_path(name) => "-- ",
        Some("py") => "-- python ",
        Some("sh" | "bash") => "-- bash ",
        _ if is_executable(name) && name.components().count() == 1 => "-- ./",
        _ if is_executable(name) || !name.exists() => "-- ",
        _ => return None,
    };
    let join = |words: &[OsString]| {
        let words = words.iter().filter(|word| *word != "--").map(|word| shell_word(word.display()));
        words.collect::<Vec<_>>().join(" ")
    };
    Some(format!(
        "{} is not a task file; to run a program, put `--` before it: headlet {} {way_to_run}{}",
        shell_word(name.display()),
        join(ours),
        join(program)
    ))
}

/// A shell makes several words of `seed={1..3}`, of `lr=1, 2` and of `file=$(ls)`, and `--each` gets only the first.
fn meant_more_values(ours: &[OsString], rest: &[OsString]) -> Option<String> {
    let [.., flag, axis] = ours else { return None };
    let (name, first) = axis.to_str().filter(|_| flag == "--each")?.split_once('=')?;
    let end = rest.iter().position(|word| word == "--" || word == "-c");
    let is_stray = |word: &&str| {
        let is_task_file = word.ends_with(".yaml") || word.ends_with(".yml");
        // Without a `--` or a `-c` further on, a bare word is more likely the program.
        !word.starts_with("--") && (end.is_some() || !is_task_file && (word.contains('=') || first.ends_with(',')))
    };
    let words = rest[..end.unwrap_or(rest.len())].iter().map_while(|word| word.to_str());
    let strays: Vec<&str> = words.take_while(is_stray).collect();
    let own = format!("{name}=");
    let next = strays.first()?;
    if next.contains('=') && !next.starts_with(&own) {
        return Some(format!("each name needs an --each of its own: --each {}", shell_word(next)));
    }
    let values = strays.iter().map(|word| word.strip_prefix(&own).unwrap_or(word));
    let values: Vec<&str> = [first].into_iter().chain(values).map(|value| value.trim_matches(',')).collect();
    Some(format!(
        "--each takes its values as one word, and the shell made several of them; write --each {}",
        shell_word(own + &values.join(","))
    ))
}

/// Where the first word is that is neither one of headlet's flags nor a flag's value.
fn first_operand(words: &[OsString]) -> Option<usize> {
    let mut cli = Cli::command();
    cli.build();
    let command = cli.find_subcommand(words.first().filter(|name| *name == "run" || *name == "submit")?)?;
    let mut position = 1;
    loop {
        let word = words.get(position)?.to_string_lossy();
        if !word.starts_with('-') {
            return Some(position);
        }
        // `-c` and `--` are not among these, and with either of them the mistake is another.
        let name = word.strip_prefix("--")?.split('=').next();
        let flag = command.get_arguments().find(|flag| flag.get_long().is_some_and(|long| Some(long) == name))?;
        position += if flag.get_action().takes_values() && !word.contains('=') { 2 } else { 1 };
    }
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn is_on_path(name: &Path) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    name.components().count() == 1 && std::env::split_paths(&folders).any(|folder| is_executable(&folder.join(name)))
}

/// A shell or an interpreter that reads `/dev/null` exits with 0 at once, and in silence.
pub fn note_a_missing_terminal(spec: &JobSpec) {
    const PROMPTS: [&str; 10] = ["bash", "sh", "zsh", "fish", "dash", "python", "python3", "ipython", "julia", "R"];
    // Not for a script, as in a task file: its author is not asking for a prompt.
    let Some(Command::Argv(words)) = spec.tasks.first().and_then(|task| task.run.as_ref()) else { return };
    let Some((program, flags)) = words.split_first().filter(|_| spec.stdin.is_none()) else { return };
    let is_prompt = program.as_path().file_name().is_some_and(|name| PROMPTS.iter().any(|prompt| name == *prompt));
    if is_prompt && flags.iter().all(|flag| matches!(flag.as_bytes(), b"-i" | b"-l" | b"--login")) {
        note(format_args!("{program} will have no input; --tty gives it a terminal, and `run --stdin` a pipe"));
    }
}
