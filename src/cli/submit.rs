//! `headlet submit` and `headlet rerun`.

use std::ffi::OsString;
use std::time::Duration;

use super::job_args::{JobArgs, environment};
use super::names::JobName;
use super::output::{self, Outcome, note};
use super::session::Session;
use crate::error::Result;
use crate::{JobId, JobSpec, LogPart, LogQuery, Rerun, Submitted};

/// A copy that takes longer than this shows its progress.
const QUIET_COPY: Duration = Duration::from_millis(700);

pub async fn run(session: &Session, args: JobArgs) -> Outcome {
    output::line(submit(session, args.into_spec(session).await?).await?)
}

pub async fn submit(session: &Session, spec: JobSpec) -> Result<JobId> {
    let submitted = session.call(async |client| client.submit(spec.clone()).await);
    let copies = spec.tasks.iter().any(|task| task.workdir.is_some() || !task.mounts.is_empty());
    let progress = async {
        // Progress is a courtesy; whatever goes wrong with the submit is reported by the submit.
        let _ = show_copy(session, spec.idempotency_key.as_ref()).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        submitted = submitted => submitted.map(announce),
        never = progress, if copies => never,
    }
}

fn announce(Submitted { id, notes }: Submitted) -> JobId {
    notes.iter().for_each(note);
    id
}

async fn show_copy(session: &Session, key: Option<&String>) -> Result<()> {
    loop {
        tokio::time::sleep(QUIET_COPY).await;
        let client = session.client().await?;
        let Some(copy) = client.requests().await?.into_iter().find(|request| request.subject.as_ref() == key) else {
            continue;
        };
        let mut log = client.request_log(copy.id, LogQuery::following());
        while let Some(LogPart::Bytes { data, .. }) = log.next().await.transpose()? {
            String::from_utf8_lossy(&data).lines().for_each(note);
        }
        return Ok(());
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet rerun 7 --failed")]
pub struct RerunArgs {
    /// The job, by id or name, or one member of it, such as 7.3
    id: JobName,
    /// Leave out the elements or tasks that succeeded
    #[arg(long)]
    failed: bool,
    /// A secret of the job's, whose value was erased when it ended
    #[arg(long, value_name = "K=V")]
    secret: Vec<OsString>,
}

pub async fn rerun(session: &Session, args: RerunArgs) -> Outcome {
    let how = Rerun { failed_only: args.failed, secrets: environment("--secret", &args.secret)? };
    let id = args.id.resolve(session).await?;
    // It has no key, so it is not safe to repeat.
    output::line(announce(session.client().await?.rerun(id, how).await?))
}
