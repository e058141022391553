//! The client's calls about services and pools.

use futures::{Stream, TryFutureExt};

use super::connection::{self, Connection};
use super::{Client, LARGEST_ANSWER, decoded, items};
use crate::agent::settled;
use crate::model::error::Result;
use crate::model::task_spec::TaskSpec;
use crate::serve::model::{ServiceSpec, ServiceStatus, UpdateMode};
use crate::wire::proto::services_client::ServicesClient;
use crate::wire::{Wire, proto};

impl Client {
    fn serving(&self) -> ServicesClient<Connection> {
        ServicesClient::with_origin(self.0.clone(), connection::origin()).max_decoding_message_size(LARGEST_ANSWER)
    }

    /// Starts a service or a pool.
    pub async fn serve(&self, name: &str, spec: ServiceSpec) -> Result<ServiceStatus> {
        decoded(self.serving().up(self.deployment(name, spec, None).await?).await)
    }

    /// Begins to move a service or a pool to a new version.
    pub async fn update_service(&self, name: &str, spec: ServiceSpec, mode: UpdateMode) -> Result<ServiceStatus> {
        decoded(self.serving().update(self.deployment(name, spec, Some(mode)).await?).await)
    }

    /// Keeps exactly this many replicas, through later updates too. `None` goes back to its version's own size.
    pub async fn scale_service(&self, name: &str, replicas: Option<u32>) -> Result<ServiceStatus> {
        decoded(self.serving().scale(proto::ScaleRequest { name: name.into(), replicas }).await)
    }

    /// Every service and pool, by name.
    pub async fn services(&self) -> Result<Vec<ServiceStatus>> {
        decoded(self.serving().list(proto::ListServicesRequest {}).await)
    }

    /// How a service or a pool stands.
    pub async fn service(&self, name: &str) -> Result<ServiceStatus> {
        decoded(self.serving().get(proto::ServiceName { name: name.into() }).await)
    }

    /// How it stands now, and after each change.
    pub fn watch_service(&self, name: &str) -> impl Stream<Item = Result<ServiceStatus>> + Send + use<> {
        let mut serving = self.serving();
        let request = proto::ServiceName { name: name.into() };
        async move { Ok(items(serving.watch(request).await?)) }.try_flatten_stream()
    }

    /// Waits until it has all its replicas ready, or has failed.
    pub async fn wait_service(&self, name: &str) -> Result<ServiceStatus> {
        settled(name, self.watch_service(name)).await
    }

    /// Drains one replica and ends it.
    pub async fn end_replica(&self, name: &str, replica: u32) -> Result<()> {
        decoded(self.serving().end_replica(proto::EndReplicaRequest { name: name.into(), replica }).await)
    }

    /// Takes a service or a pool down, and waits until it is gone.
    pub async fn take_down(&self, name: &str, cancel_jobs: bool) -> Result<()> {
        decoded(self.serving().down(proto::DownRequest { name: name.into(), cancel_jobs }).await)
    }

    async fn deployment(&self, name: &str, spec: ServiceSpec, mode: Option<UpdateMode>) -> Result<proto::Deployment> {
        self.check_level(spec.replica.tasks.iter().any(TaskSpec::has_own_files)).await?;
        let spec = ServiceSpec { replica: self.with_callers_process(spec.replica)?, ..spec };
        Ok(proto::Deployment { name: name.into(), spec: Some(spec.encode()), mode: mode.map(|mode| mode.to_string()) })
    }
}
