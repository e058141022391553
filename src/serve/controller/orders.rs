//! What users ask of the service controller.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};

use super::{Intent, Kept, ServiceController, ServiceOrder};
use crate::actors::supervisor::{Adjust, CancelJob};
use crate::actors::{Reply, ask, watched};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::JobId;
use crate::model::limits;
use crate::model::text::{counted, some_of};
use crate::process::clock;
use crate::serve::balancer::{Balancer, ports};
use crate::serve::model::{Service, ServiceKind, ServiceSpec, ServiceStatus, Version};

impl Handler<ServiceOrder> for ServiceController {
    type Result = ();

    fn handle(&mut self, order: ServiceOrder, ctx: &mut Context<Self>) {
        let view = Arc::clone(&self.peers.view);
        match order {
            ServiceOrder::Check { name, spec, intent, reply } => {
                _ = reply.send(self.check(&name, &spec, intent).map(drop))
            }
            ServiceOrder::Deploy { name, version, intent, reply } => {
                let deployed = self.deploy(&name, version, intent, ctx);
                self.acknowledge(&name, deployed, reply, ctx);
            }
            ServiceOrder::ReserveVersion { name, reply } => {
                let reserved = self.named(&name).map(|Kept { service, .. }| {
                    service.highest_version += 1;
                    service.highest_version
                });
                self.acknowledge(&name, reserved, reply, ctx);
            }
            ServiceOrder::EndReplica { name, replica, reply } => {
                let unknown = || {
                    Error::invalid(format_args!(
                        "{name} has no replica {replica}; `headlet serve status {name}` lists them"
                    ))
                };
                let ended = self
                    .named(&name)
                    .and_then(|kept| kept.service.end_replica(replica).then_some(()).ok_or_else(unknown));
                self.acknowledge(&name, ended, reply, ctx);
            }
            ServiceOrder::Down { name, cancel_jobs, reply } => {
                let pool = name.clone();
                let jobs = ask(&self.peers.supervisor, move |reply| Adjust::JobsOfPool { pool, reply });
                ctx.spawn(jobs.into_actor(self).map(move |jobs, controller, ctx| {
                    let closed = jobs.and_then(|jobs| controller.close(&name, &jobs, cancel_jobs));
                    controller.acknowledge(&name, closed, reply, ctx);
                }));
            }
            ServiceOrder::List { reply } => {
                _ = reply.send(Ok(self.services.values().map(|kept| kept.status(&view)).collect()))
            }
            ServiceOrder::Get { name, reply } => {
                let _ = reply.send(self.named(&name).map(|kept| (kept.status(&view), kept.changed.subscribe())));
            }
            ServiceOrder::Pool { name, reply } => {
                let pool =
                    self.services.get(&name).map(|kept| &kept.service).filter(|it| it.is_pool() && !it.is_closing);
                let unknown =
                    || Error::invalid(format_args!("there is no pool {name:?}; `headlet pool status` lists them"));
                let _ = reply.send(pool.map(|pool| pool.wanted.clone()).ok_or_else(unknown));
            }
        }
    }
}

impl ServiceController {
    fn named(&mut self, name: &str) -> Result<&mut Kept> {
        self.services.get_mut(name).ok_or_else(|| Error::UnknownService { name: name.into() })
    }

    /// Acts on a change, and answers once it is stored.
    fn acknowledge<T: 'static>(&mut self, name: &str, result: Result<T>, reply: Reply<T>, ctx: &mut Context<Self>) {
        let saved = self.services.get(name).filter(|_| result.is_ok()).map(|kept| self.peers.save(&kept.service));
        self.advance(name, ctx);
        watched::spawn("change a service", async move {
            let saved = futures::future::OptionFuture::from(saved).await.unwrap_or(Ok(()));
            let _ = reply.send(saved.and(result));
        });
    }

    /// Says whether the order is new, and not one that is being repeated after a lost answer.
    fn check(&self, name: &str, spec: &ServiceSpec, intent: Intent) -> Result<bool> {
        let refuse = |problem: String| Err(Error::invalid(problem));
        let holds_port = |other: &&Service| {
            other.name != name && spec.fixed_port.is_some() && other.spec().fixed_port == spec.fixed_port
        };
        if let Some(other) = self.services.values().map(|kept| &kept.service).find(holds_port) {
            return refuse(format!(
                "the service {} has the same fixed port; make `run` listen on $HEADLET_PORT and remove `ports`",
                other.name
            ));
        }
        let endpoints = self.services.values().filter_map(|kept| kept.service.endpoint).chain(spec.listen);
        if let Some(port) = endpoints.map(|address| address.port()).find(|&port| Some(port) == spec.fixed_port) {
            return refuse(format!(
                "the replica and a load balancer cannot both listen on port {port}; give --listen another, or make \
                 `run` listen on $HEADLET_PORT and remove `ports`"
            ));
        }
        let Some(Kept { service, .. }) = self.services.get(name) else {
            return match intent {
                Intent::Create if self.services.len() < limits::SERVICES => Ok(true),
                Intent::Create => refuse(format!("there are {} services and pools; take one down", limits::SERVICES)),
                Intent::Update(..) => Err(Error::UnknownService { name: name.into() }),
            };
        };
        let (kind, key) = (service.spec().kind, &spec.replica.idempotency_key);
        let moves = |to: SocketAddr| {
            service.endpoint.is_some_and(|at| at.ip() != to.ip() || ![0, at.port()].contains(&to.port()))
        };
        match intent {
            _ if service.is_closing => {
                refuse(format!("the {kind} {name} is being taken down; try again once it is gone"))
            }
            _ if key.is_some() && *key == service.spec().replica.idempotency_key => Ok(false),
            _ if kind != spec.kind => refuse(format!("{name} is a {kind}; choose another name")),
            Intent::Create => refuse(format!(
                "the {kind} {name} exists; change it with `headlet serve update`, or choose another name"
            )),
            _ if spec.listen.is_some_and(moves) => {
                refuse(format!("an update cannot move {name}'s endpoint; take it down first"))
            }
            Intent::Update(_, Some(number)) if number <= service.version || number > service.highest_version => refuse(
                format!("version {number} of {name} was not set aside, or has been passed; start the update again"),
            ),
            Intent::Update(..) => Ok(true),
        }
    }

    fn deploy(
        &mut self,
        name: &str,
        version: Version,
        intent: Intent,
        ctx: &mut Context<Self>,
    ) -> Result<ServiceStatus> {
        match (self.check(name, &version.spec, intent)?, intent) {
            (false, _) => {}
            (true, Intent::Create) => self.create(name, version)?,
            (true, Intent::Update(mode, number)) => {
                let service = &mut self.named(name)?.service;
                service.update(number.unwrap_or(service.highest_version + 1), version, mode);
            }
        }
        self.advance(name, ctx);
        let view = Arc::clone(&self.peers.view);
        Ok(self.named(name)?.status(&view))
    }

    fn create(&mut self, name: &str, first: Version) -> Result<()> {
        let wanted = first.spec.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let is_served = first.spec.kind == ServiceKind::Service;
        let mut kept =
            Kept::new(Service::new(name.into(), uuid::Uuid::now_v7().to_string(), None, first, clock::now()));
        if is_served {
            let action = format!("listen on {wanted} (--listen chooses another address)");
            let listener = ports::listen(wanted, &self.promised_ports()).doing(&action)?;
            kept.service.endpoint = Some(listener.local_addr().doing(&action)?);
            kept.balancer = Some(Balancer::start(listener, Arc::clone(&kept.rotation))?);
        }
        self.services.insert(name.into(), kept);
        Ok(())
    }

    fn close(&mut self, name: &str, jobs: &[JobId], cancel_jobs: bool) -> Result<()> {
        if !jobs.is_empty() && !cancel_jobs {
            let (count, some) = (counted(jobs.len(), "unfinished job"), some_of(jobs.iter()));
            return Err(Error::invalid(format_args!(
                "the pool {name} has {count} ({some}); wait for them, or add --cancel"
            )));
        }
        self.named(name)?.service.is_closing = true;
        let jobs = Some(jobs.iter().map(|&job| job.into()).collect());
        drop(ask(&self.peers.supervisor, |reply| CancelJob { jobs, cancel: Default::default(), reply }));
        Ok(())
    }
}
