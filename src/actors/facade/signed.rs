//! A user's cancel, hold or change of priority, which goes on the job's record under their name.

use super::{Core, Mutation};
use crate::actors::ask;
use crate::actors::supervisor::FindJobs;
use crate::model::error::Result;
use crate::model::ids::JobRef;
use crate::model::operation::Operation;
use crate::model::user::{Asker, Owner, User};

pub struct Signed {
    operation: Operation,
    /// Whose jobs a cancel of all means, if not everyone's.
    scope: Owner,
    by: Option<User>,
}

impl Signed {
    pub fn new(operation: Operation) -> Self {
        Self::within(None, operation)
    }

    pub fn within(scope: Owner, operation: Operation) -> Self {
        Self { operation, scope, by: None }
    }
}

impl Mutation for Signed {
    /// The jobs that it cancelled.
    type Answer = Vec<JobRef>;

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        self.by = Some(asker.user());
        let (Operation::Cancel { jobs: None, grace }, Some(user)) = (&self.operation, self.scope) else {
            return self.operation.permit(asker, core).await;
        };
        asker.check_scope(self.scope)?;
        let grace = super::mutations::shared_grace(*grace);
        let jobs = ask(&core.supervisor, |reply| FindJobs::Finite { user, reply }).await?;
        self.operation = Operation::Cancel { jobs: Some(jobs), grace };
        Ok(())
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        self.operation.describe(core).await
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<Vec<JobRef>> {
        core.check_named_jobs(&approved).await?;
        core.apply_as(self.by, approved).await
    }
}
