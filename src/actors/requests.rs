//! Named requests: owns their table, and one reaper for each that is unfinished.
//!
//! It receives `RequestOrder`s from the facade and from actors with slow work of their own, and
//! `TaskNews` from reapers. Nothing here is stored: a request ends with its agent.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::pin::pin;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Handler, Message, Recipient};
use futures::future::{Either, select};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tracing::{debug, debug_span};

use super::reaper::{Order, Reapers, TaskEvent, TaskNews, WorkerSource};
use super::{Reply, ask};
use crate::model::error::{Doing, Error, Result};
use crate::model::ids::{RequestId, TaskId};
use crate::model::lanes::{Lane, PoolSize};
use crate::model::operation::OperationName;
use crate::model::plan::Cancel;
use crate::model::request::{Request, RequestFailure, RequestResult, RequestState, result_of};
use crate::model::task::{Call, End, Outcome, Task, Work};
use crate::model::user::Account;
use crate::process::clock::Clock;
use crate::store::home::Home;

const GRACE: Duration = Duration::from_secs(5);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// A user can stop or hang their own requests, so those take no place in a lane, and have these bounds instead.
const OF_ONE_USER: usize = 32;
const USERS_LOG_LIMIT: u64 = 256 << 10;
const KEPT: usize = 1000;
const KEPT_BYTES: usize = 16 << 20;

#[derive(Debug, Clone)]
pub struct NewRequest {
    pub name: String,
    pub subject: Option<String>,
    pub lane: Lane,
    pub work: Work,
    pub timeout: Option<Duration>,
}

/// Whether a request never got to its own end.
pub fn was_cut_short(error: &Error) -> bool {
    matches!(
        error,
        Error::PoolFull { .. } | Error::Unavailable { .. } | Error::Request { failure: RequestFailure::Cancelled, .. }
    )
}

impl NewRequest {
    /// One of the agent's own.
    pub fn built_in(name: OperationName, lane: Lane, work: Work) -> Self {
        Self { name: name.to_string(), subject: None, lane, work, timeout: None }
    }

    /// One that calls the built-in handler of that name.
    pub fn calling(name: OperationName, lane: Lane, input: &impl Serialize) -> Result<Self> {
        let input = serde_json::to_string(input).doing(format_args!("encode the input of {name}"))?;
        Ok(Self::built_in(name, lane, Work::Call(Call { handler: name.to_string(), input, account: None })))
    }

    /// Has a call made as this user.
    pub fn on_behalf_of(mut self, owner: Option<&Account>) -> Self {
        if let Work::Call(call) = &mut self.work {
            call.account = owner.cloned();
        }
        self
    }

    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Runs it to its end, and gives its value as JSON.
    pub async fn run(self, requests: &Recipient<RequestOrder>) -> Result<String> {
        self.run_hurried_by(std::future::pending(), requests).await
    }

    /// As [`Self::run`], with a [`RequestOrder::Hurry`] once `hurry` is ready.
    pub async fn run_hurried_by(
        self,
        hurry: impl Future<Output = ()>,
        requests: &Recipient<RequestOrder>,
    ) -> Result<String> {
        let (id, ended) = ask(requests, |reply| RequestOrder::Start { request: self.into(), reply }).await?;
        let ended = match select(ended, pin!(hurry)).await {
            Either::Left((ended, _)) => ended,
            Either::Right(((), ended)) => {
                requests.do_send(RequestOrder::Hurry(id));
                ended.await
            }
        };
        ended.map_err(|_| Error::stopped())??.into_value()
    }
}

pub type EndOfRequest = oneshot::Receiver<Result<RequestResult>>;

#[derive(Debug, Message)]
#[rtype(result = "()")]
pub enum RequestOrder {
    Start {
        request: Box<NewRequest>,
        reply: Reply<(RequestId, EndOfRequest)>,
    },
    /// Answered once the request is over.
    Cancel {
        id: RequestId,
        reply: Reply<RequestResult>,
    },
    /// A forced cancel that still lets its clean-ups start, and leaves them a few seconds.
    Hurry(RequestId),
    Get {
        id: RequestId,
        reply: Reply<RequestResult>,
    },
    Wait {
        id: RequestId,
        reply: Reply<RequestResult>,
    },
    List {
        reply: Reply<Vec<Request>>,
    },
    /// Ends them all at once and takes no more. Answered once they are over.
    Drain {
        reply: Reply<()>,
    },
}

struct Live {
    request: Request,
    task: Option<Box<Task>>,
    reaper: Recipient<Order>,
    is_cancelled: bool,
    is_hurried: bool,
    waiters: Vec<Reply<RequestResult>>,
}

pub struct Requests {
    reapers: Box<dyn Reapers>,
    home: Home,
    clock: Clock,
    /// How many more unfinished requests each lane takes.
    room: HashMap<Lane, usize>,
    live: BTreeMap<RequestId, Live>,
    finished: VecDeque<RequestResult>,
    finished_bytes: usize,
    is_draining: bool,
    drained: Vec<Reply<()>>,
}

impl Actor for Requests {
    type Context = Context<Self>;
}

impl Requests {
    pub fn new(reapers: Box<dyn Reapers>, home: Home, size: PoolSize, clock: Clock) -> Self {
        let room = [(Lane::Long, size.long.room()), (Lane::Short, size.short.room())].into();
        let (live, finished, drained) = Default::default();
        Self { reapers, home, clock, room, live, finished, finished_bytes: 0, is_draining: false, drained }
    }

    fn start(&mut self, new: NewRequest, ctx: &mut Context<Self>) -> Result<(RequestId, EndOfRequest)> {
        let NewRequest { name, subject, lane, work, timeout } = new;
        if self.is_draining {
            return Err(Error::stopped());
        }
        let (uid, user) = work.account().map(|owner| (owner.uid, owner.name.clone())).unzip();
        if uid.is_none() {
            let room = self.room.entry(lane).or_default();
            *room = room.checked_sub(1).ok_or(Error::PoolFull { lane })?;
        } else if self.live.values().filter(|live| live.request.uid == uid).count() >= OF_ONE_USER {
            return Err(Error::PoolFull { lane });
        }
        let id = RequestId::from_random(fastrand::u64(..));
        let span = debug_span!(parent: None, "request", %id, operation = name);
        span.in_scope(|| debug!("accepted"));
        let log = Some(self.home.request_log(id).into());
        let mut task = Task { log, timeout, ..Task::new(TaskId::Request(id), work, GRACE) };
        task.options.log_limit = uid.map(|_| USERS_LOG_LIMIT);
        let reaper = self.reapers.start(
            task.id,
            WorkerSource::Lease(uid.is_none().then_some(lane)),
            ctx.address().recipient(),
            span,
        );
        let request =
            Request { subject, user, uid, submitted_at: (self.clock)().wall, ..Request::pending(id, &name, lane) };
        let (waiter, ending) = oneshot::channel();
        self.live.insert(
            id,
            Live {
                request,
                task: Some(Box::new(task)),
                reaper,
                is_cancelled: false,
                is_hurried: false,
                waiters: vec![waiter],
            },
        );
        Ok((id, ending))
    }

    fn get(&self, id: RequestId) -> Result<RequestResult> {
        let live = self.live.get(&id).map(|live| RequestResult { request: live.request.clone(), value: None });
        live.or_else(|| self.finished.iter().rfind(|old| old.request.id == id).cloned())
            .ok_or(Error::UnknownRequest { request: id })
    }

    fn wait(&mut self, id: RequestId, reply: Reply<RequestResult>) {
        match self.live.get_mut(&id) {
            Some(live) => {
                live.waiters.retain(|waiter| !waiter.is_closed());
                live.waiters.push(reply);
            }
            None => _ = reply.send(self.get(id)),
        }
    }

    fn finish(&mut self, id: RequestId, outcome: Outcome) {
        let Some(Live { mut request, reaper, is_cancelled, waiters, .. }) = self.live.remove(&id) else { return };
        reaper.do_send(Order::Release);
        *self.room.entry(request.lane).or_default() += usize::from(request.uid.is_none());
        request.pid = None;
        request.ended_at = Some(outcome.ended_at);
        let result = match outcome.end {
            End::NeverStarted { .. } if is_cancelled => Err(RequestFailure::Cancelled),
            _ => result_of(outcome),
        };
        request.state = match &result {
            Ok(_) => RequestState::Succeeded,
            Err(RequestFailure::Cancelled) => RequestState::Cancelled,
            Err(_) => RequestState::Failed,
        };
        request.failure = result.as_ref().err().cloned();
        let standing = RequestResult { request, value: result.ok() };
        for waiter in waiters {
            let _ = waiter.send(Ok(standing.clone()));
        }
        self.remember(standing);
        self.answer_drain();
    }

    /// The oldest are forgotten in batches, so that deleting their logs is rare.
    fn remember(&mut self, standing: RequestResult) {
        let size = |standing: &RequestResult| standing.value.as_ref().map_or(0, String::len);
        self.finished_bytes += size(&standing);
        self.finished.push_back(standing);
        if self.finished.len() > KEPT + KEPT / 10 || self.finished_bytes > KEPT_BYTES {
            let mut logs = Vec::new();
            while let Some(old) = (self.finished.len() > KEPT || self.finished_bytes > KEPT_BYTES)
                .then(|| self.finished.pop_front())
                .flatten()
            {
                self.finished_bytes -= size(&old);
                logs.push(self.home.request_log(old.request.id));
            }
            spawn_blocking(move || {
                for log in logs {
                    let _ = std::fs::remove_file(log);
                }
            });
        }
    }

    fn answer_drain(&mut self) {
        if self.live.is_empty() {
            for reply in self.drained.drain(..) {
                let _ = reply.send(Ok(()));
            }
        }
    }
}

impl Live {
    /// Before its launch, the order would keep it from starting at all.
    fn pass_hurry_on(&self) {
        if self.is_hurried && self.task.is_none() {
            self.reaper.do_send(Order::Terminate(Cancel { grace: Some(Duration::ZERO) }));
        }
    }

    fn cancel(&mut self, grace: Option<Duration>) {
        self.is_cancelled = true;
        self.reaper.do_send(Order::Terminate(Cancel { grace }));
    }
}

impl Handler<RequestOrder> for Requests {
    type Result = ();

    fn handle(&mut self, order: RequestOrder, ctx: &mut Context<Self>) {
        match order {
            RequestOrder::Start { request, reply } => _ = reply.send(self.start(*request, ctx)),
            RequestOrder::Cancel { id, reply } => {
                if let Some(live) = self.live.get_mut(&id) {
                    live.cancel(None);
                }
                self.wait(id, reply);
            }
            RequestOrder::Hurry(id) => {
                if let Some(live) = self.live.get_mut(&id) {
                    live.is_hurried = true;
                    live.pass_hurry_on();
                }
            }
            RequestOrder::Get { id, reply } => _ = reply.send(self.get(id)),
            RequestOrder::Wait { id, reply } => self.wait(id, reply),
            RequestOrder::List { reply } => {
                let all =
                    self.finished.iter().map(|old| &old.request).chain(self.live.values().map(|live| &live.request));
                let mut all: Vec<Request> = all.cloned().collect();
                all.sort_by_key(|request| request.submitted_at);
                let _ = reply.send(Ok(all));
            }
            RequestOrder::Drain { reply } => {
                self.is_draining = true;
                for live in self.live.values_mut() {
                    live.cancel(Some(SHUTDOWN_GRACE));
                }
                self.drained.push(reply);
                self.answer_drain();
            }
        }
    }
}

impl Handler<TaskNews> for Requests {
    type Result = ();

    fn handle(&mut self, TaskNews { task, event }: TaskNews, _: &mut Context<Self>) {
        let TaskId::Request(id) = task else { return };
        let Some(live) = self.live.get_mut(&id) else { return };
        match event {
            TaskEvent::WorkerLeased(_) if live.is_cancelled => {}
            TaskEvent::WorkerLeased(_) => {
                live.request.state = RequestState::Running;
                live.request.started_at = Some((self.clock)().wall);
                if let Some(task) = live.task.take() {
                    live.reaper.do_send(Order::Launch(task));
                    live.pass_hurry_on();
                }
            }
            TaskEvent::Began(progress) => live.request.pid = Some(progress.pid),
            TaskEvent::Stalled(survivors) => tracing::warn!(request = %id, ?survivors, "KILL has not emptied the tree"),
            TaskEvent::Reported(_) | TaskEvent::MovedOn(_) | TaskEvent::FollowersEnded(_) => {}
            TaskEvent::Finished(outcome) => self.finish(id, outcome),
        }
    }
}
