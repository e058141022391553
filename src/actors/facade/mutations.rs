//! The core's mutations, other than a launch, an edit and a prune.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Core, Mutation};
use crate::actors::ask;
use crate::actors::requests::{EndOfRequest, NewRequest, RequestOrder};
use crate::actors::supervisor::{Apply, FindJobs};
use crate::model::error::{Error, Result, at_most, require};
use crate::model::ids::{JobId, JobRef, RequestId};
use crate::model::limits;
use crate::model::operation::{Operation, OperationName};
use crate::model::request::Request;
use crate::model::task::{Call, Work};
use crate::model::user::{Account, Asker, Owner, User};

pub(super) fn shared_grace(grace: Option<Duration>) -> Option<Duration> {
    grace.map(|grace| grace.min(limits::LONGEST_SHARED_GRACE))
}

impl Mutation for Operation {
    /// The jobs that it cancelled.
    type Answer = Vec<JobRef>;

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        match self {
            Self::Cancel { jobs, grace } => {
                *grace = shared_grace(*grace);
                at_most("the number of jobs in one cancel", jobs.as_ref().map_or(0, Vec::len), limits::SHARED_LIST)?;
                for id in BTreeSet::from_iter(jobs.iter().flatten().map(|job| job.id)) {
                    core.check_owner(asker, id).await?;
                }
                if jobs.is_none() { asker.check_scope(None) } else { Ok(()) }
            }
            Self::SetPriority { job, .. } | Self::Hold { job, .. } => core.check_owner(asker, *job).await.map(drop),
            Self::Pause { .. } => asker.check_admin("pause or resume the queue"),
            _ => asker.check_admin(self.name()),
        }
    }

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(self.clone())
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Vec<JobRef>> {
        core.check_named_jobs(&approved).await?;
        core.apply(approved).await
    }
}

impl Core {
    /// A typo in one id of a cancel must not leave the rest half cancelled.
    pub(super) async fn check_named_jobs(&self, operation: &Operation) -> Result<()> {
        if let Operation::Cancel { jobs: Some(jobs), .. } = operation {
            let among = jobs.clone();
            for job in ask(&self.supervisor, |reply| FindJobs::NotUnfinished { among, reply }).await? {
                self.store.read(move |database| database.job(job)).await?;
            }
        }
        Ok(())
    }

    /// Returns the job's owner, if this user may change it.
    pub(super) async fn check_owner(&self, asker: &Asker, id: JobId) -> Result<Owner> {
        let job = self.store.read(move |database| database.job(id.into())).await?;
        asker.check_owner(format_args!("job {id}"), job.uid, job.user.as_deref()).map(|()| job.owner())
    }

    /// Changes the table, as part of an operation that has been approved.
    pub fn apply(&self, operation: Operation) -> impl Future<Output = Result<Vec<JobRef>>> + use<> {
        self.apply_as(None, operation)
    }

    /// The same, with a name for the records of the jobs that it changes.
    pub fn apply_as(
        &self,
        by: Option<User>,
        operation: Operation,
    ) -> impl Future<Output = Result<Vec<JobRef>>> + use<> {
        ask(&self.supervisor, move |reply| Apply { operation, by, reply })
    }
}

pub struct CallHandler {
    pub name: String,
    pub input: serde_json::Value,
    pub owner: Option<Account>,
}

impl Mutation for CallHandler {
    type Answer = (RequestId, EndOfRequest);

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        self.owner = Some(asker.account.clone());
        Ok(())
    }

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
        let work = Work::Call(Call { handler: name.clone(), input, account: self.owner });
        let request = Box::new(NewRequest { name, subject: None, lane, work, timeout: None });
        ask(&core.requests, |reply| RequestOrder::Start { request, reply }).await
    }
}

pub struct CancelRequest(pub RequestId);

impl Mutation for CancelRequest {
    type Answer = Request;

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        let request = ask(&core.requests, |reply| RequestOrder::Get { id: self.0, reply }).await?.request;
        asker.check_owner(format_args!("request {}", self.0), request.uid, request.user.as_deref())
    }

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
