//! Which files make up a log, and when each is complete.
//!
//! A job's attempts share one file. An array's or a pipeline's log is its members', in order.

use std::path::{Path, PathBuf};

use futures::StreamExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;

use super::Agent;
use crate::actors::supervisor::Until;
use crate::model::calls::Listing;
use crate::model::error::{Error, Result};
use crate::model::ids::{JobRef, RequestId};
use crate::model::job::{Job, JobKind};
use crate::model::text::counted;
use crate::store::logs::{LineEnds, Log, LogFile, LogPart, LogQuery, LogSender, find_tail, unreadable};

impl Agent {
    /// A job's log: the bytes that it wrote to stdout and stderr, unchanged.
    pub fn log(&self, job: impl Into<JobRef>, query: LogQuery) -> Log {
        let agent = self.clone();
        let job = job.into();
        self.stream(query, |reader| async move { agent.send_job_log(job, query, reader).await })
    }

    /// What a request's handler printed.
    pub fn request_log(&self, id: RequestId, query: LogQuery) -> Log {
        let agent = self.clone();
        let path = self.parts.home.request_log(id);
        self.stream(query, |mut reader| async move {
            agent.check_request_reader(id).await?;
            seek_tail(&mut reader, vec![path.clone()], query.tail, None).await?;
            match query.follow {
                true => reader.follow_file(path, agent.request_ended(id)).await.map(drop),
                false => reader.send_file(path, None).await,
            }
        })
    }

    /// A log that `send` puts together, on the API thread.
    pub(crate) fn stream<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        query: LogQuery,
        send: impl FnOnce(LogSender) -> F,
    ) -> Log {
        let (out, parts) = mpsc::channel(1);
        let (done, result) = oneshot::channel();
        // Each reader's place holds a reference.
        let readers = std::sync::Arc::strong_count(&self.parts.followers) as u64;
        let changes = self.parts.changes.clone();
        let sending = send(LogSender { out: out.clone(), changes, base: 0, position: query.offset, readers });
        let place = std::sync::Arc::clone(&self.parts.followers).try_acquire_owned();
        let users_place = self.parts.users_followers.take(self.account().map(|account| account.uid), "logs being read");
        self.parts.lifecycle.api_runtime.spawn(async move {
            let _users_place = match users_place {
                Ok(place) => place,
                Err(error) => return drop(done.send(Err(error))),
            };
            let Ok(_place) = place else {
                let problem =
                    "too many logs are being read at once; stop following some, or raise max_followers".into();
                return drop(done.send(Err(Error::Overloaded { problem })));
            };
            tokio::select! {
                sent = sending => drop(done.send(sent)),
                () = out.closed() => {}
            }
        });
        // If the agent stops first, the log must not look complete.
        let failure = futures::stream::once(result)
            .filter_map(async |sent| sent.unwrap_or_else(|_| Err(Error::stopped())).err().map(Err));
        Log::new(ReceiverStream::new(parts).chain(failure))
    }

    async fn send_job_log(&self, target: JobRef, query: LogQuery, mut reader: LogSender) -> Result<()> {
        let job = self.record(target).await?;
        self.check_reader(&job)?;
        // An earlier job may have run this member.
        let target = job.reference();
        let path = self.parts.home.job_log(target);
        check_exists(&job, &path)?;
        if let Some(attempt) = query.attempt {
            let range = attempt_range(&job, attempt, query.follow)?;
            let path = self.parts.home.job_log(target);
            let mut file = LogFile::at(path.clone());
            if range.0 < range.1 && file.size().is_ok() && range.1 <= file.kept_from() {
                let problem = format!("no longer has the output of attempt {attempt}, which its log limit has dropped");
                return Err(Error::WrongState { job: target, problem });
            }
            reader.position = reader.position.max(range.0);
            seek_tail(&mut reader, vec![path.clone()], query.tail, Some(range)).await?;
            return reader.send_file(path, Some(range.1)).await;
        }
        let is_single = job.kind == JobKind::Single;
        let mut sources = Vec::from_iter(is_single.then_some((target, job.state.is_final())));
        let mut rest = (!is_single).then(|| Listing::members(job.id));
        if query.tail.is_some() {
            // While following, bytes have no fixed offset until all that come before them are written.
            let is_open = |(_, is_over): &(JobRef, bool)| query.follow && !is_over;
            while let Some(page) = self.next_members(&mut rest, query.follow).await? {
                sources.extend(&page);
                if page.iter().any(is_open) {
                    break;
                }
            }
            let fixed = sources.iter().position(is_open).map_or(sources.len(), |first| first + 1);
            let paths = sources[..fixed].iter().map(|(source, _)| self.parts.home.job_log(*source)).collect();
            seek_tail(&mut reader, paths, query.tail, None).await?;
        }
        let mut ended = job.state.is_final().then_some(job);
        let mut page = Some(sources);
        while let Some(sources) = page {
            for (source, is_over) in sources {
                let path = self.parts.home.job_log(source);
                if is_over || !query.follow {
                    reader.send_file(path, None).await?;
                    continue;
                }
                let mut latest = self.watch(source, Until::Started).await?;
                match latest.state.is_final() {
                    true => reader.send_file(path, None).await?,
                    false => latest = reader.follow_file(path, self.wait(source)).await?,
                }
                ended = Some(latest).filter(|_| source == target);
            }
            page = self.next_members(&mut rest, query.follow).await?;
        }
        if query.follow {
            let ended = match ended {
                Some(ended) => ended,
                None => self.wait(target).await?,
            };
            let _ = reader.out.send(Ok(LogPart::Ended(Box::new(ended)))).await;
        }
        Ok(())
    }

    /// The last `most` bytes, or fewer, that a plain job's or a member's log has in this range, and where they begin.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn log_part(&self, target: JobRef, from: u64, to: u64, most: u64) -> Result<(u64, Vec<u8>)> {
        let job = self.record(target).await?;
        self.check_reader(&job)?;
        let path = self.parts.home.job_log(job.reference());
        check_exists(&job, &path)?;
        let mut file = LogFile::at(path);
        let end = file.size().map_err(|error| file.unreadable(&error))?.min(to);
        let start = from.max(end.saturating_sub(most)).max(file.kept_from()).min(end);
        let mut bytes = Vec::new();
        while start + (bytes.len() as u64) < end {
            let piece = file.read(start + bytes.len() as u64, end).await.map_err(|error| file.unreadable(&error))?;
            if piece.is_empty() {
                break;
            }
            bytes.extend(piece);
        }
        Ok((start, bytes))
    }

    /// Of the next page of members, those that have a log or may get one, each with whether it is over.
    async fn next_members(&self, rest: &mut Option<Listing>, follow: bool) -> Result<Option<Vec<(JobRef, bool)>>> {
        let Some(listing) = rest.take() else { return Ok(None) };
        let page = self.list(listing.clone()).await?;
        *rest = page.next.map(|last| Listing { after: Some(last), ..listing });
        let has_log = |member: &&Job| member.started_at.is_some() || (follow && !member.state.is_final());
        Ok(Some(page.jobs.iter().filter(has_log).map(|member| (member.reference(), member.state.is_final())).collect()))
    }
}

fn check_exists(job: &Job, log: &Path) -> Result<()> {
    if job.attempts.iter().any(|attempt| attempt.log_offset.is_some()) && matches!(log.try_exists(), Ok(false)) {
        let problem = format!("has no log any more: {} was deleted", log.display());
        return Err(Error::WrongState { job: job.reference(), problem });
    }
    Ok(())
}

/// Where an attempt's output begins and ends in its job's log.
fn attempt_range(job: &Job, attempt: u32, follow: bool) -> Result<(u64, u64)> {
    let wrong = |problem: String| Err(Error::WrongState { job: job.reference(), problem });
    let position = (attempt as usize).wrapping_sub(1);
    match job.attempts.get(position) {
        _ if follow => Err(Error::invalid("one attempt cannot be followed; follow the job, which shows them all")),
        _ if job.kind != JobKind::Single => {
            wrong(format!("has members with attempts of their own; name one, such as {}.0", job.id))
        }
        None => wrong(format!("has had {}, counted from 1", counted(job.attempts.len(), "attempt"))),
        Some(wanted) => {
            let end = job.attempts[position + 1..].iter().find_map(|later| later.log_offset).unwrap_or(u64::MAX);
            Ok(wanted.log_offset.map_or((0, 0), |start| (start, end)))
        }
    }
}

/// Moves the reader to the last `lines` lines of these files, or of `range` within the only one.
async fn seek_tail(
    reader: &mut LogSender,
    paths: Vec<PathBuf>,
    lines: Option<u64>,
    range: Option<(u64, u64)>,
) -> Result<()> {
    let (Some(mut lines), (start, limit)) = (lines, range.unwrap_or((0, u64::MAX))) else { return Ok(()) };
    let search = move || -> std::io::Result<u64> {
        let sizes = paths.iter().map(|path| LogFile::at(path.clone()).size()).collect::<Result<Vec<u64>, _>>()?;
        let mut base: u64 = sizes.iter().sum();
        for (path, size) in paths.iter().zip(sizes).rev() {
            base -= size;
            match find_tail(path, start, size.min(limit), lines, LineEnds::Newline)? {
                Ok(found) => return Ok(base + found),
                Err(wanted) => lines = wanted,
            }
        }
        Ok(start)
    };
    reader.position = spawn_blocking(search).await?.map_err(|error| unreadable("the log", &error))?;
    Ok(())
}
