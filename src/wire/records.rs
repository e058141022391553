//! The messages that say how things stand, and those that ask for them.

use super::convert::{Wire, message, values};
use super::proto;
use super::proto::request::Failure;
use super::proto::whose::Others;
use crate::agent::info::{Info, RayCluster};
use crate::autostop::AutostopStatus;
use crate::model::calls::{Listing, Page, Prune, Pruned, Submitted, Whose};
use crate::model::error::Result;
use crate::model::ids::{JobId, JobRef, RequestId};
use crate::model::info::{GpuHolder, GpuUse, LaneStatus, ProcessInfo, Stranger};
use crate::model::job::{Attempt, Counts, Job, Rank};
use crate::model::lanes::Lane;
use crate::model::oversight::{ChangeKind, JobChange};
use crate::model::range::MemberRange;
use crate::model::request::{Request, RequestFailure, RequestResult};
use crate::model::resources::Gpu;
use crate::model::summary::Summary;
use crate::model::text::OsText;
use crate::model::ticks::EventStatus;
use crate::model::usage::{DiskUse, UsageTotal};
use crate::model::user::User;
use crate::serve::model::{ReplicaStatus, ServiceStatus};
use crate::store::home::env_path;
use crate::store::logs::{LogPart, LogQuery};

message! {
    Job as Job = Self::default();
    id, member, name, kind, state, exit_code, signal, reason, command, cwd, snapshot, priority, gpus, pid, worker_pid,
    survivors, submitted_at, started_at, ended_at, retry_at, attempts, members, labels, nodes, ranks, warnings,
    values, timeout_us: timeout, rerun_of, stdin, tied, user, uid, preemptible, gpu_use, disk_bytes: usage.disk_bytes,
    cpu_time_us: usage.cpu_time, peak_memory: usage.peak_memory, logged_bytes: output_bytes.logged,
    dropped_bytes: output_bytes.dropped, uncopied_bytes: output_bytes.uncopied, changes;
    optional resources
}
message! {
    Summary as Summary = Self::default();
    id, member, name, state, reason, command, gpus, started_at, ended_at, members, submitted_at, user, uid, disk_bytes,
    values
}
message!(Attempt as Attempt = Self::default(); state, exit_code, reason, started_at, ended_at, log_offset, ranks, gpus);
message! {
    JobChange as JobChange = Self { kind: ChangeKind::Edited, user: String::new(), at: Default::default() };
    kind, user, at
}
message!(Counts as Counts = Self::default(); pending, running, succeeded, failed, cancelled, skipped);
message!(Rank as Rank = Self::default(); rank, address, gpus, exit_code);
message!(JobRef as JobRef = JobId(0).into(); id, member);
message!(MemberRange as MemberRange = Self::default(); id, first, last);
message!(Submitted as Submitted = Self { id: JobId(0), notes: Vec::new() }; id, notes);
message!(ProcessInfo as ProcessInfo = Self::default(); pid, depth, cpu_time_us: cpu_time, memory, command);
message! {
    Listing as ListRequest = Self::default();
    members_of, after, limit, user, states, name, since_us: since, last;
    optional filter
}
message!(UsageTotal as UsageTotal = Self::default(); user, name, jobs, cpu_time_us: cpu_time, gpu_time_us: gpu_time);
message!(DiskUse as DiskUse = Self::default(); logs, snapshots);
message!(Page as Page = Self::default(); jobs, next);
message!(LogQuery as LogQuery = Self::default(); offset, tail, attempt, follow);
message!(Prune as PruneRequest = Self::default(); older_than_us: older_than, snapshots, dry_run, all; with encode_home, decode_home);
message!(Pruned as Pruned = Self::default(); jobs, snapshots, snapshots_kept);
message! {
    Info as Info = Self::default();
    pid, version, home, started_at, containment, events, dashboard_url, api_url, notices, ray, gpu_use, caller,
    boot_id, api_level, storage,
    cpus: capacity.cpus, memory: capacity.memory, gpus: capacity.gpus,
    unfinished: load.unfinished, running: load.running, waiting: load.waiting, paused: load.paused,
    pause_at: load.pause_at,
    free_cpus: load.free_cpus, free_memory: load.free_memory, free_gpus: load.free_gpus,
    storage_problem: load.storage_problem, idle_job_workers: executor.idle_job_workers, lanes: executor.lanes;
    optional autostop, enforcement
}
message! {
    LaneStatus as LaneStatus = Self { lane: Lane::Long, size: Default::default(), using: Default::default() };
    lane, guaranteed: size.guaranteed, burst: size.burst, queue: size.queue,
    idle: using.idle, busy: using.busy, bursting: using.bursting, waiting: using.waiting
}
message!(Gpu as Gpu = Self::new(""); id, model, memory);
message!(GpuUse as GpuUse = Self::default(); id, holders, strangers, load, memory_used, fault);
message!(GpuHolder as GpuHolder = Self { job: JobId(0).into(), user: None, is_idle: false }; user, is_idle; optional job);
message!(Stranger as Stranger = Self::default(); pid, user, command, job);
message!(User as User = Self::default(); uid, name, is_admin);
message!(RayCluster as RayCluster = Self::default(); address, python);
message!(EventStatus as EventStatus = Self::default(); name, interval_us: interval, running, runs, last_run_at, last_error);
message! {
    AutostopStatus as AutostopStatus = Self::default();
    rule, stops_in_us: stops_in, kept_awake_by, stopping, last_error, hooks
}
message! {
    RequestResult as Request = Self { request: Request::pending(RequestId::from_random(0), "", Lane::Long), value: None };
    id: request.id, name: request.name, subject: request.subject, lane: request.lane, state: request.state,
    failure: request.failure, pid: request.pid, submitted_at: request.submitted_at, started_at: request.started_at,
    ended_at: request.ended_at, value_json: value, user: request.user, uid: request.uid
}
message! {
    ServiceStatus as ServiceStatus = Self::default();
    name, kind, state, endpoint, version, target, ready, settled, given_up, reason, replicas, balancing, created_at,
    ready_at, user, uid, scaled_to, balancer_pid;
    optional resources, scaling
}
message! {
    ReplicaStatus as ReplicaStatus = Self::default();
    id, version, state, reason, job, pid, port, used_by, launched_at, ready_at
}

values! {
    Vec<Job> as proto::JobList: |jobs| proto::JobList { jobs: jobs.encode() }, |list| Wire::decode(list.jobs);
    Vec<Summary> as proto::SummaryBatch:
        |jobs| proto::SummaryBatch { jobs: jobs.encode() }, |batch| Wire::decode(batch.jobs);
    Vec<ProcessInfo> as proto::ProcessList:
        |found| proto::ProcessList { processes: found.encode() }, |list| Wire::decode(list.processes);
    Vec<Request> as proto::RequestList:
        |all| proto::RequestList { requests: all.encode() }, |list| Wire::decode(list.requests);
    Vec<ServiceStatus> as proto::ServiceList:
        |all| proto::ServiceList { services: all.encode() }, |list| Wire::decode(list.services);
    RequestId as proto::RequestId: |id| proto::RequestId { id: id.encode() }, |wire| Wire::decode(wire.id);
    Request as proto::Request:
        |request| RequestResult { request, value: None }.encode(), |wire| Ok(RequestResult::decode(wire)?.request);
    Whose as Option<proto::Whose>:
        |whose| match whose {
            Self::Own => None,
            Self::User(name) => Some(proto::Whose { others: Some(Others::User(name)) }),
            Self::Everyone => Some(proto::Whose { others: Some(Others::Everyone(proto::Empty {})) }),
        },
        |whose| Ok(match whose.and_then(|whose| whose.others) {
            None => Self::Own,
            Some(Others::User(name)) => Self::User(name),
            Some(Others::Everyone(_)) => Self::Everyone,
        });
    RequestFailure as Failure:
        |failure| match failure {
            Self::Failed(message) => Failure::Failed(message),
            Self::Panicked(message) => Failure::Panicked(message),
            Self::Killed(signal) => Failure::Killed(signal),
            Self::Cancelled => Failure::Cancelled(proto::Empty {}),
        },
        |failure| Ok(match failure {
            Failure::Failed(message) => Self::Failed(message),
            Failure::Panicked(message) => Self::Panicked(message),
            Failure::Killed(signal) => Self::Killed(signal),
            Failure::Cancelled(_) => Self::Cancelled,
        });
    LogPart as proto::LogPart:
        |part| match part {
            Self::Bytes { offset, data } => proto::LogPart { offset, data, ended: None },
            Self::Ended(job) => proto::LogPart { ended: Some((*job).encode()), ..Default::default() },
        },
        |part| Ok(match Option::decode(part.ended)? {
            Some(job) => Self::Ended(Box::new(job)),
            None => Self::Bytes { offset: part.offset, data: part.data },
        });
}

fn encode_home(_: &mut Prune) -> proto::PruneRequest {
    proto::PruneRequest { home: env_path("HOME").map(|home| OsText::from(home).encode()), ..Default::default() }
}

/// It says who asks, and is no part of what they ask for.
fn decode_home(_: &mut proto::PruneRequest, _: &mut Prune) -> Result<()> {
    Ok(())
}
