//! `headlet prune`.

use std::io::{IsTerminal, stderr, stdin};
use std::time::{Duration, Instant};

use super::names::JobName;
use super::output::{CommandResult, note};
use super::session::Session;
use super::whose::WhoseArgs;
use crate::model::error::{Result, require};
use crate::model::text::counted;
use crate::model::time::parse_duration;
use crate::{JobId, Prune, Pruned, Whose};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet prune --older-than 7d\n  headlet prune 7 8 --snapshots --dry-run")]
pub struct Args {
    /// Only these jobs, by id or name
    #[arg(value_name = "ID")]
    ids: Vec<JobName>,
    #[command(flatten)]
    whose: WhoseArgs,
    /// Only those that ended at least this long ago
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Also delete snapshots that no job uses any more, with the outputs in them
    #[arg(long)]
    snapshots: bool,
    /// Remove nothing, and say what would go
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Remove every finished job without asking. With no terminal to ask on, that needs this
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(session: &Session, Args { ids, whose, older_than, snapshots, dry_run, yes }: Args) -> CommandResult {
    let whose = Whose::from(whose);
    let mut jobs = Vec::new();
    for name in &ids {
        jobs.push(name.resolve_whole(session).await?);
    }
    let mut which = Prune { older_than: older_than.unwrap_or_default(), snapshots, dry_run, all: true };
    if jobs.is_empty() && older_than.is_none() && !dry_run && !yes {
        let asked_at = Instant::now();
        let all = prune(session, &jobs, &whose, Prune { dry_run: true, ..which }).await?;
        if all.jobs + all.snapshots > 0 && !is_confirmed(&all)? {
            note("nothing was removed");
            return Ok(1);
        }
        // Jobs that have ended meanwhile were not in the question.
        which.older_than = asked_at.elapsed();
    }
    let pruned = prune(session, &jobs, &whose, which).await?;
    if !dry_run {
        super::python::calls::remove_those_of_pruned_jobs(session).await?;
    }
    note(format_args!("{} {}", if dry_run { "would remove" } else { "removed" }, described(&pruned)));
    if pruned.snapshots_kept > 0 && !dry_run && whose == Whose::Own {
        let kept = counted(pruned.snapshots_kept, "snapshot");
        let folder = match session.home.is_shared() {
            true => crate::snapshot::users_folder(&std::env::home_dir().unwrap_or_default()),
            false => session.home.snapshots(),
        };
        let why = match snapshots && older_than.is_some() {
            true => "they are newer than that",
            false => "--snapshots deletes them, outputs and all",
        };
        note(format_args!("kept {kept} in {}; {why}. In each, job.json says whose it was", folder.display()));
    }
    Ok(0)
}

async fn prune(session: &Session, jobs: &[JobId], whose: &Whose, which: Prune) -> Result<Pruned> {
    match jobs {
        [] => session.call(async |client| client.prune_of(whose.clone(), which).await).await,
        jobs => session.call(async |client| client.prune_jobs(jobs.into(), which).await).await,
    }
}

fn described(pruned: &Pruned) -> String {
    format!("{} and {}", counted(pruned.jobs, "job"), counted(pruned.snapshots, "snapshot"))
}

fn is_confirmed(all: &Pruned) -> Result<bool> {
    require(stdin().is_terminal() && stderr().is_terminal(), || {
        let all = described(all);
        format!("this would remove every finished job, with its log: {all}; add --yes, --older-than or the jobs' ids")
    })?;
    note(format_args!("this removes every finished job, with its log: {}. Go on? [y/N]", described(all)));
    let mut answer = String::new();
    Ok(stdin().read_line(&mut answer).is_ok() && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
