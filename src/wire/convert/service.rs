//! Services and pools.

use std::time::Duration;

use super::{all, each, proto, word_or_default};
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::time::{Timestamp, micros};
use crate::serve::model::{Probe, ReplicaStatus, Scaling, ServiceSpec, ServiceStatus};

fn port(number: u32) -> Result<u16> {
    number
        .try_into()
        .ok()
        .filter(|&port| port > 0)
        .ok_or_else(|| Error::invalid(format_args!("{number} is not a port")))
}

impl From<ServiceSpec> for proto::ServiceSpec {
    fn from(spec: ServiceSpec) -> Self {
        Self {
            kind: Some(spec.kind.to_string()),
            replica: Some(spec.replica.into()),
            scaling: Some(spec.scaling.into()),
            probe: Some(spec.probe.into()),
            fixed_port: spec.fixed_port.map(Into::into),
            balancing: Some(spec.balancing.to_string()),
            listen: spec.listen.map(|address| address.to_string()),
            drain_us: Some(micros(spec.drain)),
        }
    }
}

impl TryFrom<proto::ServiceSpec> for ServiceSpec {
    type Error = Error;

    fn try_from(spec: proto::ServiceSpec) -> Result<Self> {
        let address =
            |text: String| text.parse().map_err(|_| Error::invalid("`listen` is an address such as 0.0.0.0:8000"));
        Ok(Self {
            kind: word_or_default(spec.kind)?,
            replica: spec.replica.unwrap_or_default().try_into()?,
            scaling: spec.scaling.map(Into::into).unwrap_or_default(),
            probe: spec.probe.unwrap_or_default().into(),
            fixed_port: spec.fixed_port.map(port).transpose()?,
            balancing: word_or_default(spec.balancing)?,
            listen: spec.listen.map(address).transpose()?,
            drain: spec.drain_us.map_or(Self::default().drain, Duration::from_micros),
        })
    }
}

impl From<Scaling> for proto::Scaling {
    fn from(Scaling { min, max, spare, target_per_replica, upscale_delay, downscale_delay }: Scaling) -> Self {
        let (upscale_delay_us, downscale_delay_us) = (Some(micros(upscale_delay)), Some(micros(downscale_delay)));
        Self { min, max: Some(max), spare, target_per_replica, upscale_delay_us, downscale_delay_us }
    }
}

impl From<proto::Scaling> for Scaling {
    fn from(
        proto::Scaling { min, max, spare, target_per_replica, upscale_delay_us, downscale_delay_us }: proto::Scaling,
    ) -> Self {
        let upscale_delay = upscale_delay_us.map_or(Self::default().upscale_delay, Duration::from_micros);
        let downscale_delay = downscale_delay_us.map_or(Self::default().downscale_delay, Duration::from_micros);
        Self { min, max: max.unwrap_or(min), spare, target_per_replica, upscale_delay, downscale_delay }
    }
}

impl From<Probe> for proto::Probe {
    fn from(probe: Probe) -> Self {
        Self {
            path: Some(probe.path),
            body: probe.body,
            headers: probe.headers.into_iter().collect(),
            initial_delay_us: Some(micros(probe.initial_delay)),
            timeout_us: Some(micros(probe.timeout)),
            interval_us: Some(micros(probe.interval)),
            patience_us: probe.patience.map(micros),
        }
    }
}

impl From<proto::Probe> for Probe {
    fn from(probe: proto::Probe) -> Self {
        let usual = Self::default();
        Self {
            path: probe.path.unwrap_or(usual.path),
            body: probe.body,
            headers: probe.headers.into_iter().collect(),
            initial_delay: probe.initial_delay_us.map_or(usual.initial_delay, Duration::from_micros),
            timeout: probe.timeout_us.map_or(usual.timeout, Duration::from_micros),
            interval: probe.interval_us.map_or(usual.interval, Duration::from_micros),
            patience: probe.patience_us.map(Duration::from_micros),
        }
    }
}

impl From<ServiceStatus> for proto::ServiceStatus {
    fn from(status: ServiceStatus) -> Self {
        Self {
            name: status.name,
            kind: status.kind.to_string(),
            state: status.state.to_string(),
            endpoint: status.endpoint,
            version: status.version,
            target: status.target,
            ready: status.ready,
            settled: status.settled,
            given_up: status.given_up,
            reason: status.reason,
            replicas: each(status.replicas),
            resources: Some(status.resources.into()),
            scaling: Some(status.scaling.into()),
            balancing: status.balancing.to_string(),
            created_at: status.created_at.as_micros(),
            ready_at: status.ready_at.map(Timestamp::as_micros),
        }
    }
}

impl TryFrom<proto::ServiceStatus> for ServiceStatus {
    type Error = Error;

    fn try_from(status: proto::ServiceStatus) -> Result<Self> {
        Ok(Self {
            name: status.name,
            kind: status.kind.parse()?,
            state: status.state.parse()?,
            endpoint: status.endpoint,
            version: status.version,
            target: status.target,
            ready: status.ready,
            settled: status.settled,
            given_up: status.given_up,
            reason: status.reason,
            replicas: all(status.replicas)?,
            resources: status.resources.unwrap_or_default().try_into()?,
            scaling: status.scaling.unwrap_or_default().into(),
            balancing: status.balancing.parse()?,
            created_at: Timestamp::from_micros(status.created_at),
            ready_at: status.ready_at.map(Timestamp::from_micros),
        })
    }
}

impl From<ReplicaStatus> for proto::ReplicaStatus {
    fn from(replica: ReplicaStatus) -> Self {
        Self {
            id: replica.id,
            version: replica.version,
            state: replica.state.to_string(),
            reason: replica.reason,
            job: replica.job.map(|job| job.0),
            pid: replica.pid,
            port: replica.port.map(Into::into),
            used_by: replica.used_by.map(Into::into),
            launched_at: replica.launched_at.as_micros(),
            ready_at: replica.ready_at.map(Timestamp::as_micros),
        }
    }
}

impl TryFrom<proto::ReplicaStatus> for ReplicaStatus {
    type Error = Error;

    fn try_from(replica: proto::ReplicaStatus) -> Result<Self> {
        Ok(Self {
            id: replica.id,
            version: replica.version,
            state: replica.state.parse()?,
            reason: replica.reason,
            job: replica.job.map(JobId),
            pid: replica.pid,
            port: replica.port.map(port).transpose()?,
            used_by: replica.used_by.map(Into::into),
            launched_at: Timestamp::from_micros(replica.launched_at),
            ready_at: replica.ready_at.map(Timestamp::from_micros),
        })
    }
}
