//! `headlet logs`.

use super::output::{self, Failure, Outcome};
use super::session::Session;
use crate::{Job, JobRef, LogPart, LogQuery};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet logs 7 --follow --tail 20")]
pub struct Args {
    /// The job, or one member of it, such as 7.3
    id: JobRef,
    /// Go on until the job is over
    #[arg(short, long)]
    follow: bool,
    /// Start at the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only this attempt, counted from 1
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    attempt: Option<u32>,
}

pub async fn run(session: &Session, Args { id, follow, tail, attempt }: Args) -> Outcome {
    copy(session, id, LogQuery { offset: 0, tail, attempt, follow }, output::write).await.map(|_| 0)
}

/// Hands the log to `out`, going on from the same byte if the agent is restarted. Returns how the
/// job ended, if it was followed.
pub async fn copy(
    session: &Session,
    job: JobRef,
    mut query: LogQuery,
    mut out: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<Option<Job>, Failure> {
    let copied = session.wait(async |client| {
        let mut log = client.log(job, query);
        while let Some(part) = log.next().await {
            match part? {
                LogPart::Bytes { offset, data } => {
                    (query.offset, query.tail) = (offset + data.len() as u64, None);
                    if let Err(failure) = out(&data) {
                        return Ok(Err(failure));
                    }
                }
                LogPart::Ended(job) => return Ok(Ok(Some(*job))),
            }
        }
        if query.follow { Err(crate::Error::stopped()) } else { Ok(Ok(None)) }
    });
    copied.await?
}
