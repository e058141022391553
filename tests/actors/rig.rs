//! A real supervisor, with a store that commits only when the test says so.

use std::pin::Pin;
use std::sync::Arc;

use actix::{Addr, Recipient};
use headlet::internal::actors::reaper::{Fact, Order, Origin, Reapers, Report};
use headlet::internal::actors::store::{Commit, Committed};
use headlet::internal::actors::supervisor::{CancelJob, Peers, SubmitJob, Supervisor};
use headlet::internal::actors::view::View;
use headlet::internal::actors::{ask, watched};
use headlet::internal::model::ids::{ProcessId, TaskId, WorkerId, WorkerName};
use headlet::internal::model::plan::Cancel;
use headlet::internal::model::task::{End, Outcome, Phase, Progress, Stop};
use headlet::internal::{Home, Recovered};
use headlet::{Capacity, Environment, Job, JobId, JobRef, JobSpec, JobState, Result};
use tempfile::TempDir;
use tokio::sync::{broadcast, mpsc};
use tracing::Span;

use crate::stand_in::{Inbox, in_time, nobody, settle, stand_in};

/// Beyond the kernel's largest pid, so that it names no process.
pub const NO_PID: i32 = 1 << 23;
pub const BEGAN: Progress = Progress { phase: Phase::Run, pid: NO_PID, log_offset: 0 };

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
    owner: Recipient<Report>,
    pub orders: Inbox<Order>,
}

impl StandInReaper {
    pub fn report(&self, fact: Fact) {
        self.owner.do_send(Report { task: self.task, fact });
    }
}

struct StandInReapers(mpsc::UnboundedSender<StandInReaper>);

impl Reapers for StandInReapers {
    fn start(&self, task: TaskId, _: Origin, owner: Recipient<Report>, _: Span) -> Recipient<Order> {
        let (recipient, orders) = stand_in();
        let _ = self.0.send(StandInReaper { task, owner, orders });
        recipient
    }
}

pub struct Rig {
    pub supervisor: Addr<Supervisor>,
    pub commits: Inbox<Commit>,
    pub reapers: Inbox<StandInReaper>,
    pub view: Arc<View>,
    pub home: Home,
    specs: Vec<(JobId, Arc<JobSpec>)>,
    stored: Vec<Job>,
    _directory: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let (started, reapers) = Inbox::channel();
        Self { reapers, ..Self::with_reapers(|_| StandInReapers(started)) }
    }

    pub fn with_reapers<R: Reapers + 'static>(reapers: impl FnOnce(Home) -> R) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (home, view, (store, commits)) = (Home::at(directory.path()), Arc::new(View::default()), stand_in());
        let peers = Peers {
            store,
            history: nobody(),
            specs: nobody(),
            requests: nobody(),
            ray: None,
            reapers: Box::new(reapers(home.clone())),
            callbacks: nobody(),
            activity: nobody(),
            view: Arc::clone(&view),
            events: broadcast::Sender::new(1),
        };
        let supervisor = watched::start(Supervisor::new(peers, home.clone(), capacity(), Recovered::default()));
        let (reapers, specs, stored) = (Inbox::channel().1, Vec::new(), Vec::new());
        Self { supervisor, commits, reapers, view, home, specs, stored, _directory: directory }
    }

    pub fn submit(&self, spec: JobSpec) -> Answer<JobId> {
        Box::pin(in_time(ask(&self.supervisor, move |reply| SubmitJob { spec, snapshot: None, reply })))
    }

    pub fn cancel(&self, id: JobId) -> Answer<Vec<JobRef>> {
        let (jobs, cancel) = (Some(vec![id.into()]), Cancel::default());
        Box::pin(in_time(ask(&self.supervisor, move |reply| CancelJob { jobs, cancel, reply })))
    }

    pub async fn store(&mut self, Commit { batch, specs_for, reply }: Commit) {
        self.specs.extend(batch.specs.into_iter().map(|(id, spec, _)| (id, spec)));
        self.stored.extend(batch.rows.iter().map(|row| row.job.clone()));
        let wanted = self.specs.iter().filter(|(id, _)| specs_for.contains(id));
        let specs = wanted.map(|(id, spec)| (*id, Ok(Arc::clone(spec)))).collect();
        reply.send(Ok(Committed { specs, ..Committed::default() })).unwrap();
        settle().await;
    }

    pub async fn store_all(&mut self) {
        while !self.commits.is_quiet().await {
            let commit = self.commits.next().await;
            self.store(commit).await;
        }
    }

    pub fn stored_state(&self, id: JobId) -> JobState {
        self.stored.iter().rfind(|job| job.id == id).expect("the job was never stored").state
    }

    pub async fn accept(&mut self, spec: JobSpec) -> JobId {
        let submitted = self.submit(spec);
        self.store_all().await;
        submitted.await.unwrap()
    }

    /// Plays the next reaper's part until its attempt is running.
    pub async fn launch(&mut self) -> StandInReaper {
        let mut reaper = self.reapers.next().await;
        reaper.report(Fact::WorkerLeased(worker_id()));
        self.store_all().await;
        assert!(matches!(reaper.orders.next().await, Order::Launch(_)));
        reaper.report(Fact::Began(BEGAN));
        self.store_all().await;
        reaper
    }

    pub async fn run(&mut self, spec: JobSpec) -> (JobId, StandInReaper) {
        (self.accept(spec).await, self.launch().await)
    }
}
