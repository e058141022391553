//! Standing in for SkyPilot's skylet: an adapter over the same actors, which know nothing of it.
//!
//! ```text
//! SkyPilot ── gRPC ── rpc ──┐             ┌─ bridge ──── a native job ── keeper ── Ray driver
//!                           ├── jobs.db ──┤
//! SkyPilot ── SSH ─ Python ─┘             └───────────────────────────────┴──────────┘
//! ```
//!
//! A job's row in `jobs.db` is the authority on its id and state, because Python writes it too. The
//! bridge gives each queued row a native job, whose process is a keeper.

mod autostop;
mod bridge;
mod files;
pub mod keeper;
mod model;
pub mod node;
pub mod pickle;
mod processes;
pub mod rpc;
pub mod takeover;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

pub use self::autostop::{preempted, stop_command};
pub use self::bridge::{KeeperRecipe, LABEL};
pub use self::files::open_shared;
use self::files::{ConfigDb, JobsDb};
use self::node::Node;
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
    /// The receiver hears why the node must be handed back, if it comes to that.
    pub fn start(
        agent: &Agent,
        node: Node,
        keeper: KeeperRecipe,
        listeners: Vec<std::net::TcpListener>,
    ) -> Result<(Self, mpsc::Receiver<String>)> {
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
        let (hand_back, handed_back) = mpsc::channel(1);
        skylet.node.clear_teardown_claim();
        agent.spawn_controller(bridge::run(skylet.clone(), inbox, keeper, hand_back));
        agent.spawn_controller(autostop::run(skylet.clone()));
        agent.spawn_controller(rpc::serve(skylet.clone(), listeners));
        Ok((skylet, handed_back))
    }

    /// Runs `work`, which may wait for the disk or for Python, off the API thread.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        let skylet = self.clone();
        spawn_blocking(move || work(&skylet)).await?
    }
}
