//! A job agent for a cluster's head node or a shared GPU machine.
//!
//! A finished job leaves no process behind, an acknowledged job is never lost or run twice, and an
//! idle agent costs next to nothing.
//!
//! ```no_run
//! use headlet::{Agent, JobSpec, LogQuery};
//!
//! fn main() -> headlet::Result<()> {
//!     headlet::init(); // lets this program serve as its own workers
//!     let agent = Agent::builder().home("/tmp/my-agent").start()?;
//!     headlet::block_on(async {
//!         let id = agent.submit(JobSpec::shell("echo hello")).await?.id;
//!         let output = agent.log(id, LogQuery::following()).collect_bytes().await?;
//!         assert_eq!(output, b"hello\n");
//!         agent.shutdown().await
//!     })
//! }
//! ```
//!
//! # Ordering
//!
//! Nothing is acknowledged, started or shown before it is on disk. A job turns final, and its
//! resources go to the next one, only after its last process has ended, so whoever sees a final
//! state can read the whole log.

// Only rustdoc sees the API without `internal`.
#![cfg_attr(doc, warn(missing_docs))]
#![cfg_attr(not(test), warn(clippy::unwrap_used))]
#![cfg_attr(
    not(all(feature = "skypilot", feature = "dashboard")),
    allow(dead_code, reason = "some helpers serve only the optional parts")
)]

#[cfg(not(target_os = "linux"))]
compile_error!("headlet runs on Linux only: it is built on subreapers, pidfds and /proc");

mod actors;
mod agent;
mod autostop;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod client;
mod containers;
mod fit;
#[doc(hidden)]
pub mod fuzzing;
mod gpus;
mod model;
mod mounts;
mod process;
mod ray;
mod runtime;
mod serve;
mod services;
mod sharing;
#[cfg(feature = "skypilot")]
mod skypilot;
mod snapshot;
mod store;
mod taskfile;
mod ties;
mod wire;

pub use crate::actors::facade::policy::Policy;
pub use crate::agent::Agent;
pub use crate::agent::info::{Containment, Info, RayCluster};
pub use crate::agent::ticket::Ticket;
pub use crate::autostop::AutostopStatus;
pub use crate::client::{Client, Remote};
pub use crate::containers::ContainerEngine;
pub use crate::model::ParseError;
pub use crate::model::array::ArraySpec;
pub use crate::model::autostop::{AutostopChange, AutostopRule, Hook, HookEvent, WaitFor};
pub use crate::model::calls::{Filter, Listing, Page, Prune, Pruned, Submitted, Whose};
pub use crate::model::edit::{Dependencies, Edit};
pub use crate::model::enforcement::Enforcement;
pub use crate::model::environment::Environment;
pub use crate::model::error::{Error, Result};
pub use crate::model::ids::{JobId, JobRef, RequestId};
pub use crate::model::info::{ExecutorStatus, GpuHolder, GpuUse, LaneStatus, Load, ProcessInfo, Stranger};
pub use crate::model::input::{Input, Screen, Stdin, WindowSize};
pub use crate::model::job::Rank;
pub use crate::model::job::{Attempt, Counts, Job, JobKind, JobState, OutputBytes, Usage};
pub use crate::model::lanes::{Lane, LaneSize, LaneUse, Profile};
pub use crate::model::operation::{Operation, OperationName};
pub use crate::model::oversight::{ChangeKind, JobChange};
pub use crate::model::range::MemberRange;
pub use crate::model::request::{Request, RequestFailure, RequestState};
pub use crate::model::rerun::Rerun;
pub use crate::model::resources::{Capacity, Gpu, GpuRequest, Resources};
pub use crate::model::spec::{JobSpec, Layout};
pub use crate::model::storage::{Storage, StorageMode};
pub use crate::model::summary::Summary;
pub use crate::model::sweep::Axis;
pub use crate::model::task_spec::{Command, KillMode, Leftovers, Mount, RetryPolicy, TaskSpec, Workdir};
pub use crate::model::text::OsText;
pub use crate::model::ticks::EventStatus;
pub use crate::model::time::Timestamp;
pub use crate::model::units::Amount;
pub use crate::model::usage::{DiskUse, UsageTotal};
pub use crate::model::user::User;
pub use crate::model::warning::Warning;
pub use crate::process::handlers::Handlers;
pub use crate::runtime::settings::Settings;
pub use crate::runtime::{AgentBuilder, Event, init, init_with};
pub use crate::serve::model::{
    Balancing, Probe, ReplicaState, ReplicaStatus, Scaling, ServiceKind, ServiceSpec, ServiceState, ServiceStatus,
    UpdateMode,
};
pub use crate::store::logs::{Log, LogPart, LogQuery};
pub use crate::taskfile::{TaskFile, TaskFileOptions};

/// Waits for a future on this thread, for programs that have no async runtime.
pub fn block_on<F: Future>(future: F) -> F::Output {
    futures::executor::block_on(future)
}

/// For this crate's own tests. It may change in any release.
#[cfg(not(doc))]
#[doc(hidden)]
pub mod internal {
    pub mod actors {
        pub use crate::actors::*;
    }
    pub mod model {
        pub use crate::model::*;
    }
    pub mod serve {
        pub use crate::serve::*;
    }
    pub use crate::agent::Lifecycle;
    pub use crate::client::connection::{Connection, origin};
    pub use crate::process::lease::HeldLease;
    pub use crate::process::record::Record;
    pub use crate::process::{clock, protocol};
    pub use crate::ray::Ray;
    pub use crate::ray::gang::RayLink;
    pub use crate::runtime::assembly;
    #[cfg(feature = "skypilot")]
    pub use crate::skypilot::rpc::proto as skypilot;
    pub use crate::store::crash::POINTS as CRASH_POINTS;
    pub use crate::store::home::Home;
    pub use crate::store::{Database, Recovered};
    pub use crate::wire::{Wire, proto};
}
