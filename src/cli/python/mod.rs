//! `headlet python`: what the Python package needs beyond the commands that people use.
//!
//! The package and the binary come in one wheel, so these commands are hidden, and may change together with it.

pub mod calls;
mod watch;

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::job_args::JobArgs;
use super::output::{self, CommandResult};
use super::session::Session;
use super::{as_client, hints, submit};
use crate::Axis;
use crate::model::caller::TiedTo;
use crate::model::error::{Doing, Error, require};
use crate::model::time::parse_duration;
use crate::process::adopted;
use crate::process::sys::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    /// As `submit`, with more of the job as a line of JSON on stdin
    Submit(Box<JobArgs>),
    /// Read ids from stdin, and print each job as a line of JSON once it is final
    Watch {
        /// Hold on to them, as tied jobs need
        #[arg(long)]
        tie: bool,
    },
    /// Print the folder for the files of queued calls
    Calls,
    /// End the tree of a warm worker, which is already this process's child, when it ends or stdin does
    Keep {
        pid: i32,
        #[arg(value_parser = parse_duration)]
        grace: Duration,
    },
}

/// What arguments cannot carry: secrets would show in `ps`, and a sweep's value may hold a comma.
#[derive(Deserialize)]
struct Extras {
    /// Each is `NAME=value`, or a name.
    secrets: Vec<String>,
    sweep: Vec<Axis>,
    /// The pid of the program that it is tied to.
    tied_to: Option<i32>,
}

pub fn run(command: Command) -> CommandResult {
    match command {
        Command::Submit(args) => as_client(async |session| submit_with_extras(session, *args).await),
        Command::Watch { tie } => as_client(async |session| watch::run(session, tie).await),
        Command::Calls => {
            as_client(async |session| output::write(calls::prepare(session).await?.as_os_str().as_bytes()).map(|()| 0))
        }
        Command::Keep { pid, grace } => {
            let ended = adopted::keep(pid, grace, std::io::stdin().as_fd()).doing("keep a worker")?;
            output::line(match ended {
                Status::Exited(code) => json!({ "exit_code": code, "signal": null }),
                Status::Signaled(signal) => json!({ "exit_code": 128 + signal, "signal": signal }),
            })
        }
    }
}

async fn submit_with_extras(session: &Session, mut args: JobArgs) -> CommandResult {
    // One line, since a fork of the caller may keep the pipe open.
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).doing("read stdin")?;
    let Extras { secrets, sweep, tied_to } = serde_json::from_str(&line).map_err(Error::invalid)?;
    args.add(secrets.into_iter().map(Into::into), sweep);
    let mut spec = args.into_spec(session).await?;
    spec.tied = tied_to.is_some();
    spec.tied_to = tied_to.and_then(TiedTo::process);
    require(!spec.tied || spec.tied_to.is_some(), || "the program that the job would be tied to has ended".into())?;
    hints::note_a_missing_terminal(&spec);
    output::line(submit::announce(session.call(async |client| client.submit(spec.clone()).await).await?))
}

/// From this the package chooses an exception.
fn error_as_json(error: &Error) -> serde_json::Value {
    json!({ "error": error, "message": error.to_string() })
}

pub fn note_error(error: &Error) {
    let _ = writeln!(std::io::stderr(), "{}", error_as_json(error));
}
