//! The facade: the one way in for whatever changes something, from users and from controllers.
//!
//! It owns admission: a bound on operations in flight, permissions, the admin policy, and draining at shutdown.
//! It receives each [`Mutation`] with its origin. One goes on to its end even if its caller hangs up.

mod edit;
mod full_disk;
mod launch;
mod mutations;
pub mod policy;
mod prune;
mod ranges;
mod rerun;
mod signed;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Addr, Context, Handler, Message, Recipient};
use tokio::sync::Semaphore;

pub use self::edit::Amend;
pub use self::launch::{Admission, Extension, FitMachine, NewJob, Submit};
pub use self::mutations::{CallHandler, CancelRequest};
use self::policy::Reviewer;
pub use self::prune::{PruneJobs, Pruning};
pub use self::ranges::CancelRanges;
pub use self::rerun::Resubmit;
pub use self::signed::Signed;
use super::allowance::Allowance;
use super::requests::RequestOrder;
use super::store::Store;
use super::supervisor::Supervisor;
use super::{Reply, ask, watched};
use crate::model::caller::Ceiling;
use crate::model::error::{Error, Result};
use crate::model::lanes::Lane;
use crate::model::operation::{Channel, Operation, Origin};
use crate::model::resources::Capacity;
use crate::model::shares::Caps;
use crate::model::task_spec::KillMode;
use crate::model::user::Asker;
use crate::process::clock::Clock;
use crate::store::home::Home;

/// actix's mailbox capacity bounds nothing that is sent with `do_send`, so this does.
const IN_FLIGHT: u32 = 10_000;

/// A change that someone asks for. An [`Operation`] that concerns only the table is one by itself.
pub trait Mutation: Send + 'static {
    type Answer: Send + 'static;

    /// On a shared agent, this comes first: it refuses what is not this user's to do, and narrows the rest to them.
    fn permit(&mut self, asker: &Asker, _: &Core) -> impl Future<Output = Result<()>> {
        async { asker.check_admin("do that") }
    }

    /// The operation that the policy is shown. It may move fields out of `self`: `perform` gets them back.
    fn describe(&mut self, core: &Core) -> impl Future<Output = Result<Operation>>;

    /// Adds what only a policy needs to see, since that costs more than the operation does: each value of a kept sweep.
    fn spell_out(&mut self, operation: Operation, core: &Core) -> impl Future<Output = Result<Operation>> {
        async move {
            match operation {
                Operation::Launch { job } if job.kept_sweep.is_some() => Ok(Operation::Launch {
                    job: core.store.read(move |database| database.with_whole_sweep(job)).await?,
                }),
                other => Ok(other),
            }
        }
    }

    /// Whether it waits for the policy's consent. If not, the policy is only shown it.
    fn needs_consent(&self, _: &Core) -> impl Future<Output = bool> {
        async { true }
    }

    /// Carries it out. `approved` is the same kind of operation, as the policy has left it.
    fn perform(self, approved: Operation, core: &Core) -> impl Future<Output = Result<Self::Answer>>;
}

/// What mutations work with.
pub struct Core {
    pub supervisor: Addr<Supervisor>,
    pub requests: Recipient<RequestOrder>,
    pub store: Store,
    pub home: Home,
    pub clock: Clock,
    /// GPUs come and go.
    pub capacity: tokio::sync::watch::Receiver<Capacity>,
    pub ceiling: Ceiling,
    pub caps: Caps,
    /// For jobs that choose none.
    pub kill_mode: KillMode,
    /// The handlers that callers may use.
    pub handlers: BTreeMap<String, Lane>,
    /// In the order in which they see a new job.
    pub extensions: Vec<Arc<dyn Extension>>,
    /// One at a time for each user.
    pub reruns: Allowance,
}

/// Sends mutations to the facade on behalf of one origin.
#[derive(Clone)]
pub struct Requester {
    pub facade: Addr<Facade>,
    pub origin: Origin,
}

impl Requester {
    /// Sends it at once. The future only observes the answer.
    pub fn perform<M: Mutation>(&self, mutation: M) -> impl Future<Output = Result<M::Answer>> + use<M> {
        let origin = self.origin.clone();
        ask(&self.facade, move |reply| Perform { mutation, origin, reply })
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct Perform<M: Mutation> {
    mutation: M,
    origin: Origin,
    reply: Reply<M::Answer>,
}

/// Takes nothing more from users, and answers once what it took is done.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Drain(pub Reply<()>);

pub struct Facade {
    core: Rc<Core>,
    reviewer: Option<Rc<Reviewer>>,
    permits: Arc<Semaphore>,
    users_permits: Allowance,
    is_draining: bool,
}

impl Actor for Facade {
    type Context = Context<Self>;
}

impl Facade {
    pub fn new(core: Core, reviewer: Option<Reviewer>) -> Self {
        let permits = Arc::new(Semaphore::new(IN_FLIGHT as usize));
        Self {
            core: Rc::new(core),
            reviewer: reviewer.map(Rc::new),
            permits,
            users_permits: Allowance::part_of(IN_FLIGHT as usize),
            is_draining: false,
        }
    }
}

impl<M: Mutation> Handler<Perform<M>> for Facade {
    type Result = ();

    fn handle(&mut self, Perform { mut mutation, origin, reply }: Perform<M>, _: &mut Context<Self>) {
        // The agent's own operations finish what was accepted earlier, so nothing turns them away.
        let permit = match Arc::clone(&self.permits).try_acquire_owned() {
            _ if origin.channel == Channel::Agent => Ok(None),
            _ if self.is_draining => Err(Error::Unavailable { problem: "the agent is shutting down".into() }),
            Ok(permit) => Ok(Some(permit)),
            Err(_) => Err(Error::Overloaded { problem: format!("{IN_FLIGHT} operations are under way; try again") }),
        };
        let users_permit =
            self.users_permits.take(origin.asker.as_ref().map(|asker| asker.account.uid), "operations under way");
        let core = Rc::clone(&self.core);
        let reviewer = self.reviewer.clone();
        let performed = async move {
            let _permits = (permit?, users_permit?);
            if let Some(asker) = &origin.asker {
                mutation.permit(asker, &core).await?;
            }
            let user = origin.asker.as_deref().map(Asker::user);
            let mut operation = mutation.describe(&core).await?;
            tracing::debug!(operation = %operation.name(), channel = ?origin.channel, uid = origin.uid, "received");
            if let Some(reviewer) = reviewer {
                operation = mutation.spell_out(operation, &core).await?;
                if origin.channel != Channel::Agent && mutation.needs_consent(&core).await {
                    operation = reviewer.review(operation, user.as_ref()).await?;
                } else {
                    reviewer.show(operation.clone(), user);
                }
            }
            match mutation.perform(operation, &core).await {
                // The agent repeats its own, and nobody reads each refusal.
                Err(error) if origin.channel != Channel::Agent => Err(full_disk::explained(error, &core.home).await),
                answer => answer,
            }
        };
        watched::spawn("an operation", async move {
            let _ = reply.send(performed.await.inspect_err(|error| tracing::debug!(%error, "refused")));
        });
    }
}

impl Handler<Drain> for Facade {
    type Result = ();

    fn handle(&mut self, Drain(reply): Drain, _: &mut Context<Self>) {
        self.is_draining = true;
        let permits = Arc::clone(&self.permits);
        watched::spawn("drain", async move {
            let _ = reply.send(permits.acquire_many(IN_FLIGHT).await.map(drop).map_err(|_| Error::stopped()));
        });
    }
}
