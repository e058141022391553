//! The handle that a program embeds, and that the gRPC services call.

mod controllers;
mod inspect;
mod jobs;
mod logs;
mod prune;
mod requests;
mod services;
pub(crate) mod ticket;

use std::sync::Arc;

use actix::Addr;
use tokio::sync::{Semaphore, broadcast, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::jobs::with_callers_context;
pub(crate) use self::services::settled;
use crate::actors::facade::{Command, Facade};
use crate::actors::pool::ExecutorPool;
use crate::actors::requests::Requests;
use crate::actors::store::Store;
use crate::actors::supervisor::Supervisor;
use crate::actors::ticker::Ticker;
use crate::actors::view::View;
use crate::actors::{Inspect, ask};
use crate::autostop::{Autostop, AutostopOrder};
use crate::model::autostop::{AutostopChange, Hook};
use crate::model::error::{Error, Result};
use crate::model::info::Info;
use crate::model::plan::Row;
use crate::serve::controller::ServiceController;
use crate::store::home::Home;
use crate::store::logs::Changes;

/// A running agent. Clones are cheap, and all of them talk to the same one.
///
/// Its futures work on any executor, or on none through [`block_on`](crate::block_on). Once
/// polled, a call that changes something goes on to its end even if its future is dropped. The
/// agent runs until [`shutdown`](Self::shutdown), or until the process ends.
#[derive(Clone)]
pub struct Agent(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub facade: Addr<Facade>,
    pub supervisor: Addr<Supervisor>,
    pub store: Addr<Store>,
    pub pool: Addr<ExecutorPool>,
    pub requests: Addr<Requests>,
    pub ticker: Addr<Ticker>,
    pub autostop: Addr<Autostop>,
    pub services: Addr<ServiceController>,
    pub view: Arc<View>,
    pub events: broadcast::WeakSender<Arc<Row>>,
    pub home: Home,
    pub boot: String,
    /// The parts of `info` that never change.
    pub identity: Info,
    pub changes: Changes,
    pub followers: Arc<Semaphore>,
    pub life: Life,
}

/// The stages of an agent's end, in order.
#[derive(Clone)]
pub(crate) struct Life {
    /// Where logs are read and the API is served, apart from the actors.
    pub edge: tokio::runtime::Handle,
    pub shutdown_asked: CancellationToken,
    pub actors_stopped: CancellationToken,
    /// Set once the state directory is free.
    pub ended: watch::Receiver<Option<Result<()>>>,
}

impl Agent {
    /// How the agent stands.
    pub async fn info(&self) -> Result<Info> {
        let Parts { supervisor, pool, ticker, autostop, identity, .. } = &*self.0;
        let (load, pool, events, autostop) =
            (ask(supervisor, Inspect), ask(pool, Inspect), ask(ticker, Inspect), ask(autostop, Inspect));
        Ok(Info {
            load: load.await?,
            executor: pool.await?,
            events: events.await?,
            autostop: autostop.await?,
            ..identity.clone()
        })
    }

    /// Stops or resumes the starting of jobs. Running ones go on.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        ask(&self.0.facade, |reply| Command::Pause { paused, reply }).await
    }

    /// Sets autostop or turns it off. `hooks`, if given, replace the present ones.
    pub async fn set_autostop(&self, change: AutostopChange, hooks: Option<Vec<Hook>>) -> Result<()> {
        ask(&self.0.facade, |reply| Command::SetAutostop { change, hooks, reply }).await
    }

    /// Runs the preemption hooks and waits for them, unless hooks have run already.
    pub async fn preempted(&self) -> Result<()> {
        ask(&self.0.autostop, |reply| AutostopOrder::Preempted { reply }).await
    }

    /// Stops the agent, and waits until another could take its place. Requests are ended. Running
    /// jobs go on, and the next agent adopts them.
    pub async fn shutdown(&self) -> Result<()> {
        self.begin_shutdown();
        self.stopped().await
    }

    /// Waits until the agent has stopped. It is an error if a panic stopped it.
    pub async fn stopped(&self) -> Result<()> {
        let mut ended = self.0.life.ended.clone();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::stopped()))
    }

    /// Tells the agent to stop, and returns at once.
    pub fn begin_shutdown(&self) {
        self.0.life.shutdown_asked.cancel();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.life.shutdown_asked.is_cancelled()
    }

    pub(crate) async fn actors_stopped(&self) {
        self.0.life.actors_stopped.cancelled().await;
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Agent").field(&self.0.home.path()).finish()
    }
}
