//! Carrying out a service's steps, and bringing back what came of them.

use actix::{AsyncContext, Context, Handler, Message, Recipient};

use super::{Peers, RETRY_AFTER, ServiceController};
use crate::actors::store::{FindKey, ReadJob};
use crate::actors::supervisor::{Adjust, CancelJob, SubmitJob, Until, WatchJob};
use crate::actors::{ask, watched};
use crate::model::error::{Error, Result};
use crate::model::ids::JobId;
use crate::model::job::Job;
use crate::process::clock;
use crate::serve::balancer::{self, ports};
use crate::serve::model::{Fact, Replica, Step};

#[derive(Message)]
#[rtype(result = "()")]
struct Heard {
    about: Subject,
    fact: Fact,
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
    fn tell(&self, fact: Fact) {
        self.0.do_send(Heard { about: self.1.clone(), fact });
    }
}

impl Handler<Heard> for ServiceController {
    type Result = ();

    fn handle(&mut self, Heard { about, fact }: Heard, ctx: &mut Context<Self>) {
        let kept = self.services.get_mut(&about.service).filter(|kept| kept.service.incarnation == about.incarnation);
        if let Some(kept) = kept {
            kept.service.learn(about.replica, fact, clock::now());
            self.advance(&about.service, ctx);
        }
    }
}

impl ServiceController {
    pub(super) fn take(&mut self, name: &str, step: Step, ctx: &mut Context<Self>) {
        let Some(kept) = self.services.get_mut(name) else { return };
        let (supervisor, incarnation) = (&self.peers.supervisor, kept.service.incarnation.clone());
        let reporter =
            |replica| Reporter(ctx.address().recipient(), Subject { service: name.into(), incarnation, replica });
        match step {
            Step::Launch(id) => self.launch(name, reporter(id)),
            Step::Probe(id) => {
                let Some(Replica { port: Some(port), probe: Some(probe), .. }) = kept.service.replica(id).cloned()
                else {
                    return;
                };
                let reporter = reporter(id);
                watched::spawn(
                    "probe",
                    async move { reporter.tell(Fact::Probed(balancer::probe(port, &probe).await)) },
                );
            }
            Step::Drain(id, limit) => {
                let (backend, reporter) = (kept.backends.get(&id).cloned(), reporter(id));
                watched::spawn("drain", async move {
                    if let Some(backend) = backend {
                        let _ = tokio::time::timeout(limit, backend.drained()).await;
                    }
                    reporter.tell(Fact::Drained);
                });
            }
            Step::Open(host) => supervisor.do_send(Adjust::OpenHost { host, pool: name.into() }),
            Step::Close(host) => supervisor.do_send(Adjust::CloseHost { host }),
            Step::Cancel(job) => {
                drop(ask(supervisor, |reply| CancelJob {
                    jobs: Some(vec![job.into()]),
                    cancel: Default::default(),
                    reply,
                }));
            }
        }
    }

    fn launch(&mut self, name: &str, reporter: Reporter) {
        let promised = self.promised_ports();
        let Some(service) = self.services.get_mut(name).map(|kept| &mut kept.service) else { return };
        let fixed = service.spec().fixed_port;
        let Some(replica) = service.replica(reporter.1.replica) else { return };
        if replica.probe.is_some() && replica.port.is_none() {
            // A stranger on the port would answer the probes, and get the requests.
            match ports::for_replica(fixed, &promised) {
                Ok(port) => replica.port = Some(port),
                Err(error) => {
                    let port = fixed.map_or("a port".into(), |port| format!("port {port}"));
                    return reporter.tell(Fact::CannotRun(format!("cannot have {port}: {error}")));
                }
            }
        }
        let (peers, replica) = (self.peers.clone(), replica.clone());
        let (key, spec, snapshot) =
            (service.key_of(&replica), service.job_for(&replica), service.wanted.snapshot.clone());
        // The replica is stored before its job exists, so no crash leaves a job that no service knows.
        let saved = replica.job.is_none().then(|| peers.save(service));
        watched::spawn("follow a replica", async move {
            let submit = async {
                saved.ok_or_else(Error::stopped)?.await?;
                crate::store::crash::point("before-replica");
                match spec {
                    Some(spec) => ask(&peers.supervisor, |reply| SubmitJob { spec, snapshot, reply }).await,
                    None => ask(&peers.store, |reply| FindKey { key, reply })
                        .await?
                        .ok_or(Error::invalid("it is not wanted any more")),
                }
            };
            let job = match replica.job {
                Some(job) => Ok(job),
                None => submit.await,
            };
            match job {
                Ok(job) => follow(&peers, job, &reporter).await,
                Err(error) => reporter.tell(Fact::CannotRun(error.to_string())),
            }
        });
    }
}

/// Reports each state of the job until it is final.
async fn follow(peers: &Peers, id: JobId, reporter: &Reporter) {
    let mut seen = None;
    loop {
        match next_state(peers, id, Until::Leaves(seen)).await {
            Ok(job) => {
                seen = Some(job.state);
                reporter.tell(Fact::Job(job.into()));
            }
            Err(pruned @ Error::UnknownJob { .. }) => return reporter.tell(Fact::CannotRun(pruned.to_string())),
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
        if seen.is_some_and(|state| state.is_final()) {
            return;
        }
    }
}

async fn next_state(peers: &Peers, id: JobId, until: Until) -> Result<Job> {
    match ask(&peers.supervisor, |reply| WatchJob { job: id.into(), until, reply }).await? {
        Some(job) => Ok(job),
        None => ask(&peers.store, |reply| ReadJob { job: id.into(), reply }).await,
    }
}
