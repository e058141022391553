//! Group commit: nothing is acknowledged, launched or shown before it is on disk.
//!
//! Changes gather in an outbox with whatever waits on them. One outbox is being committed at any
//! time, so the slower the disk, the more each sync carries.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, Recipient, WrapFuture};

use super::{Acknowledgement, Supervisor, TableChanged};
use crate::actors::Reply;
use crate::actors::callbacks::RunCallback;
use crate::actors::reaper::Order;
use crate::model::error::{Error, Result};
use crate::model::ids::{AttemptId, JobId, JobRef};
use crate::model::job::JobKind;
use crate::model::launch::{self, Placement};
use crate::model::lease::Followers;
use crate::model::plan::Row;
use crate::model::spec::JobSpec;
use crate::model::task::{End, Outcome, Task};
use crate::model::text::OsText;
use crate::store::room::floor::Need;
use crate::store::{Batch, Database, Duplicates, RecordKey};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For this long after a submit another is expected, as from a shell's loop.
const NEXT_SUBMIT_WITHIN: Duration = Duration::from_millis(10);

pub struct Submission {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub snapshot: Option<OsText>,
    pub reply: Reply<JobId>,
}

#[derive(Default)]
struct Committed {
    duplicates: Duplicates,
    has_remains: bool,
    lacks_room: bool,
    specs: HashMap<JobId, Result<Arc<JobSpec>>>,
}

#[derive(Default)]
pub struct Outbox {
    /// Each changed row, and whether it must be stored.
    rows: BTreeMap<JobRef, (Arc<Row>, bool)>,
    pub records: BTreeMap<RecordKey, Option<Vec<u8>>>,
    pub submissions: Vec<Submission>,
    pub launches: Vec<AttemptId>,
    pub releases: Vec<Recipient<Order>>,
    pub callbacks: Vec<(AttemptId, &'static str)>,
    /// Jobs whose `on_end` is due.
    pub ends: Vec<JobId>,
    pub acknowledgements: Vec<Acknowledgement>,
}

impl Outbox {
    pub fn put(&mut self, row: Arc<Row>, store: bool) {
        let key = row.job.reference();
        let store = store || self.rows.get(&key).is_some_and(|(_, earlier)| *earlier);
        self.rows.insert(key, (row, store));
    }

    /// Whether a change to this job is in here.
    pub fn concerns(&self, job: JobRef) -> bool {
        self.rows.contains_key(&job) || self.rows.contains_key(&job.id.into())
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.releases.is_empty() && self.acknowledgements.is_empty() && self.records.is_empty()
    }

    fn forget(&mut self, id: JobId) {
        let _forgotten = self.rows.extract_if(JobRef::from(id)..=id.member(u32::MAX), |_, _| true).count();
        self.launches.retain(|attempt| attempt.job.id != id);
        self.callbacks.retain(|(attempt, _)| attempt.job.id != id);
        self.ends.retain(|&ended| ended != id);
    }

    /// Puts what could not be committed in front of what has gathered since.
    fn take_back(&mut self, mut earlier: Self) {
        for (row, store) in std::mem::take(&mut self.rows).into_values() {
            earlier.put(row, store);
        }
        self.rows = earlier.rows;
        earlier.records.append(&mut self.records);
        self.records = earlier.records;
        self.launches.splice(..0, earlier.launches);
        self.callbacks.splice(..0, earlier.callbacks);
        self.ends.extend(earlier.ends);
        self.releases.extend(earlier.releases);
        self.acknowledgements.extend(earlier.acknowledgements);
    }
}

impl Supervisor {
    /// Commits once the actors have nothing more to say, so that a job's end, the next one's start
    /// and its lease of a worker all share one sync.
    pub(super) fn commit_soon(&mut self, ctx: &mut Context<Self>) {
        if self.committing.is_some() || self.outbox.is_empty() || self.commit_is_due {
            return;
        }
        if let Some(timer) = self.commit_timer.take() {
            ctx.cancel_future(timer);
        }
        let left = self.expects_submit_until.saturating_sub(self.now().uptime);
        if !left.is_zero() && self.outbox_can_wait() {
            // A sync for this alone would only keep that submit waiting.
            self.commit_timer = Some(ctx.run_later(left, |supervisor, ctx| {
                supervisor.commit_timer = None;
                supervisor.expects_submit_until = Duration::ZERO;
                supervisor.commit_soon(ctx);
            }));
        } else {
            self.commit_is_due = true;
            ctx.spawn(tokio::task::yield_now().into_actor(self).map(|(), supervisor, ctx| supervisor.commit(ctx)));
        }
    }

    /// Whether it holds the end of an attempt, and nothing that anyone is waiting for.
    fn outbox_can_wait(&self) -> bool {
        let Outbox { rows, records, submissions, launches, releases, callbacks, ends, acknowledgements } = &self.outbox;
        let holds_up = [submissions.len(), launches.len(), callbacks.len(), ends.len(), acknowledgements.len()];
        !releases.is_empty()
            && holds_up == [0; 5]
            && records.is_empty()
            && !rows.keys().any(|&job| self.watchers.include(job))
    }

    fn commit(&mut self, ctx: &mut Context<Self>) {
        self.commit_is_due = false;
        let outbox = std::mem::take(&mut self.outbox);
        let batch = Batch {
            specs: outbox.submissions.iter().map(|new| (new.id, Arc::clone(&new.spec), new.snapshot.clone())).collect(),
            rows: outbox.rows.values().filter(|(_, store)| *store).map(|(row, _)| Arc::clone(row)).collect(),
            records: outbox.records.clone(),
        };
        let attempts = outbox.launches.iter().chain(outbox.callbacks.iter().map(|(attempt, _)| attempt));
        let needed: HashSet<JobId> = attempts.map(|attempt| attempt.job.id).collect();
        // An array's elements share one spec, which need not be read for each of them.
        self.specs.retain(|id, _| needed.contains(id));
        let specs_for: HashSet<JobId> = needed.into_iter().filter(|id| !self.specs.contains_key(id)).collect();
        if batch.rows.is_empty() && batch.records.is_empty() && specs_for.is_empty() {
            return self.committed(outbox, Committed::default(), ctx);
        }
        self.committing = Some(outbox);
        let answer = self.peers.store.write(move |database| store_batch(database, &batch, specs_for));
        ctx.spawn(answer.into_actor(self).map(|answer, supervisor, ctx| {
            let outbox = supervisor.committing.take().unwrap_or_default();
            match answer {
                Ok(committed) => {
                    supervisor.storage_problem = None;
                    supervisor.note_room(committed.lacks_room, ctx);
                    if committed.has_remains {
                        supervisor.erase_soon(ctx);
                    }
                    supervisor.committed(outbox, committed, ctx);
                }
                Err(error) => supervisor.commit_failed(outbox, &error, ctx),
            }
        }));
    }

    fn committed(
        &mut self,
        mut outbox: Outbox,
        Committed { duplicates, specs, .. }: Committed,
        ctx: &mut Context<Self>,
    ) {
        for &id in duplicates.keys() {
            self.withdraw(id, &mut outbox);
        }
        let mut known = std::mem::take(&mut self.specs);
        known.extend(specs);
        let spec_of = |attempt: AttemptId| known.get(&attempt.job.id).cloned().unwrap_or_else(|| Err(Error::stopped()));
        for &attempt in &outbox.launches {
            self.launch(attempt, spec_of(attempt));
        }
        for reaper in &outbox.releases {
            reaper.do_send(Order::Release);
        }
        self.publish(&outbox, true);
        if !outbox.submissions.is_empty() {
            self.expects_submit_until = self.now().uptime + NEXT_SUBMIT_WITHIN;
        }
        for Submission { id, reply, .. } in outbox.submissions {
            let _ = reply.send(duplicates.get(&id).cloned().unwrap_or(Ok(id)));
        }
        for acknowledgement in outbox.acknowledgements {
            acknowledgement.send(Ok(()));
        }
        for (attempt, status) in outbox.callbacks {
            let Ok(spec) = spec_of(attempt) else { continue };
            let pool_variables = spec.pool.as_deref().and_then(|pool| self.table.pool_variables(pool));
            // The table forgets a member that has ended, and the change that ended it is in this commit.
            let changed = outbox.rows.get(&attempt.job).map(|(row, _)| Arc::clone(row));
            let row = changed.or_else(|| self.peers.view.row(attempt.job));
            let values = row.as_ref().map(|row| &row.job.values);
            let placement = Placement { pool_variables, values, ..Placement::default() };
            if let Some(work) = launch::callback(&spec, attempt, status, placement, &self.peers.extensions) {
                self.peers.callbacks.do_send(RunCallback { job: attempt.job, work, done: None });
            }
        }
        for id in outbox.ends {
            self.tell_end(id, ctx);
        }
        known.retain(|id, spec| spec.is_ok() && self.table.is_unfinished((*id).into()));
        self.specs = known;
        self.step(ctx);
    }

    /// New jobs are refused. Everything else has happened, so it is shown, and stored when it can be.
    /// Until then workers are not released, and their records hold the outcomes.
    fn commit_failed(&mut self, mut outbox: Outbox, error: &Error, ctx: &mut Context<Self>) {
        let refused = std::mem::take(&mut outbox.submissions);
        if refused.is_empty() {
            if self.storage_problem.replace(error.to_string()).is_none() {
                tracing::error!(%error, "no job will start until the store can be written");
            }
            self.publish(&outbox, false);
            for acknowledgement in outbox.acknowledgements.drain(..) {
                acknowledgement.send(Err(error.clone()));
            }
            self.commit_is_due = true;
            ctx.run_later(RETRY_AFTER, Self::commit);
        }
        for Submission { id, reply, .. } in refused {
            self.withdraw(id, &mut outbox);
            let _ = reply.send(Err(error.clone()));
        }
        self.outbox.take_back(outbox);
        self.step(ctx);
    }

    fn withdraw(&mut self, id: JobId, outbox: &mut Outbox) {
        self.table.withdraw(id, self.now());
        self.ends_to_tell.remove(&id);
        outbox.forget(id);
        self.outbox.forget(id);
        self.watchers.job_gone(id.into());
        let reapers = self.reapers.extract_if(.., |attempt, _| attempt.job.id == id);
        for (_, reaper) in reapers {
            reaper.orders.do_send(Order::Release);
        }
    }

    fn launch(&mut self, attempt: AttemptId, spec: Result<Arc<JobSpec>>) {
        let Some(reaper) = self.reapers.get(&attempt).filter(|reaper| reaper.has_worker) else { return };
        let order = |spec: Arc<JobSpec>| {
            let task = Box::new(self.task(attempt, &spec)?);
            let followers = self.table.followers_of(attempt);
            let tasks = followers.iter().map_while(|&follower| self.task(follower, &spec).ok());
            Ok(if followers.is_empty() { Order::Launch(task) } else { Order::LaunchLease(task, Followers::new(tasks)) })
        };
        match spec.and_then(order) {
            Ok(order) => reaper.orders.do_send(order),
            Err(error) => self.finish(
                attempt,
                &Outcome::new(End::CannotStart { code: 1, problem: error.to_string() }, self.now().wall),
            ),
        }
    }

    pub(super) fn task(&self, attempt: AttemptId, spec: &JobSpec) -> Result<Task> {
        let log = self.home.job_log(attempt.job).into();
        launch::attempt(spec, attempt, self.table.placement(attempt.job), log, &self.peers.extensions)
    }

    fn publish(&mut self, outbox: &Outbox, is_stored: bool) {
        let queue_state = Arc::new(self.table.queue_state());
        self.peers.view.set_queue_state(Arc::clone(&queue_state));
        // Members before their job, so that a job's end is the last that is heard of it.
        let (members, wholes): (Vec<_>, Vec<_>) =
            outbox.rows.values().map(|(row, _)| row).partition(|row| row.job.member.is_some());
        for row in members.into_iter().chain(wholes) {
            let job = &row.job;
            let before = self.peers.view.row(row.job.reference());
            match job.state.is_final() && is_stored {
                true => self.peers.view.remove(job.reference()),
                false => self.peers.view.insert(Arc::clone(row)),
            }
            self.watchers.job_changed(job);
            if is_stored {
                self.watchers.ranges_cancelled(row, |member| self.peers.view.row(member).is_some());
            }
            if let (Some(start), JobKind::Single) = (job.started_at, job.kind) {
                let metrics = &self.peers.view.metrics;
                let was = before.as_ref().map(|before| &before.job);
                if was.is_none_or(|was| was.started_at.is_none()) && start >= self.started_at {
                    metrics.waited(start.since(job.submitted_at));
                }
                if job.state.is_final() && was.is_none_or(|was| !was.state.is_final()) {
                    metrics.ended(job.state);
                }
            }
            if before.is_none_or(|before| before.job.state != job.state) && self.peers.events.receiver_count() > 0 {
                let _ = self.peers.events.send(Arc::clone(row));
            }
        }
        let rows = outbox.rows.values().map(|(row, _)| Arc::clone(row)).collect();
        let changed = TableChanged { rows, queue_state, unfinished: self.unfinished_work() };
        for controller in &self.peers.controllers {
            controller.do_send(changed.clone());
        }
        // Those who wait read the outcomes from the store next.
        if is_stored && self.table.is_idle() && self.outbox.is_empty() {
            self.watchers.queue_is_idle();
        }
    }
}

/// Makes a batch durable, and fetches the specs that what follows it will need.
fn store_batch(database: &mut Database, batch: &Batch, specs_for: HashSet<JobId>) -> Result<Committed> {
    // Read first: the commit that ends a job erases the secrets that its last callback needs.
    let spec = |id| match batch.specs.iter().find(|(new, ..)| *new == id) {
        Some((_, spec, _)) => Ok(Arc::clone(spec)),
        None => database.spec_to_start(id).map(Arc::new),
    };
    let specs = specs_for.into_iter().map(|id| (id, spec(id))).collect();
    let duplicates = database.commit(batch)?;
    Ok(Committed {
        duplicates,
        lacks_room: !database.has_room_to(Need::Start),
        has_remains: database.has_remains(),
        specs,
    })
}
