//! `headlet attach`, and the part of `run` that passes this command's input on to a job.

mod keys;

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

pub use self::keys::pass_input_on;
use super::names::JobName;
use super::output::{self, CommandResult, Failure, note, note_failure};
use super::session::Session;
use super::{logs, user_terminal};
use crate::model::error::{Doing, Error, Result};
use crate::process::terminal;
use crate::{Input, Job, JobId, JobState, LogQuery, Stdin, WindowSize};

const LINES_SHOWN_AGAIN: u64 = 100;
const SETUP_POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "Ctrl-] d leaves the job running.\n\nExample:\n  headlet attach 7")]
pub struct Args {
    /// A job that was given --tty, by id or name
    id: JobName,
}

pub async fn run(session: &Session, Args { id }: Args) -> CommandResult {
    let id = id.resolve_whole(session).await?;
    let job = session.call(async |client| client.job(id).await).await?;
    check_terminal(&job)?;
    if let Some(reason) = job.reason.as_ref().filter(|_| job.state == JobState::Pending) {
        note(format_args!("job {id} is pending: {reason}"));
    }
    // It waits for the job's start, and fails for another user's job.
    match send(session, id, resize()).await {
        // It has only just ended, so its output is still wanted.
        Err(Error::WrongState { .. }) if !job.state.is_final() => {}
        sent => sent?,
    }
    let opening = if job.state == JobState::Pending { Opening::FirstByte } else { Opening::Present };
    let ended = hold_terminal(session, id, opening, false).await?;
    Ok(ended.inspect(note_failure).map_or_else(|| note_left(id, job.tied), |job| job.shell_code()))
}

/// Returns the exit code of a command that has left its job.
pub fn note_left(id: JobId, is_tied: bool) -> u8 {
    match is_tied {
        true => note(format_args!("left job {id}, which ends with the command that started it")),
        false => note(format_args!("job {id} goes on; `headlet attach {id}` returns to it")),
    }
    0
}

pub fn window_size() -> Option<WindowSize> {
    terminal::size_of(io::stdin()).or_else(|| terminal::size_of(io::stdout()))
}

fn resize() -> Input {
    Input { size: window_size(), ..Input::default() }
}

async fn send(session: &Session, id: JobId, input: Input) -> Result<()> {
    session.wait(async |client| client.send_input(id, input.clone()).await).await
}

fn check_terminal(job: &Job) -> Result<()> {
    let problem = "has no terminal, which --tty gives; `headlet logs --follow` shows its output".into();
    matches!(job.stdin, Some(Stdin::Terminal(_)))
        .then_some(())
        .ok_or(Error::WrongState { job: job.reference(), problem })
}

/// Until its command runs nothing reads the keys, and Ctrl-C is still this command's.
async fn await_command(session: &Session, id: JobId) -> Result<()> {
    loop {
        let job = session.wait(async |client| client.job(id).await).await?;
        check_terminal(&job)?;
        match send(session, id, resize()).await {
            Ok(()) if matches!(job.state, JobState::Pending | JobState::SettingUp) => {
                tokio::time::sleep(SETUP_POLL).await
            }
            Ok(()) | Err(Error::WrongState { .. }) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

/// Where the output that is shown begins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    FirstByte,
    /// What the job's terminal shows now.
    Present,
}

/// Gives this terminal to a job that this command has submitted, and whose Ctrl-C it handles. Returns how the job
/// ended, or `None` if the user has left it running.
pub async fn converse(session: &Session, id: JobId) -> Result<Option<Job>, Failure> {
    hold_terminal(session, id, Opening::FirstByte, true).await
}

/// Only the job's submitter ends its input. An `attach` with none would otherwise end someone's shell.
async fn hold_terminal(
    session: &Session,
    id: JobId,
    opening: Opening,
    is_submitter: bool,
) -> Result<Option<Job>, Failure> {
    let mut resizes = signal(SignalKind::window_change()).doing("follow the window's size")?;
    let signalled = user_terminal::catch_signals((!is_submitter).then(SignalKind::interrupt).as_slice())?;
    let loan = user_terminal::Loan;
    // Answers to the job's questions come in on stdin, and reach the job only if that is the terminal.
    let show: fn(&[u8]) -> _ =
        if io::stdin().is_terminal() { user_terminal::show_all } else { user_terminal::show_log };
    let has_drawn = Cell::new(false);
    let showing = async {
        let offset = if opening == Opening::Present { catch_up(session, id, show).await? } else { 0 };
        has_drawn.set(offset > 0);
        let show = |output: &[u8]| {
            has_drawn.set(true);
            show(output)
        };
        logs::copy(session, id.into(), LogQuery { offset, ..LogQuery::following() }, show).await
    };
    let typing = async {
        await_command(session, id).await?;
        let is_typed = user_terminal::enter_raw_mode();
        pass_input_on(session, id, is_typed, is_submitter && !is_typed).await
    };
    let resizing = async {
        while resizes.recv().await.is_some() && send(session, id, resize()).await.is_ok() {}
        std::future::pending().await
    };
    let mut signal_code = None;
    let ended = tokio::select! {
        biased;
        // These come first, since a job that prints without a pause would keep them waiting.
        code = signalled => {
            signal_code = Some(code);
            None
        }
        left = typing => left.map(|()| None)?,
        ended = showing => Some(ended?.ok_or_else(Error::stopped)?),
        never = resizing => never,
    };
    drop(loan);
    if ended.is_none() && has_drawn.get() && user_terminal::is_stdout() {
        // The cursor may be in the middle of a line, or of a screen such as top's.
        let _ = output::write(b"\r\n\x1b[J");
    }
    // The job goes on, and its caller must not take it for one that has succeeded.
    signal_code.map_or(Ok(ended), |code| std::process::exit(code.into()))
}

/// Shows what the job has printed so far, with none of its old questions. Returns where its log goes on.
async fn catch_up(session: &Session, id: JobId, show: fn(&[u8]) -> Result<(), Failure>) -> Result<u64, Failure> {
    // A job that has just ended has no screen any more.
    if user_terminal::is_stdout()
        && let Ok(screen) = session.wait(async |client| client.screen(id).await).await
    {
        return show(screen.drawing.as_bytes()).map(|()| screen.log_offset);
    }
    let mut end = 0;
    let last_lines = LogQuery { tail: Some(LINES_SHOWN_AGAIN), ..LogQuery::default() };
    // A pipe too may lead to the terminal, as through `tee`.
    let show = if io::stdin().is_terminal() { user_terminal::show_without_questions } else { show };
    logs::copy_parts(session, id.into(), last_lines, async |offset, output| {
        end = offset + output.len() as u64;
        show(output)
    })
    .await?;
    Ok(end)
}
