//! `headlet queue`.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::OptionFuture;

use super::names::JobName;
use super::output::{self, Ago, CommandResult, elapsed, note, progress};
use super::session::Session;
use super::table::{TextTable, window};
use crate::model::error::{Error, Result};
use crate::model::sweep;
use crate::model::text::shorten;
use crate::model::time::parse_duration;
use crate::process::clock;
use crate::{Client, Filter, JobKind, JobState, Listing, Summary, Timestamp};

/// More than this is of no use on a screen, and would make a long queue slow to look at.
const ROWS_BY_DEFAULT: usize = 50;
const WATCH_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet queue --all")]
pub struct Args {
    /// List this array's elements, or this pipeline's tasks
    id: Option<JobName>,
    /// List finished jobs too
    #[arg(short, long)]
    all: bool,
    /// Only those in this state, such as failed. This, --name, --since and --last list finished jobs too
    #[arg(long, value_name = "STATE", value_delimiter = ',')]
    state: Vec<JobState>,
    /// Only those with this name
    #[arg(long)]
    name: Option<String>,
    /// Only those that were submitted at most this long ago
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// Only this user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// List at most N [default: 50 for a table of unfinished jobs, otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Keep the table up to date, until Ctrl-C
    #[arg(short, long, conflicts_with = "json")]
    watch: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, args: Args) -> CommandResult {
    let Args { id, all, state: states, name, since, last, user, limit, watch, json } = args;
    let id = OptionFuture::from(id.as_ref().map(|id| id.resolve_whole(session))).await.transpose()?;
    let looks_back = !states.is_empty() || name.is_some() || since.is_some() || last.is_some();
    let filter = if all || id.is_some() || looks_back { Filter::All } else { Filter::Unfinished };
    let most = limit.unwrap_or(if filter == Filter::All || json { usize::MAX } else { ROWS_BY_DEFAULT });
    let listing = Listing { filter, members_of: id, user, states, name, since, last, after: None, limit: 0 };
    if json {
        return print_json(session, listing, most).await;
    }
    let info = session.info_unless_personal().await?;
    let is_shared = info.as_ref().is_some_and(|info| info.caller.is_some());
    if watch {
        return keep_showing(session, listing, most, is_shared).await;
    }
    let (table, has_more) = session.call(async |client| tabulate(client, &listing, most, is_shared).await).await?;
    table.print()?;
    if let Some(at) = info.and_then(|info| info.load.pause_at) {
        note(format_args!("the queue pauses at {}", output::planned_pause(at)));
    }
    if has_more {
        note(format_args!("only the first {most} are shown; --limit N shows more"));
    }
    Ok(0)
}

/// Prints each page as it comes, since there may be a million jobs.
async fn print_json(session: &Session, mut listing: Listing, mut left: usize) -> CommandResult {
    let mut separator = "[";
    while left > 0 {
        listing.limit = left;
        let page = session.call(async |client| client.list(listing.clone()).await).await?;
        let mut text = String::new();
        for job in page.jobs.iter().take(left) {
            text += separator;
            text += &serde_json::to_string(job).map_err(Error::invalid)?;
            separator = ",\n";
        }
        output::write(output::without_controls(&text).as_bytes())?;
        left = page.next.map_or(0, |_| left.saturating_sub(page.jobs.len()));
        listing.after = page.next;
    }
    output::line(if separator == "[" { "[]" } else { "]" })
}

/// Up to `most` rows, and whether there are more.
async fn tabulate(client: Client, listing: &Listing, most: usize, is_shared: bool) -> Result<(TextTable<8>, bool)> {
    let mut table = TextTable::new(["ID", "NAME", "USER", "STATE", "SUBMITTED", "TIME", "GPUS", "COMMAND"]);
    table.hidden = (!is_shared).then_some(2);
    let mut found = 0;
    let mut batches = pin!(client.summaries(Listing { limit: most.saturating_add(1), ..listing.clone() }));
    let now = clock::wall();
    while let Some(batch) = batches.try_next().await? {
        for job in batch.iter().take(most.saturating_sub(found)) {
            add_row(&mut table, job, now);
        }
        found += batch.len();
    }
    // A job that has no members is shown itself.
    if let Some(id) = listing.members_of.filter(|_| found == 0 && most > 0) {
        let job = client.job(id).await?;
        let is_wanted = (listing.states.is_empty() || listing.states.contains(&job.state))
            && (listing.name.is_none() || listing.name == job.name)
            && (listing.user.is_none() || listing.user == job.user);
        if job.kind == JobKind::Single && is_wanted {
            add_row(&mut table, &Summary::from(&job), now);
        }
    }
    Ok((table, found > most))
}

/// On a terminal it draws over the last table. In a pipe it prints each table that differs in more than its times.
async fn keep_showing(session: &Session, listing: Listing, most: usize, is_shared: bool) -> CommandResult {
    let mut shown = None;
    loop {
        let rows = window().map(|(_, rows)| rows.saturating_sub(3).max(1));
        let most = rows.map_or(most, |rows| rows.min(most));
        let (table, has_more) = session.wait(async |client| tabulate(client, &listing, most, is_shared).await).await?;
        let states = Some([0, 3, 7].map(|column| table.column(column)));
        let more = if has_more { "and more\n" } else { "" };
        match rows {
            Some(_) => output::write(&[b"\x1b[H\x1b[J", &table.render()[..], more.as_bytes()].concat())?,
            None if states != shown => output::write(&[&table.render()[..], more.as_bytes(), b"\n"].concat())?,
            None => {}
        }
        shown = states;
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

fn add_row(table: &mut TextTable<8>, job: &Summary, now: Timestamp) {
    let reason = job.reason.as_ref().filter(|reason| *reason != job.state.as_str()).cloned();
    let remark = match (job.members.as_ref().filter(|_| job.state != JobState::Pending), reason) {
        (Some(counts), Some(reason)) if job.state == JobState::Running => {
            Some(format!("{}; {reason}", progress(counts)))
        }
        (Some(counts), _) => Some(progress(counts)),
        (None, reason) => reason,
    };
    // A sweep's elements have one command, and differ by their values.
    let values = (!job.values.is_empty()).then(|| sweep::described(&job.values));
    let brief = || values.as_deref().map_or_else(|| shorten(&job.command, 40), Into::into);
    let remarked = remark.map(|remark| format!("{}  [{remark}]", brief()));
    table.row([
        &job.reference(),
        &job.name.as_deref().unwrap_or_default(),
        &job.user.as_deref().unwrap_or_default(),
        &job.state,
        &Ago(now.since(job.submitted_at)),
        &elapsed(job.started_at, job.ended_at).unwrap_or_default(),
        &job.gpus.join(","),
        remarked.as_ref().or(values.as_ref()).unwrap_or(&job.command),
    ]);
}
