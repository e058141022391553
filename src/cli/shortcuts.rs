//! Parsing the commands that scripts run in loops. Building the whole parser would fault in dozens of pages.

use std::ffi::OsString;

use super::Command;
use super::job_args::JobArgs;

/// `words` begins with the command's name. Help and mistakes are left to the whole parser.
pub fn parse(words: &[OsString]) -> Option<Command> {
    match words.first()?.to_str()? {
        "submit" => plain_job(words).or_else(|| alone(words)).map(Command::Submit),
        "run" => plain_job(words).map(Into::into).or_else(|| alone(words)).map(Command::Run),
        "status" => alone(words).map(Command::Status),
        "queue" => alone(words).map(Command::Queue),
        "logs" => alone(words).map(Command::Logs),
        "wait" => alone(words).map(Command::Wait),
        "cancel" => alone(words).map(Command::Cancel),
        _ => None,
    }
}

/// One with no flags.
fn plain_job(words: &[OsString]) -> Option<JobArgs> {
    match words {
        [_, dashes, argv @ ..] if dashes == "--" && !argv.is_empty() => Some(JobArgs::of_program(argv)),
        _ => None,
    }
}

// Each parser needs a large stack frame, and the pages of an unused one would be touched too.
#[inline(never)]
fn alone<Args: clap::Args>(words: &[OsString]) -> Option<Args> {
    let mut matches = Args::augment_args(clap::Command::new("headlet")).try_get_matches_from(words).ok()?;
    Args::from_arg_matches_mut(&mut matches).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_with_no_flags_is_what_the_parser_would_make_of_it() {
        for line in ["submit -- true", "submit -- sh -c x -- --name y", "submit -- --help"] {
            let words = Vec::from_iter(line.split(' ').map(OsString::from));
            let (plain, parsed) = (plain_job(&words).unwrap(), alone::<JobArgs>(&words).unwrap());
            assert_eq!(format!("{plain:?}"), format!("{parsed:?}"));
        }
    }
}
