//! What the service controller receives.

use actix::Message;
use tokio::sync::watch;

use crate::actors::Reply;
use crate::serve::model::{ServiceSpec, ServiceStatus, UpdateMode, Version};

/// Each change is answered once it is on disk.
#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum ServiceOrder {
    /// Says whether `Deploy` would be accepted, before files are copied for it.
    Check {
        name: String,
        spec: Box<ServiceSpec>,
        intent: Intent,
        reply: Reply<()>,
    },
    Deploy {
        name: String,
        version: Version,
        intent: Intent,
        reply: Reply<ServiceStatus>,
    },
    /// Sets aside the next version's number.
    ReserveVersion {
        name: String,
        reply: Reply<u32>,
    },
    /// The version that its replicas should have.
    Wanted {
        name: String,
        reply: Reply<Version>,
    },
    Scale {
        name: String,
        /// The version that was found to fit at this size.
        checked: Version,
        replicas: Option<u32>,
        reply: Reply<()>,
    },
    EndReplica {
        name: String,
        replica: u32,
        reply: Reply<()>,
    },
    Down {
        name: String,
        reply: Reply<()>,
    },
    /// Answered once its load balancer has heard of every change so far.
    AwaitRoutes {
        name: String,
        reply: Reply<()>,
    },
    List {
        reply: Reply<Vec<ServiceStatus>>,
    },
    /// The receiver is told of each change, and closes once the service is gone.
    Get {
        name: String,
        reply: Reply<(ServiceStatus, watch::Receiver<()>)>,
    },
    /// The spec of a pool's present version.
    Pool {
        name: String,
        reply: Reply<Version>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Create,
    /// With a number that was set aside, or else the next.
    Update(UpdateMode, Option<u32>),
}
