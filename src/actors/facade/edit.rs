//! Editing an unfinished job.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, Mutation};
use crate::actors::ask;
use crate::actors::supervisor::EditJob;
use crate::model::admission;
use crate::model::edit::Edit;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::operation::Operation;
use crate::model::plan::{Dependency, Plan};
use crate::model::spec::Layout;
use crate::model::table::PlanEdit;
use crate::model::user::{Asker, User};

/// The policy is shown the launch of the job as it would be, so that no edit gets around a rule for launches.
pub struct Amend {
    pub job: JobId,
    pub edit: Edit,
    pub by: Option<User>,
    /// Filled in by `describe`.
    pub before: Option<Arc<Plan>>,
}

impl Amend {
    fn refusal(&self, problem: &str) -> Error {
        Error::WrongState { job: self.job.into(), problem: problem.into() }
    }
}

impl Mutation for Amend {
    type Answer = ();

    async fn permit(&mut self, asker: &Asker, core: &Core) -> Result<()> {
        core.check_owner(asker, self.job).await.map(drop)
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        let (spec, plan) = core.current_spec(self.job).await?;
        self.before = plan;
        if !spec.controller.is_unused() {
            return Err(self.refusal("was submitted on behalf of something else, which alone can change it"));
        }
        if self.edit.changes_resources() && (spec.pool.is_some() || spec.tasks.iter().any(|task| task.nodes > 1)) {
            return Err(
                self.refusal("is in a pool or on several nodes, so its resources cannot change; submit it again")
            );
        }
        Ok(core.describe_launch(self.edit.apply(spec)?))
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<()> {
        let mut spec = Core::approved_job(approved)?;
        let before = self
            .before
            .clone()
            .ok_or_else(|| self.refusal("is over; `headlet rerun` runs it again, and takes changes"))?;
        let uncapped = |layout: &Layout| layout.clone().with_cap(None);
        if spec.tasks.len() != before.tasks.len() || uncapped(&spec.layout) != uncapped(&before.layout) {
            return Err(self.refusal("would get other members from the admin policy, which an edit cannot give it"));
        }
        if self.edit.changes_resources() {
            admission::choose_resources(&mut spec, &core.capacity.borrow())?;
        }
        let mut caps = core.caps;
        // An admin may go beyond the cap on time, and the owner's later edits keep what the job was given.
        let given = before.tasks.iter().try_fold(Duration::ZERO, |most, task| Some(most.max(task.timeout?)));
        let is_admin = self.by.as_ref().is_some_and(|by| by.is_admin);
        caps.timeout = caps.timeout.zip(given).map(|(cap, given)| cap.max(given)).filter(|_| !is_admin);
        admission::apply_caps(&mut spec, &caps, None)?;
        let blocked_by = self.edit.dependencies.is_some().then(|| Dependency::all_of(&spec).collect());
        let edit = PlanEdit { job: self.job, plan: before.edited(&spec).into(), before, blocked_by, by: self.by };
        ask(&core.supervisor, |reply| EditJob { edit, reply }).await
    }
}
