//! Operations on autostop, and the extension for a job that asks for a change to it.

use actix::Recipient;
use async_trait::async_trait;
use tokio::sync::mpsc;

use super::{AutostopOrder, Delegation, ToOwner};
use crate::actors::ask;
use crate::actors::facade::{Admission, Core, Extension, Mutation, NewJob};
use crate::model::calls::Submitted;
use crate::model::error::Result;
use crate::model::operation::Operation;
use crate::model::user::Asker;

pub struct ChangeAutostop {
    pub actor: Recipient<AutostopOrder>,
    pub operation: Operation,
    /// Whose rule it is, for [`Operation::Delegate`].
    pub owner: Option<mpsc::UnboundedSender<ToOwner>>,
}

impl Mutation for ChangeAutostop {
    type Answer = ();

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        asker.check_admin("change autostop or run its hooks")
    }

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(self.operation.clone())
    }

    /// A preemption happens whatever the policy says, and its hooks have only seconds.
    async fn needs_consent(&self, _: &Core) -> bool {
        !matches!(self.operation, Operation::Preempted {})
    }

    async fn perform(self, approved: Operation, _: &Core) -> Result<()> {
        match approved {
            Operation::Autostop { change, hooks } => {
                ask(&self.actor, |reply| AutostopOrder::Change { change: Some(change), hooks, reply }).await
            }
            Operation::Preempted {} => ask(&self.actor, |reply| AutostopOrder::Preempted { reply }).await,
            Operation::Delegate { rule } => {
                let delegation = rule.zip(self.owner).map(|(rule, owner)| Delegation { rule, owner });
                self.actor.do_send(AutostopOrder::Delegate(delegation));
                Ok(())
            }
            other => Err(other.misdirected()),
        }
    }
}

/// Makes the change that a job asks for, once the job is accepted.
pub struct SetByJobs(pub Recipient<AutostopOrder>);

#[async_trait(?Send)]
impl Extension for SetByJobs {
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        let change = job.spec.autostop.take();
        let hooks = Some(std::mem::take(&mut job.spec.hooks)).filter(|hooks| !hooks.is_empty());
        if let Some(change) = change.clone() {
            ask(&self.0, |reply| AutostopOrder::Check { change, reply }).await?;
        }
        let mut submitted = rest.admit(job).await?;
        if (change.is_some() || hooks.is_some())
            && let Err(error) = ask(&self.0, |reply| AutostopOrder::Change { change, hooks, reply }).await
        {
            submitted.notes.push(format!("the job is queued, but its autostop is not set: {error}"));
        }
        Ok(submitted)
    }
}
