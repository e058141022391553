//! A real supervisor, with a store that serves only when the test says so.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use actix::{Addr, Recipient};
use headlet::internal::actors::reaper::{Order, Reapers, TaskEvent, TaskNews, WorkerSource};
use headlet::internal::actors::store::{Query, Store};
use headlet::internal::actors::supervisor::{Apply, Peers, SubmitJob, Supervisor};
use headlet::internal::actors::view::View;
use headlet::internal::actors::{ask, watched};
use headlet::internal::model::ids::{ProcessId, TaskId, WorkerId, WorkerName};
use headlet::internal::model::launch::LaunchExtensions;
use headlet::internal::model::task::{End, Outcome, Phase, Progress, Stop};
use headlet::internal::model::time::Now;
use headlet::internal::{Database, Home, Ray, Recovered, clock};
use headlet::{Capacity, Environment, JobId, JobRef, JobSpec, JobState, Operation, Result};
use tokio::sync::{broadcast, mpsc};
use tracing::Span;

use crate::stand_in::{Inbox, in_time, nobody, settle, stand_in};

/// Beyond the kernel's largest pid, so that it names no process.
pub const NO_PID: i32 = 1 << 23;
pub const BEGAN: Progress = Progress { phase: Phase::Run, pid: NO_PID, log_offset: 0, peak_memory: None };

pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

pub fn job() -> JobSpec {
    let mut spec = JobSpec::shell("true").cwd("/");
    spec.base_env = Some(Environment::default());
    spec
}

pub fn worker_id() -> WorkerId {
    let process = ProcessId { pid: NO_PID, start_ticks: 1 };
    WorkerId { name: WorkerName(1), boot: "boot".into(), process, cgroup: None }
}

pub fn exited(code: i32) -> Outcome {
    Outcome { log_offset: Some(0), ..Outcome::new(End::Exited(code), std::time::SystemTime::now().into()) }
}

pub fn cancelled() -> Outcome {
    Outcome { end: End::Signaled { signal: 15, out_of_memory: false }, stop: Some(Stop::Cancelled), ..exited(0) }
}

pub fn capacity() -> Capacity {
    let mut capacity = Capacity::default();
    (capacity.cpus, capacity.memory) = (4.into(), 1 << 30);
    capacity.gpus = headlet::internal::model::resources::parse_gpus("0").unwrap();
    capacity
}

pub struct StandInReaper {
    task: TaskId,
    owner: Recipient<TaskNews>,
    pub orders: Inbox<Order>,
}

impl StandInReaper {
    pub fn report(&self, event: TaskEvent) {
        self.owner.do_send(TaskNews { task: self.task, event });
    }
}

struct StandInReapers(mpsc::UnboundedSender<StandInReaper>);

impl Reapers for StandInReapers {
    fn start(&self, task: TaskId, _: WorkerSource, owner: Recipient<TaskNews>, _: Span) -> Recipient<Order> {
        let (recipient, orders) = stand_in();
        let _ = self.0.send(StandInReaper { task, owner, orders });
        recipient
    }
}

/// Only headlet itself can spell an operation in Rust.
pub fn cancel_of(id: JobId) -> Operation {
    serde_json::from_value(serde_json::json!({"operation": "jobs.cancel", "jobs": [id.to_string()]})).unwrap()
}

/// Each reading is a further 20 ms ahead, so no end is soon enough after a submit to wait for the next one.
fn hurried() -> Now {
    thread_local!(static AHEAD: Cell<Duration> = const { Cell::new(Duration::ZERO) });
    AHEAD.set(AHEAD.get() + Duration::from_millis(20));
    let now = clock::now();
    Now { uptime: now.uptime + AHEAD.get(), ..now }
}

pub struct Rig {
    pub supervisor: Addr<Supervisor>,
    pub commits: Inbox<Query>,
    pub reapers: Inbox<StandInReaper>,
    pub view: Arc<View>,
    pub database: Database,
}

impl Rig {
    pub fn new() -> Self {
        Self::with_clock(hurried)
    }

    pub fn with_clock(clock: clock::Clock) -> Self {
        let (started, reapers) = Inbox::channel();
        let home = Home::at("/nowhere".as_ref());
        let view = Arc::new(View::default());
        let (store, commits) = stand_in();
        let peers = Peers {
            store: Store(store),
            requests: nobody(),
            reapers: Box::new(StandInReapers(started)),
            callbacks: nobody(),
            controllers: Vec::new(),
            caps: Default::default(),
            own_user: Default::default(),
            extensions: LaunchExtensions {
                cluster: Arc::new(Ray::new(None)),
                variables: |_, _, _, _| Vec::new(),
                rewriters: Vec::new(),
                enforces: false,
            },
            clock,
            view: Arc::clone(&view),
            events: broadcast::Sender::new(1),
        };
        let database = Database::in_memory(&home).unwrap();
        let supervisor = watched::start(Supervisor::new(peers, home, capacity(), Recovered::default()));
        Self { supervisor, commits, reapers, view, database }
    }

    pub fn submit(&self, spec: JobSpec) -> Answer<JobId> {
        Box::pin(in_time(ask(&self.supervisor, move |reply| SubmitJob { spec, snapshot: None, reply })))
    }

    pub fn cancel(&self, id: JobId) -> Answer<Vec<JobRef>> {
        Box::pin(in_time(ask(&self.supervisor, move |reply| Apply { operation: cancel_of(id), by: None, reply })))
    }

    pub async fn store(&mut self, query: Query) {
        (query.serve)(Ok(&mut self.database));
        settle().await;
    }

    pub async fn store_all(&mut self) {
        while !self.commits.is_quiet().await {
            let commit = self.commits.next().await;
            self.store(commit).await;
        }
    }

    pub fn stored_state(&self, id: JobId) -> JobState {
        self.database.job(id.into()).unwrap().state
    }

    pub async fn accept(&mut self, spec: JobSpec) -> JobId {
        let submitted = self.submit(spec);
        self.store_all().await;
        submitted.await.unwrap()
    }

    /// Plays the next reaper's part until its attempt is running.
    pub async fn launch(&mut self) -> StandInReaper {
        let mut reaper = self.reapers.next().await;
        reaper.report(TaskEvent::WorkerLeased(worker_id()));
        self.store_all().await;
        assert!(matches!(reaper.orders.next().await, Order::Launch(_)));
        reaper.report(TaskEvent::Began(BEGAN));
        self.store_all().await;
        reaper
    }

    pub async fn run(&mut self, spec: JobSpec) -> (JobId, StandInReaper) {
        (self.accept(spec).await, self.launch().await)
    }
}
