//! The service controller: owns every service and pool, and their load balancers.
//!
//! It receives `ServiceOrder`s from the facade and `TableChanged` from the supervisor, and feeds what it hears
//! of replicas to the pure [`Service`]. It starts and ends their jobs through the facade. If this actor panics,
//! the agent stops, and the next one carries on from the stored records.

mod jobs;
mod messages;
mod orders;
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Recipient, SpawnHandle};
use futures::future::OptionFuture;
use tokio::sync::{oneshot, watch};

use self::jobs::{KnownJobs, KnownWorld};
pub use self::messages::*;
use super::balancer::{Backend, Balancer, Rotation};
use super::model::{Service, ServiceState, ServiceStatus};
use super::network::Network;
use crate::actors::facade::Requester;
use crate::actors::store::Store;
use crate::actors::supervisor::{Acknowledgement, Commit};
use crate::actors::watched;
use crate::autostop::AutostopOrder;
use crate::model::error::Doing;
use crate::model::launch::PoolVariables;
use crate::model::operation::Operation;
use crate::process::clock::Clock;
use crate::store::{RecordKey, encode};

/// After a failure that may pass, such as a full disk or a port that is taken.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Peers {
    pub facade: Requester,
    pub commits: Recipient<Commit>,
    pub store: Store,
    pub autostop: Recipient<AutostopOrder>,
    pub network: Rc<dyn Network>,
    pub clock: Clock,
}

pub struct ServiceController {
    peers: Peers,
    services: BTreeMap<String, Managed>,
    jobs: KnownJobs,
}

/// A service, with what this agent holds for it.
struct Managed {
    service: Service,
    /// The record as it was last sent to be stored.
    saved: Option<Vec<u8>>,
    /// The version of a pool whose variables the table has.
    shared_version: Option<u32>,
    is_listening: bool,
    balancer: Option<Balancer>,
    /// Why it is not listening, if it should be.
    problem: Option<String>,
    rotation: Arc<Rotation>,
    backends: HashMap<u32, Arc<Backend>>,
    wake_up: Option<SpawnHandle>,
    changed: watch::Sender<()>,
}

impl Actor for ServiceController {
    type Context = Context<Self>;
}

impl ServiceController {
    pub fn new(peers: Peers, stored: Vec<Service>) -> Self {
        let services = stored.into_iter().map(|service| (service.name.clone(), Managed::new(service))).collect();
        Self { peers, services, jobs: KnownJobs::default() }
    }

    /// Follows every event: lets the service decide, and does what it says.
    fn advance(&mut self, name: &str, ctx: &mut Context<Self>) {
        let Some(managed) = self.services.get_mut(name) else { return };
        let now = (self.peers.clock)();
        let world = KnownWorld { jobs: &self.jobs, demand: managed.demand(&self.jobs) };
        let steps = managed.service.advance(&world, now);
        // Replicas leave the rotation before anyone waits for them to drain.
        managed.rotate();
        if let Some(address) = managed.service.endpoint.filter(|_| !managed.is_listening) {
            let listening =
                managed.listen(address, &[], &*self.peers.network).doing(format_args!("listen on {address}"));
            managed.problem = listening.err().map(|error| error.to_string());
        }
        if let Some(operation) = managed.news_of_variables() {
            drop(self.peers.facade.perform(operation));
        }
        managed.changed.send_replace(());
        managed.set_wake_up(now.uptime, ctx);
        if managed.service.is_gone() {
            self.remove(name);
        } else {
            for step in steps {
                self.take(name, step, ctx);
            }
            self.save(name, None);
        }
        let live = self.services.values().filter(|managed| managed.service.is_live()).count();
        self.peers.autostop.do_send(AutostopOrder::Services(live));
    }

    /// Has the service's record stored if it has changed, or erased if there is no such service.
    fn save(&mut self, name: &str, acknowledgement: Option<Acknowledgement>) {
        let mut record = None;
        if let Some(managed) = self.services.get_mut(name) {
            record = Some(encode(&managed.service).unwrap_or_default());
            if record == managed.saved && acknowledgement.is_none() {
                return;
            }
            managed.saved.clone_from(&record);
        }
        let acknowledgement = acknowledgement.unwrap_or_else(Acknowledgement::unwanted);
        self.peers.commits.do_send(Commit { record: Some((RecordKey::Named(name.into()), record)), acknowledgement });
    }

    fn remove(&mut self, name: &str) {
        let Some(Managed { balancer, changed, .. }) = self.services.remove(name) else { return };
        let (reply, erased) = oneshot::channel();
        self.save(name, Some(Acknowledgement::new(reply, ())));
        watched::spawn("remove a service", async move {
            let _ = erased.await;
            OptionFuture::from(balancer.map(Balancer::stop)).await;
            drop(changed);
        });
    }

    /// The ports of all replicas and endpoints, whether or not they are open yet.
    fn promised_ports(&self) -> Vec<u16> {
        let mut ports = Vec::new();
        for Managed { service, .. } in self.services.values() {
            ports.extend(service.replicas.iter().filter_map(|replica| replica.port));
            ports.extend(service.endpoint.map(|address| address.port()));
        }
        ports
    }
}

impl Managed {
    fn new(service: Service) -> Self {
        Self {
            service,
            saved: None,
            shared_version: None,
            is_listening: false,
            balancer: None,
            problem: None,
            rotation: Arc::default(),
            backends: HashMap::new(),
            wake_up: None,
            changed: watch::Sender::default(),
        }
    }

    fn demand(&self, jobs: &KnownJobs) -> u64 {
        if self.service.is_pool() { jobs.waiting_for(&self.service.name) } else { self.rotation.requests() }
    }

    /// What the table must hear before any of a pool's workers is opened, and whenever its version changes.
    fn news_of_variables(&mut self) -> Option<Operation> {
        let service = &self.service;
        let version = Some(service.version).filter(|_| service.is_pool() && !service.is_gone());
        let may_be_undone = service.is_unstored && version.is_some();
        if may_be_undone || self.shared_version == version {
            return None;
        }
        self.shared_version = version;
        let variables = version.and(service.spec().replica.tasks.first()).map(PoolVariables::of);
        Some(Operation::Variables { pool: service.name.clone(), variables })
    }

    fn listen(&mut self, address: SocketAddr, promised: &[u16], network: &dyn Network) -> std::io::Result<()> {
        let (address, balancer) = network.listen(address, promised, Arc::clone(&self.rotation))?;
        self.service.endpoint = Some(address);
        self.balancer = balancer;
        self.is_listening = true;
        Ok(())
    }

    /// Advances the service again when something is due, or when a request ends a quiet spell.
    fn set_wake_up(&mut self, now: Duration, ctx: &mut Context<ServiceController>) {
        let due = self.service.next_due().map(|due| due.saturating_sub(now));
        let pause = due.into_iter().chain(self.problem.as_ref().map(|_| RETRY_AFTER)).min();
        let quiet_at = self.service.quiet_at();
        let rotation = Arc::clone(&self.rotation);
        let event = async move {
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(pause.map(tokio::time::sleep)) => {}
                Some(()) = OptionFuture::from(quiet_at.map(|count| rotation.requests_exceed(count))) => {}
            }
        };
        let name = self.service.name.clone();
        let advance = move |(), controller: &mut ServiceController, ctx: &mut _| controller.advance(&name, ctx);
        let next =
            (pause.is_some() || quiet_at.is_some()).then(|| ctx.spawn(actix::fut::wrap_future(event).map(advance)));
        if let Some(earlier) = std::mem::replace(&mut self.wake_up, next) {
            ctx.cancel_future(earlier);
        }
    }

    fn rotate(&mut self) {
        let service = &self.service;
        self.backends.retain(|id, _| service.replicas.iter().any(|replica| replica.id == *id));
        let serving = service.serving().filter_map(|replica| {
            let port = replica.port?;
            Some(Arc::clone(self.backends.entry(replica.id).or_insert_with(|| Backend::on(port).into())))
        });
        // Callers may be strangers, so they are told no more than this.
        let why = match service.state() {
            ServiceState::Failed => "they kept failing",
            ServiceState::Stopping => "it is being taken down",
            ServiceState::Idle => "it has scaled to zero, and requests wake it",
            ServiceState::Starting | ServiceState::Ready => "they are starting or failing their probes",
        };
        let why_empty = format!("no replica of the service {} is ready: {why}", service.name);
        self.rotation.set(serving.collect(), service.spec().balancing, why_empty);
    }

    fn status(&self, jobs: &KnownJobs) -> ServiceStatus {
        let status = self.service.status(|job| jobs.with_tenant(job));
        ServiceStatus { reason: self.problem.clone().or(status.reason), ..status }
    }
}
