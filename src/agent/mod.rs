//! The handle that a program embeds, and that the gRPC services call.

mod controllers;
mod disk;
mod history;
pub(crate) mod info;
mod input;
mod inspect;
mod jobs;
mod listing;
mod logs;
mod requests;
mod reruns;
mod services;
pub(crate) mod ticket;
mod upkeep;
mod users;

use std::sync::Arc;

use actix::Addr;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Semaphore, broadcast, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::disk::DiskCount;
use self::info::Info;
pub(crate) use self::jobs::with_callers_context;
pub(crate) use self::services::settled;
#[cfg(feature = "cli")]
pub(crate) use self::upkeep::ReloadOrder;
pub(crate) use self::upkeep::Reloads;
use crate::actors::allowance::Allowance;
use crate::actors::facade::{Facade, Mutation, Requester};
use crate::actors::pool::ExecutorPool;
use crate::actors::requests::Requests;
use crate::actors::store::{ReadTurns, Store};
use crate::actors::supervisor::Supervisor;
use crate::actors::ticker::Ticker;
use crate::actors::view::View;
use crate::actors::{Inspect, ask};
use crate::autostop::{Autostop, ChangeAutostop, ToOwner};
use crate::gpus::GpuWatch;
use crate::model::autostop::{AutostopChange, AutostopRule, Hook};
use crate::model::error::{Error, Result};
use crate::model::operation::{Operation, Origin};
use crate::model::plan::Row;
use crate::model::resources::Capacity;
use crate::model::time::Timestamp;
use crate::mounts::folders::Folders;
use crate::serve::controller::ServiceController;
use crate::store::Database;
use crate::store::home::Home;
use crate::store::logs::Changes;
use crate::ties::Ties;

/// A running agent. Clones are cheap, and all of them talk to the same one.
///
/// Its futures work on any executor, or on none through [`block_on`](crate::block_on). Once
/// polled, a call that changes something goes on to its end even if its future is dropped. The
/// agent runs until [`shutdown`](Self::shutdown), or until the process ends.
#[derive(Clone)]
pub struct Agent {
    pub(crate) parts: Arc<Parts>,
    pub(crate) origin: Origin,
    pub(crate) turns: ReadTurns,
}

pub(crate) struct Parts {
    pub facade: Addr<Facade>,
    pub supervisor: Addr<Supervisor>,
    pub store: Store,
    pub pool: Addr<ExecutorPool>,
    pub requests: Addr<Requests>,
    pub ticker: Addr<Ticker>,
    pub autostop: Addr<Autostop>,
    pub services: Addr<ServiceController>,
    pub gpus: Addr<GpuWatch>,
    pub capacity: watch::Receiver<Capacity>,
    pub view: Arc<View>,
    pub events: broadcast::WeakSender<Arc<Row>>,
    pub home: Home,
    pub boot: String,
    /// The name of the agent's own user.
    pub own_name: String,
    /// The parts of `info` that never change.
    pub identity: Info,
    pub ties: Addr<Ties>,
    pub folders: Folders,
    pub disk: DiskCount,
    pub changes: Changes,
    pub followers: Arc<Semaphore>,
    pub users_followers: Allowance,
    pub lifecycle: Lifecycle,
}

/// The stages of an agent's end, in order.
#[derive(Clone)]
pub struct Lifecycle {
    /// Where logs are read and the API is served, apart from the actors.
    pub api_runtime: tokio::runtime::Handle,
    pub shutdown_asked: CancellationToken,
    pub actors_stopped: CancellationToken,
    /// Set once the state directory is free.
    pub ended: watch::Receiver<Option<Result<()>>>,
    pub reloads: Arc<Reloads>,
}

impl Agent {
    /// How the agent stands.
    pub async fn info(&self) -> Result<Info> {
        // First, so that the count of free GPUs is as of the same look.
        let gpu_use = ask(&self.parts.gpus, Inspect).await?;
        Ok(Info { gpu_use, ..self.info_without_gpu_use().await? })
    }

    /// This does not wake the GPUs' driver.
    pub(crate) async fn info_without_gpu_use(&self) -> Result<Info> {
        let mut info = self.unredacted_info().await?;
        info.storage = Some(self.parts.folders.of(self.asker().map(|asker| &asker.account)).into());
        if let Some(asker) = self.asker() {
            info.caller = Some(asker.user());
            // It has root's token in it.
            info.dashboard_url = None;
            if !asker.is_admin {
                info.autostop.hooks.clear();
                info.autostop.last_error = None;
                info.autostop.rule = info.autostop.rule.map(|rule| AutostopRule { stop_command: None, ..rule });
            }
        }
        Ok(info)
    }

    async fn unredacted_info(&self) -> Result<Info> {
        let Parts { supervisor, pool, ticker, autostop, identity, .. } = &*self.parts;
        let load = ask(supervisor, Inspect);
        let pool = ask(pool, Inspect);
        let events = ask(ticker, Inspect);
        let autostop = ask(autostop, Inspect);
        let capacity = self.parts.capacity.borrow().clone();
        let not_reloaded = self.parts.lifecycle.reloads.problem.borrow().clone();
        Ok(Info {
            notices: [&identity.notices[..], &capacity.gpu_problems, not_reloaded.as_slice()].concat(),
            capacity,
            load: load.await?,
            executor: pool.await?,
            events: events.await?,
            autostop: autostop.await?,
            ..identity.clone()
        })
    }

    /// Stops or resumes the starting of jobs. Running ones go on.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        self.perform(Operation::Pause { paused, at: None }).await.map(drop)
    }

    /// Pauses the queue from this time on. Until then, only jobs that will be over by that time start.
    /// [`set_paused`](Self::set_paused) replaces it.
    pub async fn pause_at(&self, at: Timestamp) -> Result<()> {
        self.perform(Operation::Pause { paused: true, at: Some(at) }).await.map(drop)
    }

    /// Sets autostop or turns it off. `hooks`, if given, replace the present ones.
    pub async fn set_autostop(&self, change: AutostopChange, hooks: Option<Vec<Hook>>) -> Result<()> {
        self.change_autostop(Operation::Autostop { change, hooks }, None).await
    }

    /// Runs the preemption hooks and waits for them, unless hooks have run already.
    pub async fn preempted(&self) -> Result<()> {
        self.change_autostop(Operation::Preempted {}, None).await
    }

    /// Stops the agent, and waits until another could take its place. Requests are ended. Running
    /// jobs go on, and the next agent adopts them.
    pub async fn shutdown(&self) -> Result<()> {
        self.begin_shutdown();
        self.stopped().await
    }

    /// Waits until the agent has stopped. It is an error if a panic stopped it.
    pub async fn stopped(&self) -> Result<()> {
        let mut ended = self.parts.lifecycle.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::stopped()))
    }

    /// Tells the agent to stop, and returns at once.
    pub fn begin_shutdown(&self) {
        self.parts.lifecycle.reloads.end();
        self.parts.lifecycle.shutdown_asked.cancel();
    }

    /// A handle whose operations have this origin.
    pub(crate) fn on_behalf_of(&self, origin: Origin) -> Self {
        Self { parts: Arc::clone(&self.parts), origin, turns: self.turns.clone() }
    }

    /// A handle for one connection, whose reads take turns with other clients' calls.
    pub(crate) fn for_one_client(self) -> Self {
        Self { turns: ReadTurns::of_one_client(), ..self }
    }

    fn read<T: Send + 'static, F>(&self, read: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Database) -> Result<T> + Send + 'static,
    {
        self.parts.store.read_in_turn(&self.turns, read)
    }

    pub(crate) fn perform<M: Mutation>(&self, mutation: M) -> impl Future<Output = Result<M::Answer>> + use<M> {
        Requester { facade: self.parts.facade.clone(), origin: self.origin.clone() }.perform(mutation)
    }

    fn change_autostop(
        &self,
        operation: Operation,
        owner: Option<UnboundedSender<ToOwner>>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.perform(ChangeAutostop { actor: self.parts.autostop.clone().recipient(), operation, owner })
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.parts.lifecycle.shutdown_asked.is_cancelled()
    }

    pub(crate) async fn actors_stopped(&self) {
        self.parts.lifecycle.actors_stopped.cancelled().await;
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Agent").field(&self.parts.home.path()).finish()
    }
}
