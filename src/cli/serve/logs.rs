//! `headlet serve logs` and `headlet pool logs`.

use std::collections::HashSet;
use std::pin::pin;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use crate::cli::logs::{copy, print};
use crate::cli::output::{CommandResult, Failure};
use crate::cli::session::Session;
use crate::cli::user_terminal::show_log;
use crate::{Error, JobId, LogQuery, ServiceStatus};

/// A line that is longer than this is broken, rather than held.
const LONGEST_LINE: usize = 64 * 1024;

#[derive(clap::Args)]
pub struct Args {
    /// The service or pool
    name: String,
    /// Only this replica's bytes, unchanged
    #[arg(long, value_name = "ID", aliases = ["replica-id", "worker"])]
    replica: Option<u32>,
    /// Go on, with new replicas too, until it is taken down
    #[arg(short, long)]
    follow: bool,
    /// Start at each replica's last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
}

pub async fn run(session: &Session, Args { name, replica, follow, tail }: Args) -> CommandResult {
    let query = LogQuery { tail, follow, ..LogQuery::default() };
    let jobs =
        |status: ServiceStatus| status.replicas.into_iter().filter_map(|replica| Some((replica.id, replica.job?)));
    let mut known = jobs(session.call(async |client| client.service(&name).await).await?);
    if let Some(wanted) = replica {
        let unknown = || {
            Error::invalid(format_args!(
                "{name} has no replica {wanted} with a log; `headlet serve status {name}` lists them"
            ))
        };
        let (_, job) = known.find(|(id, _)| *id == wanted).ok_or_else(unknown)?;
        return print(session, job.into(), query).await.map(|_| 0);
    }
    if !follow {
        for (id, job) in known {
            marked(session, id, job, query).await?;
        }
        return Ok(0);
    }
    let ((found, mut new), mut seen) = (mpsc::unbounded_channel(), HashSet::new());
    let watch = async move |client: crate::Client| {
        let mut changes = pin!(client.watch_service(&name));
        while let Some(status) = changes.try_next().await? {
            for replica in jobs(status).filter(|(id, _)| seen.insert(*id)) {
                let _ = found.send(replica);
            }
        }
        Ok(())
    };
    let print = async {
        let mut following = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some((id, job)) = new.recv() => following.push(marked(session, id, job, query)),
                Some(ended) = following.next() => ended?,
                else => return Ok(0),
            }
        }
    };
    futures::future::try_join(async { Ok(session.wait(watch).await?) }, print).await.map(|((), code)| code)
}

/// Prints a replica's log in whole lines, each after the replica's number.
async fn marked(session: &Session, id: u32, job: JobId, query: LogQuery) -> Result<(), Failure> {
    let mark = format!("[{id}] ");
    let mut line = Vec::new();
    let mut take = |bytes: &[u8]| {
        let mut whole = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") || line.len() >= LONGEST_LINE {
                whole.extend(mark.bytes().chain(line.drain(..)).chain(*b"\n"));
            }
        }
        show_log(&whole)
    };
    match copy(session, job.into(), query, &mut take).await {
        Ok(_) | Err(Failure::Error(Error::UnknownJob { .. })) if line.is_empty() => Ok(()),
        Ok(_) => show_log(&[mark.as_bytes(), &line, b"\n"].concat()),
        Err(failure) => Err(failure),
    }
}
