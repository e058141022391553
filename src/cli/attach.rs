//! `headlet attach`, and the part of `run` that passes this command's input on to a job.

use std::io::{self, Read};
use std::time::Duration;

use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::logs;
use super::names::JobName;
use super::output::{self, CommandResult, Failure, note, note_failure};
use super::session::Session;
use crate::model::error::{Doing, Error, Result};
use crate::{Input, Job, JobId, JobState, LogQuery, Stdin, WindowSize};

/// Ctrl-], which `d` must follow.
const ESCAPE: u8 = 0x1d;
const LINES_SHOWN_AGAIN: u64 = 100;
const SETUP_POLL: Duration = Duration::from_millis(50);
const TIME_FOR_LAST_KEYS: Duration = Duration::from_millis(100);
const PIECE: usize = 256 << 10;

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
    if let Some(reason) = job.reason.filter(|_| job.state == JobState::Pending) {
        note(format_args!("job {id} is pending: {reason}"));
    }
    // It fails for another user's job, and for one that is over.
    send(session, id, resize()).await?;
    let ended =
        converse(session, id, LogQuery { tail: Some(LINES_SHOWN_AGAIN), ..LogQuery::following() }, false).await?;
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
    let size = termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())).ok()?;
    (size.ws_col > 0).then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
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

/// Gives this terminal to the job. Returns how that ended, or `None` if the user has left it running.
///
/// `passes_end_on` is whether the end of an input that is no terminal becomes the job's Ctrl-D.
pub async fn converse(
    session: &Session,
    id: JobId,
    query: LogQuery,
    passes_end_on: bool,
) -> Result<Option<Job>, Failure> {
    let mut resizes = signal(SignalKind::window_change()).doing("follow the window's size")?;
    let mut terminations = signal(SignalKind::terminate()).doing("handle TERM")?;
    let typing = async {
        await_command(session, id).await?;
        let raw = RawMode::enter();
        pass_input_on(session, id, raw.is_some(), passes_end_on && raw.is_none()).await
    };
    let resizing = async {
        while resizes.recv().await.is_some() && send(session, id, resize()).await.is_ok() {}
        std::future::pending().await
    };
    Ok(tokio::select! {
        biased;
        ended = logs::copy(session, id.into(), query, output::write) => Some(ended?.ok_or_else(Error::stopped)?),
        left = typing => left.map(|()| None)?,
        _ = terminations.recv() => None,
        never = resizing => never,
    })
}

/// Returns only if the user asks to leave, or for an error.
pub async fn pass_input_on(session: &Session, id: JobId, is_typed: bool, passes_end_on: bool) -> Result<()> {
    // Keys are read on while the job takes none, so that the user can always leave.
    let (sender, mut pieces) = mpsc::channel(if is_typed { Semaphore::MAX_PERMITS } else { 1 });
    let (leave, leaves) = oneshot::channel();
    // Making stdin non-blocking would change it for the shell too.
    std::thread::spawn(move || read_stdin(&sender, is_typed).then(|| leave.send(())));
    let passing = async {
        while let Some(piece) = pieces.recv().await.transpose().doing("read stdin")? {
            match send(session, id, Input::of(piece)).await {
                // It is over, and its log says how.
                Err(Error::WrongState { .. }) => break,
                sent => sent?,
            }
        }
        if passes_end_on {
            let _ = send(session, id, Input::end()).await;
        }
        std::future::pending().await
    };
    let leaving = async {
        leaves.await.ok()?;
        tokio::time::sleep(TIME_FOR_LAST_KEYS).await;
        Some(())
    };
    tokio::select! {
        failed = passing => failed,
        Some(()) = leaving => Ok(()),
    }
}

/// Says whether it ended because the user asks to leave.
fn read_stdin(out: &mpsc::Sender<io::Result<Vec<u8>>>, is_typed: bool) -> bool {
    let mut buffer = vec![0; PIECE];
    let mut is_escaped = false;
    loop {
        let mut piece = match io::stdin().read(&mut buffer) {
            Ok(0) => return false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.map(|count| buffer[..count].to_vec()),
        };
        let leaves = is_typed && piece.as_mut().is_ok_and(|keys| take_escapes(keys, &mut is_escaped));
        let has_failed = piece.is_err();
        if out.blocking_send(piece).is_err() || has_failed || leaves {
            return leaves;
        }
    }
}

/// Says whether the keys ask to leave, and keeps those that are for the job.
fn take_escapes(keys: &mut Vec<u8>, is_escaped: &mut bool) -> bool {
    for key in std::mem::take(keys) {
        match (std::mem::take(is_escaped), key) {
            (true, b'd') => return true,
            (true, ESCAPE) => keys.push(ESCAPE),
            (true, _) => keys.extend([ESCAPE, key]),
            (false, ESCAPE) => *is_escaped = true,
            (false, _) => keys.push(key),
        }
    }
    false
}

/// Until this is dropped, every key reaches the job as it is typed, Ctrl-C too.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
