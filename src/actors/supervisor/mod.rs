//! The supervisor: owns the job table, and one reaper for each running attempt.
//!
//! It receives orders from the facade and `Report`s from reapers, feeds them to the pure [`Table`],
//! and carries out the effects: `Order`s to reapers and commits to the store. If it panics, the
//! agent stops, and the next one rebuilds it from the store.

mod aftermath;
mod commits;
mod messages;
mod watchers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Recipient, SpawnHandle, WrapFuture};
use tokio::sync::broadcast;
use tracing::{Span, debug, debug_span};

use self::commits::{Outbox, Submission};
pub use self::messages::*;
use self::watchers::Watchers;
use super::callbacks::RunCallback;
use super::reaper::{Fact, Order, Origin, Reapers, Report};
use super::requests::RequestOrder;
use super::store::{Commit, ReadJob, ReadSpec};
use super::view::View;
use super::{Inspect, Reply, ask};
use crate::model::error::{Error, Result};
use crate::model::gang::RayLink;
use crate::model::ids::{AttemptId, JobId, JobRef, TaskId};
use crate::model::info::Load;
use crate::model::job::JobState;
use crate::model::limits;
use crate::model::plan::{Dependency, Row};
use crate::model::resources::Capacity;
use crate::model::spec::JobSpec;
use crate::model::table::{Effect, Table};
use crate::model::task::Outcome;
use crate::model::time::Timestamp;
use crate::process::clock;
use crate::store::Recovered;
use crate::store::home::Home;

const MAY_HAVE_RUN: &str =
    "the database lost its last changes, so this job may have run; cancel it, or `headlet resume`";

pub struct Peers {
    pub store: Recipient<Commit>,
    pub history: Recipient<ReadJob>,
    pub specs: Recipient<ReadSpec>,
    pub requests: Recipient<RequestOrder>,
    pub reapers: Box<dyn Reapers>,
    pub ray: Option<RayLink>,
    pub callbacks: Recipient<RunCallback>,
    pub activity: Recipient<QueueChanged>,
    pub view: Arc<View>,
    pub events: broadcast::Sender<Arc<Row>>,
}

struct ReaperHandle {
    orders: Recipient<Order>,
    has_worker: bool,
    span: Span,
}

pub struct Supervisor {
    table: Table,
    peers: Peers,
    home: Home,
    born_at: Timestamp,
    last_id: JobId,
    reapers: HashMap<AttemptId, ReaperHandle>,
    /// The specs that the last commit needed.
    specs: HashMap<JobId, Result<Arc<JobSpec>>>,
    watchers: Watchers,
    outbox: Outbox,
    committing: Option<Outbox>,
    commit_is_due: bool,
    storage_problem: Option<String>,
    timer: Option<(Duration, SpawnHandle)>,
    gate_is_closed: bool,
    /// `None` at first, since autostop begins with the recovered count, and those jobs may end in the first commit.
    told_unfinished: Option<usize>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.step(ctx);
    }
}

pub fn job_span(job: JobRef) -> Span {
    debug_span!(parent: None, "job", id = %job)
}

impl Supervisor {
    pub fn new(peers: Peers, home: Home, capacity: Capacity, recovered: Recovered) -> Self {
        let (mut table, now) = (Table::new(capacity), clock::now());
        table.set_paused(recovered.paused);
        table.set_has_ray(peers.ray.is_some());
        recovered.jobs.into_iter().for_each(|(whole, members)| table.recover(whole, members, now));
        if recovered.has_lost_commits {
            table.hold_all(MAY_HAVE_RUN, now);
        }
        Self {
            table,
            peers,
            home,
            born_at: now.wall,
            last_id: recovered.last_id,
            reapers: HashMap::new(),
            specs: HashMap::new(),
            watchers: Watchers::default(),
            outbox: Outbox::default(),
            committing: None,
            commit_is_due: false,
            storage_problem: None,
            timer: None,
            gate_is_closed: false,
            told_unfinished: None,
        }
    }

    /// Follows every event: lets the table decide, and does what it says.
    fn step(&mut self, ctx: &mut Context<Self>) {
        let now = clock::now();
        for effect in self.table.advance(now) {
            match effect {
                Effect::Changed { row, store } => self.outbox.put(row.into(), store),
                Effect::Start(attempt) => self.start_reaper(attempt, Origin::Lease(None), ctx),
                Effect::Adopt(attempt, worker) => self.start_reaper(attempt, Origin::Adopt(worker), ctx),
                Effect::Terminate(attempt, cancel) => {
                    self.reapers
                        .get(&attempt)
                        .into_iter()
                        .for_each(|reaper| reaper.orders.do_send(Order::Terminate(cancel)));
                }
                Effect::Callback(attempt, status) => self.outbox.callbacks.push((attempt, status)),
            }
        }
        let due = self.table.next_timer();
        if due != self.timer.map(|(armed_for, _)| armed_for) {
            self.timer.take().into_iter().for_each(|(_, timer)| _ = ctx.cancel_future(timer));
            let ring = |supervisor: &mut Self, ctx: &mut Context<Self>| {
                supervisor.timer = None;
                supervisor.step(ctx);
            };
            self.timer = due.map(|due| (due, ctx.run_later(due.saturating_sub(now.uptime), ring)));
        }
        self.commit_soon(ctx);
    }

    fn start_reaper(&mut self, attempt: AttemptId, origin: Origin, ctx: &mut Context<Self>) {
        let span = job_span(attempt.job);
        let orders = self.peers.reapers.start(TaskId::Job(attempt), origin, ctx.address().recipient(), span.clone());
        self.reapers.insert(attempt, ReaperHandle { orders, has_worker: false, span });
    }

    fn finish(&mut self, attempt: AttemptId, outcome: &Outcome) {
        let Some(reaper) = self.reapers.remove(&attempt) else { return };
        reaper.span.in_scope(|| debug!(attempt = attempt.number, end = ?outcome.end, "JobFinished"));
        if outcome.needed_kill {
            self.peers.view.metrics.needed_kill();
        }
        self.table.finish(attempt, outcome, clock::now());
        // An attempt that never started keeps its number, and must not inherit this one's launch.
        for outbox in self.committing.iter_mut().chain([&mut self.outbox]) {
            outbox.launches.retain(|launch| *launch != attempt);
        }
        self.outbox.releases.push(reaper.orders);
    }

    fn is_uncommitted(&self, job: JobRef) -> bool {
        self.committing.iter().chain([&self.outbox]).any(|outbox| outbox.concerns(job))
    }

    fn acknowledge<T: 'static>(&mut self, reply: Reply<T>, answer: T) {
        self.outbox.acknowledgements.push(Box::new(|stored| _ = reply.send(stored.map(|()| answer))));
    }

    /// Accepts a job once the state of each finished dependency is in `ended`.
    fn admit(&mut self, submit: SubmitJob, mut ended: HashMap<JobRef, JobState>, ctx: &mut Context<Self>) {
        let dependencies = Dependency::all_of(&submit.spec).map(|dependency| dependency.on);
        let unknown: Vec<JobRef> =
            dependencies.filter(|job| !self.table.is_unfinished(*job) && !ended.contains_key(job)).collect();
        if unknown.is_empty() {
            return self.accept(submit, &ended, ctx);
        }
        // The store knows how they ended, once what has happened so far is committed.
        let ((reply, stored), history) = (tokio::sync::oneshot::channel(), self.peers.history.clone());
        self.acknowledge(reply, ());
        let looked_up = async move {
            stored.await.map_err(|_| Error::stopped())??;
            for job in unknown {
                let state = ask(&history, |reply| ReadJob { job, reply }).await?.state;
                // A member that has not run, of a job that starts no more, never will.
                ended.insert(job, if state.is_final() { state } else { JobState::Skipped });
            }
            Ok(ended)
        };
        ctx.spawn(looked_up.into_actor(self).map(|looked_up: Result<_>, supervisor, ctx| match looked_up {
            Ok(ended) => supervisor.admit(submit, ended, ctx),
            Err(error) => _ = submit.reply.send(Err(error)),
        }));
        self.commit_soon(ctx);
    }

    fn accept(
        &mut self,
        SubmitJob { spec, snapshot, reply }: SubmitJob,
        ended: &HashMap<JobRef, JobState>,
        ctx: &mut Context<Self>,
    ) {
        if self.gate_is_closed {
            return drop(reply.send(Err(Error::MachineStopping)));
        }
        if self.table.unfinished().len() >= limits::UNFINISHED_JOBS {
            let problem = format!("{} jobs are unfinished; wait for some, or use an array", limits::UNFINISHED_JOBS);
            return drop(reply.send(Err(Error::Overloaded { problem })));
        }
        self.last_id.0 += 1;
        let (id, now) = (self.last_id, clock::now());
        job_span(id.into()).in_scope(|| debug!("SubmitJob"));
        self.table.submit(Row::accepted(id, &spec, snapshot.clone(), now.wall), ended, now);
        self.outbox.submissions.push(Submission { id, spec: Arc::new(spec), snapshot, reply });
        self.step(ctx);
    }
}

impl Handler<SubmitJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, submit: SubmitJob, ctx: &mut Context<Self>) {
        self.admit(submit, HashMap::new(), ctx);
    }
}

impl Handler<CancelJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, CancelJob { jobs, cancel, reply }: CancelJob, ctx: &mut Context<Self>) {
        let (jobs, now) = (jobs.unwrap_or_else(|| self.table.finite().map(JobRef::from).collect()), clock::now());
        for &job in &jobs {
            job_span(job).in_scope(|| debug!("CancelJob"));
            self.table.cancel(job, cancel, now);
        }
        self.acknowledge(reply, jobs);
        self.step(ctx);
    }
}

impl Handler<Report> for Supervisor {
    type Result = ();

    fn handle(&mut self, Report { task, fact }: Report, ctx: &mut Context<Self>) {
        let TaskId::Job(attempt) = task else { return };
        let Some(reaper) = self.reapers.get_mut(&attempt) else { return };
        match fact {
            Fact::WorkerLeased(worker) => {
                reaper.has_worker = true;
                self.table.assign(attempt, worker);
                self.outbox.launches.push(attempt);
            }
            Fact::Began(progress) => self.table.progress(attempt, progress, clock::now()),
            Fact::Stalled(survivors) => {
                tracing::warn!(job = %attempt.job, ?survivors, "KILL has not emptied the tree");
                self.table.stall(attempt, &survivors);
            }
            Fact::Reported(report) => self.table.report(attempt, &report),
            Fact::Finished(outcome) if outcome.end.is_workers_death() && self.table.has_cleanup(attempt.job) => {
                self.clean_up_after(attempt, outcome, ctx);
            }
            Fact::Finished(outcome) => self.finish(attempt, &outcome),
        }
        self.step(ctx);
    }
}

impl Handler<Adjust> for Supervisor {
    type Result = ();

    fn handle(&mut self, adjust: Adjust, ctx: &mut Context<Self>) {
        match adjust {
            Adjust::Priority { job, reply, .. } if !self.table.is_unfinished(job.into()) => {
                let _ = reply.send(Err(Error::WrongState {
                    job: job.into(),
                    problem: "is over, so its priority no longer matters".into(),
                }));
            }
            Adjust::Priority { job, priority, reply } => {
                self.table.set_priority(job, priority, clock::now());
                self.acknowledge(reply, ());
            }
            Adjust::Pause { paused, reply } => {
                self.table.set_paused(paused);
                if !paused {
                    self.table.release_all(MAY_HAVE_RUN, clock::now());
                }
                self.outbox.paused = Some(paused);
                self.acknowledge(reply, ());
            }
            Adjust::Release { job, reply } => {
                self.table.release(job, clock::now());
                self.acknowledge(reply, ());
            }
            Adjust::OpenHost { host, pool } => self.table.open_host(host, pool),
            Adjust::CloseHost { host } => self.table.close_host(host, clock::now()),
            Adjust::JobsOfPool { pool, reply } => _ = reply.send(Ok(self.table.jobs_of_pool(&pool))),
            Adjust::Reconcile => self.reapers.values().for_each(|reaper| reaper.orders.do_send(Order::Verify)),
            Adjust::Flush { reply } => self.acknowledge(reply, ()),
            Adjust::Drain { reply } => {
                self.table.set_paused(true);
                self.acknowledge(reply, ());
            }
        }
        self.step(ctx);
    }
}

impl Handler<WatchJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, WatchJob { job, until, reply }: WatchJob, _: &mut Context<Self>) {
        match self.peers.view.row(job) {
            Some(row) if until.is_met(&row.job) => _ = reply.send(Ok(Some(row.job.clone()))),
            Some(_) => self.watchers.add(job, until, reply),
            None if self.table.is_unfinished(job) => self.watchers.add(job, until, reply),
            // It has ended since the last commit, and the store will know after the next.
            None if self.is_uncommitted(job) => self.acknowledge(reply, None),
            None => _ = reply.send(Ok(None)),
        }
    }
}

impl Handler<WatchQueue> for Supervisor {
    type Result = ();

    fn handle(&mut self, WatchQueue(reply): WatchQueue, _: &mut Context<Self>) {
        self.watchers.add_for_idle(reply);
        if self.table.is_idle() && self.committing.is_none() && self.outbox.is_empty() {
            self.watchers.queue_is_idle();
        }
    }
}

impl Handler<Gate> for Supervisor {
    type Result = ();

    fn handle(&mut self, gate: Gate, _: &mut Context<Self>) {
        match gate {
            Gate::Close { only_if_idle, reply } => {
                self.gate_is_closed = !only_if_idle || self.table.unfinished().len() == 0;
                let _ = reply.send(Ok(self.gate_is_closed));
            }
            Gate::Open => self.gate_is_closed = false,
        }
    }
}

impl Handler<Inspect<Load>> for Supervisor {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<Load>, _: &mut Context<Self>) {
        let pressure = self.table.pressure();
        let _ = reply.send(Ok(Load {
            unfinished: self.table.unfinished().len() as u64,
            running: self.table.running() as u64,
            waiting: self.table.waiting(),
            paused: pressure.paused,
            free_cpus: pressure.ledger.free_cpus(),
            free_memory: pressure.ledger.free_memory(),
            free_gpus: pressure.ledger.free_gpus(),
            storage_problem: self.storage_problem.clone(),
        }));
    }
}
