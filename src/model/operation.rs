//! Each way of changing something: its name, what an admin policy sees of it, and what it does to the table.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::autostop::{AutostopChange, AutostopRule, Hook};
use super::environment::Environment;
use super::error::{Error, Result, require};
use super::ids::{JobId, JobRef, RequestId};
use super::launch::PoolVariables;
use super::plan::{Cancel, Hold};
use super::range::MemberRange;
use super::spec::JobSpec;
use super::table::Table;
use super::time::{Now, Timestamp, optional_seconds, seconds};
use super::user::{Asker, User};
use super::{limits, named_enum};

named_enum! {
    /// The stable names of built-in operations, as they appear in logs and request lists.
    OperationName, "an operation" {
        /// Accepting a job, new or rerun.
        JobsLaunch = "jobs.launch",
        /// Cancelling jobs.
        JobsCancel = "jobs.cancel",
        /// Changing a job's priority.
        JobsPriority = "jobs.priority",
        /// Copying a job's files.
        JobsSnapshot = "jobs.snapshot",
        /// Running a task's `event_callback`.
        JobsCallback = "jobs.callback",
        /// Running the clean-up of a job whose worker died.
        JobsCleanup = "jobs.cleanup",
        /// Asking the Ray cluster what it has.
        RaySurvey = "ray.survey",
        /// Removing old jobs.
        JobsPrune = "jobs.prune",
        /// Pausing or resuming the queue.
        QueuePause = "queue.pause",
        /// Never sent: a policy sees each version of a service or a pool as the `jobs.launch` of its replica.
        ServeUp = "serve.up",
        /// Taking one down, or one of its replicas.
        ServeDown = "serve.down",
        /// Calling a named handler.
        RequestsSubmit = "requests.submit",
        /// Changing autostop.
        AutostopSet = "autostop.set",
        /// Running a lifecycle hook.
        AutostopHook = "autostop.hook",
        /// Running the stop command.
        AutostopStop = "autostop.stop",
        /// Asking the admin policy's program.
        PolicyReview = "policy.review",
        /// Running the heartbeat command.
        Heartbeat = "agent.heartbeat",
        /// Cancelling a request.
        RequestsCancel = "requests.cancel",
        /// Running the preemption hooks.
        AutostopPreempted = "autostop.preempted",
        /// Following a rule that is kept elsewhere, or no longer.
        AutostopDelegate = "autostop.delegate",
        /// Setting the number of a service's next version aside.
        ServeReserve = "serve.reserve",
        /// Starting a replica or a pool's worker.
        ServeReplica = "serve.replica",
        /// Ending a job that a controller no longer needs.
        JobsRetire = "jobs.retire",
        /// Opening a pool's worker to jobs, or closing it.
        JobsHost = "jobs.host",
        /// Letting a held job start.
        JobsRelease = "jobs.release",
        /// Giving a pool's variables to its jobs.
        JobsVariables = "jobs.variables",
        /// Looking at a user's files, or deleting their snapshots, as that user.
        JobsFiles = "jobs.files",
        /// Holding a job back, or letting it go.
        JobsHold = "jobs.hold",
        /// Running a job's `on_end`.
        JobsOnEnd = "jobs.on_end",
        /// Changing the size of a service or a pool.
        ServeScale = "serve.scale",
        /// Freeing what a replica held, for its replacement or for anyone.
        JobsHandOver = "jobs.hand_over",
        /// Taking a GPU out of use, or putting it back.
        GpusDrain = "gpus.drain",
    }
}

/// A change to the agent's state. An admin policy may amend or reject those that users ask for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "operation")]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Operation {
    /// A job is submitted, rerun or edited. The values of its secrets are withheld.
    #[serde(rename = "jobs.launch")]
    #[non_exhaustive]
    Launch {
        /// The job.
        job: JobSpec,
    },
    /// Jobs are cancelled.
    #[serde(rename = "jobs.cancel")]
    #[non_exhaustive]
    Cancel {
        /// Which; `None` for all.
        jobs: Option<Vec<JobRef>>,
        /// The time between TERM and KILL, if not each job's own.
        #[serde(default, with = "optional_seconds", rename = "grace_seconds")]
        grace: Option<Duration>,
    },
    /// A job's priority is changed.
    #[serde(rename = "jobs.priority")]
    #[non_exhaustive]
    SetPriority {
        /// The job.
        job: JobId,
        /// Its new priority.
        priority: i32,
    },
    /// The queue is paused or resumed.
    #[serde(rename = "queue.pause")]
    #[non_exhaustive]
    Pause {
        /// Whether it is to be paused.
        paused: bool,
        /// When that pause begins, if not now.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        at: Option<Timestamp>,
    },
    /// A service or a pool is taken down.
    #[serde(rename = "serve.down")]
    #[non_exhaustive]
    TakeDown {
        /// Its name.
        name: String,
        /// The replica, if it is only one.
        replica: Option<u32>,
    },
    /// A named handler is called.
    #[serde(rename = "requests.submit")]
    #[non_exhaustive]
    Request {
        /// The handler.
        name: String,
        /// Its input.
        input: serde_json::Value,
    },
    /// Autostop is set or turned off.
    #[serde(rename = "autostop.set")]
    #[non_exhaustive]
    Autostop {
        /// The change.
        change: AutostopChange,
        /// The hooks that replace the machine's, if any do.
        hooks: Option<Vec<Hook>>,
    },
    /// Finished jobs are removed.
    #[serde(rename = "jobs.prune")]
    #[non_exhaustive]
    Prune {
        /// Only those that ended at least this long ago.
        #[serde(with = "seconds", rename = "older_than_seconds")]
        older_than: Duration,
        /// Whether unused snapshots go too.
        snapshots: bool,
        /// Only these, unless it is empty.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        jobs: Vec<JobId>,
    },
    /// A request is cancelled.
    #[serde(rename = "requests.cancel")]
    #[non_exhaustive]
    CancelRequest {
        /// The request.
        id: RequestId,
    },
    /// The machine's provider is taking it back, and the hooks for that are run.
    #[serde(rename = "autostop.preempted")]
    #[non_exhaustive]
    Preempted {},
    /// Autostop follows a rule that is kept elsewhere.
    #[serde(rename = "autostop.delegate")]
    #[non_exhaustive]
    Delegate {
        /// The rule, or `None` to go back to its own.
        rule: Option<AutostopRule>,
    },
    /// The number of a service's next version is set aside.
    #[serde(rename = "serve.reserve")]
    #[non_exhaustive]
    ReserveVersion {
        /// The service.
        name: String,
    },
    /// A replica is started, of a version that was accepted as `jobs.launch`.
    #[serde(rename = "serve.replica")]
    #[non_exhaustive]
    StartReplica {
        /// Its service or pool.
        name: String,
        /// Its number.
        replica: u32,
    },
    /// A controller ends a job that it started.
    #[serde(rename = "jobs.retire")]
    #[non_exhaustive]
    Retire {
        /// The job.
        job: JobId,
    },
    /// A pool's worker takes jobs, or is to end once it has none.
    #[serde(rename = "jobs.host")]
    #[non_exhaustive]
    Host {
        /// The worker's job.
        job: JobId,
        /// Its pool.
        pool: String,
        /// What it adds to the environment of those jobs.
        variables: Environment,
        /// Whether it takes jobs.
        open: bool,
    },
    /// A controller lets a job start that it had held.
    #[serde(rename = "jobs.release")]
    #[non_exhaustive]
    Release {
        /// The job.
        job: JobId,
    },
    /// The jobs of a pool get these variables from now on. Its secrets are withheld.
    #[serde(rename = "jobs.variables")]
    #[non_exhaustive]
    Variables {
        /// The pool.
        pool: String,
        /// `None` once it has gone, which cancels any job that is left in it.
        variables: Option<PoolVariables>,
    },
    /// A user holds a job back, or lets it go.
    #[serde(rename = "jobs.hold")]
    #[non_exhaustive]
    Hold {
        /// The job.
        job: JobId,
        /// Whether it is to wait.
        held: bool,
    },
    /// A service or a pool is given another size.
    #[serde(rename = "serve.scale")]
    #[non_exhaustive]
    Scale {
        /// Its name.
        name: String,
        /// How many replicas; `None` for the size that its version came with.
        replicas: Option<u32>,
    },
    /// A controller frees what one of its jobs held when it ended.
    #[serde(rename = "jobs.hand_over")]
    #[non_exhaustive]
    HandOver {
        /// The job that ended.
        job: JobId,
        /// The waiting jobs that may have it before all others.
        successors: Vec<JobId>,
    },
    /// A GPU is taken out of use, or put back.
    #[serde(rename = "gpus.drain")]
    #[non_exhaustive]
    DrainGpu {
        /// Its id or UUID.
        gpu: String,
        /// Whether it is to be out of use.
        drained: bool,
        /// Why; it may be empty.
        reason: String,
    },
}

impl Operation {
    /// Its stable name.
    pub fn name(&self) -> OperationName {
        match self {
            Self::Launch { .. } => OperationName::JobsLaunch,
            Self::Cancel { .. } => OperationName::JobsCancel,
            Self::SetPriority { .. } => OperationName::JobsPriority,
            Self::Pause { .. } => OperationName::QueuePause,
            Self::TakeDown { .. } => OperationName::ServeDown,
            Self::Request { .. } => OperationName::RequestsSubmit,
            Self::Autostop { .. } => OperationName::AutostopSet,
            Self::Prune { .. } => OperationName::JobsPrune,
            Self::CancelRequest { .. } => OperationName::RequestsCancel,
            Self::Preempted { .. } => OperationName::AutostopPreempted,
            Self::Delegate { .. } => OperationName::AutostopDelegate,
            Self::ReserveVersion { .. } => OperationName::ServeReserve,
            Self::StartReplica { .. } => OperationName::ServeReplica,
            Self::Retire { .. } => OperationName::JobsRetire,
            Self::Host { .. } => OperationName::JobsHost,
            Self::Release { .. } => OperationName::JobsRelease,
            Self::Hold { .. } => OperationName::JobsHold,
            Self::Scale { .. } => OperationName::ServeScale,
            Self::HandOver { .. } => OperationName::JobsHandOver,
            Self::DrainGpu { .. } => OperationName::GpusDrain,
            Self::Variables { .. } => OperationName::JobsVariables,
        }
    }

    /// The change to the machine that comes with this job.
    pub(crate) fn carried_by(job: &JobSpec) -> Option<Self> {
        let hooks = Some(job.hooks.clone()).filter(|hooks| !hooks.is_empty());
        Some(Self::Autostop { change: job.autostop.clone()?, hooks })
    }

    /// Gives the job such a change as the policy has left it.
    pub(crate) fn hand_to(self, job: &mut JobSpec) {
        if let Self::Autostop { change, hooks } = self {
            job.autostop = Some(change);
            job.hooks = hooks.unwrap_or_default();
        }
    }

    /// Carries out one that concerns only the table. Returns the jobs that were cancelled.
    pub(crate) fn apply(self, by: Option<&User>, table: &mut Table, now: Now) -> Result<Vec<JobRef>> {
        match self {
            Self::Cancel { .. } => return self.cancel(&[], by, table, now),
            Self::SetPriority { job, .. } if !table.is_unfinished(job.into()) => {
                let problem = "is over, so its priority no longer matters".into();
                return Err(Error::WrongState { job: job.into(), problem });
            }
            Self::SetPriority { job, priority } => table.set_priority(job, priority, by, now)?,
            Self::Pause { paused, at } => {
                let at = at.filter(|_| paused);
                if let Some(at) = at {
                    require(at > now.wall, || format!("{at} has passed; name a time to come, or none to pause now"))?;
                }
                table.set_paused(paused && at.is_none(), true);
                table.plan_pause(at, true, now);
                if !paused {
                    table.release_all(&Hold::MayHaveRun, now);
                }
            }
            Self::Retire { job } => table.cancel(job.into(), Cancel::default(), now),
            Self::Host { job, pool, variables, open } => table.set_host(job, pool, variables, open, now),
            Self::Variables { pool, variables } => table.set_pool_variables(pool, variables, now),
            Self::HandOver { job, successors } => table.hand_over(job, successors, now),
            Self::Release { job } => table.edit(job, now, |row| row.hold = None),
            Self::Hold { job, held } => table.set_held(job, held, by, now)?,
            other => return Err(other.misdirected()),
        }
        Ok(Vec::new())
    }

    /// Carries out a cancel, which these ranges are part of. Of their members it returns those that have yet to end.
    pub(crate) fn cancel(
        self,
        ranges: &[MemberRange],
        by: Option<&User>,
        table: &mut Table,
        now: Now,
    ) -> Result<Vec<JobRef>> {
        let Self::Cancel { jobs, grace } = self else { return Err(self.misdirected()) };
        let mut jobs = jobs.unwrap_or_else(|| table.finite().map(JobRef::from).collect());
        let cancel = Cancel { grace: grace.map(|grace| grace.min(limits::LONGEST_DURATION)) };
        for &job in &jobs {
            if let Some(by) = by {
                table.note_cancel(job, by, now);
            }
            table.cancel(job, cancel, now);
        }
        for &range in ranges {
            if let Some(by) = by {
                table.note_range_cancel(range, by, now);
            }
            jobs.extend(table.cancel_range(range, cancel, now));
        }
        Ok(jobs)
    }

    /// For code that was handed another operation than its own.
    pub(crate) fn misdirected(&self) -> Error {
        Error::System { action: format!("carry out {}", self.name()), cause: "it reached the wrong part".into() }
    }
}

/// Who asks for an operation, and through what.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Origin {
    /// On a shared agent, every caller from outside has one. Without it, anything is allowed.
    pub asker: Option<Arc<Asker>>,
    /// Known where the kernel vouches for it.
    pub uid: Option<u32>,
    pub channel: Channel,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Library,
    Socket,
    Port,
    Dashboard,
    /// A feature that speaks another program's protocol.
    Adapter,
    /// The agent itself, following through on what was accepted earlier.
    Agent,
}

impl From<Channel> for Origin {
    fn from(channel: Channel) -> Self {
        Self { asker: None, uid: None, channel }
    }
}
