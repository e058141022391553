//! A job's way in: the policy, checks, each feature's part, then the supervisor.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Core, Mutation, Pruning};
use crate::actors::ask;
use crate::actors::supervisor::SubmitJob;
use crate::model::admission;
use crate::model::calls::{Pruned, Submitted};
use crate::model::error::Result;
use crate::model::fingerprint::Fingerprint;
use crate::model::ids::JobId;
use crate::model::operation::Operation;
use crate::model::plan::Plan;
use crate::model::spec::JobSpec;
use crate::model::text::OsText;
use crate::model::user::Asker;

/// A job that the policy has accepted, on its way to the supervisor.
pub struct NewJob {
    pub spec: JobSpec,
    /// The copy of its files, once it has one. A rerun comes with the earlier job's.
    pub snapshot: Option<OsText>,
    /// What its submitter should know.
    pub notes: Vec<String>,
}

/// A feature's part in the life of ordinary jobs.
#[async_trait(?Send)]
pub trait Extension {
    /// May change or refuse the job before it hands it to `rest`, and act on what comes of that.
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        job.notes.extend(self.check(&mut job.spec, rest.core).await?);
        rest.admit(job).await
    }

    /// The part of that which also holds for a job that a controller will submit. It may return a note.
    async fn check(&self, _: &mut JobSpec, _: &Core) -> Result<Option<String>> {
        Ok(None)
    }

    /// Removes what it kept for jobs that have just been pruned.
    async fn prune(&self, _: &Pruning, _: &mut Pruned, _: &Core) -> Result<()> {
        Ok(())
    }
}

/// The extensions that have yet to see a job, and after them the supervisor.
pub struct Admission<'a> {
    pub core: &'a Core,
    extensions: &'a [Arc<dyn Extension>],
}

impl Admission<'_> {
    pub async fn admit(self, job: NewJob) -> Result<Submitted> {
        let core = self.core;
        if let Some((next, extensions)) = self.extensions.split_first() {
            return next.admit(job, Admission { core, extensions }).await;
        }
        let NewJob { spec, snapshot, notes } = job;
        Ok(Submitted { id: ask(&core.supervisor, |reply| SubmitJob { spec, snapshot, reply }).await?, notes })
    }
}

/// Settles what a job reserves on this machine.
pub struct FitMachine;

#[async_trait(?Send)]
impl Extension for FitMachine {
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        admission::choose_resources(&mut job.spec, &rest.core.capacity.borrow())?;
        job.notes.extend(admission::apply_caps(&mut job.spec, &rest.core.caps, None)?);
        job.notes.extend(admission::notes(&job.spec, &rest.core.capacity.borrow()));
        job.notes.extend(job.spec.caller.iter().flat_map(|caller| caller.shortfalls(&rest.core.ceiling)));
        rest.admit(job).await
    }
}

impl Core {
    /// The launch of this job, with the agent's defaults filled in.
    pub fn describe_launch(&self, mut job: JobSpec) -> Operation {
        // An unset variable must not make every job that it keys the same one.
        job.idempotency_key.take_if(|key| key.is_empty());
        admission::separate_secrets(&mut job);
        if job.controller.is_unused() {
            admission::apply_kill_mode(&mut job, self.kill_mode);
        }
        Operation::Launch { job }
    }

    /// The job in an approved launch, if it makes sense.
    pub fn approved_job(approved: Operation) -> Result<JobSpec> {
        let Operation::Launch { job } = approved else { return Err(approved.misdirected()) };
        admission::validate(&job).map(|()| job)
    }

    /// For a job that a controller will submit, and that no extension will see then.
    pub async fn check_ahead(&self, job: &mut JobSpec) -> Result<()> {
        for extension in &self.extensions {
            extension.check(job, self).await?;
        }
        Ok(())
    }

    /// The job's spec with its edits, and its plan if it still has one.
    pub(super) async fn current_spec(&self, id: JobId) -> Result<(JobSpec, Option<Arc<Plan>>)> {
        let (mut spec, plan) =
            self.store.read(move |database| Ok((database.spec(id)?, database.row(id)?.plan))).await?;
        if let Some(plan) = &plan {
            plan.amend(&mut spec);
        }
        Ok((spec, plan))
    }

    pub(super) async fn launch(&self, approved: Operation, snapshot: Option<OsText>) -> Result<Submitted> {
        let job = NewJob { spec: Self::approved_job(approved)?, snapshot, notes: Vec::new() };
        Admission { core: self, extensions: &self.extensions }.admit(job).await
    }
}

pub struct Submit(pub JobSpec);

impl Mutation for Submit {
    type Answer = Submitted;

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        self.0.owner = Some(asker.account.clone());
        self.0.changes_machine().map_or(Ok(()), |action| asker.check_admin(action))
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        let job = std::mem::take(&mut self.0);
        // It stays here, out of the policy's reach.
        self.0.fingerprint = job.idempotency_key.is_some().then(|| Fingerprint::of(&job));
        Ok(core.describe_launch(job))
    }

    async fn perform(self, mut approved: Operation, core: &Core) -> Result<Submitted> {
        if let Operation::Launch { job } = &mut approved {
            job.fingerprint = self.0.fingerprint;
        }
        core.launch(approved, None).await
    }
}
