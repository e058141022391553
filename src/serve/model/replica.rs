//! One replica's life, from its launch to its end.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Probe, Service, ServiceKind, ServiceSpec, ServiceStep};
use crate::model::ids::JobId;
use crate::model::job::{Job, JobState, SERVICE_LABEL};
use crate::model::named_enum;
use crate::model::spec::JobSpec;
use crate::model::task_spec::{Command, RetryPolicy};
use crate::model::time::{Now, Timestamp, brief};
use crate::model::units::MIB;

/// A replica never ends, so neither would its log's growth.
const DEFAULT_LOG_LIMIT: u64 = 100 * MIB;

/// A replica that is not ready is asked sooner the shorter it has been so, between these.
const EAGER_PROBES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
/// A probe can fail for this long before the replica's crash is heard of.
const NEWS_OF_A_CRASH: Duration = Duration::from_secs(1);
/// The pause before a step that was put off is taken again.
const PUT_OFF_FOR: Duration = Duration::from_secs(1);

named_enum! {
    /// Where a replica stands.
    #[derive(Default)]
    ReplicaState, "a replica's state" {
        /// Waiting for its resources.
        #[default]
        Pending = "pending",
        /// Running its setup.
        SettingUp = "setting_up",
        /// Running, and not ready yet.
        Starting = "starting",
        /// Taking requests, or jobs.
        Ready = "ready",
        /// It was ready, and has failed its last probe.
        NotReady = "not_ready",
        /// Finishing its requests, or its job.
        Draining = "draining",
        /// Its processes are being ended.
        Stopping = "stopping",
        /// It was no longer needed, and is gone.
        Stopped = "stopped",
        /// It died or stopped answering, and is gone.
        Failed = "failed",
    }
}

impl ReplicaState {
    /// Whether its processes are gone.
    pub fn is_final(self) -> bool {
        self >= Self::Stopped
    }

    /// Whether it is neither gone nor on its way out.
    pub(crate) fn is_active(self) -> bool {
        self < Self::Draining
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum ReplicaEvent {
    Submitted(JobId),
    /// How its job stands.
    Job(Box<Job>),
    /// It has no job, and will get none.
    CannotRun(String),
    /// Its launch or its probe met a lack of the agent's own, which says nothing against it.
    LaunchPutOff(String),
    ProbePutOff,
    Probed(Result<(), String>),
    Drained,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub id: u32,
    pub version: u32,
    /// `None` for a pool's worker.
    pub probe: Option<Arc<Probe>>,
    pub port: Option<u16>,
    pub job: Option<JobId>,
    pub state: ReplicaState,
    pub launched_at: Timestamp,
    pub ready_at: Option<Timestamp>,
    /// Why it is being ended, if that is its own fault.
    pub failure: Option<String>,
    /// Whether that has been held against its version.
    pub(super) is_counted: bool,
    #[serde(skip)]
    pub(super) last_probe: Option<String>,
    /// Why it has no job yet.
    #[serde(skip)]
    pub(super) put_off: Option<String>,
    #[serde(skip)]
    clocks: Clocks,
}

/// What this agent has done about the replica, and is waiting for.
#[derive(Debug, Clone, Default, PartialEq)]
struct Clocks {
    is_followed: bool,
    launch_at: Duration,
    /// The last step that a state called for. A drain is asked for again when its limit changes.
    attended: Option<ServiceStep>,
    /// When it began to start, or to fail its probes.
    unready_since: Option<Duration>,
    is_probing: bool,
    probe_at: Duration,
}

impl Replica {
    pub(super) fn new(id: u32, version: u32, spec: &ServiceSpec, now: Now) -> Self {
        let probe = (spec.kind == ServiceKind::Service).then(|| spec.probe.clone().into());
        Self { id, version, probe, launched_at: now.wall, ..Self::default() }
    }

    pub(super) fn retire(&mut self) {
        self.state = match self.state {
            ReplicaState::Ready | ReplicaState::NotReady => ReplicaState::Draining,
            state => state.max(if state.is_active() { ReplicaState::Stopping } else { state }),
        };
    }

    fn fail(&mut self, why: String) {
        if self.state.is_active() {
            self.state = ReplicaState::Stopping;
            self.failure = Some(why);
        }
    }

    fn end(&mut self, why: String) {
        self.fail(why);
        self.state = if self.failure.is_some() { ReplicaState::Failed } else { ReplicaState::Stopped };
    }

    fn become_ready(&mut self, now: Now) {
        self.state = ReplicaState::Ready;
        self.clocks.unready_since = None;
        self.ready_at.get_or_insert(now.wall);
    }

    pub(super) fn learn(&mut self, event: ReplicaEvent, now: Now) {
        match event {
            ReplicaEvent::Submitted(job) => self.job = Some(job),
            ReplicaEvent::Job(job) => self.follow(&job, now),
            ReplicaEvent::CannotRun(why) => self.end(why),
            ReplicaEvent::LaunchPutOff(why) => {
                self.put_off = Some(why);
                self.clocks.is_followed = false;
                self.clocks.launch_at = now.uptime + PUT_OFF_FOR;
            }
            ReplicaEvent::ProbePutOff => {
                self.clocks.unready_since = None;
                self.clocks.is_probing = false;
                self.clocks.probe_at = now.uptime + PUT_OFF_FOR;
            }
            ReplicaEvent::Probed(answer) => self.hear(answer, now),
            ReplicaEvent::Drained if self.state == ReplicaState::Draining => self.state = ReplicaState::Stopping,
            ReplicaEvent::Drained => {}
        }
    }

    fn follow(&mut self, job: &Job, now: Now) {
        self.job = Some(job.id);
        self.put_off = None;
        // The machine or its worker was stopped, which says nothing against its version.
        self.is_counted |= job.state == JobState::Lost && self.failure.is_none();
        match job.state {
            JobState::Pending => {}
            JobState::SettingUp => self.state = self.state.max(ReplicaState::SettingUp),
            JobState::Running if self.state >= ReplicaState::Starting => {}
            JobState::Running if self.probe.is_none() => self.become_ready(now),
            JobState::Running => self.state = ReplicaState::Starting,
            // Someone has cancelled its job, which says nothing against it.
            JobState::Cancelling => self.state = self.state.max(ReplicaState::Stopping),
            JobState::Cancelled => {
                self.state = self.state.max(ReplicaState::Stopping);
                self.end(String::new());
            }
            _ => self
                .end(job.reason.clone().unwrap_or_else(|| "exited with code 0, but is meant to keep running".into())),
        }
    }

    fn hear(&mut self, answer: Result<(), String>, now: Now) {
        let Some(interval) = self.probed_by().map(|probe| probe.interval) else { return };
        let pause = match &answer {
            Ok(()) => {
                self.become_ready(now);
                interval
            }
            Err(_) => {
                self.state = if self.ready_at.is_some() { ReplicaState::NotReady } else { self.state };
                let so_far = now.uptime - *self.clocks.unready_since.get_or_insert(now.uptime);
                (so_far / 8).clamp(EAGER_PROBES.0, EAGER_PROBES.1).min(interval)
            }
        };
        self.clocks.is_probing = false;
        self.clocks.probe_at = now.uptime + pause;
        self.last_probe = answer.err();
    }

    fn probed_by(&self) -> Option<&Probe> {
        self.probe.as_deref().filter(|_| self.state >= ReplicaState::Starting && self.state.is_active())
    }

    /// Whether it fails its probes, and not because it has just crashed and will be replaced.
    pub(super) fn keeps_failing(&self) -> bool {
        let Clocks { unready_since, probe_at, .. } = self.clocks;
        self.state == ReplicaState::NotReady && unready_since.is_none_or(|since| probe_at >= since + NEWS_OF_A_CRASH)
    }

    /// How long it may be unready.
    fn allowance(&self) -> Option<Duration> {
        let probe = self.probed_by()?;
        Some(if self.ready_at.is_some() { probe.patience_or_default() } else { probe.initial_delay })
    }

    /// Only a probe that has failed can be held against it.
    fn deadline(&self) -> Option<Duration> {
        Some(self.clocks.unready_since.filter(|_| self.last_probe.is_some())? + self.allowance()?)
    }

    pub(super) fn check_deadline(&mut self, now: Now) {
        if let (Some(allowance), true) = (self.allowance(), self.deadline().is_some_and(|due| due <= now.uptime)) {
            let what = if self.ready_at.is_some() { "failed its probes for" } else { "was not ready within" };
            self.fail(format!("{what} {}: {}", brief(allowance), self.last_probe.as_deref().unwrap_or_default()));
        }
    }

    pub(super) fn due(&self) -> Option<Duration> {
        let probe = self.probed_by().filter(|_| !self.clocks.is_probing).map(|_| self.clocks.probe_at);
        let launch = Some(self.clocks.launch_at).filter(|_| !self.clocks.is_followed);
        probe.into_iter().chain(self.deadline()).chain(launch).min()
    }

    /// Each step is taken once by each agent, so all of them must be safe to repeat.
    pub(super) fn next_steps(&mut self, drain: Duration, now: Now) -> Vec<ServiceStep> {
        let mut steps = Vec::new();
        let is_due = self.clocks.launch_at <= now.uptime || !self.state.is_active();
        if is_due && !std::mem::replace(&mut self.clocks.is_followed, true) {
            steps.push(ServiceStep::Launch(self.id));
        }
        if self.probed_by().is_some() && !self.clocks.is_probing && self.clocks.probe_at <= now.uptime {
            self.clocks.is_probing = true;
            steps.push(ServiceStep::Probe(self.id));
        }
        let called_for = self.job.and_then(|job| match (self.state, self.probe.is_some()) {
            (ReplicaState::Ready, false) => Some(ServiceStep::Open(job)),
            (ReplicaState::Draining, false) => Some(ServiceStep::Close(job)),
            (ReplicaState::Draining, true) => Some(ServiceStep::Drain(self.id, drain)),
            (ReplicaState::Stopping, _) => Some(ServiceStep::Cancel(job)),
            _ => None,
        });
        steps.extend(called_for.filter(|&step| self.clocks.attended.replace(step) != Some(step)));
        steps
    }
}

impl Service {
    /// Names the replica's job, so that a launch that is repeated after a crash makes no second one.
    pub fn key_of(&self, replica: &Replica) -> String {
        format!("headlet.service/{}/{}", self.incarnation, replica.id)
    }

    /// The job for a replica, unless its version is no longer the one that is wanted.
    pub fn job_for(&self, replica: &Replica) -> Option<JobSpec> {
        let spec = Some(self.spec()).filter(|_| replica.version == self.version && replica.state.is_active())?;
        let name = super::names::short(&self.name);
        let id = replica.id.to_string();
        let mut job = spec.replica.clone().name(format!("{name}-{id}")).idempotency_key(self.key_of(replica));
        job = job.env("HEADLET_SERVICE", name).env("HEADLET_REPLICA_ID", &id).env("SKYPILOT_SERVE_REPLICA_ID", &id);
        job = replica.port.iter().fold(job, |job, port| job.env("HEADLET_PORT", port.to_string()));
        job.labels.insert(SERVICE_LABEL.into(), self.name.clone());
        job.controller.is_endless = true;
        Some(job.each_task(|task| {
            task.retry = RetryPolicy::default();
            task.log_limit.get_or_insert(DEFAULT_LOG_LIMIT);
            task.run.get_or_insert_with(|| Command::Argv(vec!["sleep".into(), i32::MAX.to_string().into()]));
        }))
    }
}
