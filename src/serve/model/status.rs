//! What is shown of a service.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Balancing, Replica, ReplicaState, Scaling, Service, ServiceKind};
use crate::model::ids::{JobId, JobRef};
use crate::model::job::Job;
use crate::model::named_enum;
use crate::model::resources::Resources;
use crate::model::time::Timestamp;

/// How the reason begins of a replica that has yet to pass its first probe.
pub const STILL_STARTING: &str = "still starting: ";

named_enum! {
    /// Where a service or a pool stands.
    #[derive(Default)]
    ServiceState, "a service's state" {
        /// No replica is ready, and some are on their way. Or its load balancer is being replaced.
        #[default]
        Starting = "starting",
        /// At least one replica is ready.
        Ready = "ready",
        /// It has scaled to no replicas.
        Idle = "idle",
        /// Its replicas kept failing, and no more are started until it is updated.
        Failed = "failed",
        /// It is being taken down.
        Stopping = "stopping",
    }
}

/// A service or a pool. It never holds environment values.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServiceStatus {
    /// Its name.
    pub name: String,
    /// Its owner, on a shared agent.
    #[serde(default)]
    pub user: Option<String>,
    /// That user's id.
    #[serde(default)]
    pub uid: Option<u32>,
    /// Which of the two it is.
    pub kind: ServiceKind,
    /// Where it stands.
    pub state: ServiceState,
    /// The load balancer's URL. A pool has none.
    pub endpoint: Option<String>,
    /// The version that its replicas have or are getting. After a failed update, the one before.
    pub version: u32,
    /// How many replicas it should have now.
    pub target: u32,
    /// How many replicas are taking requests or jobs.
    pub ready: u32,
    /// Whether it has its target of ready replicas, all of that version, and no others, and its load balancer knows.
    pub settled: bool,
    /// Whether its replicas kept failing, so that no more are started until it is updated.
    pub given_up: bool,
    /// What its user should know: why it failed, or how it is being updated.
    pub reason: Option<String>,
    /// Its replicas, and the last few that failed, oldest first.
    pub replicas: Vec<ReplicaStatus>,
    /// What each replica reserves.
    pub resources: Resources,
    /// The bounds of its size.
    pub scaling: Scaling,
    /// Which replica gets the next request.
    pub balancing: Balancing,
    /// When it was accepted.
    pub created_at: Timestamp,
    /// When it was first ready.
    pub ready_at: Option<Timestamp>,
    /// The size that it was scaled to, which updates keep.
    #[serde(default)]
    pub scaled_to: Option<u32>,
    /// Its load balancer's process.
    #[serde(default)]
    pub balancer_pid: Option<i32>,
}

/// A service's replica, or a pool's worker.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// Its number within the service.
    pub id: u32,
    /// The version that it runs.
    pub version: u32,
    /// Where it stands.
    pub state: ReplicaState,
    /// Why it waits, is not ready, or failed.
    pub reason: Option<String>,
    /// Its job, which has its log.
    pub job: Option<JobId>,
    /// Its main process, while it runs.
    pub pid: Option<i32>,
    /// The port that it listens on.
    pub port: Option<u16>,
    /// The job that is running on it, if it is a worker.
    pub used_by: Option<JobRef>,
    /// When it was launched.
    pub launched_at: Timestamp,
    /// When it was first ready.
    pub ready_at: Option<Timestamp>,
}

impl Service {
    pub fn state(&self) -> ServiceState {
        match () {
            () if self.is_closing => ServiceState::Stopping,
            () if self.serving().next().is_some() => ServiceState::Ready,
            () if self.given_up => ServiceState::Failed,
            () if self.target() == 0 => ServiceState::Idle,
            () => ServiceState::Starting,
        }
    }

    /// How long a request should wait if no replica serves. That is worth it only for one that is on its way.
    pub fn wait_for_a_replica(&self) -> Duration {
        let active = || self.active(true).chain(self.active(false));
        let only_fail = active().next().is_some() && active().all(Replica::keeps_failing);
        match self.state() {
            ServiceState::Starting if !only_fail => self.spec().start_wait,
            ServiceState::Ready => self.spec().start_wait,
            ServiceState::Idle if self.scales() => self.spec().start_wait,
            _ => Duration::ZERO,
        }
    }

    /// What a request is then told. Callers may be strangers, so it is no more than this.
    pub fn why_none_serves(&self) -> String {
        let why = match self.state() {
            ServiceState::Failed => "they kept failing",
            ServiceState::Stopping => "it is being taken down",
            ServiceState::Idle if self.scales() => "it has scaled to zero, and requests wake it",
            ServiceState::Idle => "it has been scaled to zero",
            ServiceState::Starting | ServiceState::Ready => "they are starting or failing their probes",
        };
        format!("no replica of the service {} is ready: {why}", self.name)
    }

    /// `live` gives a replica's job if it is unfinished, with its tenant if it has one.
    pub fn status(&self, live: impl Fn(JobId) -> Option<(Job, Option<JobRef>)>) -> ServiceStatus {
        let show = |replica: &Replica| {
            let (job, tenant) = replica.job.and_then(&live).unzip();
            let waits_for =
                job.as_ref().filter(|_| replica.state == ReplicaState::Pending).and_then(|job| job.reason.clone());
            let waits_for = waits_for.or_else(|| replica.put_off.clone());
            let stage = if replica.state == ReplicaState::Starting { STILL_STARTING } else { "" };
            let unready = replica.last_probe.as_ref().map(|why| format!("{stage}{why}"));
            ReplicaStatus {
                id: replica.id,
                version: replica.version,
                state: replica.state,
                reason: replica.failure.clone().or(unready).or(waits_for),
                job: replica.job,
                pid: job.and_then(|job| job.pid),
                port: replica.port,
                used_by: tenant.flatten(),
                launched_at: replica.launched_at,
                ready_at: replica.ready_at,
            }
        };
        let mut replicas: Vec<_> = self.failed.iter().chain(&self.replicas).map(show).collect();
        replicas.sort_by_key(|replica| replica.id);
        let spec = self.spec();
        let target = self.target();
        let settled = !self.is_closing && self.ready(true).count() == target && self.replicas.len() == target;
        let in_place = "there is no room for an extra replica, so they are replaced in place, one at a time";
        let going_on = self
            .failure
            .as_ref()
            .filter(|_| !self.given_up)
            .map(|why| format!("{why}; version {} goes on", self.version));
        ServiceStatus {
            name: self.name.clone(),
            user: spec.replica.owner.as_ref().map(|owner| owner.name.clone()),
            uid: spec.replica.owner.as_ref().map(|owner| owner.uid),
            kind: spec.kind,
            state: self.state(),
            endpoint: self.endpoint.map(|address| format!("http://{address}")),
            version: self.version,
            target: target as u32,
            ready: self.serving().count() as u32,
            settled,
            given_up: self.given_up,
            reason: going_on
                .or(self.failure.clone())
                .or((self.in_place && !settled).then(|| in_place.into()))
                .or(self.why_smaller()),
            replicas,
            resources: spec.replica.tasks.first().map(|task| task.resources.clone()).unwrap_or_default(),
            scaling: spec.scaling.clone(),
            balancing: spec.balancing,
            created_at: self.created_at,
            ready_at: self.ready_at,
            scaled_to: self.wanted.scaled_to(),
            balancer_pid: None,
        }
    }
}
