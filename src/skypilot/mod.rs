//! Standing in for SkyPilot's skylet: an adapter over the same actors, which know nothing of it.
//!
//! ```text
//! SkyPilot ── gRPC ── rpc ──┐             ┌─ bridge ── a headlet job ── keeper ─┬─ the job's shells
//!                           ├── jobs.db ──┤                                     └─ Ray's driver
//! SkyPilot ── SSH ─ Python ─┘             └─ keepers and drivers
//! ```
//!
//! A job's row in `jobs.db` is the authority on its id and state, because Python writes it too. The
//! bridge gives each queued row a headlet job, whose process is a keeper. A *native* job is one that
//! its keeper runs itself.

mod autostop;
mod bridge;
pub mod controller;
mod files;
pub mod hook;
pub mod keeper;
pub mod model;
pub mod native;
pub mod node;
pub mod pickle;
mod placement;
mod processes;
pub mod raylet;
pub mod restart;
pub mod rpc;
pub mod takeover;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;

pub use self::autostop::{preempted, stop_command};
pub use self::files::open_shared;
use self::files::{ConfigDb, JobsDb};
use self::node::Node;
pub use self::placement::{KeeperRecipe, LABEL};
pub use self::processes::JOB_VARIABLE;
use crate::agent::Agent;
use crate::model::error::Result;
use crate::model::operation::Channel;

/// After a failure that may pass, such as a full disk.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What the adapter's parts share.
#[derive(Clone)]
pub struct Skylet {
    agent: Agent,
    node: Arc<Node>,
    jobs: Arc<JobsDb>,
    config: Arc<ConfigDb>,
    bridge: bridge::Bridge,
}

impl Skylet {
    pub fn start(
        agent: &Agent,
        node: Node,
        keeper: KeeperRecipe,
        listeners: Vec<std::net::TcpListener>,
    ) -> Result<Self> {
        let jobs = JobsDb::create(&node)?;
        let config = ConfigDb::create(&node)?;
        let (bridge, inbox) = bridge::Bridge::new();
        let skylet = Self {
            agent: agent.on_behalf_of(Channel::Adapter.into()),
            node: node.into(),
            jobs: jobs.into(),
            config: config.into(),
            bridge,
        };
        skylet.node.clear_teardown_claim();
        agent.spawn_controller(bridge::run(skylet.clone(), inbox, placement::Placer::new(keeper)));
        agent.spawn_controller(autostop::run(skylet.clone()));
        agent.spawn_controller(rpc::serve(skylet.clone(), listeners));
        Ok(skylet)
    }

    /// Runs `work`, which may wait for the disk or for Python, off the API thread.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        let skylet = self.clone();
        spawn_blocking(move || work(&skylet)).await?
    }
}
