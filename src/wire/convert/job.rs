//! Jobs, lists of them, and their logs.

use std::time::Duration;

use super::{all, bytes, each, proto, word_or_default};
use crate::model::calls::{Listing, Page, Pruned, Submitted};
use crate::model::error::{Error, Result};
use crate::model::gang::Rank;
use crate::model::ids::JobId;
use crate::model::info::ProcessInfo;
use crate::model::job::{Attempt, Counts, Job, Usage};
use crate::model::summary::Summary;
use crate::model::text::OsText;
use crate::model::time::{Timestamp, micros};
use crate::store::logs::{LogPart, LogQuery};

/// For types whose fields are the same on both sides.
macro_rules! same_fields {
    ($($name:ident { $($field:ident),+ })+) => {$(
        impl From<$name> for proto::$name {
            fn from($name { $($field),+ }: $name) -> Self {
                Self { $($field),+ }
            }
        }

        impl From<proto::$name> for $name {
            fn from(proto::$name { $($field),+ }: proto::$name) -> Self {
                Self { $($field),+ }
            }
        }
    )+};
}
pub(super) use same_fields;

same_fields! {
    Counts { pending, running, succeeded, failed, cancelled, skipped }
    LogQuery { offset, tail, attempt, follow }
    Rank { rank, address, gpus, exit_code }
    Pruned { jobs, snapshots, snapshots_kept }
}

impl From<Job> for proto::Job {
    fn from(job: Job) -> Self {
        Self {
            id: job.id.0,
            member: job.member,
            name: job.name,
            kind: job.kind.as_str().into(),
            state: job.state.as_str().into(),
            exit_code: job.exit_code,
            signal: job.signal,
            reason: job.reason,
            command: job.command,
            cwd: bytes(job.cwd),
            snapshot: job.snapshot.map(bytes),
            priority: job.priority,
            resources: Some(job.resources.into()),
            gpus: job.gpus,
            pid: job.pid,
            worker_pid: job.worker_pid,
            survivors: job.survivors,
            submitted_at: job.submitted_at.as_micros(),
            started_at: job.started_at.map(Timestamp::as_micros),
            ended_at: job.ended_at.map(Timestamp::as_micros),
            retry_at: job.retry_at.map(Timestamp::as_micros),
            cpu_time_us: micros(job.usage.cpu_time),
            peak_memory: job.usage.peak_memory,
            attempts: each(job.attempts),
            members: job.members.map(Into::into),
            labels: job.labels.into_iter().collect(),
            nodes: job.nodes,
            ranks: each(job.ranks),
        }
    }
}

impl TryFrom<proto::Job> for Job {
    type Error = Error;

    fn try_from(job: proto::Job) -> Result<Self> {
        Ok(Self {
            id: JobId(job.id),
            member: job.member,
            name: job.name,
            kind: job.kind.parse()?,
            state: job.state.parse()?,
            exit_code: job.exit_code,
            signal: job.signal,
            reason: job.reason,
            command: job.command,
            cwd: OsText::from_bytes(job.cwd),
            snapshot: job.snapshot.map(OsText::from_bytes),
            priority: job.priority,
            resources: job.resources.unwrap_or_default().try_into()?,
            gpus: job.gpus,
            pid: job.pid,
            worker_pid: job.worker_pid,
            survivors: job.survivors,
            submitted_at: Timestamp::from_micros(job.submitted_at),
            started_at: job.started_at.map(Timestamp::from_micros),
            ended_at: job.ended_at.map(Timestamp::from_micros),
            retry_at: job.retry_at.map(Timestamp::from_micros),
            usage: Usage { cpu_time: Duration::from_micros(job.cpu_time_us), peak_memory: job.peak_memory },
            attempts: all(job.attempts)?,
            members: job.members.map(Into::into),
            labels: job.labels.into_iter().collect(),
            nodes: job.nodes,
            ranks: each(job.ranks),
        })
    }
}

impl From<Attempt> for proto::Attempt {
    fn from(Attempt { state, exit_code, reason, started_at, ended_at, log_offset, ranks, gpus }: Attempt) -> Self {
        let (started_at, ended_at) = (started_at.as_micros(), ended_at.map(Timestamp::as_micros));
        Self {
            state: state.as_str().into(),
            exit_code,
            reason,
            started_at,
            ended_at,
            log_offset,
            gpus,
            ranks: each(ranks),
        }
    }
}

impl TryFrom<proto::Attempt> for Attempt {
    type Error = Error;

    fn try_from(
        proto::Attempt { state, exit_code, reason, started_at, ended_at, log_offset, ranks, gpus }: proto::Attempt,
    ) -> Result<Self> {
        let (started_at, ended_at) = (Timestamp::from_micros(started_at), ended_at.map(Timestamp::from_micros));
        Ok(Self {
            state: state.parse()?,
            exit_code,
            reason,
            started_at,
            ended_at,
            log_offset,
            gpus,
            ranks: each(ranks),
        })
    }
}

impl From<ProcessInfo> for proto::ProcessInfo {
    fn from(ProcessInfo { pid, depth, cpu_time, memory, command }: ProcessInfo) -> Self {
        Self { pid, depth, cpu_time_us: micros(cpu_time), memory, command }
    }
}

impl From<proto::ProcessInfo> for ProcessInfo {
    fn from(proto::ProcessInfo { pid, depth, cpu_time_us, memory, command }: proto::ProcessInfo) -> Self {
        Self { pid, depth, cpu_time: Duration::from_micros(cpu_time_us), memory, command }
    }
}

impl From<Submitted> for proto::Submitted {
    fn from(Submitted { id, notes }: Submitted) -> Self {
        Self { id: id.0, notes }
    }
}

impl From<proto::Submitted> for Submitted {
    fn from(proto::Submitted { id, notes }: proto::Submitted) -> Self {
        Self { id: JobId(id), notes }
    }
}

impl From<Listing> for proto::ListRequest {
    fn from(Listing { filter, members_of, after, limit }: Listing) -> Self {
        let limit = limit.try_into().unwrap_or(u32::MAX);
        Self {
            filter: Some(filter.to_string()),
            members_of: members_of.map(|id| id.0),
            after: after.map(Into::into),
            limit,
        }
    }
}

impl TryFrom<proto::ListRequest> for Listing {
    type Error = Error;

    fn try_from(proto::ListRequest { filter, members_of, after, limit }: proto::ListRequest) -> Result<Self> {
        Ok(Self {
            filter: word_or_default(filter)?,
            members_of: members_of.map(JobId),
            after: after.map(Into::into),
            limit: limit as usize,
        })
    }
}

impl From<Page> for proto::Page {
    fn from(Page { jobs, next }: Page) -> Self {
        Self { jobs: each(jobs), next: next.map(Into::into) }
    }
}

impl TryFrom<proto::Page> for Page {
    type Error = Error;

    fn try_from(proto::Page { jobs, next }: proto::Page) -> Result<Self> {
        Ok(Self { jobs: all(jobs)?, next: next.map(Into::into) })
    }
}

impl From<Vec<Summary>> for proto::SummaryBatch {
    fn from(batch: Vec<Summary>) -> Self {
        let wire = |Summary {
                        id,
                        member,
                        name,
                        state,
                        reason,
                        command,
                        gpus,
                        started_at,
                        ended_at,
                        members,
                        submitted_at,
                    }| {
            let (started_at, ended_at) = (started_at.map(Timestamp::as_micros), ended_at.map(Timestamp::as_micros));
            let (id, state, members) = (id.0, state.as_str().into(), members.map(Into::into));
            let submitted_at = submitted_at.as_micros();
            proto::Summary {
                id,
                member,
                name,
                state,
                reason,
                command,
                gpus,
                started_at,
                ended_at,
                members,
                submitted_at,
            }
        };
        Self { jobs: batch.into_iter().map(wire).collect() }
    }
}

impl TryFrom<proto::SummaryBatch> for Vec<Summary> {
    type Error = Error;

    fn try_from(batch: proto::SummaryBatch) -> Result<Self> {
        let read = |proto::Summary {
                        id,
                        member,
                        name,
                        state,
                        reason,
                        command,
                        gpus,
                        started_at,
                        ended_at,
                        members,
                        submitted_at,
                    }| {
            let (started_at, ended_at) = (started_at.map(Timestamp::from_micros), ended_at.map(Timestamp::from_micros));
            let (id, state, members) = (JobId(id), state.parse()?, members.map(Into::into));
            let submitted_at = Timestamp::from_micros(submitted_at);
            Ok(Summary { id, member, name, state, reason, command, gpus, started_at, ended_at, members, submitted_at })
        };
        batch.jobs.into_iter().map(read).collect()
    }
}

impl From<LogPart> for proto::LogPart {
    fn from(part: LogPart) -> Self {
        match part {
            LogPart::Bytes { offset, data } => Self { offset, data, ended: None },
            LogPart::Ended(job) => Self { ended: Some((*job).into()), ..Self::default() },
        }
    }
}

impl TryFrom<proto::LogPart> for LogPart {
    type Error = Error;

    fn try_from(proto::LogPart { offset, data, ended }: proto::LogPart) -> Result<Self> {
        ended.map_or(Ok(Self::Bytes { offset, data }), |job| Ok(Self::Ended(Box::new(job.try_into()?))))
    }
}
