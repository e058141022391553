//! `headlet wait`.

use super::output::{Outcome, note, note_failure};
use super::queue;
use super::session::Session;
use crate::{Filter, JobRef, JobState, Listing};

const FAILURES_NAMED: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet wait 7 8")]
pub struct Args {
    /// The jobs. With one, its exit code is headlet's
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "ID")]
    ids: Vec<JobRef>,
    /// Wait until the queue is empty; any job on record that did not succeed counts
    #[arg(long)]
    all: bool,
}

pub async fn run(session: &Session, Args { ids, all }: Args) -> Outcome {
    if all {
        session.wait(async |client| client.wait_idle().await).await?;
        let (failed, has_more) =
            queue::list(session, Listing::of(Filter::Unsuccessful), FAILURES_NAMED, |job| job).await?;
        failed.iter().for_each(note_failure);
        if has_more {
            note("and more; `headlet queue --all` lists them, and `headlet prune` forgets them");
        }
        return Ok(u8::from(!failed.is_empty()));
    }
    // A mistyped id is reported now, and not after hours of waiting for those before it.
    for &id in ids.iter().skip(1) {
        session.call(async |client| client.job(id).await).await?;
    }
    let mut code = 0;
    for &id in &ids {
        let job = session.wait(async |client| client.wait(id).await).await?;
        note_failure(&job);
        code = if ids.len() == 1 { job.shell_code() } else { code.max(u8::from(job.state != JobState::Succeeded)) };
    }
    Ok(code)
}
