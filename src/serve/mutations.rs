//! Operations on services and pools, and the extension that joins a job to a pool.

use std::path::Path;
use std::sync::Arc;

use actix::Recipient;
use async_trait::async_trait;

use super::controller::{Intent, ServiceOrder};
use super::model::admission::{join_pool, room_for_replicas};
use super::model::{ServiceKind, ServiceSpec, ServiceStatus, Version, check_name, names};
use crate::actors::ask;
use crate::actors::facade::{Admission, Core, Extension, Mutation, NewJob};
use crate::actors::supervisor::{FindJobs, SubmitJob};
use crate::model::admission::{apply_caps, choose_resources};
use crate::model::calls::Submitted;
use crate::model::error::{Error, Result, require};
use crate::model::ids::JobId;
use crate::model::operation::Operation;
use crate::model::spec::JobSpec;
use crate::model::text::{OsText, counted, some_of};
use crate::model::user::{Asker, User, allowed};
use crate::mounts::folders::name_after;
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

    /// Not even an admin deploys under another's name, since it would run as the admin.
    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        self.spec.replica.owner = Some(asker.account.clone());
        allowed(names::own(&self.name, &asker.account).is_some(), || {
            format!("{} is another user's name, and only they may start or update it; leave out the user", self.name)
        })?;
        // The agent is root, and opens these ports itself.
        let mut ports = self.spec.listen.map(|address| address.port()).into_iter().chain(self.spec.fixed_port);
        ports.find(|port| (1..1024).contains(port)).map_or(Ok(()), |_| asker.check_admin("use a port below 1024"))
    }

    async fn describe(&mut self, core: &Core) -> Result<Operation> {
        let own = self.spec.replica.owner.as_ref().and_then(|owner| names::own(&self.name, owner));
        check_name(own.unwrap_or(&self.name))?;
        Ok(core.describe_launch(std::mem::take(&mut self.spec.replica).name(&self.name)))
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<ServiceStatus> {
        let Self { controller, name, mut spec, intent } = self;
        spec.replica = Core::approved_job(approved)?;
        choose_resources(&mut spec.replica, &core.capacity.borrow())?;
        let scaled_to = match intent {
            Intent::Update(..) if !spec.ends_scale => wanted(&controller, &name).await?.scaled_to(),
            _ => None,
        };
        // Its own size may come back, so that must be sound too.
        spec.validate()?;
        require(!spec.replica.preemptible, || {
            "a replica is meant to keep running, so it cannot be preemptible".into()
        })?;
        require(spec.kind != ServiceKind::Pool || spec.replica.tasks.iter().all(|task| task.image.is_none()), || {
            "a pool's jobs would not see what its setup installs in a container; start the pool with --image none, \
             and give each job its image"
                .into()
        })?;
        // Its jobs must find the same folder.
        for storage in spec.replica.tasks.iter_mut().flat_map(|task| &mut task.storage) {
            if spec.kind == ServiceKind::Pool && storage.source.is_empty() {
                storage.source = format!(
                    "pool-{}",
                    name_after(&Path::new(&name).join(storage.destination.to_string().trim_matches('/')))
                );
            }
        }
        core.check_ahead(&mut spec.replica).await?;
        let Version { spec, own_scaling, .. } =
            Version { spec: spec.into(), snapshot: None, own_scaling: None }.scaled(scaled_to);
        let mut spec = Arc::unwrap_or_clone(spec);
        check_size(&mut spec, core).map_err(|error| match scaled_to {
            Some(count) => {
                Error::invalid(format_args!("{error}; {name} has been scaled to {count}, which --replicas overrides"))
            }
            None => error,
        })?;
        // A service keeps the machine awake, so it has no say in how the machine stops.
        spec.replica.autostop = None;
        spec.replica.hooks.clear();
        ask(&controller, |reply| ServiceOrder::Check { name: name.clone(), spec: spec.clone().into(), intent, reply })
            .await?;
        let snapshot = snapshot::copy_files(&mut spec.replica, &mut Vec::new(), core).await?;
        let owner = spec.replica.owner.clone();
        let version = Version { spec: spec.into(), snapshot: snapshot.clone(), own_scaling };
        let deployed = ask(&controller, |reply| ServiceOrder::Deploy { name, version, intent, reply }).await;
        // Only an agent that stopped before it answered may have stored it.
        let is_refused = deployed.as_ref().is_err_and(|error| !matches!(error, Error::Unavailable { .. }));
        if let Some(root) = snapshot.filter(|_| is_refused) {
            snapshot::discard(root, owner.as_ref(), core).await;
        }
        deployed
    }
}

async fn wanted(controller: &Recipient<ServiceOrder>, name: &str) -> Result<Version> {
    ask(controller, |reply| ServiceOrder::Wanted { name: name.into(), reply }).await
}

async fn check_owner(controller: &Recipient<ServiceOrder>, name: &str, asker: &Asker) -> Result<()> {
    let (found, _) = ask(controller, |reply| ServiceOrder::Get { name: name.into(), reply }).await?;
    asker.check_owner(format_args!("the {} {}", found.kind, found.name), found.uid, found.user.as_deref())
}

/// Whether that many replicas can run on this machine, and under their user's caps.
fn check_size(spec: &mut ServiceSpec, core: &Core) -> Result<()> {
    spec.validate()?;
    room_for_replicas(spec, &core.capacity.borrow())?;
    apply_caps(&mut spec.replica, &core.caps, Some((spec.scaling.min + spec.scaling.spare).max(1))).map(drop)
}

pub struct Scale {
    pub controller: Recipient<ServiceOrder>,
    pub name: String,
    pub replicas: Option<u32>,
}

impl Mutation for Scale {
    type Answer = ();

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        check_owner(&self.controller, &self.name, asker).await
    }

    async fn describe(&mut self, _: &Core) -> Result<Operation> {
        Ok(Operation::Scale { name: self.name.clone(), replicas: self.replicas })
    }

    async fn perform(self, approved: Operation, core: &Core) -> Result<()> {
        let Operation::Scale { name, replicas } = approved else { return Err(approved.misdirected()) };
        let checked = wanted(&self.controller, &name).await?;
        check_size(&mut Arc::unwrap_or_clone(checked.scaled(replicas).spec), core)?;
        ask(&self.controller, |reply| ServiceOrder::Scale { name, checked, replicas, reply }).await
    }
}

pub struct TakeDown {
    pub controller: Recipient<ServiceOrder>,
    pub name: String,
    pub replica: Option<u32>,
    /// Without this, a pool that has unfinished jobs is refused.
    pub cancel_jobs: bool,
    pub by: Option<User>,
}

impl Mutation for TakeDown {
    type Answer = ();

    async fn permit(&mut self, asker: &Asker, _: &Core) -> Result<()> {
        check_owner(&self.controller, &self.name, asker).await
    }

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
        let cancelled = core.apply_as(self.by, Operation::Cancel { jobs: Some(jobs), grace: None });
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
        let pool = find_pool().await?;
        // Its jobs get its secrets and its files.
        allowed(pool.spec.replica.owners_key() == job.spec.owners_key(), || {
            format!("the pool {name} is another user's, and takes only their jobs; start one of your own")
        })?;
        for worker in &pool.spec.replica.tasks {
            join_pool(&mut job.spec, worker, &rest.core.capacity.borrow())?;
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
