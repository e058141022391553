//! The supervisor: owns the job table, and one reaper for each running attempt.
//!
//! It receives operations from the facade and news from reapers, feeds them to the pure [`Table`],
//! and carries out the effects: `Order`s to reapers and commits to the store. If it panics, the
//! agent stops, and the next one rebuilds it from the store.

mod accounts;
mod cleanup;
mod commits;
mod erasing;
mod messages;
mod on_end;
mod room;
mod watchers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Recipient, SpawnHandle, WrapFuture};
use tokio::sync::broadcast;
use tracing::{Span, debug, debug_span};

use self::accounts::Accounts;
use self::commits::{Outbox, Submission};
pub use self::messages::*;
use self::watchers::Watchers;
use super::callbacks::RunCallback;
use super::reaper::{Order, Reapers, TaskEvent, TaskNews, WorkerSource};
use super::requests::RequestOrder;
use super::store::Store;
use super::view::View;
use super::{Inspect, Reply};
use crate::model::error::{Error, Result};
use crate::model::ids::{AttemptId, JobId, JobRef, TaskId};
use crate::model::info::Load;
use crate::model::job::JobState;
use crate::model::launch::LaunchExtensions;
use crate::model::limits;
use crate::model::plan::{Dependency, Hold, Row};
use crate::model::resources::Capacity;
use crate::model::shares::{Caps, Shares};
use crate::model::spec::JobSpec;
use crate::model::table::{Effect, Table};
use crate::model::task::{End, Outcome};
use crate::model::time::{Now, Timestamp};
use crate::process::clock::Clock;
use crate::store::home::Home;
use crate::store::{RecordKey, Recovered, Setting, encode};

pub struct Peers {
    pub store: Store,
    pub requests: Recipient<RequestOrder>,
    pub reapers: Box<dyn Reapers>,
    pub callbacks: Recipient<RunCallback>,
    pub controllers: Vec<Recipient<TableChanged>>,
    pub extensions: LaunchExtensions,
    pub clock: Clock,
    pub caps: Caps,
    /// The uid and name that jobs without an owner run under.
    pub own_user: (u32, String),
    pub view: Arc<View>,
    pub events: broadcast::Sender<Arc<Row>>,
}

/// An order that may name other jobs to wait for.
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
enum Dependent {
    Submit(SubmitJob),
    Edit(EditJob),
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
    started_at: Timestamp,
    last_id: JobId,
    reapers: BTreeMap<AttemptId, ReaperHandle>,
    /// The specs that the last commit needed.
    specs: HashMap<JobId, Result<Arc<JobSpec>>>,
    watchers: Watchers,
    accounts: Accounts,
    outbox: Outbox,
    committing: Option<Outbox>,
    commit_is_due: bool,
    /// While the outbox waits for the next submit.
    commit_timer: Option<SpawnHandle>,
    expects_submit_until: Duration,
    /// While the store has something to erase: by when at the latest.
    erasing: Option<(Duration, SpawnHandle)>,
    storage_problem: Option<String>,
    will_look_for_room: bool,
    timer: Option<(Duration, SpawnHandle)>,
    gate_is_closed: bool,
    /// Jobs whose `on_end` has yet to finish. They keep the machine awake.
    ends_to_tell: BTreeSet<JobId>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        for id in self.ends_to_tell.clone() {
            self.tell_end(id, ctx);
        }
        self.note_room(self.table.lacks_disk(), ctx);
        self.watch_accounts(ctx);
        // Controllers wait for the first commit, even if there is nothing to put in it.
        self.outbox.acknowledgements.push(Acknowledgement::unwanted());
        self.step(ctx);
    }
}

fn job_span(job: JobRef) -> Span {
    debug_span!(parent: None, "job", id = %job)
}

impl Supervisor {
    pub fn new(peers: Peers, home: Home, capacity: Capacity, recovered: Recovered) -> Self {
        let now = (peers.clock)();
        let mut table =
            Table::new(capacity, Arc::clone(&peers.extensions.cluster), Shares::new(peers.caps, recovered.past_use));
        table.set_paused(recovered.paused, false);
        table.plan_pause(recovered.pause_at, false, now);
        table.set_lacks_disk(recovered.lacks_room);
        let mut accounts = Accounts::default();
        for job in recovered.jobs {
            accounts.meet(job.whole(), &mut table, now);
            table.recover(job, now);
        }
        let mut outbox = Outbox::default();
        let mut ends_to_tell = recovered.ends_to_tell;
        if recovered.has_lost_commits {
            table.hold_all(&Hold::MayHaveRun, now);
            for id in ends_to_tell.drain(..) {
                tracing::warn!(job = %id, "its --on-end is left out, since it may have run");
                outbox.records.insert(RecordKey::EndToTell(id), None);
            }
            // Even with nothing to hold there must be a commit, or each later agent would report this again.
            table.set_paused(recovered.paused, true);
        }
        Self {
            table,
            peers,
            home,
            started_at: now.wall,
            last_id: recovered.last_id,
            reapers: BTreeMap::new(),
            specs: HashMap::new(),
            watchers: Watchers::default(),
            accounts,
            outbox,
            committing: None,
            commit_is_due: false,
            commit_timer: None,
            expects_submit_until: Duration::ZERO,
            erasing: None,
            storage_problem: None,
            will_look_for_room: false,
            timer: None,
            gate_is_closed: false,
            ends_to_tell: ends_to_tell.into_iter().collect(),
        }
    }

    fn now(&self) -> Now {
        (self.peers.clock)()
    }

    /// Follows every event: lets the table decide, and does what it says.
    fn step(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        for effect in self.table.advance(now) {
            match effect {
                Effect::Changed { row, store } => self.outbox.put(row, store),
                Effect::StorePaused(paused) => {
                    self.outbox.records.insert(RecordKey::Setting(Setting::PAUSED), encode(&paused).ok());
                }
                Effect::StorePlannedPause(at) => {
                    self.outbox.records.insert(RecordKey::Setting(Setting::PAUSE_AT), encode(&at).ok());
                }
                Effect::StoreUse(recent) => {
                    self.outbox.records.insert(RecordKey::Setting(Setting::RECENT_USE), encode(&recent).ok());
                }
                Effect::Start(attempt) => self.start_reaper(attempt, WorkerSource::Lease(None), ctx),
                Effect::Adopt(attempt, worker) => {
                    let followers = self.table.followers_of(attempt).into_iter().map(TaskId::Job).collect();
                    self.start_reaper(attempt, WorkerSource::Adopt(worker, followers), ctx);
                }
                Effect::Terminate(attempt, cancel) => {
                    debug!(parent: &job_span(attempt.job), "Cancel");
                    self.order(attempt, Order::TerminateOne(TaskId::Job(attempt), cancel));
                }
                Effect::Recall(attempt) => self.order(attempt, Order::Recall),
                Effect::SetTimeLimit(attempt, limit) => self.order(attempt, Order::SetTimeLimit(limit)),
                Effect::TellEnd(id) => {
                    self.outbox.records.insert(RecordKey::EndToTell(id), encode(&id).ok());
                    self.outbox.ends.push(id);
                    self.ends_to_tell.insert(id);
                }
                Effect::Callback(attempt, status) => self.outbox.callbacks.push((attempt, status)),
            }
        }
        let due = self.table.next_timer();
        if due != self.timer.map(|(armed_for, _)| armed_for) {
            if let Some((_, timer)) = self.timer.take() {
                ctx.cancel_future(timer);
            }
            let wake = |supervisor: &mut Self, ctx: &mut Context<Self>| {
                supervisor.timer = None;
                supervisor.step(ctx);
            };
            self.timer = due.map(|due| (due, ctx.run_later(due.saturating_sub(now.uptime), wake)));
        }
        self.commit_soon(ctx);
    }

    fn order(&self, attempt: AttemptId, order: Order) {
        if let Some(reaper) = self.reapers.get(&self.table.leader_of(attempt)) {
            reaper.orders.do_send(order);
        }
    }

    fn start_reaper(&mut self, attempt: AttemptId, source: WorkerSource, ctx: &mut Context<Self>) {
        let span = job_span(attempt.job);
        let orders = self.peers.reapers.start(TaskId::Job(attempt), source, ctx.address().recipient(), span.clone());
        self.reapers.insert(attempt, ReaperHandle { orders, has_worker: false, span });
    }

    fn finish(&mut self, attempt: AttemptId, outcome: &Outcome) {
        let Some(reaper) = self.reapers.remove(&attempt) else { return };
        reaper.span.in_scope(|| debug!(attempt = attempt.number, end = ?outcome.end, "Finished"));
        if outcome.needed_kill {
            self.peers.view.metrics.needed_kill();
        }
        self.table.end_followers(attempt, &End::NeverStarted { problem: None }, self.now());
        self.table.finish(attempt, outcome, self.now());
        // An attempt that never started keeps its number, and must not inherit this one's launch.
        for outbox in self.committing.iter_mut().chain([&mut self.outbox]) {
            outbox.launches.retain(|launch| *launch != attempt);
        }
        self.outbox.releases.push(reaper.orders);
    }

    fn unfinished_work(&self) -> usize {
        self.table.unfinished().len() + self.ends_to_tell.len()
    }

    fn is_uncommitted(&self, job: JobRef) -> bool {
        self.committing.iter().chain([&self.outbox]).any(|outbox| outbox.concerns(job))
    }

    fn acknowledge<T: Send + 'static>(&mut self, reply: Reply<T>, answer: T) {
        self.outbox.acknowledgements.push(Acknowledgement::new(reply, answer));
    }

    /// Carries out a submit or an edit once the state of each finished dependency is in `ended`.
    fn admit(&mut self, order: Dependent, mut ended: BTreeMap<JobRef, JobState>, ctx: &mut Context<Self>) {
        let mut unknown: Vec<JobRef> = match &order {
            Dependent::Submit(submit) => Dependency::all_of(&submit.spec).map(|dependency| dependency.on).collect(),
            Dependent::Edit(edit) => edit.edit.blocked_by.iter().flatten().map(|dependency| dependency.on).collect(),
        };
        unknown.retain(|job| !self.table.is_unfinished(*job) && !ended.contains_key(job));
        if unknown.is_empty() {
            return match order {
                Dependent::Submit(submit) => self.accept(submit, &ended, ctx),
                Dependent::Edit(edit) => self.edit(edit, &ended, ctx),
            };
        }
        // The store knows how they ended, once what has happened so far is committed.
        let (reply, stored) = tokio::sync::oneshot::channel();
        self.acknowledge(reply, ());
        let store = self.peers.store.clone();
        let looked_up = async move {
            stored.await.map_err(|_| Error::stopped())??;
            for job in unknown {
                let state = store.read(move |database| database.job(job)).await?.state;
                // A member that has not run, of a job that starts no more, never will.
                ended.insert(job, if state.is_final() { state } else { JobState::Skipped });
            }
            Ok(ended)
        };
        ctx.spawn(looked_up.into_actor(self).map(|looked_up: Result<_>, supervisor, ctx| match (looked_up, order) {
            (Ok(ended), order) => supervisor.admit(order, ended, ctx),
            (Err(error), Dependent::Submit(submit)) => _ = submit.reply.send(Err(error)),
            (Err(error), Dependent::Edit(edit)) => _ = edit.reply.send(Err(error)),
        }));
        self.commit_soon(ctx);
    }

    fn edit(&mut self, EditJob { edit, reply }: EditJob, ended: &BTreeMap<JobRef, JobState>, ctx: &mut Context<Self>) {
        match self.table.replan(edit, ended, self.now()) {
            Ok(()) => self.acknowledge(reply, ()),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
        self.step(ctx);
    }

    fn accept(
        &mut self,
        SubmitJob { mut spec, snapshot, reply }: SubmitJob,
        ended: &BTreeMap<JobRef, JobState>,
        ctx: &mut Context<Self>,
    ) {
        if self.gate_is_closed {
            return drop(reply.send(Err(Error::MachineStopping)));
        }
        if self.table.unfinished().len() >= limits::UNFINISHED_JOBS {
            let problem = format!("{} jobs are unfinished; wait for some, or use an array", limits::UNFINISHED_JOBS);
            return drop(reply.send(Err(Error::Overloaded { problem })));
        }
        if let Some(capped) = self.table.refuses_more_from(spec.owners_key()) {
            return drop(reply.send(Err(Error::Overloaded { problem: format!("you are at a cap: {capped}") })));
        }
        self.last_id.0 += 1;
        let id = self.last_id;
        let now = self.now();
        job_span(id.into()).in_scope(|| debug!("SubmitJob"));
        spec.note_provenance(&self.peers.own_user.1, uuid::Uuid::now_v7);
        spec.keep_sweep(id);
        let mut row = Row::accepted(id, &spec, snapshot.clone(), now.wall);
        row.job.uid.get_or_insert(self.peers.own_user.0);
        row.job.user.get_or_insert_with(|| self.peers.own_user.1.clone());
        let newcomer = self.accounts.meet(&row, &mut self.table, now);
        self.table.submit(row, ended, now);
        if let Some(user) = newcomer {
            self.check_account(user, ctx);
        }
        self.outbox.submissions.push(Submission { id, spec: Arc::new(spec), snapshot, reply });
        self.step(ctx);
    }
}

impl Handler<SubmitJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, submit: SubmitJob, ctx: &mut Context<Self>) {
        self.admit(Dependent::Submit(submit), BTreeMap::new(), ctx);
    }
}

impl Handler<EditJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, edit: EditJob, ctx: &mut Context<Self>) {
        self.admit(Dependent::Edit(edit), BTreeMap::new(), ctx);
    }
}

impl Handler<Apply> for Supervisor {
    type Result = ();

    fn handle(&mut self, Apply { operation, by, reply }: Apply, ctx: &mut Context<Self>) {
        let now = self.now();
        match operation.apply(by.as_ref(), &mut self.table, now) {
            Ok(cancelled) => self.acknowledge(reply, cancelled),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
        self.step(ctx);
    }
}

impl Handler<CancelWithRanges> for Supervisor {
    type Result = ();

    fn handle(&mut self, CancelWithRanges { ranges, others, by, reply }: CancelWithRanges, ctx: &mut Context<Self>) {
        let now = self.now();
        match others.cancel(&ranges, by.as_ref(), &mut self.table, now) {
            Ok(cancelled) => self.acknowledge(reply, cancelled),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
        self.step(ctx);
    }
}

impl Handler<Commit> for Supervisor {
    type Result = ();

    fn handle(&mut self, Commit { record, acknowledgement }: Commit, ctx: &mut Context<Self>) {
        self.outbox.records.extend(record);
        self.outbox.acknowledgements.push(acknowledgement);
        self.commit_soon(ctx);
    }
}

impl Handler<TaskNews> for Supervisor {
    type Result = ();

    fn handle(&mut self, TaskNews { task, event }: TaskNews, ctx: &mut Context<Self>) {
        let TaskId::Job(attempt) = task else { return };
        let Some(reaper) = self.reapers.get_mut(&attempt) else { return };
        match event {
            TaskEvent::WorkerLeased(worker) => {
                reaper.has_worker = true;
                self.table.assign(attempt, worker, self.now());
                self.outbox.launches.push(attempt);
            }
            TaskEvent::Began(progress) => self.table.progress(attempt, progress, self.now()),
            TaskEvent::Stalled(survivors) => {
                tracing::warn!(job = %attempt.job, ?survivors, "KILL has not emptied the tree");
                self.table.stall(attempt, &survivors);
            }
            TaskEvent::Reported(report) => self.table.report(attempt, &report),
            TaskEvent::MovedOn(moved) => {
                let leader = self.table.move_on(attempt, &moved, self.now());
                let reaper = self.reapers.remove(&attempt);
                self.reapers.extend(reaper.map(|reaper| (leader, reaper)));
            }
            TaskEvent::FollowersEnded(end) => self.table.end_followers(attempt, &end, self.now()),
            TaskEvent::Finished(outcome) if outcome.end.is_workers_death() && self.table.has_cleanup(attempt.job) => {
                self.clean_up_after(attempt, outcome, ctx);
            }
            TaskEvent::Finished(outcome) => self.finish(attempt, &outcome),
        }
        self.step(ctx);
    }
}

impl Handler<FindJobs> for Supervisor {
    type Result = ();

    fn handle(&mut self, question: FindJobs, _: &mut Context<Self>) {
        let _ = match question {
            FindJobs::NotUnfinished { mut among, reply } => {
                among.retain(|&job| !self.table.is_unfinished(job));
                reply.send(Ok(among))
            }
            FindJobs::Finite { user, reply } => reply.send(Ok(self.table.finite_of(user).map(JobRef::from).collect())),
            FindJobs::UnfinishedOfPool { pool, reply } => reply.send(Ok(self.table.jobs_of_pool(&pool))),
        };
    }
}

impl Handler<Upkeep> for Supervisor {
    type Result = ();

    fn handle(&mut self, upkeep: Upkeep, ctx: &mut Context<Self>) {
        match upkeep {
            Upkeep::CheckWorkers => {
                for reaper in self.reapers.values() {
                    reaper.orders.do_send(Order::Verify);
                }
            }
            Upkeep::FreeDisk(freed) => {
                for (owner, bytes) in freed {
                    self.table.free_disk(owner, bytes);
                }
                self.step(ctx);
            }
            Upkeep::Metered(readings) => {
                self.table.read_meters(&readings, self.now());
                self.step(ctx);
            }
            Upkeep::StopStarting => {
                self.table.set_paused(true, false);
                self.step(ctx);
            }
        }
    }
}

impl Handler<GpusChecked> for Supervisor {
    type Result = ();

    fn handle(&mut self, GpusChecked { check, capacity, withheld }: GpusChecked, ctx: &mut Context<Self>) {
        self.table.set_capacity(capacity, self.now());
        self.table.withhold_gpus(check, withheld, self.now());
        // Waiting jobs' reasons change even if no row does.
        self.outbox.acknowledgements.push(Acknowledgement::unwanted());
        self.step(ctx);
    }
}

impl Handler<WatchJob> for Supervisor {
    type Result = ();

    fn handle(&mut self, WatchJob { job, until, reply }: WatchJob, ctx: &mut Context<Self>) {
        match self.peers.view.row(job) {
            Some(row) if until.is_met(&row.job) => _ = reply.send(Ok(Some(row.job.clone()))),
            Some(_) => self.watchers.add(job, until, reply),
            None if self.table.is_unfinished(job) => self.watchers.add(job, until, reply),
            // It has ended since the last commit, and the store will know after the next.
            None if self.is_uncommitted(job) => self.acknowledge(reply, None),
            None => _ = reply.send(Ok(None)),
        }
        self.commit_soon(ctx);
    }
}

impl Handler<WatchQueue> for Supervisor {
    type Result = ();

    fn handle(&mut self, WatchQueue(reply): WatchQueue, ctx: &mut Context<Self>) {
        self.watchers.add_for_idle(reply);
        if self.table.is_idle() && self.committing.is_none() && self.outbox.is_empty() {
            self.watchers.queue_is_idle();
        }
        self.commit_soon(ctx);
    }
}

impl Handler<Gate> for Supervisor {
    type Result = ();

    fn handle(&mut self, gate: Gate, _: &mut Context<Self>) {
        match gate {
            Gate::Close { only_if_idle, reply } => {
                self.gate_is_closed = !only_if_idle || self.unfinished_work() == 0;
                let _ = reply.send(Ok(self.gate_is_closed));
            }
            Gate::Open => self.gate_is_closed = false,
        }
    }
}

impl Handler<Inspect<Load>> for Supervisor {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<Load>, _: &mut Context<Self>) {
        let queue_state = self.table.queue_state();
        let _ = reply.send(Ok(Load {
            unfinished: self.table.unfinished().len() as u64,
            running: self.table.running() as u64,
            waiting: self.table.waiting(),
            paused: queue_state.paused,
            pause_at: queue_state.pause_at,
            free_cpus: queue_state.ledger.free_cpus(),
            free_memory: queue_state.ledger.free_memory(),
            free_gpus: queue_state.ledger.free_gpus(),
            storage_problem: self.storage_problem(),
        }));
    }
}
