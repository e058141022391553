//! What users ask of the service controller.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use futures::future::OptionFuture;
use tokio::sync::{oneshot, watch};

use super::balancing::BalancerLink;
use super::{Intent, Managed, ServiceController, ServiceOrder};
use crate::actors::supervisor::Acknowledgement;
use crate::actors::{Reply, watched};
use crate::model::error::{Doing, Error, Result, require};
use crate::serve::model::{
    MOST_SERVICES, MOST_SERVICES_OF_A_USER, Service, ServiceKind, ServiceSpec, ServiceStatus, Version,
};
use crate::snapshot::ListSnapshots;

impl Handler<ServiceOrder> for ServiceController {
    type Result = ();

    fn handle(&mut self, order: ServiceOrder, ctx: &mut Context<Self>) {
        match order {
            ServiceOrder::Check { name, spec, intent, reply } => {
                _ = reply.send(self.check(&name, &spec, intent).map(drop))
            }
            ServiceOrder::Deploy { name, version, intent, reply } => self.deploy(name, version, intent, reply, ctx),
            ServiceOrder::ReserveVersion { name, reply } => {
                let reserved = self.named(&name).map(|Managed { service, .. }| {
                    service.highest_version += 1;
                    service.highest_version
                });
                self.acknowledge(&name, reserved, reply, ctx);
            }
            ServiceOrder::Wanted { name, reply } => {
                _ = reply.send(self.named(&name).map(|managed| managed.service.wanted.clone()))
            }
            ServiceOrder::Scale { name, checked, replicas, reply } => self.scale(name, checked, replicas, reply, ctx),
            ServiceOrder::EndReplica { name, replica, reply } => {
                let unknown = || {
                    Error::invalid(format_args!(
                        "{name} has no replica {replica}; `headlet serve status {name}` lists them"
                    ))
                };
                let ended = self
                    .named(&name)
                    .and_then(|managed| managed.service.end_replica(replica).then_some(()).ok_or_else(unknown));
                self.acknowledge(&name, ended, reply, ctx);
            }
            ServiceOrder::Down { name, reply } => {
                let closed = self.named(&name).map(|managed| managed.service.is_closing = true);
                self.acknowledge(&name, closed, reply, ctx);
            }
            ServiceOrder::AwaitRoutes { name, reply } => self.await_routes(name, reply, ctx),
            ServiceOrder::List { reply } => {
                _ = reply.send(Ok(self.services.values().map(|managed| managed.status(&self.jobs)).collect()))
            }
            ServiceOrder::Get { name, reply } => {
                let changes = self.named(&name).map(|managed| managed.changed.subscribe());
                let _ = reply.send(changes.and_then(|changes| Ok((self.status(&name)?, changes))));
            }
            ServiceOrder::Pool { name, reply } => {
                let pool = self
                    .services
                    .get(&name)
                    .map(|managed| &managed.service)
                    .filter(|it| it.is_pool() && !it.is_closing);
                let unknown =
                    || Error::invalid(format_args!("there is no pool {name:?}; `headlet pool status` lists them"));
                let _ = reply.send(pool.map(|pool| pool.wanted.clone()).ok_or_else(unknown));
            }
        }
    }
}

impl ServiceController {
    fn named(&mut self, name: &str) -> Result<&mut Managed> {
        self.services.get_mut(name).ok_or_else(|| Error::UnknownService { name: name.into() })
    }

    /// Acts on a change, and answers once it is stored.
    fn acknowledge<T: Send + 'static>(
        &mut self,
        name: &str,
        result: Result<T>,
        reply: Reply<T>,
        ctx: &mut Context<Self>,
    ) {
        match result {
            Ok(answer) => self.save(name, Some(Acknowledgement::new(reply, answer))),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
        self.advance(name, ctx);
    }

    fn status(&self, name: &str) -> Result<ServiceStatus> {
        let managed = self.services.get(name).ok_or_else(|| Error::UnknownService { name: name.into() })?;
        Ok(managed.status(&self.jobs))
    }

    /// Says whether the order is new, and not one that is being repeated after a lost answer.
    fn check(&self, name: &str, spec: &ServiceSpec, intent: Intent) -> Result<bool> {
        let refuse = |problem: String| Err(Error::invalid(problem));
        let holds_port = |other: &&Service| {
            other.name != name && spec.fixed_port.is_some() && other.spec().fixed_port == spec.fixed_port
        };
        if let Some(other) = self.services.values().map(|managed| &managed.service).find(holds_port) {
            return refuse(format!(
                "the service {} has the same fixed port; make `run` listen on $HEADLET_PORT and remove `ports`",
                other.name
            ));
        }
        let endpoints = self.services.values().filter_map(|managed| managed.service.endpoint).chain(spec.listen);
        if let Some(port) = endpoints.map(|address| address.port()).find(|&port| Some(port) == spec.fixed_port) {
            return refuse(format!(
                "the replica and a load balancer cannot both listen on port {port}; give --listen another, or make \
                 `run` listen on $HEADLET_PORT and remove `ports`"
            ));
        }
        let Some(Managed { service, .. }) = self.services.get(name) else {
            let owner = spec.replica.owners_key();
            let owned = self
                .services
                .values()
                .filter(|other| owner.is_some() && other.service.spec().replica.owners_key() == owner);
            return match intent {
                Intent::Create if owned.count() >= MOST_SERVICES_OF_A_USER => refuse(format!(
                    "you have {MOST_SERVICES_OF_A_USER} services and pools, the most for one user; take one down"
                )),
                Intent::Create if self.services.len() < MOST_SERVICES => Ok(true),
                Intent::Create => refuse(format!("there are {} services and pools; take one down", MOST_SERVICES)),
                Intent::Update(..) => Err(Error::UnknownService { name: name.into() }),
            };
        };
        let kind = service.spec().kind;
        let key = &spec.replica.idempotency_key;
        let moves = |to: SocketAddr| {
            service.endpoint.is_some_and(|at| at.ip() != to.ip() || ![0, at.port()].contains(&to.port()))
        };
        match intent {
            _ if service.spec().replica.owners_key() != spec.replica.owners_key() => {
                refuse(format!("the {kind} {name} is of an earlier user with your name; an admin can take it down"))
            }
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

    /// While a version of the service is being stored, a wait for the service's next change.
    fn change_of_unstored(&self, name: &str) -> Option<impl Future<Output = ()> + use<>> {
        let mut changes = self.services.get(name).filter(|managed| managed.service.is_unstored)?.changed.subscribe();
        Some(async move { _ = changes.changed().await })
    }

    fn scale(
        &mut self,
        name: String,
        checked: Version,
        replicas: Option<u32>,
        reply: Reply<()>,
        ctx: &mut Context<Self>,
    ) {
        if let Some(changed) = self.change_of_unstored(&name) {
            ctx.spawn(
                changed
                    .into_actor(self)
                    .map(move |(), controller, ctx| controller.scale(name, checked, replicas, reply, ctx)),
            );
            return;
        }
        let scaled = self.named(&name).and_then(|managed| managed.service.scale(&checked, replicas));
        self.acknowledge(&name, scaled, reply, ctx);
    }

    /// Answers once the change is stored, or else once it is undone.
    fn deploy(
        &mut self,
        name: String,
        version: Version,
        intent: Intent,
        reply: Reply<ServiceStatus>,
        ctx: &mut Context<Self>,
    ) {
        // One at a time, so that each can be undone.
        if let Some(changed) = self.change_of_unstored(&name) {
            ctx.spawn(
                changed
                    .into_actor(self)
                    .map(move |(), controller, ctx| controller.deploy(name, version, intent, reply, ctx)),
            );
            return;
        }
        let before = self.services.get(&name).map(|managed| managed.service.clone());
        let spec = Arc::clone(&version.spec);
        let deployed = self.begin_version(&name, version, intent);
        let (stored, answer) = oneshot::channel();
        self.acknowledge(&name, deployed, stored, ctx);
        ctx.spawn(answer.into_actor(self).map(move |answer, controller, ctx| {
            let Ok(answer) = answer else { return };
            let is_this_version = |managed: &&mut Managed| Arc::ptr_eq(&managed.service.wanted.spec, &spec);
            let unstored = controller.services.get_mut(&name).filter(is_this_version);
            let Some(Managed { service, changed, .. }) = unstored else { return drop(reply.send(answer)) };
            service.is_unstored = false;
            if answer.is_ok() {
                controller.advance(&name, ctx);
                return drop(reply.send(controller.status(&name).or(answer)));
            }
            let mut until_gone = before.is_none().then(|| changed.subscribe());
            match before {
                Some(before) => service.undo_update(before),
                None => service.is_closing = true,
            }
            controller.advance(&name, ctx);
            watched::spawn("undo a deployment", async move {
                while let Some(Ok(())) = OptionFuture::from(until_gone.as_mut().map(watch::Receiver::changed)).await {}
                let _ = reply.send(answer);
            });
        }));
    }

    fn begin_version(&mut self, name: &str, version: Version, intent: Intent) -> Result<ServiceStatus> {
        match (self.check(name, &version.spec, intent)?, intent) {
            (false, _) => return self.status(name),
            (true, Intent::Create) => self.create(name, version)?,
            (true, Intent::Update(mode, number)) => {
                let service = &mut self.named(name)?.service;
                require(version.spec.ends_scale || version.scaled_to() == service.wanted.scaled_to(), || {
                    format!("{name} was scaled while this update was being prepared; start the update again")
                })?;
                service.update(number.unwrap_or(service.highest_version + 1), version, mode);
            }
        }
        self.named(name)?.service.is_unstored = true;
        self.status(name)
    }

    fn create(&mut self, name: &str, first: Version) -> Result<()> {
        let wanted = first.spec.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let is_served = first.spec.kind == ServiceKind::Service;
        let mut managed = Managed::new(Service::new(
            name.into(),
            uuid::Uuid::now_v7().to_string(),
            None,
            first,
            (self.peers.clock)(),
        ));
        if is_served {
            let action = format!("listen on {wanted} (--listen chooses another address)");
            let (address, port) = self.peers.network.listen(wanted, &self.promised_ports()).doing(action)?;
            managed.service.endpoint = Some(address);
            managed.balancer = BalancerLink::on(port);
        }
        self.services.insert(name.into(), managed);
        Ok(())
    }
}

impl Handler<ListSnapshots> for ServiceController {
    type Result = ();

    fn handle(&mut self, ListSnapshots(reply): ListSnapshots, _: &mut Context<Self>) {
        let _ =
            reply.send(Ok(self.services.values().flat_map(|managed| managed.service.snapshots().cloned()).collect()));
    }
}
