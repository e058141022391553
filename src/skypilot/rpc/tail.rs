//! Logs as SkyPilot's clients read them: pieces of text, then one message with the exit code.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::proto::jobs::{TailLogsRequest, TailLogsResponse};
use super::refusal;
use crate::model::error::{Doing, Error, Result};
use crate::skypilot::Skylet;
use crate::skypilot::model::job::{NOT_FOUND, SkyJob, Status};
use crate::skypilot::model::transcript::{START_MARK, Transcript};
use crate::store::logs::{LineEnds, Log, LogPart, LogQuery, find_tail};
use crate::wire::Streamed;

const TRIES_FOR_THE_LOG: u32 = 5;
const PAUSE_FOR_THE_LOG: Duration = Duration::from_secs(1);
/// A driver prints its last lines after it has stored the outcome.
const LAST_LINES_PATIENCE: Duration = Duration::from_secs(3);
/// How far into a log the start mark is looked for, when the start is not being sent.
const MARK_WITHIN: u64 = 1 << 20;

/// Where a stream's text goes. It takes one piece more than the client has.
pub struct Out<M> {
    sender: mpsc::Sender<Result<M>>,
    message: fn(String, Option<i32>) -> M,
}

impl<M: Send + 'static> Out<M> {
    /// Streams what `send` says and then the code that it returns, for as long as the client listens.
    pub fn stream<F: Future<Output = Result<i32>> + Send + 'static>(
        message: fn(String, Option<i32>) -> M,
        send: impl FnOnce(Self) -> F,
    ) -> Streamed<M> {
        let (sender, messages) = mpsc::channel(1);
        let sending = send(Self { sender: sender.clone(), message });
        tokio::spawn(async move {
            tokio::select! {
                code = sending => drop(sender.send(code.map(|code| message(String::new(), Some(code)))).await),
                () = sender.closed() => {}
            }
        });
        ReceiverStream::new(messages).map(|message| message.map_err(refusal)).boxed()
    }

    pub async fn say(&self, text: String) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.sender.send(Ok((self.message)(text, None))).await.map_err(|_| Error::stopped())
    }

    pub async fn relay(&self, mut log: Log, mut transcript: Transcript) -> Result<()> {
        while let Some(part) = log.next().await {
            if let LogPart::Bytes { data, .. } = part? {
                self.say(transcript.push(&data)).await?;
            }
        }
        self.say(transcript.finish()).await
    }

    pub async fn say_finished(&self, status: &str) -> Result<()> {
        self.say(format!("\x1b[0m\x1b[32m✓ Job finished (status: {status}).\x1b[0m\x1b[0m\n")).await
    }

    async fn say_error(&self, problem: String) -> Result<()> {
        self.say(format!("\x1b[31mERROR: {problem}\x1b[0m\n")).await
    }
}

pub fn logs(skylet: Skylet, request: TailLogsRequest) -> Streamed<TailLogsResponse> {
    let message = |log_line, code: Option<i32>| TailLogsResponse { log_line, exit_code: code.unwrap_or(0) };
    Out::stream(message, |out| async move {
        let status = send(&skylet, request, &out).await?;
        Ok(status.map_or(NOT_FOUND, |status| if status.is_final() || request.follow { status.exit_code() } else { 0 }))
    })
}

/// Returns the job's status at the end, if there is such a job.
async fn send(skylet: &Skylet, request: TailLogsRequest, out: &Out<TailLogsResponse>) -> Result<Option<Status>> {
    let Some(id) = skylet.job_or_latest(request.job_id).await?.map(|job| job.id).or(request.job_id) else {
        return Ok(None);
    };
    let subject = request.managed_job_id.map_or_else(|| format!("job {id}"), |id| format!("managed job {id}"));
    let mut tries = 0;
    let (job, path) = loop {
        let _ = skylet.bridge.sweep().await;
        let Some(job) = skylet.job_or_latest(Some(id)).await? else {
            let (initial, rest) = subject.split_at(1);
            return out
                .say(format!("{}{rest} not found (see `sky queue`).\n", initial.to_uppercase()))
                .await
                .map(|()| None);
        };
        let path = skylet.node.expand(&job.log_dir).join("run.log");
        let status = job.status;
        tries += 1;
        let problem = match path.exists() {
            true if status != Status::Init => break (job, path),
            _ if status.is_final() => format!("Logs for job {id} (status: {status}) does not exist."),
            _ if tries == TRIES_FOR_THE_LOG => {
                format!("Logs for {subject} (status: {status}) does not exist after retrying {tries} times.")
            }
            _ => {
                out.say("INFO: Waiting 1s for the logs to be written...\n".into()).await?;
                tokio::time::sleep(PAUSE_FOR_THE_LOG).await;
                continue;
            }
        };
        return out.say_error(problem).await.map(|()| Some(status));
    };
    let follows = request.follow && !job.status.is_final();
    let (log, transcript) = open(skylet, &job, path, request, follows).await?;
    out.relay(log, transcript).await?;
    let status = if follows { skylet.job_or_latest(Some(id)).await?.map(|job| job.status) } else { Some(job.status) };
    if let Some(status) = status.filter(|status| status.is_final()) {
        out.say_finished(status.as_str()).await?;
    }
    Ok(status)
}

async fn open(
    skylet: &Skylet,
    job: &SkyJob,
    path: PathBuf,
    request: TailLogsRequest,
    follows: bool,
) -> Result<(Log, Transcript)> {
    let tail = u64::try_from(request.tail).ok().filter(|&lines| lines > 0).map(|lines| (lines, request.tail_offset));
    let searched = path.clone();
    let Extent { start, end, size, mark } =
        spawn_blocking(move || Extent::find(&searched, tail)).await?.doing("read the log")?;
    // A driver that crashed before the mark has only its traceback to show.
    let has_begun = mark.map_or(job.status == Status::FailedDriver, |mark| mark < start);
    let mut open_jobs = skylet.bridge.open_jobs.clone();
    let id = job.id;
    let over = async move {
        open_jobs
            .wait_for(|open_jobs| !open_jobs.unfinished.contains(&id))
            .await
            .map(drop)
            .map_err(|_| Error::stopped())?;
        let _ = timeout(LAST_LINES_PATIENCE, open_jobs.wait_for(|open_jobs| !open_jobs.kept.contains(&id))).await;
        Ok(())
    };
    let log = skylet.agent.stream(LogQuery { offset: start, ..LogQuery::default() }, |mut reader| async move {
        reader.send_file(path.clone(), Some(end)).await?;
        reader.base = 0;
        reader.position = size;
        if follows { reader.follow_file(path, over).await } else { Ok(()) }
    });
    Ok((log, Transcript::new(has_begun, !follows && tail.is_none())))
}

/// Offsets in a log: of the lines that are wanted, of its end, and of the start mark.
struct Extent {
    start: u64,
    end: u64,
    size: u64,
    mark: Option<u64>,
}

impl Extent {
    /// `tail` is how many lines are wanted, and how many to leave out after them.
    fn find(path: &Path, tail: Option<(u64, i32)>) -> std::io::Result<Self> {
        let file = std::fs::File::open(path)?;
        let mut head = Vec::new();
        let size = file.metadata()?.len();
        file.take(MARK_WITHIN).read_to_end(&mut head)?;
        let mark = memchr::memmem::find(&head, START_MARK).map(|offset| offset as u64);
        let Some((lines, skipped)) = tail else { return Ok(Self { start: 0, end: size, size, mark }) };
        let back =
            |end, lines| find_tail(path, 0, end, lines, LineEnds::NewlineOrReturn).map(|found| found.unwrap_or(0));
        let end = back(size, skipped.try_into().unwrap_or(0))?;
        Ok(Self { start: back(end, lines)?, end, size, mark })
    }
}
