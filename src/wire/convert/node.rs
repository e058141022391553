//! The agent's own state, autostop and requests.

use std::time::Duration;

use super::job::same_fields;
use super::{all, amount, bytes, each, proto, word_or_default};
use crate::model::autostop::{AutostopChange, AutostopRule, AutostopStatus, Hook};
use crate::model::error::{Error, Result};
use crate::model::info::{ExecutorStatus, Info, LaneStatus, Load, RayCluster};
use crate::model::lanes::{LaneSize, LaneUse};
use crate::model::request::{Request, RequestFailure};
use crate::model::resources::{Capacity, Gpu};
use crate::model::text::OsText;
use crate::model::ticks::EventStatus;
use crate::model::time::{Timestamp, micros};
use proto::request::Failure;

same_fields! {
    Gpu { id, model, memory }
}

impl From<Info> for proto::Info {
    fn from(
        Info {
            pid,
            version,
            home,
            started_at,
            containment,
            capacity,
            load,
            executor,
            events,
            autostop,
            dashboard_url,
            ray,
            api_url,
            notices,
        }: Info,
    ) -> Self {
        Self {
            pid,
            version,
            home: bytes(home),
            started_at: started_at.as_micros(),
            containment: containment.to_string(),
            cpus: capacity.cpus.as_f64(),
            memory: capacity.memory,
            gpus: each(capacity.gpus),
            unfinished: load.unfinished,
            running: load.running,
            paused: load.paused,
            free_cpus: load.free_cpus.as_f64(),
            free_memory: load.free_memory,
            free_gpus: load.free_gpus.as_f64(),
            storage_problem: load.storage_problem,
            idle_job_workers: executor.idle_job_workers as u64,
            lanes: each(executor.lanes),
            events: each(events),
            autostop: Some(autostop.into()),
            dashboard_url,
            api_url,
            notices,
            waiting: load.waiting,
            ray: ray.map(|RayCluster { address, python }| proto::RayCluster { address, python: bytes(python) }),
        }
    }
}

impl TryFrom<proto::Info> for Info {
    type Error = Error;

    fn try_from(info: proto::Info) -> Result<Self> {
        let load = Load {
            unfinished: info.unfinished,
            running: info.running,
            waiting: info.waiting,
            paused: info.paused,
            free_cpus: amount(info.free_cpus)?,
            free_memory: info.free_memory,
            free_gpus: amount(info.free_gpus)?,
            storage_problem: info.storage_problem,
        };
        Ok(Self {
            pid: info.pid,
            version: info.version,
            home: OsText::from_bytes(info.home),
            started_at: Timestamp::from_micros(info.started_at),
            containment: info.containment.parse()?,
            capacity: Capacity { cpus: amount(info.cpus)?, memory: info.memory, gpus: each(info.gpus) },
            load,
            executor: ExecutorStatus { idle_job_workers: info.idle_job_workers as usize, lanes: all(info.lanes)? },
            events: each(info.events),
            autostop: info.autostop.unwrap_or_default().try_into()?,
            dashboard_url: info.dashboard_url,
            api_url: info.api_url,
            notices: info.notices,
            ray: info.ray.map(|ray| RayCluster { address: ray.address, python: OsText::from_bytes(ray.python) }),
        })
    }
}

impl From<LaneStatus> for proto::LaneStatus {
    fn from(LaneStatus { lane, size, using }: LaneStatus) -> Self {
        let [guaranteed, burst, queue] = [size.guaranteed, size.burst, size.queue].map(|count| count as u64);
        let [idle, busy, bursting, waiting] =
            [using.idle, using.busy, using.bursting, using.waiting].map(|count| count as u64);
        Self { lane: lane.to_string(), guaranteed, burst, queue, idle, busy, bursting, waiting }
    }
}

impl TryFrom<proto::LaneStatus> for LaneStatus {
    type Error = Error;

    fn try_from(status: proto::LaneStatus) -> Result<Self> {
        let [guaranteed, burst, queue] = [status.guaranteed, status.burst, status.queue].map(|count| count as usize);
        let [idle, busy, bursting, waiting] =
            [status.idle, status.busy, status.bursting, status.waiting].map(|count| count as usize);
        Ok(Self {
            lane: status.lane.parse()?,
            size: LaneSize { guaranteed, burst, queue },
            using: LaneUse { idle, busy, bursting, waiting },
        })
    }
}

impl From<EventStatus> for proto::EventStatus {
    fn from(EventStatus { name, interval, running, runs, last_run_at, last_error }: EventStatus) -> Self {
        Self {
            name,
            interval_us: micros(interval),
            running,
            runs,
            last_run_at: last_run_at.map(Timestamp::as_micros),
            last_error,
        }
    }
}

impl From<proto::EventStatus> for EventStatus {
    fn from(
        proto::EventStatus { name, interval_us, running, runs, last_run_at, last_error }: proto::EventStatus,
    ) -> Self {
        let (interval, last_run_at) = (Duration::from_micros(interval_us), last_run_at.map(Timestamp::from_micros));
        Self { name, interval, running, runs, last_run_at, last_error }
    }
}

impl From<AutostopRule> for proto::AutostopRule {
    fn from(AutostopRule { idle, wait_for, down, stop_command }: AutostopRule) -> Self {
        Self { idle_us: micros(idle), wait_for: Some(wait_for.to_string()), down, stop_command }
    }
}

impl TryFrom<proto::AutostopRule> for AutostopRule {
    type Error = Error;

    fn try_from(proto::AutostopRule { idle_us, wait_for, down, stop_command }: proto::AutostopRule) -> Result<Self> {
        Ok(Self { idle: Duration::from_micros(idle_us), wait_for: word_or_default(wait_for)?, down, stop_command })
    }
}

impl From<AutostopChange> for proto::AutostopChange {
    fn from(change: AutostopChange) -> Self {
        Self { rule: if let AutostopChange::Set(rule) = change { Some(rule.into()) } else { None } }
    }
}

impl TryFrom<proto::AutostopChange> for AutostopChange {
    type Error = Error;

    fn try_from(change: proto::AutostopChange) -> Result<Self> {
        change.rule.map_or(Ok(Self::Off), |rule| rule.try_into().map(Self::Set))
    }
}

impl From<Hook> for proto::Hook {
    fn from(Hook { run, events, timeout }: Hook) -> Self {
        Self { run, events: events.iter().map(ToString::to_string).collect(), timeout_us: Some(micros(timeout)) }
    }
}

impl TryFrom<proto::Hook> for Hook {
    type Error = Error;

    fn try_from(proto::Hook { run, events, timeout_us }: proto::Hook) -> Result<Self> {
        let mut hook = Self::new(run);
        if !events.is_empty() {
            hook.events = events.iter().map(|event| event.parse()).collect::<Result<_, _>>()?;
        }
        Ok(Self { timeout: timeout_us.map_or(hook.timeout, Duration::from_micros), ..hook })
    }
}

impl From<AutostopStatus> for proto::AutostopStatus {
    fn from(AutostopStatus { rule, stops_in, kept_awake_by, stopping, last_error, hooks }: AutostopStatus) -> Self {
        Self {
            rule: rule.map(Into::into),
            stops_in_us: stops_in.map(micros),
            kept_awake_by,
            stopping,
            last_error,
            hooks: each(hooks),
        }
    }
}

impl TryFrom<proto::AutostopStatus> for AutostopStatus {
    type Error = Error;

    fn try_from(status: proto::AutostopStatus) -> Result<Self> {
        let proto::AutostopStatus { rule, stops_in_us, kept_awake_by, stopping, last_error, hooks } = status;
        let (rule, stops_in) = (rule.map(TryInto::try_into).transpose()?, stops_in_us.map(Duration::from_micros));
        Ok(Self { rule, stops_in, kept_awake_by, stopping, last_error, hooks: all(hooks)? })
    }
}

impl From<Request> for proto::Request {
    fn from(request: Request) -> Self {
        Self {
            id: request.id.to_string(),
            name: request.name,
            subject: request.subject,
            lane: request.lane.to_string(),
            state: request.state.to_string(),
            failure: request.failure.map(|failure| match failure {
                RequestFailure::Failed(message) => Failure::Failed(message),
                RequestFailure::Panicked(message) => Failure::Panicked(message),
                RequestFailure::Killed(signal) => Failure::Killed(signal),
                RequestFailure::Cancelled => Failure::Cancelled(proto::Empty {}),
            }),
            pid: request.pid,
            submitted_at: request.submitted_at.as_micros(),
            started_at: request.started_at.map(Timestamp::as_micros),
            ended_at: request.ended_at.map(Timestamp::as_micros),
            value_json: None,
        }
    }
}

impl TryFrom<proto::Request> for Request {
    type Error = Error;

    fn try_from(request: proto::Request) -> Result<Self> {
        Ok(Self {
            id: request.id.parse()?,
            name: request.name,
            subject: request.subject,
            lane: request.lane.parse()?,
            state: request.state.parse()?,
            failure: request.failure.map(|failure| match failure {
                Failure::Failed(message) => RequestFailure::Failed(message),
                Failure::Panicked(message) => RequestFailure::Panicked(message),
                Failure::Killed(signal) => RequestFailure::Killed(signal),
                Failure::Cancelled(_) => RequestFailure::Cancelled,
            }),
            pid: request.pid,
            submitted_at: Timestamp::from_micros(request.submitted_at),
            started_at: request.started_at.map(Timestamp::from_micros),
            ended_at: request.ended_at.map(Timestamp::from_micros),
        })
    }
}
