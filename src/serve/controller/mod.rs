//! The service controller: owns every service and pool, and steers their load balancers.
//!
//! It receives `ServiceOrder`s from the facade and `TableChanged` from the supervisor, and feeds what it hears
//! of replicas to the pure [`Service`]. It starts and ends their jobs through the facade. If this actor panics,
//! the agent stops, and the next one carries on from the stored records.

mod balancing;
mod jobs;
mod messages;
mod orders;
mod steps;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Recipient, SpawnHandle};
use tokio::sync::{oneshot, watch};

use self::balancing::BalancerLink;
use self::jobs::{KnownJobs, KnownWorld};
pub use self::messages::*;
use super::model::{Service, ServiceState, ServiceStatus};
use super::network::Network;
use crate::actors::facade::Requester;
use crate::actors::store::Store;
use crate::actors::supervisor::{Acknowledgement, Commit};
use crate::actors::watched;
use crate::autostop::AutostopOrder;
use crate::model::launch::PoolVariables;
use crate::model::operation::Operation;
use crate::process::clock::Clock;
use crate::store::{RecordKey, encode};

/// After a failure that may pass, such as a full disk.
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
    balancer: BalancerLink,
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
        let world = KnownWorld {
            jobs: &self.jobs,
            name,
            demand: managed.demand(&self.jobs),
            has_waiting: managed.balancer.has_waiting,
        };
        let steps = managed.service.advance(&world, now);
        if let Some(operation) = managed.news_of_variables() {
            drop(self.peers.facade.perform(operation));
        }
        managed.changed.send_replace(());
        managed.set_wake_up(now.uptime, ctx);
        // Replicas leave the rotation before anyone waits for them to drain.
        self.steer_balancer(name, ctx);
        for step in steps {
            self.take(name, step, ctx);
        }
        // The record goes last, so that the next agent would still end the balancer.
        if self.services.get(name).is_some_and(|managed| managed.service.is_gone() && managed.balancer.has_ended()) {
            self.remove(name);
        } else {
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
        let Some(Managed { changed, .. }) = self.services.remove(name) else { return };
        let (reply, erased) = oneshot::channel();
        self.save(name, Some(Acknowledgement::new(reply, ())));
        watched::spawn("remove a service", async move {
            let _ = erased.await;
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
            balancer: BalancerLink::default(),
            wake_up: None,
            changed: watch::Sender::default(),
        }
    }

    fn demand(&self, jobs: &KnownJobs) -> u64 {
        if self.service.is_pool() { jobs.waiting_for(&self.service.name) } else { self.balancer.requests }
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

    /// Advances the service again when something is due.
    fn set_wake_up(&mut self, now: Duration, ctx: &mut Context<ServiceController>) {
        let name = self.service.name.clone();
        let advance = move |controller: &mut ServiceController, ctx: &mut _| controller.advance(&name, ctx);
        let next = self.service.next_due().map(|due| ctx.run_later(due.saturating_sub(now), advance));
        if let Some(earlier) = std::mem::replace(&mut self.wake_up, next) {
            ctx.cancel_future(earlier);
        }
    }

    fn status(&self, jobs: &KnownJobs) -> ServiceStatus {
        let status = self.service.status(|job| jobs.with_tenant(job));
        let is_mute =
            self.balancer.problem.is_some() && matches!(status.state, ServiceState::Ready | ServiceState::Idle);
        ServiceStatus {
            state: if is_mute { ServiceState::Starting } else { status.state },
            reason: self.balancer.problem.clone().or(status.reason),
            settled: status.settled && (self.service.endpoint.is_none() || self.balancer.has_its_routes()),
            balancer_pid: self.balancer.pid,
            ..status
        }
    }
}
