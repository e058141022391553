//! `headlet queue`.

use std::pin::pin;

use futures::TryStreamExt;

use super::output::{self, Outcome, elapsed, note, progress};
use super::session::Session;
use super::table::Table;
use crate::error::{Error, Result};
use crate::model::text::shorten;
use crate::{Client, Filter, Job, JobId, JobState, Listing, Summary};

/// More than this is of no use on a screen, and would make a long queue slow to look at.
const ROWS_BY_DEFAULT: usize = 50;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet queue --all")]
pub struct Args {
    /// List this array's elements, or this pipeline's tasks
    id: Option<JobId>,
    /// List finished jobs too
    #[arg(short, long)]
    all: bool,
    /// List at most N [default: 50 for a table of unfinished jobs, otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, Args { id, all, limit, json }: Args) -> Outcome {
    let filter = if all || id.is_some() { Filter::All } else { Filter::Unfinished };
    let most = limit.unwrap_or(if filter == Filter::All || json { usize::MAX } else { ROWS_BY_DEFAULT });
    let listing = Listing { filter, members_of: id, after: None, limit: 0 };
    if json {
        let (jobs, _) = list(session, listing, most, |job| serde_json::to_string(&job)).await?;
        let jobs = jobs.into_iter().collect::<Result<Vec<_>, _>>().map_err(Error::invalid)?;
        return output::line(format_args!("[{}]", jobs.join(",\n")));
    }
    let tabulate = async |client: Client| {
        let (mut table, mut found) = (Table::new(["ID", "NAME", "STATE", "TIME", "GPUS", "COMMAND"]), 0);
        let mut batches = pin!(client.summaries(Listing { limit: most.saturating_add(1), ..listing.clone() }));
        while let Some(batch) = batches.try_next().await? {
            batch.iter().take(most.saturating_sub(found)).for_each(|job| add_row(&mut table, job));
            found += batch.len();
        }
        Ok((table, found > most))
    };
    let (table, has_more) = session.call(tabulate).await?;
    table.print()?;
    if has_more {
        note(format_args!("only the first {most} are shown; --limit N shows more"));
    }
    Ok(0)
}

/// Up to `most` jobs, each as `keep` makes it, and whether there are more.
pub async fn list<T>(
    session: &Session,
    mut listing: Listing,
    most: usize,
    keep: impl Fn(Job) -> T,
) -> Result<(Vec<T>, bool)> {
    let mut found = Vec::new();
    loop {
        listing.limit = (most - found.len()).saturating_add(1);
        let page = session.call(async |client| client.list(listing.clone()).await).await?;
        found.extend(page.jobs.into_iter().map(&keep));
        listing.after = page.next;
        if found.len() > most || listing.after.is_none() {
            let has_more = found.len() > most;
            found.truncate(most);
            return Ok((found, has_more));
        }
    }
}

fn add_row(table: &mut Table<6>, job: &Summary) {
    let reason = job.reason.as_ref().filter(|reason| *reason != job.state.as_str()).cloned();
    let remark = job.members.as_deref().filter(|_| job.state != JobState::Pending).map(progress).or(reason);
    let remarked = remark.map(|remark| format!("{}  [{remark}]", shorten(&job.command, 40)));
    table.row([
        &job.reference(),
        &job.name.as_deref().unwrap_or_default(),
        &job.state,
        &elapsed(job.started_at, job.ended_at).unwrap_or_default(),
        &job.gpus.join(","),
        remarked.as_ref().unwrap_or(&job.command),
    ]);
}
