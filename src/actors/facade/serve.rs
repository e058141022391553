//! A service's way in: the same policy, checks and copy of its files as a job's, once for each version.

use tokio::task::spawn_blocking;

use super::Routes;
use crate::actors::ask;
use crate::model::admission;
use crate::model::error::{Error, Result};
use crate::model::operation::Operation;
use crate::model::spec::JobSpec;
use crate::serve::controller::{Intent, ServiceOrder};
use crate::serve::model::{ServiceSpec, ServiceStatus, Version, check_name};

impl Routes {
    pub(super) async fn deploy(&self, name: String, mut spec: ServiceSpec, intent: Intent) -> Result<ServiceStatus> {
        check_name(&name)?;
        spec.replica = self.vet(spec.replica.name(&name)).await?;
        admission::choose_resources(&mut spec.replica, &self.capacity)?;
        spec.validate()?;
        admission::room_for_replicas(&spec, &self.capacity)?;
        // A service keeps the machine awake, so it has no say in how the machine stops.
        (spec.replica.autostop, spec.replica.hooks) = (None, Vec::new());
        let checked = Box::new(spec.clone());
        ask(&self.services, |reply| ServiceOrder::Check { name: name.clone(), spec: checked, intent, reply }).await?;
        let (replica, snapshot) = self.copy_files(spec.replica, &mut Vec::new()).await?;
        let version = Version { spec: ServiceSpec { replica, ..spec }.into(), snapshot: snapshot.clone() };
        let deployed = ask(&self.services, |reply| ServiceOrder::Deploy { name, version, intent, reply }).await;
        if let (Err(Error::Invalid { .. } | Error::UnknownService { .. }), Some(root)) = (&deployed, snapshot) {
            let _ = spawn_blocking(move || crate::snapshot::remove(root.as_path())).await;
        }
        deployed
    }

    pub(super) async fn take_down(&self, name: String, replica: Option<u32>, cancel_jobs: bool) -> Result<()> {
        let Operation::TakeDown { name, replica } = self.review(Operation::TakeDown { name, replica }).await? else {
            return Err(Error::stopped());
        };
        let order = |reply| match replica {
            Some(replica) => ServiceOrder::EndReplica { name, replica, reply },
            None => ServiceOrder::Down { name, cancel_jobs, reply },
        };
        ask(&self.services, order).await
    }

    /// Gives a job what the pool that it names has.
    pub(super) async fn join_pool(&self, spec: &mut JobSpec, name: String) -> Result<()> {
        let pool = ask(&self.services, |reply| ServiceOrder::Pool { name, reply }).await?;
        pool.spec.replica.tasks.iter().try_for_each(|worker| admission::join_pool(spec, worker))
    }
}
