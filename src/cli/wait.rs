//! `headlet wait`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::IsTerminal;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt};

use super::bar::Bar;
use super::names::{JobName, Targets};
use super::output::{CommandResult, note, note_failure, progress};
use super::session::Session;
use super::whose::WhoseArgs;
use super::{gaps, members};
use crate::model::error::Result;
use crate::model::time::{brief, parse_duration};
use crate::process::clock;
use crate::{Client, Filter, Job, JobId, JobRef, JobState, Listing, Timestamp, Whose};

const FAILURES_NAMED: usize = 20;
/// Below the calls that one connection may have open.
const WATCHED_AT_ONCE: usize = 5000;
const REDRAW_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet wait 7 8")]
pub struct Args {
    /// The jobs, by id or name. With one, its exit code is headlet's
    #[arg(required_unless_present_any = ["all", "user", "everyone"], conflicts_with = "all", value_name = "ID")]
    ids: Vec<JobName>,
    /// Wait until the queue is empty; fail for a job that did not succeed, unless an earlier --all told of it
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    whose: WhoseArgs,
    /// With --all: count the jobs that were submitted at most this long before this command, told of or not
    #[arg(long, value_name = "D", value_parser = parse_duration, conflicts_with = "ids")]
    since: Option<Duration>,
}

pub async fn run(session: &Session, Args { ids, all, whose, since }: Args) -> CommandResult {
    let whose = Whose::from(whose);
    if all || whose != Whose::Own {
        return wait_for_all(session, whose, since).await;
    }
    let Targets { jobs, ranges } = Targets::of(session, &ids).await?;
    let unfinished = RefCell::new(BTreeSet::from_iter(jobs.iter().copied()));
    let mut ranges: Vec<_> = ranges.into_iter().map(|range| (range, Some(range), 0)).collect();
    // How many have ended, and the highest of their exit codes.
    let outcome = Cell::new((0, 0));
    let count = |job: &Job| {
        gaps::note_losses(job);
        outcome.update(|(ended, code): (u64, u8)| (ended + 1, code.max(job.shell_code())));
    };
    // All are watched at once, so that a mistyped id is reported now, and a job that ends early cannot be pruned unseen.
    let wait_for_the_rest = async |client: Client| {
        let client = &client;
        let named = async {
            let rest = Vec::from_iter(unfinished.borrow().iter().copied());
            let end_of = async |id| client.wait(id).await.map(|job| (id, job));
            let mut ends = futures::stream::iter(rest).map(end_of).buffer_unordered(WATCHED_AT_ONCE);
            while let Some((id, job)) = ends.try_next().await? {
                note_failure(&job);
                count(&job);
                unfinished.borrow_mut().remove(&id);
            }
            Ok(())
        };
        let in_ranges = ranges.iter_mut().map(|(_, rest, failures)| {
            members::wait_for(client, rest, move |member| {
                *failures += usize::from(member.state != JobState::Succeeded);
                if *failures <= FAILURES_NAMED {
                    note_failure(&member);
                }
                count(&member);
            })
        });
        try_join(named, try_join_all(in_ranges)).await.map(drop)
    };
    let first_unfinished = || jobs.iter().copied().find(|id| unfinished.borrow().contains(id));
    tokio::select! {
        biased;
        waited = session.wait(wait_for_the_rest) => waited?,
        never = show_progress(session, first_unfinished), if std::io::stderr().is_terminal() => match never {},
    }
    for (range, _, failures) in ranges.into_iter().filter(|&(.., failures)| failures > FAILURES_NAMED) {
        let more = failures - FAILURES_NAMED;
        note(format_args!("and {more} more of {range} did not succeed; `headlet queue {}` lists them", range.id));
    }
    let (ended, code) = outcome.get();
    Ok(if ended == 1 { code } else { code.min(1) })
}

async fn wait_for_all(session: &Session, whose: Whose, since: Option<Duration>) -> CommandResult {
    let caller = session.user().await?.map(|user| user.name);
    let user = match &whose {
        Whose::Own => caller.clone(),
        Whose::User(name) => Some(name.clone()),
        Whose::Everyone => None,
    };
    // The caller's mark is about their own jobs. Of others', those count that end during the wait.
    let uses_mark = since.is_none() && user == caller;
    let ended_from = (since.is_none() && !uses_mark).then(clock::wall);
    let from = since.map(|since| clock::wall().minus(since));
    let mark_reported = async |up_to| session.wait(async |client| client.mark_reported(up_to).await).await;
    let wait_idle = async || session.wait(async |client| client.wait_idle_of(whose.clone()).await).await;
    // It is read first, so that commands which wait side by side are all told.
    let reported = if uses_mark { Some(mark_reported(JobId(0)).await?.into()) } else { None };
    wait_idle().await?;
    let unsuccessful = || Listing {
        user: user.clone(),
        after: reported,
        since: from.map(|from| clock::wall().since(from)),
        ..Listing::of(Filter::Unsuccessful)
    };
    if failures(session, unsuccessful(), ended_from).await?.is_empty() {
        return Ok(0);
    }
    // The mark must pass no job that has yet to end, and another script may have submitted one just now.
    let newest = Listing { last: Some(1), limit: 1, ..Listing::default() };
    let newest = session.call(async |client| client.list(newest.clone()).await).await?.jobs.pop();
    wait_idle().await?;
    let failed = failures(session, unsuccessful(), ended_from).await?;
    for job in failed.iter().take(FAILURES_NAMED) {
        note_failure(job);
    }
    if failed.len() > FAILURES_NAMED {
        note("and more; `headlet queue --all` lists them");
    }
    if let Some(newest) = newest.filter(|_| uses_mark) {
        mark_reported(newest.id).await?;
    }
    Ok(1)
}

/// All of them, or else more than are named. A replica's failure is its service's concern.
async fn failures(session: &Session, mut listing: Listing, ended_from: Option<Timestamp>) -> Result<Vec<Job>> {
    let mut failed = Vec::new();
    loop {
        let page = session.call(async |client| client.list(listing.clone()).await).await?;
        failed.extend(page.jobs.into_iter().filter(|job| !job.is_kept_running() && job.ended_at >= ended_from));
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
