//! What a user asks of a service or a pool.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::MOST_REPLICAS;
use crate::model::error::{Error, at_most, require};
use crate::model::spec::{JobSpec, Layout};
use crate::model::time::{optional_seconds, seconds};
use crate::model::{limits, named_enum};

named_enum! {
    /// What replicas are kept for.
    #[derive(Default)]
    ServiceKind, "a kind of service" {
        /// They answer HTTP requests, behind a load balancer.
        #[default]
        Service = "service",
        /// They run `setup`, then hold their resources for the jobs that are submitted to the pool.
        Pool = "pool",
    }
}

named_enum! {
    /// Which replica gets the next request.
    #[derive(Default)]
    Balancing, "a load-balancing policy" {
        /// The one with the fewest requests in flight.
        #[default]
        LeastLoad = "least_load",
        /// Each in turn.
        RoundRobin = "round_robin",
    }
}

named_enum! {
    /// How a new version takes over.
    #[derive(Default)]
    UpdateMode, "an update mode" {
        /// One replica at a time. Both versions serve meanwhile.
        #[default]
        Rolling = "rolling",
        /// All at once, when every new replica is ready.
        BlueGreen = "blue_green",
    }
}

/// A service or a pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ServiceSpec {
    /// Which of the two.
    pub kind: ServiceKind,
    /// What each replica runs: one task. A service's finds its port in `HEADLET_PORT`.
    pub replica: JobSpec,
    /// How many replicas there are.
    pub scaling: Scaling,
    /// How a service's replica shows that it is ready.
    pub probe: Probe,
    /// The port that the replica listens on whatever it is told. There can then be only one.
    pub fixed_port: Option<u16>,
    /// Which replica gets the next request.
    pub balancing: Balancing,
    /// Where the load balancer listens; by default, on a free port of loopback.
    pub listen: Option<SocketAddr>,
    /// How long a replica that is being retired has to finish its requests.
    #[serde(with = "seconds", rename = "drain_seconds")]
    pub drain: Duration,
    /// How long a request waits for a first replica to start, before it gets a 503.
    #[serde(with = "seconds", rename = "start_wait_seconds")]
    pub start_wait: Duration,
    /// Whether an update goes by `scaling` even if the service has been [scaled](crate::Agent::scale_service).
    pub ends_scale: bool,
}

/// How many replicas there are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Scaling {
    /// The fewest.
    pub min: u32,
    /// The most.
    pub max: u32,
    /// How many to keep beyond those.
    pub spare: u32,
    /// For a service, the requests per second that one replica should get. A pool grows while at
    /// least this many jobs wait; by default, one.
    pub target_per_replica: Option<f64>,
    /// How long more must have been needed before they are started.
    #[serde(with = "seconds", rename = "upscale_delay_seconds")]
    pub upscale_delay: Duration,
    /// How long fewer must have been enough before the rest are ended.
    #[serde(with = "seconds", rename = "downscale_delay_seconds")]
    pub downscale_delay: Duration,
}

/// A request that a ready replica answers with a 2xx status.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Probe {
    /// Its path.
    pub path: String,
    /// With a body it is a POST, of JSON unless a header says otherwise.
    pub body: Option<String>,
    /// Its headers.
    pub headers: Vec<(String, String)>,
    /// How long a replica has to become ready, once its setup is over.
    #[serde(with = "seconds", rename = "initial_delay_seconds")]
    pub initial_delay: Duration,
    /// How long it has to answer.
    #[serde(with = "seconds", rename = "timeout_seconds")]
    pub timeout: Duration,
    /// How often a ready replica is asked.
    #[serde(with = "seconds", rename = "interval_seconds")]
    pub interval: Duration,
    /// How long one that was ready may go on failing before it is replaced; by default, 180 s.
    #[serde(with = "optional_seconds", rename = "patience_seconds")]
    pub patience: Option<Duration>,
}

impl Default for ServiceSpec {
    fn default() -> Self {
        let (kind, replica, scaling, probe, balancing) = Default::default();
        Self {
            kind,
            replica,
            scaling,
            probe,
            fixed_port: None,
            balancing,
            listen: None,
            drain: Duration::from_secs(120),
            start_wait: Duration::from_secs(60),
            ends_scale: false,
        }
    }
}

impl Default for Scaling {
    fn default() -> Self {
        let upscale_delay = Duration::from_secs(300);
        let downscale_delay = Duration::from_secs(1200);
        Self { min: 1, max: 1, spare: 0, target_per_replica: None, upscale_delay, downscale_delay }
    }
}

impl Default for Probe {
    fn default() -> Self {
        let [initial_delay, timeout, interval] = [1200, 15, 10].map(Duration::from_secs);
        Self { path: "/".into(), body: None, headers: Vec::new(), initial_delay, timeout, interval, patience: None }
    }
}

impl ServiceSpec {
    /// A service with one replica, which is ready once it answers `GET /`.
    pub fn service(replica: JobSpec) -> Self {
        Self { replica, ..Self::default() }
    }

    /// A pool with one worker. The task's `setup` prepares it, and it has no `run`.
    pub fn pool(worker: JobSpec) -> Self {
        Self { kind: ServiceKind::Pool, ..Self::service(worker) }
    }

    /// Keeps exactly this many replicas.
    pub fn replicas(mut self, count: u32) -> Self {
        self.scaling.min = count;
        self.scaling.max = count;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let Self { replica, scaling, probe, kind, .. } = self;
        require(replica.layout == Layout::Single && replica.tasks.len() == 1, || {
            format!("a {kind} runs one task, and not an array or a pipeline")
        })?;
        require(replica.tasks.iter().all(|task| task.nodes == 1), || {
            format!("a {kind}'s replicas have one node each")
        })?;
        require(replica.pool.is_none() && replica.after.is_empty() && replica.after_any.is_empty(), || {
            format!("a {kind} cannot wait for jobs or run in a pool")
        })?;
        require(replica.stdin.is_none() && !replica.tied, || {
            format!("a {kind} takes no input, and is tied to no caller")
        })?;
        match (kind, replica.tasks.iter().any(|task| task.run.is_some())) {
            (ServiceKind::Service, false) => Err(Error::invalid("the service has nothing to run; add `run`")),
            (ServiceKind::Pool, true) => {
                Err(Error::invalid("a pool has no `run`; move it to the jobs that you submit"))
            }
            _ => Ok(()),
        }?;
        let most = scaling.max.saturating_add(scaling.spare);
        at_most("the number of replicas", most as usize, MOST_REPLICAS)?;
        require(scaling.min <= scaling.max, || format!("the {kind}'s maximum size is below its minimum"))?;
        require(scaling.target_per_replica.is_none_or(|target| target.is_finite() && target > 0.0), || {
            "the target that the size follows must be a number above 0".into()
        })?;
        require(
            scaling.min == scaling.max || scaling.target_per_replica.is_some() || *kind == ServiceKind::Pool,
            || "to scale between min_replicas and max_replicas, give target_qps_per_replica".into(),
        )?;
        require(self.fixed_port.is_none() || most <= 1, || {
            format!(
                "{most} replicas cannot all listen on port {} of one machine; make `run` listen on $HEADLET_PORT and \
                 remove `ports`, or ask for one with --replicas 1",
                self.fixed_port.unwrap_or_default()
            )
        })?;
        let durations =
            [probe.initial_delay, probe.timeout, probe.interval, scaling.upscale_delay, scaling.downscale_delay];
        require(
            durations
                .iter()
                .chain(&probe.patience)
                .chain([&self.drain, &self.start_wait])
                .all(|time| *time <= limits::LONGEST_DURATION),
            || "a duration is over ten years".into(),
        )?;
        // The agent itself sends each probe.
        let size = probe.body.as_ref().map_or(0, String::len)
            + probe.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        require(replica.owner.is_none() || (probe.interval >= Duration::from_millis(100) && size <= 64 << 10), || {
            "on a shared agent, a readiness probe has an interval of 0.1 s or more, and at most 64 KiB of headers and data".into()
        })?;
        probe.validate()
    }
}

impl Probe {
    /// As in SkyPilot. A model server that is busy may answer no probe for minutes.
    pub(crate) fn patience_or_default(&self) -> Duration {
        self.patience.unwrap_or(Duration::from_secs(180))
    }

    fn validate(&self) -> Result<(), Error> {
        require(!self.interval.is_zero() && !self.timeout.is_zero(), || {
            "the readiness probe's interval and timeout must be above 0".into()
        })?;
        require(self.path.starts_with('/') && self.path.parse::<http::uri::PathAndQuery>().is_ok(), || {
            "the readiness probe's path must begin with / and hold no spaces".into()
        })?;
        self.headers.iter().try_for_each(|(name, value)| {
            let is_valid = name.parse::<http::HeaderName>().is_ok() && value.parse::<http::HeaderValue>().is_ok();
            require(is_valid, || format!("the readiness probe's header {name:?} cannot be sent over HTTP"))
        })
    }
}

pub fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    require(is_plain && name.len() <= 63 && name.starts_with(|first: char| first.is_ascii_alphanumeric()), || {
        "a service's or pool's name is up to 63 letters, digits, dots, dashes and underscores, such as my-model".into()
    })
}
