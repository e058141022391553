//! Carrying out a service's steps, and bringing back what came of them.

use std::rc::Rc;

use actix::{AsyncContext, Context, Handler, Message, Recipient};
use tokio::sync::oneshot;

use super::{RETRY_AFTER, ServiceController};
use crate::actors::store::Store;
use crate::actors::supervisor::Acknowledgement;
use crate::actors::watched;
use crate::model::environment::Environment;
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::operation::Operation;
use crate::model::user::Account;
use crate::process::is_shortage;
use crate::serve::model::{Replica, ReplicaEvent, ServiceStep, names};
use crate::serve::mutations::StartReplica;
use crate::store::{Database, crash};

#[derive(Message)]
#[rtype(result = "()")]
struct Heard {
    about: Subject,
    event: ReplicaEvent,
}

#[derive(Clone)]
struct Subject {
    service: String,
    incarnation: String,
    replica: u32,
}

#[derive(Clone)]
struct Reporter(Recipient<Heard>, Subject);

impl Reporter {
    fn tell(&self, event: ReplicaEvent) {
        self.0.do_send(Heard { about: self.1.clone(), event });
    }
}

impl Handler<Heard> for ServiceController {
    type Result = ();

    fn handle(&mut self, Heard { about, event }: Heard, ctx: &mut Context<Self>) {
        let service = self.services.get_mut(&about.service).map(|managed| &mut managed.service);
        let Some(service) = service.filter(|service| service.incarnation == about.incarnation) else { return };
        let new_job = if let ReplicaEvent::Submitted(job) = event { Some(job) } else { None };
        service.learn(about.replica, event, (self.peers.clock)());
        match new_job {
            Some(job) => self.look_up(job, Reporter(ctx.address().recipient(), about)),
            None => self.advance(&about.service, ctx),
        }
    }
}

impl ServiceController {
    pub(super) fn take(&mut self, name: &str, step: ServiceStep, ctx: &mut Context<Self>) {
        let Some(managed) = self.services.get_mut(name) else { return };
        let incarnation = managed.service.incarnation.clone();
        let reporter =
            |replica| Reporter(ctx.address().recipient(), Subject { service: name.into(), incarnation, replica });
        match step {
            ServiceStep::Launch(id) => self.launch(name, reporter(id)),
            ServiceStep::Probe(id) => {
                let replica = managed.service.replica(id).cloned();
                let Some(Replica { port: Some(port), probe: Some(probe), job, .. }) = replica else { return };
                let worker = job.and_then(|job| self.jobs.rows.get(&job)?.job.worker_pid);
                let network = Rc::clone(&self.peers.network);
                let reporter = reporter(id);
                watched::spawn("probe", async move {
                    reporter.tell(
                        network
                            .probe(port, worker, &probe)
                            .await
                            .map_or(ReplicaEvent::ProbePutOff, ReplicaEvent::Probed),
                    )
                });
            }
            ServiceStep::Drain(id, limit) => {
                let mut drained = managed.balancer.drained.subscribe();
                let reporter = reporter(id);
                // Until this is stored, the next agent would send requests to the replica again.
                let (reply, saved) = oneshot::channel();
                self.save(name, Some(Acknowledgement::new(reply, ())));
                watched::spawn("drain", async move {
                    // In this order, since what `wait_for` returns is a lock that the controller needs.
                    let both = async {
                        let _ = saved.await;
                        let _ = drained.wait_for(|drained| drained.contains(&id)).await;
                    };
                    let _ = tokio::time::timeout(limit, both).await;
                    reporter.tell(ReplicaEvent::Drained);
                });
            }
            ServiceStep::Open(job) | ServiceStep::Close(job) => {
                let id = managed.service.replica_with_job(job).unwrap_or_default().to_string();
                let variables =
                    Environment::from_iter([("HEADLET_POOL", names::short(name)), ("HEADLET_REPLICA_ID", &id)]);
                let open = step == ServiceStep::Open(job);
                drop(self.peers.facade.perform(Operation::Host { job, pool: name.into(), variables, open }));
            }
            ServiceStep::Cancel(job) => drop(self.peers.facade.perform(Operation::Retire { job })),
            ServiceStep::HandOver(job) => {
                drop(self.peers.facade.perform(Operation::HandOver { job, successors: managed.service.successors() }));
            }
        }
    }

    fn launch(&mut self, name: &str, reporter: Reporter) {
        let promised = self.promised_ports();
        let Some(service) = self.services.get_mut(name).map(|managed| &mut managed.service) else { return };
        let fixed = service.spec().fixed_port;
        let Some(replica) = service.replica(reporter.1.replica) else { return };
        if let Some(job) = replica.job {
            return self.look_up(job, reporter);
        }
        if replica.probe.is_some() && replica.port.is_none() && replica.state.is_active() {
            // A stranger on the port would answer the probes, and get the requests.
            match self.peers.network.port_for_replica(fixed, &promised) {
                Ok(port) => replica.port = Some(port),
                Err(error) => {
                    let port = fixed.map_or("a port".into(), |port| format!("port {port}"));
                    let event = if is_shortage(&error) { ReplicaEvent::LaunchPutOff } else { ReplicaEvent::CannotRun };
                    return reporter.tell(event(format!("cannot have {port}: {error}")));
                }
            }
        }
        let replica = replica.clone();
        let key = Account::scoped(service.spec().replica.owner.as_ref(), &service.key_of(&replica));
        let snapshot = service.wanted.snapshot.clone();
        let Some(spec) = service.job_for(&replica) else { return self.find_earlier_job(key, reporter) };
        let start = StartReplica { name: name.into(), replica: replica.id, spec, snapshot };
        // The replica is stored before its job exists, so no crash leaves a job that no service knows.
        let (reply, saved) = oneshot::channel();
        self.save(name, Some(Acknowledgement::new(reply, ())));
        let facade = self.peers.facade.clone();
        let submit = async move {
            saved.await.map_err(|_| Error::stopped())??;
            crash::point("after-record");
            facade.perform(start).await
        };
        watched::spawn("start a replica", async move {
            reporter.tell(match submit.await {
                Ok(job) => ReplicaEvent::Submitted(job),
                Err(error @ (Error::Invalid { .. } | Error::NeverFits { .. })) => {
                    ReplicaEvent::CannotRun(error.to_string())
                }
                Err(error) => ReplicaEvent::LaunchPutOff(error.to_string()),
            });
        });
    }

    /// A replica that is not wanted any more gets no job, but the last agent may have given it one.
    fn find_earlier_job(&self, key: String, reporter: Reporter) {
        let store = self.peers.store.clone();
        watched::spawn("find a replica's job", async move {
            let found = read_until_answered(&store, move |database| database.job_with_key(&key)).await;
            reporter.tell(match found {
                Some(job) => ReplicaEvent::Submitted(job),
                None => ReplicaEvent::CannotRun("it is not wanted any more".into()),
            });
        });
    }

    /// Reports the job's current state, since its `TableChanged` may have come before the replica knew its id.
    fn look_up(&self, job: JobId, reporter: Reporter) {
        if let Some(row) = self.jobs.rows.get(&job) {
            return reporter.tell(ReplicaEvent::Job(Box::new(row.job.clone())));
        }
        let store = self.peers.store.clone();
        watched::spawn("look up a replica's job", async move {
            let read = move |database: &Database| match database.job(job.into()) {
                Err(pruned @ Error::UnknownJob { .. }) => Ok(ReplicaEvent::CannotRun(pruned.to_string())),
                found => found.map(|job| ReplicaEvent::Job(job.into())),
            };
            reporter.tell(read_until_answered(&store, read).await);
        });
    }
}

async fn read_until_answered<T: Send + 'static>(
    store: &Store,
    read: impl Fn(&Database) -> Result<T> + Clone + Send + 'static,
) -> T {
    loop {
        match store.read(read.clone()).await {
            Ok(answer) => return answer,
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    }
}
