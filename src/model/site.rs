//! Where a task runs. It is derived from its plan, and not stored.

use std::fmt::Debug;

use super::environment::Environment;
use super::error::Result;
use super::plan::TaskPlan;
use super::task::Programs;
use super::task_spec::TaskSpec;
use super::text::OsText;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Site<'a> {
    /// On resources of this machine, which the table reserves.
    Here,
    /// On what a host of the pool with this name has reserved.
    Pool(&'a str),
    /// On several machines, which a [`ClusterScheduler`] chooses.
    Cluster,
}

/// What places tasks on several machines. While it is connected it hands out this machine's GPUs too,
/// so a local task must claim its own from it.
pub trait ClusterScheduler: Debug + Send + Sync {
    fn is_connected(&self) -> bool;
    /// Why a task for the cluster has not been handed over yet.
    fn why_queued(&self) -> &'static str;
    /// What a task that has been handed over waits for.
    fn why_unplaced(&self, task: &TaskPlan) -> String;
    /// Turns the programs that would run here into ones that run them on each node, in `env`.
    fn spread(&self, launch: ClusterLaunch<'_>, env: Environment, snapshot: Option<&OsText>) -> Result<()>;
    /// Has the programs of a local task wait for their GPUs.
    fn claim(&self, launch: ClusterLaunch<'_>);
}

pub struct ClusterLaunch<'a> {
    pub task: &'a TaskSpec,
    pub programs: &'a mut Programs,
    pub log: &'a OsText,
}
