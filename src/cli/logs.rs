//! `headlet logs`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::signal::unix::SignalKind;
use tokio::sync::mpsc;

use super::names::JobName;
use super::output::{CommandResult, Failure};
use super::session::Session;
use super::user_terminal::{self, show_log};
use super::{gaps, terminal_log};
use crate::ray::gang::RankFilter;
use crate::store::logs::{Changes, LogSender};
use crate::{Error, Job, JobRef, LogPart, LogQuery};

/// A log that has come through the agent for this long, or this much, is read from its file
/// instead. That halves the copying and the wake-ups, but is not worth setting up for less.
const LONG_ENOUGH: Duration = Duration::from_millis(100);
const LARGE_ENOUGH: usize = 64 * 1024;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet logs 7 --follow --tail 20")]
pub struct Args {
    /// The job, by id or name, or one member of it, such as 7.3
    id: JobName,
    /// Go on until the job is over
    #[arg(short, long)]
    follow: bool,
    /// Start at the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only this attempt, counted from 1
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    attempt: Option<u32>,
    /// Only this rank of a gang, without the marks
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Only the last line of each element or task, with its values
    #[arg(long, conflicts_with_all = ["follow", "tail", "attempt", "rank"])]
    last_line: bool,
}

pub async fn run(session: &Session, args: Args) -> CommandResult {
    let shown = async { Ok(show(session, args).await?.max(gaps::any_lost().into())) };
    if !user_terminal::is_stdout() {
        return shown.await;
    }
    // Starting an agent may block, and until there is one Ctrl-C can simply end the command.
    session.client().await?;
    // From here on, the log may have hidden the cursor or left the main screen.
    let signalled = user_terminal::catch_signals(&[SignalKind::interrupt()])?;
    tokio::select! {
        biased;
        code = signalled => Ok(code),
        shown = shown => shown,
    }
}

async fn show(session: &Session, Args { id, follow, tail, attempt, rank, last_line }: Args) -> CommandResult {
    let id = id.resolve(session).await?;
    if last_line {
        return terminal_log::last_lines(session, id).await.map(|()| 0);
    }
    let query = LogQuery { offset: 0, tail, attempt, follow };
    let Some(rank) = rank else { return print(session, id, query).await.map(|_| 0) };
    let nodes = session.call(async |client| client.job(id).await).await?.nodes;
    if nodes == 1 || rank >= nodes {
        let ranks = if nodes > 1 { format!("ranks 0 to {}", nodes - 1) } else { "one node, and so no ranks".into() };
        return Err(Error::invalid(format_args!("job {id} has {ranks}")).into());
    }
    let mut filter = RankFilter::new(rank);
    if let Some(lines) = tail {
        // The rank's last lines can lie anywhere among the others'.
        let mut last = VecDeque::<Vec<u8>>::new();
        let mut read = 0;
        let keep = async |offset: u64, bytes: &[u8]| {
            read = offset + bytes.len() as u64;
            for piece in filter.apply(bytes).split_inclusive(|&byte| byte == b'\n') {
                match last.back_mut().filter(|line| !line.ends_with(b"\n")) {
                    Some(line) => line.extend_from_slice(piece),
                    None => last.push_back(piece.into()),
                }
                last.drain(..last.len().saturating_sub(lines as usize));
            }
            Ok(())
        };
        copy_parts(session, id, LogQuery { attempt, ..LogQuery::default() }, keep).await?;
        show_log(&last.make_contiguous().concat())?;
        let rest = LogQuery { offset: read, ..LogQuery::following() };
        return if follow {
            copy(session, id, rest, |bytes| show_log(&filter.apply(bytes))).await.map(|_| 0)
        } else {
            Ok(0)
        };
    }
    copy(session, id, query, |bytes| show_log(&filter.apply(bytes))).await.map(|_| 0)
}

enum RelayEnd {
    ToTheEnd(Option<Box<Job>>),
    /// The rest is to be read from the file.
    InPart,
    Refused(Failure),
}

/// Writes the log to stdout. Returns how the job ended, if it was followed.
pub async fn print(session: &Session, job: JobRef, query: LogQuery) -> Result<Option<Job>, Failure> {
    match user_terminal::is_stdout() {
        true => terminal_log::show(session, job, query).await,
        false => copy(session, job, query, show_log).await,
    }
}

/// As [`copy_parts`], for a reader that has no use for offsets.
pub async fn copy(
    session: &Session,
    job: JobRef,
    query: LogQuery,
    mut out: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<Option<Job>, Failure> {
    copy_parts(session, job, query, async |_, bytes| out(bytes)).await
}

/// Hands each part of the log to `out` with its offset, going on from the same byte if the agent is
/// restarted. Returns how the job ended, if it was followed.
pub async fn copy_parts(
    session: &Session,
    job: JobRef,
    query: LogQuery,
    mut out: impl AsyncFnMut(u64, &[u8]) -> Result<(), Failure>,
) -> Result<Option<Job>, Failure> {
    let start = (query.tail.is_none() && query.attempt.is_none()).then_some(query.offset);
    let is_whole = start == Some(0);
    let before = match is_whole && !query.follow {
        true => Some(session.call(async |client| client.job(job).await).await?),
        false => None,
    };
    let mut arrivals = gaps::Arrivals::new(job, start);
    let counted = async |offset: u64, bytes: &[u8]| {
        arrivals.add(offset, bytes.len() as u64);
        out(offset, bytes).await
    };
    let ended = read_parts(session, job, query, counted).await?;
    if let Some(record) = ended.as_ref().or(before.as_ref()).filter(|_| is_whole) {
        arrivals.compare_with(record);
    }
    Ok(ended)
}

async fn read_parts(
    session: &Session,
    job: JobRef,
    mut query: LogQuery,
    mut out: impl AsyncFnMut(u64, &[u8]) -> Result<(), Failure>,
) -> Result<Option<Job>, Failure> {
    let began = Instant::now();
    let path = session.home.job_log(job);
    let changes = Changes::default();
    // An array or a pipeline has no one file, and the user's inotify instances may have run out.
    let can_watch = std::cell::LazyCell::new(|| {
        session.remote.is_none() && path.exists() && changes.subscribe(&path).is_watching()
    });
    let relayed = session.wait(async |client| {
        let mut log = client.log(job, query);
        while let Some(part) = log.next().await {
            let (offset, data) = match part? {
                LogPart::Bytes { offset, data } => (offset, data),
                LogPart::Ended(job) => return Ok(RelayEnd::ToTheEnd(Some(job))),
            };
            query.offset = offset + data.len() as u64;
            query.tail = None;
            if let Err(failure) = out(offset, &data).await {
                return Ok(RelayEnd::Refused(failure));
            }
            if query.follow && (data.len() >= LARGE_ENOUGH || began.elapsed() >= LONG_ENOUGH) && *can_watch {
                return Ok(RelayEnd::InPart);
            }
        }
        if query.follow { Err(Error::stopped()) } else { Ok(RelayEnd::ToTheEnd(None)) }
    });
    match relayed.await? {
        RelayEnd::ToTheEnd(ended) => return Ok(ended.map(|job| *job)),
        RelayEnd::Refused(failure) => return Err(failure),
        RelayEnd::InPart => {}
    }
    let (sender, mut parts) = mpsc::channel(1);
    let mut reader = LogSender { out: sender, changes: changes.clone(), base: 0, position: query.offset, readers: 1 };
    let file = path.clone();
    let ended = session.wait(async |client| client.wait(job).await);
    let reading = async move { Ok(Some(reader.follow_file(file, ended).await?)) };
    let writing = async {
        while let Some(Ok(LogPart::Bytes { offset, data })) = parts.recv().await {
            out(offset, &data).await?;
        }
        Ok(())
    };
    futures::future::try_join(reading, writing).await.map(|(ended, ())| ended)
}
