//! `headlet run`.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::signal::unix::Signal;
use tokio::sync::oneshot;

use super::job_args::JobArgs;
use super::output::{CommandResult, Failure, note, note_failure};
use super::session::Session;
use super::submit::{self, INTERRUPTED, SubmitResult};
use super::{attach, gaps, hints, logs, user_terminal};
use crate::model::caller::TiedTo;
use crate::{JobId, JobRef, JobState, Layout, LogQuery, Stdin};

/// What a shell gives a program that SIGPIPE ended. The job itself goes on.
const READER_LEFT: u8 = 141;
/// A job that waits longer than this is asked why.
const QUIET_WAIT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Feed this command's input to the job, byte for byte. It is then tied too
    #[arg(long, conflicts_with = "tty")]
    stdin: bool,
    /// Cancel the job when this command dies, however it dies
    #[arg(long)]
    tied: bool,
    #[command(flatten)]
    job: JobArgs,
}

impl From<JobArgs> for Args {
    fn from(job: JobArgs) -> Self {
        Self { stdin: false, tied: false, job }
    }
}

pub async fn run(session: &Session, Args { stdin, tied, job }: Args) -> CommandResult {
    let mut spec = job.into_spec(session).await?;
    spec.stdin = spec.stdin.or(stdin.then_some(Stdin::Pipe));
    // Without its caller it would wait for ever, or take a part of its input for the whole.
    spec.tied = tied || stdin;
    spec.tied_to = spec.tied.then(|| TiedTo::process(std::process::id() as i32)).flatten();
    hints::note_a_missing_terminal(&spec);
    let (is_tied, has_terminal) = (spec.tied, matches!(spec.stdin, Some(Stdin::Terminal(_))));
    let side_by_side: Vec<_> =
        spec.tasks.iter().filter(|_| spec.layout == Layout::Parallel).map(|task| task.name.clone()).collect();
    let mut interrupts = submit::interrupts(session).await?;
    let (id, is_interrupted) = match submit::submit(session, spec, &mut interrupts).await? {
        SubmitResult::Queued(id) => (id, false),
        SubmitResult::QueuedDespiteInterrupt(id) => (id, true),
        SubmitResult::Interrupted => return Ok(INTERRUPTED),
    };
    session.has_a_job.set(true);
    let wait = async || Ok(Some(session.wait(async |client| client.wait(id).await).await?));
    let follow = async {
        try_join_all(
            (0..).zip(&side_by_side).map(|(index, name)| follow_labelled(session, id.member(index), name.as_deref())),
        )
        .await?;
        match side_by_side.is_empty() {
            true if has_terminal => attach::converse(session, id).await,
            true => logs::print(session, id.into(), LogQuery::following()).await,
            false => wait().await,
        }
    };
    let ended = async {
        match follow.await {
            Err(Failure::Error(crate::Error::UnknownJob { .. })) => {
                gaps::lose(format!("job {id} has been pruned, so some of its output may be missing"));
                wait().await
            }
            followed => followed,
        }
    };
    let ended = tokio::select! {
        biased;
        ended = ended => ended,
        never = cancel_on_interrupt(session, id, interrupts, is_interrupted) => match never {},
        never = explain_wait(session, id) => match never {},
        Ok(error) = async { hold_on(session, id).await }, if is_tied => Err(error.into()),
        Err(error) = attach::pass_input_on(session, id, false, true), if stdin => Err(error.into()),
    };
    match ended {
        Ok(Some(job)) => {
            note_failure(&job);
            let is_incomplete = gaps::note_a_broken_copy(&job) || gaps::any_missing();
            if let (JobState::Succeeded, Some(reason), false) = (job.state, &job.reason, is_incomplete) {
                note(format_args!("job {id} succeeded, but {reason}"));
            }
            let never_ran = job.state == JobState::Cancelled && job.exit_code.is_none();
            Ok(if never_ran { INTERRUPTED } else { job.shell_code().max(is_incomplete.into()) })
        }
        Ok(None) if has_terminal => Ok(attach::note_left(id, is_tied)),
        Ok(None) => Err(crate::Error::stopped().into()),
        Err(Failure::ReaderLeft) => Ok(READER_LEFT),
        Err(failure) => Err(failure),
    }
}

/// Holds on to a tied job from a thread of its own, since this one blocks when stdout is full. It yields only an error.
fn hold_on(session: &Session, id: JobId) -> oneshot::Receiver<crate::Error> {
    let (failed, failure) = oneshot::channel();
    let session = session.twin();
    std::thread::spawn(move || {
        let held = super::block_on(session.wait(async |client| client.tie(id).await));
        if let Err(error) = held.flatten() {
            let _ = failed.send(error);
        }
    });
    failure
}

/// Tasks that run side by side are shown as they go, each line marked with its task.
async fn follow_labelled(session: &Session, task: JobRef, name: Option<&str>) -> Result<(), Failure> {
    let label = format!("({}) ", name.map_or_else(|| task.to_string(), Into::into)).into_bytes();
    let mut line = Vec::new();
    let show = |line: &mut Vec<u8>| user_terminal::show_log(&[&label[..], &std::mem::take(line)].concat());
    let labelled = |bytes: &[u8]| {
        bytes.split_inclusive(|&byte| byte == b'\n').try_for_each(|piece| {
            line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || piece.contains(&b'\r') || line.len() > 1 << 16 {
                show(&mut line)
            } else {
                Ok(())
            }
        })
    };
    logs::copy(session, task, LogQuery::following(), labelled).await?;
    if !line.is_empty() {
        line.push(b'\n');
        show(&mut line)?;
    }
    Ok(())
}

async fn cancel_on_interrupt(
    session: &Session,
    id: JobId,
    mut interrupts: Signal,
    mut is_interrupted: bool,
) -> Infallible {
    let mut cancels = FuturesUnordered::new();
    let mut grace = None;
    loop {
        if std::mem::take(&mut is_interrupted) {
            match grace {
                None => note(format_args!("cancelling job {id}; Ctrl-C again kills it at once")),
                Some(_) => note(format_args!("killing job {id}")),
            }
            cancels.push(session.call(async move |client| client.cancel_many([id], grace).await));
            grace = Some(Duration::ZERO);
        }
        tokio::select! {
            _ = interrupts.recv() => is_interrupted = true,
            Some(cancelled) = cancels.next() => match cancelled {
                Ok(jobs) if jobs.iter().all(|job| job.state.is_final()) => {}
                // The job will not end soon, and Ctrl-C must still get the terminal back.
                stuck => {
                    user_terminal::restore();
                    for job in stuck.inspect_err(|error| note(error)).iter().flatten() { note_failure(job); }
                    std::process::exit(INTERRUPTED.into());
                }
            },
        }
    }
}

async fn explain_wait(session: &Session, id: JobId) -> Infallible {
    tokio::time::sleep(QUIET_WAIT).await;
    if let Ok(job) = async { session.client().await?.job(id).await }.await
        && let (JobState::Pending, Some(reason)) = (job.state, job.reason)
    {
        note(format_args!("job {id} is pending: {reason}"));
    }
    std::future::pending().await
}
