//! One process that waits for any number of jobs, through agent restarts, and ends with its caller.

use std::collections::BTreeSet;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::json;
use tokio::sync::mpsc;

use super::error_as_json;
use crate::cli::output::{self, CommandResult};
use crate::cli::session::Session;
use crate::{Client, Error, Job, JobRef, Result};

/// Below the calls that one connection may have open. Jobs mostly end in the order that they came.
const WATCHED_AT_ONCE: usize = 5000;

pub async fn run(session: &Session, ties: bool) -> CommandResult {
    let (sender, mut asked) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        for id in std::io::stdin().lines().map_while(|line| line.ok()?.parse::<JobRef>().ok()) {
            let _ = sender.send(id);
        }
        // The other thread may be waiting for an agent.
        std::process::exit(0);
    });
    let mut unfinished = BTreeSet::new();
    let watched = session.wait(async |client| {
        let mut ends: FuturesUnordered<_> = unfinished.iter().map(|&id| end_of(&client, id, ties)).collect();
        loop {
            tokio::select! {
                Some(id) = asked.recv(), if ends.len() < WATCHED_AT_ONCE => {
                    unfinished.insert(id);
                    ends.push(end_of(&client, id, ties));
                }
                Some((id, ended)) = ends.next() => {
                    let mut line = match ended {
                        Err(error @ Error::Unavailable { .. }) => return Err(error),
                        Err(error) => error_as_json(&error),
                        Ok(job) => json!({ "job": job }),
                    };
                    line["id"] = id.to_string().into();
                    unfinished.remove(&id);
                    if output::line(line).is_err() {
                        return Ok(());
                    }
                }
                else => return Ok(()),
            }
        }
    });
    match watched.await {
        Ok(()) => Ok(0),
        Err(error) => output::line(error_as_json(&error)).map(|_| 1),
    }
}

async fn end_of(client: &Client, id: JobRef, ties: bool) -> (JobRef, Result<Job>) {
    (id, if ties { client.tie(id.id).await } else { client.wait(id).await })
}
