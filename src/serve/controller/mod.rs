//! The service controller: owns every service and pool, and their load balancers.
//!
//! It receives `ServiceOrder`s from the facade, and feeds what it hears of replicas to the pure
//! [`Service`]. A replica is a job like any other, so the supervisor starts, ends and adopts it. If
//! this actor panics, the agent stops, and the next one carries on from the stored records.

mod messages;
mod orders;
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Recipient, SpawnHandle};
use tokio::sync::watch;

pub use self::messages::*;
use super::balancer::{Backend, Balancer, Rotation, ports};
use super::model::{Room, Service, ServiceSpec, ServiceState, ServiceStatus, World};
use crate::actors::store::{SaveService, Store};
use crate::actors::supervisor::Supervisor;
use crate::actors::view::View;
use crate::actors::{ask, watched};
use crate::autostop::AutostopOrder;
use crate::model::error::{Doing, Result};
use crate::model::ids::JobId;
use crate::model::job::JobState;
use crate::process::clock;

/// After a failure that may pass, such as a full disk or a port that is taken.
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Peers {
    pub store: Addr<Store>,
    pub supervisor: Addr<Supervisor>,
    pub autostop: Recipient<AutostopOrder>,
    pub view: Arc<View>,
}

pub struct ServiceController {
    peers: Peers,
    services: BTreeMap<String, Kept>,
}

/// A service, with what this agent holds for it.
struct Kept {
    service: Service,
    /// The record as it was last sent to the store.
    saved: Vec<u8>,
    balancer: Option<Balancer>,
    /// Why there is no balancer, if there should be one.
    problem: Option<String>,
    rotation: Arc<Rotation>,
    backends: HashMap<u32, Arc<Backend>>,
    timer: Option<SpawnHandle>,
    changed: watch::Sender<()>,
}

impl Actor for ServiceController {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        Vec::from_iter(self.services.keys().cloned()).iter().for_each(|name| self.advance(name, ctx));
    }
}

impl ServiceController {
    pub fn new(peers: Peers, stored: Vec<Service>) -> Self {
        Self { peers, services: stored.into_iter().map(|service| (service.name.clone(), Kept::new(service))).collect() }
    }

    /// Follows every event: lets the service decide, and does what it says.
    fn advance(&mut self, name: &str, ctx: &mut Context<Self>) {
        let Some(kept) = self.services.get_mut(name) else { return };
        let (now, demand) = (clock::now(), kept.demand(&self.peers.view));
        let steps = kept.service.advance(&Surroundings { view: &self.peers.view, demand }, now);
        // Replicas leave the rotation before anyone waits for them to drain.
        kept.rotate();
        kept.problem = kept.listen().err().map(|error| error.to_string());
        kept.changed.send_replace(());
        kept.timer.take().into_iter().for_each(|timer| _ = ctx.cancel_future(timer));
        let pause = kept.service.next_due().map(|due| due.saturating_sub(now.uptime));
        let (again, pause) =
            (name.to_owned(), pause.into_iter().chain(kept.problem.as_ref().map(|_| RETRY_AFTER)).min());
        kept.timer = pause.map(|pause| ctx.run_later(pause, move |controller, ctx| controller.advance(&again, ctx)));
        if kept.service.is_gone() {
            self.remove(name);
        } else {
            steps.into_iter().for_each(|step| self.take(name, step, ctx));
            self.save_if_changed(name);
        }
        let live = self.services.values().filter(|kept| kept.service.is_live()).count();
        self.peers.autostop.do_send(AutostopOrder::Services(live));
    }

    fn save_if_changed(&mut self, name: &str) {
        let Some(kept) = self.services.get_mut(name) else { return };
        let record = crate::store::encode(&kept.service).unwrap_or_default();
        if std::mem::replace(&mut kept.saved, record) != kept.saved {
            let saved = self.peers.save(&kept.service);
            // Nothing is launched or acknowledged on the strength of this write, and the next repeats it.
            watched::spawn("save a service", async {
                saved.await.err().inspect(|error| tracing::warn!(%error, "a service's record is out of date"));
            });
        }
    }

    fn remove(&mut self, name: &str) {
        let Some(Kept { balancer, changed, .. }) = self.services.remove(name) else { return };
        let name = name.to_owned();
        let erased = ask(&self.peers.store, |reply| SaveService { name, service: None, reply });
        watched::spawn("remove a service", async move {
            erased.await.err().inspect(|error| tracing::warn!(%error, "a service's record is left for the next agent"));
            if let Some(balancer) = balancer {
                balancer.stop().await;
            }
            drop(changed);
        });
    }

    /// The ports of all replicas and endpoints, whether or not they are open yet.
    fn promised_ports(&self) -> Vec<u16> {
        let services = self.services.values().map(|kept| &kept.service);
        let ports = |service: &Service| {
            let replicas = service.replicas.iter().filter_map(|replica| replica.port);
            replicas.chain(service.endpoint.map(|address| address.port())).collect::<Vec<_>>()
        };
        services.flat_map(ports).collect()
    }
}

impl Peers {
    fn save(&self, service: &Service) -> impl Future<Output = Result<()>> + use<> {
        let (name, service) = (service.name.clone(), Some(Box::new(service.clone())));
        ask(&self.store, move |reply| SaveService { name, service, reply })
    }
}

impl Kept {
    fn new(service: Service) -> Self {
        let (saved, balancer, problem, rotation, backends, timer, changed) = Default::default();
        Self { service, saved, balancer, problem, rotation, backends, timer, changed }
    }

    fn demand(&self, view: &View) -> u64 {
        match self.service.is_pool() {
            true => view.with_pressure(|pressure| pressure.pool_queues.get(&self.service.name).copied().unwrap_or(0)),
            false => self.rotation.requests(),
        }
    }

    /// Opens the stored endpoint again, for a service that an earlier agent began.
    fn listen(&mut self) -> Result<()> {
        let Some(address) = self.service.endpoint.filter(|_| self.balancer.is_none()) else { return Ok(()) };
        let listener = ports::listen(address, &[]).doing(format_args!("listen on {address}"))?;
        self.balancer = Some(Balancer::start(listener, Arc::clone(&self.rotation))?);
        Ok(())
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
        let excuse = format!("no replica of the service {} is ready: {why}", service.name);
        self.rotation.set(serving.collect(), service.spec().balancing, excuse);
    }

    fn status(&self, view: &View) -> ServiceStatus {
        let tenant = |job| view.with_pressure(|pressure| pressure.tenants.get(&job).copied());
        let status = self.service.status(|job| Some((view.job(job.into())?, tenant(job))));
        ServiceStatus { reason: self.problem.clone().or(status.reason), ..status }
    }
}

struct Surroundings<'a> {
    view: &'a View,
    demand: u64,
}

impl World for Surroundings<'_> {
    fn room(&self, version: &ServiceSpec, instead_of: &[JobId]) -> Room {
        let (mut ledger, paused) = self.view.with_pressure(|pressure| (pressure.ledger.clone(), pressure.paused));
        let wanted = version.replica.tasks.first().map(|task| task.resources.clone()).unwrap_or_default();
        if ledger.offer(&wanted, |_| true).is_some() {
            return Room::Now;
        }
        let runs = instead_of.iter().filter_map(|&job| self.view.row(job.into())?.run.clone());
        runs.for_each(|run| ledger.release(&run.grant));
        if ledger.offer(&wanted, |_| true).is_some() && !paused { Room::InPlace } else { Room::Later }
    }

    fn demand(&self) -> u64 {
        self.demand
    }

    fn is_waiting(&self, job: JobId) -> bool {
        self.view.row(job.into()).is_some_and(|row| row.job.state == JobState::Pending)
    }

    fn is_busy(&self, worker: JobId) -> bool {
        self.view.with_pressure(|pressure| pressure.tenants.contains_key(&worker))
    }
}
