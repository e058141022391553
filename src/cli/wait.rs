//! `headlet wait`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::IsTerminal;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};

use super::bar::Bar;
use super::names::{JobName, resolve_all};
use super::output::{CommandResult, note, note_failure, progress};
use super::session::Session;
use super::{gaps, queue};
use crate::model::error::Result;
use crate::model::time::{brief, parse_duration};
use crate::process::clock;
use crate::{Client, Filter, Job, JobId, JobRef, JobState, Listing};

const FAILURES_NAMED: usize = 20;
/// Below the calls that one connection may have open.
const WATCHED_AT_ONCE: usize = 5000;
const REDRAW_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet wait 7 8")]
pub struct Args {
    /// The jobs, by id or name. With one, its exit code is headlet's
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "ID")]
    ids: Vec<JobName>,
    /// Wait until the queue is empty; fail for a job that did not succeed, unless an earlier --all told of it
    #[arg(long)]
    all: bool,
    /// With --all: count the jobs that were submitted at most this long before this command, told of or not
    #[arg(long, value_name = "D", value_parser = parse_duration, requires = "all", conflicts_with = "ids")]
    since: Option<Duration>,
}

pub async fn run(session: &Session, Args { ids, all, since }: Args) -> CommandResult {
    if all {
        return wait_for_all(session, since).await;
    }
    let ids = resolve_all(session, &ids).await?;
    let ended = RefCell::new(BTreeMap::new());
    // All are watched at once, so that a mistyped id is reported now, and a job that ends early cannot be pruned unseen.
    let wait_for_the_rest = async |client: Client| {
        let rest: Vec<JobRef> = ids.iter().copied().filter(|id| !ended.borrow().contains_key(id)).collect();
        let mut ends = futures::stream::iter(rest).map(|id| client.wait(id)).buffer_unordered(WATCHED_AT_ONCE);
        while let Some(job) = ends.try_next().await? {
            note_failure(&job);
            gaps::note_losses(&job);
            ended.borrow_mut().insert(job.reference(), job);
        }
        Ok(())
    };
    let first_unfinished = || ids.iter().copied().find(|id| !ended.borrow().contains_key(id));
    tokio::select! {
        biased;
        waited = session.wait(wait_for_the_rest) => waited?,
        never = show_progress(session, first_unfinished), if std::io::stderr().is_terminal() => match never {},
    }
    let code = |job: &Job| if ids.len() == 1 { job.shell_code() } else { u8::from(job.state != JobState::Succeeded) };
    Ok(ended.borrow().values().map(code).max().unwrap_or(0))
}

async fn wait_for_all(session: &Session, since: Option<Duration>) -> CommandResult {
    let from = since.map(|since| clock::wall().minus(since));
    let mark_reported = async |up_to| session.wait(async |client| client.mark_reported(up_to).await).await;
    let wait_idle = async || session.wait(async |client| client.wait_idle().await).await;
    // It is read first, so that commands which wait side by side are all told.
    let reported = if since.is_none() { Some(mark_reported(JobId(0)).await?.into()) } else { None };
    wait_idle().await?;
    let user = session.user().await?.filter(|user| user.uid != 0).map(|user| user.name);
    let unsuccessful = || Listing {
        user: user.clone(),
        after: reported,
        since: from.map(|from| clock::wall().since(from)),
        ..Listing::of(Filter::Unsuccessful)
    };
    if failures(session, unsuccessful()).await?.is_empty() {
        return Ok(0);
    }
    // The mark must pass no job that has yet to end, and another script may have submitted one just now.
    let newest = queue::list(session, Listing { last: Some(1), ..Listing::default() }, 1).await?.0.pop();
    wait_idle().await?;
    let failed = failures(session, unsuccessful()).await?;
    for job in failed.iter().take(FAILURES_NAMED) {
        note_failure(job);
    }
    if failed.len() > FAILURES_NAMED {
        note("and more; `headlet queue --all` lists them");
    }
    if let Some(newest) = newest.filter(|_| since.is_none()) {
        mark_reported(newest.id).await?;
    }
    Ok(1)
}

/// All of them, or else more than are named. A replica's failure is its service's concern.
async fn failures(session: &Session, mut listing: Listing) -> Result<Vec<Job>> {
    let mut failed = Vec::new();
    loop {
        let page = session.call(async |client| client.list(listing.clone()).await).await?;
        failed.extend(page.jobs.into_iter().filter(|job| !job.is_kept_running()));
        listing.after = page.next;
        if listing.after.is_none() || failed.len() > FAILURES_NAMED {
            return Ok(failed);
        }
    }
}

/// Draws a bar for an array or a pipeline. It is erased when this is dropped.
async fn show_progress(session: &Session, current: impl Fn() -> Option<JobRef>) -> Infallible {
    let mut bar = Bar::default();
    loop {
        tokio::time::sleep(REDRAW_EVERY).await;
        // It never starts an agent: the wait itself sees to that.
        match async { session.connected()?.job(current()?).await.ok() }.await {
            Some(Job { members: Some(counts), started_at, .. }) => {
                let done = counts.finished();
                let total = counts.total();
                let spent = started_at.filter(|_| done > 0).map(|start| clock::wall().since(start));
                let left = spent.map(|spent| {
                    Duration::from_secs((spent.as_secs_f64() * (total - done) as f64 / done as f64).ceil() as u64)
                });
                let left = left.map_or(String::new(), |left| format!("about {} left; ", brief(left)));
                bar.show(done, total, &(left + &progress(&counts)));
            }
            Some(plain) => {
                bar.erase();
                while current() == Some(plain.reference()) {
                    tokio::time::sleep(REDRAW_EVERY).await;
                }
            }
            None => {}
        }
    }
}
