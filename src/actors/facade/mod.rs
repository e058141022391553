//! The facade: the one way in for whatever changes something, from gRPC and from the library.
//!
//! It owns admission: a bound on operations in flight, the admin policy, and draining at shutdown.
//! It receives `Command`s and routes each to the actor that owns the thing. An operation goes on
//! to its end even if its caller hangs up.

mod gangs;
mod launch;
pub mod policy;
mod serve;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, Context, Handler, Message, Recipient};
use tokio::sync::Semaphore;

use self::policy::Reviewer;
use super::requests::{Ending, NewRequest, RequestOrder};
use super::store::{FindKey, ReadJob, ReadMembers, ReadSpec};
use super::supervisor::{Adjust, CancelJob, SubmitJob};
use super::view::View;
use super::{Reply, ask, watched};
use crate::autostop::AutostopOrder;
use crate::fit::model::Cluster;
use crate::model::autostop::{AutostopChange, Hook};
use crate::model::caller::Ceiling;
use crate::model::calls::Submitted;
use crate::model::error::{Error, Result};
use crate::model::gang::RayLink;
use crate::model::ids::{JobId, JobRef, RequestId};
use crate::model::lanes::Lane;
use crate::model::limits;
use crate::model::operation::{Operation, OperationName};
use crate::model::plan::Cancel;
use crate::model::rerun::Rerun;
use crate::model::resources::Capacity;
use crate::model::spec::{JobSpec, KillMode};
use crate::model::task::{Call, Work};
use crate::serve::controller::{Intent, ServiceOrder};
use crate::serve::model::{ServiceSpec, ServiceStatus};
use crate::store::home::Home;

/// actix's mailbox capacity bounds nothing that is sent with `do_send`, so this does.
const IN_FLIGHT: u32 = 10_000;

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum Command {
    Submit {
        spec: Box<JobSpec>,
        reply: Reply<Submitted>,
    },
    Rerun {
        job: JobRef,
        how: Rerun,
        reply: Reply<Submitted>,
    },
    Cancel {
        jobs: Option<Vec<JobRef>>,
        grace: Option<Duration>,
        reply: Reply<Vec<JobRef>>,
    },
    SetPriority {
        job: JobId,
        priority: i32,
        reply: Reply<()>,
    },
    Pause {
        paused: bool,
        reply: Reply<()>,
    },
    Request {
        name: String,
        input: serde_json::Value,
        reply: Reply<(RequestId, Ending)>,
    },
    SetAutostop {
        change: AutostopChange,
        hooks: Option<Vec<Hook>>,
        reply: Reply<()>,
    },
    Deploy {
        name: String,
        spec: Box<ServiceSpec>,
        intent: Intent,
        reply: Reply<ServiceStatus>,
    },
    TakeDown {
        name: String,
        replica: Option<u32>,
        cancel_jobs: bool,
        reply: Reply<()>,
    },
    /// Takes nothing more, and answers once what it took is done.
    Drain {
        reply: Reply<()>,
    },
}

/// Whom the facade talks to, and what it needs to know.
pub struct Routes {
    pub submit: Recipient<SubmitJob>,
    pub cancel: Recipient<CancelJob>,
    pub adjust: Recipient<Adjust>,
    pub requests: Recipient<RequestOrder>,
    pub autostop: Recipient<AutostopOrder>,
    pub services: Recipient<ServiceOrder>,
    pub history: Recipient<ReadJob>,
    pub members: Recipient<ReadMembers>,
    pub specs: Recipient<ReadSpec>,
    pub keys: Recipient<FindKey>,
    pub view: Arc<View>,
    pub home: Home,
    pub capacity: Capacity,
    pub ceiling: Ceiling,
    /// For jobs that choose none.
    pub kill_mode: KillMode,
    pub ray: Option<RayLink>,
    /// What the Ray cluster last said that it has, and when.
    pub survey: RefCell<Option<(Instant, Cluster)>>,
    /// The handlers that callers may use.
    pub handlers: BTreeMap<String, Lane>,
    pub reviewer: Option<(Reviewer, Duration)>,
}

pub struct Facade {
    routes: Rc<Routes>,
    permits: Arc<Semaphore>,
    is_draining: bool,
}

impl Actor for Facade {
    type Context = Context<Self>;
}

impl Facade {
    pub fn new(routes: Routes) -> Self {
        Self { routes: Rc::new(routes), permits: Arc::new(Semaphore::new(IN_FLIGHT as usize)), is_draining: false }
    }

    fn admit<T: 'static>(
        &self,
        name: OperationName,
        reply: Reply<T>,
        operation: impl AsyncFnOnce(&Routes) -> Result<T> + 'static,
    ) {
        let permit = match Arc::clone(&self.permits).try_acquire_owned() {
            _ if self.is_draining => Err(Error::Unavailable { problem: "the agent is shutting down".into() }),
            Ok(permit) => Ok(permit),
            Err(_) => Err(Error::Overloaded { problem: format!("{IN_FLIGHT} operations are under way; try again") }),
        };
        let routes = Rc::clone(&self.routes);
        watched::spawn(name.as_str(), async move {
            tracing::debug!(operation = %name, "received");
            let result = match &permit {
                Ok(_) => operation(&routes).await,
                Err(refusal) => Err(refusal.clone()),
            };
            let _ = reply.send(result.inspect_err(|error| tracing::debug!(operation = %name, %error, "refused")));
        });
    }
}

impl Handler<Command> for Facade {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Context<Self>) {
        use OperationName as Name;
        match command {
            Command::Submit { spec, reply } => {
                self.admit(Name::JobsLaunch, reply, async |routes| routes.launch(*spec, None).await)
            }
            Command::Rerun { job, how, reply } => {
                self.admit(Name::JobsLaunch, reply, async move |routes| routes.rerun(job, how).await)
            }
            Command::Cancel { jobs, grace, reply } => self.admit(Name::JobsCancel, reply, async move |routes| {
                let Operation::Cancel { jobs, grace } = routes.review(Operation::Cancel { jobs, grace }).await? else {
                    return Err(Error::stopped());
                };
                // A typo in one id must not leave the rest half cancelled.
                for &job in jobs.iter().flatten().filter(|job| routes.view.job(**job).is_none()) {
                    ask(&routes.history, |reply| ReadJob { job, reply }).await?;
                }
                let cancel = Cancel { grace: grace.map(|grace| grace.min(limits::LONGEST_DURATION)) };
                ask(&routes.cancel, |reply| CancelJob { jobs, cancel, reply }).await
            }),
            Command::SetPriority { job, priority, reply } => {
                self.admit(Name::JobsPriority, reply, async move |routes| {
                    routes.adjust(Operation::SetPriority { job, priority }).await
                });
            }
            Command::Pause { paused, reply } => {
                self.admit(Name::QueuePause, reply, async move |routes| {
                    routes.adjust(Operation::Pause { paused }).await
                });
            }
            Command::SetAutostop { change, hooks, reply } => {
                self.admit(Name::AutostopSet, reply, async move |routes| {
                    routes.adjust(Operation::Autostop { change, hooks }).await
                });
            }
            Command::Request { name, input, reply } => {
                self.admit(Name::RequestsSubmit, reply, async move |routes| routes.request(name, input).await);
            }
            Command::Deploy { name, spec, intent, reply } => {
                self.admit(Name::ServeUp, reply, async move |routes| routes.deploy(name, *spec, intent).await);
            }
            Command::TakeDown { name, replica, cancel_jobs, reply } => {
                self.admit(Name::ServeDown, reply, async move |routes| {
                    routes.take_down(name, replica, cancel_jobs).await
                });
            }
            Command::Drain { reply } => {
                self.is_draining = true;
                let permits = Arc::clone(&self.permits);
                watched::spawn("drain", async move {
                    _ = reply.send(permits.acquire_many(IN_FLIGHT).await.map(drop).map_err(|_| Error::stopped()))
                });
            }
        }
    }
}

impl Routes {
    /// What comes back is always the same kind of operation.
    async fn review(&self, operation: Operation) -> Result<Operation> {
        match &self.reviewer {
            Some((reviewer, limit)) => reviewer.review(operation, *limit, &self.requests).await,
            None => Ok(operation),
        }
    }

    async fn adjust(&self, operation: Operation) -> Result<()> {
        match self.review(operation).await? {
            Operation::SetPriority { job, priority } => {
                ask(&self.adjust, |reply| Adjust::Priority { job, priority, reply }).await
            }
            Operation::Pause { paused } => ask(&self.adjust, |reply| Adjust::Pause { paused, reply }).await,
            Operation::Autostop { change, hooks } => {
                ask(&self.autostop, |reply| AutostopOrder::Change { change: Some(change), hooks, reply }).await
            }
            other => Err(Error::invalid(format_args!("{} adjusts nothing", other.name()))),
        }
    }

    async fn request(&self, name: String, input: serde_json::Value) -> Result<(RequestId, Ending)> {
        let Operation::Request { name, input } = self.review(Operation::Request { name, input }).await? else {
            return Err(Error::stopped());
        };
        let Some(&lane) = self.handlers.get(&name) else {
            let known = self.handlers.keys().cloned().reduce(|list, next| format!("{list}, {next}"));
            return Err(Error::UnknownHandler { name, known: known.unwrap_or_else(|| "none".into()) });
        };
        let input = input.to_string();
        if input.len() > limits::PAYLOAD_BYTES {
            return Err(Error::invalid(format_args!(
                "the input is over {} bytes; pass it in a file",
                limits::PAYLOAD_BYTES
            )));
        }
        let work = Work::Call(Call { handler: name.clone(), input });
        let request = Box::new(NewRequest { name, subject: None, lane, work, timeout: None });
        ask(&self.requests, |reply| RequestOrder::Start { request, reply }).await
    }
}
