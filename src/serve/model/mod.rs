//! Services and pools: jobs that are meant to keep running, and how many of them there should be.
//!
//! A [`Service`] is one state machine. It takes in [`ReplicaEvent`]s about its replicas, and
//! [`advance`](Service::advance) says what must happen outside, as [`ServiceStep`]s.

pub mod admission;
mod giving_way;
pub mod names;
mod replica;
mod rollout;
mod scaling;
mod spec;
mod status;
mod succession;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::replica::{Replica, ReplicaEvent, ReplicaState};
use self::rollout::FailureRounds;
pub use self::rollout::Room;
use self::scaling::Autoscaler;
pub use self::spec::{Balancing, Probe, Scaling, ServiceKind, ServiceSpec, UpdateMode, check_name};
pub use self::status::{ReplicaStatus, STILL_STARTING, ServiceState, ServiceStatus};
use crate::model::ids::JobId;
use crate::model::job::JobState;
use crate::model::text::OsText;
use crate::model::time::{Now, Timestamp};

pub const MOST_SERVICES: usize = 256;
pub const MOST_SERVICES_OF_A_USER: usize = 32;
pub const MOST_REPLICAS: usize = 1000;

/// What a service's controller must do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceStep {
    /// Submit the replica's job unless it has one, and report how that job stands.
    Launch(u32),
    Probe(u32),
    /// Let the pool's jobs run on this worker.
    Open(JobId),
    /// Report `Drained` once the replica has no request in flight, or after this long.
    Drain(u32, Duration),
    /// End this worker once its job, if it has one, is over.
    Close(JobId),
    Cancel(JobId),
    /// Free what this ended job held, for one of [`Service::successors`] if there are any.
    HandOver(JobId),
}

/// What [`Service::advance`] needs to know of the rest of the agent.
pub trait World {
    /// Whether a replica of `version` could start, now or in place of the jobs in `instead_of`.
    fn room(&self, version: &ServiceSpec, instead_of: &[JobId]) -> Room;
    /// For a service, how many requests have come so far. For a pool, how many jobs wait.
    fn demand(&self) -> u64;
    /// Whether a request is waiting for a first replica.
    fn has_waiting_requests(&self) -> bool;
    /// The jobs of its replicas that have ended, and whose resources are still kept for it.
    fn vacated(&self) -> Vec<JobId>;
    /// Whether this job has yet to start, by the same account as `room` goes by.
    fn is_waiting(&self, job: JobId) -> bool;
    /// Whether a job is running on this worker.
    fn is_busy(&self, worker: JobId) -> bool;
    /// Whether this worker has long been idle, and holds what another user's job waits for.
    fn is_in_the_way(&self, worker: JobId) -> bool;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// Its files have been copied, and its resources chosen.
    pub spec: Arc<ServiceSpec>,
    pub snapshot: Option<OsText>,
    /// The size that it came with, while the one in `spec` is from a `scale`.
    #[serde(default)]
    pub own_scaling: Option<Scaling>,
}

/// The stored record. Clocks are not stored, and start afresh with each agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    /// Tells it from earlier services of that name.
    pub incarnation: String,
    pub created_at: Timestamp,
    pub endpoint: Option<SocketAddr>,
    /// The number of the version that its replicas should have.
    pub version: u32,
    pub wanted: Version,
    /// The last version that worked, while another is being tried.
    fallback: Option<(u32, Version)>,
    /// Whether the wanted version has had all traffic to itself.
    is_proven: bool,
    /// The highest version number that was handed out.
    pub highest_version: u32,
    mode: UpdateMode,
    /// An update has found no room for an extra replica.
    in_place: bool,
    pub replicas: Vec<Replica>,
    /// The latest that failed, oldest first.
    failed: VecDeque<Replica>,
    launched: u32,
    /// How many replicas demand calls for, spare ones aside.
    needed: u32,
    /// How many idle workers have left for other users' jobs.
    #[serde(default)]
    given_way: u32,
    strikes: FailureRounds,
    /// Why a version was given up.
    failure: Option<String>,
    given_up: bool,
    pub is_closing: bool,
    ready_at: Option<Timestamp>,
    #[serde(skip)]
    autoscaler: Autoscaler,
    #[serde(skip)]
    look_again_at: Option<Duration>,
    /// The vacated jobs that it has given up, until it hears that this is done.
    #[serde(skip)]
    handed_over: Vec<JobId>,
    /// A new replica cannot start, so any change among other jobs may matter.
    #[serde(skip)]
    pub waits_for_room: bool,
    /// The wanted version may yet be undone, so no replica starts or makes way for it.
    #[serde(skip)]
    pub is_unstored: bool,
}

impl Service {
    pub fn has_secrets(&self) -> bool {
        let versions = self.fallback.iter().map(|(_, version)| version).chain([&self.wanted]);
        versions.flat_map(|version| &version.spec.replica.tasks).any(|task| !task.secrets.is_empty())
    }

    pub fn new(name: String, incarnation: String, endpoint: Option<SocketAddr>, first: Version, now: Now) -> Self {
        Self {
            name,
            incarnation,
            created_at: now.wall,
            endpoint,
            version: 1,
            needed: first.spec.scaling.min,
            given_way: 0,
            wanted: first,
            fallback: None,
            is_proven: false,
            highest_version: 1,
            mode: UpdateMode::default(),
            in_place: false,
            replicas: Vec::new(),
            failed: VecDeque::new(),
            launched: 0,
            strikes: FailureRounds::default(),
            failure: None,
            given_up: false,
            is_closing: false,
            ready_at: None,
            autoscaler: Autoscaler::default(),
            look_again_at: None,
            handed_over: Vec::new(),
            waits_for_room: false,
            is_unstored: false,
        }
    }

    pub fn spec(&self) -> &ServiceSpec {
        &self.wanted.spec
    }

    pub fn is_pool(&self) -> bool {
        self.spec().kind == ServiceKind::Pool
    }

    /// Begins to move to a new version.
    pub fn update(&mut self, number: u32, version: Version, mode: UpdateMode) {
        self.retire_those_held_back();
        let earlier = (self.version, std::mem::replace(&mut self.wanted, version));
        if std::mem::take(&mut self.is_proven) && !self.given_up {
            self.fallback = Some(earlier);
        }
        self.version = number;
        self.highest_version = self.highest_version.max(number);
        self.mode = mode;
        self.given_way = 0;
        self.strikes = FailureRounds::default();
        self.failure = None;
        self.given_up = false;
        self.in_place = false;
        self.autoscaler = Autoscaler::default();
    }

    /// Goes back to what it wanted before an update that could not be stored.
    pub fn undo_update(&mut self, before: Self) {
        *self = Self {
            replicas: std::mem::take(&mut self.replicas),
            failed: std::mem::take(&mut self.failed),
            launched: self.launched,
            highest_version: self.highest_version,
            is_closing: self.is_closing,
            ..before
        };
    }

    /// Says whether there is such a replica. One that has failed is forgotten.
    pub fn end_replica(&mut self, id: u32) -> bool {
        let kept = self.failed.len();
        self.failed.retain(|replica| replica.id != id);
        let live = self.replicas.iter_mut().find(|replica| replica.id == id);
        live.map(Replica::retire).is_some() || self.failed.len() < kept
    }

    pub fn replica(&mut self, id: u32) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.id == id)
    }

    pub fn replica_with_job(&self, job: JobId) -> Option<u32> {
        self.replicas.iter().find(|replica| replica.job == Some(job)).map(|replica| replica.id)
    }

    pub fn learn(&mut self, id: u32, event: ReplicaEvent, now: Now) {
        if matches!(&event, ReplicaEvent::Job(job) if job.state == JobState::Lost) {
            self.strikes.pause(now);
        }
        let Some(replica) = self.replica(id) else { return };
        replica.learn(event, now);
    }

    /// Follows through on everything that has happened.
    pub fn advance(&mut self, world: &impl World, now: Now) -> Vec<ServiceStep> {
        for replica in &mut self.replicas {
            replica.check_deadline(now);
        }
        self.count_failures(now);
        let ended = self.replicas.extract_if(.., |replica| replica.state.is_final());
        self.failed.extend(ended.filter(|replica| replica.state == ReplicaState::Failed));
        self.failed.drain(..self.failed.len().saturating_sub(FAILURES_KEPT));
        self.look_again_at = None;
        self.waits_for_room = false;
        if self.is_closing {
            for replica in &mut self.replicas {
                replica.retire();
            }
        } else if !self.is_unstored {
            self.give_way(world);
            self.rescale(world, now);
            self.converge(world, now);
        }
        if self.serving().next().is_some() {
            self.ready_at.get_or_insert(now.wall);
        }
        let drain = if self.is_closing { self.spec().drain.min(DRAIN_AT_DOWN) } else { self.spec().drain };
        let mut steps = self.hand_over(world);
        steps.extend(self.replicas.iter_mut().flat_map(|replica| replica.next_steps(drain, now)));
        steps
    }

    /// When `advance` next has something to do by itself.
    pub fn next_due(&self) -> Option<Duration> {
        let replicas = self.replicas.iter().filter_map(Replica::due);
        replicas
            .chain(self.look_again_at)
            .chain(self.autoscaler.due().filter(|_| !self.is_closing && !self.is_unstored))
            .min()
    }

    /// Whether it is down, and nothing of it is left.
    pub fn is_gone(&self) -> bool {
        self.is_closing && self.replicas.is_empty()
    }

    /// Whether it keeps the machine awake.
    pub fn is_live(&self) -> bool {
        !self.given_up || !self.replicas.is_empty()
    }

    /// The copies of files that it may still start replicas from.
    pub fn snapshots(&self) -> impl Iterator<Item = &OsText> {
        self.fallback.iter().map(|(_, version)| version).chain([&self.wanted]).flat_map(|version| &version.snapshot)
    }
}

const FAILURES_KEPT: usize = 5;
/// Whoever takes a service down does not want to wait for its longest stream.
const DRAIN_AT_DOWN: Duration = Duration::from_secs(5);
