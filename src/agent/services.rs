//! The handle's calls about services and pools.

use futures::Stream;

use super::Agent;
use crate::actors::ask;
use crate::model::error::{Error, Result};
use crate::serve::controller::{Intent, ServiceOrder};
use crate::serve::model::{ServiceSpec, ServiceStatus, UpdateMode, names};
use crate::serve::mutations::{Deploy, ReserveVersion, Scale, TakeDown};

impl Agent {
    /// Starts a service or a pool. Once this returns it is on disk, and its endpoint is open with or without the agent.
    pub async fn serve(&self, name: &str, spec: ServiceSpec) -> Result<ServiceStatus> {
        self.deploy(name, spec, Intent::Create).await
    }

    /// Begins to move a service or a pool to a new version. If that keeps failing, it goes back.
    pub async fn update_service(&self, name: &str, spec: ServiceSpec, mode: UpdateMode) -> Result<ServiceStatus> {
        self.deploy(name, spec, Intent::Update(mode, None)).await
    }

    /// Keeps exactly this many replicas from now on, through later updates too, and restarts none. `None` goes back
    /// to the size that its version came with. Returns once the change has begun.
    pub async fn scale_service(&self, name: &str, replicas: Option<u32>) -> Result<ServiceStatus> {
        let controller = self.parts.services.clone().recipient();
        self.perform(Scale { controller, name: self.full_name(name), replicas }).await?;
        self.await_routes(name).await?;
        self.service(name).await
    }

    pub(crate) async fn deploy(&self, name: &str, spec: ServiceSpec, intent: Intent) -> Result<ServiceStatus> {
        let (agent, replica) = self.with_context(spec.replica)?;
        let controller = self.parts.services.clone().recipient();
        let deployed = agent.perform(Deploy {
            controller,
            name: self.full_name(name),
            spec: ServiceSpec { replica, ..spec },
            intent,
        });
        let status = deployed.await?;
        self.await_routes(name).await?;
        Ok(self.shown(status))
    }

    async fn await_routes(&self, name: &str) -> Result<()> {
        ask(&self.parts.services, |reply| ServiceOrder::AwaitRoutes { name: self.full_name(name), reply }).await
    }

    fn full_name(&self, name: &str) -> String {
        names::full(name, self.account())
    }

    /// Users see their own under the names that they gave.
    fn shown(&self, status: ServiceStatus) -> ServiceStatus {
        let own = self.account().and_then(|account| names::own(&status.name, account));
        ServiceStatus { name: own.unwrap_or(&status.name).into(), ..status }
    }

    pub(crate) async fn reserve_version(&self, name: String) -> Result<u32> {
        self.perform(ReserveVersion { controller: self.parts.services.clone().recipient(), name }).await
    }

    /// Every service and pool, by name.
    pub async fn services(&self) -> Result<Vec<ServiceStatus>> {
        let all = ask(&self.parts.services, |reply| ServiceOrder::List { reply }).await?;
        Ok(all.into_iter().map(|status| self.shown(status)).collect())
    }

    /// How a service or a pool stands.
    pub async fn service(&self, name: &str) -> Result<ServiceStatus> {
        Ok(self
            .shown(ask(&self.parts.services, |reply| ServiceOrder::Get { name: self.full_name(name), reply }).await?.0))
    }

    /// How it stands now, and after each change. The stream ends once it has been taken down.
    pub fn watch_service(&self, name: &str) -> impl Stream<Item = Result<ServiceStatus>> + Send + use<> {
        let services = self.parts.services.clone();
        let name = self.full_name(name);
        let agent = self.clone();
        let changes = futures::stream::try_unfold(
            None,
            move |mut last: Option<(ServiceStatus, tokio::sync::watch::Receiver<()>)>| {
                let services = services.clone();
                let name = name.clone();
                async move {
                    loop {
                        if let Some((_, changes)) = &mut last {
                            let _ = changes.changed().await;
                        }
                        let found = ask(&services, |reply| ServiceOrder::Get { name: name.clone(), reply }).await;
                        match (found, last) {
                            (Ok(now), Some((before, _))) if now.0 == before => last = Some(now),
                            (Ok(now), Some((before, _))) if now.0.created_at != before.created_at => return Ok(None),
                            (Ok(now), _) => return Ok(Some((now.0.clone(), Some(now)))),
                            (Err(Error::UnknownService { .. }), Some((_, mut changes))) => {
                                // It closes once the port has.
                                while changes.changed().await.is_ok() {}
                                return Ok(None);
                            }
                            (Err(error), _) => return Err(error),
                        }
                    }
                }
            },
        );
        futures::TryStreamExt::map_ok(changes, move |status| agent.shown(status))
    }

    /// Waits until it has all its replicas ready, or has failed.
    pub async fn wait_service(&self, name: &str) -> Result<ServiceStatus> {
        settled(name, self.watch_service(name)).await
    }

    /// Drains one replica and ends it. Another takes its place.
    pub async fn end_replica(&self, name: &str, replica: u32) -> Result<()> {
        self.order_down(name, Some(replica), false).await?;
        self.await_routes(name).await
    }

    /// Takes a service or a pool down, and waits until its processes are gone and its port is closed.
    /// A pool with unfinished jobs is refused, unless `cancel_jobs` is set.
    pub async fn take_down(&self, name: &str, cancel_jobs: bool) -> Result<()> {
        let (_, mut changes) =
            ask(&self.parts.services, |reply| ServiceOrder::Get { name: self.full_name(name), reply }).await?;
        self.order_down(name, None, cancel_jobs).await?;
        while changes.changed().await.is_ok() {}
        // The changes also end when the agent does.
        self.services().await.map(drop)
    }

    /// Returns once the order is on disk.
    pub(crate) async fn order_down(&self, name: &str, replica: Option<u32>, cancel_jobs: bool) -> Result<()> {
        let controller = self.parts.services.clone().recipient();
        self.perform(TakeDown { controller, name: self.full_name(name), replica, cancel_jobs, by: self.user() }).await
    }
}

/// The first of these that is settled or has failed.
pub(crate) async fn settled(name: &str, changes: impl Stream<Item = Result<ServiceStatus>>) -> Result<ServiceStatus> {
    use futures::TryStreamExt;
    let is_at_rest = |status: &ServiceStatus| std::future::ready(status.settled || status.given_up);
    let found = std::pin::pin!(changes.try_filter(is_at_rest)).try_next().await?;
    found.ok_or_else(|| Error::UnknownService { name: name.into() })
}
