//! `headlet cancel`.

use std::time::Duration;

use super::gaps;
use super::names::{JobName, Targets};
use super::output::{CommandResult, note, note_failure};
use super::session::Session;
use super::whose::WhoseArgs;
use crate::model::time::parse_duration;
use crate::{Job, JobState, Whose};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet cancel 7 --grace 5s")]
pub struct Args {
    /// The jobs, by id or name, or members such as 7.3 or 7.1-5
    #[arg(required_unless_present_any = ["all", "user", "everyone"], conflicts_with = "all", value_name = "ID")]
    ids: Vec<JobName>,
    /// Cancel every unfinished job of yours; services and pools stay up
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    whose: WhoseArgs,
    /// The time between TERM and KILL [default: the job's, which is 30s unless it was set]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// KILL at once
    #[arg(short, long)]
    force: bool,
}

pub async fn run(session: &Session, Args { ids, all, whose, grace, force }: Args) -> CommandResult {
    let whose = Whose::from(whose);
    let Targets { jobs, ranges } = Targets::of(session, &ids).await?;
    let grace = if force { Some(Duration::ZERO) } else { grace };
    let cancel = async |client: crate::Client| match (all || whose != Whose::Own, ranges.is_empty()) {
        (true, _) => client.cancel_all_of(whose.clone(), grace).await,
        (false, true) => client.cancel_many(jobs.clone(), grace).await,
        (false, false) => client.cancel_ranges(ranges.clone(), jobs.clone(), grace).await,
    };
    Ok(report(&session.call(cancel).await?))
}

/// Fails if any process is left.
pub fn report(jobs: &[Job]) -> u8 {
    for job in jobs.iter().filter(|job| job.state != JobState::Cancelled) {
        match job.state.is_final() {
            // It may be this cancel that failed it, by cutting its upload short.
            true if job.state == JobState::Failed => note_failure(job),
            true => note(format_args!("job {} had already ended: {}", job.reference(), job.state)),
            false if job.reason.is_some() => note_failure(job),
            false => note(format_args!(
                "job {} is still cancelling: KILL has not ended pids {:?}",
                job.reference(),
                job.survivors
            )),
        }
    }
    for job in jobs {
        gaps::note_losses(job);
    }
    u8::from(jobs.iter().any(|job| !job.state.is_final()))
}
