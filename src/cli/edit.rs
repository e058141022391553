//! `headlet edit` and `headlet rerun`.

use std::ffi::OsString;
use std::time::Duration;

use super::job_args::environment;
use super::names::{JobName, resolve_all};
use super::output::{self, CommandResult};
use super::session::Session;
use super::submit::announce;
use crate::model::error::{Result, require};
use crate::model::time::parse_duration;
use crate::model::units::parse_size;
use crate::{Amount, Dependencies, Edit, GpuRequest, ParseError, Rerun};

#[derive(clap::Args)]
struct Changes {
    /// CPUs to reserve
    #[arg(long, value_name = "N")]
    cpus: Option<Amount>,
    /// Memory to reserve, such as 16GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// GPUs to reserve: 2, 0.5 or A100:4
    #[arg(long, value_name = "N")]
    gpus: Option<GpuRequest>,
    /// The time limit, counted from each attempt's start, or `none`
    #[arg(long, value_name = "D", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// How many of an array's elements may run at once; 0 for any number
    #[arg(long, value_name = "N")]
    max_running: Option<u32>,
    /// Wait for this job to succeed. With --after-any, it replaces all that it waited for; `none` clears that
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<JobName>,
    /// Wait for this job to end in any way
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_any: Vec<JobName>,
}

fn time_limit(text: &str) -> Result<Duration, ParseError> {
    match text {
        "none" => Ok(Duration::ZERO),
        _ => Some(parse_duration(text)?)
            .filter(|limit| !limit.is_zero())
            .ok_or_else(|| ParseError::new(text, "a time above 0, or `none`")),
    }
}

impl Changes {
    async fn into_edit(self, session: &Session) -> Result<Edit> {
        let Self { cpus, memory, gpus, timeout, max_running, mut after, mut after_any } = self;
        let replaces = !after.is_empty() || !after_any.is_empty();
        for names in [&mut after, &mut after_any] {
            names.retain(|name| !name.is_none());
        }
        let named = Dependencies {
            after: resolve_all(session, &after).await?,
            after_any: resolve_all(session, &after_any).await?,
        };
        Ok(Edit { cpus, memory, gpus, timeout, max_running, dependencies: replaces.then_some(named) })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  headlet edit 7 --timeout 12h\n  headlet edit sweep --max-running 2")]
pub struct Args {
    /// The job, by id or name
    id: JobName,
    #[command(flatten)]
    changes: Changes,
    /// Higher starts sooner
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
}

pub async fn run(session: &Session, Args { id, changes, priority }: Args) -> CommandResult {
    let id = id.resolve_whole(session).await?;
    let edit = Some(changes.into_edit(session).await?).filter(|edit| *edit != Edit::default());
    require(edit.is_some() || priority.is_some(), || {
        "say what to change; `headlet edit --help` lists what can be".into()
    })?;
    if let Some(edit) = edit {
        session.call(async |client| client.edit(id, edit.clone()).await).await?;
    }
    if let Some(priority) = priority {
        session.call(async |client| client.set_priority(id, priority).await).await?;
    }
    Ok(0)
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet rerun 7 --failed --memory 32GB")]
pub struct RerunArgs {
    /// The job, by id or name, or one member of it, such as 7.3
    id: JobName,
    /// Run only the elements or tasks that did not succeed, and then the jobs that were skipped for them
    #[arg(long)]
    failed: bool,
    /// Copy its files as they are now, and run in the copy
    #[arg(long)]
    snapshot: bool,
    #[command(flatten)]
    changes: Changes,
    /// Another name
    #[arg(long)]
    name: Option<String>,
    /// Higher starts sooner
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Further attempts after a failure
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// The time between TERM and KILL
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Set a variable
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    /// A secret of the job's, whose value was erased when it ended
    #[arg(long, value_name = "K=V")]
    secret: Vec<OsString>,
}

pub async fn rerun(session: &Session, args: RerunArgs) -> CommandResult {
    let RerunArgs { id, failed, snapshot, changes, name, priority, retries, grace, env, secret } = args;
    let how = Rerun {
        failed_only: failed,
        fresh_snapshot: snapshot,
        secrets: environment("--secret", &secret)?,
        env: environment("--env", &env)?,
        base_env: None,
        edit: changes.into_edit(session).await?,
        name,
        priority,
        retries,
        grace,
    };
    let id = id.resolve(session).await?;
    // It has no key, so it is not safe to repeat.
    output::line(announce(session.client().await?.rerun(id, how).await?))
}
