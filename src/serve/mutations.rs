//! Operations on services and pools, and the extension that joins a job to a pool.

use actix::Recipient;
use async_trait::async_trait;

use super::controller::{Intent, ServiceOrder};
use super::model::admission::{join_pool, room_for_replicas};
use super::model::{ServiceSpec, ServiceStatus, Version, check_name};
use crate::actors::ask;
use crate::actors::facade::{Admission, Core, Extension, Mutation, NewJob};
use crate::actors::supervisor::{FindJobs, SubmitJob};
use crate::model::admission::choose_resources;
use crate::model::calls::Submitted;
use crate::model::error::require;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::operation::Operation;
use crate::model::spec::JobSpec;
use crate::model::text::{OsText, counted, some_of};
use crate::snapshot;

/// Each version gets the policy, the checks and the copy of its files that a job does.
pub struct Deploy {
    pub controller: Recipient<ServiceOrder>,
    pub name: String,
    pub spec: ServiceSpec,
    pub intent: Intent,
}

impl Mutation for Deploy {
    type Answer = ServiceStatus;

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        check_name(&self.name)?;
        Ok(core.describe_launch(std::mem::take(&mut self.spec.replica).name(&self.name)))
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<ServiceStatus> {
        let Self { controller, name, mut spec, intent } = self;
        spec.replica = Core::approved_job(approved)?;
        choose_resources(&mut spec.replica, &core.capacity)?;
        spec.validate()?;
        require(!spec.replica.preemptible, || {
            "a replica is meant to keep running, so it cannot be preemptible".into()
        })?;
        room_for_replicas(&spec, &core.capacity)?;
        // A service keeps the machine awake, so it has no say in how the machine stops.
        spec.replica.autostop = None;
        spec.replica.hooks.clear();
        ask(&controller, |reply| ServiceOrder::Check { name: name.clone(), spec: spec.clone().into(), intent, reply })
            .await?;
        let snapshot = snapshot::copy_files(&mut spec.replica, &mut Vec::new(), core).await?;
        let version = Version { spec: spec.into(), snapshot: snapshot.clone() };
        let deployed = ask(&controller, |reply| ServiceOrder::Deploy { name, version, intent, reply }).await;
        // Only an agent that stopped before it answered may have stored it.
        let is_refused = deployed.as_ref().is_err_and(|error| !matches!(error, Error::Unavailable { .. }));
        if let Some(root) = snapshot.filter(|_| is_refused) {
            snapshot::discard(root).await;
        }
        deployed
    }
}

pub struct TakeDown {
    pub controller: Recipient<ServiceOrder>,
    pub name: String,
    pub replica: Option<u32>,
    /// Without this, a pool that has unfinished jobs is refused.
    pub cancel_jobs: bool,
}

impl Mutation for TakeDown {
    type Answer = ();

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::TakeDown { name: self.name.clone(), replica: self.replica })
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<()> {
        let Operation::TakeDown { name, replica } = approved else { return Err(approved.misdirected()) };
        if let Some(replica) = replica {
            return ask(&self.controller, |reply| ServiceOrder::EndReplica { name, replica, reply }).await;
        }
        let jobs = ask(&core.supervisor, |reply| FindJobs::UnfinishedOfPool { pool: name.clone(), reply }).await?;
        if !jobs.is_empty() && !self.cancel_jobs {
            let count = counted(jobs.len(), "unfinished job");
            let some = some_of(jobs.iter());
            return Err(Error::invalid(format_args!(
                "the pool {name} has {count} ({some}); wait for them, or add --cancel"
            )));
        }
        // The cancel is sent first, so no commit has the pool's end without that of its jobs.
        let cancelled = core.apply(Operation::Cancel { jobs: Some(jobs), grace: None });
        ask(&self.controller, |reply| ServiceOrder::Down { name, reply }).await?;
        cancelled.await.map(drop)
    }
}

pub struct ReserveVersion {
    pub controller: Recipient<ServiceOrder>,
    pub name: String,
}

impl Mutation for ReserveVersion {
    type Answer = u32;

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::ReserveVersion { name: self.name.clone() })
    }

    async fn perform(self, approved: Operation, _: &Core) -> Result<u32> {
        let Operation::ReserveVersion { name } = approved else { return Err(approved.misdirected()) };
        ask(&self.controller, |reply| ServiceOrder::ReserveVersion { name, reply }).await
    }
}

pub(super) struct StartReplica {
    pub name: String,
    pub replica: u32,
    pub spec: JobSpec,
    pub snapshot: Option<OsText>,
}

impl Mutation for StartReplica {
    type Answer = JobId;

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::StartReplica { name: self.name.clone(), replica: self.replica })
    }

    async fn perform(self, _: Operation, core: &Core) -> Result<JobId> {
        ask(&core.supervisor, |reply| SubmitJob { spec: self.spec, snapshot: self.snapshot, reply }).await
    }
}

/// Checks a job against the pool that it names.
pub struct JoinPool(pub Recipient<ServiceOrder>);

#[async_trait(?Send)]
impl Extension for JoinPool {
    async fn admit(&self, mut job: NewJob, rest: Admission<'_>) -> Result<Submitted> {
        let Some(name) = job.spec.pool.clone() else { return rest.admit(job).await };
        let find_pool = || ask(&self.0, |reply| ServiceOrder::Pool { name: name.clone(), reply });
        for worker in &find_pool().await?.spec.replica.tasks {
            join_pool(&mut job.spec, worker, &rest.core.capacity)?;
        }
        let core = rest.core;
        let submitted = rest.admit(job).await?;
        // A pool that was taken down meanwhile did not know of this job, which would wait forever.
        if let Err(gone @ Error::Invalid { .. }) = find_pool().await {
            core.apply(Operation::Cancel { jobs: Some(vec![submitted.id.into()]), grace: None }).await?;
            return Err(gone);
        }
        Ok(submitted)
    }
}
