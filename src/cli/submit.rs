//! `headlet submit`.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::hints;
use super::job_args::JobArgs;
use super::output::{self, CommandResult, note};
use super::session::Session;
use crate::model::error::{Doing, Error, Result};
use crate::{Client, JobId, JobSpec, LogPart, LogQuery, Request, RequestFailure, RequestId, Submitted};

/// What a shell gives a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;
/// A copy that takes longer than this shows its progress.
const QUIET_COPY: Duration = Duration::from_millis(700);

pub async fn run(session: &Session, args: JobArgs) -> CommandResult {
    let spec = args.into_spec(session).await?;
    hints::note_a_missing_terminal(&spec);
    match submit(session, spec, &mut interrupts(session).await?).await? {
        SubmitResult::Queued(id) => output::line(id),
        SubmitResult::QueuedDespiteInterrupt(id) => {
            note(format_args!("job {id} was queued all the same; `headlet cancel {id}` ends it"));
            output::line(id).map(|_| INTERRUPTED)
        }
        SubmitResult::Interrupted => Ok(INTERRUPTED),
    }
}

pub async fn interrupts(session: &Session) -> Result<Signal> {
    // Starting an agent may block, and until there is one Ctrl-C can simply end the command.
    session.call(async |_| Ok(())).await?;
    signal(SignalKind::interrupt()).doing("handle Ctrl-C")
}

pub enum SubmitResult {
    Queued(JobId),
    QueuedDespiteInterrupt(JobId),
    /// The user has been told what became of the job.
    Interrupted,
}

pub async fn submit(session: &Session, spec: JobSpec, interrupts: &mut Signal) -> Result<SubmitResult> {
    let mut submitted = pin!(session.call(async |client| client.submit(spec.clone()).await));
    let copies = crate::snapshot::has_files(&spec);
    let key = spec.idempotency_key.as_ref();
    // Progress is a courtesy; whatever goes wrong with the submit is reported by the submit.
    let progress = show_copy(session, key).then(|_| std::future::pending());
    tokio::select! {
        biased;
        submitted = &mut submitted => return submitted.map(announce).map(SubmitResult::Queued),
        _ = interrupts.recv() => note("stopping the submit; Ctrl-C again leaves at once"),
        never = progress, if copies => return never,
    }
    let stop_copy = async {
        if let Ok((client, copy)) = find_copy(session, key, Duration::from_millis(10)).await {
            let _ = client.cancel_request(copy).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        submitted = submitted => match submitted {
            Ok(submitted) => return Ok(SubmitResult::QueuedDespiteInterrupt(announce(submitted))),
            Err(Error::Request { failure: RequestFailure::Cancelled, .. }) => note("the copy was stopped, and no job was queued"),
            Err(error) => return Err(error),
        },
        _ = interrupts.recv() => note("the agent has not answered, so the job may yet be queued; `headlet queue` shows it if it is"),
        never = stop_copy, if copies => return never,
    }
    Ok(SubmitResult::Interrupted)
}

pub fn announce(Submitted { id, notes }: Submitted) -> JobId {
    for text in &notes {
        note(text);
    }
    id
}

/// Looks, after each pause, for the request that copies the files of the submit with this key.
async fn find_copy(session: &Session, key: Option<&String>, pause: Duration) -> Result<(Client, RequestId)> {
    loop {
        tokio::time::sleep(pause).await;
        let Some(client) = session.connected() else { continue };
        let is_it = |request: &Request| request.subject.as_ref() == key && !request.state.is_final();
        if let Some(copy) = client.requests().await?.into_iter().find(is_it) {
            return Ok((client, copy.id));
        }
    }
}

async fn show_copy(session: &Session, key: Option<&String>) -> Result<()> {
    let (client, copy) = find_copy(session, key, QUIET_COPY).await?;
    let mut log = client.request_log(copy, LogQuery::following());
    while let Some(LogPart::Bytes { data, .. }) = log.next().await.transpose()? {
        for line in String::from_utf8_lossy(&data).lines() {
            note(line);
        }
    }
    Ok(())
}
