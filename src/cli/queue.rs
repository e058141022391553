//! `headlet queue`.

use super::output::{self, Outcome, elapsed, note, progress};
use super::session::Session;
use crate::error::{Error, Result};
use crate::{Filter, Job, JobId, JobState, Listing};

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
    let (rows, has_more) = list(session, listing, most, row).await?;
    output::table(["ID", "NAME", "STATE", "TIME", "GPUS", "COMMAND"], &rows)?;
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

fn row(job: Job) -> [String; 6] {
    let mut lines = job.command.lines();
    let mut command = lines.next().unwrap_or_default().to_owned() + if lines.next().is_some() { " …" } else { "" };
    let reason = job.reason.as_ref().filter(|reason| *reason != job.state.as_str()).cloned();
    let remark = job.members.as_ref().filter(|_| job.state != JobState::Pending).map(progress).or(reason);
    if let Some(remark) = remark {
        command = format!("{}  [{remark}]", crate::model::text::shorten(&command, 40));
    }
    let dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into());
    let (time, gpus) = (dash(elapsed(job.started_at, job.ended_at)), dash(Some(job.gpus.join(","))));
    [job.reference().to_string(), dash(job.name), job.state.as_str().into(), time, gpus, command]
}
