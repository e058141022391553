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
use super::queue;
use super::session::Session;
use crate::model::time::{brief, parse_duration};
use crate::process::clock;
use crate::{Client, Filter, Job, JobRef, JobState, Listing};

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
    /// Wait until the queue is empty; any job on record that did not succeed counts
    #[arg(long)]
    all: bool,
    /// With --all: count only the jobs that were submitted at most this long before this command
    #[arg(long, value_name = "D", value_parser = parse_duration, requires = "all", conflicts_with = "ids")]
    since: Option<Duration>,
}

pub async fn run(session: &Session, Args { ids, all, since }: Args) -> CommandResult {
    if all {
        let from = since.map(|since| clock::wall().minus(since));
        session.wait(async |client| client.wait_idle().await).await?;
        let user = session.user().await?.filter(|user| user.uid != 0).map(|user| user.name);
        let (failed, has_more) = queue::list(
            session,
            Listing { user, since: from.map(|from| clock::wall().since(from)), ..Listing::of(Filter::Unsuccessful) },
            FAILURES_NAMED,
        )
        .await?;
        for job in &failed {
            note_failure(job);
        }
        if has_more {
            note("and more; `headlet queue --all` lists them, and --since leaves out old ones");
        }
        return Ok(u8::from(!failed.is_empty()));
    }
    let ids = resolve_all(session, &ids).await?;
    let ended = RefCell::new(BTreeMap::new());
    // All are watched at once, so that a mistyped id is reported now, and a job that ends early cannot be pruned unseen.
    let wait_for_the_rest = async |client: Client| {
        let rest: Vec<JobRef> = ids.iter().copied().filter(|id| !ended.borrow().contains_key(id)).collect();
        let mut ends = futures::stream::iter(rest).map(|id| client.wait(id)).buffer_unordered(WATCHED_AT_ONCE);
        while let Some(job) = ends.try_next().await? {
            note_failure(&job);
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
