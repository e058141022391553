//! What the controller tells a service's load balancer, and what it hears back.

use std::net::TcpListener;
use std::rc::Rc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use tokio::sync::watch;

use super::{Managed, ServiceController};
use crate::actors::Reply;
use crate::model::error::Doing;
use crate::model::job::JobState;
use crate::model::task_spec::Leftovers;
use crate::process::patience::Patience;
use crate::serve::balancer::keeper::BalancerNews;
use crate::serve::balancer::protocol::{Route, Routes};
use crate::serve::model::{Replica, ReplicaState};
use crate::serve::network::Endpoint;

/// Long enough for a balancer that hangs to be replaced.
const ROUTES: Patience = Patience::seconds(30, "its load balancer");

/// What this agent holds for one balancer.
#[derive(Default)]
pub struct BalancerLink {
    stage: Stage,
    /// From when a new service's port is opened until the service is stored.
    port: Option<TcpListener>,
    routes: watch::Sender<Option<Routes>>,
    /// That of the latest routes.
    serial: u64,
    /// That of the routes that the balancer is known to go by.
    confirmed: watch::Sender<Option<u64>>,
    pub pid: Option<i32>,
    /// Why there is none, if there should be.
    pub problem: Option<String>,
    /// How many have come since this agent started.
    pub requests: u64,
    pub has_waiting: bool,
    pub drained: watch::Sender<Vec<u32>>,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    Unattended,
    Kept,
    Ended,
}

impl BalancerLink {
    pub fn on(port: Option<TcpListener>) -> Self {
        Self { port, ..Self::default() }
    }

    /// Whether requests would go where they should, even if the agent ended now.
    pub fn has_its_routes(&self) -> bool {
        *self.confirmed.borrow() == Some(self.serial)
    }

    pub fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct FromBalancer {
    service: String,
    news: BalancerNews,
}

impl ServiceController {
    /// Answers once the service's balancer, if it has one, goes by the present routes or by later ones.
    pub(super) fn await_routes(&mut self, name: String, reply: Reply<()>, ctx: &mut Context<Self>) {
        let served = self.services.get(&name).filter(|managed| managed.service.endpoint.is_some());
        let Some(Managed { balancer, .. }) = served else { return drop(reply.send(Ok(()))) };
        let serial = balancer.serial;
        let mut confirmed = balancer.confirmed.subscribe();
        // It also ends if the service does.
        let routed = ROUTES.on(async move { _ = confirmed.wait_for(|&confirmed| confirmed >= Some(serial)).await });
        ctx.spawn(routed.into_actor(self).map(move |routed, controller, _| {
            let problem = controller.services.get(&name).and_then(|managed| managed.balancer.problem.clone());
            let routed = routed.map_err(|late| problem.unwrap_or(late.to_string()));
            let _ = reply.send(routed.doing(format_args!("serve {name} yet, though the change is stored")));
        }));
    }

    /// Brings the balancer's routes up to date, or has it ended once its service is gone.
    pub(super) fn steer_balancer(&mut self, name: &str, ctx: &mut Context<Self>) {
        let Some(Managed { service, balancer, .. }) = self.services.get_mut(name) else { return };
        let Some(address) = service.endpoint else { return balancer.stage = Stage::Ended };
        // Until then, it is not known which replicas have ended.
        if !self.jobs.has_been_told {
            return;
        }
        let ends_with_first = service.spec().replica.tasks.iter().all(|task| task.leftovers != Leftovers::Wait);
        let route = |replica: &Replica| {
            let job = &self.jobs.rows.get(&replica.job?)?.job;
            let process = job.pid.filter(|_| job.state == JobState::Running && ends_with_first);
            Some(Route { replica: replica.id, port: replica.port?, worker: job.worker_pid, process })
        };
        let draining = service.replicas.iter().filter(|replica| replica.state == ReplicaState::Draining);
        let routes = (!service.is_gone()).then(|| Routes {
            serving: service.serving().filter_map(route).collect(),
            draining: draining.map(|replica| replica.id).collect(),
            balancing: service.spec().balancing,
            wait: service.wait_for_a_replica(),
            why_empty: service.why_none_serves(),
            serial: balancer.serial,
        });
        if *balancer.routes.borrow() != routes {
            balancer.serial += 1;
            balancer.routes.send_replace(routes.map(|routes| Routes { serial: balancer.serial, ..routes }));
        }
        // It starts only for a service that is stored, so no crash leaves a balancer that no service knows.
        if balancer.stage != Stage::Unattended || (service.is_unstored && !service.is_gone()) {
            return;
        }
        balancer.stage = Stage::Kept;
        let endpoint = Endpoint {
            service: name.into(),
            incarnation: service.incarnation.clone(),
            owner: service.spec().replica.owner.clone(),
            address,
            port: balancer.port.take(),
        };
        let routes = balancer.routes.subscribe();
        let network = Rc::clone(&self.peers.network);
        let controller = ctx.address();
        let service = name.to_owned();
        let tell = Box::new(move |news| controller.do_send(FromBalancer { service: service.clone(), news }));
        let kept = async move { network.balance(endpoint, routes, tell).await };
        let name = name.to_owned();
        ctx.spawn(kept.into_actor(self).map(move |(), controller, ctx| {
            if let Some(managed) = controller.services.get_mut(&name) {
                managed.balancer.stage = Stage::Ended;
            }
            controller.advance(&name, ctx);
        }));
    }
}

impl Handler<FromBalancer> for ServiceController {
    type Result = ();

    fn handle(&mut self, FromBalancer { service: name, news }: FromBalancer, ctx: &mut Context<Self>) {
        let Some(Managed { service, balancer, .. }) = self.services.get_mut(&name) else { return };
        match news {
            BalancerNews::Running(pid) => {
                balancer.pid = Some(pid);
                balancer.problem = None;
            }
            BalancerNews::Problem(problem) => {
                balancer.pid = None;
                balancer.problem = Some(problem);
                balancer.has_waiting = false;
                balancer.confirmed.send_replace(None);
            }
            BalancerNews::Traffic(traffic) => {
                balancer.requests = balancer.requests.saturating_add(traffic.requests);
                balancer.has_waiting = traffic.has_waiting;
                let serial = traffic.serial.or(Some(balancer.serial));
                let has_new_routes = balancer.confirmed.send_replace(serial) != serial;
                balancer.drained.send_replace(traffic.drained);
                // Unless this ends a quiet spell, the service looks at the count when its next sample is due.
                if !has_new_routes && service.quiet_at().is_none_or(|count| balancer.requests <= count) {
                    return;
                }
            }
        }
        self.advance(&name, ctx);
    }
}
