//! The core's mutations, other than a launch.

use std::fs;

use tokio::task::spawn_blocking;

use super::{Core, Mutation};
use crate::actors::ask;
use crate::actors::requests::{EndOfRequest, NewRequest, RequestOrder};
use crate::actors::supervisor::{Apply, FindJobs};
use crate::model::calls::{Prune, Pruned};
use crate::model::error::{Error, Result, require};
use crate::model::ids::{JobId, JobRef, RequestId};
use crate::model::limits;
use crate::model::operation::{Operation, OperationName};
use crate::model::request::Request;
use crate::model::task::{Call, Work};
use crate::store::Database;
use crate::store::home::Home;

impl Mutation for Operation {
    /// The jobs that it cancelled.
    type Answer = Vec<JobRef>;

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(self.clone())
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Vec<JobRef>> {
        // A typo in one id must not leave the rest half cancelled.
        if let Self::Cancel { jobs: Some(jobs), .. } = &approved {
            let among = jobs.clone();
            for job in ask(&core.supervisor, |reply| FindJobs::NotUnfinished { among, reply }).await? {
                core.store.read(move |database| database.job(job)).await?;
            }
        }
        core.apply(approved).await
    }
}

impl Core {
    /// Changes the table, as part of an operation that has been approved.
    pub fn apply(&self, operation: Operation) -> impl Future<Output = Result<Vec<JobRef>>> + use<> {
        ask(&self.supervisor, move |reply| Apply { operation, reply })
    }
}

pub struct CallHandler {
    pub name: String,
    pub input: serde_json::Value,
}

impl Mutation for CallHandler {
    type Answer = (RequestId, EndOfRequest);

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::Request { name: self.name.clone(), input: self.input.take() })
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Self::Answer> {
        let Operation::Request { name, input } = approved else { return Err(approved.misdirected()) };
        let Some(&lane) = core.handlers.get(&name) else {
            let known = core.handlers.keys().cloned().reduce(|list, next| format!("{list}, {next}"));
            return Err(Error::UnknownHandler { name, known: known.unwrap_or_else(|| "none".into()) });
        };
        let input = input.to_string();
        require(input.len() <= limits::PAYLOAD_BYTES, || {
            format!("the input is over {} bytes; pass it in a file", limits::PAYLOAD_BYTES)
        })?;
        let work = Work::Call(Call { handler: name.clone(), input });
        let request = Box::new(NewRequest { name, subject: None, lane, work, timeout: None });
        ask(&core.requests, |reply| RequestOrder::Start { request, reply }).await
    }
}

pub struct CancelRequest(pub RequestId);

impl Mutation for CancelRequest {
    type Answer = Request;

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::CancelRequest { id: self.0 })
    }

    /// A policy that hangs cannot be asked whether its own review may be ended.
    async fn needs_consent(&self, core: &Core) -> bool {
        let found = ask(&core.requests, |reply| RequestOrder::Get { id: self.0, reply }).await;
        !found.is_ok_and(|found| found.request.name == OperationName::PolicyReview.as_str())
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Request> {
        let Operation::CancelRequest { id } = approved else { return Err(approved.misdirected()) };
        Ok(ask(&core.requests, |reply| RequestOrder::Cancel { id, reply }).await?.request)
    }
}

impl Mutation for Prune {
    type Answer = Pruned;

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::Prune { older_than: self.older_than, snapshots: self.snapshots })
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Pruned> {
        let Operation::Prune { older_than, snapshots } = approved else { return Err(approved.misdirected()) };
        let now = (core.clock)().wall;
        let ended_by = now.minus(older_than);
        let mut pruned = Pruned::default();
        let mut after = JobId(0);
        loop {
            let jobs = core.store.read(move |database| database.prunable(after, ended_by)).await?;
            let Some(&(last, _)) = jobs.last() else { break };
            after = last;
            let jobs: Vec<JobId> = jobs.into_iter().filter(|(_, is_old)| *is_old).map(|(id, _)| id).collect();
            if jobs.is_empty() {
                continue;
            }
            pruned.jobs += jobs.len() as u64;
            // Logs go first: on a full disk, that makes the room that the commit needs.
            let home = core.home.clone();
            let jobs = spawn_blocking(move || remove_logs(&home, jobs)).await?;
            core.store.write(move |database| database.forget(&jobs, now)).await?;
        }
        if pruned.jobs > 0 {
            core.store.write(Database::forget_unused_environments).await?;
            tracing::info!(operation = %OperationName::JobsPrune, jobs = pruned.jobs, "pruned");
        }
        for extension in &core.extensions {
            extension.prune(Self { older_than, snapshots }, &mut pruned, core).await?;
        }
        Ok(pruned)
    }
}

fn remove_logs(home: &Home, jobs: Vec<JobId>) -> Vec<JobId> {
    for &id in &jobs {
        let _ = fs::remove_file(home.job_log(id.into())).or_else(|_| fs::remove_dir_all(home.member_logs(id)));
    }
    jobs
}
